//! Processes that wait for each other.

use super::explain::STACKS_ADVICE;
use super::graph::Ends;
use super::waits::{Awaited, Gathering, Hang};
use crate::job::{Job, Seat};
use crate::summary::Op;
use crate::{Finding, Kind, stats};

impl<'a> Hang<'a> {
    pub(super) fn circle(&self, ends: &Ends) -> Finding {
        let job = self.job;
        let gatherings = ends
            .circle_gatherings
            .iter()
            .map(|&at| &self.gatherings[at]);
        let gatherings: Vec<&Gathering<'a>> = gatherings.collect();
        let full = gatherings.iter().filter(|g| g.absent.is_empty());
        if let Some(full) = stats::least(full, |gathering| gathering.op.start) {
            return idle_gpu(job, full).unwrap_or_else(|| {
                let (op, on) = (full.op, job.on_comm(full.comm));
                let summary =
                    format!("Every rank has posted {op}{on}, and all wait for each other.");
                Finding::new(Kind::CannotTell, summary, STACKS_ADVICE)
            });
        }
        let in_collectives = gatherings.iter().map(|g| {
            let (present, absent) = (g.present.iter().copied(), g.absent.iter().copied());
            let (present, absent, on) =
                (job.names(present), job.names(absent), job.on_comm(g.comm));
            format!("{present} posted {}{on}, and {absent} did not.", g.op)
        });
        let in_pairs = self.waits.iter().filter_map(|wait| match wait.on {
            Awaited::Partner(partner, op) if ends.circle.binary_search(&wait.who).is_ok() => {
                let (name, partner) = (job.short_name(wait.who), job.short_name(partner));
                Some(format!(
                    "{name} posted {op}, and {partner} not the {}.",
                    op.other_half()
                ))
            }
            _ => None,
        });
        let steps: Vec<String> = in_collectives.chain(in_pairs).take(6).collect();
        let names = job.names(ends.circle.iter().copied());
        if steps.is_empty() {
            let summary = format!(
                "{names} wait for each other's messages, and the record does not say which \
                 operations those belong to."
            );
            return Finding::new(Kind::CannotTell, summary, STACKS_ADVICE);
        }
        let advice = "Make all ranks call their communicators in one order. Look for a branch or \
                      an exception that skips a call.";
        let finding = match odd_one_out(&gatherings) {
            Some((seat, missed, instead)) => {
                let summary = format!(
                    "{} never posted {}{}, and waits in {}{} instead.",
                    job.name(seat),
                    missed.op,
                    job.on_comm(missed.comm),
                    instead.op,
                    job.on_comm(instead.comm),
                );
                Finding::new(Kind::Deadlock, summary, advice).blaming(job.blame(&[seat]))
            }
            None => {
                let summary = format!("{names} wait for each other in different operations.");
                Finding::new(Kind::Deadlock, summary, advice)
            }
        };
        steps.into_iter().fold(finding, Finding::because)
    }
}

/// The rank that alone is absent from one collective, because it alone is in another.
fn odd_one_out<'g, 'a>(
    gatherings: &[&'g Gathering<'a>],
) -> Option<(Seat<'a>, &'g Gathering<'a>, &'g Gathering<'a>)> {
    let &[a, b] = gatherings else { return None };
    [(a, b), (b, a)].into_iter().find_map(|(missed, instead)| {
        let (&[absent], &[present]) = (&missed.absent[..], &instead.present[..]) else {
            return None;
        };
        let outnumbered = missed.present.len() > 1 && instead.absent.len() > 1;
        (absent.who == present.who && outnumbered).then_some((absent, missed, instead))
    })
}

/// The proxy posts receives as soon as an operation is enqueued, but sends need its kernel to run.
fn idle_gpu(job: &Job, gathering: &Gathering<'_>) -> Option<Finding> {
    let key = gathering.op.key()?;
    let (mut begun, mut unbegun) = (Vec::new(), Vec::new());
    for &seat in &gathering.present {
        let Some(op) = seat.member.find(key).filter(|op| op.sends_at_once) else {
            continue;
        };
        let alike =
            |other: &Op| other.sends_at_once && (other.func, other.bytes) == (op.func, op.bytes);
        let usually_sends =
            (seat.member.ops.iter()).any(|other| alike(other) && other.ready.is_some());
        match op.ready {
            Some(_) => begun.push(seat),
            None if usually_sends => unbegun.push(seat),
            None => {}
        }
    }
    (!unbegun.is_empty() && unbegun.len() <= begun.len()).then(|| {
        let (op, on) = (gathering.op, job.on_comm(gathering.comm));
        let summary = format!(
            "{} enqueued {op}{on}, but sent nothing for it.",
            job.group_name(&unbegun)
        );
        let advice = "Its GPU is still in earlier work, or has failed. Check `nvidia-smi` and \
                      `dmesg` on its host, and what it launched before this collective.";
        Finding::new(Kind::GpuStuck, summary, advice)
            .blaming(job.blame(&unbegun))
            .because(format!(
                "{} sent their first chunks, which in a ring need nothing from any other rank.",
                job.names(begun)
            ))
    })
}
