//! What messages say about corrections to clocks, as a system of difference constraints.

/// Correcting `from` by more than `slack` beyond `to` would make a message arrive before it left.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Limit {
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) slack: f64,
}

/// Lowers corrections, as little as it can, until all limits hold. Returns false if they
/// contradict each other. This is Bellman and Ford's relaxation.
pub(crate) fn lower(corrections: &mut [f64], limits: &[Limit]) -> bool {
    /// Less than this, in nanoseconds, is rounding.
    const NOISE: f64 = 1e-3;
    (0..=corrections.len()).any(|_| {
        let mut settled = true;
        // Both ways, so that a chain of ranks in either order settles at once.
        for limit in limits.iter().chain(limits.iter().rev()) {
            let most = corrections[limit.to] + limit.slack;
            if most < corrections[limit.from] - NOISE {
                corrections[limit.from] = most;
                settled = false;
            }
        }
        settled
    })
}

/// The least and most that each clock may be corrected by, if those that are their own
/// `references` are left alone. An end that no chain of messages limits is infinite.
///
/// Limits that contradict each other are eased until they do not, and the ranges widened to match.
pub(crate) fn ranges(references: &[usize], limits: &[Limit]) -> Vec<(f64, f64)> {
    let farthest = |limits: &[Limit]| {
        let start = |(process, &reference)| {
            if process == reference {
                0.0
            } else {
                f64::INFINITY
            }
        };
        let mut corrections: Vec<f64> = references.iter().enumerate().map(start).collect();
        lower(&mut corrections, limits).then_some(corrections)
    };
    let mut ease = 0.0;
    loop {
        let eased = |&limit: &Limit| Limit {
            slack: limit.slack + ease,
            ..limit
        };
        let forward: Vec<_> = limits.iter().map(eased).collect();
        let backward: Vec<_> = forward
            .iter()
            .map(|&limit| Limit {
                from: limit.to,
                to: limit.from,
                ..limit
            })
            .collect();
        if let (Some(most), Some(least)) = (farthest(&forward), farthest(&backward)) {
            let range = |(process, (least, most)): (usize, (f64, f64))| {
                let doubt = if references[process] == process {
                    0.0
                } else {
                    ease
                };
                (-least - doubt, most + doubt)
            };
            return least.into_iter().zip(most).enumerate().map(range).collect();
        }
        ease = f64::max(4.0 * ease, 250.0);
    }
}
