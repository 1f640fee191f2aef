//! A ring of ranks whose true times are known, and whose clocks are as wrong as a test likes.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use fabtrace_export::{Format, Job, Selection, Summary};
use fabtrace_sink::event::{self, Direction, Func, Outcome};
use fabtrace_sink::{Event, Record};
use fabtrace_timeline::{Batch, Destination, Encoder, Options, Timeline};

/// When the first all-reduce begins.
pub(crate) const START_NS: u64 = 1_800_000_000_000_000_000;
/// From one all-reduce to the next. Each sends one message per rank, and takes under 100 µs.
pub(crate) const PERIOD_NS: u64 = 10_000_000;
/// No message is quicker.
const LATENCY_NS: u64 = 5_000;

pub(crate) struct Ring {
    pub(crate) ranks: u64,
    pub(crate) rounds: u64,
    /// Whether messages go with no control message, so that all traffic runs one way round.
    pub(crate) eager: bool,
    /// How many nanoseconds ahead a rank's clock is, so many seconds into the job.
    pub(crate) ahead: fn(u64, f64) -> f64,
}

impl Default for Ring {
    fn default() -> Self {
        Self {
            ranks: 4,
            rounds: 100,
            eager: false,
            ahead: |_, _| 0.0,
        }
    }
}

impl Ring {
    /// Each rank has a host of its own, and they all have one pid.
    fn process(&self, rank: u64) -> event::Process {
        let host = format!("node{rank}").as_str().into();
        event::Process {
            process: 100 + rank,
            pid: 7,
            rank: rank as i32,
            host,
            ..Default::default()
        }
    }

    pub(crate) fn records(&self, rank: u64) -> impl Iterator<Item = Record> {
        let (next, previous) = (
            (rank + 1) % self.ranks,
            (rank + self.ranks - 1) % self.ranks,
        );
        let open = |conn, direction, peer: u64| {
            let (peer_process, peer_rank) = (100 + peer, peer as i32);
            event::ConnOpen {
                conn,
                direction,
                rails: 1,
                peer_process,
                peer_rank,
                ..Default::default()
            }
            .into()
        };
        let identity: [Event; 3] = [
            self.process(rank).into(),
            open(rank + 1, Direction::Send, next),
            open(previous + 1, Direction::Recv, previous),
        ];
        let rounds = (0..self.rounds).flat_map(move |round| self.round(rank, previous, round));
        identity
            .map(|event| (0, event))
            .into_iter()
            .chain(rounds)
            .map(move |(since_ns, event)| {
                let source = if matches!(event, Event::OpStart(_) | Event::OpComplete(_)) {
                    2
                } else {
                    1
                };
                Record {
                    time_ns: self.clock(rank, since_ns),
                    source,
                    event,
                }
            })
    }

    fn clock(&self, rank: u64, since_ns: u64) -> u64 {
        (START_NS + since_ns)
            .saturating_add_signed((self.ahead)(rank, since_ns as f64 / 1e9) as i64)
    }

    /// Events and their true times since the start.
    fn round(&self, rank: u64, previous: u64, msg: u64) -> Vec<(u64, Event)> {
        let delay = |conn: u64, leg: u64| {
            LATENCY_NS + fastrand::Rng::with_seed(msg << 20 | conn << 1 | leg).u64(..20_000)
        };
        let (at, op, bytes, outcome, dev, rail) =
            (msg * PERIOD_NS, msg + 1, 4096, Outcome::Ok, 0, 0);
        let (posted, sent) = (at + 1_000, at + 30_000);
        let path = if self.eager {
            event::Path::Eager
        } else {
            event::Path::Write
        };
        let (func, comm, seq) = (Func::AllReduce, 9, msg);
        let (start_ns, end_ns) = (self.clock(rank, at), self.clock(rank, at + 60_000));
        let mut events = vec![
            (
                at,
                event::OpStart {
                    op,
                    comm,
                    func,
                    seq,
                    ..Default::default()
                }
                .into(),
            ),
            (
                at + 90_000,
                event::OpComplete {
                    op,
                    comm,
                    func,
                    seq,
                    start_ns,
                    end_ns,
                    outcome,
                    ..Default::default()
                }
                .into(),
            ),
        ];

        let conn = rank + 1;
        events.push((
            sent,
            event::SendStart {
                conn,
                msg,
                op,
                bytes,
            }
            .into(),
        ));
        if !self.eager {
            events.extend([
                (
                    posted + delay(conn, 0),
                    event::CtrlRecv {
                        conn,
                        msg,
                        op: 0,
                        dev,
                        rail,
                        bytes,
                    }
                    .into(),
                ),
                (
                    sent,
                    event::WriteSegmentStart {
                        conn,
                        msg,
                        op,
                        dev,
                        rail,
                        bytes,
                    }
                    .into(),
                ),
                (
                    sent + 900,
                    event::WriteSegmentComplete {
                        conn,
                        msg,
                        op,
                        dev,
                        rail,
                        bytes,
                        outcome,
                    }
                    .into(),
                ),
            ]);
        }
        events.push((
            sent + 900,
            event::SendComplete {
                conn,
                msg,
                op,
                bytes,
                path,
                outcome,
            }
            .into(),
        ));

        let conn = previous + 1;
        events.push((
            posted,
            event::RecvStart {
                conn,
                msg,
                op,
                bytes,
            }
            .into(),
        ));
        if !self.eager {
            events.push((
                posted,
                event::CtrlWriteStart {
                    conn,
                    msg,
                    op,
                    dev,
                    rail,
                    bytes,
                }
                .into(),
            ));
        }
        events.push((
            sent + delay(conn, 1),
            event::RecvComplete {
                conn,
                msg,
                op,
                bytes,
                path,
                outcome,
            }
            .into(),
        ));
        events.sort_by_key(|&(time_ns, _)| time_ns);
        events
    }

    /// Leaves a trace of each rank.
    pub(crate) fn run(&self, dir: &Path) {
        for rank in 0..self.ranks {
            self.save(
                rank,
                &dir.join(format!("{rank}.pftrace")),
                self.records(rank),
            );
        }
    }

    /// Writes a trace as the sink does.
    pub(crate) fn save(&self, rank: u64, path: &Path, records: impl Iterator<Item = Record>) {
        let (mut file, process) = (File::create(path).unwrap(), self.process(rank));
        let encoder = Encoder::live(Destination::File { sequence: 0 }, process.process);
        let mut timeline = Timeline::new(encoder, process, Options::default());
        let (mut batch, mut records) = (Batch::default(), records.peekable());
        while records.peek().is_some() {
            for record in records.by_ref().take(100) {
                timeline.record(&record);
                batch.push(&record);
            }
            timeline.canvas().records(process.process, &mut batch);
            file.write_all(timeline.canvas().bytes()).unwrap();
            timeline.canvas().clear();
        }
    }
}

pub(crate) fn export(
    dir: &Path,
    selection: &Selection,
    format: Format,
    out: &mut dyn Write,
) -> Summary {
    let job = Job::survey(&[PathBuf::from(dir)], &mut |_| {}).unwrap();
    job.write(selection, format, out, &mut |_| {}).unwrap()
}
