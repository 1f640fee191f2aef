//! Processes that ran, and did not do their part.

use fabtrace_records::Liveness;
use fabtrace_sink::event::Func;

use super::explain::{STACKS_ADVICE, silence};
use super::waits::{Awaited, Gathering, Hang, Wait};
use crate::job::{Party, Seat, Who};
use crate::words::{self, agree};
use crate::{Finding, Kind, stats};

impl<'a> Hang<'a> {
    /// `None` if they are only busy, and the wait is not yet a stall.
    pub(super) fn absence(&self, idle: &[Who]) -> Option<Finding> {
        let job = self.job;
        let stalled = (self.waits.iter()).any(|wait| wait.age() >= job[wait.who].stall_after);
        let idle: Vec<Who> = (idle.iter().copied())
            .filter(|&who| stalled || !self.is_busy(who))
            .collect();
        let &first = idle.first()?;
        let process = &job[first];
        // One that fell silent early in the wait might have posted in time.
        let fell_silent = process.is_silent()
            && process.alive - self.onset < process.patience.min(self.longest() / 2.0);
        if fell_silent || (process.liveness == Liveness::Exited && !stalled) {
            return Some(silence(job, &idle).because(self.who_waits(&idle)));
        }
        let is_idle = |who: Who| idle.binary_search(&who).is_ok();
        let lacking = (self.gatherings.iter()).filter(|g| g.absent.iter().any(|s| is_idle(s.who)));
        let fewest_then_first = |a: &&Gathering<'a>, b: &&Gathering<'a>| {
            (a.absent.len().cmp(&b.absent.len())).then(a.op.start.total_cmp(&b.op.start))
        };
        let finding = match lacking.min_by(fewest_then_first) {
            Some(gathering) => {
                let absent = gathering.absent.iter().filter(|seat| is_idle(seat.who));
                let absent: Vec<Seat<'a>> = absent.copied().collect();
                let finding = self.missed_collective(gathering, &absent);
                match idle
                    .iter()
                    .all(|&who| absent.iter().any(|seat| seat.who == who))
                {
                    true => finding,
                    false => self.all_absent(&idle, &finding),
                }
            }
            None => self
                .missed_message(&idle)
                .or_else(|| self.missed_set_up(&idle))?,
        };
        Some(finding)
    }

    /// They are missed on several communicators, and any of them may hold the rest up unrecorded.
    fn all_absent(&self, idle: &[Who], example: &Finding) -> Finding {
        let name = self.job.group_name(idle);
        let summary = format!("{name} never posted what other ranks wait for.");
        let cited = example.cited.clone();
        Finding {
            cited,
            ..self.never_posted(summary, idle)
        }
        .because(&example.summary)
        .because(
            "They may be waiting for one of their number outside NCCL, which is not on record.",
        )
    }

    fn is_busy(&self, who: Who) -> bool {
        let (process, horizon) = (&self.job[who], self.horizon(who));
        let posts = process
            .ends
            .iter()
            .filter_map(|end| Some(end.unfinished?.started));
        (posts.chain([process.active]))
            .any(|time| (0.0..process.patience / 2.0).contains(&(horizon - time)))
    }

