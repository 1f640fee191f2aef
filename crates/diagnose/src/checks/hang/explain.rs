//! Says what is at the end of the waits.

use fabtrace_recorder::Liveness;
use fabtrace_sink::event::{Fault, Func};

use super::graph::Ends;
use super::waits::{Awaited, Gathering, Hang, Wait};
use crate::checks::{failure, rails};
use crate::job::{Job, Party, Seat, Who};
use crate::summary::{End, Op, Open};
use crate::words::{self, agree};
use crate::{Finding, Kind, Seconds, stats};

const SNAPSHOT_ADVICE: &str = "Run `fabtrace snapshot` on every host of the job (for example with \
    `srun`), and diagnose again. The records outlive the processes.";
const STACKS_ADVICE: &str = "Compare the ranks' stacks (`py-spy dump --pid PID`), and look for one \
    whose GPU is idle or has an error (`nvidia-smi`, `dmesg`).";

impl<'a> Hang<'a> {
    /// `None` if those who are waited for are only busy, and the wait is not yet a stall.
    pub(super) fn explain(&self, ends: &Ends) -> Option<Finding> {
        let stuck = ends.wires.iter().map(|&at| &self.waits[at]);
        let stuck: Vec<&Wait<'a>> = stuck.filter(|wait| wait.blocked).collect();
        let finding = if !ends.silent.is_empty() {
            silence(self.job, &ends.silent)
        } else if let Some(finding) = self.stuck_rail(&stuck) {
            finding
        } else if !ends.idle.is_empty() {
            return self.absence(&ends.idle);
        } else if ends.unknown {
            self.off_the_record()
        } else if ends.circle.is_empty() {
            return None;
        } else {
            self.circle(ends)
        };
        Some(finding.because(self.who_waits(&[])))
    }

    fn longest(&self) -> Seconds {
        stats::max(self.waits.iter().map(Wait::age)).unwrap_or_default()
    }

    fn who_waits(&self, except: &[Who]) -> String {
        let waits = self.waits.iter().filter(|wait| !except.contains(&wait.who));
        let names = self.job.names(waits.clone().map(|wait| wait.who));
        let longest = words::duration(self.longest());
        let gathering = waits.filter_map(|wait| match wait.on {
            Awaited::Gathering(at) => Some(&self.gatherings[at]),
            _ => None,
        });
        match stats::least(gathering, |gathering| gathering.op.start) {
            Some(Gathering { op, comm, .. }) => {
                let on = self.job.on_comm(comm);
                format!("{names} waited for up to {longest}, held up at {op}{on}.")
            }
            None => format!("{names} waited for up to {longest}."),
        }
    }

