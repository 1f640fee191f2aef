//! Keeps forked children, such as data loaders, from holding this process's descriptors.
//!
//! Close-on-exec is not enough: a child that never calls `exec` would hold our ports and locks,
//! and keep our sockets open after we die.
//!
//! Each [`Private`] descriptor is marked in a map, and the child replaces those that are marked.
//! While one is being opened or closed the map is wrong, so a fork and such a change wait for each
//! other. Changes do not wait for other changes, and no wait lasts for more than a second.

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Linux allows no more descriptors than this by default. Untouched pages of the map cost nothing.
const MAX_FDS: usize = 1 << 20;
/// A file system can hold up an `open` for ever, and the host's `fork` must not share that fate.
const PATIENCE_MS: u64 = 1000;
const PAUSE: Duration = Duration::from_micros(50);

/// A bit per private descriptor. The child reads it with no lock, as it must.
static PRIVATE: [AtomicU64; MAX_FDS / 64] = [const { AtomicU64::new(0) }; MAX_FDS / 64];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);
/// How many forks and how many [`Change`]s are under way. Each side counts itself in before it
/// looks at the other, so at least one of them sees the other.
static FORKS: AtomicUsize = AtomicUsize::new(0);
static CHANGES: AtomicUsize = AtomicUsize::new(0);
/// When the latest change began. Forks count their patience from then, so a change that is stuck
/// does not delay each of them anew.
static LATEST_CHANGE_MS: AtomicU64 = AtomicU64::new(0);
static IN_CHILD: AtomicBool = AtomicBool::new(false);

/// Whether this process is a fork of the one that called [`watch`]. If so, the threads are gone,
/// any lock may be held for ever, and the records belong to the parent.
#[inline]
pub fn in_child() -> bool {
    IN_CHILD.load(SeqCst)
}

/// Starts to watch for forks.
pub fn watch() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: the handlers are async-signal-safe, and the library is never unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(resume_parent), Some(enter_child)) };
    });
}

extern "C" fn before_fork() {
    FORKS.fetch_add(1, SeqCst);
    let deadline_ms = LATEST_CHANGE_MS.load(SeqCst) + PATIENCE_MS;
    while CHANGES.load(SeqCst) > 0 && now_ms() < deadline_ms {
        thread::sleep(PAUSE);
    }
}

extern "C" fn resume_parent() {
    FORKS.fetch_sub(1, SeqCst);
}

extern "C" fn enter_child() {
    FORKS.store(0, SeqCst);
    CHANGES.store(0, SeqCst);
    IN_CHILD.store(true, SeqCst);
    // SAFETY: the path is a C string.
    let null = unsafe { libc::open(c"/dev/null".as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC) };
    for (index, word) in PRIVATE[..WORDS_USED.load(SeqCst)].iter().enumerate() {
        let bits = word.swap(0, SeqCst);
        for bit in (0..64).filter(|bit| bits >> bit & 1 != 0) {
            // SAFETY: a `Private` owns the descriptor. Replacing it, rather than closing it, keeps
            // the number from being reused while that owner's copy exists.
            unsafe { libc::dup3(null, (index * 64 + bit) as RawFd, libc::O_CLOEXEC) };
        }
    }
    // SAFETY: opened above, and owned by nothing else.
    unsafe { libc::close(null) };
}

/// The monotonic clock as a number, since an `Instant` does not fit an atomic.
fn now_ms() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

/// The opening or closing of a descriptor. Forks wait while this lives.
#[derive(Debug)]
struct Change;

impl Change {
    fn begin() -> Self {
        let deadline_ms = now_ms() + PATIENCE_MS;
        loop {
            let now_ms = now_ms();
            LATEST_CHANGE_MS.fetch_max(now_ms, SeqCst);
            CHANGES.fetch_add(1, SeqCst);
            if FORKS.load(SeqCst) == 0 || now_ms >= deadline_ms {
                return Self;
            }
            CHANGES.fetch_sub(1, SeqCst);
            thread::sleep(PAUSE);
        }
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        CHANGES.fetch_sub(1, SeqCst);
    }
}

/// A descriptor that forked children do not inherit.
#[derive(Debug)]
pub struct Private<T: AsFd> {
    inner: T,
    /// Set by `drop`. Fields are dropped in order, so it lasts until `inner` is closed.
    closing: Option<Change>,
}

impl<T: AsFd> Private<T> {
    /// Makes a descriptor and marks it, with no moment between in which a fork could copy it.
    /// Forks wait for `open`, so it should not wait for a peer.
    pub fn open<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        watch();
        let _opening = Change::begin();
        let this = Self {
            inner: open()?,
            closing: None,
        };
        if let Some((index, bit)) = this.place() {
            WORDS_USED.fetch_max(index + 1, SeqCst);
            PRIVATE[index].fetch_or(bit, SeqCst);
        }
        Ok(this)
    }

    fn place(&self) -> Option<(usize, u64)> {
        let fd = usize::try_from(self.inner.as_fd().as_raw_fd())
            .ok()
            .filter(|&fd| fd < MAX_FDS)?;
        Some((fd / 64, 1 << (fd % 64)))
    }
}

impl<T: AsFd> Drop for Private<T> {
    fn drop(&mut self) {
        self.closing = Some(Change::begin());
        // The mark goes first: once the descriptor is closed, its number may be the host's.
        if let Some((index, bit)) = self.place() {
            PRIVATE[index].fetch_and(!bit, SeqCst);
        }
    }
}

impl<T: AsFd> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsFd> DerefMut for Private<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}
