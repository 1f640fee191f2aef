//! Offsets from made-up evidence, whose true clocks are known.

use fabtrace_clocks::{Evidence, Participant};

const US: f64 = 1e3;
const MS: f64 = 1e6;
const MINUTE: f64 = 60e9;

/// Processes whose clocks are `ahead` of the truth.
struct Job {
    ahead: Vec<f64>,
    evidence: Evidence,
    rng: fastrand::Rng,
}

impl Job {
    fn new(ahead: &[f64]) -> Self {
        Self {
            ahead: ahead.to_vec(),
            evidence: Evidence::new(ahead.len()),
            rng: fastrand::Rng::with_seed(1),
        }
    }

    /// Sends messages that each take `least`, and up to 20 µs more.
    fn send(&mut self, (from, to): (usize, usize), count: usize, least: f64) {
        for _ in 0..count {
            let took = least + f64::from(self.rng.u16(..20_000));
            let seems = took + self.ahead[to] - self.ahead[from];
            self.evidence.message(from, to, seems);
        }
    }

    fn ring(&mut self, order: &[usize]) {
        for (&from, &to) in order.iter().zip(order.iter().cycle().skip(1)) {
            self.send((from, to), 40, 10.0 * US);
        }
    }

    /// Runs collectives that end a millisecond after the `late` process has begun them.
    fn collectives(&mut self, count: u32, late: usize, by: f64) {
        for round in 0..count {
            let participant = |process: usize| {
                let zero = f64::from(round) * MINUTE + self.ahead[process];
                Participant {
                    process,
                    start_ns: zero - if process == late { 0.0 } else { by },
                    end_ns: zero + MS + process as f64 * US,
                }
            };
            for process in 1..self.ahead.len() {
                (self.evidence).collective(participant(process - 1), participant(process));
            }
        }
    }

    /// Asserts that right clocks are left exactly alone, and that wrong ones are found.
    #[track_caller]
    fn assert_aligned(&self, within: f64) {
        for (process, found) in self.evidence.offsets_ns().into_iter().enumerate() {
            let ahead = self.ahead[process];
            let allowed = if ahead == 0.0 { 0.0 } else { within };
            assert!(
                (found - ahead).abs() <= allowed,
                "{process} is {ahead} ns ahead, not {found}"
            );
        }
    }
}

#[test]
fn one_wrong_clock_in_a_large_ring_moves_no_other() {
    const RANKS: usize = 50_000;
    let mut ahead = vec![0.0; RANKS];
    ahead[0] = -50.0 * MS;
    let (mut job, mut order) = (Job::new(&ahead), Vec::from_iter(0..RANKS));
    job.rng.shuffle(&mut order);
    job.ring(&order);
    job.assert_aligned(30.0 * US);
}

#[test]
fn a_few_wrong_samples_change_nothing() {
    for ahead in [0.0, 30.0 * MS, -20.0 * MINUTE] {
        for both_ways in [false, true] {
            let mut job = Job::new(&[0.0, 0.0, 0.0, ahead]);
            for from in 0..3 {
                job.send((from, from + 1), 100, 10.0 * US);
                job.send((from, from + 1), 2, -6.0 * MS);
                job.send((from, from + 1), 1, -MS);
                if both_ways {
                    job.send((from + 1, from), 100, 10.0 * US);
                }
            }
            job.send((3, 0), 100, 10.0 * US);
            job.assert_aligned(30.0 * US);
        }
    }
}

#[test]
fn slow_links_are_not_taken_for_clocks() {
    let mut job = Job::new(&[0.0; 4]);
    for from in 0..4 {
        job.send((from, (from + 1) % 4), 40, from as f64 * 20.0 * MS);
    }
    job.assert_aligned(0.0);
}

#[test]
fn messages_that_all_go_to_one_process_are_enough() {
    let mut job = Job::new(&[0.0, 0.0, -MINUTE, 0.0, MINUTE]);
    (1..5).for_each(|from| job.send((from, 0), 40, 10.0 * US));
    job.assert_aligned(30.0 * US);
}

#[test]
fn collectives_align_clocks_however_late_a_rank_is() {
    for late in 0..5 {
        let mut job = Job::new(&[0.0, MINUTE, 0.0, 0.0, -2_000.0 * MS]);
        job.collectives(8, late, 500.0 * MS);
        let offsets = job.evidence.offsets_ns();
        for (found, ahead) in offsets.iter().zip(&job.ahead) {
            assert!((found - ahead).abs() < 10.0 * US, "{offsets:?}");
        }
    }
}

#[test]
fn a_late_rank_and_one_impossible_collective_move_no_clock() {
    let mut job = Job::new(&[0.0; 3]);
    job.collectives(8, 1, 500.0 * MS);
    let at = |process, start_ns| Participant {
        process,
        start_ns,
        end_ns: start_ns + MS,
    };
    job.evidence.collective(at(0, 0.0), at(1, MINUTE));
    job.assert_aligned(0.0);
}

#[test]
fn messages_count_for_more_than_long_collectives() {
    let mut job = Job::new(&[0.0, 0.0, -0.9 * MS]);
    job.collectives(8, 0, 500.0 * MS);
    job.send((1, 2), 40, 10.0 * US);
    job.assert_aligned(30.0 * US);
}

#[test]
fn a_host_moves_as_one_unless_its_processes_plainly_disagree() {
    // Process 4 has no messages, and 5 only shares the name of the first host.
    let mut job = Job::new(&[0.0, 0.0, 0.0, MINUTE, MINUTE, -MINUTE, 0.0]);
    job.evidence.host([0, 1, 5, 2, 6]);
    job.evidence.host([3, 4]);
    job.send((0, 1), 40, -5.0 * MS);
    job.send((2, 3), 40, 10.0 * US);
    job.send((1, 2), 40, 10.0 * US);
    job.send((3, 5), 40, 10.0 * US);
    job.send((6, 0), 40, 10.0 * US);
    job.assert_aligned(50.0 * US);
    let offsets = job.evidence.offsets_ns();
    assert_eq!(offsets[3], offsets[4]);
}

#[test]
fn a_process_with_no_evidence_is_left_alone() {
    let mut job = Job::new(&[MINUTE, 0.0, 0.0, 0.0, 0.0]);
    job.ring(&[0, 1, 2, 3]);
    job.assert_aligned(30.0 * US);
}
