//! Takes the stacks of ranks, and the state of their GPUs and NICs, from outside.
//!
//! A rank is never stopped, and none of our code runs in it: its memory is only read. [`examine`]
//! looks at the ranks of a host once. A [`Lookout`] follows those of one launch, and looks when they
//! stall. [`visit`] looks at those that an agent points it to.

#![deny(unsafe_code)]

mod contain;
mod flight;
mod gpus;
mod lookout;
mod memory;
mod nics;
mod python;
mod subject;
mod visit;
mod watch;

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};
use std::{fs, io, thread};

use fabtrace_clues::{Clues, Seen};
use fabtrace_records::CLUES_EXTENSION;

pub use contain::Contained;
pub use lookout::{Launch, Lookout};
pub use memory::Killer;
pub use visit::{Visit, visit};

use gpus::Gpus;
use subject::Subject;

/// For how long ranks that work are sampled, and the mean time between two samples.
const SAMPLING: (Duration, Duration) = (Duration::from_secs(2), Duration::from_millis(10));
/// A stack that stays the same for this long is not just passing.
const STEADY: Duration = Duration::from_millis(300);
/// A driver or a file server that is stuck holds us up for no longer.
const LIMIT: Duration = Duration::from_secs(20);

/// The clues of one rank.
#[derive(Debug)]
pub struct Examined {
    /// What the names of its files begin with, and their permissions.
    stem: String,
    mode: u32,
    /// Those taken now, and those that `fabtrace run` took earlier.
    pub clues: Clues,
}

/// Looks at the ranks whose live files are in `run_dir`. That takes a few seconds if they run Python.
pub fn examine(run_dir: &Path) -> Vec<Examined> {
    let run_dir = run_dir.to_owned();
    let looking = Contained::start("fabtrace-look", move |found| {
        let mut subjects = Subject::all_in(&run_dir);
        let report = |subjects: &[Subject]| {
            found(Vec::from_iter(subjects.iter().map(Subject::examined)));
        };
        report(&subjects);
        look(&mut subjects);
        report(&subjects);
        let mut gpus = Gpus::default();
        (subjects.iter_mut()).for_each(|subject| subject.read_gpus(&mut gpus));
        report(&subjects);
    });
    looking.last_within(LIMIT).unwrap_or_default()
}

fn look(subjects: &mut [Subject]) {
    let is_stalled = subjects.iter().any(|subject| subject.stall().is_some());
    for subject in subjects.iter_mut() {
        subject.read_nics();
        subject.take_stack();
    }
    if is_stalled && subjects.iter().any(Subject::has_python) {
        let asked = Vec::from_iter(subjects.iter_mut().filter_map(Subject::ask_for_flight_dump));
        flight::wait_for(&asked);
        thread::sleep(STEADY);
        return subjects.iter_mut().for_each(Subject::take_stack);
    }
    let (end, mean) = (Instant::now() + SAMPLING.0, SAMPLING.1);
    while Instant::now() < end && subjects.iter().any(Subject::has_python) {
        subjects.iter_mut().for_each(Subject::sample);
        // Uneven, so that it cannot keep time with the job's steps.
        thread::sleep(mean.mul_f64(2.0 * fastrand::f64()));
    }
}

impl Examined {
    /// Writes the clues into `dir`, and copies the rank's Flight Recorder dump there.
    pub fn save(&self, dir: &Path) -> io::Result<()> {
        fs::create_dir_all(dir)?;
        let name = format!("{}-snapshot.{CLUES_EXTENSION}", self.stem);
        self.clues.save(&dir.join(name), self.mode)?;
        (self.clues.flight_dump.iter()).try_for_each(|dump| flight::copy(dump, dir, self.mode))
    }
}

fn seen<T>(value: T) -> Seen<T> {
    let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let wall_ns = since_1970.as_nanos() as u64;
    Seen { wall_ns, value }
}
