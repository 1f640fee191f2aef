//! One step of each shape of training job.

use fabtrace_sink::event::Func;
use fastrand::Rng;

use crate::machine::{Call, MS, US, Work};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shape {
    Ddp,
    Fsdp,
    TensorByData,
    Pipeline,
    Experts,
    Graph,
    /// A thousand collectives a step.
    Many,
}

const WORLD: usize = 0;
const MICROBATCHES: usize = 4;

fn call(func: Func, peer: usize, count: u64) -> Call {
    let datatype = "ncclFloat32";
    Call {
        func,
        peer,
        count,
        datatype,
    }
}

fn collective(comm: usize, func: Func, count: u64) -> Work {
    Work::Launch(comm, vec![call(func, 0, count)])
}

impl Shape {
    pub(crate) const ALL: [Self; 6] = [
        Self::Ddp,
        Self::Fsdp,
        Self::TensorByData,
        Self::Pipeline,
        Self::Experts,
        Self::Graph,
    ];

    /// The world; and for tensor by data, the pairs and then the even and the odd ranks.
    pub(crate) fn comms(self, ranks: usize) -> Vec<Vec<usize>> {
        let mut comms = vec![Vec::from_iter(0..ranks)];
        if self == Self::TensorByData {
            comms.extend((0..ranks / 2).map(|pair| vec![2 * pair, 2 * pair + 1]));
            comms.extend([0, 1].map(|first| (first..ranks).step_by(2).collect()));
        }
        comms
    }

    /// It takes about 40 ms, and ends with an all-reduce of the whole job, whose result is read.
    pub(crate) fn step(
        self,
        rank: usize,
        ranks: usize,
        number: u64,
        random: &mut Rng,
    ) -> Vec<Work> {
        let mut noisy = |time: u64| random.u64(time * 9 / 10..=time * 11 / 10);
        let mut work = vec![Work::Cpu(noisy(2 * MS))];
        let mut compute = |work: &mut Vec<Work>, time| work.push(Work::Gpu(noisy(time)));
        match self {
            Self::Ddp | Self::Graph => {
                for count in [1 << 19, 3 << 19] {
                    compute(&mut work, 18 * MS);
                    work.push(collective(WORLD, Func::AllReduce, count));
                }
            }
            Self::Many => {
                for _ in 0..999 {
                    compute(&mut work, 30 * US);
                    work.push(collective(WORLD, Func::AllReduce, 2048));
                }
            }
            Self::Fsdp | Self::TensorByData => {
                let (pair, data) = match self {
                    Self::Fsdp => (None, WORLD),
                    _ => (Some(1 + rank / 2), 1 + ranks / 2 + rank % 2),
                };
                for func in [Func::AllGather, Func::ReduceScatter] {
                    for _ in 0..3 {
                        work.push(collective(data, func, 1 << 18));
                        compute(&mut work, 6 * MS);
                        work.extend(pair.map(|pair| collective(pair, Func::AllReduce, 1 << 17)));
                    }
                }
                work.extend(pair.map(|pair| collective(pair, Func::AllReduce, 1)));
            }
            Self::Pipeline => {
                let (before, after) = (rank.checked_sub(1), Some(rank + 1).filter(|&r| r < ranks));
                let p2p = |func, peer| Work::Launch(WORLD, vec![call(func, peer, 1 << 18)]);
                for (from, to) in [(before, after), (after, before)] {
                    for _ in 0..MICROBATCHES {
                        work.extend(from.map(|peer| p2p(Func::Recv, peer)));
                        compute(&mut work, 18 * MS / (MICROBATCHES + ranks - 1) as u64);
                        work.extend(to.map(|peer| p2p(Func::Send, peer)));
                    }
                }
            }
            Self::Experts => {
                for layer in 0..2 {
                    let tokens = |from: usize, to: usize| {
                        let seed = (number * 2 + layer) << 16 | (from * ranks + to) as u64;
                        Rng::with_seed(seed).u64(1 << 16..1 << 17)
                    };
                    let both = |peer| {
                        let [out, into] = [tokens(rank, peer), tokens(peer, rank)];
                        [call(Func::Send, peer, out), call(Func::Recv, peer, into)]
                    };
                    compute(&mut work, 18 * MS);
                    work.extend([
                        Work::Sync,
                        Work::Launch(WORLD, (0..ranks).flat_map(both).collect()),
                    ]);
                }
            }
        }
        work.extend([collective(WORLD, Func::AllReduce, 4096), Work::Sync]);
        work
    }
}
