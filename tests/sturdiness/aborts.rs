//! Taking memory back with requests in flight.

use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{mem, thread};

use fabtrace_driver::{Buffer, Connection, NcclResult, Net, Request, Result, Table, poll};
use nccl_abi::net::PTR_HOST;
use support::{Program, Rank, Signal, limit, recv_checked, send_filled};

use crate::common::*;

const DATA: u8 = 0x11;
const POISON: u8 = 0xa5;

#[derive(Debug, Clone, Copy)]
struct Case {
    sends: bool,
    /// Whether it closes the connection at once, rather than deregistering first as NCCL does.
    closes: bool,
}

#[test]
fn it_returns_promptly_and_nothing_touches_the_memory_afterwards() {
    let program = Program::new(|rank| {
        let (net, ready) = (rank.net(), Barrier::new(5));
        thread::scope(|scope| {
            let play = [give_up, be_given_up][rank.index()];
            for (sends, closes) in [(true, true), (true, false), (false, true), (false, false)] {
                let (net, ready) = (&net, &ready);
                scope.spawn(move || play(rank, net, Case { sends, closes }, ready));
            }
            ready.wait();
            rank.put(&format!("flowing.{}", rank.index()), []);
            if rank.index() == 0 {
                ready.wait();
                rank.put("poisoned", []);
            }
        });
    });
    for signal in [None, Some(Signal::STOP), Some(Signal::KILL)] {
        on_each_libfabric(&program, 2, |job| {
            let mut job = job.start();
            job.get("flowing.0");
            job.get("flowing.1");
            signal.inspect(|&signal| job.rank(1).signal(signal));
            job.put("now", []);
            job.get("poisoned");
            if signal == Some(Signal::STOP) {
                job.rank(1).signal(Signal::CONT);
            }
            let peer = job.rank(1).finish();
            assert_eq!(
                peer.status.success(),
                signal != Some(Signal::KILL),
                "{peer:?}"
            );
            job.put("peer has ended", []);
            survives(&mut job);
        });
    }
}

/// Memory that the test can reach while the driver would still call it busy.
struct Lent(*mut [u8]);

impl Lent {
    fn to(connection: &Connection) -> (Self, Buffer) {
        let memory = Box::into_raw(vec![DATA; HUGE].into_boxed_slice());
        // SAFETY: it is never freed, and is borrowed only after it was taken back.
        let buffer = unsafe { connection.register_foreign(memory.cast(), HUGE, PTR_HOST, None) };
        (Self(memory), buffer.unwrap())
    }

    /// Call it only once the plugin has let go.
    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: nothing else reaches the memory any more, which is what the test checks.
        unsafe { &mut *self.0 }
    }
}

/// Keeps two requests open until `stops`, and then leaves at least one in flight.
fn stream(
    mut post: impl FnMut() -> Result<Option<Request>>,
    mut stops: impl FnMut(usize) -> bool,
) -> Result<()> {
    let (mut open, mut finished) = (Vec::new(), 0);
    poll(limit(), "the stream to end", || {
        if open.len() < 2 {
            open.extend(post()?);
        } else if stops(finished) {
            // Housekeeping may have finished both while this thread was held up.
            open.extend(post()?);
            return Ok(Some(()));
        } else if open[0].test()? {
            open.remove(0);
            finished += 1;
        }
        Ok(None)
    })
}

/// Streams with one end of a new connection, and gives that end, its buffer and how it went.
fn flow(
    (rank, net, case, ready): (&Rank, &Net, Case, &Barrier),
    stops: impl Fn() -> bool,
) -> (Connection, Lent, Buffer, Result<()>) {
    let (name, mut is_flowing) = (format!("{case:?}"), false);
    let stops = |finished| {
        if finished > 0 && !mem::replace(&mut is_flowing, true) {
            ready.wait();
        }
        stops()
    };
    if case.sends == (rank.index() == 0) {
        let mut sender = rank.connect(net, &name);
        let (lent, buffer) = Lent::to(&sender);
        let ended = stream(|| sender.isend(buffer.all()), stops);
        (Connection::clone(&sender), lent, buffer, ended)
    } else {
        let mut receiver = rank.accept(net, &name);
        let (lent, buffer) = Lent::to(&receiver);
        let ended = stream(|| receiver.irecv(&[buffer.all()]), stops);
        (Connection::clone(&receiver), lent, buffer, ended)
    }
}

fn give_up(rank: &Rank, net: &Net, case: Case, ready: &Barrier) {
    // A dead peer may be noticed first.
    let (connection, mut lent, buffer, _) =
        flow((rank, net, case, ready), || rank.peek("now").is_some());
    let began = Instant::now();
    if case.closes {
        let Table::V12(table) = net.plugin().table() else {
            unreachable!("ranks take the newest table");
        };
        let close = if case.sends {
            table.close_send
        } else {
            table.close_recv
        };
        // SAFETY: the connection is open, and is forgotten below with its buffer.
        let closed = unsafe { close.unwrap()(connection.as_raw()) };
        assert_eq!(closed, NcclResult::SUCCESS);
        mem::forget(buffer);
    } else {
        buffer.deregister().unwrap();
    }
    let took = began.elapsed();
    lent.bytes().fill(POISON);
    assert!(took < promptly(), "{case:?} took {took:?}");
    ready.wait();

    rank.get("peer has ended");
    // The engine is polled a few more times meanwhile.
    thread::sleep(Duration::from_millis(100));
    assert!(!lent.bytes().contains(&DATA), "{case:?} was written to");
    let (mut sender, mut receiver) = net.pair(0, limit()).unwrap();
    send_filled(&mut sender, SMALL, 1);
    recv_checked(&mut receiver, SMALL, 1);
}

fn be_given_up(rank: &Rank, net: &Net, case: Case, ready: &Barrier) {
    let (_, mut lent, buffer, ended) = flow((rank, net, case, ready), || false);
    assert_remote(ended);
    buffer.deregister().unwrap();
    assert!(!lent.bytes().contains(&POISON), "{case:?} was read from");
}
