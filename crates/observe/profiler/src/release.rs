//! How the releases of NCCL differ, in what they report to a profiler.

/// A release, such as 23102 for 2.31.2. It is 0 where NCCL does not say.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32);

impl Release {
    /// The only one to load a profiler as v4.
    pub const OF_V4: Self = Self(22700);
    /// The first to load one as v7.
    pub const OF_V7: Self = Self(23100);
    /// The first to load one as v8.
    pub const OF_V8: Self = Self(23206);

    /// Whether kernel events are safe to ask for. Before 2.31 NCCL gives each one a proxy operation.
    /// With CUDA graphs it can then free memory twice, or hang as it destroys a communicator.
    pub(crate) fn has_safe_kernel_events(self) -> bool {
        self.0 >= 23100
    }

    /// Whether a thread of its own reports kernel channels, perhaps after their data has moved.
    pub(crate) fn reports_channels_late(self) -> bool {
        self.0 >= 23100
    }

    /// How many of the first channels a send to self on `channels` channels may skew.
    pub(crate) fn skewed_by_send_to_self(self, channels: u8) -> u8 {
        match self.0 {
            23100.. => 0,
            // These spread its channels over all that there are.
            1..22800 => u8::MAX,
            _ => channels.max(1),
        }
    }

    /// Whether it reports proxy operations for only the first of the P2p operations that share a
    /// channel and a direction. That one's last until all of them have ended.
    pub(crate) fn hides_batched_p2p(self) -> bool {
        (1..22800).contains(&self.0)
    }

    /// Whether a Broadcast shows as a call and nothing more, unless the user has switched
    /// `NCCL_ALLGATHERV_ENABLE` off.
    pub(crate) fn may_hide_broadcasts(self) -> bool {
        (22902..=23203).contains(&self.0)
    }
}
