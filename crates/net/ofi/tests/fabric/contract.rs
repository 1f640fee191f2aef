//! The promises of the `Fabric` trait, which every provider must keep.

use fabtrace_fabric::{Access, Completion, Network, Refusal};

use crate::pair::{End, Pair, contents};

pub(crate) fn check(network: &mut dyn Network) {
    let mut pair = Pair::new(network);
    for rail in 0..pair.a.routes.len() {
        let route = pair.a.routes[rail];
        pair.exchange(route, b"hello");
        pair.exchange(
            route,
            &vec![7; pair.a.fabric.caps().max_packet.min(64 << 10) - 9],
        );
        writes_land(&mut pair, route.rail, None);
        if pair.a.fabric.caps().immediate {
            writes_land(&mut pair, route.rail, Some(0xfeed_f00d));
        }
        a_port_reaches_itself(&mut pair, route.rail);
    }
    peers_are_counted_and_checked(&mut pair);
    misuse_is_refused(&mut pair);
    if pair.b.fabric.caps().renews_endpoints {
        keys_outlive_an_endpoint(&mut pair);
    }
    closing_ends_every_operation(&mut pair);
}

fn keys_outlive_an_endpoint(pair: &mut Pair) {
    let (source, region) = pair.a.lend(100, 9, Access::Source);
    let (room, theirs) = pair.b.lend(100, 0, Access::Target);
    let target = pair.b.fabric.prepare_target(theirs, 0, room.address());
    let renew = |end: &mut End| {
        let old = end.fabric.address(end.port, 0);
        (end.fabric.renew_endpoint(end.port, 0, &mut end.seen)).unwrap();
        Some(end.fabric.address(end.port, 0)).filter(|new| *new != old)
    };
    let (a, b) = (renew(&mut pair.a).unwrap(), renew(&mut pair.b).unwrap());
    (pair.a.routes[0], pair.b.routes[0]) = (pair.a.route(0, &b), pair.b.route(0, &a));
    pair.write(pair.a.routes[0], (source, region), target, None);
    pair.until(|a, _| a.done(1)).1.unwrap();
    assert_eq!(contents(room), contents(source));
}

fn writes_land(pair: &mut Pair, rail: u8, immediate: Option<u32>) {
    const LEN: usize = 300_000;
    let (source, region) = pair.a.lend(LEN, 1 + rail, Access::Source);
    let (room, theirs) = pair.b.lend(LEN + 256, 0, Access::Target);
    let target = pair
        .b
        .fabric
        .prepare_target(theirs, rail, room.address() + 128);
    let route = pair.a.routes[usize::from(rail)];
    pair.write(route, (source, region), target, immediate);
    pair.until(|a, _| a.done(1)).1.unwrap();
    if let Some(sent) = immediate {
        let seen = pair.until(|_, b| b.seen.pop());
        let right = matches!(seen, Completion::Landed { rail: r, immediate } if (r, immediate) == (rail, sent));
        assert!(right, "{seen:?}");
    }
    assert!(contents(room) == [vec![0; 128], contents(source), vec![0; 128]].concat());
    assert!(pair.b.seen.is_empty(), "{:?}", pair.b.seen);
    pair.a.fabric.deregister(region);
    pair.b.fabric.deregister(theirs);
}

fn a_port_reaches_itself(pair: &mut Pair, rail: u8) {
    let route = pair
        .a
        .route(rail, &pair.a.fabric.address(pair.a.port, rail));
    let (room, region) = pair.a.lend(5, b'.', Access::Target);
    let target = pair
        .a
        .fabric
        .prepare_target(region, rail, room.address() + 1);
    pair.post_packet(b"abcdef", |fabric, packet| {
        fabric.post_place(route, packet, 2..5, target, 2)
    });
    pair.until(|a, _| a.done(2)).1.unwrap();
    assert_eq!(contents(room), b".cde.");
}

fn peers_are_counted_and_checked(pair: &mut Pair) {
    let address = pair.b.fabric.address(pair.b.port, 0);
    let again = pair.a.route(0, &address);
    pair.a.fabric.remove_peer(again);
    pair.exchange(pair.a.routes[0], b"still there");

    let longer = [&address[..], &[0]].concat();
    let (zeros, ones) = (vec![0; address.len()], vec![0xff; address.len()]);
    for garbage in [&[], &address[1..], &longer, &zeros, &ones, &[0xff; 999]] {
        let refused = pair.a.fabric.add_peer(pair.a.port, 0, garbage);
        assert!(refused.is_err(), "{garbage:?}");
    }
    assert!(pair.a.fabric.add_peer(pair.a.port, 9, &address).is_err());
}

fn misuse_is_refused(pair: &mut Pair) {
    let (a, route) = (&mut pair.a.fabric, pair.a.routes[0]);
    let packet = a.packets(2, 8).unwrap().remove(0);
    let (refusal, packet) = a.post_send(route, packet, 9, 3).unwrap_err();
    assert!(matches!(refusal, Refusal::Failed(_)));

    let removed = pair.a.route(0, &pair.b.fabric.address(pair.b.port, 0));
    pair.a.fabric.remove_peer(removed);
    let (refusal, _) = pair.a.fabric.post_send(removed, packet, 8, 3).unwrap_err();
    assert!(matches!(refusal, Refusal::Failed(_)));
}

fn closing_ends_every_operation(pair: &mut Pair) {
    let b = &mut pair.b;
    let count = b.fabric.caps().max_posted.min(256);
    for (token, packet) in (0..).zip(b.fabric.packets(count, 64).unwrap()) {
        b.fabric.post_recv(b.port, 0, packet, token).unwrap();
    }
    b.fabric.close_port(b.port, &mut b.seen);
    for token in 0..count as u64 {
        let (packet, result) = b.done(token).unwrap();
        assert!(packet.is_some() && result.is_err());
    }
    b.fabric.poll(&mut b.seen);
    assert!(b.seen.is_empty(), "{:?}", b.seen);
}
