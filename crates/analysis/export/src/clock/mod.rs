//! Aligns the clocks of processes by the one thing that is sure: nothing arrives before it leaves.
//!
//! Each message limits how far two clocks can differ, and chains of messages limit each clock
//! against a reference from both sides. A line through the middle of those limits, early and late
//! in the job, gives offset and drift, and their width gives the error bound. Where that still
//! leaves a message early, as when a clock does not drift steadily, the line is bent.

mod flights;
mod hull;
mod limits;

use std::collections::BTreeMap;
use std::io;

use serde::Serialize;

pub(crate) use flights::Sightings;
use flights::{Flight, Flights};
use hull::{Hull, MAX_DRIFT};
use limits::Limit;

use crate::Progress;

/// Where the limits are taken, as parts of the time in which messages flowed.
const PROBES: [f64; 2] = [0.25, 0.75];
/// Into how many pieces a line may be bent. The first that does is taken.
const PIECES: [usize; 4] = [1, 4, 32, 256];
/// Left between a departure and its arrival, for rounding.
const MARGIN_NS: f64 = 2.0;

/// How a process's clock compares with the reference: that of the lowest rank that its messages
/// lead to.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Alignment {
    /// How far it was ahead at the first message.
    pub offset_ns: i64,
    /// How much faster it ran, in parts per million.
    pub drift_ppm: f64,
    /// How far off a corrected time can be while messages flowed. `None` if messages do not lead
    /// both to the reference and from it.
    pub error_ns: Option<u64>,
}

/// The correction of one process's clock.
#[derive(Debug, Clone, Default)]
pub(crate) struct Clock {
    /// When messages flowed, by the reference's clock.
    start_ns: u64,
    length: f64,
    /// What is added at `start_ns`, and for each nanosecond after it.
    shift: f64,
    slope: f64,
    /// What is added to that, at evenly spaced times and in straight lines between them.
    bends: Vec<f64>,
    error: Option<f64>,
}

impl Clock {
    /// The time by the reference's clock.
    pub(crate) fn correct(&self, time_ns: u64) -> u64 {
        let since = self.since(time_ns);
        let line = self.shift + self.slope * since;
        time_ns.saturating_add_signed((line + self.bend(since + line)).round() as i64)
    }

    pub(crate) fn alignment(&self) -> Alignment {
        let rate = 1.0 + self.slope;
        Alignment {
            offset_ns: (-self.shift / rate - self.bend(0.0)).round() as i64,
            drift_ppm: (1.0 / rate - 1.0) * 1e6,
            error_ns: self.error.map(|error| error.ceil() as u64),
        }
    }

    fn since(&self, time_ns: u64) -> f64 {
        time_ns.wrapping_sub(self.start_ns) as i64 as f64
    }

    fn bend(&self, since: f64) -> f64 {
        if self.bends.is_empty() {
            return 0.0;
        }
        let (piece, within) = self.piece(since, self.bends.len() - 1);
        self.bends[piece] + (self.bends[piece + 1] - self.bends[piece]) * within
    }

    /// Which of so many pieces a time falls in, and how far into it.
    fn piece(&self, since: f64, pieces: usize) -> (usize, f64) {
        let place = (since / self.length).clamp(0.0, 1.0) * pieces as f64;
        let piece = (place as usize).min(pieces - 1);
        (piece, place - piece as f64)
    }
}

/// The clocks of a job.
pub(crate) struct Fit {
    pub(crate) clocks: Vec<Clock>,
    /// How many flights no correction could put right.
    pub(crate) early_receives: u64,
}

/// Aligns the processes of `order`, which lists the numbers that `sightings` knows them by.
pub(crate) fn align(
    sightings: Sightings,
    order: &[usize],
    progress: &mut dyn FnMut(Progress),
) -> io::Result<Fit> {
    let mut numbers = vec![0; order.len()];
    for (number, &known_as) in order.iter().enumerate() {
        numbers[known_as] = number;
    }
    let mut report = |done, total| {
        progress(Progress {
            stage: "aligning clocks",
            done,
            total,
        })
    };
    let mut aligner = Aligner::new(sightings.join(&numbers, &mut report)?, order.len())?;
    // The simplest correction that no message faults is likely the best: sparse traffic leaves wide
    // limits, whose middle may be far from clocks that are nearly right.
    if aligner.early_receives()? > 0 {
        aligner.fit_offsets()?;
    }
    let drifting = aligner.early_receives()? > 0;
    aligner.fit_lines(drifting)?;
    if drifting {
        // The first fit lets the second know better when each flight was.
        aligner.fit_lines(true)?;
        if aligner.early_receives()? > 0 {
            aligner.bend_lines()?;
        }
    }
    Ok(Fit {
        early_receives: aligner.early_receives()?,
        clocks: aligner.clocks,
    })
}

