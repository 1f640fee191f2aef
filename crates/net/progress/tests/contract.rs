//! The promises of the `Fabric` trait, over simulated rails that delay, reorder and refuse.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::{Duration, Instant};

use fabtrace_fabric::{
    Access, Buffer, Completion, Fabric, FirstRail, Location, PortId, Refusal, RegionId, Route,
    Token, Write,
};
use fabtrace_progress::Threaded;
use fabtrace_sim::{Memory, Profile, World};

const RAILS: u8 = 3;
const SLOTS: usize = 1000;
const SLOT: usize = 8;

/// A fabric with one registered buffer, and all that it has reported.
struct End {
    fabric: Threaded,
    memory: Memory,
    buffer: Buffer,
    region: RegionId,
    /// Whether each operation succeeded.
    done: BTreeMap<Token, bool>,
    landed: Vec<(u8, u32)>,
}

impl End {
    fn new(world: &World, access: Access) -> Self {
        let mut fabric = Threaded::new(
            (0..RAILS).map(|_| world.host(1).1).collect(),
            FirstRail::Equal,
        )
        .unwrap();
        let memory = world.allocate(SLOTS * SLOT, Location::Host);
        // SAFETY: it goes only to fabrics of this world.
        let buffer = unsafe { memory.buffer() };
        Self {
            region: fabric.register(buffer, access, None).unwrap(),
            fabric,
            memory,
            buffer,
            done: BTreeMap::new(),
            landed: Vec::new(),
        }
    }

    fn note(&mut self, call: impl FnOnce(&mut Threaded, &mut Vec<Completion>)) {
        let mut out = Vec::new();
        call(&mut self.fabric, &mut out);
        for completion in out {
            match completion {
                Completion::Done { token, result, .. } => {
                    assert_eq!(self.done.insert(token, result.is_ok()), None, "{token}");
                }
                Completion::Landed { rail, immediate } => self.landed.push((rail, immediate)),
                Completion::Stray(error) => panic!("{error}"),
            }
        }
    }

    fn poll(&mut self) {
        self.note(Threaded::poll);
    }

    /// A route on each rail, from a new port to one of `peer`'s.
    fn routes_to(&mut self, peer: &mut End) -> Vec<Route> {
        let (port, theirs) = (self.open_port(), peer.open_port());
        let route = |rail| {
            let address = peer.fabric.address(theirs, rail);
            let peer = self.fabric.add_peer(port, rail, &address).unwrap();
            Route { port, rail, peer }
        };
        (0..RAILS).map(route).collect()
    }

    fn open_port(&mut self) -> PortId {
        self.fabric.open_port().unwrap()
    }

    /// The write of a slot to the same one of `peer`, which this tells to expect it.
    fn write_of(&self, slot: usize, peer: &mut End, rail: u8) -> Write {
        let (ours, theirs) = (self.buffer, peer.buffer);
        Write {
            source: ours.part(ours.address() + slot * SLOT, SLOT).unwrap(),
            region: self.region,
            target: (peer.fabric).prepare_target(peer.region, rail, theirs.address() + slot * SLOT),
            immediate: Some(slot as u32),
        }
    }

    /// Posts through any back-pressure, with the slot as the token.
    fn post(&mut self, route: Route, write: Write, mut meanwhile: impl FnMut()) {
        until(|| {
            let posted = (self.fabric).post_write(route, write, write.immediate.unwrap().into());
            if let Err(refusal) = &posted {
                assert_eq!(*refusal, Refusal::Busy);
                self.poll();
                meanwhile();
            }
            posted.is_ok()
        });
    }
}

fn pair(seed: u64) -> (World, End, End) {
    let world = World::new(Profile::TCP, seed);
    let [a, b] = [Access::Source, Access::Target].map(|access| End::new(&world, access));
    let bytes: Vec<_> = (0..SLOTS as u64).flat_map(|n| (!n).to_le_bytes()).collect();
    a.memory.write(&bytes);
    (world, a, b)
}

#[track_caller]
fn until(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "stuck");
        thread::yield_now();
    }
}

