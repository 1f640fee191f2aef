//! Notices the kernel's out-of-memory killer.

use std::fs;
use std::time::{Duration, Instant};

/// How long the kernel may take to free the memory of its victim.
const LONGEST_DEATH: Duration = Duration::from_secs(20);

/// Follows the host's count of such kills, which any user may read.
#[derive(Debug, Default)]
pub struct Killer {
    count: Option<u64>,
    struck: Option<Instant>,
}

impl Killer {
    /// Whether it has struck lately enough to be why a process ends now. Ask every second or so.
    pub fn has_struck(&mut self) -> bool {
        self.note(&fs::read_to_string("/proc/vmstat").unwrap_or_default())
    }

    fn note(&mut self, vmstat: &str) -> bool {
        let mut counts = vmstat.lines().filter_map(|l| l.strip_prefix("oom_kill "));
        let count = counts.find_map(|count| count.parse().ok());
        if count.zip(self.count).is_some_and(|(now, then)| now > then) {
            self.struck = Some(Instant::now());
        }
        self.count = count.or(self.count);
        self.struck.is_some_and(|at| at.elapsed() < LONGEST_DEATH)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rise_of_the_count_is_a_kill() {
        let mut killer = Killer::default();
        let readings = ["pgfault 9\noom_kill 3\n", "", "oom_kill 3", "oom_kill 4"];
        let struck = readings.map(|vmstat| killer.note(vmstat));
        assert_eq!(struck, [false, false, false, true]);
    }
}
