//! Where packets are costly, small messages wait to share them, but never for long.

use std::time::Duration;

use fabtrace_fabric::Location;
use fabtrace_sim::Profile;

use crate::rig::{End, Lent, Rig, Ticket};

/// A connection of a rank that also receives from its peer as NCCL's LL protocols do.
struct Chat {
    rig: Rig,
    sender: End,
    receiver: End,
    _watched: Lent,
}

impl Chat {
    fn new(profile: Profile, optional: bool) -> Self {
        let mut rig = Rig::new(profile, 1);
        let (sender, receiver) = rig.pair(1);
        let (_, back) = rig.connect(1, 0);
        let watched = rig.lend(back, 8, Location::Host);
        rig.try_recv(back, &[watched.post(8, 0)], optional).unwrap();
        // Enough to have control messages held back, so that only the sender's packets are left.
        (0..40).for_each(|_| rig.exchange((sender, receiver), 8));
        rig.idle(Duration::from_millis(100));
        Self {
            rig,
            sender,
            receiver,
            _watched: watched,
        }
    }

    /// Sends messages with a poll after each, and then polls with no tick until all have arrived.
    /// Gives how many packets had left before those last polls.
    fn say(&mut self, lens: &[usize]) -> u64 {
        let rig = &mut self.rig;
        let before = rig.world.packets_sent();
        let mut open = Vec::new();
        for &len in lens {
            open.push((rig.recv(self.receiver, 8), rig.send(self.sender, len), len));
            rig.engine(0).poll();
        }
        let packets = rig.world.packets_sent() - before;
        for ((recv, target), (send, source), len) in open {
            assert_eq!((spin(rig, send), spin(rig, recv)), (len, len));
            assert_eq!(target.memory.read()[..len], source.memory.read());
        }
        packets
    }
}

fn spin(rig: &mut Rig, ticket: Ticket) -> usize {
    loop {
        if let Some(sizes) = rig.test(ticket).unwrap() {
            return sizes[0];
        }
        rig.engine(1 - ticket.0).poll();
        rig.count_step();
    }
}

#[test]
fn an_empty_message_leaves_with_the_next_one() {
    let mut chat = Chat::new(Profile::TCP, true);
    let packets: u64 = (0..100).map(|_| chat.say(&[0, 8])).sum();
    assert!((90..=110).contains(&packets), "{packets} packets");
}

#[test]
fn messages_stop_waiting_where_none_follows_and_try_again_now_and_then() {
    let mut chat = Chat::new(Profile::TCP, true);
    let waited: Vec<_> = (0..1100).filter(|_| chat.say(&[0]) == 0).collect();
    // The simulator also refuses a post now and then.
    let bets = [0, 1, 2, 3, 516, 1029];
    assert!(bets.iter().all(|bet| waited.contains(bet)), "{waited:?}");
    assert!(waited.len() < 20, "{waited:?}");
}

#[test]
fn no_message_waits_on_a_card_or_where_the_peer_may_need_it() {
    for (profile, optional) in [(Profile::EFA, true), (Profile::TCP, false)] {
        assert_eq!(Chat::new(profile, optional).say(&[0]), 1);
    }
}

#[test]
fn a_tick_ends_the_wait_of_a_host_that_stopped_polling() {
    let mut chat = Chat::new(Profile::TCP, true);
    let before = chat.rig.world.packets_sent();
    let _send = chat.rig.send(chat.sender, 0);
    assert_eq!(chat.rig.world.packets_sent(), before);
    chat.rig.pass(Duration::from_millis(25));
    assert_eq!(chat.rig.world.packets_sent(), before + 1);
}
