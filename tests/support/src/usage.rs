//! What this process holds, to show that it does not grow.

use std::fs;

/// Threads, descriptors and memory at one moment.
#[derive(Debug, Clone, Copy)]
pub struct Usage {
    /// Its threads.
    pub threads: usize,
    /// Its open descriptors.
    pub descriptors: usize,
    /// The KiB that `malloc` has given out, to Rust and to C.
    pub heap_kib: usize,
    /// The KiB of its own that are resident, which leaves out code and mapped files.
    pub resident_kib: usize,
}

impl Usage {
    /// Measures this process.
    pub fn now() -> Self {
        let count = |folder| fs::read_dir(folder).expect(folder).count();
        let status = fs::read_to_string("/proc/self/status").expect("there is a /proc");
        let resident = status.lines().find_map(|line| {
            let kib = line.strip_prefix("RssAnon:")?.strip_suffix("kB")?;
            kib.trim().parse().ok()
        });
        // SAFETY: it only reads the allocator's counters.
        let heap = unsafe { libc::mallinfo2() };
        Self {
            threads: count("/proc/self/task"),
            descriptors: count("/proc/self/fd"),
            heap_kib: (heap.uordblks + heap.hblkhd) >> 10,
            resident_kib: resident.expect("the status has RssAnon"),
        }
    }

    /// The least of each figure. It leaves out what was only passing, but not a leak.
    pub fn floor(samples: &[Self]) -> Self {
        let least = |of: fn(&Self) -> usize| samples.iter().map(of).min().expect("a sample");
        Self {
            threads: least(|usage| usage.threads),
            descriptors: least(|usage| usage.descriptors),
            heap_kib: least(|usage| usage.heap_kib),
            resident_kib: least(|usage| usage.resident_kib),
        }
    }

    /// Asserts that no figure has grown since `before` by more than it has in `slack`.
    #[track_caller]
    pub fn assert_flat(self, before: Self, slack: Self) {
        assert!(
            self.threads <= before.threads + slack.threads
                && self.descriptors <= before.descriptors + slack.descriptors
                && self.heap_kib <= before.heap_kib + slack.heap_kib
                && self.resident_kib <= before.resident_kib + slack.resident_kib,
            "{before:?} grew to {self:?}"
        );
    }
}
