//! A seeded job with one fault, and its records.

use std::path::Path;

use fabtrace_diagnose::{Options, Report};
use fabtrace_records::{Ending, Liveness, Recording};
use fabtrace_sink::event::Func;
use fastrand::Rng;

use crate::machine::{MS, Machine, NEVER, SECOND, Work};
use crate::shapes::Shape;

const STEP: u64 = 40 * MS;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fault {
    None,
    /// Rank 0 evaluates every 25 steps and checkpoints every 40.
    Chores,
    Loader,
    GpuHang,
    Stop,
    /// It gets SIGKILL, and the launcher ends the others 50 ms later.
    Kill,
    /// All get SIGKILL, one after another.
    Cancel,
    Datatype,
    Splits,
    Order,
    SkipStep,
    SlowCpu,
    SlowGpu,
    /// It pauses at every tenth step.
    Pauses,
    SlowLink,
    StuckLink,
}

#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) shape: Shape,
    pub(crate) fault: Fault,
    pub(crate) network: bool,
    pub(crate) ranks: usize,
    pub(crate) culprit: usize,
    pub(crate) steps: u64,
    /// The step at which the fault strikes, or from which it lasts.
    pub(crate) at: u64,
    /// What a straggler adds to a step, on average.
    pub(crate) delay: u64,
    seed: u64,
}

impl Job {
    pub(crate) fn new(shape: Shape, fault: Fault, network: bool, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let ranks = 2 * random.usize(2..=4);
        let (steps, at) = match fault {
            Fault::SlowCpu | Fault::SlowGpu | Fault::Pauses => (120, 0),
            Fault::Chores => (300, 0),
            Fault::SlowLink | Fault::None => (30, 0),
            _ => (20, random.u64(5..15)),
        };
        Self {
            shape,
            fault,
            network,
            ranks,
            culprit: if fault == Fault::Chores {
                0
            } else {
                random.usize(..ranks)
            },
            steps,
            at,
            delay: random.u64(STEP * 13 / 100..STEP / 2),
            seed,
        }
    }

    pub(crate) fn diagnose(&self) -> Report {
        let dir = tempfile::tempdir().unwrap();
        for (who, recording) in self.recordings().iter().enumerate() {
            recording
                .save(&dir.path().join(format!("{who}.ftrec")))
                .unwrap();
        }
        diagnose(dir.path())
    }

    /// The job after it has run, and when it is looked at.
    pub(crate) fn run(&self) -> (Machine, u64) {
        let mut machine = Machine::default();
        machine.comms = self.shape.comms(self.ranks);
        (machine.graph, machine.network) = (self.shape == Shape::Graph, self.network);
        machine.delays.extend(match self.fault {
            Fault::SlowLink => Some((self.culprit, (5 * MS, 0))),
            Fault::StuckLink => Some((self.culprit, (NEVER, 0))),
            _ => None,
        });
        let end_ns = machine.run(Vec::from_iter(
            (0..self.ranks).map(|rank| self.program(rank)),
        ));
        let wait_ns = match self.fault {
            Fault::Loader | Fault::GpuHang | Fault::Stop | Fault::StuckLink => 4 * SECOND,
            Fault::Order | Fault::SkipStep => 4 * SECOND,
            Fault::Kill | Fault::Cancel => 50 * MS,
            _ => 0,
        };
        (machine, end_ns + wait_ns)
    }

    fn recordings(&self) -> Vec<Recording> {
        let (machine, now_ns) = self.run();
        let mut random = Rng::with_seed(self.seed);
        let recording = |who: usize| {
            let is_culprit = who == self.culprit;
            let (liveness, early_ns, signal) = match self.fault {
                Fault::Stop if is_culprit => (Liveness::Stopped, 4 * SECOND, None),
                Fault::Kill if is_culprit => (Liveness::Dead, 50 * MS, Some(9)),
                Fault::Kill => (Liveness::Dead, 0, Some(15)),
                Fault::Cancel => (Liveness::Dead, random.u64(..40 * MS), Some(9)),
                _ => (Liveness::Running, 0, None),
            };
            // Hosts agree on the time as well as NTP lets them.
            let ahead_ns = if self.network {
                random.u64(..MS / 2)
            } else {
                0
            };
            let mut recording =
                Recording::from_records(machine.records(who, now_ns - early_ns, ahead_ns));
            let moment = &mut recording.moment;
            moment.ending = signal.map(|signal| Ending {
                wall_ns: moment.taken_wall_ns,
                status: Some(signal),
            });
            (moment.liveness, moment.taken_wall_ns) = (liveness, moment.taken_wall_ns + early_ns);
            recording
        };
        (0..self.ranks).map(recording).collect()
    }

    fn program(&self, rank: usize) -> Vec<Work> {
        let mut random = Rng::with_seed(self.seed << 8 | rank as u64);
        let step = |number| {
            let mut work = self.shape.step(rank, self.ranks, number, &mut random);
            if rank == self.culprit && number >= self.at {
                self.spoil(&mut work, number);
            }
            work
        };
        (0..self.steps).flat_map(step).collect()
    }

    fn spoil(&self, work: &mut Vec<Work>, number: u64) {
        let (now, last) = (number == self.at, work.len() - 2);
        match self.fault {
            Fault::Loader | Fault::Stop | Fault::Kill | Fault::Cancel => {
                work.insert(0, Work::Cpu(NEVER))
            }
            Fault::GpuHang if now => work.insert(0, Work::Gpu(NEVER)),
            Fault::SlowCpu => work.insert(0, Work::Cpu(self.delay)),
            Fault::SlowGpu => work.insert(1, Work::Gpu(self.delay)),
            Fault::Pauses if number.is_multiple_of(10) => {
                work.insert(0, Work::Cpu(10 * self.delay))
            }
            Fault::Chores if number % 40 == 39 => work.push(Work::Cpu(2500 * MS)),
            Fault::Chores if number % 25 == 24 => work.push(Work::Cpu(400 * MS)),
            Fault::Order if now => work.swap(last - 1, last),
            Fault::SkipStep if now => drop(work.drain(1..last)),
            Fault::Datatype if now => {
                if let Work::Launch(_, calls) = &mut work[last] {
                    calls[0].datatype = "ncclInt32";
                }
            }
            Fault::Splits if now => {
                let launches = work.iter_mut().filter_map(|work| match work {
                    Work::Launch(_, calls) => Some(calls),
                    _ => None,
                });
                let sends = launches.flatten().filter(|call| call.func == Func::Send);
                let wrong = if self.shape == Shape::Experts { 2 } else { 1 };
                sends.take(wrong).for_each(|send| send.count += 100);
            }
            _ => {}
        }
    }
}

pub(crate) fn diagnose(dir: &Path) -> Report {
    fabtrace_diagnose::diagnose(&[dir.to_owned()], &Options::default()).unwrap()
}
