//! Ranks that steadily keep the others waiting.
//!
//! A rank is late by its own doing only for the time by which it both arrived after the others
//! and took longer than they did since its last operation. A rank that was itself kept waiting
//! arrives late too, but took no longer.

use rustc_hash::FxHashMap;

use crate::job::{Comm, Job, Seat, Who};
use crate::summary::{Activity, Op, Process};
use crate::{Finding, Kind, Seconds, stats, words};

const ADVICE: &str = "The time goes before it calls the network. Check its data loader and CPU \
    load, and its GPU's clocks and temperature (`nvidia-smi -q -d PERFORMANCE`).";
/// Less than this is the jitter of any scheduler.
const MIN_LATENESS: Seconds = 0.002;
/// How often something must happen to be steady.
const MIN_TIMES: usize = 8;
/// A scheduler can disfavour one rank for a while, but a straggler has cost more than this in all.
const MIN_TOTAL: Seconds = 0.5;
/// The least share of the job's time that a straggler costs.
const MIN_COST: f64 = 0.1;
/// How many times as late as any of the rest a straggler is.
const MIN_CONTRAST: f64 = 5.0;

/// Cores are short where a rank's proxy is away for more than this share of the time.
const CROWDED: f64 = 0.1;
/// How many times in a row a rank may then have to wait for a core, by bad luck alone.
const UNLUCKY_TURNS: f64 = 4.0;

pub(super) fn find(job: &Job) -> Vec<Finding> {
    let mut findings: Vec<Finding> = not_polling(job).into_iter().collect();
    if job.comms.is_empty() {
        findings.extend(by_idleness(job));
    }
    let late = job
        .numbered_comms()
        .filter_map(|comm| by_arrival(job, comm));
    let mut late: Vec<(f64, Finding)> = late.collect();
    late.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (_, finding) in late {
        if findings
            .iter()
            .all(|known| known.culprit != finding.culprit)
        {
            findings.push(finding);
        }
    }
    findings
}

/// The lateness that the scheduler alone may cause. On overloaded cores it favours no rank for
/// long, but long enough to fill a short record.
fn jitter(process: &Process) -> Seconds {
    let time = &process.time;
    match time.share(Activity::NotPolling) > CROWDED {
        true => UNLUCKY_TURNS * time.spent(Activity::NotPolling) / time.poll_gaps as f64,
        false => 0.0,
    }
}

/// One rank's late arrivals: when, and by how much.
#[derive(Debug)]
struct Tally<'a> {
    seat: Seat<'a>,
    late: Vec<(Seconds, Seconds)>,
    total: Seconds,
}

/// The stragglers of one communicator, with the share of its time that they cost.
fn by_arrival(job: &Job, comm: &Comm) -> Option<(f64, Finding)> {
    let seats: Vec<Seat<'_>> = job.seats(comm).collect();
    let mut collectives = FxHashMap::<_, Vec<(usize, &Op)>>::default();
    for (at, seat) in seats.iter().enumerate() {
        // A collective with a root does not make all its ranks wait for each other.
        for op in seat.member.ops.iter().filter(|op| op.peer.is_none()) {
            if let (Some(key), Some(_)) = (op.key(), op.compute) {
                collectives.entry(key).or_default().push((at, op));
            }
        }
    }
    let tallies = seats.iter().map(|&seat| Tally {
        seat,
        late: Vec::new(),
        total: 0.0,
    });
    let mut tallies: Vec<Tally<'_>> = tallies.collect();
    let mut times = Vec::new();
    for ops in collectives
        .values()
        .filter(|ops| ops.len() * 2 > seats.len())
    {
        let Some(ready) = stats::median(ops.iter().filter_map(|(_, op)| op.ready)) else {
            continue;
        };
        let usual = stats::median(ops.iter().filter_map(|(_, op)| op.compute))?;
        times.push(ready);
        for &(at, op) in ops {
            let lateness = (op.arrival() - ready).min(op.compute? - usual);
            if lateness >= MIN_LATENESS {
                tallies[at].late.push((ready, lateness));
                tallies[at].total += lateness;
            }
        }
    }
    let began = stats::min(times.iter().copied())?;
    let span = stats::max(times.iter().copied())? - began;

    tallies.sort_by(|a, b| b.total.total_cmp(&a.total));
    let jitter = stats::median(seats.iter().map(|seat| jitter(&job[seat.who])))?;
    let steady = |tally: &Tally<'_>| {
        let quarter =
            |&(time, _): &(Seconds, Seconds)| ((time - began) / span * 4.0).min(3.0) as u8;
        let throughout = (0..4).all(|q| tally.late.iter().any(|late| quarter(late) == q));
        // One long pause does not make up for many slight ones.
        let typical = stats::median(tally.late.iter().map(|late| late.1)).unwrap_or_default();
        let total = typical * tally.late.len() as f64;
        let is_costly = total >= MIN_TOTAL && total / span >= MIN_COST;
        throughout && tally.late.len() >= MIN_TIMES && is_costly && typical >= jitter
    };
    let few = (1..=tallies.len() / 2)
        .take_while(|&few| steady(&tallies[few - 1]))
        .find(|&few| tallies[few - 1].total >= MIN_CONTRAST * tallies[few].total)?;
    let (worst, next) = (&tallies[0], &tallies[few]);
    let late: Vec<Seat<'_>> = tallies[..few].iter().map(|tally| tally.seat).collect();
    let by = words::duration(stats::median(worst.late.iter().map(|late| late.1))?);
    let cost = (worst.total / span).min(1.0);
    let summary = format!(
        "{} {} steadily late by {by}, which costs the job {} of its time.",
        job.group_name(&late),
        words::agree(few, "is", "are"),
        words::percent(cost),
    );
    let finding = Finding::new(Kind::Straggler, summary, ADVICE)
        .blaming(job.blame(&late))
        .because(format!(
            "{} came late to {} of the last {} collectives{}, by {} in all.",
            job.short_name(worst.seat),
            worst.late.len(),
            times.len(),
            job.on_comm(comm),
            words::duration(worst.total),
        ))
        .because(match next.late.len() {
            0 => "No other rank was late even once.".to_owned(),
            _ => format!(
                "No other rank was late by more than {} in all.",
                words::duration(next.total)
            ),
        });
    Some((cost, finding))
}

