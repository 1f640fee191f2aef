//! What the profiler itself costs for one small all-reduce, on one thread, with a sink that
//! discards its events.

#[path = "../tests/ring/mod.rs"]
mod ring;

use std::time::Instant;

use fabtrace_sink::Interest;

const OPERATIONS: u32 = 2000;
const ROUNDS: usize = 100;

fn main() {
    for (name, wanted) in [
        ("default sinks", ring::DEFAULT),
        ("all events", Interest::ALL),
    ] {
        let mut ring = ring::Ring::new(wanted);
        ring.all_reduce();
        let calls = ring.calls;
        let round = |_| {
            let start = Instant::now();
            (0..OPERATIONS).for_each(|_| ring.all_reduce());
            start.elapsed() / OPERATIONS
        };
        let mut times = Vec::from_iter((0..ROUNDS).map(round));
        times.sort();
        println!("{name}: {:?} for {calls} callbacks", times[ROUNDS / 2]);
    }
}
