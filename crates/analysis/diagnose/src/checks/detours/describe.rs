//! Puts detours into words.

use std::collections::BTreeSet;

use fabtrace_sink::event::Fault;

use super::blame::{Group, Scope};
use super::judge::{Cost, Detour, MIN_OUT, Trouble};
use crate::checks::links::{NIC_ADVICE, PATH_ADVICE, RAIL_ADVICE};
use crate::job::{Job, Who};
use crate::{Culprit, Finding, Kind, stats, words};

const MTU_ADVICE: &str = "Small messages arrive on it and large ones do not. Compare the MTUs of \
    the NICs and the switch ports between them, as `fabtrace check` does.";
const EARLY_ADVICE: &str = "Diagnose the job again in a few seconds. If it has ended, test its \
    hosts with `fabtrace check`.";
/// How many pairs of ranks a sentence names.
const NAMED: usize = 4;

pub(super) fn finding(job: &Job, group: &Group) -> Finding {
    let (first, detours) = (group.first(), &group.detours[..]);
    let (rail, is_slow) = (first.rail, first.trouble == Trouble::Slow);
    let nobody = Culprit {
        rail: Some(rail),
        ..Culprit::default()
    };
    let [(from, dev), (to, _)] = first.ends;
    let (subject, place, culprit, advice) = match &group.scope {
        Scope::Nic(ports) => {
            let (who, dev) = ports[0];
            let owners = Vec::from_iter(ports.iter().map(|port| port.0));
            let nic = job.blame_rail(who, dev, Some(rail)).nic;
            let culprit = Culprit {
                rail: Some(rail),
                nic,
                ..job.blame(&owners)
            };
            let (rail, owners) = (job.rail_name(who, dev, rail), job.group_name(&owners));
            (
                format!("{rail} of {owners}"),
                String::new(),
                culprit,
                NIC_ADVICE,
            )
        }
        Scope::Pair => {
            let (one, other) = (job.name(from), job.name(to));
            let (place, culprit) = if is_slow {
                let far_end = Some(job.end_of_path(to));
                let culprit = Culprit {
                    far_end,
                    ..job.blame_rail(from, dev, Some(rail))
                };
                (format!(" from {one} to {other}"), culprit)
            } else {
                let ends = Some([from, to].map(|who| job.end_of_path(who)));
                (
                    format!(" between {one} and {other}"),
                    Culprit { ends, ..nobody },
                )
            };
            (job.rail_name(from, dev, rail), place, culprit, PATH_ADVICE)
        }
        Scope::Rail => {
            let place = format!(" on {}", words::count(detours.len(), "link"));
            (format!("rail {rail}"), place, nobody, RAIL_ADVICE)
        }
    };
    let holds = detours.iter().any(|it| it.holds);
    let (is, has) = if holds { ("is", "has ") } else { ("was", "") };
    let state = match first.trouble {
        Trouble::Slow => format!("{is} slow{place}, and the job {has}moved traffic off it"),
        Trouble::Flapping => format!("keeps failing{place}, and the job routes around it"),
        Trouble::WasOut => format!("was down{place} for a while, and is back in use"),
        Trouble::JustOut => format!("{is} out of use{place}, too briefly to tell why"),
        _ => format!("{is} down{place}, and the job {has}routed around it"),
    };
    let advice = match (first.trouble, first.cost) {
        (Trouble::JustOut, _) => EARLY_ADVICE,
        (
            _,
            Cost::Lost {
                fault: Fault::Mtu, ..
            },
        ) => MTU_ADVICE,
        _ => advice,
    };
    let (kind, cost) = match is_slow {
        true => (Kind::SlowRail, shares(detours)),
        false => (Kind::LostRail, losses(detours)),
    };
    let finding = Finding::new(kind, format!("{subject} {state}."), advice)
        .blaming(culprit)
        .because(cost)
        .because(format!("That was between {}.", pairs(job, detours)));
    match (&group.scope, first.trouble) {
        (_, Trouble::JustOut) => finding.because(format!(
            "Congestion or a busy CPU can do that to a sound rail, which is back within {}.",
            words::duration(MIN_OUT)
        )),
        (Scope::Pair, _) => finding.because("The fault may be at either end, or between them."),
        _ => finding,
    }
}

/// A note for each rail that was lost with no sign of a fault.
pub(super) fn passing(job: &Job, detours: &[Detour]) -> Vec<String> {
    let note = |rail| {
        let own = Vec::from_iter(detours.iter().copied().filter(|it| it.rail == rail));
        format!(
            "Rail {rail} was lost between {}, and no link lacks it now. {} Congestion or a busy CPU can do \
             that to a sound rail.",
            pairs(job, &own),
            losses(&own)
        )
    };
    let rails = BTreeSet::from_iter(detours.iter().map(|it| it.rail));
    rails.into_iter().map(note).collect()
}

/// `ranks 1 and 2, and between ranks 2 and 3`.
fn pairs(job: &Job, detours: &[Detour]) -> String {
    let pair = |it: &Detour| BTreeSet::<Who>::from(it.ends.map(|end| end.0));
    let pairs = BTreeSet::from_iter(detours.iter().map(pair));
    let name = |pair: &BTreeSet<Who>| words::list(pair.iter().map(|&who| job.short_name(who)));
    let mut named = Vec::from_iter(pairs.iter().take(NAMED).map(name));
    if let more @ 1.. = pairs.len() - named.len() {
        named.push(words::count(more, "other pair"));
    }
    named.join(", and between ")
}

/// How many links, and for how long.
fn extent(detours: &[Detour]) -> (String, String) {
    let time = stats::max(detours.iter().map(|it| it.time)).unwrap_or_default();
    let up_to = if detours.len() > 1 { "up to " } else { "" };
    (
        words::count(detours.len(), "link"),
        format!("{up_to}{}", words::duration(time)),
    )
}

fn losses(detours: &[Detour]) -> String {
    let (mut fewest_rails, mut most_losses, mut all_resent) = (u8::MAX, 0, 0_u64);
    for detour in detours {
        if let Cost::Lost {
            rails,
            losses,
            resent,
            ..
        } = detour.cost
        {
            (fewest_rails, most_losses) = (fewest_rails.min(rails), most_losses.max(losses));
            all_resent = all_resent.saturating_add(resent);
        }
    }
    let (links, time) = extent(detours);
    let its = words::agree(detours.len(), "its", "their");
    let share = match fewest_rails {
        ..2 => format!("{its} only rail"),
        rails => format!(
            "1 of {its} {rails} rails ({})",
            words::percent(1.0 / f64::from(rails))
        ),
    };
    let times = match most_losses {
        ..2 => String::new(),
        losses => format!(" in {losses} losses"),
    };
    let resent = words::bytes(all_resent);
    format!("{links} did without {share} for {time}{times}, and sent {resent} again.")
}

/// What the shares of a slow rail say.
pub(super) fn shares(detours: &[Detour]) -> String {
    let measured = detours.iter().filter_map(|it| match it.cost {
        Cost::Slow {
            speed,
            gain_percent,
        } => Some((speed, f64::from(gain_percent) / 100.0)),
        Cost::Lost { .. } => None,
    });
    let (speed, gain) = stats::least(measured, |it| it.0).unwrap_or_default();
    let ((links, time), speed) = (extent(detours), words::percent(speed));
    format!(
        "It ran at {speed} of the other rails' speed. {links} gave it a smaller share for {time}, \
         which was {gain:.1} times as fast as equal shares."
    )
}
