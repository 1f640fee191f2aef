//! One link's lifelines: one for each address of the peer, so that they do not die with one NIC.
//!
//! Every message goes on all of them. When one falls behind the others, the end that dialled it
//! hangs up and dials again, since TCP would wait ever longer to try a broken path.

use std::net::SocketAddr;
use std::time::Duration;

use fabtrace_fabric::Line;

use crate::error::Cause;

/// Both ends may dial four addresses, and hang-ups may be late. No peer needs more.
const MAX_LINES: usize = 32;
const MAX_LAG: Duration = Duration::from_secs(2);
/// An address is dialled again after this long, and twice as long each time that fails.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// Once one dial of a peer that has never answered is turned down, the others get this long.
const LAST_CHANCE: Duration = Duration::from_secs(3);
/// Once the last line that kept up has been closed, those that lag get this long.
const LAST_WORD: Duration = Duration::from_secs(1);

#[derive(Debug)]
struct Lifeline {
    line: Line,
    /// The place in `doors`, if we dialled it.
    door: Option<usize>,
    /// Whether it has had our hello, and brought the peer's.
    is_greeted: bool,
    is_answered: bool,
    /// The last status that it brought, and since when another has brought a newer one.
    serial: u64,
    behind_since: Option<Duration>,
}

impl Lifeline {
    fn lags(&self, now: Duration) -> bool {
        self.behind_since
            .is_some_and(|since| now >= since + MAX_LAG)
    }
}

/// An address of the peer.
#[derive(Debug)]
struct Door {
    address: SocketAddr,
    dialled: Duration,
    pause: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Chore {
    HangUp(Line),
    /// Dial, and call [`Lines::add`] with the line and this door.
    Dial(usize, SocketAddr),
}

#[derive(Debug, Default)]
pub(super) struct Lines {
    lines: Vec<Lifeline>,
    doors: Vec<Door>,
    /// Whether any line has ever brought the peer's hello.
    was_answered: bool,
    /// The serial numbers of our last status and of the peer's, and when that came.
    sent: u64,
    newest: u64,
    heard: Duration,
    /// While no line is known to work: the most telling end of one, and when to give up.
    refusal: Option<Cause>,
    deadline: Option<Duration>,
}

impl Lines {
    /// Takes an address that is dialled `now`, and returns its door.
    pub(super) fn add_door(&mut self, address: SocketAddr, now: Duration) -> usize {
        self.doors.push(Door {
            address,
            dialled: now,
            pause: FIRST_PAUSE,
        });
        self.doors.len() - 1
    }

    pub(super) fn is_full(&self) -> bool {
        self.lines.len() >= MAX_LINES
    }

    pub(super) fn add(&mut self, line: Line, door: Option<usize>) {
        self.lines.push(Lifeline {
            line,
            door,
            is_greeted: false,
            is_answered: false,
            serial: 0,
            behind_since: None,
        });
    }

    #[inline]
    pub(super) fn are_greeted(&self) -> bool {
        self.lines.last().is_none_or(|it| it.is_greeted)
    }

    /// Those that have not had our hello. They count as having had it from now on.
    pub(super) fn greet(&mut self) -> impl Iterator<Item = Line> {
        let lines = self.lines.iter_mut();
        lines.filter_map(|it| (!std::mem::replace(&mut it.is_greeted, true)).then_some(it.line))
    }

    pub(super) fn greeted(&self) -> impl Iterator<Item = Line> {
        (self.lines.iter()).filter_map(|it| it.is_greeted.then_some(it.line))
    }

    pub(super) fn take_all(&mut self) -> impl Iterator<Item = Line> + use<> {
        std::mem::take(&mut self.lines)
            .into_iter()
            .map(|it| it.line)
    }

    pub(super) fn is_answered(&self, line: Line) -> bool {
        (self.lines.iter()).any(|it| it.line == line && it.is_answered)
    }

    pub(super) fn on_hello(&mut self, line: Line) {
        self.was_answered = true;
        (self.refusal, self.deadline) = (None, None);
        for it in self.lines.iter_mut().filter(|it| it.line == line) {
            it.is_answered = true;
            if let Some(door) = it.door {
                self.doors[door].pause = FIRST_PAUSE;
            }
        }
    }

