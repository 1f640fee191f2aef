//! Messages that both ends have posted, and that do not arrive.

use super::waits::{Awaited, Hang, Wait};
use crate::checks::rails;
use crate::job::{Job, Who};
use crate::summary::{End, Open};
use crate::{Finding, Kind, words};

impl<'a> Hang<'a> {
    pub(super) fn stuck_rail(&self, stuck: &[&Wait<'a>]) -> Option<Finding> {
        let job = self.job;
        let paths = stuck.iter().filter_map(|wait| match wait.on {
            Awaited::Wire(end, open) if end.sends() => Some((wait.who, job.peer(end), end, open)),
            Awaited::Wire(end, open) => Some((job.peer(end), wait.who, end, open)),
            _ => None,
        });
        let paths: Vec<(Who, Who, &End, Open)> = paths.collect();
        let &(from, to, end, open) = paths.first()?;
        let rail = paths
            .iter()
            .find_map(|&(_, _, end, open)| lost_rail(job, end, open));
        let shared = [from, to]
            .into_iter()
            .find(|who| paths.iter().all(|p| [p.0, p.1].contains(who)));
        let on = rail.map(|rail| format!(" on {}", job.rail_name(from, end.open.dev, rail)));
        let summary = format!(
            "Nothing arrives{} from {} to {}, though both have posted message {}.",
            on.unwrap_or_default(),
            job.name(from),
            job.name(to),
            open.ordinal(),
        );
        let mut pairs: Vec<(Who, Who)> = paths.iter().map(|path| (path.0, path.1)).collect();
        pairs.sort_unstable();
        pairs.dedup();
        let pairs = (pairs.into_iter())
            .map(|(from, to)| format!("{} to {}", job.short_name(from), job.short_name(to)));
        let mut culprit = job.blame(shared.as_slice());
        culprit.rail = rail;
        Some(
            Finding::new(Kind::StuckRail, summary, rails::PATH_ADVICE)
                .blaming(culprit)
                .because(format!(
                    "Stuck while both ends ran: {}.",
                    words::list(pairs)
                )),
        )
    }
}

/// The one rail on which the message has not left, or has left and not landed.
fn lost_rail(job: &Job, end: &End, open: Open) -> Option<u8> {
    let other = job.other_end(end)?;
    let (sender, receiver) = if end.sends() {
        (end, other)
    } else {
        (other, end)
    };
    let sampled = |end: &End| {
        let samples = end.samples.iter().filter(|sample| sample.msg == open.msg);
        samples.fold(0, |rails, sample| {
            rails | 1u8.unbounded_shl(sample.rail.into())
        })
    };
    let same = |end: &End| end.unfinished.filter(|theirs| theirs.msg == open.msg);
    let left = same(sender).map_or(0, |open| open.rails_busy | open.rails_done) | sampled(sender);
    let landed = same(receiver)?.rails_done | sampled(receiver);
    let lost = left & !landed;
    lost.is_power_of_two().then(|| lost.trailing_zeros() as u8)
}
