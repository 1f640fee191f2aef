//! What a recorder file holds, as plain data.
//!
//! Times ending in `_ns` are on the process's event clock, unless their name says `wall`.

use std::fmt;

use fabtrace_sink::event::{
    CallStall, CommOpen, ConnOpen, Direction, Error, Fault, Func, OpBegin, OpStart, Outcome,
    Process, Rail, Stall, WaitFor,
};

use serde::{Deserialize, Serialize};

use crate::{Digest, Ending, Outage, Pace, Records, Weighting};

/// The most rails that a device has.
pub const MAX_RAILS: usize = 4;

/// One process at one moment.
///
/// The parts of a recording of a busy process are read one after another, so they may be some
/// milliseconds apart. Those of a process that hangs, or is stopped or dead, agree.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Recording {
    /// Who it is.
    pub process: Process,
    /// When and why this copy was taken.
    pub moment: Moment,
    /// Each setting's name and value.
    pub settings: Vec<(String, String)>,
    /// Its rails.
    pub rails: Vec<Rail>,
    /// Its ends of connections, oldest first. Closed ones stay until their room is needed.
    pub connections: Vec<Connection>,
    /// Its communicators, oldest first. Closed ones stay until their room is needed.
    pub communicators: Vec<Communicator>,
    /// All its traffic, by device and direction, forgotten connections included.
    pub totals: Vec<Total>,
    /// Its first errors, oldest first.
    pub errors: Vec<Timed<Error>>,
    /// Its latest stalls, oldest first. Those that last are also marked in `requests`.
    pub stalls: Vec<Timed<Stall>>,
    /// The rails that its links have lost, by their latest loss. Those that are back stay until
    /// their room is needed.
    pub outages: Vec<Outage>,
    /// The rails whose share its links have changed, by their latest change. They stay likewise.
    pub weightings: Vec<Weighting>,
    /// Its open sends and receives, oldest first.
    pub requests: Vec<Request>,
    /// Its open collectives and P2p operations, oldest first.
    pub operations: Vec<Timed<OpStart>>,
    /// Its calls that NCCL has not got as far as enqueueing.
    pub calls: Vec<Timed<CallStall>>,
    /// The beginnings of those open operations whose kernel has begun.
    pub begun: Vec<OpBegin>,
    /// The last operation to start for each communicator, rank, function and P2p peer, oldest
    /// first. It has ended unless it is also in `operations`.
    pub latest: Vec<Timed<OpStart>>,
    /// Its sums at the last heartbeat and at some earlier ones, oldest first.
    pub paces: Vec<Timed<Pace>>,
    /// Its latest events.
    pub records: Records,
    /// What is missing, beyond the old events that the ring has overwritten.
    pub gaps: Vec<Gap>,
}

impl Recording {
    /// How long before the copy was taken `time_ns` was.
    pub fn age_ns(&self, time_ns: u64) -> u64 {
        self.moment.taken_ns().saturating_sub(time_ns)
    }

    /// The value of the setting with this full name, as the process had it.
    pub fn setting(&self, name: &str) -> Option<&str> {
        let mut settings = self.settings.iter();
        settings.find_map(|(known, value)| (known == name).then_some(value.as_str()))
    }

    /// The permissions of the files that are saved about its process.
    pub fn mode(&self) -> u32 {
        match (self.setting("FABTRACE_SHARE_DUMPS")).map(fabtrace_settings::parse::switch) {
            Some(Ok(true)) => 0o666,
            _ => 0o600,
        }
    }

    /// Whether anything has failed, or was given up before it ended.
    pub fn has_failed(&self) -> bool {
        let mut totals = self.totals.iter();
        self.moment.errors > 0
            || self.moment.unfinished > 0
            || totals.any(|total| total.counters.failed > 0)
    }

    /// Whether a link has ever lost a rail, or found one slow.
    pub fn has_detours(&self) -> bool {
        !self.outages.is_empty() || self.weightings.iter().any(|it| it.slow_speed().is_some())
    }

    /// Whether anything has failed or is still open.
    pub fn is_troubled(&self) -> bool {
        self.has_failed()
            || !self.requests.is_empty()
            || !self.operations.is_empty()
            || !self.calls.is_empty()
    }
}