    pub(super) fn next_serial(&mut self) -> u64 {
        self.sent += 1;
        self.sent
    }

    /// Notes a status, and returns whether it is newer than all before.
    pub(super) fn on_status(&mut self, line: Line, serial: u64, now: Duration) -> bool {
        let is_new = serial > self.newest;
        (self.refusal, self.deadline) = (None, None);
        (self.newest, self.heard) = (self.newest.max(serial), now);
        for it in self.lines.iter_mut().filter(|it| it.is_answered) {
            if it.line == line {
                (it.serial, it.behind_since) = (serial, None);
            }
            if it.serial < self.newest {
                it.behind_since.get_or_insert(now);
            }
        }
        is_new
    }

    /// Forgets a line that ended for `cause`, and returns why the link is lost if it is. With
    /// `is_final`, the peer's host has said no, and has not merely been silent.
    pub(super) fn lose(
        &mut self,
        line: Line,
        (cause, is_final): (Cause, bool),
        now: Duration,
    ) -> Option<Cause> {
        let at = self.lines.iter().position(|it| it.line == line)?;
        let lost = self.lines.remove(at);
        let others = || self.lines.iter().filter(|it| it.is_answered);
        if others().next().is_some() {
            // A line on a dead rail would take the whole timeout to end.
            let lagging = |all: Duration, it: &Lifeline| Some(all.max(it.behind_since? + MAX_LAG));
            let all_lag_from = others().try_fold(now, lagging);
            if let Some(from) = all_lag_from.filter(|_| is_final && lost.is_answered) {
                (self.refusal, self.deadline) = (Some(cause), Some(from + LAST_WORD));
            }
            return None;
        }
        if lost.is_answered {
            if !(is_final && self.lines.iter().any(|it| it.door.is_some())) {
                return Some(cause);
            }
            // The peer may have hung up because it has our dial, whose answer is on its way.
            (self.refusal, self.deadline) = (Some(cause), Some(now + LAST_WORD));
            return None;
        }
        let is_usual = lost.door.is_none_or(|door| door == 0);
        if is_usual && is_final {
            self.deadline.get_or_insert(now + LAST_CHANCE);
        }
        if (is_usual && !self.was_answered) || self.refusal.is_none() {
            self.refusal = Some(cause);
        }
        self.refusal.take_if(|_| self.lines.is_empty())
    }

    /// Why the link is lost, if the peer's other addresses have had their chance.
    pub(super) fn overdue(&mut self, now: Duration) -> Option<Cause> {
        (self.refusal).take_if(|_| self.deadline.is_some_and(|deadline| now >= deadline))
    }

    /// Dials soon where dials have failed, because the network has changed.
    pub(super) fn hurry(&mut self) {
        (self.doors.iter_mut()).for_each(|door| door.pause = FIRST_PAUSE);
    }

    /// What to do next, once the peer has answered. Call it until it has nothing.
    pub(super) fn chore(&mut self, now: Duration) -> Option<Chore> {
        let is_level = |it: &Lifeline| it.is_answered && it.serial == self.newest;
        // A stopped peer's kernel takes dials that nobody answers, and they must not pile up.
        let is_stale = |door: &Door| self.heard >= door.dialled + door.pause;
        let hangs =
            |it: &Lifeline| !it.is_answered && it.door.is_some_and(|at| is_stale(&self.doors[at]));
        // An end hangs up only lines that it dialled, and keeps one of those. Otherwise each end
        // might hang up the line that the other was counting on.
        let has_other = self
            .lines
            .iter()
            .any(|it| it.door.is_some() && is_level(it));
        let is_spent =
            |it: &Lifeline| hangs(it) || (has_other && it.door.is_some() && it.lags(now));
        if let Some(at) = self.lines.iter().position(is_spent) {
            return Some(Chore::HangUp(self.lines.remove(at).line));
        }
        let (at, door) = self.doors.iter_mut().enumerate().find(|(at, door)| {
            now >= door.dialled + door.pause && self.lines.iter().all(|it| it.door != Some(*at))
        })?;
        (door.dialled, door.pause) = (now, MAX_PAUSE.min(2 * door.pause));
        Some(Chore::Dial(at, door.address))
    }
}

#[cfg(test)]
mod tests {
    use fabtrace_sink::event::Fault;