struct Aligner {
    flights: Flights,
    /// For each process, the lowest one that messages connect it with.
    references: Vec<usize>,
    clocks: Vec<Clock>,
}

impl Aligner {
    fn new(flights: Flights, processes: usize) -> io::Result<Self> {
        let mut references: Vec<usize> = (0..processes).collect();
        let mut spans = vec![None::<(u64, u64)>; processes];
        flights.for_each(|flight| {
            for (process, time_ns) in [
                (flight.from, flight.sent_ns),
                (flight.to, flight.arrived_ns),
            ] {
                let (first, last) = spans[process].get_or_insert((time_ns, time_ns));
                (*first, *last) = (time_ns.min(*first), time_ns.max(*last));
            }
            let (a, b) = (references[flight.from], references[flight.to]);
            if a != b {
                references
                    .iter_mut()
                    .filter(|reference| **reference == a.max(b))
                    .for_each(|reference| *reference = a.min(b));
            }
        })?;
        let clock = |&reference: &usize| {
            let (start_ns, end_ns) = spans[reference].unwrap_or_default();
            Clock {
                start_ns,
                length: (end_ns - start_ns).max(1) as f64,
                ..Clock::default()
            }
        };
        Ok(Self {
            flights,
            clocks: references.iter().map(clock).collect(),
            references,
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

    fn early_receives(&self) -> io::Result<u64> {
        let mut early = 0;
        self.flights
            .for_each(|flight| early += u64::from(self.timing(flight).1 < 0.0))?;
        Ok(early)
    }

    /// Moves each clock to the middle of its limits, as if none drifted.
    fn fit_offsets(&mut self) -> io::Result<()> {
        let mut slacks = BTreeMap::<(usize, usize), f64>::new();
        self.flights.for_each(|flight| {
            let least = slacks
                .entry((flight.from, flight.to))
                .or_insert(f64::INFINITY);
            *least = least.min(self.timing(flight).1);
        })?;
        let limit = |((from, to), slack)| Limit { from, to, slack };
        let ranges = limits::ranges(
            &self.references,
            &slacks.into_iter().map(limit).collect::<Vec<_>>(),
        );
        for (clock, range) in self.clocks.iter_mut().zip(ranges) {
            clock.shift += middle(range);
        }
        Ok(())
    }

    /// Bounds each clock's error, having first moved it to the middle of its limits if asked to.
    fn fit_lines(&mut self, moving: bool) -> io::Result<()> {
        let mut hulls = BTreeMap::<(usize, usize), Hull>::new();
        self.flights.for_each(|flight| {
            let (time, delay) = self.timing(flight);
            hulls
                .entry((flight.from, flight.to))
                .or_default()
                .add(time, delay);
        })?;
        let [early, late] = PROBES.map(|probe| {
            let limit = |(&(from, to), hull): (&(usize, usize), &mut Hull)| Limit {
                from,
                to,
                slack: hull.at(probe * self.clocks[from].length),
            };
            limits::ranges(
                &self.references,
                &hulls.iter_mut().map(limit).collect::<Vec<_>>(),
            )
        });
        let connected = |process| hulls.range((process, 0)..(process + 1, 0)).next().is_some();
        for (process, clock) in self.clocks.iter_mut().enumerate() {
            let ranges = [early[process], late[process]];
            let [first, last] = PROBES.map(|probe| probe * clock.length);
            let [a, b] = ranges.map(|range| if moving { middle(range) } else { 0.0 });
            let slope =
                (clock.slope + (b - a) / (last - first)).clamp(-MAX_DRIFT, MAX_DRIFT) - clock.slope;
            let shift = (a + b - slope * (first + last)) / 2.0;
            clock.shift += shift + slope * clock.shift;
            clock.slope += slope + slope * clock.slope;

            let off = |(least, most): (f64, f64), time: f64| {
                let moved = shift + slope * time;
                f64::max(moved - least, most - moved)
            };
            let (a, b) = (off(ranges[0], first), off(ranges[1], last));
            // The error is a line too, so this is the most that it reaches at either end.
            let error = a.max(b) + (a + b) * first / (last - first);
            clock.error = Some(error).filter(|error| error.is_finite() && connected(process));
        }
        Ok(())
    }

    /// Bends the lines until no message is early, if that can be done.
    fn bend_lines(&mut self) -> io::Result<()> {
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
    fn bends(&self, pieces: usize) -> io::Result<Option<Vec<Vec<f64>>>> {
        let mut slacks = BTreeMap::<(usize, usize), Vec<f64>>::new();
        self.flights.for_each(|flight| {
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
