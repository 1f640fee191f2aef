//! The figures behind the page's charts. A large job's ranks are put into bins.

use std::collections::BTreeMap;

use serde::Serializer;

use crate::checks::Comparison;
use crate::job::{Job, Who};
use crate::summary::{Activity, Breakdown};
use crate::{Seconds, stats, words};

/// The most rows of a chart.
pub(super) const MAX_ROWS: usize = 32;

#[derive(Debug)]
pub(super) struct Tables {
    pub(super) bins: Vec<Bin>,
    /// By waiting bin, then by awaited bin: the largest share of its time that one of the former
    /// waited for one of the latter. `None` where they have no connection.
    pub(super) waits: Vec<Vec<Option<f64>>>,
    /// The slowest first.
    pub(super) rails: Vec<RailRow>,
    /// How many rails there are in all.
    pub(super) rail_count: usize,
}

/// One process, or some with neighbouring ranks.
#[derive(Debug)]
pub(super) struct Bin {
    pub(super) name: String,
    /// The first rank, or else pid.
    pub(super) number: String,
    pub(super) ranks: Vec<i32>,
    pub(super) time: Breakdown,
}

#[derive(Debug, Default)]
pub(super) struct RailRow {
    pub(super) owner: String,
    pub(super) host: String,
    pub(super) name: String,
    pub(super) sent: u64,
    pub(super) received: u64,
    /// Its worst lag behind others like it outwards and inwards, and whether that is slow.
    pub(super) lags: [Option<(Seconds, bool)>; 2],
}

impl Tables {
    pub(super) fn new(job: &Job, paths: &[Comparison]) -> Self {
        let mut order: Vec<Who> = (0..job.processes.len()).collect();
        order.sort_by_key(|&who| (job[who].rank, job[who].pid));
        let mut bin_of = vec![0; order.len()];
        let mut bins = Vec::new();
        for members in order.chunks(order.len().div_ceil(MAX_ROWS)) {
            let mut time = Breakdown::default();
            for &who in members {
                bin_of[who] = bins.len();
                time.add(&job[who].time);
            }
            let first = &job[members[0]];
            let number = first.rank.map(i64::from).or(first.pid.map(i64::from));
            bins.push(Bin {
                name: job.names(members.iter().copied()),
                number: number.map_or_else(|| "?".to_owned(), |number| number.to_string()),
                ranks: members.iter().filter_map(|&who| job[who].rank).collect(),
                time,
            });
        }
        let mut waits = vec![vec![None; bins.len()]; bins.len()];
        for (who, process) in job.recorded() {
            for end in &process.ends {
                let share = end.waited / process.time.total().max(f64::MIN_POSITIVE);
                let cell = &mut waits[bin_of[who]][bin_of[job.peer(end)]];
                *cell = stats::max(cell.iter().copied().chain([share.clamp(0.0, 1.0)]));
            }
        }
        let mut rails = rail_rows(job, paths);
        let rail_count = rails.len();
        let slowness = |row: &RailRow| {
            let slow = row.lags.iter().flatten().filter(|lag| lag.1);
            stats::max(slow.map(|lag| lag.0)).unwrap_or_default()
        };
        rails.sort_by(|a, b| slowness(b).total_cmp(&slowness(a)));
        rails.truncate(MAX_ROWS);
        Self {
            bins,
            waits,
            rails,
            rail_count,
        }
    }
}

fn rail_rows(job: &Job, paths: &[Comparison]) -> Vec<RailRow> {
    let mut rows = BTreeMap::<((Who, u32), u8), RailRow>::new();
    for (who, process) in job.recorded() {
        for end in &process.ends {
            let dev = end.open.dev;
            for (rail, bytes) in (0..end.open.rails).zip(end.rail_bytes) {
                let row = rows.entry(((who, dev), rail)).or_insert_with(|| RailRow {
                    owner: job.short_name(who),
                    host: process.host.clone().unwrap_or_default(),
                    name: format!("device {dev}, {}", job.rail_name(who, dev, rail)),
                    ..RailRow::default()
                });
                let sum = if end.sends() {
                    &mut row.sent
                } else {
                    &mut row.received
                };
                *sum = sum.saturating_add(bytes);
            }
        }
    }
    for &Comparison {
        path, lag, slow, ..
    } in paths
    {
        for (side, nic) in [path.from, path.to].into_iter().enumerate() {
            if let Some(RailRow { lags, .. }) =
                path.rail.and_then(|rail| rows.get_mut(&(nic, rail)))
                && lags[side].is_none_or(|known| (known.1, known.0) < (slow, lag))
            {
                lags[side] = Some((lag, slow));
            }
        }
    }
    rows.into_values().collect()
}

/// `71% waiting for peers, 20% outside the network and 9% on the wire`.
pub(super) fn time_in_words(time: &Breakdown) -> String {
    let mut activities = Activity::ALL;
    activities.sort_by(|&a, &b| time.spent(b).total_cmp(&time.spent(a)));
    let notable = activities.into_iter().filter(|&a| time.share(a) >= 0.005);
    words::list(notable.map(|a| format!("{} {}", words::percent(time.share(a)), a.names().1)))
}

/// Each activity's share.
pub(super) fn serialize_time<S: Serializer>(time: &Breakdown, out: S) -> Result<S::Ok, S::Error> {
    let share = |activity| (time.share(activity) * 1e4).round() / 1e4;
    out.collect_map(Activity::ALL.map(|activity| (activity.names().0, share(activity))))
}
