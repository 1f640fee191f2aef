//! The table of engines, and who may use each when.
//!
//! Each thread that makes connections gets an engine per device. NCCL makes a communicator's
//! connections on one thread and drives them on another, so communicators share no lock.
//!
//! The housekeeping thread never competes for a busy engine: it raises a flag, and the next caller
//! runs the tick. It takes an engine itself only when the flag is still up a round later.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, TryLockError};
use std::thread;
use std::time::{Duration, Instant};

use fabtrace_guest::lock;
use fabtrace_transport::Engine;
use rustix::thread::{Pid, gettid};

use super::{Client, Error, devices};

pub(super) const MAX_SLOTS: usize = 4096;
/// How long an unused engine is kept for its thread's next connection.
const KEEP_UNUSED: Duration = Duration::from_secs(2);
/// How long `finalize` waits for peers to close their ends. Housekeeping goes on waiting after it.
const CLOSE_LIMIT: Duration = Duration::from_secs(1);
/// How long exit waits for peers to confirm what was sent. TCP resends up to 3 s after an outage of
/// 2 s began.
const CONFIRM_LIMIT: Duration = Duration::from_secs(5);
/// How long exit waits for calls that are under way. It may have interrupted one, from a signal
/// handler, and that one never returns.
const LAST_CALLS_LIMIT: Duration = Duration::from_secs(2);
/// How long calls are held back once the process is exiting. It normally ends long before, and
/// they are never heard from; if it is waiting for one of them, an error lets it go on.
const EXIT_HOLD: Duration = Duration::from_secs(2);
pub(super) const NAP: Duration = Duration::from_micros(200);

/// An engine and what the plugin keeps beside it.
#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) engine: Engine,
    pub(crate) client: Client,
    /// When an abort last waited in vain for a peer.
    pub(super) waited_in_vain: Option<Instant>,
    unused_since: Option<Instant>,
}

#[repr(align(128))]
struct Slot {
    entry: Mutex<Option<Box<Entry>>>,
    tick_due: AtomicBool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
struct Owner {
    thread: Pid,
    device: usize,
    client: Client,
}

static SLOTS: [Slot; MAX_SLOTS] = [const {
    Slot {
        entry: Mutex::new(None),
        tick_due: AtomicBool::new(false),
    }
}; MAX_SLOTS];
/// Whose next connection goes to each slot. Lock this before any slot.
static OWNERS: Mutex<Vec<SlotUse>> = Mutex::new(Vec::new());
/// The length of `OWNERS`, for those who must not wait for it.
static SLOTS_USED: AtomicUsize = AtomicUsize::new(0);
static EXITED: OnceLock<Instant> = OnceLock::new();

#[derive(Debug, Clone, Copy, PartialEq)]
enum SlotUse {
    Free,
    Owned(Owner),
    /// The engine takes no new connections, and goes when its last one does.
    Retired,
}

type Guard = MutexGuard<'static, Option<Box<Entry>>>;

/// An entry whose slot is locked.
#[derive(Debug)]
pub(crate) struct Entered(Guard);

impl Deref for Entered {
    type Target = Entry;

