//! Maps a GPU's clock to the host's.

/// The two clocks are taken to drift apart by at most one part in this many.
const DRIFT: u64 = 10_000;
/// This many readings in a row, each later than [`STEP_NS`], mean that the GPU's clock was set.
const STEP_READINGS: u32 = 256;
const STEP_NS: i64 = 100_000_000;

/// The proxy sees each GPU time some while after it, so each reading bounds the offset from above.
/// The least one is the best, and loosens as it ages.
#[derive(Debug, Default)]
pub(crate) struct GpuClock {
    /// The host's time less the GPU's, modulo 2^64, and the host's time when that was seen.
    best: Option<(u64, u64)>,
    offset_ns: u64,
    late_readings: u32,
}

impl GpuClock {
    /// Learns that the GPU's clock had passed `gpu_ns` by `host_ns`.
    pub(crate) fn observe(&mut self, gpu_ns: u64, host_ns: u64) {
        let reading = host_ns.wrapping_sub(gpu_ns);
        if let Some((best, seen_ns)) = self.best {
            self.offset_ns = best.wrapping_add(host_ns.saturating_sub(seen_ns) / DRIFT);
            let lag = reading.wrapping_sub(self.offset_ns).cast_signed();
            self.late_readings = if lag > STEP_NS {
                self.late_readings + 1
            } else {
                0
            };
            if lag > 0 && self.late_readings < STEP_READINGS {
                return;
            }
        }
        *self = Self {
            best: Some((reading, host_ns)),
            offset_ns: reading,
            late_readings: 0,
        };
    }

    /// The host's time at `gpu_ns`, as of the latest reading.
    pub(crate) fn to_host(&self, gpu_ns: u64) -> u64 {
        gpu_ns.wrapping_add(self.offset_ns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: u64 = 1_800_000_000_000_000_000;
    const MS: u64 = 1_000_000;

    #[test]
    fn drift_either_way_is_followed_through_lagging_readings() {
        for (gpu_start, gpu_ms) in [(5, MS + 50), (2 * HOST, MS - 50)] {
            let mut clock = GpuClock::default();
            for ms in 0..60_000 {
                let (gpu, host) = (gpu_start + ms * gpu_ms, HOST + ms * MS);
                let lag = if ms % 10 == 0 { 2_000 } else { 700_000 };
                clock.observe(gpu, host + lag);
                assert!((host..host + 4_000).contains(&clock.to_host(gpu)), "{ms}");
            }
        }
    }

    #[test]
    fn a_clock_that_was_set_back_is_found_again() {
        let mut clock = GpuClock::default();
        clock.observe(HOST, HOST);
        for ms in 1..=u64::from(STEP_READINGS) {
            clock.observe(ms * MS, HOST + ms * MS);
        }
        assert_eq!(clock.to_host(500 * MS), HOST + 500 * MS);
    }
}
