//! Events to record, and a recorder to record them.

use std::fs;
use std::path::PathBuf;

use fabtrace_dispatch::{Context, Emitter};
use fabtrace_records::{Recording, files_in};
use fabtrace_sink::event::*;
use fabtrace_sink::{Event, Record};
use fabtrace_testkit::{context, soon};
use support::wait_for;
use tempfile::TempDir;

/// An event with these fields, and defaults for the rest.
macro_rules! event {
    ($name:ident { $($field:ident $(: $value:expr)?),* }) => {{
        #[allow(clippy::needless_update, reason = "some uses name every field")]
        let event = fabtrace_sink::event::$name {
            $($field $(: $value)?,)*
            ..Default::default()
        };
        fabtrace_sink::Event::from(event)
    }};
}
pub(crate) use event;

pub(crate) const OK: Outcome = Outcome::Ok;

pub(crate) fn open(conn: u64, direction: Direction) -> Event {
    event!(ConnOpen {
        conn,
        direction,
        rails: 2,
        peer_rank: 1,
        peer_host: "peer".into()
    })
}

/// A send of 100 bytes, from start to end.
pub(crate) fn send(conn: u64, msg: u64) -> [Event; 2] {
    let (bytes, outcome) = (100, OK);
    [
        event!(SendStart { conn, msg, bytes }),
        event!(SendComplete {
            conn,
            msg,
            bytes,
            outcome
        }),
    ]
}

/// Something for every table. The samples of version 1 hold these, so they never change.
pub(crate) fn troubled_rank() -> Vec<Event> {
    let (send, recv, func) = (Direction::Send, Direction::Recv, Func::AllReduce);
    let (control, fault) = (WaitFor::Control, Fault::PeerDied);
    vec![
        event!(Rail {
            rail: 1,
            name: "eth1".into(),
            provider: "tcp".into()
        }),
        event!(CommOpen {
            comm: 9,
            rank: 3,
            ranks: 4,
            name: "world".into()
        }),
        open(1, send),
        open(2, recv),
        event!(OpStart {
            op: 5,
            comm: 9,
            rank: 3,
            func,
            seq: 41,
            bytes: 4096
        }),
        event!(RecvStart {
            conn: 2,
            op: 5,
            bytes: 4096
        }),
        event!(EagerRecv {
            conn: 2,
            op: 5,
            rail: 1,
            bytes: 64
        }),
        event!(RecvComplete {
            conn: 2,
            op: 5,
            bytes: 64,
            outcome: OK
        }),
        event!(SendStart {
            conn: 1,
            msg: 7,
            op: 5,
            bytes: 4096
        }),
        event!(WaitStart {
            conn: 1,
            msg: 7,
            op: 5,
            reason: control
        }),
        event!(Stall {
            conn: 1,
            msg: 7,
            direction: send,
            reason: control,
            age_ns: 30
        }),
        event!(Error {
            conn: 2,
            direction: recv,
            fault,
            message: "peer died".into()
        }),
        event!(ConnClose {
            conn: 2,
            direction: recv,
            outcome: Outcome::Failed
        }),
    ]
}

/// Records of source 1, at 10, 20, 30 ns and so on.
pub(crate) fn records(events: impl IntoIterator<Item = Event>) -> Vec<Record> {
    let record = |(event, step): (Event, u64)| Record {
        time_ns: step * 10,
        source: 1,
        event,
    };
    events.into_iter().zip(1..).map(record).collect()
}

pub(crate) fn record(events: impl IntoIterator<Item = Event>) -> Recording {
    Recording::from_records(records(events))
}

/// A process with folders of its own, and the smallest recorder.
pub(crate) struct Process {
    pub(crate) context: Context,
    pub(crate) temp: TempDir,
}

impl Process {
    pub(crate) fn new() -> Self {
        let temp = tempfile::tempdir().unwrap();
        let [run, out] = ["run", "out"].map(|name| temp.path().join(name).display().to_string());
        let context = context(&[
            ("FABTRACE_RUN_DIR", &run),
            ("FABTRACE_DIR", &out),
            ("FABTRACE_RECORDER_SIZE", "1MiB"),
        ]);
        Self { context, temp }
    }

    pub(crate) fn recording() -> Self {
        let process = Self::new();
        process.start();
        process
    }

    pub(crate) fn start(&self) {
        let output = fabtrace_recorder::start(&self.context).unwrap();
        self.context.hub.attach("recorder", output);
    }

    pub(crate) fn stop(&self) {
        self.context.hub.detach("recorder", soon());
    }

    /// A new source that has emitted these.
    pub(crate) fn emit(&self, events: impl IntoIterator<Item = Event>) -> Emitter {
        let mut emitter = Emitter::new(&self.context.hub);
        emit(&mut emitter, events);
        emitter
    }

    pub(crate) fn files(&self, folder: &str) -> Vec<PathBuf> {
        files_in(&self.temp.path().join(folder)).unwrap_or_default()
    }

    pub(crate) fn live_path(&self) -> PathBuf {
        let name = format!("run/{}.ftrec", self.context.file_stem());
        self.temp.path().join(name)
    }

    pub(crate) fn live(&self) -> Recording {
        Recording::load(&self.live_path()).unwrap()
    }

    pub(crate) fn live_bytes(&self) -> Vec<u8> {
        self.context.hub.flush(soon());
        fs::read(self.live_path()).unwrap()
    }

    /// Waits for the copy with this reason.
    pub(crate) fn copy(&self, reason: &str) -> Recording {
        let name = format!("out/{}-{reason}.ftrec", self.context.file_stem());
        wait_for(reason, || {
            Recording::load(&self.temp.path().join(&name)).ok()
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop();
    }
}

pub(crate) fn emit(emitter: &mut Emitter, events: impl IntoIterator<Item = Event>) {
    for event in events {
        emitter.advance();
        emitter.emit_any(event);
    }
}
