//! The two errors that the protocol itself defines.

use fabtrace_driver::{Error, Memory, NcclResult, log, poll};
use support::{Program, Rank, irecv, isend, limit, recv_checked, send_filled};

use crate::script::{KIB, eager_max, min_stripe};

const UNTOUCHED: u8 = 0x5A;

#[track_caller]
fn assert_names_both(error: &Error, size: usize, room: usize) {
    assert!(error.code().is_some(), "{error}");
    let names = |warning: &String, number: usize| {
        (warning.split(|c: char| !c.is_ascii_digit())).any(|digits| digits == number.to_string())
    };
    let warnings = log::warnings();
    let named = warnings
        .iter()
        .any(|warning| names(warning, size) && names(warning, room));
    assert!(named, "no warning names {size} and {room}: {warnings:#?}");
}

fn send_too_much(rank: &Rank, net: &fabtrace_driver::Net, name: &str, size: usize, room: usize) {
    let mut sender = rank.connect(net, name);
    let buffer = sender.buffer(size).unwrap();
    let mut request = isend(&mut sender, buffer.all());
    // An eager send is done before anyone knows its receive; then a later send has the error.
    let error = request.wait(limit()).err().unwrap_or_else(|| {
        assert!(size <= eager_max());
        let large = sender.buffer(eager_max() + 1).unwrap();
        let sent = poll(limit(), "isend", || sender.isend(large.all()));
        sent.and_then(|mut request| request.wait(limit()))
            .unwrap_err()
    });
    assert_names_both(&error, size, room);
    rank.barrier(name);
}

fn receive_too_little(
    rank: &Rank,
    net: &fabtrace_driver::Net,
    name: &str,
    size: usize,
    room: usize,
) {
    let mut receiver = rank.accept(net, name);
    // The registration has room for the whole send, so only the protocol protects the rest.
    let mut memory = Memory::new(size + 2 * KIB).unwrap();
    memory.bytes_mut().fill(UNTOUCHED);
    let buffer = receiver
        .register(memory.clone(), 0..size + 2 * KIB)
        .unwrap();
    let mut request = irecv(&mut receiver, &[buffer.part(KIB..KIB + room)]);
    assert_names_both(&request.wait(limit()).unwrap_err(), size, room);
    rank.barrier(name);

    drop(request);
    buffer.deregister().unwrap();
    receiver.close().unwrap();
    let bytes = memory.bytes_mut();
    for outside in [&bytes[..KIB], &bytes[KIB + room..]] {
        assert!(
            outside == vec![UNTOUCHED; outside.len()],
            "{size} bytes went past {room}"
        );
    }
}

#[test]
fn an_oversize_send_names_both_sizes_and_writes_nothing_past_the_buffer() {
    let program = Program::new(|rank| {
        let net = rank.net();
        let (mut sender, mut receiver) = rank.ring(&net);
        let (eager, striped) = (eager_max(), 4 * min_stripe());
        for (size, room) in [
            (77, 0),
            (778, 777),
            (eager + 1, eager),
            (striped + 1, striped),
            (striped, 99),
        ] {
            log::clear();
            let side = [send_too_much, receive_too_little][rank.index()];
            side(rank, &net, &format!("{size}.{room}"), size, room);
        }
        match rank.index() {
            0 => send_filled(&mut sender, striped, 1),
            _ => recv_checked(&mut receiver, striped, 1),
        }
    });
    for eager in ["", "off"] {
        (program.job(2).env("FABTRACE_FORCE_NUM_RAILS", "2"))
            .env("FABTRACE_EAGER_MAX_SIZE", eager)
            .run();
    }
}

#[test]
fn another_wire_version_is_refused_by_name() {
    let program = Program::new(|rank| {
        let net = rank.net();
        if rank.index() == 1 {
            return recv_checked(&mut rank.accept(&net, "handle"), 100, 1);
        }
        // Every release starts its handle with the same four letters and its wire version.
        let mut handle = rank.handle("handle");
        let [b'F', b'T', b'r', b'c', low, high, ..] = &mut handle else {
            panic!("the handle starts with {:?}", &handle[..6]);
        };
        let ours = u16::from_le_bytes([*low, *high]);
        let theirs = ours + 300;
        [*low, *high] = theirs.to_le_bytes();

        let error = poll(limit(), "connect", || net.connect(0, &mut handle)).unwrap_err();
        assert!(
            error
                .code()
                .is_some_and(|code| code != NcclResult::INTERNAL_ERROR),
            "{error}"
        );
        for version in [ours, theirs] {
            assert!(
                error.to_string().contains(&format!("version {version}")),
                "{error}"
            );
        }
        send_filled(&mut rank.connect(&net, "handle"), 100, 1);
    });
    program.job(2).run();
}
