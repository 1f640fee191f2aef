//! Corrects clocks until no message arrives before it leaves.
//!
//! Each message limits how far two clocks can differ, and chains of messages limit each clock
//! against a reference from both sides. Where offsets alone leave messages early, a line through
//! the middle of those limits, early and late in the job, gives offset and drift. Where that still
//! does, as when a clock does not drift steadily, the line is bent. The width of the limits gives
//! the error bound.

use std::collections::BTreeMap;
use std::convert::Infallible;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::hull::{Hull, MAX_DRIFT};
use crate::limits::{self, Limit};
use crate::transits::Transits;
use crate::tree::Offset;
use crate::{Clock, Evidence};

/// Where the limits are taken, as parts of the time in which messages flowed.
const PROBES: [f64; 2] = [0.25, 0.75];
/// Into how many pieces a line may be bent. The first that does is taken.
const PIECES: [usize; 4] = [1, 4, 32, 256];
/// Drift hides a wrong time stamp among the rest, so the job is searched in this many pieces.
const SEARCHED_PIECES: usize = 8;
/// Left between a departure and its arrival, for rounding.
const MARGIN_NS: f64 = 2.0;

/// Something that left one process and reached another, each by its own clock.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Flight {
    /// The process that it left.
    pub from: usize,
    /// The process that it reached.
    pub to: usize,
    /// When it left.
    pub sent_ns: u64,
    /// When it arrived.
    pub arrived_ns: u64,
}

/// Every flight of a job. They are visited many times, and need not fit in memory.
pub trait Flights {
    /// Why they cannot be read.
    type Error;

    /// Visits each, in any order.
    fn for_each(&self, visit: impl FnMut(Flight)) -> Result<(), Self::Error>;
}

impl Flights for Vec<Flight> {
    type Error = Infallible;

    fn for_each(&self, visit: impl FnMut(Flight)) -> Result<(), Infallible> {
        self.iter().copied().for_each(visit);
        Ok(())
    }
}

/// The clocks of a job.
#[derive(Debug)]
pub struct Fit {
    /// The correction of each process.
    pub clocks: Vec<Clock>,
    /// How many flights still arrive before they leave.
    pub early_receives: u64,
}

/// Finds the simplest correction that leaves no flight early, but for a few whose times are wrong.
/// If there is none, it takes the one that leaves the fewest early, which may be no correction.
///
/// # Panics
///
/// If a flight names a process that is not below `processes`.
pub fn fit<F: Flights>(processes: usize, flights: &F) -> Result<Fit, F::Error> {
    let mut fitter = Fitter::new(processes, flights)?;
    let mut early = fitter.count_early()?;
    let (mut best, mut early_receives) = (fitter.clocks.clone(), early.all);
    for refine in [Fitter::shift, Fitter::tilt, Fitter::bend] {
        if early.trusted == 0 {
            break;
        }
        refine(&mut fitter)?;
        early = fitter.count_early()?;
        if early.all < early_receives {
            (best, early_receives) = (fitter.clocks.clone(), early.all);
        }
    }
    fitter.clocks = best;
    // A bent line has its bound from before it was bent.
    if fitter.clocks.iter().all(|clock| clock.bends.is_empty()) {
        fitter.bound_errors()?;
    }
    Ok(Fit {
        clocks: fitter.clocks,
        early_receives,
    })
}

/// How many flights arrive before they leave.
#[derive(Default)]
struct Early {
    all: u64,
    trusted: u64,
}

/// The least and the most that a clock may be corrected by, at each of the [`PROBES`].
type Ranges = [(f64, f64); 2];

struct Fitter<'a, F> {
    flights: &'a F,
    /// The flights whose times are taken to be wrong. The others are trusted.
    wrong: FxHashSet<Flight>,
    evidence: Evidence,
    /// For each process, the lowest one that messages connect it with.
    references: Vec<usize>,
    clocks: Vec<Clock>,
}

