//! What these tests share.

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, SystemTime};

use fabtrace_driver::{Error, NcclResult, Receiver, Result, Sender, log, poll};
use fabtrace_testkit::EverySink;
use support::{Finished, Job, Program, Running, Signal, libfabric2, limit, pattern};

/// Sizes that go eagerly, that are written, and that are more than sockets can buffer.
pub(crate) const SMALL: usize = 64;
pub(crate) const LARGE: usize = 1 << 20;
pub(crate) const HUGE: usize = 16 << 20;

/// The 2 s within which a death is reported, stretched like every deadline under valgrind.
pub(crate) fn promptly() -> Duration {
    limit() / 30
}

/// Runs `test` side by side on the system's libfabric and on libfabric 2, with every sink on.
pub(crate) fn on_each_libfabric(program: &Program, ranks: usize, test: impl Fn(Job) + Sync) {
    let sinks = EverySink::start("fabtrace:error");
    let job = || sinks.apply(program.job(ranks));
    let newer = libfabric2().map(|folder| job().env("LD_LIBRARY_PATH", folder));
    thread::scope(|scope| {
        for (name, job) in [
            ("the system's libfabric", Some(job())),
            ("libfabric 2", newer),
        ] {
            let named = thread::Builder::new().name(name.to_owned());
            named.spawn_scoped(scope, || job.map(&test)).unwrap();
        }
    });
}

/// The time, as a value for the board.
pub(crate) fn now() -> [u8; 16] {
    since_epoch().as_nanos().to_le_bytes()
}

/// How long ago another process called [`now`].
pub(crate) fn since(then: &[u8]) -> Duration {
    let then = Duration::from_nanos_u128(u128::from_le_bytes(then.try_into().unwrap()));
    since_epoch().saturating_sub(then)
}

fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

/// Kills a rank, and publishes when as `killed`.
pub(crate) fn kill(job: &mut Running, rank: usize) {
    let time = now();
    job.rank(rank).signal(Signal::KILL);
    job.put("killed", time);
}

/// Asserts that rank 0 succeeds, whatever became of the others.
#[track_caller]
pub(crate) fn survives(job: &mut Running) -> Finished {
    job.rank(0).finish().success()
}

#[track_caller]
pub(crate) fn assert_remote<T: Debug>(result: Result<T>) {
    let code = result.as_ref().err().and_then(Error::code);
    assert_eq!(code, Some(NcclResult::REMOTE_ERROR), "{result:?}");
}

/// This process's warnings that have all of `words`, apart from the error that one repeats.
pub(crate) fn warnings_with(words: &[&str]) -> Vec<String> {
    let mut warnings = log::warnings();
    warnings.retain(|warning| {
        let own = warning.split(" (after this error: ").next().unwrap();
        words.iter().all(|word| own.contains(word))
    });
    warnings
}

/// Sends patterned messages, one at a time, for as long as `goes_on` of their number.
pub(crate) fn send_while(
    sender: &mut Sender,
    size: usize,
    mut goes_on: impl FnMut(u64) -> bool,
) -> Result<()> {
    let mut buffer = sender.buffer(size)?;
    for number in (0..).take_while(|&number| goes_on(number)) {
        pattern::fill(buffer.bytes_mut(), number);
        poll(limit(), "isend", || sender.isend(buffer.all()))?.wait(limit())?;
    }
    Ok(())
}

/// Receives and checks what [`send_while`] sends, up to an empty message. Returns their number.
pub(crate) fn receive_all(receiver: &mut Receiver, size: usize) -> Result<u64> {
    let (mut buffer, mut number) = (receiver.buffer(size)?, 0);
    loop {
        let mut request = poll(limit(), "irecv", || receiver.irecv(&[buffer.all()]))?;
        request.wait(limit())?;
        if request.size(0) == 0 {
            return Ok(number);
        }
        assert_eq!(request.size(0), size);
        pattern::check(buffer.bytes(), number);
        number += 1;
    }
}

/// Ends [`receive_all`].
pub(crate) fn send_end(sender: &mut Sender) {
    support::send_filled(sender, 0, 0);
}

/// Paces an endless stream, which would otherwise take a core from the test.
pub(crate) fn pause() -> bool {
    thread::sleep(Duration::from_millis(2));
    true
}
