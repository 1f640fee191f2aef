//! Keeps forked children, such as data loaders, from holding this process's descriptors.
//!
//! Close-on-exec is not enough: a child that never calls `exec` would hold our ports and locks,
//! and keep our sockets open after we die.

use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

/// Linux allows no more descriptors than this by default. Untouched pages of the map cost nothing.
const MAX_FDS: usize = 1 << 20;

/// A bit per private descriptor. The child reads it with no lock, as it must.
static PRIVATE: [AtomicU64; MAX_FDS / 64] = [const { AtomicU64::new(0) }; MAX_FDS / 64];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);
/// Set during a fork, and while a descriptor is made and marked. One handler sets it and another
/// clears it, which a `Mutex` does not allow.
static GATE: AtomicBool = AtomicBool::new(false);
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
        unsafe { libc::pthread_atfork(Some(shut_gate), Some(open_gate), Some(enter_child)) };
    });
}

extern "C" fn shut_gate() {
    while GATE.swap(true, SeqCst) {
        thread::sleep(Duration::from_micros(50));
    }
}

extern "C" fn open_gate() {
    GATE.store(false, SeqCst);
}

extern "C" fn enter_child() {
    open_gate();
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

/// A descriptor that forked children do not inherit.
#[derive(Debug)]
pub struct Private<T: AsFd>(T);

impl<T: AsFd> Private<T> {
    /// Marks `inner`'s descriptor until the wrapper is dropped.
    pub fn new(inner: T) -> Self {
        watch();
        let this = Self(inner);
        if let Some((index, bit)) = this.place() {
            WORDS_USED.fetch_max(index + 1, SeqCst);
            PRIVATE[index].fetch_or(bit, SeqCst);
        }
        this
    }

    /// Makes a descriptor and marks it, with no moment between in which a fork could copy it.
    /// `open` must neither block nor panic.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        watch();
        shut_gate();
        let opened = open().map(Self::new);
        open_gate();
        opened
    }

    fn place(&self) -> Option<(usize, u64)> {
        let fd = usize::try_from(self.0.as_fd().as_raw_fd())
            .ok()
            .filter(|&fd| fd < MAX_FDS)?;
        Some((fd / 64, 1 << (fd % 64)))
    }
}

impl<T: AsFd> Drop for Private<T> {
    fn drop(&mut self) {
        if let Some((index, bit)) = self.place() {
            PRIVATE[index].fetch_and(!bit, SeqCst);
        }
    }
}

impl<T: AsFd> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> DerefMut for Private<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}
