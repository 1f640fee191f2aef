//! NCCL's threads do not allocate for an operation.

mod ring;

use allocation_counter::measure;
use fabtrace_sink::Interest;

#[test]
fn operations_allocate_nothing() {
    for wanted in [ring::DEFAULT, Interest::ALL] {
        assert!(measure(|| drop(ring::Ring::new(wanted))).count_total > 0);
        let mut ring = ring::Ring::new(wanted);
        let made = measure(|| (0..1000).for_each(|_| ring.all_reduce()));
        assert!(ring.calls > 30_000);
        assert_eq!(made.count_total, 0);
    }
}
