//! Being a rank.

use std::env;
use std::fmt::Debug;
use std::ops::Deref;
use std::str::FromStr;

use fabtrace_driver::{Handle, Net, Plugin, Receiver, Sender, poll};

use crate::{Board, library, limit};

pub(crate) const ARGUMENT: &str = "TEST_ARGUMENT";
pub(crate) const BOARD: &str = "TEST_BOARD";
pub(crate) const RANKS: &str = "TEST_RANKS";
pub(crate) const VERSION: &str = "TEST_ABI_VERSION";

/// One process of a job. It derefs to the job's [`Board`].
#[derive(Debug)]
pub struct Rank {
    index: usize,
    count: usize,
    board: Board,
}

impl Rank {
    pub(crate) fn from_environment() -> Option<Self> {
        let board = Board(env::var_os(BOARD)?.into());
        Some(Self {
            index: variable("RANK")?,
            count: variable(RANKS)?,
            board,
        })
    }

    /// Which rank this is.
    pub fn index(&self) -> usize {
        self.index
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.count
    }

    /// What the test gave to [`Job::argument`](crate::Job::argument).
    pub fn argument<T: FromStr<Err: Debug>>(&self) -> T {
        variable(ARGUMENT).expect("the job has an argument")
    }

    /// Waits until every rank has reached the barrier of this name, without calling the plugin.
    #[track_caller]
    pub fn barrier(&self, name: &str) {
        self.put(&format!("{name}.{}", self.index), []);
        for rank in 0..self.count {
            self.get(&format!("{name}.{rank}"));
        }
    }

    /// Loads the built library.
    pub fn plugin(&self) -> Plugin {
        let plugin = match variable(VERSION) {
            Some(version) => Plugin::open_version(library(), version),
            None => Plugin::open(library()),
        };
        plugin.expect("the library loads")
    }

    /// Loads the built library and initialises it.
    pub fn net(&self) -> Net {
        self.plugin().init(1).expect("init")
    }

    /// Waits for a listener's handle.
    #[track_caller]
    pub fn handle(&self, key: &str) -> Handle {
        self.get(key).try_into().expect("the value is a handle")
    }

    /// Connects, on device 0, to the rank that accepts under the same `name`.
    #[track_caller]
    pub fn connect(&self, net: &Net, name: &str) -> Sender {
        let mut handle = self.handle(name);
        poll(limit(), "connect", || net.connect(0, &mut handle)).expect(name)
    }

    /// Accepts, on device 0, the rank that connects under the same `name`.
    #[track_caller]
    pub fn accept(&self, net: &Net, name: &str) -> Receiver {
        let mut listener = net.listen(0).expect(name);
        self.put(name, listener.handle());
        let receiver = poll(limit(), "accept", || listener.accept()).expect(name);
        listener.close().expect(name);
        receiver
    }

    /// Connects to the next rank and accepts the previous one. Call it once in a job.
    #[track_caller]
    pub fn ring(&self, net: &Net) -> (Sender, Receiver) {
        self.ring_named(net, "ring")
    }

    /// Makes one more [`ring`](Self::ring), under a name of its own.
    #[track_caller]
    pub fn ring_named(&self, net: &Net, name: &str) -> (Sender, Receiver) {
        let listener = net.listen(0).expect("listen");
        self.put(&format!("{name}.{}", self.index), listener.handle());
        let next = self.handle(&format!("{name}.{}", (self.index + 1) % self.count));
        net.connect_and_accept(0, next, listener, limit())
            .expect("the ring connects")
    }
}

impl Deref for Rank {
    type Target = Board;

    fn deref(&self) -> &Board {
        &self.board
    }
}

fn variable<T: FromStr<Err: Debug>>(name: &str) -> Option<T> {
    env::var(name).ok().map(|text| text.parse().expect(name))
}
