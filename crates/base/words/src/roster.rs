//! What communicators are called.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::ranks;

/// No job is larger, whatever a file claims.
const MAX_RANKS: u32 = 1 << 17;

/// The communicators of a job, and the ranks that are known to be in each.
#[derive(Debug, Clone, Default)]
pub struct Roster(BTreeMap<u64, Entry>);

#[derive(Debug, Clone, Default)]
struct Entry {
    name: String,
    size: u32,
    members: BTreeSet<i32>,
}

/// What a communicator is called. It displays as `tp`, `ranks 2 and 3` or an id.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CommName {
    /// By the name that the application gave it.
    Given(String),
    /// By its members.
    Members(String),
    /// By NCCL's id, since not all its members are known.
    Id(u64),
}

impl Roster {
    /// Notes a communicator of `size` ranks. `name` may be empty. `rank` is that of one of them in
    /// the whole job, and `launched` is how many the job has; they are -1 and 0 if not known.
    pub fn add(&mut self, comm: u64, size: u32, name: &str, rank: i32, launched: u32) {
        let entry = self.0.entry(comm).or_default();
        entry.size = size;
        entry.members.extend((rank >= 0).then_some(rank));
        if size == launched && size <= MAX_RANKS && entry.members.len() < size as usize {
            entry.members.extend(0..size.cast_signed());
        }
        if entry.name.is_empty() {
            name.clone_into(&mut entry.name);
        }
    }

    /// The name of each, by id. Where two have the same members, the end of the id follows.
    pub fn names(&self) -> BTreeMap<u64, CommName> {
        let unnamed = || self.0.values().filter(|entry| entry.name.is_empty());
        let mut twins = BTreeMap::<_, usize>::new();
        unnamed().for_each(|entry| *twins.entry(&entry.members).or_default() += 1);
        let name = |id: u64, entry: &Entry| {
            let members = || ranks(entry.members.iter().copied().collect());
            match twins.get(&entry.members) {
                _ if !entry.name.is_empty() => CommName::Given(entry.name.clone()),
                _ if entry.members.len() != entry.size as usize => CommName::Id(id),
                Some(2..) => CommName::Members(format!("{} ({:04x})", members(), id as u16)),
                _ => CommName::Members(members()),
            }
        };
        let entries = self.0.iter();
        entries.map(|(&id, entry)| (id, name(id, entry))).collect()
    }
}

impl CommName {
    /// `communicator "tp"`, `the communicator of ranks 2 and 3`.
    pub fn in_full(&self) -> String {
        match self {
            Self::Given(name) => format!("communicator \"{name}\""),
            Self::Members(members) => format!("the communicator of {members}"),
            Self::Id(_) => format!("communicator {self}"),
        }
    }
}

impl fmt::Display for CommName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Given(text) | Self::Members(text) => f.write_str(text),
            Self::Id(id) => write!(f, "{id:016x}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_comes_before_members_and_members_before_the_id() {
        let mut roster = Roster::default();
        for rank in [2, 3] {
            for (comm, size, name) in [(1, 2, "tp"), (2, 2, ""), (3, 4, "")] {
                roster.add(comm, size, name, rank + i32::from(comm == 3), 8);
            }
        }
        let names =
            |roster: &Roster| Vec::from_iter(roster.names().values().map(|n| n.to_string()));
        assert_eq!(names(&roster), ["tp", "ranks 2 and 3", "0000000000000003"]);
        for rank in [2, 3] {
            roster.add(0xabcdef, 2, "", rank, 8);
        }
        assert_eq!(names(&roster)[3], "ranks 2 and 3 (cdef)");
        roster.add(4, 8, "", 5, 8);
        assert_eq!(names(&roster)[3], "ranks 0-7");
    }
}
