//! The life of one rank.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use fabtrace_driver::profiler::{Communicator, Profiler};
use fabtrace_driver::{Plugin, Table, workers};
use nccl_net_fabtrace::{ncclNetPlugin_v12, ncclProfiler_v6};

use super::fault::{Fault, Kind};
use super::messages::{Assignment, Length, News, Plan, Report};
use super::ring::Ring;

/// How long the ranks may take to find each other.
const CONNECT_LIMIT: Duration = Duration::from_secs(60);

/// Does as the command says on this process's pipes.
pub(super) fn run() -> Result<()> {
    let Assignment { rank, plan } = workers::read()?;
    take_part(rank, &plan).with_context(|| format!("rank {rank}"))
}

/// Starts and ends the plugin's two halves in the order that NCCL does.
fn take_part(rank: usize, plan: &Plan) -> Result<()> {
    let net = Plugin::linked(Table::V12(ncclNetPlugin_v12))?.init(plan.comm)?;
    let communicator = Communicator {
        id: plan.comm,
        name: c"demo",
        ranks: plan.ranks.try_into()?,
        rank: rank.try_into()?,
    };
    let profiler = Profiler::linked(&ncclProfiler_v6, communicator)?;

    let listener = net.listen(0)?;
    workers::write(&News::Listening {
        handle: listener.handle().into(),
    })?;
    let next =
        (workers::read::<Vec<u8>>()?.try_into()).map_err(|_| anyhow!("a handle is cut short"))?;
    let ends = net.connect_and_accept(0, next, listener, CONNECT_LIMIT)?;
    let mut ring = Ring::new(rank, plan, ends, profiler)?;

    workers::write(&News::Finished(work(&mut ring, plan)?))?;
    workers::wait_for_dismissal()?;
    ring.close()?;
    Ok(net.finalize()?)
}

fn work(ring: &mut Ring, plan: &Plan) -> Result<Report> {
    let mut times = vec![Duration::ZERO; plan.counts.len()];
    let mut data = Vec::new();
    let began = Instant::now();
    let mut iterations = 0;
    let fault = plan.fault.filter(|fault| fault.rank == ring.rank());
    loop {
        iterations += 1;
        thread::sleep(plan.pause);
        let counts = match fault {
            Some(fault) => &misbehave(fault, iterations, &plan.counts)?,
            None => &plan.counts,
        };
        for (&count, time) in counts.iter().zip(&mut times) {
            *time += checked_all_reduce(ring, &mut data, count)?;
        }
        let last = match plan.length {
            Length::Iterations(wanted) => iterations == wanted,
            Length::Time(limit) => anyone(ring, began.elapsed() >= limit)?,
        };
        if last {
            return Ok(Report {
                iterations,
                totals: ring.totals(),
                times,
            });
        }
    }
}

/// Does this rank's part of its fault before an iteration, and gives the counts to use in it.
fn misbehave(fault: Fault, iteration: usize, counts: &[usize]) -> Result<Vec<usize>> {
    let mut counts = counts.to_vec();
    let now = iteration == fault.iteration;
    if now {
        workers::write(&News::Cue)?;
    }
    match fault.kind {
        Kind::Straggler => thread::sleep(fault.delay),
        Kind::Mismatch if now => counts[0] = fault.other_count(counts[0]),
        Kind::Hang if now => workers::wait_for_dismissal()?,
        _ => {}
    }
    Ok(counts)
}

/// Sums a pattern that differs by rank, element and collective, and checks every element.
fn checked_all_reduce(ring: &mut Ring, data: &mut Vec<u32>, count: usize) -> Result<Duration> {
    const STRIDE: u32 = 0x9E37_79B1;
    let start = (ring.totals().collectives as u32).wrapping_mul(0x85EB_CA6B) | 1;
    let pattern = |weight: usize| {
        (0..count as u32).map(move |at| {
            at.wrapping_mul(STRIDE)
                .wrapping_add(start)
                .wrapping_mul(weight as u32)
        })
    };
    data.clear();
    data.extend(pattern(ring.rank() + 1));

    let began = Instant::now();
    ring.all_reduce(data)?;
    let took = began.elapsed();

    for (at, (&got, sum)) in data
        .iter()
        .zip(pattern((1..=ring.ranks()).sum()))
        .enumerate()
    {
        ensure!(
            got == sum,
            "element {at} of {count} is {got}, and the sum is {sum}"
        );
    }
    Ok(took)
}

/// Whether any rank says yes. Ranks that go by the clock agree this way on where to stop.
fn anyone(ring: &mut Ring, yes: bool) -> Result<bool> {
    let mut votes = [u32::from(yes)];
    ring.all_reduce(&mut votes)?;
    Ok(votes != [0])
}
