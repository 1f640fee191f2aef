//! Fuzzing: no bytes from the wire may cause a panic, or a touch of memory that was not lent.

use std::time::Duration;

use fabtrace_fabric::{Address, Location};
use fabtrace_sim::Profile;
use fabtrace_sink::Event;
use fabtrace_sink::event::Fault;
use fabtrace_transport::Identity;
use fabtrace_transport::wire::{
    Frame, HANDLE_SIZE, Handle, Header, Hello, Inbox, LineMessage, Malformed, Phase, RailStatus,
    Seen, Status, VERSION,
};

use crate::rig::{EAGER, Rig, each_world};

fn mutate(rng: &mut fastrand::Rng, bytes: &mut Vec<u8>) {
    let at = rng.usize(..bytes.len());
    match rng.u8(..6) {
        0 => bytes.truncate(at),
        1 => bytes[at] = [0, 1, 0xff][rng.usize(..3)],
        2 => bytes[at] = bytes[at].wrapping_add([1, 0xff][rng.usize(..2)]),
        3 if (Header::SIZE + 1..400).contains(&bytes.len()) => {
            bytes.extend_from_within(Header::SIZE..)
        }
        _ => bytes[at] ^= 1 << rng.u8(..8),
    }
}

#[test]
fn damaged_packets_never_panic_an_engine() {
    each_world(40, |rig| {
        let (sender, receiver) = rig.pair(2);
        let location = if rig.profile.gpu && rig.rng.bool() {
            Location::Cuda
        } else {
            Location::Host
        };
        let (source, target) = (
            rig.lend(sender, 9000, Location::Host),
            rig.lend(receiver, 9100, location),
        );
        let (mut rng, odds) = (rig.rng.fork(), rig.rng.u8(2..20));
        rig.world.tamper(move |packet| {
            if rng.u8(..odds) == 0 {
                mutate(&mut rng, packet);
            }
        });
        let mut open = Vec::new();
        for _ in 0..60 {
            let len = [0, 1, 4, EAGER, 4096, 8999][rig.rng.usize(..6)];
            open.extend(rig.try_send(sender, source.post(len, 0)).ok().flatten());
            open.extend(
                rig.try_recv(receiver, &[target.post(9000, 0)], false)
                    .ok()
                    .flatten(),
            );
            open.retain(|&ticket| match rig.test(ticket) {
                Ok(Some(sizes)) => {
                    assert!(sizes[0] <= 9000);
                    false
                }
                result => result.is_ok(),
            });
            rig.pass(Duration::from_millis(10));
        }
        rig.close(sender);
        rig.close(receiver);
        drop((source, target));
        rig.idle(Duration::from_secs(1));
        assert_eq!(rig.world.regions(), 0);
        for node in 0..2 {
            // A connection whose `Close` was damaged lives on, and with it the loss of a rail.
            let mut events = rig.events(node).to_vec();
            events.retain(|event| !matches!(event, Event::RailLost(_) | Event::RailRestored(_)));
            crate::story::check(&events);
        }
    });
}

#[test]
fn a_frame_that_cannot_be_read_fails_its_link_with_the_cause() {
    let rig = &mut Rig::new(Profile::TCP, 5);
    let (_, receiver) = rig.pair(1);
    rig.world.tamper(|packet| packet.push(0xee));
    let (recv, _memory) = rig.recv(receiver, 5000);
    let error = rig.wait(recv).unwrap_err().to_string();
    assert!(
        error.contains("broke the protocol") && error.contains("no known kind"),
        "{error}"
    );
}

fn handle() -> Handle {
    let identity = Identity {
        process: 9,
        pid: 42,
        rank: 3,
        dev: 1,
        host: "node-1".into(),
    };
    Handle {
        stack: 0x1234,
        address: "127.0.0.1:4000".parse().unwrap(),
        spare_ips: [Some([127, 0, 0, 2].into()), None, None],
        engine: 7,
        listener: 8,
        rails: 2,
        identity,
    }
}