    fn missed_collective(&self, gathering: &Gathering<'a>, absent: &[Seat<'a>]) -> Finding {
        let job = self.job;
        let op = gathering.op;
        let present = [&gathering.present[..], &gathering.behind].concat();
        let (on, posters) = (
            job.on_comm(gathering.comm),
            job.names(present.iter().copied()),
        );
        let (name, waited) = (job.group_name(absent), words::duration(self.longest()));
        if absent.len() > present.len() {
            let summary = format!("Only {posters} posted {op}{on}; {name} never did.");
            let advice = "Look for a collective that is called under a condition on the rank. If \
                          there is none, see what the absent ranks are doing.";
            return Finding::new(Kind::NeverPosted, summary, advice)
                .citing(op, present)
                .because(self.who_waits(&[]))
                .because("Most ranks are absent, so the call itself may be the mistake.");
        }
        let summary = format!("{name} never posted {op}{on}.");
        let mut finding = self.never_posted(summary, absent).because(format!(
            "{posters} posted it ({}) and waited {waited}.",
            op.arguments(),
        ));
        finding = finding.citing(op, present.iter().copied());
        if op.graph {
            finding = finding.because(
                "A graph's operations are posted only when the GPU gets to the graph, so either \
                 the CPU or the GPU may be stuck.",
            );
        }
        if let [Seat { who, member }] = *absent {
            let name = job.names(absent.iter().copied());
            finding = finding.because(match (member.closed, member.ops.last()) {
                (Some(_), _) => format!("{name} had left the communicator."),
                (None, None) => format!("{name} posted nothing on that communicator."),
                (None, Some(last)) => {
                    let ago = words::duration(self.horizon(who) - last.start);
                    format!("The last that {name} posted was {last}, {ago} earlier.")
                }
            });
            finding = finding.because(self.signs_of_life(who));
        }
        let mut direct: Vec<Who> = present.iter().map(|seat| seat.who).collect();
        direct.sort_unstable();
        let others = self.waits.iter().map(|wait| wait.who);
        let others: Vec<Who> = others
            .filter(|who| direct.binary_search(who).is_err())
            .collect();
        if !others.is_empty() {
            finding = finding.because(format!("{} waited in turn.", job.names(others)));
        }
        finding
    }

    fn missed_message(&self, idle: &[Who]) -> Option<Finding> {
        let job = self.job;
        let direct = self.waits.iter().filter_map(|wait| {
            let (party, what) = match wait.on {
                Awaited::Partner(partner, op) => (
                    partner.into(),
                    format!("the {} #{}", op.other_half(), op.seq),
                ),
                Awaited::Message(end, open) => {
                    let half = if end.sends() { "receive" } else { "send" };
                    let what = format!("the {half} of message {}", open.ordinal());
                    (Party::from(job.peer(end)), what)
                }
                _ => return None,
            };
            idle.binary_search(&party.who)
                .ok()
                .map(|_| (wait, party, what))
        });
        // Data that never comes says more of where a rank is stuck than data that it never takes.
        let awaits_data = |wait: &Wait<'a>| match wait.on {
            Awaited::Partner(_, op) => op.func == Func::Recv,
            Awaited::Message(end, _) => !end.sends(),
            _ => false,
        };
        let (wait, party, what) = direct.min_by(|(a, ..), (b, ..)| {
            (awaits_data(b).cmp(&awaits_data(a))).then(a.since.total_cmp(&b.since))
        })?;
        let (waiter, waited) = (job.short_name(wait.who), words::duration(wait.age()));
        let both_ways = [true, false].map(|s| job[party.who].ends.iter().any(|e| e.sends() == s));
        let certain = matches!(wait.on, Awaited::Partner(..)) || both_ways == [true; 2];
        let finding = if idle.len() == 1 && certain {
            let name = job.name(party);
            let summary = format!("{name} never posted {what} that {waiter} waited {waited} for.");
            self.never_posted(summary, &[party])
                .because(self.signs_of_life(party.who))
        } else {
            let summary = format!(
                "The waits lead to {}, with nothing open on the network. What {} waiting for over \
                 NVLink or on the GPU is not on record.",
                job.group_name(idle),
                agree(idle.len(), "it may be", "they may be"),
            );
            Finding::new(Kind::CannotTell, summary, STACKS_ADVICE)
        };
        let finding = match wait.on {
            Awaited::Partner(partner, op) => {
                let comm = job.comm(partner.member.comm).into_iter();
                let seats = comm.flat_map(|comm| job.seats(comm));
                finding.citing(op, seats.filter(|seat| seat.who == wait.who))
            }
            _ => finding,
        };
        Some(finding.because(self.who_waits(idle)))
    }

    pub(super) fn never_posted<P: Into<Party> + Copy>(
        &self,
        summary: String,
        absent: &[P],
    ) -> Finding {
        let culprit = self.job.blame(absent);
        let running = absent.iter().all(|&p| !self.job[p.into().who].is_silent());
        let sole = stats::sole(absent).map(|&party| party.into().who);
        let line = sole.and_then(|who| self.job.stack(who)?.user_frames().next());
        let is_unseen = sole.is_some_and(|who| self.job[who].clues.unread.is_none());
        let look = match (line, &culprit.host) {
            (Some(line), _) => format!("It is at {line}"),
            (None, Some(host)) if running && is_unseen => {
                format!("`fabtrace snapshot` on {host} takes its stack")
            }
            _ => format!(
                "Read the end of {} log",
                agree(absent.len(), "its", "each one's")
            ),
        };
        let advice = format!(
            "{look}. Look for a branch or an exception that skips the call, a stuck data loader \
             or a slow checkpoint."
        );
        Finding::new(Kind::NeverPosted, summary, advice).blaming(culprit)
    }

    pub(super) fn signs_of_life(&self, who: Who) -> String {
        match self.is_busy(who) {
            true => "It went on with other communication meanwhile.".to_owned(),
            false => format!(
                "Its heartbeat went on for {} of that wait, and it was waiting for nobody.",
                words::duration((self.horizon(who) - self.onset).min(self.longest())),
            ),
        }
    }
}
