//! Says what is at the end of the waits.

use fabtrace_records::Liveness;
use fabtrace_sink::event::Fault;

use super::graph::Ends;
use super::waits::{Awaited, Gathering, Hang, Wait};
use crate::checks::failure;
use crate::checks::habit::History;
use crate::job::{Job, Who};
use crate::{Finding, Kind, Seconds, stats, words};

const SNAPSHOT_ADVICE: &str = "Run `fabtrace snapshot` on every host of the job (for example with \
    `srun`), and diagnose again. The records outlive the processes.";
const UNHEARD_ADVICE: &str = "Check whether that host is up, and then its link and switch port. If \
    only its agent is down, start it and diagnose again.";
pub(super) const STACKS_ADVICE: &str = "Compare the ranks' stacks, which `fabtrace run` and `fabtrace snapshot` \
    take, and look for one whose GPU is idle or has an error (`nvidia-smi`).";

/// How long the kernel may take to free the memory of a process that was killed.
const LONGEST_DEATH: Seconds = 2.0;

impl<'a> Hang<'a> {
    /// `None` if those who are waited for are only busy, and the wait is not yet a stall.
    pub(super) fn explain(&self, ends: &Ends) -> Option<Finding> {
        let stuck = ends.wires.iter().map(|&at| &self.waits[at]);
        let stuck: Vec<&Wait<'a>> = stuck.filter(|wait| wait.blocked).collect();
        let finding = if !ends.silent.is_empty() {
            silence(self.job, &ends.silent)
        } else if let Some(finding) = self.stuck_rail(&stuck) {
            finding
        } else if !ends.turns.is_empty() && !(1..=ends.turns.len()).contains(&ends.idle.len()) {
            self.stuck_gpu(&ends.turns)
        } else if !ends.idle.is_empty() {
            return self.absence(&ends.idle);
        } else if let Some(finding) = self.wrong_order(ends) {
            finding
        } else if ends.unknown {
            self.off_the_record(ends)
        } else if ends.circle.is_empty() {
            return None;
        } else {
            self.circle(ends)
        };
        let finding = match self
            .first_gathering(&[])
            .filter(|_| finding.cited.is_empty())
        {
            Some(gathering) => finding.citing(gathering.op, gathering.present.iter().copied()),
            None => finding,
        };
        Some(finding.because(self.who_waits(&[])))
    }

    pub(super) fn longest(&self) -> Seconds {
        stats::max(self.waits.iter().map(Wait::age)).unwrap_or_default()
    }

    pub(super) fn who_waits(&self, except: &[Who]) -> String {
        let waits = self.waits.iter().filter(|wait| !except.contains(&wait.who));
        let names = self.job.names(waits.map(|wait| wait.who));
        let longest = words::duration(self.longest());
        match self.first_gathering(except) {
            Some(Gathering { op, comm, .. }) => {
                let on = self.job.on_comm(comm);
                format!("{names} waited for up to {longest}, held up at {op}{on}.")
            }
            None => format!("{names} waited for up to {longest}."),
        }
    }

    fn first_gathering(&self, except: &[Who]) -> Option<&Gathering<'a>> {
        let waits = self.waits.iter().filter(|wait| !except.contains(&wait.who));
        let gatherings = waits.filter_map(|wait| match wait.on {
            Awaited::Gathering(at) => Some(&self.gatherings[at]),
            _ => None,
        });
        stats::least(gatherings, |gathering| gathering.op.start)
    }

    fn off_the_record(&self, ends: &Ends) -> Finding {
        let job = self.job;
        let unknown = (0..job.processes.len()).filter(|&who| !self.is_witness(who));
        let (gone, unknown): (Vec<Who>, Vec<Who>) = unknown.partition(|&who| self.fell_silent(who));
        // Their agent saw them end, and has left since.
        if unknown.is_empty() && !gone.is_empty() && gone.iter().all(|&who| !job[who].is_recorded())
        {
            return silence(job, &gone);
        }
        let name = job.group_name(&unknown);
        let culprit = job.blame(&unknown);
        let unheard = unknown.iter().map(|&who| job[who].unheard.as_ref());
        let unheard = unheard
            .collect::<Option<Vec<_>>>()
            .and_then(|mut all| all.pop());
        let is_sole_lead =
            !ends.tangled && (unknown.len() * 2 < job.processes.len() || unheard.is_some());
        let has_strayed = |who: Who| History::of(&job[who]).departure().is_some();
        if is_sole_lead
            && (unknown.len() == 1 || culprit.host.is_some())
            && !job.recorded().any(|(who, _)| has_strayed(who))
        {
            let finding = match unheard {
                Some(why) => {
                    let summary = format!("The waits lead to {name}, whose host does not answer.");
                    Finding::new(Kind::NoRecord, summary, UNHEARD_ADVICE).because(why)
                }
                None => {
                    let summary =
                        format!("The waits lead to {name}, with no usable record of that time.");
                    Finding::new(Kind::NoRecord, summary, SNAPSHOT_ADVICE)
                }
            };
            return finding.blaming(culprit).because(
                "All other ranks are on record, and none of them is seen to hold the job up.",
            );
        }
        let summary = match unknown.is_empty() {
            true => "The job hangs, but the waits lead to ranks that are not on record.".to_owned(),
            false => format!("The job hangs, but {name} left no usable record of that time."),
        };
        Finding::new(Kind::CannotTell, summary, SNAPSHOT_ADVICE)
    }
}

/// Some processes stopped or ended, and the others ran on.
pub(super) fn silence(job: &Job, silent: &[Who]) -> Finding {
    let process = &job[silent[0]];
    let name = job.group_name(silent);
    let mut failures = job.processes.iter().flat_map(|process| &process.failures);
    let vanished = failures.any(|f| {
        f.peer.is_some_and(|peer| peer.id == process.id) && f.fault == Fault::PeerUnreachable
    });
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
        _ if process
            .ended
            .is_some_and(|(ended, _)| ended - process.alive > LONGEST_DEATH) =>
        {
            (Kind::Froze, "froze", "It ended only later.", look)
        }
        _ if process.ended.is_some() => (Kind::Died, "died", "It is gone.", failure::DEATH_ADVICE),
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
    if silent.len() == job.recorded().count() {
        return Finding::new(kind, format!("{name} {verb}."), advice).because(how);
    }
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
