//! Reports requests that have been open for too long. A stall fails nothing.

use std::time::Duration;

use fabtrace_sink::event::{Direction, Stall, WaitFor};
use rustc_hash::FxHashMap;

use super::Engine;
use crate::Key;
use crate::transfer::Transfer;

const SEARCH_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
struct Stalled {
    transfer: Transfer,
    reason: WaitFor,
    rail: Option<u8>,
}

impl Engine {
    pub(super) fn search_for_stalls(&mut self) {
        if self.now < self.searched + SEARCH_EVERY {
            return;
        }
        self.searched = self.now;
        self.report_slow_connects();

        let sends = self.sends.iter().map(|(_, send)| Stalled {
            transfer: send.transfer,
            reason: send.wait.unwrap_or(WaitFor::Wire),
            rail: (0..)
                .zip(send.writing)
                .find(|&(_, len)| len > 0)
                .map(|(rail, _)| rail),
        });
        let recvs = self.recvs.iter().map(|(_, recv)| {
            let has_begun = recv.size > 0 || recv.half.is_some();
            let reason = if has_begun {
                WaitFor::Wire
            } else {
                WaitFor::Data
            };
            Stalled {
                transfer: recv.transfer,
                reason,
                rail: None,
            }
        });
        let mut oldest = FxHashMap::<Key, Stalled>::default();
        for stalled in sends.chain(recvs) {
            let Transfer {
                conn, born, msg, ..
            } = stalled.transfer;
            if stalled.transfer.is_open() && self.now >= born + self.config.stall_after {
                let known = oldest.entry(conn).or_insert(stalled);
                if (born, msg) < (known.transfer.born, known.transfer.msg) {
                    *known = stalled;
                }
            }
        }
        let known = std::mem::replace(&mut self.stalled, oldest.keys().copied().collect());
        let mut new: Vec<_> = oldest
            .into_values()
            .filter(|new| !known.contains(&new.transfer.conn))
            .collect();
        new.sort_by_key(|stalled| (stalled.transfer.born, stalled.transfer.conn));
        for (index, stalled) in new.iter().enumerate() {
            self.report_stall(stalled, index == 0);
        }
    }

    /// Emits a stall. A stuck peer stalls many connections at once, so one line stands for them.
    fn report_stall(
        &mut self,
        &Stalled {
            transfer,
            reason,
            rail,
            ..
        }: &Stalled,
        log: bool,
    ) {
        let owner = &self.conns[transfer.conn];
        let (link, direction, dev) = (&self.links[owner.link], owner.direction, self.dev());
        let (rail, age) = (rail.unwrap_or(link.home_rail()), self.now - transfer.born);
        let (conn, msg, op) = transfer.names();
        self.events.emit(|| Stall {
            conn,
            msg,
            op,
            direction,
            dev,
            rail,
            reason,
            age_ns: age.as_nanos() as u64,
        });
        if log {
            let what = if direction == Direction::Send {
                "send to"
            } else {
                "receive from"
            };
            let awaited = match reason {
                WaitFor::Control => "the peer to post its receive",
                WaitFor::Data => "the peer to send",
                WaitFor::BackPressure => "room in the fabric's queue",
                WaitFor::Wire | WaitFor::Unknown => "the fabric to deliver it",
            };
            tracing::warn!(
                "stall: a {what} {} on rail {rail} has waited {age:.1?} for {awaited}",
                link.identity
            );
        }
    }
}
