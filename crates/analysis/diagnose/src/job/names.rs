//! What processes, ranks and rails are called in a report.

use fabtrace_words::{CommName, Roster};

use super::{Comm, Job, Seat, Who};
use crate::summary::Member;
use crate::{Culprit, FarEnd, words};

/// A process, or one rank of a process that holds several.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Party {
    pub(crate) who: Who,
    rank: Option<i32>,
}

impl From<Who> for Party {
    fn from(who: Who) -> Self {
        Self { who, rank: None }
    }
}

impl From<Seat<'_>> for Party {
    fn from(seat: Seat<'_>) -> Self {
        let (who, rank) = (seat.who, Some(seat.member.rank));
        Self { who, rank }
    }
}

impl Job {
    pub(crate) fn holds_several_ranks(&self, who: Who) -> bool {
        let members = &self[who].members;
        let largest = members.iter().max_by_key(|member| member.size);
        largest.is_some_and(|l| members.iter().any(|m| m.comm == l.comm && m.rank != l.rank))
    }

    fn rank(&self, party: Party) -> Option<i32> {
        match self.holds_several_ranks(party.who) {
            true => party.rank,
            false => self[party.who].rank,
        }
    }

    /// `rank 2`, or failing that `pid 4711 on node3`.
    pub(crate) fn short_name(&self, party: impl Into<Party>) -> String {
        let party = party.into();
        let process = &self[party.who];
        match (self.rank(party), process.pid, &process.host) {
            (Some(rank), ..) => format!("rank {rank}"),
            (None, Some(pid), Some(host)) => format!("pid {pid} on {host}"),
            _ => "an unknown rank".to_owned(),
        }
    }

    /// `rank 2 (node3, pid 4711)`.
    pub(crate) fn name(&self, party: impl Into<Party>) -> String {
        let party = party.into();
        let process = &self[party.who];
        match (self.rank(party), process.pid, &process.host) {
            (Some(rank), Some(pid), Some(host)) => format!("rank {rank} ({host}, pid {pid})"),
            _ => self.short_name(party),
        }
    }

    /// `ranks 0-5 and 7`.
    pub(crate) fn names<P: Into<Party>>(&self, parties: impl IntoIterator<Item = P>) -> String {
        let mut parties: Vec<Party> = parties.into_iter().map(Into::into).collect();
        parties.sort_unstable();
        parties.dedup();
        match parties.iter().map(|&party| self.rank(party)).collect() {
            Some(ranks) => words::ranks(ranks),
            None => words::list(parties.into_iter().map(|party| self.short_name(party))),
        }
    }

    /// The full name of one, or the ranks of several and the host that they share.
    pub(crate) fn group_name<P: Into<Party> + Copy>(&self, parties: &[P]) -> String {
        match (parties, self.blame(parties).host) {
            (&[one], _) => self.name(one),
            (_, Some(host)) => format!("{} (all on {host})", self.names(parties.iter().copied())),
            (_, None) => self.names(parties.iter().copied()),
        }
    }

    /// One process; or of several, their host, if that sets them apart from the rest of the job.
    pub(crate) fn blame<P: Into<Party> + Copy>(&self, parties: &[P]) -> Culprit {
        let mut parties = parties.iter().map(|&party| party.into());
        let Some(first) = parties.next() else {
            return Culprit::default();
        };
        let process = &self[first.who];
        let mut culprit = Culprit {
            host: process.host.clone(),
            node: process.place.node.clone(),
            pod: process.place.pod.clone(),
            ..Culprit::default()
        };
        if parties.len() == 0 {
            (culprit.pid, culprit.rank) = (process.pid, self.rank(first));
        } else if parties.any(|party| self[party.who].host != process.host)
            || self.processes.iter().all(|p| p.host == process.host)
        {
            return Culprit::default();
        }
        culprit
    }

    /// One rail of one process.
    pub(crate) fn blame_rail(&self, who: Who, dev: u32, rail: Option<u8>) -> Culprit {
        let nic = rail.and_then(|rail| self[who].rail(dev, rail));
        Culprit {
            rail,
            nic: nic.map(|nic| nic.name.to_string()),
            ..self.blame(&[who])
        }
    }

    pub(crate) fn end_of_path(&self, who: Who) -> FarEnd {
        let Culprit {
            host, pid, rank, ..
        } = self.blame(&[who]);
        FarEnd { host, pid, rank }
    }

    /// `rail 1 (eth1)`.
    pub(crate) fn rail_name(&self, who: Who, dev: u32, rail: u8) -> String {
        match self[who].rail(dev, rail) {
            Some(known) => format!("rail {rail} ({})", known.name),
            None => format!("rail {rail}"),
        }
    }

    /// Settles what each communicator is called. PyTorch's name comes before NCCL's.
    pub(crate) fn name_comms(&mut self) {
        let mut roster = Roster::default();
        let names: [fn(&Member) -> &str; 2] = [|member| &member.group, |member| &member.name];
        for (name, comm) in names
            .iter()
            .flat_map(|n| self.comms.iter().map(move |c| (n, c)))
        {
            for seat in self.seats(comm) {
                let (rank, launched) = (self.rank(seat.into()), self[seat.who].launched);
                roster.add(
                    comm.id,
                    comm.size,
                    name(seat.member),
                    rank.unwrap_or(-1),
                    launched,
                );
            }
        }
        let mut names = roster.names();
        for comm in &mut self.comms {
            comm.name = names.remove(&comm.id).unwrap_or(CommName::Id(comm.id));
        }
    }

    /// ` on communicator "tp" (ranks 2 and 3)` or ` on the communicator of ranks 2 and 3`; or
    /// nothing if the job has no other.
    pub(crate) fn on_comm(&self, comm: &Comm) -> String {
        let (name, seats) = (comm.name.in_full(), self.seats(comm));
        match comm.name {
            _ if self.comms.len() == 1 => String::new(),
            CommName::Members(_) => format!(" on {name}"),
            _ if seats.clone().count() == comm.size as usize => {
                format!(" on {name} ({})", self.names(seats))
            }
            _ => format!(" on {name} ({})", words::count(comm.size as usize, "rank")),
        }
    }
}
