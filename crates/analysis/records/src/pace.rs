//! How a process's time divides between its own work and NCCL's kernels, over the whole run.
//!
//! A *rest* is a time in which none of its kernels runs, so that it waits for no other rank. The
//! rank that holds a job up is the one that rests the most. Sums of rests take the same room however
//! long the job runs, and need no clock but the process's own.

use serde::{Deserialize, Serialize};

/// Rests are sorted by length into this many classes. The first is for those under a millisecond,
/// and each further one is for rests twice as long.
pub const REST_CLASSES: usize = 16;
/// Rests from this class up, of 8 ms or more, are seen even before a receive whose beginning is not.
pub const SEEN_CLASS: usize = 4;
/// The first operations wait for other ranks to start, which says nothing of the job's habits.
const WARM_UP: u64 = 16;
/// Data can lie this long untaken only because processes take turns on a GPU.
const TURN_NS: u64 = 1_000_000 << (SEEN_CLASS - 1);

/// Sums from a process's first operation up to one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pace {
    /// When its first kernel began.
    pub first_ns: u64,
    /// When a kernel last began or ended. The sums cover the time up to there.
    pub last_ns: u64,
    /// How many operations have begun.
    pub operations: u64,
    /// The part of the rests in which the next operation had not been enqueued.
    pub cpu_ns: u64,
    /// The part in which it had been, and waited for the GPU. What is in neither is not known.
    pub gpu_ns: u64,
    /// The time in which NCCL did not show whether a kernel ran, so that rests went unseen.
    pub blind_ns: u64,
    /// How long its most starved thread has waited for a core.
    pub core_wait_ns: u64,
    /// The three longest times for which it had operations open and none ended, shortest first.
    pub pauses_ns: [u64; 3],
    /// How many rests there were of each class,
    pub rests: [u64; REST_CLASSES],
    /// and their sum.
    pub rests_ns: [u64; REST_CLASSES],
}

impl Pace {
    pub(crate) const WORDS: usize = 10 + 2 * REST_CLASSES;

    pub(crate) fn words(&mut self) -> impl Iterator<Item = &mut u64> {
        let single = [
            &mut self.first_ns,
            &mut self.last_ns,
            &mut self.operations,
            &mut self.cpu_ns,
            &mut self.gpu_ns,
            &mut self.blind_ns,
            &mut self.core_wait_ns,
        ];
        (single.into_iter())
            .chain(&mut self.pauses_ns)
            .chain(&mut self.rests)
            .chain(&mut self.rests_ns)
    }
}

/// Works a [`Pace`] out from the beginnings and ends of operations, in about the order of time.
#[derive(Debug, Clone, Default)]
pub struct Pacer {
    pace: Pace,
    running: u64,
    /// When an operation last ended, or else the last rest.
    moved_ns: u64,
}

impl Pacer {
    /// The sums so far.
    pub fn pace(&self) -> Pace {
        self.pace
    }

    /// An operation's kernel began. `enqueued_ns` is when the process enqueued it, if that tells
    /// the CPU's part of the rest before it from the GPU's.
    pub fn begin(&mut self, begin_ns: u64, enqueued_ns: Option<u64>) {
        if self.pace.operations == 0 {
            (self.pace.first_ns, self.moved_ns) = (begin_ns, begin_ns);
        } else if self.running == 0 && begin_ns > self.moved_ns {
            self.rest(begin_ns, enqueued_ns);
        }
        self.running += 1;
        self.pace.operations += 1;
        self.pace.last_ns = self.pace.last_ns.max(begin_ns);
    }

    /// An operation that had begun has ended.
    pub fn end(&mut self, end_ns: u64) {
        self.running = self.running.saturating_sub(1);
        self.pause(end_ns.saturating_sub(self.moved_ns));
        self.moved_ns = self.moved_ns.max(end_ns);
        self.pace.last_ns = self.pace.last_ns.max(end_ns);
    }

