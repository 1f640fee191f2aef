//! The channels on which NCCL reports the GPU times of the wrong operation.
//!
//! The GPU and the proxy each count a channel's pieces of work, and the proxy finds the GPU's times
//! by that count. But only the GPU counts a send to self, which every all-to-all has, and a
//! hidden Broadcast. From then on
//! the proxy gives each operation the times of an earlier one, for the rest of the communicator's
//! life. Such times are left out.

use std::sync::Once;

/// A set of channels. NCCL has at most 64.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Channels(u64);

impl Channels {
    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn contains(self, channel: u8) -> bool {
        self.0.unbounded_shr(channel.into()) & 1 != 0
    }

    pub(crate) fn insert(&mut self, channel: u8) {
        self.0 |= 1_u64.unbounded_shl(channel.into());
    }

    /// Adds those of a send to self, which uses the first `count`.
    pub(crate) fn insert_first(&mut self, count: u8) {
        self.0 |= !u64::MAX.unbounded_shl(count.into());
    }
}

/// Says, once, why kernel channels are missing.
pub(crate) fn mention() {
    static SAID: Once = Once::new();
    SAID.call_once(|| {
        tracing::info!(
            "some kernel channels are left out, because NCCL gives them the GPU times of earlier \
             operations once their communicator has sent to its own rank, as all-to-all does, or has \
             broadcast; to keep them, use NCCL 2.32.7 or later"
        );
    });
}
