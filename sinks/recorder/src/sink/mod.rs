//! The running sink: its file and its two threads.
//!
//! One thread only beats. The other does all the I/O, so that a stuck file server cannot make a
//! healthy process look frozen.

mod copier;
mod leftovers;
mod live_file;

use std::sync::{Arc, mpsc};
use std::thread::Thread;
use std::time::Instant;

use fabtrace_sink::Interest;
use fabtrace_sink::runtime::{self, Context, Output, StartError, Tap, clock, spawn};

use self::copier::{Command, Copier};
use self::live_file::LiveFile;
use crate::HEARTBEAT;
use crate::layout::{TableId, header};
use crate::write::{RecorderTap, Store};

struct Recorder {
    store: Arc<Store>,
    commands: mpsc::Sender<Command>,
    copier: Thread,
}

/// Starts the sink.
pub fn start(context: &Context) -> Result<Arc<dyn Output>, StartError> {
    let file = LiveFile::create(context)?;
    let store = Arc::clone(&file.store);

    let (beating, ended) = mpsc::channel::<()>();
    let heart = Arc::clone(&store);
    let beat = move || {
        while ended.recv_timeout(HEARTBEAT) == Err(mpsc::RecvTimeoutError::Timeout) {
            heart.beat(clock::now_ns(), clock::wall_ns());
        }
    };
    spawn("fabtrace-beat", beat).map_err(StartError::no_thread)?;

    let (commands, inbox) = mpsc::channel();
    let copier = Copier::new(context, file);
    let copy = move || {
        copier.run(&inbox);
        drop(beating);
    };
    let copier = spawn("fabtrace-record", copy).map_err(StartError::no_thread)?;
    let copier = store
        .watcher
        .get_or_init(|| copier.thread().clone())
        .clone();
    Ok(Arc::new(Recorder {
        store,
        commands,
        copier,
    }))
}

impl Recorder {
    fn ask(&self, command: fn(mpsc::Sender<()>) -> Command, deadline: Instant) {
        let (done, wait) = mpsc::channel();
        if self.commands.send(command(done)).is_ok() {
            self.copier.unpark();
            // A copy that is stuck is left behind.
            let _ = wait.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }
}

impl Output for Recorder {
    fn interest(&self) -> Interest {
        RecorderTap::INTEREST
    }

    fn tap(&self, source: u32) -> Box<dyn Tap> {
        Box::new(RecorderTap::new(&self.store, source))
    }

    fn flush(&self, deadline: Instant) {
        self.ask(Command::Flush, deadline);
    }

    fn stop(&self, deadline: Instant) {
        if runtime::exiting() {
            self.store.set(header::EXITED, 1);
        }
        self.ask(Command::Stop, deadline);
    }

    fn dropped(&self) -> u64 {
        self.store.missed(TableId::Ring)
    }
}
