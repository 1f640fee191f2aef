//! Ranks that disagreed so long ago that only their digests show it.

use std::collections::BTreeMap;

use super::ADVICE;
use crate::job::{Comm, Job, Seat};
use crate::{Finding, Kind};

pub(in crate::checks) fn find(job: &Job) -> Option<Finding> {
    job.numbered_comms().find_map(|comm| in_comm(job, comm))
}

fn in_comm(job: &Job, comm: &Comm) -> Option<Finding> {
    // By count, and then by hash.
    let mut camps = BTreeMap::<u64, BTreeMap<u32, Vec<Seat<'_>>>>::new();
    for seat in job.seats(comm).filter(|seat| seat.member.counted_all) {
        for digest in &seat.member.digests {
            let at_count = camps.entry(digest.count).or_default();
            at_count.entry(digest.hash).or_default().push(seat);
        }
    }
    let has_majority = |seats: &Vec<Seat<'_>>| seats.len() * 2 > comm.size as usize;
    let mut disputes = camps.iter().filter(|(_, camps)| camps.len() > 1);
    let first = disputes.clone().next()?;
    let (&count, sides) = disputes
        .find(|(_, c)| c.values().any(has_majority))
        .unwrap_or(first);
    let is_unanimous = |seats: &Vec<Seat<'_>>| seats.len() == comm.size as usize;
    let agreed = camps
        .range(..count)
        .rfind(|(_, c)| c.values().any(is_unanimous));
    let among = match agreed {
        Some((agreed, _)) => format!("after its first {agreed} collectives and within {count}"),
        None => format!("within its first {count} collectives"),
    };
    let odd = sides
        .values()
        .filter(|seats| !has_majority(seats))
        .flatten();
    let odd: Vec<Seat<'_>> = odd.copied().collect();
    let on = job.on_comm(comm);
    let finding = match sides.values().any(has_majority) {
        true => {
            let name = job.group_name(&odd);
            let summary =
                format!("{name} called something else than the other ranks{on}, {among}.");
            Finding::new(Kind::Mismatch, summary, ADVICE).blaming(job.blame(&odd))
        }
        false => {
            let summary = format!("{} disagreed{on}, {among}.", job.names(odd));
            Finding::new(Kind::Mismatch, summary, ADVICE)
        }
    };
    Some(finding.because(
        "The hashes of their functions, sizes, datatypes and roots differ. The call itself is too \
         old to be on record.",
    ))
}
