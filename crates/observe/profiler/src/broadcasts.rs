//! The Broadcasts that some releases of NCCL report only as calls.
//!
//! A rank can wait in one for ever, so each becomes an operation, with no size and no known end.

use std::ops::Range;

use crate::Release;

/// The numbers of those that have been called and are not yet operations.
#[derive(Debug)]
pub(crate) struct HiddenBroadcasts(Option<Range<u64>>);

impl HiddenBroadcasts {
    pub(crate) fn new(release: Release) -> Self {
        Self(release.may_hide_broadcasts().then_some(0..0))
    }

    pub(crate) fn called(&mut self) {
        if let Some(due) = &mut self.0 {
            due.end += 1;
        }
    }

    /// NCCL has reported one after all, and so will report the rest.
    pub(crate) fn seen(&mut self) {
        self.0 = None;
    }

    /// Takes the next number.
    pub(crate) fn take(&mut self) -> Option<u64> {
        self.0.as_mut()?.next()
    }
}