impl<'a, F: Flights> Fitter<'a, F> {
    fn new(processes: usize, flights: &'a F) -> Result<Self, F::Error> {
        let mut evidence = Evidence::new(processes);
        let mut spans = vec![None::<(u64, u64)>; processes];
        flights.for_each(|flight| {
            for (process, time_ns) in [
                (flight.from, flight.sent_ns),
                (flight.to, flight.arrived_ns),
            ] {
                let (first, last) = spans[process].get_or_insert((time_ns, time_ns));
                (*first, *last) = (time_ns.min(*first), time_ns.max(*last));
            }
            let transit_ns = flight.arrived_ns.wrapping_sub(flight.sent_ns) as i64;
            evidence.message(flight.from, flight.to, transit_ns as f64);
        })?;
        let references: Vec<_> = evidence.offsets().iter().map(|o| o.reference).collect();
        let clock = |&reference: &usize| {
            let (start_ns, end_ns) = spans[reference].unwrap_or_default();
            Clock {
                start_ns,
                length: (end_ns - start_ns).max(1) as f64,
                ..Clock::default()
            }
        };
        let mut fitter = Self {
            flights,
            wrong: FxHashSet::default(),
            evidence,
            clocks: references.iter().map(clock).collect(),
            references,
        };
        fitter.find_wrong(1)?;
        Ok(fitter)
    }

    fn each_trusted(&self, mut visit: impl FnMut(Flight)) -> Result<(), F::Error> {
        self.flights.for_each(|flight| {
            if !self.wrong.contains(&flight) {
                visit(flight);
            }
        })
    }

    /// When a flight left and how long it took, by the clocks as they are corrected so far.
    fn timing(&self, flight: Flight) -> (f64, f64) {
        let (from, to) = (&self.clocks[flight.from], &self.clocks[flight.to]);
        let (sent_ns, arrived_ns) = (from.correct(flight.sent_ns), to.correct(flight.arrived_ns));
        (
            from.since(sent_ns),
            arrived_ns.wrapping_sub(sent_ns) as i64 as f64,
        )
    }

    fn count_early(&self) -> Result<Early, F::Error> {
        let mut early = Early::default();
        self.flights.for_each(|flight| {
            if self.timing(flight).1 < 0.0 {
                early.all += 1;
                early.trusted += u64::from(!self.wrong.contains(&flight));
            }
        })?;
        Ok(early)
    }

    /// Stops trusting the flights that are far quicker than the rest in their piece of the job.
    fn find_wrong(&mut self, pieces: usize) -> Result<(), F::Error> {
        let place = |flight: Flight| {
            let (time, delay) = self.timing(flight);
            (self.clocks[flight.from].piece(time, pieces).0, delay)
        };
        let mut transits: Vec<_> = (0..pieces).map(|_| Transits::default()).collect();
        self.each_trusted(|flight| {
            let (piece, delay) = place(flight);
            transits[piece].add(flight.from, flight.to, delay);
        })?;
        let floors: Vec<FxHashMap<_, _>> = transits.iter().map(|t| t.iter().collect()).collect();
        let mut wrong = Vec::new();
        self.each_trusted(|flight| {
            let (piece, delay) = place(flight);
            let floor = floors[piece].get(&(flight.from, flight.to));
            wrong.extend(floor.filter(|floor| delay < floor.least_ns).map(|_| flight));
        })?;
        self.wrong.extend(wrong);
        Ok(())
    }

    /// Takes each clock's offset from the evidence, and changes it as little as all limits ask.
    fn shift(&mut self) -> Result<(), F::Error> {
        let correction = |offset: &Offset| -offset.ahead_ns;
        let estimated: Vec<f64> = self.evidence.offsets().iter().map(correction).collect();
        let limits: Vec<_> = (self.evidence.messages.iter())
            .map(|((from, to), transit)| Limit {
                from,
                to,
                slack: transit.least_ns,
            })
            .collect();
        let mut shifts = estimated.clone();
        if !limits::lower(&mut shifts, &limits) {
            shifts = estimated;
        }
        for (process, clock) in self.clocks.iter_mut().enumerate() {
            clock.shift = shifts[process] - shifts[self.references[process]];
        }
        Ok(())
    }

    /// Lets clocks drift.
    fn tilt(&mut self) -> Result<(), F::Error> {
        // The first round lets the second know better when each flight was.
        for _ in 0..2 {
            self.find_wrong(SEARCHED_PIECES)?;
            self.centre_lines()?;
        }
        // Sparse traffic leaves wide limits, whose middle may be far from a clock that is right.
        self.bound_errors()?;
        let (centred, early) = (self.clocks.clone(), self.count_early()?.trusted);
        for clock in self.clocks.iter_mut().filter(|c| c.is_within_error()) {
            (clock.shift, clock.slope) = (0.0, 0.0);
        }
        if self.count_early()?.trusted > early {
            self.clocks = centred;
        }
        Ok(())
    }