    /// Some processes ran, and did not do their part.
    fn absence(&self, idle: &[Who]) -> Option<Finding> {
        let job = self.job;
        let stalled = (self.waits.iter()).any(|wait| wait.age() >= job[wait.who].stall_after);
        let idle: Vec<Who> = (idle.iter().copied())
            .filter(|&who| stalled || !self.is_busy(who))
            .collect();
        let &first = idle.first()?;
        let process = &job[first];
        if process.is_silent()
            && process.alive < self.onset + self.longest() / 2.0
            && process.alive < self.onset + process.patience
        {
            return Some(silence(job, &idle).because(self.who_waits(&idle)));
        }
        let is_idle = |who: Who| idle.binary_search(&who).is_ok();
        let lacking = (self.gatherings.iter()).filter(|g| g.absent.iter().any(|s| is_idle(s.who)));
        let finding = match stats::least(lacking, |gathering| gathering.op.start) {
            Some(gathering) => {
                let absent = gathering.absent.iter().filter(|seat| is_idle(seat.who));
                self.missed_collective(gathering, &absent.copied().collect::<Vec<_>>())
            }
            None => self.missed_message(&idle)?,
        };
        Some(finding)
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
        let Gathering { op, present, .. } = gathering;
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
                .because(self.who_waits(&[]))
                .because("Most ranks are absent, so the call itself may be the mistake.");
        }
        let summary =
            format!("{name} never posted {op}{on}, and {posters} waited {waited} for it.");
        let mut finding = self.never_posted(summary, absent).because(format!(
            "{posters} posted it ({}) and cannot finish without {}.",
            op.arguments(),
            job.names(absent.iter().copied()),
        ));
        if let [Seat { who, member }] = *absent {
            let name = job.names(absent.iter().copied());
            finding = finding.because(match (member.closed, member.ops.last()) {
                (Some(_), _) => format!("{name} had left the communicator."),
                (None, None) => format!("{name} posted nothing on that communicator."),
                (None, Some(last)) => {
                    let ago = words::duration(self.horizon(who) - last.start);
                    format!("The last that {name} posted there was {last}, {ago} earlier.")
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
                Awaited::Partner(partner, op) => (partner.into(), other_half(op).to_owned()),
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
        let (wait, party, what) = stats::least(direct, |(wait, ..)| wait.since)?;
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
        Some(finding.because(self.who_waits(idle)))
    }

    fn never_posted<P: Into<Party> + Copy>(&self, summary: String, absent: &[P]) -> Finding {
        let culprit = self.job.blame(absent);
        let running = absent.iter().all(|&p| !self.job[p.into().who].is_silent());
        let look = match (culprit.pid, &culprit.host) {
            (Some(pid), Some(host)) if running => {
                format!("See what it is doing: `py-spy dump --pid {pid}` on {host}")
            }
            _ => format!(
                "Read the end of {} log",
                agree(absent.len(), "its", "each one's")
            ),
        };
        let advice = format!(
            "{look}. Usual causes are a branch or an exception that skips the call, a stuck data \
             loader and a slow checkpoint. The network is not at fault."
        );
        Finding::new(Kind::NeverPosted, summary, advice).blaming(culprit)
    }

    fn signs_of_life(&self, who: Who) -> String {
        match self.is_busy(who) {
            true => "It went on with other communication meanwhile.".to_owned(),
            false => format!(
                "It was alive for {} of the wait, and was waiting for nobody.",
                words::duration((self.horizon(who) - self.onset).min(self.longest())),
            ),
        }
    }

    fn stuck_rail(&self, stuck: &[&Wait<'a>]) -> Option<Finding> {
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

    fn off_the_record(&self) -> Finding {
        let job = self.job;
        let unknown = (0..job.processes.len()).filter(|&who| !self.is_witness(who));
        let unknown: Vec<Who> = unknown.filter(|&who| !self.fell_silent(who)).collect();
        let name = job.group_name(&unknown);
        let culprit = job.blame(&unknown);
        if unknown.len() == 1 || culprit.host.is_some() {
            let summary = format!("The waits lead to {name}, with no usable record of that time.");
            return Finding::new(Kind::NoRecord, summary, SNAPSHOT_ADVICE)
                .blaming(culprit)
                .because("All other ranks are on record, and none of them holds the job up.");
        }
        let summary = match unknown.is_empty() {
            true => "The job hangs, but the waits lead to ranks that are not on record.".to_owned(),
            false => format!("The job hangs, but {name} left no usable record of that time."),
        };
        Finding::new(Kind::CannotTell, summary, SNAPSHOT_ADVICE)
    }

    fn circle(&self, ends: &Ends) -> Finding {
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
                    "{name} posted {op}, and {partner} not {}.",
                    other_half(op)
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

fn other_half(op: &Op) -> &'static str {
    if op.func == Func::Send {
        "the Recv"
    } else {
        "the Send"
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

/// Some processes stopped or ended, and the others ran on.
pub(super) fn silence(job: &Job, silent: &[Who]) -> Finding {
    let process = &job[silent[0]];
    let name = job.group_name(silent);
    let mut failures = job.processes.iter().flat_map(|process| &process.failures);
    let vanished =
        failures.any(|f| f.peer == Some(process.id) && f.fault == Fault::PeerUnreachable);
    // Its peers would have seen its sockets close at once.
    let connected = process.ends.iter().any(|end| end.closed.is_none()) && !vanished;
    let resume = "Find what stopped it: a debugger, a suspended job or a frozen cgroup. \
                  `kill -CONT` resumes it.";
    let look = "Look on its host for a SIGSTOP, a debugger, a frozen cgroup or heavy swapping.";
    let (kind, verb, how, advice) = match process.liveness {
        Liveness::Stopped => (
            Kind::Froze,
            "froze",
            "A signal or a debugger has stopped it.",
            resume,
        ),
        Liveness::Running => (
            Kind::Froze,
            "froze",
            "It exists, but none of its threads run.",
            look,
        ),
        Liveness::Exited => (
            Kind::Died,
            "exited",
            "It called `exit`.",
            failure::DEATH_ADVICE,
        ),
        _ if connected => (
            Kind::Froze,
            "froze",
            "Its sockets stayed open, so it had not died then.",
            look,
        ),
        _ => (
            Kind::Died,
            "died or froze",
            "It is gone now.",
            failure::DEATH_ADVICE,
        ),
    };
    let summary = format!("{name} {verb} while the rest of the job was running.");
    let before = words::duration(job.end() - process.alive);
    let its = match silent {
        [_] => "Its heartbeat".to_owned(),
        _ => format!("The heartbeat of {}", job.short_name(silent[0])),
    };
    Finding::new(kind, summary, advice)
        .blaming(job.blame(silent))
        .because(format!(
            "{its} ended {before} before the last of the others'. {how}"
        ))
}
