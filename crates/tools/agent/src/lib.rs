//! Serves the summaries of one host's ranks, running or dead.
//!
//! `search` finds the run folders, `folder` opens their files without trusting them, and `ranks`
//! follows each `rank` from its first sight to well after its end. All that is on one thread, which
//! takes the server's requests in turn, so the agent holds one whole record at a time. The [`api`] is
//! what goes over the wire.
//!
//! An agent only reads. It writes no file, and neither signals nor stops a rank.

#![forbid(unsafe_code)]

pub mod api;
mod folder;
mod process;
mod rank;
mod ranks;
mod search;
mod visitor;

use std::ffi::OsString;
use std::io::Write;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use fabtrace_examine::Contained;
use fabtrace_guest::lock;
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
/// An agent that was asked this lately is taken to be watched.
const WATCHED_WITHIN: Duration = Duration::from_secs(10);
/// How soon a daemon notices that one of its threads has ended.
const NOTICE: Duration = Duration::from_secs(2);

/// A running agent. A crash of its threads costs the process nothing else.
#[derive(Debug)]
pub struct Agent {
    threads: [Contained<io::Error>; 2],
    answered: Arc<Mutex<Option<Instant>>>,
}

type Order = (Question, oneshot::Sender<Reply>);

impl Agent {
    /// Serves the ranks in `scope`, as those of the machine `node`. `helper` is a program and its
    /// arguments that calls [`help`]. If it is empty, the agent has only the clues of `fabtrace run`.
    pub fn start(server: Server, node: String, scope: Scope, helper: Vec<OsString>) -> Self {
        let (queue, inbox) = mpsc::sync_channel(QUEUE);
        let answered = Arc::new(Mutex::new(None));
        let note = Arc::clone(&answered);
        let threads = [
            Contained::start("fabtrace-agent", move |_| {
                keep(Ranks::new(node, scope, helper), &inbox, &note)
            }),
            Contained::start("fabtrace-serve", move |fail| {
                let Err(error) = server.run(move |request| answer(queue.clone(), request));
                fail(error);
            }),
        ];
        Self { threads, answered }
    }

    /// Returns only if it fails.
    pub fn wait(self) -> io::Error {
        while !self.threads.iter().any(Contained::has_ended) {
            thread::sleep(NOTICE);
        }
        let mut errors = self
            .threads
            .iter()
            .filter_map(|it| it.next_before(Instant::now()));
        errors
            .next()
            .unwrap_or_else(|| io::Error::other("a thread of the agent has crashed"))
    }

    /// As of when it last answered, if that was so lately that someone seems to be watching.
    pub fn last_answer(&self) -> Option<Instant> {
        lock(&self.answered).filter(|at| at.elapsed() < WATCHED_WITHIN)
    }
}

/// Is an agent's helper: reads visits from standard input, and writes their clues to standard output.
pub fn help() -> io::Result<()> {
    let visits: Vec<_> = serde_json::from_reader(io::stdin().lock())?;
    fabtrace_examine::visit(&visits, |clues| {
        let _ = serde_json::to_string(&clues).map(|line| writeln!(io::stdout(), "{line}"));
    });
    Ok(())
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

fn keep(mut ranks: Ranks, inbox: &Receiver<Order>, answered: &Mutex<Option<Instant>>) {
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
            Ok((question, client)) => {
                let _ = client.send(ranks.answer(&question));
                *lock(answered) = Some(looked);
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
