//! What the messages alone show of late ranks.

use super::{ADVICE, MIN_TIMES};
use crate::job::{Job, Who};
use crate::summary::{Activity, Process};
use crate::{Finding, Kind, Seconds, stats, words};

/// How many times as much as any other a starved proxy is away.
const MIN_CONTRAST: f64 = 5.0;
/// Cores are short where a rank's proxy is away for more than this share of the time.
const CROWDED: f64 = 0.1;
/// How many times in a row a rank may then have to wait for a core, by bad luck alone.
const UNLUCKY_TURNS: f64 = 4.0;

/// The lateness that the scheduler alone may cause. On overloaded cores it favours no rank for
/// long, but long enough to fill a short record.
fn jitter(process: &Process) -> Seconds {
    let time = &process.time;
    match time.share(Activity::NotPolling) > CROWDED {
        true => UNLUCKY_TURNS * time.spent(Activity::NotPolling) / time.poll_gaps as f64,
        false => 0.0,
    }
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
pub(in crate::checks) fn by_idleness(job: &Job) -> Option<Finding> {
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
        time.rests as u64 >= MIN_TIMES && time.usual_rest * time.rests as f64 >= time.total() / 3.0;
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

pub(in crate::checks) fn not_polling(job: &Job) -> Option<Finding> {
    let (who, share, next) = stands_out(job, Activity::NotPolling)?;
    let gaps = job[who].time.poll_gaps;
    // On a host that is short of cores, it is only the unluckiest.
    let mut neighbours = job
        .recorded()
        .filter(|&(other, p)| other != who && p.host == job[who].host);
    let is_crowded = neighbours.any(|(_, process)| process.starvation() > CROWDED);
    (gaps as u64 >= MIN_TIMES && share >= MIN_CONTRAST * next && !is_crowded).then(|| {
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