/// The process that spends far more of its time in `activity` than any other, with its share and
/// the next highest.
fn stands_out(job: &Job, activity: Activity) -> Option<(Who, f64, f64)> {
    let timed = job
        .recorded()
        .filter(|(_, process)| process.time.total() > 0.0);
    let mut shares: Vec<(Who, f64)> = timed
        .map(|(who, p)| (who, p.time.share(activity)))
        .collect();
    shares.sort_by(|a, b| b.1.total_cmp(&a.1));
    let [(who, most), (_, next), ..] = shares[..] else {
        return None;
    };
    (most >= 0.5 && most - next >= 0.4).then_some((who, most, next))
}

/// Without the profiler: among ranks with the same traffic, the one that seldom has to wait.
fn by_idleness(job: &Job) -> Option<Finding> {
    let (who, idle, next) = stands_out(job, Activity::Elsewhere)?;
    let traffic = |process: &Process| {
        [true, false].map(|sends| {
            let ends = process.ends.iter().filter(|end| end.sends() == sends);
            ends.map(|end| end.messages as f64).sum::<f64>()
        })
    };
    let own = traffic(&job[who]);
    let alike = |process: &Process| {
        std::iter::zip(own, traffic(process))
            .all(|(ours, theirs)| (0.8..1.25).contains(&(theirs / ours)))
    };
    let time = &job[who].time;
    let steady =
        time.rests >= MIN_TIMES && time.usual_rest * time.rests as f64 >= time.total() / 3.0;
    let jitter = stats::median(job.recorded().map(|(_, process)| jitter(process)))?;
    (steady && time.usual_rest >= jitter && job.recorded().all(|(_, p)| alike(p))).then(|| {
        let summary = format!("{} steadily keeps the other ranks waiting.", job.name(who));
        Finding::new(Kind::Straggler, summary, ADVICE)
            .blaming(job.blame(&[who]))
            .because(format!(
                "It had nothing open on the network for {} of the time, and no other rank for \
                 more than {}, with the same traffic.",
                words::percent(idle),
                words::percent(next),
            ))
    })
}

fn not_polling(job: &Job) -> Option<Finding> {
    let (who, share, next) = stands_out(job, Activity::NotPolling)?;
    let gaps = job[who].time.poll_gaps;
    (gaps >= MIN_TIMES && share >= MIN_CONTRAST * next).then(|| {
        let (name, share) = (job.name(who), words::percent(share));
        let summary =
            format!("The proxy thread of {name} was not polling for {share} of the time.");
        let advice = "That thread lacks a core. Check the process's CPU affinity and quota, and \
                      what else runs on its cores.";
        Finding::new(Kind::NotPolling, summary, advice)
            .blaming(job.blame(&[who]))
            .because(format!(
                "It was away {gaps} times with requests open. The next highest share is {}.",
                words::percent(next)
            ))
    })
}