/// When and why a copy was taken, and how the process was then.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Moment {
    /// Why it was taken.
    pub reason: Reason,
    /// How the process was.
    pub liveness: Liveness,
    /// When it was taken, by the wall clock of the process's host.
    pub taken_wall_ns: u64,
    /// When the recorder started. Work from before then is in no counter and no table.
    pub started_ns: u64,
    /// The last heartbeat. The recorder's own thread beats every [`HEARTBEAT`](crate::HEARTBEAT).
    pub heartbeat_ns: u64,
    /// The same heartbeat, by the wall clock.
    pub heartbeat_wall_ns: u64,
    /// Events up to this time may have been overwritten; later ones have not. 0 if none were.
    pub overwritten_ns: u64,
    /// How many errors there have been.
    pub errors: u64,
    /// How many stalls there have been.
    pub stalls: u64,
    /// How many operations were given up before they ended.
    pub unfinished: u64,
    /// How the process ended, if `fabtrace run` saw it.
    pub ending: Option<Ending>,
    /// How much faster the wall clock ran than the event clock, in parts per billion.
    pub drift_ppb: i32,
    /// Whether its area was out of reach, so that up to [`COPY_LAG`](crate::COPY_LAG) may be missing
    /// at the end.
    pub may_lag: bool,
}

impl Moment {
    /// A time of the event clock, on the wall clock.
    pub fn wall_ns(&self, time_ns: u64) -> u64 {
        let since = time_ns.wrapping_sub(self.heartbeat_ns).cast_signed();
        let drift = (since as f64 * f64::from(self.drift_ppb) / 1e9) as i64;
        (self.heartbeat_wall_ns).wrapping_add_signed(since.wrapping_add(drift))
    }

    /// When the copy was taken, on the event clock.
    pub fn taken_ns(&self) -> u64 {
        self.heartbeat_ns.saturating_add(self.silence_ns())
    }

    /// How long the heartbeat had been missing. A process that holds its lock but is silent for
    /// long is frozen, for example by its cgroup.
    pub fn silence_ns(&self) -> u64 {
        self.taken_wall_ns.saturating_sub(self.heartbeat_wall_ns)
    }
}

macro_rules! named {
    ($(#[$doc:meta] $name:ident { $($(#[$meta:meta])+ $variant:ident = $text:literal,)+ })+) => {$(
        #[$doc]
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum $name { $($(#[$meta])+ $variant,)+ }

        impl $name {
            /// Every value, in the order of its encoding. New ones go at the end.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Its name in output.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $text,)+ }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }
    )+};
}

named! {
    /// Why a copy was taken.
    Reason {
        /// Someone read the live file, as `fabtrace snapshot` does.
        #[default]
        Snapshot = "snapshot",
        /// The process reported a stall.
        Stall = "stall",
        /// The process reported an error.
        Error = "error",
        /// The process was exiting.
        Exit = "exit",
        /// Every request that had stalled has ended well.
        Recovered = "recovered",
    }

    /// How a process was when the copy was taken.
    Liveness {
        /// It cannot be told: the live file was moved from where its process wrote it.
        #[default]
        Unknown = "unknown",
        /// It existed.
        Running = "running",
        /// A signal or a debugger had stopped it.
        Stopped = "stopped",
        /// It had ended without running its exit handlers: it was killed or it crashed.
        Dead = "dead",
        /// It had called `exit`. That was clean unless [`Recording::is_troubled`].
        Exited = "exited",
    }
}

/// An event and its time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Timed<E> {
    /// When it happened.
    pub time_ns: u64,
    /// What happened.
    pub event: E,
}

/// One end of a connection.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Connection {
    /// Its id, direction, device and peer.
    pub open: ConnOpen,
    /// When it opened.
    pub opened_ns: u64,
    /// When and how it closed.
    pub closed: Option<Timed<Outcome>>,
    /// When and why it failed.
    pub failed: Option<Timed<Fault>>,
    /// When the last request was posted, and its `msg`.
    pub last_posted: Option<Timed<u64>>,
    /// When the last request ended well, and its `msg`.
    pub last_completed: Option<Timed<u64>>,
    /// Its traffic.
    pub counters: Counters,
}

/// The traffic of one device in one direction.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Total {
    /// The device.
    pub dev: u32,
    /// The direction.
    pub direction: Direction,
    /// The traffic.
    pub counters: Counters,
}

/// Exact counts, whatever the ring has overwritten.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counters {
    /// Requests posted.
    pub posted: u64,
    /// Requests that ended well.
    pub completed: u64,
    /// Requests that failed or were aborted.
    pub failed: u64,
    /// Payload of those that ended well.
    pub bytes: u64,
    /// The time for which those were open, summed.
    pub open_ns: u64,
    /// Finished waits of sends for the peer's control message, summed.
    pub control_wait_ns: u64,
    /// Finished waits of sends under back-pressure, summed.
    pub back_pressure_ns: u64,
    /// Payload that each rail has carried, eagerly or in segments.
    pub rail_bytes: [u64; MAX_RAILS],
}

