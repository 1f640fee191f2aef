//! Serves the summaries of one host's ranks, running or dead.
//!
//! `search` finds the run folders, `folder` opens their files without trusting them, and `ranks`
//! follows each `rank` from its first sight to well after its end. All that is on one thread, which
//! takes the server's requests in turn, so the agent holds one whole record at a time. The [`api`] is
//! what goes over the wire.
//!
//! An agent only reads. It writes no file, sends no signal and stops no process.

#![forbid(unsafe_code)]

pub mod api;
mod folder;
mod process;
mod rank;
mod ranks;
mod search;

use std::convert::Infallible;
use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use fabtrace_guest::{lock, spawn};
use fabtrace_http::{Reply, Request, Server, StatusCode};
use tokio::sync::oneshot;

use crate::api::Question;
use crate::ranks::Ranks;
pub use crate::search::Scope;

/// How often the ranks are looked at, if nobody asks.
const PERIOD: Duration = Duration::from_millis(2500);
/// A look serves all requests that come within this time.
const FRESH: Duration = Duration::from_millis(250);
/// The most requests that wait for their turn.
const QUEUE: usize = 32;
/// An agent that was asked this lately is taken to be watched,
const WATCHED_WITHIN: Duration = Duration::from_secs(10);
/// and `fabtrace watch` has its verdict within this time of a job's end.
const LAST_CALL: Duration = Duration::from_secs(12);

/// A running agent.
#[derive(Debug)]
pub struct Agent {
    server: JoinHandle<io::Result<Infallible>>,
    asked: Arc<Mutex<Option<Instant>>>,
}

type Order = (Question, oneshot::Sender<Reply>);

impl Agent {
    /// Serves the ranks in `scope`, as those of the machine `node`.
    pub fn start(server: Server, node: String, scope: Scope) -> io::Result<Self> {
        let (queue, inbox) = mpsc::sync_channel(QUEUE);
        spawn("fabtrace-agent", move || {
            keep(Ranks::new(node, scope), &inbox)
        })?;
        let asked = Arc::new(Mutex::new(None));
        let note = Arc::clone(&asked);
        let handler = move |request| {
            *lock(&note) = Some(Instant::now());
            answer(queue.clone(), request)
        };
        let server = spawn("fabtrace-serve", move || server.run(handler))?;
        Ok(Self { server, asked })
    }

    /// Returns only if the server fails.
    pub fn wait(self) -> io::Error {
        let Err(error) =
            (self.server.join()).unwrap_or_else(|_| Err(io::Error::other("it panicked")));
        error
    }

    /// For how long it should stay after its job has failed, if anyone is watching.
    pub fn last_call(&self) -> Option<Duration> {
        let asked = (*lock(&self.asked))?;
        (asked.elapsed() < WATCHED_WITHIN).then_some(LAST_CALL)
    }
}

async fn answer(queue: SyncSender<Order>, request: Request) -> Reply {
    let question = match Question::of(&request) {
        Ok(question) => question,
        Err(refusal) => return refusal,
    };
    let (sender, reply) = oneshot::channel();
    // If the queue is full, the sender is dropped with the order.
    drop(queue.try_send((question, sender)));
    let why = "the agent is not keeping up with its ranks' files";
    (reply.await).unwrap_or_else(|_| Reply::refusal(StatusCode::SERVICE_UNAVAILABLE, why))
}

fn keep(mut ranks: Ranks, inbox: &Receiver<Order>) {
    ranks.look();
    let mut looked = Instant::now();
    loop {
        let order = inbox.recv_timeout(PERIOD.saturating_sub(looked.elapsed()));
        if looked.elapsed() >= FRESH {
            ranks.look();
            looked = Instant::now();
        }
        match order {
            Ok((_, client)) if client.is_closed() => {}
            Ok((question, client)) => _ = client.send(ranks.answer(&question)),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
