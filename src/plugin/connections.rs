//! Making and ending connections and registrations.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use fabtrace_fabric::{Buffer, DmaBuf};
use fabtrace_guest::lock;
use fabtrace_transport::Key;
use fabtrace_transport::wire::{HANDLE_SIZE, Handle};

use super::devices::opening;
use super::engines::{self, Entered, NAP};
use super::{Client, Error, Kind, Token};

/// How long an abort waits for the peer to stop writing, before it closes the endpoint instead.
const ABORT_WAIT_LIMIT: Duration = Duration::from_millis(750);
/// For this long after waiting in vain, aborts do not wait: a job that is torn down has many.
const SKIP_WAITS_FOR: Duration = Duration::from_secs(2);

/// The slot of each pending connect, by device, engine and listener. NCCL gives `connect` no state
/// of its own, and another host might retry on another thread.
static DIALLING: Mutex<BTreeMap<(usize, u64, u64), usize>> = Mutex::new(BTreeMap::new());

pub(crate) fn listen(client: Client, device: usize) -> Result<(Token, [u8; HANDLE_SIZE]), Error> {
    let (index, mut entry) = opening(|| engines::enter_own(client, device))?;
    let (listener, handle) = entry.engine.listen()?;
    Ok((Token::new(Kind::Listener, index, listener), handle.encode()))
}

pub(crate) fn connect(
    client: Client,
    device: usize,
    handle: &[u8; HANDLE_SIZE],
) -> Result<Option<Token>, Error> {
    let handle = Handle::parse(handle)?;
    opening(|| dial(client, device, &handle))
}

fn dial(client: Client, device: usize, handle: &Handle) -> Result<Option<Token>, Error> {
    let name = (device, handle.engine, handle.listener);
    let pending = lock(&DIALLING).remove(&name);
    let pending = pending.and_then(|index| Some((index, engines::enter(index).ok()?)));
    let (index, mut entry) = match pending.filter(|(_, entry)| entry.engine.is_dialling(handle)) {
        Some(pending) => pending,
        None => engines::enter_own(client, device)?,
    };
    let conn = entry.engine.connect(handle)?;
    if conn.is_none() {
        lock(&DIALLING).insert(name, index);
    }
    Ok(conn.map(|conn| Token::new(Kind::Connection, index, conn)))
}

/// Closes whatever the host has left open, pending connects included.
pub(super) fn close_all() {
    lock(&DIALLING).clear();
    engines::close_all();
}

pub(crate) fn accept(listener: Token) -> Result<Option<Token>, Error> {
    let conn = opening(|| Ok(listener.enter()?.engine.accept(listener.key())?))?;
    Ok(conn.map(|conn| Token::new(Kind::Connection, listener.slot(), conn)))
}

pub(crate) fn register(
    conn: Token,
    buffer: Buffer,
    dmabuf: Option<DmaBuf>,
) -> Result<Token, Error> {
    let registration = conn.enter()?.engine.register(conn.key(), buffer, dmabuf)?;
    Ok(Token::new(Kind::Registration, conn.slot(), registration))
}

pub(crate) fn close_listener(listener: Token) -> Result<(), Error> {
    releasing(|| Ok(listener.enter()?.engine.close_listener(listener.key())?))
}

pub(crate) fn deregister(conn: Token, registration: Token) -> Result<(), Error> {
    let registration = registration.key_beside(conn)?;
    releasing(|| {
        Ok(withdraw(conn, Some(registration))?
            .engine
            .deregister(conn.key(), registration)?)
    })
}

pub(crate) fn close(conn: Token) -> Result<(), Error> {
    releasing(|| Ok(withdraw(conn, None)?.engine.close(conn.key())?))
}

/// A host may clean up in its own exit handlers, when there is nothing left to release.
fn releasing(release: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
    if engines::has_exited() {
        Ok(())
    } else {
        release()
    }
}

/// Gives the fabric and the peer a moment to let go of memory that has requests in flight, so
/// that the connection's siblings are spared. Their thread keeps running meanwhile.
fn withdraw(conn: Token, registration: Option<Key>) -> Result<Entered, Error> {
    let mut entry = conn.enter()?;
    if !entry.engine.withdraw(conn.key(), registration)?
        || entry
            .waited_in_vain
            .is_some_and(|at| at.elapsed() < SKIP_WAITS_FOR)
    {
        return Ok(entry);
    }
    let deadline = Instant::now() + ABORT_WAIT_LIMIT;
    loop {
        let busy = entry.engine.poll();
        if entry.engine.is_quiet(conn.key()) {
            return Ok(entry);
        }
        if Instant::now() >= deadline {
            entry.waited_in_vain = Some(Instant::now());
            return Ok(entry);
        }
        drop(entry);
        if !busy {
            thread::sleep(NAP);
        }
        entry = conn.enter()?;
    }
}
