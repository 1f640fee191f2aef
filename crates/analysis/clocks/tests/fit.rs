//! Fits to made-up flights, whose true times are known.

use fabtrace_clocks::{Fit, Flight, fit};

const START_NS: u64 = 1_800_000_000_000_000_000;
const PROCESSES: usize = 4;
const ROUNDS: u64 = 1000;

/// A flight each way between the neighbours of a ring, in each of the rounds. `ahead` gives how far
/// a clock is ahead, so many seconds into the job.
fn ring(period_ns: u64, ahead: impl Fn(usize, f64) -> f64) -> Vec<Flight> {
    let read = |process, since_ns: u64| {
        (START_NS + since_ns).saturating_add_signed(ahead(process, since_ns as f64 / 1e9) as i64)
    };
    let (mut flights, mut rng) = (Vec::new(), fastrand::Rng::with_seed(1));
    for since_ns in (0..ROUNDS).map(|round| round * period_ns) {
        for process in 0..PROCESSES {
            let next = (process + 1) % PROCESSES;
            flights.extend([(process, next), (next, process)].map(|(from, to)| Flight {
                from,
                to,
                sent_ns: read(from, since_ns),
                arrived_ns: read(to, since_ns + rng.u64(5_000..25_000)),
            }));
        }
    }
    flights
}

/// Stamps `count` arrivals from process 0 at process 1 too early, in the middle of the job.
fn fit_with_wrong(mut flights: Vec<Flight>, count: usize, by_ns: u64) -> Fit {
    let way = flights.iter_mut().filter(|f| (f.from, f.to) == (0, 1));
    for flight in way.skip(ROUNDS as usize / 3).take(count) {
        flight.arrived_ns -= by_ns;
    }
    let Ok(fit) = fit(PROCESSES, &flights);
    fit
}

/// The processes whose times the fit changes.
fn moved(fit: &Fit) -> Vec<usize> {
    let times_ns = [START_NS, START_NS + 1_000_000_000_000];
    let is_moved =
        |&process: &usize| times_ns.map(|ns| fit.clocks[process].correct(ns)) != times_ns;
    (0..PROCESSES).filter(is_moved).collect()
}

#[test]
fn clocks_that_agree_are_left_alone_whatever_arrivals_are_stamped_early() {
    for count in [1, 3, 50] {
        for by_ns in [40_000, 300_000, 6_000_000] {
            let fit = fit_with_wrong(ring(1_000_000, |_, _| 0.0), count, by_ns);
            assert_eq!(
                (moved(&fit), fit.early_receives),
                (vec![], count as u64),
                "{by_ns} ns early"
            );
        }
    }
}

#[test]
fn only_the_clock_that_is_wrong_is_moved() {
    for (period_ns, drift_ppm) in [(1_000_000, 0.0), (1_000_000, 100.0), (400_000_000, -100.0)] {
        for wrong in 1..PROCESSES {
            let ahead = |process, seconds| match process == wrong {
                true => 50e6 + drift_ppm * 1e3 * seconds,
                false => 0.0,
            };
            let fit = fit_with_wrong(ring(period_ns, ahead), 3, 6_000_000);
            let found = fit.clocks[wrong].alignment();
            assert_eq!(
                (moved(&fit), fit.early_receives),
                (vec![wrong], 3),
                "{fit:?}"
            );
            assert!((found.offset_ns - 50_000_000).abs() < 2_000, "{found:?}");
            assert!((found.drift_ppm - drift_ppm).abs() < 1.0, "{found:?}");
        }
    }
}

#[test]
fn a_few_quick_flights_that_nothing_contradicts_are_believed() {
    let mut flights = ring(1_000_000, |process, _| process as f64 * -300e3);
    for (index, flight) in flights.iter_mut().enumerate() {
        if index >= 3 * 2 * PROCESSES {
            flight.arrived_ns += 5_000_000;
        }
    }
    assert_eq!(fit_with_wrong(flights, 0, 0).early_receives, 0);
}
