//! Rank 0's part: it gathers the hosts, has them test each other round by round, and reports.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use crate::meeting::Roll;
use crate::messages::{ByNic, Call, Invitation, Order, Partner, Reply, Seen};
use crate::report::{Census, Report};
use crate::rounds::{Failure, Outcome, Rounds, Trial};
use crate::{ENDED_BY, GRACE, JOINED_BY, Place};

/// How long a trial gets before it has failed. It is the longer unless time is short.
const TRIAL_LIMITS: [Duration; 2] = [Duration::from_millis(1200), Duration::from_millis(2500)];
/// For how many retests the sweep leaves time.
const RETESTS_RESERVED: u32 = 2;
/// No step starts unless hosts can be this late with it, lest the lack of time make them silent.
const LEAST_GRACE: Duration = Duration::from_secs(3);

/// For each rank, what it has for each of its NICs.
type ByRank<T> = BTreeMap<usize, ByNic<T>>;

pub(crate) fn conduct(place: &Place, began: Instant, roll: &mut Roll) -> io::Result<Report> {
    roll.gather(began + JOINED_BY)?;
    let mut leader = Leader {
        roll,
        due: began + ENDED_BY,
    };
    let census = leader.census()?;
    let mut rounds = Rounds::new(census.alike(), &census.rated_speeds());
    let mut played = 0;
    // One host that the others have left has nobody to be tested with.
    if place.hosts == 1 || census.alike().len() > 1 {
        while let Some(trials) = rounds.next_round()
            && leader.play(&trials, &mut rounds)?
        {
            played += 1;
        }
    }
    let attendance = leader.roll.attendance();
    Ok(Report::new(place, attendance, &census, &rounds, played))
}

struct Leader<'a> {
    roll: &'a mut Roll,
    due: Instant,
}

impl Leader<'_> {
    fn census(&mut self) -> io::Result<Census> {
        let hellos = self.roll.attendance().joined.clone();
        let calls = hellos.keys().map(|&rank| (rank, Call::Describe));
        let deadline = self.deadline(Duration::ZERO);
        let descriptions = self.roll.ask(calls, deadline, |reply| match reply {
            Reply::Described(description) => Some(description),
            _ => None,
        })?;
        Ok(Census::new(hellos, descriptions))
    }

    /// Plays one round and records it. Returns whether there was the time.
    fn play(&mut self, trials: &[Trial], rounds: &mut Rounds) -> io::Result<bool> {
        if self.trial_limit(rounds).is_none() {
            return Ok(false);
        }
        let invitations = self.listen(trials)?;
        let limit = self.trial_limit(rounds);
        if let Some(limit) = limit {
            let mut partners = ByRank::new();
            for &trial @ Trial { nic, pair: [a, b] } in trials {
                match both(&invitations, trial) {
                    Some([Ok(of_a), Ok(of_b)]) => {
                        let mut invite = |rank, invitation: &Invitation, goes_first| {
                            let partner = Partner {
                                invitation: invitation.clone(),
                                goes_first,
                            };
                            partners.entry(rank).or_default().insert(nic, partner);
                        };
                        invite(b, of_a, true);
                        invite(a, of_b, false);
                    }
                    Some([Err(failure), _] | [_, Err(failure)]) => {
                        rounds.record(trial, Err(failure.clone()));
                    }
                    None => {}
                }
            }
            let seen = self.test(partners, limit)?;
            for &trial in trials {
                if let Some(views) = both(&seen, trial) {
                    rounds.record(trial, outcome(views));
                }
            }
        }
        (self.roll.attendance().lost.keys()).for_each(|&rank| rounds.withdraw(rank));
        Ok(limit.is_some())
    }

    fn listen(&mut self, trials: &[Trial]) -> io::Result<ByRank<Result<Invitation, Failure>>> {
        let mut nics = BTreeMap::<_, Vec<_>>::new();
        for &Trial { nic, pair: [a, b] } in trials {
            nics.entry(a).or_default().push(nic);
            nics.entry(b).or_default().extend((a != b).then_some(nic));
        }
        let call = |(rank, nics)| (rank, Call::Probe(Order::Listen(nics)));
        let deadline = self.deadline(Duration::ZERO);
        (self.roll).ask(nics.into_iter().map(call), deadline, |reply| match reply {
            Reply::Listening(invitations) => Some(invitations),
            _ => None,
        })
    }

    fn test(&mut self, partners: ByRank<Partner>, limit: Duration) -> io::Result<ByRank<Seen>> {
        let call = |(rank, partners)| (rank, Call::Probe(Order::Test { partners, limit }));
        let (calls, deadline) = (partners.into_iter().map(call), self.deadline(limit));
        self.roll.ask(calls, deadline, |reply| match reply {
            Reply::Tested(seen) => Some(seen),
            _ => None,
        })
    }

    /// A share of the time that is left, such that the sweep would end even if each round failed.
    fn trial_limit(&self, rounds: &Rounds) -> Option<Duration> {
        let left = (self.due - LEAST_GRACE).saturating_duration_since(Instant::now());
        let to_come = match rounds.left_in_sweep() as u32 {
            0 => 1,
            later => 1 + later + RETESTS_RESERVED,
        };
        let [least, most] = TRIAL_LIMITS;
        (left >= least).then(|| (left / to_come).clamp(least, most))
    }

    /// By when a step that starts now, and should take no more than `limit`, must be answered.
    fn deadline(&self, limit: Duration) -> Instant {
        self.due.min(Instant::now() + limit + GRACE)
    }
}

/// What each host of a trial said of it, if both did.
fn both<T>(said: &ByRank<T>, Trial { nic, pair: [a, b] }: Trial) -> Option<[&T; 2]> {
    Some([said.get(&a)?.get(&nic)?, said.get(&b)?.get(&nic)?])
}

/// Only a receiver knows whether data arrived, though its sender may know better why not.
fn outcome([a, b]: [&Seen; 2]) -> Outcome {
    let received = |receiver: &Seen, sender: &Seen| {
        let explain = |failure| {
            sender
                .sent
                .clone()
                .err()
                .into_iter()
                .fold(failure, Failure::or)
        };
        receiver.received.clone().map_err(explain)
    };
    match (received(a, b), received(b, a)) {
        (Ok(at_a), Ok(at_b)) => Ok([at_a, at_b]),
        (Err(one), Err(other)) => Err(one.or(other)),
        (Err(failure), Ok(_)) | (Ok(_), Err(failure)) => Err(failure),
    }
}
