//! Processes that wait for each other.

use super::explain::STACKS_ADVICE;
use super::graph::Ends;
use super::waits::{Awaited, Gathering, Hang};
use crate::checks::habit::{Call, History};
use crate::job::{Party, Seat, Who};
use crate::{Finding, Kind, stats};

const ADVICE: &str = "Make all ranks call their communicators in one order. Look for a branch or an \
    exception that skips a call.";
/// How many links of a circle are spelled out.
const SHOWN: usize = 6;

impl<'a> Hang<'a> {
    /// A circle in which just one rank has left its habit, which needs no stages to tell.
    pub(super) fn wrong_order(&self, ends: &Ends) -> Option<Finding> {
        let job = self.job;
        let departures = ends.circle.iter().filter_map(|&who| {
            let (called, usual) = History::of(&job[who]).departure()?;
            Some((who, called, usual))
        });
        let (who, called, usual) = stats::sole(departures).filter(|_| ends.circle.len() > 1)?;
        let party = Seat {
            who,
            member: called.member,
        };
        let summary = format!(
            "{} called {} where it usually calls {}, and now the ranks wait for each other.",
            job.name(party),
            self.describe(called, called.op.to_string()),
            self.describe(usual, usual.op.func.to_string()),
        );
        let finding = Finding::new(Kind::Deadlock, summary, ADVICE)
            .blaming(job.blame(&[party]))
            .citing(called.op, [party])
            .because("Every other rank of the circle called what it did in earlier steps.");
        Some(self.spell_out(finding, ends))
    }

    pub(super) fn circle(&self, ends: &Ends) -> Finding {
        let job = self.job;
        let names = job.names(ends.circle.iter().copied());
        if self.links(ends).is_empty() {
            let summary = match stats::least(self.in_circle(ends), |gathering| gathering.op.start) {
                Some(Gathering { op, comm, .. }) => {
                    let on = job.on_comm(comm);
                    format!("Every rank has posted {op}{on}, and all wait for each other.")
                }
                None => format!(
                    "The waits end at the messages of {names}, and the record does not say why."
                ),
            };
            return Finding::new(Kind::CannotTell, summary, STACKS_ADVICE);
        }
        let finding = match self.odd_one_out(ends) {
            Some((party, summary)) => {
                Finding::new(Kind::Deadlock, summary, ADVICE).blaming(job.blame(&[party]))
            }
            None => {
                let summary = format!("{names} wait for each other in different operations.");
                Finding::new(Kind::Deadlock, summary, ADVICE)
            }
        };
        self.spell_out(finding, ends)
    }

    fn spell_out(&self, finding: Finding, ends: &Ends) -> Finding {
        let finding = self.links(ends).into_iter().fold(finding, Finding::because);
        let gatherings = self.in_circle(ends).into_iter().take(SHOWN);
        gatherings.fold(finding, |it, g| it.citing(g.op, g.present.iter().copied()))
    }

    fn in_circle(&self, ends: &Ends) -> Vec<&Gathering<'a>> {
        Vec::from_iter(
            ends.circle_gatherings
                .iter()
                .map(|&at| &self.gatherings[at]),
        )
    }

    fn describe(&self, call: Call<'_>, what: String) -> String {
        let job = self.job;
        let Some(comm) = job.comm(call.member.comm) else {
            return what;
        };
        let peer = call.op.peer.filter(|_| call.op.is_p2p());
        let with = (peer.and_then(|peer| job.seat(comm, peer)))
            .map(|peer| format!(" with {}", job.short_name(peer)));
        format!("{what}{}{}", with.unwrap_or_default(), job.on_comm(comm))
    }

    /// A sentence for each wait of the circle that lacks a rank.
    fn links(&self, ends: &Ends) -> Vec<String> {
        let job = self.job;
        let in_collectives = self.in_circle(ends).into_iter().filter_map(|g| {
            let lacking = g.lacking().next().map(|_| job.names(g.lacking()))?;
            let (present, on) = (job.names(g.present.iter().copied()), job.on_comm(g.comm));
            Some(format!(
                "{present} began {}{on}, and {lacking} did not.",
                g.op
            ))
        });
        let in_pairs = self.waits.iter().filter_map(|wait| match wait.on {
            Awaited::Partner(partner, op) if ends.circle.binary_search(&wait.who).is_ok() => {
                let (name, partner) = (job.short_name(wait.who), job.short_name(partner));
                Some(format!(
                    "{name} posted {op}, and {partner} not the {}.",
                    op.other_half()
                ))
            }
            _ => None,
        });
        in_collectives.chain(in_pairs).take(SHOWN).collect()
    }

    /// The rank that alone is in one operation, while several others lack it in another.
    fn odd_one_out(&self, ends: &Ends) -> Option<(Party, String)> {
        let job = self.job;
        let gatherings = self.in_circle(ends);
        let alone = gatherings.iter().filter_map(|instead| {
            let &[seat] = &instead.present[..] else {
                return None;
            };
            let lacks_it =
                |g: &&&Gathering<'a>| stats::sole(g.lacking()).is_some_and(|s| s.who == seat.who);
            let missed = gatherings
                .iter()
                .filter(lacks_it)
                .find(|g| g.present.len() > 1);
            let mut partners: Vec<Who> = (self.waits.iter())
                .filter(|wait| matches!(wait.on, Awaited::Partner(p, _) if p.who == seat.who))
                .map(|wait| wait.who)
                .collect();
            partners.sort_unstable();
            partners.dedup();
            let missed = match missed {
                Some(missed) => format!("{}{}", missed.op, job.on_comm(missed.comm)),
                None if partners.len() > 1 => {
                    format!("its sends and receives with {}", job.names(partners))
                }
                None => return None,
            };
            let (name, op, on) = (job.name(seat), instead.op, job.on_comm(instead.comm));
            let summary = format!("{name} never began {missed}, and waits in {op}{on} instead.");
            (instead.lacking().count() > 1).then_some((seat.into(), summary))
        });
        stats::sole(alone)
    }
}