    /// The ranges of each clock, unless it has no messages.
    fn ranges(&self) -> Result<Vec<Option<Ranges>>, F::Error> {
        let mut hulls = BTreeMap::<(usize, usize), Hull>::new();
        let mut has_messages = vec![false; self.clocks.len()];
        self.each_trusted(|flight| {
            let (time, delay) = self.timing(flight);
            let hull = hulls.entry((flight.from, flight.to)).or_default();
            hull.add(time, delay);
            (has_messages[flight.from], has_messages[flight.to]) = (true, true);
        })?;
        let [early, late] = PROBES.map(|probe| {
            let limit = |(&(from, to), hull): (&(usize, usize), &mut Hull)| Limit {
                from,
                to,
                slack: hull.at(probe * self.clocks[from].length),
            };
            let limits: Vec<_> = hulls.iter_mut().map(limit).collect();
            limits::ranges(&self.references, &limits)
        });
        let ranges =
            |process: usize| has_messages[process].then(|| [early[process], late[process]]);
        Ok((0..self.clocks.len()).map(ranges).collect())
    }

    /// Moves each clock to the middle of its limits.
    fn centre_lines(&mut self) -> Result<(), F::Error> {
        for (ranges, clock) in self.ranges()?.into_iter().zip(&mut self.clocks) {
            let [a, b] = ranges.unwrap_or_default().map(middle);
            let [first, last] = PROBES.map(|probe| probe * clock.length);
            let slope =
                (clock.slope + (b - a) / (last - first)).clamp(-MAX_DRIFT, MAX_DRIFT) - clock.slope;
            let shift = (a + b - slope * (first + last)) / 2.0;
            clock.shift += shift + slope * clock.shift;
            clock.slope += slope + slope * clock.slope;
        }
        Ok(())
    }

    fn bound_errors(&mut self) -> Result<(), F::Error> {
        let error = |ranges: Ranges| {
            let [a, b] = ranges.map(|(least, most)| f64::max(-least, most));
            // The error is a line too, so this is the most that it reaches at either end.
            a.max(b) + (a + b) * PROBES[0] / (PROBES[1] - PROBES[0])
        };
        for (ranges, clock) in self.ranges()?.into_iter().zip(&mut self.clocks) {
            clock.error = ranges.map(error).filter(|error| error.is_finite());
        }
        Ok(())
    }

    /// Bends the lines until no message is early, if that can be done.
    fn bend(&mut self) -> Result<(), F::Error> {
        self.bound_errors()?;
        for pieces in PIECES {
            let Some(bends) = self.bends(pieces)? else {
                continue;
            };
            for (process, clock) in self.clocks.iter_mut().enumerate() {
                let reference = self.references[process];
                clock.bends = bends.iter().map(|at| at[process] - at[reference]).collect();
                let most = clock
                    .bends
                    .iter()
                    .fold(0.0, |most, bend| bend.abs().max(most));
                clock.error = clock.error.map(|error| error + most);
            }
            break;
        }
        Ok(())
    }

    /// For each end of each piece, corrections that suit the flights of the pieces beside it.
    fn bends(&self, pieces: usize) -> Result<Option<Vec<Vec<f64>>>, F::Error> {
        let mut slacks = BTreeMap::<(usize, usize), Vec<f64>>::new();
        self.each_trusted(|flight| {
            let (time, delay) = self.timing(flight);
            let (piece, _) = self.clocks[flight.from].piece(time, pieces);
            let ends = slacks
                .entry((flight.from, flight.to))
                .or_insert_with(|| vec![f64::INFINITY; pieces + 1]);
            // An arrival is corrected as of a little later than its departure.
            let slack = delay - MARGIN_NS - delay.abs() * MAX_DRIFT;
            ends[piece..=piece + 1]
                .iter_mut()
                .for_each(|least| *least = least.min(slack));
        })?;
        let bend = |end: usize| {
            let limit = |(&(from, to), ends): (&(usize, usize), &Vec<f64>)| Limit {
                from,
                to,
                slack: ends[end],
            };
            let mut corrections = vec![0.0; self.clocks.len()];
            limits::lower(
                &mut corrections,
                &slacks.iter().map(limit).collect::<Vec<_>>(),
            )
            .then_some(corrections)
        };
        Ok((0..=pieces).map(bend).collect())
    }
}

/// The middle of a range, or if it has none, its point nearest to zero.
fn middle((least, most): (f64, f64)) -> f64 {
    Some((least + most) / 2.0)
        .filter(|middle| middle.is_finite())
        .unwrap_or(least.max(0.0).min(most))
}
