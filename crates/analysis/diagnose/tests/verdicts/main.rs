//! Verdicts on generated jobs, in the situations that real NCCL gets into.

mod detours;
mod failures;
mod files;
mod hangs;
mod hosts;
mod scene;
mod slowness;

use std::path::Path;

use fabtrace_diagnose::{Kind, Options, Report, Verdict};
use fabtrace_records::Liveness;
use fabtrace_sink::Event;
use fabtrace_sink::event::{Direction, Error, Fault, Func, Outcome, RecvComplete, SendComplete};

use crate::scene::{Comm, MS, Scene};

const COUNT: u64 = 1 << 18;

impl Scene {
    fn world(&mut self, net: bool) -> Comm {
        self.comm("world", (0..self.ranks.len()).collect(), net)
    }

    /// Steps of computing for 10 ms and then reducing.
    fn train(&mut self, comm: &Comm, steps: usize) {
        for _ in 0..steps {
            self.pass(10 * MS);
            self.collective(comm, Func::AllReduce, COUNT);
        }
    }

    /// All other ranks post the next all-reduce.
    fn post_without(&mut self, comm: &Comm, absent: &[usize]) {
        for rank in (0..comm.members.len()).filter(|rank| !absent.contains(rank)) {
            self.post(comm, rank, Func::AllReduce, COUNT);
        }
    }

    /// One end of a connection fails, with the requests that are open on it.
    fn fail(&mut self, who: usize, conn: u64, direction: Direction, fault: Fault) {
        let open = self.recording(who, 0).requests;
        let rank = &mut self.ranks[who];
        let message = fault.name().into();
        rank.emit(Error {
            conn,
            direction,
            dev: 0,
            rail: 1,
            fault,
            message,
            ..Error::default()
        });
        for request in open.iter().filter(|request| request.conn == conn) {
            let (msg, op, outcome) = (request.msg, request.op, Outcome::Failed);
            rank.emit(match direction {
                Direction::Send => Event::from(SendComplete {
                    conn,
                    msg,
                    op,
                    outcome,
                    ..Default::default()
                }),
                _ => RecvComplete {
                    conn,
                    msg,
                    op,
                    outcome,
                    ..Default::default()
                }
                .into(),
            });
        }
    }

    /// A rank of the world's ring dies, and its running neighbours notice.
    fn die(&mut self, world: &Comm, rank: usize) {
        let size = self.ranks.len();
        self.ranks[rank].liveness = Liveness::Dead;
        self.pass(MS);
        let (before, after) = ((rank + size - 1) % size, (rank + 1) % size);
        for (who, from, direction) in [
            (before, before, Direction::Send),
            (after, rank, Direction::Recv),
        ] {
            if self.ranks[who].liveness == Liveness::Running {
                self.fail(who, world.conn(from), direction, Fault::PeerDied);
            }
        }
    }

    fn diagnose(&self) -> Report {
        self.diagnose_without(&[])
    }

    fn diagnose_without(&self, missing: &[usize]) -> Report {
        let dir = tempfile::tempdir().unwrap();
        self.save(
            dir.path(),
            (0..self.ranks.len()).filter(|who| !missing.contains(who)),
        );
        diagnose(dir.path())
    }
}

/// A job of one rank a host that has trained for a while.
fn trained(ranks: usize) -> (Scene, Comm) {
    trained_in(Scene::new(1, ranks, 1), true)
}

fn trained_in(mut scene: Scene, net: bool) -> (Scene, Comm) {
    let world = scene.world(net);
    scene.train(&world, 12);
    (scene, world)
}

fn diagnose(dir: &Path) -> Report {
    fabtrace_diagnose::diagnose(&[dir.to_owned()], &Options::default()).unwrap()
}

/// Asserts that there is one finding, of this kind and blaming this rank.
#[track_caller]
fn assert_finds(report: &Report, kind: Kind, rank: Option<i32>) {
    let found: Vec<_> = report
        .findings
        .iter()
        .map(|f| (f.kind, f.culprit.rank))
        .collect();
    assert_eq!(found, [(kind, rank)], "{report}");
}

#[track_caller]
fn assert_healthy(report: &Report) {
    assert_eq!(report.verdict, Verdict::Healthy, "{report}");
}

#[track_caller]
fn assert_says(report: &Report, phrase: &str) {
    let text = report
        .to_string()
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    assert!(text.contains(phrase), "no {phrase:?} in:\n{report}");
}