    /// A receive, whose beginning was only assumed, got its data at `fed_ns` and has ended. Its
    /// kernel cannot have run for long between the two.
    pub(crate) fn end_receive(&mut self, fed_ns: u64, end_ns: u64) {
        let untaken_ns = end_ns.saturating_sub(fed_ns.max(self.moved_ns));
        if untaken_ns > TURN_NS {
            self.end(fed_ns);
        } else {
            add(&mut self.pace.blind_ns, untaken_ns);
            self.end(end_ns);
        }
    }

    /// An operation that had begun is taken to be over at `now_ns`, with no sign of its end.
    pub(crate) fn lose_sight(&mut self, now_ns: u64) {
        self.running = self.running.saturating_sub(1);
        add(
            &mut self.pace.blind_ns,
            now_ns.saturating_sub(self.moved_ns),
        );
        self.moved_ns = self.moved_ns.max(now_ns);
        self.pace.last_ns = self.pace.last_ns.max(now_ns);
    }

    /// An operation that had begun was given up at `now_ns`, which is no progress.
    pub(crate) fn give_up(&mut self, now_ns: u64) {
        self.running = self.running.saturating_sub(1);
        self.moved_ns = self.moved_ns.max(now_ns);
    }

    pub(crate) fn wait_for_core(&mut self, wait_ns: u64) {
        if self.pace.operations > 0 {
            add(&mut self.pace.core_wait_ns, wait_ns);
        }
    }

    fn rest(&mut self, until_ns: u64, enqueued_ns: Option<u64>) {
        let rest_ns = until_ns - self.moved_ns;
        let class = (rest_ns / 1_000_000)
            .checked_ilog2()
            .map_or(0, |log| log + 1);
        let class = (class as usize).min(REST_CLASSES - 1);
        self.pace.rests[class] += 1;
        add(&mut self.pace.rests_ns[class], rest_ns);
        if let Some(enqueued_ns) = enqueued_ns {
            let queued_ns = until_ns.saturating_sub(enqueued_ns).min(rest_ns);
            add(&mut self.pace.gpu_ns, queued_ns);
            add(&mut self.pace.cpu_ns, rest_ns - queued_ns);
            self.pause(queued_ns);
        }
        self.moved_ns = until_ns;
    }

    fn pause(&mut self, pause_ns: u64) {
        if pause_ns > self.pace.pauses_ns[0] && self.pace.operations > WARM_UP {
            self.pace.pauses_ns[0] = pause_ns;
            self.pace.pauses_ns.sort_unstable();
        }
    }
}

fn add(sum_ns: &mut u64, more_ns: u64) {
    *sum_ns = sum_ns.saturating_add(more_ns);
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    #[test]
    fn data_that_lies_untaken_is_a_rest_if_that_is_long_and_a_doubt_if_not() {
        let mut pacer = Pacer::default();
        pacer.begin(MS, None);
        pacer.end_receive(5 * MS, 8 * MS);
        pacer.begin(2 * MS, None);
        pacer.end_receive(10 * MS, 40 * MS);
        pacer.begin(41 * MS, Some(0));
        assert_eq!((pacer.pace.blind_ns, pacer.pace.gpu_ns), (3 * MS, 31 * MS));
    }

    #[test]
    fn only_time_with_no_kernel_running_is_a_rest() {
        let mut pacer = Pacer::default();
        pacer.begin(10 * MS, None);
        pacer.begin(12 * MS, Some(0));
        pacer.end(13 * MS);
        pacer.begin(15 * MS, Some(0));
        pacer.end(16 * MS);
        pacer.end(20 * MS);
        pacer.begin(26 * MS, Some(24 * MS));
        let pace = pacer.pace();
        assert_eq!((pace.first_ns, pace.last_ns), (10 * MS, 26 * MS));
        assert_eq!((pace.cpu_ns, pace.gpu_ns), (4 * MS, 2 * MS));
        assert_eq!((pace.rests[3], pace.rests_ns[3]), (1, 6 * MS));
        assert_eq!(pace.rests.iter().sum::<u64>(), 1);
    }
}