#[test]
fn a_handle_holds_four_addresses_and_cuts_the_host_name_only_for_ipv6() {
    let host = "h".repeat(64);
    for (ip, count, kept) in [("10.0.0.", 4, 64), ("fd00::", 1, 64), ("fd00::", 4, 16)] {
        let ip = |last: usize| format!("{ip}{last}").parse::<std::net::IpAddr>().unwrap();
        let mut handle = Handle {
            address: (ip(1), 4000).into(),
            spare_ips: [2, 3, 4].map(|last| (last <= count).then(|| ip(last))),
            ..handle()
        };
        handle.identity.host = host.as_str().into();
        let parsed = Handle::parse(&handle.encode());
        handle.identity.host = host[..kept].into();
        assert_eq!(parsed, Ok(handle));
    }
}

#[test]
fn every_damaged_handle_is_refused() {
    let good = handle().encode();
    assert_eq!(Handle::parse(&good), Ok(handle()));
    for bit in 0..8 * HANDLE_SIZE {
        let mut bad = good;
        bad[bit / 8] ^= 1 << (bit % 8);
        assert!(Handle::parse(&bad).is_err(), "bit {bit}");
    }
    let mut rng = fastrand::Rng::with_seed(6);
    for _ in 0..20_000 {
        let (mut bad, keep) = (good, rng.usize(..HANDLE_SIZE - 8));
        rng.fill(&mut bad[keep..]);
        assert!(Handle::parse(&bad).is_err());
    }
    assert_eq!(Handle::parse(&[0xff; HANDLE_SIZE]), Err(Malformed::Foreign));
    let mut newer = good;
    newer[4] += 1;
    assert_eq!(Handle::parse(&newer), Err(Malformed::Version(VERSION + 1)));
}

#[test]
fn line_messages_round_trip_and_survive_damage() {
    let hello = Hello {
        from: 1,
        to: 2,
        link: 3,
        joins: Some(4),
        scratch: Some([[5, 6]; _]),
        identity: handle().identity,
        packet_size: 4096,
        window: 16,
        inbox_rail: 1,
        immediate: true,
        eager: false,
        addresses: vec![Address::from([9; 64]), Address::new()],
    };
    let fault = LineMessage::Fault {
        fault: Fault::RailDead,
        rail: Some(2),
        detail: "why".into(),
    };
    let rail = |epoch| RailStatus {
        epoch,
        phase: Phase::Leaving,
        fault: Some(Fault::Mtu),
        drained: true,
        closed: false,
        arrived: 5,
        address: Address::from([8; 64]),
    };
    let status = Status {
        serial: 1,
        probes: 2,
        answered: 3,
        is_crowded_out: true,
        inbox: Some(Inbox { rail: 1, epoch: 4 }),
        seen: Seen {
            awaited: 6,
            later: 7 << 100,
        },
        rails: [0, 1, 2, 3].map(rail),
    };
    let mut rng = fastrand::Rng::with_seed(7);
    for message in [
        LineMessage::Hello(Box::new(hello)),
        LineMessage::Status(Box::new(status)),
        fault,
    ] {
        let bytes = message.encode();
        assert_eq!(LineMessage::parse(&bytes), Ok(Some((message, bytes.len()))));
        assert!((0..bytes.len()).all(|cut| LineMessage::parse(&bytes[..cut]) == Ok(None)));
        for _ in 0..5000 {
            let mut bad = bytes.clone();
            mutate(&mut rng, &mut bad);
            if let Ok(Some((LineMessage::Hello(hello), len))) = LineMessage::parse(&bad) {
                assert!(
                    len <= bad.len()
                        && usize::from(hello.inbox_rail) < hello.addresses.len().min(4)
                );
            }
        }
    }
}

#[test]
fn whatever_parses_as_a_frame_is_written_back_the_same() {
    let (mut rng, mut parsed) = (fastrand::Rng::with_seed(8), 0);
    for _ in 0..20_000 {
        let bytes: Vec<_> = (0..rng.usize(..120))
            .map(|_| if rng.bool() { 0 } else { rng.u8(..11) })
            .collect();
        let (mut rest, mut again) = (&bytes[..], [0; 120]);
        if let Ok((frame, payload)) = Frame::parse(&mut rest) {
            let len = frame.write(&mut again).unwrap();
            assert_eq!([&again[..len], payload, rest].concat(), bytes);
            parsed += 1;
        }
    }
    assert!(parsed > 1000);
}