impl Counters {
    /// Combines each count with its like in `other`, to make a sum or a difference.
    #[must_use]
    pub fn zip(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            posted: combine(self.posted, other.posted),
            completed: combine(self.completed, other.completed),
            failed: combine(self.failed, other.failed),
            bytes: combine(self.bytes, other.bytes),
            open_ns: combine(self.open_ns, other.open_ns),
            control_wait_ns: combine(self.control_wait_ns, other.control_wait_ns),
            back_pressure_ns: combine(self.back_pressure_ns, other.back_pressure_ns),
            rail_bytes: std::array::from_fn(|i| combine(self.rail_bytes[i], other.rail_bytes[i])),
        }
    }
}

/// This process's membership of a communicator.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Communicator {
    /// Its id, size and name, and this process's rank.
    pub open: CommOpen,
    /// When it was joined.
    pub opened_ns: u64,
    /// When it was left.
    pub closed_ns: Option<u64>,
    /// Digests of this rank's collectives, at some round counts.
    pub digests: [Option<Digest>; crate::digest::LEVELS],
}

/// An open send, or one buffer of an open receive.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Request {
    /// Its connection.
    pub conn: u64,
    /// Whether it sends or receives.
    pub direction: Direction,
    /// Its message.
    pub msg: u64,
    /// Its operation; 0 if not known.
    pub op: u64,
    /// The size of the message or buffer.
    pub bytes: u64,
    /// When it was posted.
    pub started_ns: u64,
    /// What it waits for.
    pub waiting: WaitFor,
    /// A bit for each rail on which its segment, eager packet or control message has not left.
    pub rails_busy: u8,
    /// A bit for each rail on which its payload has left or landed.
    pub rails_done: u8,
    /// Whether it was reported as a stall.
    pub stalled: bool,
}

/// What tells one series of sequence numbers from another: communicator, rank, function, and the
/// peer of a P2p operation.
pub fn series(op: &OpStart) -> (u64, i32, Func, Option<i32>) {
    let peer = matches!(op.func, Func::Send | Func::Recv).then_some(op.peer);
    (op.comm, op.rank, op.func, peer)
}

/// Something that a recording lacks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    /// Where.
    pub part: Part,
    /// Why.
    pub loss: Loss,
    /// How many entries; 0 if not known.
    pub count: u64,
}

named! {
    /// A part of a recording.
    Part {
        /// Any part.
        #[default]
        File = "entries",
        /// [`Recording::rails`].
        Rails = "rails",
        /// [`Recording::connections`].
        Connections = "connections",
        /// [`Recording::communicators`].
        Communicators = "communicators",
        /// [`Recording::totals`].
        Totals = "totals",
        /// [`Recording::errors`].
        Errors = "errors",
        /// [`Recording::stalls`].
        Stalls = "stalls",
        /// [`Recording::requests`].
        Requests = "open requests",
        /// [`Recording::operations`].
        Operations = "open operations",
        /// [`Recording::latest`].
        Latest = "latest operations",
        /// [`Recording::records`].
        Records = "events",
        /// [`Recording::paces`].
        Beats = "heartbeats",
        /// [`Recording::outages`] and [`Recording::weightings`].
        Detours = "lost and reweighted rails",
    }

    /// Why entries are missing.
    Loss {
        /// They are damaged, or changed each time they were read.
        #[default]
        Torn = "they are torn or damaged",
        /// The file ends before them.
        Cut = "the file is cut short",
        /// The recorder had no room for them.
        Full = "the recorder had no room; a larger FABTRACE_RECORDER_SIZE gives more",
        /// A later release wrote them.
        Newer = "a later release wrote them",
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.count {
            0 => write!(f, "some {} are missing: {}", self.part, self.loss),
            count => write!(f, "{count} of the {} are missing: {}", self.part, self.loss),
        }
    }
}
