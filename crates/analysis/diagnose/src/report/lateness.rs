//! The table of how late each rank is, which is shown whether or not any is a straggler.

use serde::Serialize;

use crate::checks::Survey;
use crate::job::Job;
use crate::words;

/// One rank. The figures are shares of the time.
#[derive(Debug, Serialize)]
pub(super) struct Row {
    #[serde(skip)]
    pub(super) name: String,
    pub(super) rank: Option<i32>,
    host: Option<String>,
    pid: Option<u32>,
    /// Outside NCCL's kernels.
    own_work: f64,
    /// How much more that is than the median rank's.
    late: f64,
    cpu: f64,
    gpu: f64,
}

pub(super) const HEADINGS: [&str; 5] = ["Process", "Own work", "Late by", "On CPU", "On GPU"];

/// The latest first.
pub(super) fn rows(job: &Job, survey: Option<&Survey>) -> Vec<Row> {
    let rounded = |share: f64| (share * 1e4).round() / 1e4;
    let standings = survey.iter().flat_map(|survey| &survey.standings);
    let rows = standings.map(|standing| {
        let process = &job[standing.who];
        Row {
            name: job.short_name(standing.who),
            rank: process.rank,
            host: process.host.clone(),
            pid: process.pid,
            own_work: rounded(standing.rest),
            late: rounded(standing.late),
            cpu: rounded(standing.cpu),
            gpu: rounded(standing.gpu),
        }
    });
    rows.collect()
}

impl Row {
    pub(super) fn figures(&self) -> [String; 4] {
        [self.own_work, self.late, self.cpu, self.gpu].map(words::percent)
    }
}