    use super::*;

    fn two_dialled() -> Lines {
        let mut lines = Lines::default();
        for index in 0..2 {
            let door = lines.add_door(([127, 0, 0, 1 + index], 1).into(), Duration::ZERO);
            lines.add(Line(index.into()), Some(door));
        }
        lines
    }

    fn end(fault: Fault) -> (Cause, bool) {
        (Cause::new(fault, ""), fault != Fault::PeerUnreachable)
    }

    #[test]
    fn a_line_that_lags_is_replaced_but_not_again_while_the_peer_is_silent() {
        let mut lines = two_dialled();
        (0..2).for_each(|line| lines.on_hello(Line(line)));
        assert!(lines.on_status(Line(1), 1, Duration::ZERO));
        assert_eq!(lines.chore(MAX_LAG / 2), None);
        assert_eq!(lines.chore(MAX_LAG), Some(Chore::HangUp(Line(0))));
        assert!(matches!(lines.chore(MAX_LAG), Some(Chore::Dial(0, _))));
        lines.add(Line(2), Some(0));
        let later = Duration::from_secs(3600);
        assert_eq!(lines.chore(later), None);
        lines.on_status(Line(1), 2, later);
        assert_eq!(lines.chore(later), Some(Chore::HangUp(Line(2))));
    }

    #[test]
    fn a_link_is_lost_with_its_last_answered_line() {
        let mut lines = two_dialled();
        (0..2).for_each(|line| lines.on_hello(Line(line)));
        lines.add(Line(2), None);
        let lost = [0, 1].map(|line| lines.lose(Line(line), end(Fault::PeerDied), Duration::ZERO));
        assert_eq!(lost, [None, Some(end(Fault::PeerDied).0)]);
    }

    #[test]
    fn a_line_on_a_dead_rail_does_not_hide_the_end_of_the_peer() {
        let (mut lines, died) = (two_dialled(), end(Fault::PeerDied));
        (0..2).for_each(|line| lines.on_hello(Line(line)));
        lines.on_status(Line(1), 1, Duration::ZERO);
        assert_eq!(lines.lose(Line(1), died.clone(), MAX_LAG), None);
        assert_eq!(lines.overdue(MAX_LAG + LAST_WORD), Some(died.0));
    }

    #[test]
    fn nor_does_one_that_has_only_just_fallen_behind_unless_it_catches_up() {
        for catches_up in [false, true] {
            let (mut lines, died) = (two_dialled(), end(Fault::PeerDied));
            (0..2).for_each(|line| lines.on_hello(Line(line)));
            lines.on_status(Line(1), 1, Duration::ZERO);
            assert_eq!(lines.lose(Line(1), died.clone(), Duration::ZERO), None);
            assert_eq!(lines.overdue(MAX_LAG), None);
            if catches_up {
                lines.on_status(Line(0), 1, MAX_LAG);
            }
            let expected = (!catches_up).then_some(died.0);
            assert_eq!(lines.overdue(MAX_LAG + LAST_WORD), expected);
        }
    }

    #[test]
    fn a_dial_that_is_under_way_may_replace_the_last_answered_line() {
        let died = end(Fault::PeerDied);
        let bereft = || {
            let mut lines = two_dialled();
            lines.on_hello(Line(1));
            assert_eq!(lines.lose(Line(1), died.clone(), Duration::ZERO), None);
            lines
        };
        let mut answered = bereft();
        answered.on_hello(Line(0));
        assert_eq!(answered.overdue(LAST_WORD), None);
        assert_eq!(bereft().overdue(LAST_WORD), Some(died.0.clone()));
        let refused = bereft().lose(Line(0), end(Fault::CannotConnect), Duration::ZERO);
        assert_eq!(refused, Some(died.0));
    }

    #[test]
    fn a_refusal_does_not_wait_long_for_a_silent_address() {
        let mut lines = two_dialled();
        let refused = end(Fault::CannotConnect);
        assert_eq!(lines.lose(Line(0), refused.clone(), Duration::ZERO), None);
        assert_eq!(lines.overdue(LAST_CHANCE / 2), None);
        assert_eq!(lines.overdue(LAST_CHANCE), Some(refused.0));
    }
}
