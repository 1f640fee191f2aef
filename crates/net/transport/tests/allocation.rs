//! Once warm, a message allocates nothing, on either path.

use std::time::Duration;

use arrayvec::ArrayVec;
use fabtrace_dispatch::{Emitter, Hub};
use fabtrace_fabric::{Location, Network};
use fabtrace_sim::{Null, Profile, World};
use fabtrace_transport::{Config, Engine, Identity, Label, Post};

#[test]
fn a_warm_engine_does_not_allocate() {
    let world = World::new(Profile::TCP, 0);
    let config = Config {
        identity: Identity::default(),
        seed: 1,
        eager_max: Some(8192),
        min_stripe: 1 << 17,
        timeout: Duration::from_secs(60),
        failover: false,
        stall_after: Duration::from_secs(60),
        cache_regions: true,
        flush: true,
        first_ordinal: 0,
    };
    let fabric = Null::default().open(0, None).unwrap();
    let (_, _keeps_the_host_alive, lifelines) = world.host(1);
    let mut engine = Engine::new(config, fabric, lifelines, Emitter::new(&Hub::new()));
    let (listener, handle) = engine.listen().unwrap();
    let sender = (0..1000)
        .find_map(|_| engine.connect(&handle).unwrap())
        .unwrap();
    let receiver = (0..1000)
        .find_map(|_| engine.accept(listener).unwrap())
        .unwrap();
    let [source, target] = [sender, receiver].map(|conn| {
        let memory = world.allocate(1 << 20, Location::Host);
        // SAFETY: it goes to an engine of this world, on this thread.
        let buffer = unsafe { memory.buffer() };
        let registration = Some(engine.register(conn, buffer, None).unwrap());
        (
            Post {
                address: memory.address(),
                len: 1 << 20,
                tag: 0,
                registration,
            },
            memory,
        )
    });

    let mut traffic = || {
        for len in [0, 8, 8192, 65_537, 1 << 20].into_iter().cycle().take(100) {
            let mut requests = ArrayVec::<_, 16>::new();
            for _ in 0..8 {
                requests.extend(
                    engine
                        .send(sender, &Post { len, ..source.0 }, |_, _| Label::default())
                        .unwrap(),
                );
                requests.extend(
                    engine
                        .recv(receiver, &[target.0], false, |_, _, _| Label::default())
                        .unwrap(),
                );
            }
            assert_eq!(requests.len(), 16);
            for request in requests {
                let mut finished = ArrayVec::new();
                assert!((0..100).any(|_| engine.test(request, &mut finished).unwrap()));
                assert_eq!(finished[0].size, len);
            }
        }
    };
    assert!(allocation_counter::measure(&mut traffic).count_total > 0);
    assert_eq!(allocation_counter::measure(traffic).count_total, 0);
}
