//! Puts the processes of a job on one clock.
//!
//! Offsets are exact enough to tell what happened first; rails are judged without them.

use fabtrace_clocks::{Evidence, Participant};

use super::{Job, Seat, Who};
use crate::summary::Op;

const NS_PER_SECOND: f64 = 1e9;
/// How many of a rank's latest collectives are compared.
const COMPARED_OPS: usize = 16;

impl Job {
    pub(super) fn align_clocks(&mut self) {
        let mut evidence = Evidence::new(self.processes.len());
        self.add_messages(&mut evidence);
        self.add_collectives(&mut evidence);
        self.add_hosts(&mut evidence);

        let (mut least, mut most) = (0.0_f64, 0.0_f64);
        for (process, ahead_ns) in self.processes.iter_mut().zip(evidence.offsets_ns()) {
            let ahead = ahead_ns / NS_PER_SECOND;
            process.shift(-ahead);
            (least, most) = (least.min(ahead), most.max(ahead));
        }
        self.skew = most - least;
    }

    fn add_messages(&self, evidence: &mut Evidence) {
        for link in self.links() {
            for (_, transit) in link.sender.transits(link.receiver) {
                evidence.message(link.from, link.to, transit * NS_PER_SECOND);
            }
        }
    }

    /// Compares each rank of a communicator with the next.
    fn add_collectives(&self, evidence: &mut Evidence) {
        for comm in self.numbered_comms() {
            let timed = |seat: &Seat<'_>| seat.member.ops.iter().any(|op| op.is_done());
            let seats: Vec<Seat<'_>> = self.seats(comm).filter(timed).collect();
            for [ours, theirs] in seats.array_windows() {
                // Where there is a root, some ranks may end before others begin.
                let latest = ours.member.ops.iter().rev();
                let unrooted = latest.filter(|op| op.is_done() && op.peer.is_none());
                let shared = unrooted.take(COMPARED_OPS).filter_map(|op| {
                    let same = theirs.member.find(op.key()?)?;
                    participant(ours.who, op).zip(participant(theirs.who, same))
                });
                shared.for_each(|(first, second)| evidence.collective(first, second));
            }
        }
    }

    fn add_hosts(&self, evidence: &mut Evidence) {
        let mut by_host: Vec<Who> = (0..self.processes.len()).collect();
        by_host.sort_by_key(|&who| &self[who].host);
        for host in by_host.chunk_by(|&a, &b| self[a].host == self[b].host) {
            evidence.host(host.iter().copied());
        }
    }
}

fn participant(process: Who, op: &Op) -> Option<Participant> {
    Some(Participant {
        process,
        start_ns: op.start * NS_PER_SECOND,
        end_ns: op.end.filter(|_| op.is_done())? * NS_PER_SECOND,
    })
}
