//! Keeps the caller's tests short while it passes a large message on.
//!
//! NCCL tests its requests in rounds, and tells the GPU of a finished receive only in a later one.
//! If each test until then copied a megabyte, the GPU would wait for them all. So one round goes
//! without polls. A second would cost a busy host dearly, since NCCL yields after an idle round.

use super::Request;

/// Smaller messages come with polls that are short anyway.
const MIN_SIZE: usize = 64 << 10;
/// For a caller that does not test in rounds.
const MAX_TESTS: u8 = 32;

/// A round of tests that do not poll.
#[derive(Debug, Default)]
pub(super) struct Respite {
    tests_left: u8,
    /// The request that was tested first, whose return ends the round.
    first: Option<Request>,
}

impl Respite {
    /// Begins anew if a receive of this size calls for it.
    #[inline]
    pub(super) fn begin(&mut self, size: usize) {
        if size >= MIN_SIZE {
            (self.tests_left, self.first) = (MAX_TESTS, None);
        }
    }

    #[inline]
    pub(super) fn end(&mut self) {
        self.tests_left = 0;
    }

    /// Counts a test of an unfinished request, and returns whether it is to go without a poll.
    #[inline]
    pub(super) fn covers(&mut self, request: Request) -> bool {
        if self.tests_left == 0 || self.first == Some(request) {
            self.end();
            return false;
        }
        self.first.get_or_insert(request);
        self.tests_left -= 1;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Key;

    /// How many of these tests go without a poll, after a receive of `size`.
    fn covered(size: usize, requests: impl IntoIterator<Item = u64>) -> usize {
        let mut respite = Respite::default();
        respite.begin(size);
        let requests = requests.into_iter().map(Key::from_bits).map(Request::Recv);
        requests.filter(|&request| respite.covers(request)).count()
    }

    #[test]
    fn it_lasts_one_round_and_follows_only_a_large_receive() {
        assert_eq!(covered(MIN_SIZE, [1, 2, 3, 1, 2, 3, 1]), 3);
        assert_eq!(covered(MIN_SIZE, [1, 1, 1]), 1);
        assert_eq!(covered(MIN_SIZE - 1, [1, 2, 3]), 0);
    }

    #[test]
    fn it_ends_though_the_first_request_never_returns() {
        let requests = std::iter::once(1).chain([2; 1000]);
        assert_eq!(covered(MIN_SIZE, requests), MAX_TESTS.into());
    }
}
