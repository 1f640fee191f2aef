//! Relates every clock to one other, by the surest comparisons that connect them.
//!
//! That is a minimum spanning tree. Comparisons that contradict each other cost it no extra time:
//! the least sure of them goes unused.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// What is known of two clocks.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Comparison {
    pub(crate) between: (usize, usize),
    /// How far the second is ahead of the first.
    pub(crate) ahead_ns: f64,
    /// How far off that may be.
    pub(crate) doubt_ns: f64,
}

/// How far a clock is ahead of the lowest one that comparisons connect it with.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Offset {
    pub(crate) reference: usize,
    pub(crate) ahead_ns: f64,
}

/// The offset of each clock, by Prim's algorithm.
pub(crate) fn offsets(clocks: usize, comparisons: &[Comparison]) -> Vec<Offset> {
    let mut touching = vec![Vec::new(); clocks];
    for (index, comparison) in comparisons.iter().enumerate() {
        let (first, second) = comparison.between;
        let by_doubt = Reverse((comparison.doubt_ns as u64, index));
        touching[first].push(by_doubt);
        touching[second].push(by_doubt);
    }
    let mut offsets: Vec<Option<Offset>> = vec![None; clocks];
    let mut frontier = BinaryHeap::new();
    for reference in 0..clocks {
        if offsets[reference].is_some() {
            continue;
        }
        let offset = |ahead_ns| Offset {
            reference,
            ahead_ns,
        };
        offsets[reference] = Some(offset(0.0));
        frontier.extend(&touching[reference]);
        while let Some(Reverse((_, index))) = frontier.pop() {
            let Comparison {
                between: (first, second),
                ahead_ns,
                ..
            } = comparisons[index];
            let (clock, ahead_ns) = match (offsets[first], offsets[second]) {
                (Some(known), None) => (second, known.ahead_ns + ahead_ns),
                (None, Some(known)) => (first, known.ahead_ns - ahead_ns),
                _ => continue,
            };
            offsets[clock] = Some(offset(ahead_ns));
            frontier.extend(&touching[clock]);
        }
    }
    offsets.into_iter().flatten().collect()
}
