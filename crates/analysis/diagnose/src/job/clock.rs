//! Puts the processes of a job on one clock.
//!
//! The quickest message between two processes took next to no time, so what it seems to have taken
//! is the offset of their clocks. Without messages, a collective ends everywhere at about one time.
//! That is exact enough to tell what happened first; rails are judged without it.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use super::{Job, Seat, Who};
use crate::{Seconds, stats};

/// Clocks are left alone if the quickest message seems to take this long: small corrections would
/// only add up latencies along the way.
const PLAUSIBLE: RangeInclusive<Seconds> = 0.0..=0.002;
/// Processes of one host, or ends of one collective, agree if they are no further apart than this.
const ROUGHLY_EQUAL: Seconds = 0.1;
/// How many of a rank's latest operations are compared.
const COMPARED_OPS: usize = 8;

impl Job {
    pub(super) fn align_clocks(&mut self) {
        // For each process: its neighbours, and how far each one's clock is ahead.
        let mut neighbours = vec![Vec::new(); self.processes.len()];
        let mut compare = |a: Who, b: Who, ahead: Seconds| {
            neighbours[a].push((b, ahead));
            neighbours[b].push((a, -ahead));
        };
        let significant = |ahead: Seconds| {
            if ahead.abs() < ROUGHLY_EQUAL {
                0.0
            } else {
                ahead
            }
        };
        for (from, to, ahead) in self.quickest_messages() {
            match self[from].host == self[to].host {
                true => compare(from, to, significant(ahead)),
                false if PLAUSIBLE.contains(&ahead) => compare(from, to, 0.0),
                false => compare(from, to, ahead),
            }
        }
        let measured: Vec<bool> = neighbours.iter().map(|known| !known.is_empty()).collect();
        for (a, b, ahead) in self.rough_offsets() {
            if !measured[a] || !measured[b] {
                neighbours[a].push((b, significant(ahead)));
                neighbours[b].push((a, -significant(ahead)));
            }
        }

        let offsets = spread(&neighbours);
        let bounds = stats::min(offsets.clone()).zip(stats::max(offsets.clone()));
        self.skew = bounds.map_or(0.0, |(least, most)| most - least);
        let usual = stats::median(offsets.clone()).unwrap_or_default();
        for (process, offset) in self.processes.iter_mut().zip(offsets) {
            process.shift(usual - offset);
        }
    }

    fn quickest_messages(&self) -> impl Iterator<Item = (Who, Who, Seconds)> {
        self.links().filter_map(|link| {
            let transits = link.sender.transits(link.receiver);
            let quickest = stats::min(transits.map(|(_, transit)| transit))?;
            Some((link.from, link.to, quickest))
        })
    }

    /// Offsets between the ranks of a host, and between those of a communicator.
    fn rough_offsets(&self) -> Vec<(Who, Who, Seconds)> {
        let mut by_host: Vec<Who> = (0..self.processes.len()).collect();
        by_host.sort_by_key(|&who| &self[who].host);
        let mut offsets = Vec::new();
        for host in by_host.chunk_by(|&a, &b| self[a].host == self[b].host) {
            offsets.extend(host.windows(2).map(|pair| (pair[0], pair[1], 0.0)));
        }
        for comm in self.numbered_comms() {
            let timed = |seat: &Seat<'_>| seat.member.ops.iter().any(|op| op.done);
            let seats: Vec<Seat<'_>> = self.seats(comm).filter(timed).collect();
            for pair in seats.windows(2) {
                let ours = pair[0].member.ops.iter().rev();
                let shared = ours.filter(|op| op.done && op.peer.is_none());
                let gaps = shared.take(COMPARED_OPS).filter_map(|ours| {
                    let theirs = pair[1].member.find(ours.key()?).filter(|op| op.done)?;
                    Some(theirs.end? - ours.end?)
                });
                offsets.extend(stats::median(gaps).map(|ahead| (pair[0].who, pair[1].who, ahead)));
            }
        }
        offsets
    }
}

/// Each clock's offset from the first one that it can be compared with, by the shortest way.
fn spread(neighbours: &[Vec<(Who, Seconds)>]) -> Vec<Seconds> {
    let mut offsets = vec![None; neighbours.len()];
    let mut queue = VecDeque::new();
    for first in 0..neighbours.len() {
        queue.push_back((first, 0.0));
        while let Some((who, offset)) = queue.pop_front() {
            if offsets[who].is_none() {
                offsets[who] = Some(offset);
                queue.extend((neighbours[who].iter()).map(|&(next, ahead)| (next, offset + ahead)));
            }
        }
    }
    offsets.into_iter().flatten().collect()
}
