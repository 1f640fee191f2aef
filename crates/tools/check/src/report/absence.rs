//! Findings about hosts that never joined, or went silent.

use super::{Finding, Kind, Names, ranks_by, sentence};
use crate::meeting::Attendance;
use crate::{JOINED_BY, Place};

pub(super) fn findings(place: &Place, attendance: &Attendance, names: &Names) -> Vec<Finding> {
    let mut findings = Vec::from_iter(never_joined(place, attendance, names));
    let Attendance { joined, lost, .. } = attendance;
    let reasons = ranks_by(lost.iter().map(|(&rank, why)| (rank, why)));
    let because =
        |(why, ranks): (&String, Vec<usize>)| sentence(&format!("{}: {why}", names.several(ranks)));
    if !lost.is_empty() {
        // If rank 0 alone is left, it may be the one that was cut off.
        let is_deserted =
            joined.len() == lost.len() + 1 && !lost.contains_key(&0) && !attendance.some_gave_up;
        let ranks = || lost.keys().copied();
        let (summary, culprits) = match is_deserted {
            true => (
                format!("{} lost every other host during the check", names.one(0)),
                names.culprits(joined.keys().copied()),
            ),
            false => (
                format!("{} dropped out during the check", names.several(ranks())),
                names.culprits(ranks()),
            ),
        };
        findings.push(Finding {
            kind: Kind::Absent,
            summary: sentence(&summary),
            culprits,
            evidence: reasons.into_iter().map(because).collect(),
            advice: "Look at what the launcher and the kernel's log say there. The process was \
                killed or stopped, the host is overloaded, or its link went down."
                .into(),
        });
    }
    findings
}

fn never_joined(place: &Place, attendance: &Attendance, names: &Names) -> Option<Finding> {
    let missing = (0..place.hosts).filter(|rank| !attendance.joined.contains_key(rank));
    let missing = Vec::from_iter(missing);
    if missing.is_empty() {
        return None;
    }
    let (came, seconds) = (attendance.joined.len(), JOINED_BY.as_secs());
    let at = (place.meeting.as_ref()).map_or(String::new(), |at| format!(" at {at}"));
    let mut evidence = Vec::from_iter(attendance.refusals.iter().map(|why| format!("{why}.")));
    let (summary, culprits, advice) = if came == 1 && attendance.joined.contains_key(&0) {
        let summary = format!("no other host joined {}{at} in {seconds} s", names.one(0));
        (summary, names.culprits(0..place.hosts), REACH_RANK_0)
    } else {
        evidence.push(format!("The other {came} reached rank 0{at}."));
        let who = names.several(missing.iter().copied());
        let advice = "See whether the launcher started the check there, and what it printed. If it \
            could not join, check that host's cable and switch port, then its routes and firewall.";
        let summary = format!("{who} did not join in {seconds} s");
        (summary, names.culprits(missing), advice)
    };
    Some(Finding {
        kind: Kind::Absent,
        summary: sentence(&summary),
        culprits,
        evidence,
        advice: advice.into(),
    })
}

const REACH_RANK_0: &str = "See whether the launcher started the check on every host, and what each \
    printed. Check that the address is rank 0's, that cables and routes lead there, and that its \
    firewall lets that port in. --meet chooses another address or port.";

/// A member cannot tell whether it is the leader that is cut off, or itself.
pub(super) fn of_leader(place: &Place, why: &str, names: &Names) -> Finding {
    Finding {
        kind: Kind::Absent,
        summary: sentence(why),
        culprits: names.culprits([0, place.rank]),
        evidence: vec![
            "If rank 0 has printed a verdict, go by that. If not, the fault is at rank 0.".into(),
        ],
        advice: REACH_RANK_0.into(),
    }
}