#[test]
fn every_write_ends_once_and_lands_on_its_rail() {
    for seed in 0..4 {
        let (_world, mut a, mut b) = pair(seed);
        let routes = a.routes_to(&mut b);
        let sent: Vec<_> = (0..RAILS).cycle().zip(0..SLOTS as u32).collect();
        for &(rail, slot) in &sent {
            let write = a.write_of(slot as usize, &mut b, rail);
            a.post(routes[usize::from(rail)], write, || b.poll());
        }
        until(|| {
            a.poll();
            b.poll();
            a.done.len() == SLOTS && b.landed.len() == SLOTS
        });
        b.landed.sort_by_key(|&(_, slot)| slot);
        assert_eq!(b.landed, sent);
        assert!(a.done.values().all(|&ok| ok));
        assert_eq!(a.memory.read(), b.memory.read());
    }
}

#[test]
fn a_write_lands_though_the_targets_thread_is_parked() {
    let (_world, mut a, mut b) = pair(1);
    let write = a.write_of(7, &mut b, 2);
    thread::sleep(Duration::from_millis(100));
    let route = a.routes_to(&mut b)[2];
    a.post(route, write, || ());
    until(|| {
        a.poll();
        b.poll();
        b.landed == [(2, 7)]
    });
}

#[test]
fn a_silent_peer_holds_up_no_other_and_closing_fails_only_its_writes() {
    let (world, mut a, mut b) = pair(2);
    let mut silent = End::new(&world, Access::Target);
    // Its threads are never woken, so it never accepts a connection.
    let stuck = a.write_of(0, &mut b, 1);
    let (nowhere, route) = (a.routes_to(&mut silent)[1], a.routes_to(&mut b)[1]);
    for slot in 1..SLOTS as u32 {
        let immediate = Some(slot);
        a.post(nowhere, Write { immediate, ..stuck }, || ());
    }
    a.post(route, a.write_of(0, &mut b, 1), || ());
    until(|| {
        a.poll();
        b.poll();
        b.landed == [(1, 0)] && a.done.contains_key(&0)
    });
    a.note(|fabric, out| fabric.close_port(nowhere.port, out));
    assert_eq!(a.done.len(), SLOTS);
    assert!(a.done.iter().all(|(&token, &ok)| ok == (token == 0)));
}

#[test]
fn closing_in_flight_ends_every_write_and_reads_no_more() {
    for seed in 0..20 {
        let (_world, mut a, mut b) = pair(seed);
        let (routes, count) = (a.routes_to(&mut b), 1 + 30 * seed as usize);
        for (slot, &route) in routes.iter().cycle().take(count).enumerate() {
            a.post(route, a.write_of(slot, &mut b, route.rail), || b.poll());
        }
        a.note(|fabric, out| fabric.close_port(routes[0].port, out));
        assert_eq!(a.done.len(), count);

        a.memory.write(&[0; SLOTS * SLOT]);
        a.fabric.deregister(a.region);
        let left = a.done.values().filter(|&&ok| ok).count();
        until(|| {
            a.poll();
            b.poll();
            b.landed.len() == left
        });
        let filled = b.memory.read();
        let filled = filled.chunks(SLOT).filter(|slot| *slot != [0; SLOT]);
        assert_eq!(filled.count(), left);
    }
}

#[test]
fn misuse_is_refused_at_once() {
    let (world, mut a, mut b) = pair(3);
    let (route, write) = (a.routes_to(&mut b)[1], a.write_of(0, &mut b, 1));
    let packet = a.fabric.packets(1, 8).unwrap().remove(0);
    let sent = a.fabric.post_send(
        Route {
            port: PortId(99),
            ..route
        },
        packet,
        8,
        0,
    );
    assert!(matches!(sent, Err((Refusal::Failed(_), _))));

    a.fabric.deregister(a.region);
    b.fabric.deregister(b.region);
    assert_eq!(world.regions(), 0);
    let posted = a.fabric.post_write(route, write, 0);
    assert!(matches!(posted, Err(Refusal::Failed(_))));
}

#[test]
fn a_threads_panic_reaches_the_caller() {
    let (_world, mut a, mut b) = pair(4);
    let route = a.routes_to(&mut b)[1];
    // The simulator panics at a source that its region does not cover.
    let write = Write {
        source: b.buffer,
        ..a.write_of(0, &mut b, 1)
    };
    a.post(route, write, || ());
    thread::sleep(Duration::from_millis(100));
    until(|| catch_unwind(AssertUnwindSafe(|| a.poll())).is_err());
    let opened = catch_unwind(AssertUnwindSafe(|| a.open_port()));
    assert!(opened.is_err());
}
