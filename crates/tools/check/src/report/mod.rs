//! The verdict, and its findings in words. These structs are the JSON.

mod absence;
mod census;
mod network;
mod text;

use std::collections::BTreeMap;

use fabtrace_words as words;
use serde::Serialize;

pub(crate) use self::census::Census;
use crate::meeting::Attendance;
use crate::rounds::Rounds;
use crate::{Place, host};

/// What the check found. It displays as text for a terminal or a log.
#[derive(Debug, Serialize)]
pub struct Report {
    verdict: Verdict,
    /// How many hosts were to take part.
    hosts: usize,
    findings: Vec<Finding>,
    /// A sentence on what was tested.
    #[serde(skip)]
    scope: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Healthy,
    Findings,
}

/// One thing that is wrong. Names and quotes in it are as the hosts gave them.
#[derive(Debug, Serialize)]
struct Finding {
    kind: Kind,
    summary: String,
    /// Where the fault is. If the check cannot tell between several hosts, these are all of them.
    culprits: Vec<Culprit>,
    evidence: Vec<String>,
    advice: String,
}

#[derive(Debug, Serialize)]
struct Culprit {
    rank: usize,
    /// Unknown for a host that never joined.
    host: Option<String>,
    /// Empty unless the finding is about NICs.
    nics: Vec<String>,
}

/// The sorts of finding, in the order that they are reported.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Absent,
    CannotStart,
    Mismatch,
    Corrupt,
    CannotConnect,
    Stuck,
    Slow,
    Untested,
    Setting,
}

impl Report {
    pub(crate) fn new(
        place: &Place,
        attendance: &Attendance,
        census: &Census,
        rounds: &Rounds,
        played: usize,
    ) -> Self {
        let mut findings = absence::findings(place, attendance, census.names());
        findings.extend(census.findings());
        findings.extend(network::findings(rounds, census));
        findings.sort_by_key(|finding| finding.kind);
        Self::of(place, findings, scope(place, census, rounds, played))
    }

    /// All that a member can say when it has no leader, for the reason `why`.
    pub(crate) fn without_leader(place: &Place, why: &str) -> Self {
        let names = Names([(place.rank, host::name())].into());
        let finding = absence::of_leader(place, why, &names);
        Self::of(place, vec![finding], "Only rank 0 can say more.".into())
    }

    fn of(place: &Place, findings: Vec<Finding>, scope: String) -> Self {
        Self {
            verdict: match findings.len() {
                0 => Verdict::Healthy,
                _ => Verdict::Findings,
            },
            hosts: place.hosts,
            findings,
            scope,
        }
    }

    pub(crate) fn is_healthy(&self) -> bool {
        self.verdict == Verdict::Healthy
    }
}

fn scope(place: &Place, census: &Census, rounds: &Rounds, played: usize) -> String {
    let nics = words::count(census.rated_speeds().len(), "NIC");
    let tested = census.alike().len();
    let speeds = rounds.typical_speeds();
    let speeds = words::list(speeds.into_values().map(network::speed));
    match (played, place.hosts) {
        (0, _) => "No traffic was tested.".into(),
        (_, 1) => format!("Tested {nics} within this host alone, so no wire was used."),
        (_, hosts) => format!(
            "Tested {tested} of {hosts} hosts with {nics} each, in {}.{}",
            words::count(played, "round"),
            match speeds.is_empty() {
                true => String::new(),
                false => format!(" A NIC typically carried {speeds}."),
            }
        ),
    }
}

/// The names of the hosts that are known, by rank.
#[derive(Debug)]
struct Names(BTreeMap<usize, String>);

impl Names {
    /// `rank 3 (node7)`.
    fn one(&self, rank: usize) -> String {
        self.several([rank])
    }

    /// `ranks 0-2 (node4, node5 and node6)`, with no names unless all are known.
    fn several(&self, ranks: impl IntoIterator<Item = usize>) -> String {
        let ranks = Vec::from_iter(ranks);
        let numbers = words::ranks(ranks.iter().map(|&rank| rank as i32).collect());
        let names = ranks.iter().map(|rank| self.0.get(rank).cloned());
        match names.collect::<Option<Vec<_>>>() {
            Some(names) => format!("{numbers} ({})", words::list(names)),
            None => numbers,
        }
    }

    fn culprits(&self, ranks: impl IntoIterator<Item = usize>) -> Vec<Culprit> {
        let culprit = |rank| Culprit {
            rank,
            host: self.0.get(&rank).cloned(),
            nics: Vec::new(),
        };
        ranks.into_iter().map(culprit).collect()
    }
}

/// The ranks that have each value.
fn ranks_by<T: Ord>(values: impl IntoIterator<Item = (usize, T)>) -> BTreeMap<T, Vec<usize>> {
    let mut ranks = BTreeMap::<_, Vec<_>>::new();
    for (rank, value) in values {
        ranks.entry(value).or_default().push(rank);
    }
    ranks.values_mut().for_each(Vec::dedup);
    ranks
}

/// The text with a capital and one full stop.
fn sentence(text: &str) -> String {
    format!("{}.", words::capital(text.trim_end_matches('.')))
}
