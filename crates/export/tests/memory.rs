//! Alone in its process, whose peak memory it reads.

mod common;

use std::{fs, io};

use common::{Ring, export};
use fabtrace_export::{Format, Selection};

fn peak_kib() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    line.unwrap().trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn memory_does_not_grow_with_the_length_of_a_trace() {
    // The short one just fills each buffer. It runs twice, as the allocator adapts to a first run.
    let [_, short, long] = [6_000, 6_000, 24_000].map(|rounds| {
        let dir = tempfile::tempdir().unwrap();
        let ahead = |rank, seconds| rank as f64 * (50e6 + 100e3 * seconds);
        Ring {
            ranks: 2,
            rounds,
            eager: false,
            ahead,
        }
        .run(dir.path());
        let summary = export(
            dir.path(),
            &Selection::default(),
            Format::Perfetto,
            &mut io::sink(),
        );
        assert_eq!(
            (summary.processes[1].sends, summary.early_receives),
            (rounds, 0)
        );
        peak_kib()
    });
    // Keeping as little as 8 bytes of each record would take more than this.
    assert!(long < short + 2048, "from {short} KiB to {long} KiB");
}