    #[inline]
    fn deref(&self) -> &Entry {
        self.0
            .as_ref()
            .expect("only a slot with an engine is entered")
    }
}

impl DerefMut for Entered {
    #[inline]
    fn deref_mut(&mut self) -> &mut Entry {
        self.0
            .as_mut()
            .expect("only a slot with an engine is entered")
    }
}

fn now() -> Duration {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed()
}

fn used_slots() -> impl Iterator<Item = (usize, &'static Slot)> {
    SLOTS[..SLOTS_USED.load(Relaxed)].iter().enumerate()
}

impl Slot {
    /// The slot's content, unless it is busy. An engine that panicked is dropped, which closes its
    /// endpoints, and its slot stays poisoned so that its handles keep failing.
    fn try_lock(&'static self) -> Option<Guard> {
        match self.entry.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => {
                let mut guard = poisoned.into_inner();
                *guard = None;
                Some(guard)
            }
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

#[inline(always)]
pub(super) fn enter(index: usize) -> Result<Entered, Error> {
    let slot = &SLOTS[index];
    let mut guard = slot.entry.lock().map_err(|poisoned| {
        poisoned.into_inner().take();
        Error::Panicked
    })?;
    if slot.tick_due.load(Relaxed) {
        slot.tick_due.store(false, Relaxed);
        catch_up(&mut guard);
    }
    if guard.is_none() {
        drop(guard);
        return Err(vacant());
    }
    Ok(Entered(guard))
}

/// Does what the flag was raised for.
#[cold]
fn catch_up(guard: &mut Guard) {
    if has_exited() {
        abandon(guard);
    } else if let Some(entry) = &mut **guard {
        entry.engine.tick(now(), false);
    }
}

/// Ends the use of an engine without a call of libfabric, whose own destructor is about to run.
fn abandon(guard: &mut Guard) {
    // Kept in reach, so that a leak checker does not blame the host.
    static ABANDONED: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
    lock(&ABANDONED).extend(guard.take().map(|entry| *entry));
}

pub(super) fn has_exited() -> bool {
    EXITED.get().is_some()
}

#[cold]
fn vacant() -> Error {
    let Some(exited) = EXITED.get() else {
        return Error::invalid("the handle is not open: it has ended, or it never existed");
    };
    if !super::housekeeping::is_exiting_thread() {
        thread::sleep(EXIT_HOLD.saturating_sub(exited.elapsed()));
    }
    Error::Exiting
}

/// Enters this thread's engine for a device, which is made if there is none.
pub(super) fn enter_own(client: Client, device: usize) -> Result<(usize, Entered), Error> {
    let owned = SlotUse::Owned(Owner {
        thread: gettid(),
        device,
        client,
    });
    let mut owners = lock(&OWNERS);
    if has_exited() {
        drop(owners);
        return Err(vacant());
    }
    if let Some(index) = owners.iter().position(|owner| *owner == owned) {
        match enter(index) {
            Ok(mut entry) if !entry.engine.is_retired() => {
                entry.unused_since = None;
                return Ok((index, entry));
            }
            Err(Error::Exiting) => return Err(Error::Exiting),
            _ => owners[index] = SlotUse::Retired,
        }
    }
    let index = owners
        .iter()
        .position(|owner| *owner == SlotUse::Free)
        .unwrap_or(owners.len());
    if index == MAX_SLOTS {
        return Err(Error::invalid(format_args!(
            "more than {MAX_SLOTS} threads and devices have connections"
        )));
    }
    let mut engine = devices::open(device, client.traffic_class)?;
    engine.tick(now(), false);
    if index == owners.len() {
        owners.push(SlotUse::Free);
        SLOTS_USED.store(owners.len(), Relaxed);
    }
    owners[index] = owned;
    let mut guard = lock(&SLOTS[index].entry);
    *guard = Some(Box::new(Entry {
        engine,
        client,
        waited_in_vain: None,
        unused_since: None,
    }));
    Ok((index, Entered(guard)))
}

/// One round of housekeeping.
pub(super) fn tick_all() {
    for (index, slot) in used_slots() {
        if !slot.tick_due.swap(true, Relaxed) {
            continue;
        }
        let guard = slot.try_lock().filter(|guard| guard.is_some());
        let Some(mut entry) = guard.map(Entered) else {
            continue;
        };
        entry.engine.tick(now(), true);
        if !entry.engine.is_finished() {
            entry.unused_since = None;
        } else if entry.unused_since.get_or_insert_with(Instant::now).elapsed() >= KEEP_UNUSED
            // Out of the usual order, so it must not wait.
            && let Ok(mut owners) = OWNERS.try_lock()
        {
            *entry.0 = None;
            owners[index] = SlotUse::Free;
        }
    }
}

/// Closes all that is open, and drops each engine once its peers agree. One whose peer is slow to
/// answer is left to housekeeping.
pub(super) fn close_all() {
    let mut owners = lock(&OWNERS);
    settle_each(CLOSE_LIMIT, |index, guard| {
        let Some(entry) = guard.as_mut().filter(|_| !has_exited()) else {
            return true;
        };
        entry.engine.close_all();
        entry.engine.tick(now(), true);
        let finished = entry.engine.is_finished();
        if finished {
            (**guard, owners[index]) = (None, SlotUse::Free);
        }
        finished
    });
    // Their devices' indices may be given to others now.
    for owner in owners.iter_mut().filter(|owner| **owner != SlotUse::Free) {
        *owner = SlotUse::Retired;
    }
}

/// Lets what was sent arrive, and then stops all use of libfabric. It never waits for a lock.
pub(super) fn exit() {
    let is_confirmed = settle_each(CONFIRM_LIMIT, |_, guard| {
        guard.as_mut().is_none_or(|entry| {
            entry.engine.tick(now(), true);
            entry.engine.unconfirmed().is_empty()
        })
    });
    if !is_confirmed {
        warn_of_unconfirmed();
    }
    let exited = *EXITED.get_or_init(Instant::now);
    // An engine that is being made must be in its slot first.
    retry_for(LAST_CALLS_LIMIT, || {
        !matches!(OWNERS.try_lock(), Err(TryLockError::WouldBlock))
    });
    // A caller that hardly ever lets go of its engine abandons it for us.
    used_slots().for_each(|(_, slot)| slot.tick_due.store(true, Relaxed));
    settle_each(
        LAST_CALLS_LIMIT.saturating_sub(exited.elapsed()),
        |_, guard| {
            abandon(guard);
            true
        },
    );
}

fn warn_of_unconfirmed() {
    let entries = used_slots().filter_map(|(_, slot)| slot.try_lock());
    let peers = entries.filter_map(|mut guard| Some(guard.as_mut()?.engine.unconfirmed()));
    let peers: Vec<_> = peers.flatten().collect();
    if let Some(first) = peers.first() {
        tracing::warn!(
            "exiting with messages that may be lost: after {CONFIRM_LIMIT:?}, {} peer(s) have not \
             confirmed them, among them {first}",
            peers.len()
        );
    }
}

/// Visits each slot when it is not busy, until `settle` has held for it or `limit` has passed.
/// Returns whether it held for all.
fn settle_each(limit: Duration, mut settle: impl FnMut(usize, &mut Guard) -> bool) -> bool {
    let mut unsettled: Vec<_> = used_slots().collect();
    retry_for(limit, || {
        unsettled.retain(|&(index, slot)| {
            (slot.try_lock()).is_none_or(|mut guard| !settle(index, &mut guard))
        });
        unsettled.is_empty()
    });
    unsettled.is_empty()
}

pub(super) fn retry_for(limit: Duration, mut attempt: impl FnMut() -> bool) {
    let began = Instant::now();
    while !attempt() && began.elapsed() < limit {
        thread::sleep(NAP);
    }
}
