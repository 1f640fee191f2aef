//! An exit cannot be taken back, so this test has a process of its own.

use std::time::{Duration, Instant};
use std::{fs, thread};

use fabtrace_fabric::{Access, Completion, Fabric, FirstRail, Location, Route, Write};
use fabtrace_progress::Threaded;
use fabtrace_sim::{Profile, World};

#[test]
fn at_exit_the_threads_end_and_the_caller_finishes_their_work() {
    let threads = || fs::read_dir("/proc/self/task").unwrap().count();
    let (world, before) = (World::new(Profile::TCP, 1), threads());
    let mut fabric =
        Threaded::new(vec![world.host(1).1, world.host(1).1], FirstRail::Equal).unwrap();
    assert_eq!(threads(), before + 1);

    let [from, into] = [(); 2].map(|()| world.allocate(4, Location::Host));
    from.write(b"last");
    // SAFETY: they go only to a fabric of this world.
    let (source, target) = unsafe { (from.buffer(), into.buffer()) };
    let port = fabric.open_port().unwrap();
    let peer = fabric.add_peer(port, 1, &fabric.address(port, 1)).unwrap();
    let room = fabric.register(target, Access::Target, None);
    let region = fabric.register(source, Access::Source, None);
    let write = Write {
        source,
        region: region.unwrap(),
        target: fabric.prepare_target(room.unwrap(), 1, into.address()),
        immediate: None,
    };

    fabtrace_guest::begin_exit();
    let rail = 1;
    fabric
        .post_write(Route { port, rail, peer }, write, 7)
        .unwrap();
    let (began, mut out) = (Instant::now(), Vec::new());
    while threads() > before || out.is_empty() {
        assert!(began.elapsed() < Duration::from_secs(60), "{out:?}");
        fabric.poll(&mut out);
        thread::yield_now();
    }
    assert!(matches!(
        out[..],
        [Completion::Done {
            token: 7,
            result: Ok(_),
            ..
        }]
    ));
    assert_eq!(into.read(), b"last");
}
