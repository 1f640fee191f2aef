//! Why a peer cannot be reached, in words that lead to the cause.

use std::io::ErrorKind;
use std::time::Duration;

use fabtrace_fabric::{Error as FabricError, Loss, Way};
use fabtrace_sink::event::Fault;

use super::watch::Silence;
use super::{Links, News};
use crate::Key;
use crate::error::Cause;

impl Links {
    /// The addresses between which a link failed, where they bear on the cause.
    pub(crate) fn way_of(&self, key: Key, rail: Option<u8>) -> Option<Way> {
        let link = &self.links[key];
        match link.dialled.filter(|_| link.peer.is_none()) {
            Some(dialled) => self.lifelines.way(dialled.address),
            None => self
                .fabric
                .way(link.rails.get(usize::from(rail?))?.route()?),
        }
    }

    pub(super) fn cause_of_loss(&self, key: Key, loss: Loss) -> Cause {
        let link = &self.links[key];
        let is_neighbour = (link.dialled).is_some_and(|it| it.stack == self.lifelines.stack());
        let (fault, detail) = match loss {
            Loss::Refused if !is_neighbour => (
                Fault::CannotConnect,
                "its host refused the dial: a firewall rejects that port, or the peer has ended"
                    .to_owned(),
            ),
            Loss::Closed | Loss::Refused => (
                Fault::PeerDied,
                "the peer's process has ended, or has closed its plugin".to_owned(),
            ),
            Loss::Barred(why) => (Fault::CannotConnect, why),
            Loss::Unreachable(why) => {
                let advice = link
                    .peer
                    .is_none()
                    .then_some("; check routes and firewalls");
                let advice = advice.unwrap_or_default();
                let detail = format!("the peer's host does not answer: {why}{advice}");
                (Fault::PeerUnreachable, detail)
            }
        };
        Cause::new(fault, detail)
    }

    pub(super) fn cause_of_silence(&self, key: Key, rail: u8, timeout: Duration) -> Cause {
        let (fault, detail) = match self.links[key].watch.rails[usize::from(rail)].silence() {
            Silence::FromTheStart => (
                Fault::RailDead,
                format!(
                    "the rail has delivered nothing in its first {timeout:?}, though the peer is \
                     running; check routes, firewalls and the MTU"
                ),
            ),
            Silence::AtFirstLarge => (
                Fault::Mtu,
                format!(
                    "the rail delivered small messages, but no large one in {timeout:?}; check the \
                     MTU of each hop"
                ),
            ),
            Silence::Later => (
                Fault::RailDead,
                format!(
                    "the rail has delivered nothing for {timeout:?}, though the peer is running"
                ),
            ),
        };
        Cause::new(fault, detail).on_rail(rail)
    }

    /// What `cause` is a symptom of, if this host is to blame for it.
    pub(super) fn own_cause(&self, key: Key, cause: &Cause) -> Option<Cause> {
        let link = &self.links[key];
        let is_stranger = (link.dialled).is_some_and(|it| it.stack != self.lifelines.stack());
        let is_known =
            link.peer.is_some() || matches!(cause.fault, Fault::Aborted | Fault::Exhausted);
        if is_stranger && !is_known && self.way_of(key, None).is_some_and(|way| way.is_local()) {
            let detail = "this host has that address too, so the dial never left it; name another \
                          interface in NCCL_SOCKET_IFNAME";
            return Some(Cause::new(Fault::CannotConnect, detail));
        }
        // The provider may have closed the one socket that it had begun to set up.
        let shortage = cause.blames_rails().then(|| self.lifelines.shortage(2))??;
        Some(Cause::new(Fault::Exhausted, shortage))
    }

    /// Takes the failure to make a link for a peer that has dialled. The peer is told this cause.
    pub(super) fn on_no_link(&mut self, error: FabricError) -> Cause {
        let wanted = 1 + 2 * u64::from(self.caps.rails);
        let Some(shortage) = self.lifelines.shortage(wanted) else {
            if error.kind == Some(ErrorKind::AddrInUse) {
                self.news.push_back(News::TurnedAway(error.clone().into()));
                return Cause::new(Fault::CannotConnect, error);
            }
            return Cause::new(Fault::Fabric, error);
        };
        let error = FabricError::new("accept", &shortage);
        self.news.push_back(News::TurnedAway(error.into()));
        Cause::new(Fault::Exhausted, shortage)
    }

    /// Says so, if this process cannot open another socket. It is slow.
    pub(crate) fn shortage(&self) -> Option<String> {
        self.lifelines.shortage(1)
    }
}
