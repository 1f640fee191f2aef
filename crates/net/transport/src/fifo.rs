//! Queues of numbered entries, which are nearly always taken in order.

use std::collections::VecDeque;

/// Removes the entry for `number`, which is nearly always the first.
#[inline(always)]
pub(crate) fn take<T>(queue: &mut VecDeque<(u64, T)>, number: u64) -> Option<T> {
    let entry = match place(queue, number)? {
        0 => queue.pop_front(),
        index => queue.remove(index),
    };
    entry.map(|(_, value)| value)
}

/// Where the entry for `number` is.
#[inline(always)]
pub(crate) fn place<T>(queue: &VecDeque<(u64, T)>, number: u64) -> Option<usize> {
    #[inline(never)]
    fn search<T>(queue: &VecDeque<(u64, T)>, number: u64) -> Option<usize> {
        queue.iter().position(|&(queued, _)| queued == number)
    }
    if queue.front()?.0 == number {
        return Some(0);
    }
    search(queue, number)
}
