//! Wrong calls give errors and change nothing; registrations are shared only where that is safe.

use fabtrace_fabric::Location;
use fabtrace_sim::Profile;
use fabtrace_transport::{Error, Key, Post, Request};

use crate::rig::{End, Rig};

fn complaint<T: std::fmt::Debug>(result: Result<T, Error>) -> String {
    match result {
        Err(Error::Invalid(what)) => what.into(),
        other => panic!("not refused: {other:?}"),
    }
}

#[test]
fn wrong_calls_are_refused_and_the_connection_lives() {
    let rig = &mut Rig::new(Profile::VERBS, 3);
    let ends @ (sender, receiver) = rig.pair(1);
    let (sibling, _) = rig.connect(0, 1);
    let (source, target) = (
        rig.lend(sender, 64, Location::Host),
        rig.lend(receiver, 64, Location::Host),
    );
    let (good, nobody) = (source.post(64, 0), Key::from_bits(12345));

    assert!(complaint(rig.try_send(sender, source.post(65, 0))).contains("not within"));
    assert!(
        complaint(rig.try_send(
            sender,
            Post {
                address: usize::MAX,
                ..good
            }
        ))
        .contains("not within")
    );
    assert!(complaint(rig.try_send(sender, source.post((1 << 30) + 1, 0))).contains("1 GiB"));
    assert!(
        complaint(rig.try_send(
            sender,
            Post {
                registration: None,
                ..good
            }
        ))
        .contains("no memory handle")
    );
    assert!(complaint(rig.try_send(sibling, good)).contains("of this connection"));
    assert!(
        complaint(rig.try_send(
            End {
                conn: nobody,
                ..sender
            },
            good
        ))
        .contains("not open")
    );
    assert!(complaint(rig.try_send(receiver, good)).contains("cannot send"));
    assert!(complaint(rig.try_recv(receiver, &[], false)).contains("1 to 8"));
    assert!(complaint(rig.try_recv(receiver, &[target.post(8, 0); 9], false)).contains("1 to 8"));
    assert!(
        complaint(rig.try_recv(receiver, &[target.post(8, 0), target.post(65, 1)], false))
            .contains("not within")
    );
    assert!(
        complaint(rig.try_recv(
            receiver,
            &[target.post(8, 0), target.post(8, 1 << 24)],
            false
        ))
        .contains("24 bits")
    );
    assert!(complaint(rig.test((0, Request::Recv(nobody)))).contains("not open"));
    assert!(complaint(rig.engine(0).deregister(sender.conn, nobody)).contains("memory handle"));
    rig.exchange(ends, 64);

    let (send, _memory) = rig.send(sender, 8);
    assert_eq!(rig.wait(send), Ok(vec![8]));
    assert!(complaint(rig.test(send)).contains("not open"));
    rig.close(sender);
    assert!(complaint(rig.engine(0).close(sender.conn)).contains("not open"));
}

#[test]
fn a_region_is_shared_while_it_is_held_and_only_with_the_same_access() {
    let rig = &mut Rig::new(Profile::EFA, 4);
    let node = rig.node(1, None);
    let [(sender, receiver), (sibling, _)] = rig.connect_all(&[(node, node); 2])[..] else {
        panic!()
    };
    let whole = rig.lend(sender, 4096, Location::Host);
    let part = whole
        .buffer()
        .part(whole.memory.address() + 128, 256)
        .unwrap();

    let shared = rig.engine(node).register(sibling.conn, part, None).unwrap();
    assert_eq!(rig.world.regions(), 1);
    let writable = rig
        .engine(node)
        .register(receiver.conn, part, None)
        .unwrap();
    assert_eq!(rig.world.regions(), 2);
    for (end, key, left) in [
        (sender, whole.key, 2),
        (receiver, writable, 1),
        (sibling, shared, 0),
    ] {
        rig.engine(node).deregister(end.conn, key).unwrap();
        assert_eq!(rig.world.regions(), left);
    }
}

#[test]
fn a_region_takes_no_new_holders_once_part_of_its_memory_was_given_back() {
    let rig = &mut Rig::new(Profile::EFA, 4);
    let (sender, _) = rig.pair(1);
    let whole = rig.lend(sender, 8192, Location::Host);
    let buffer = whole.buffer();
    let [kept, remapped] = [0, 4096].map(|at| buffer.part(buffer.address() + at, 4096).unwrap());
    rig.engine(0).register(sender.conn, kept, None).unwrap();
    rig.engine(0).deregister(sender.conn, whole.key).unwrap();
    // The application may have put other pages there, and the region still pins the old ones.
    rig.engine(0).register(sender.conn, remapped, None).unwrap();
    assert_eq!(rig.world.regions(), 2);
}
