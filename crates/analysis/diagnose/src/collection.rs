//! Summaries as agents hand them on, and as `fabtrace watch` saves them.
//!
//! `docs/reference/file-formats.md` describes the format. Nothing in it is trusted.

use std::collections::hash_map::Entry;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use fabtrace_clues::Clues;
use fabtrace_records::Recording;
use miniz_oxide::deflate::compress_to_vec_zlib;
use miniz_oxide::inflate::{TINFLStatus, decompress_to_vec_zlib_with_limit};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::job::{self, Job};
use crate::load::Loaded;
use crate::summary::{self, Process};
use crate::{Error, Options, Pulse, Report, checks, words};

/// The extension of a file of summaries.
pub const SUMMARIES_EXTENSION: &str = "ftsum";

const MAGIC: [u8; 8] = *b"FABTSUMM";
const VERSION: u64 = 1;
/// The most that one part may unpack to,
const MAX_PART_BYTES: usize = 16 << 20;
/// and all parts of a file together.
const MAX_BYTES: usize = 256 << 20;
const LEVEL: u8 = 1;
/// How many silent agents are named one by one.
const NAMED: usize = 5;

/// Where a process runs. Its agent finds that out, so its record cannot lie about the node or the user.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// The agent's name for its machine.
    pub node: Option<String>,
    /// Its Kubernetes pod.
    pub pod: Option<String>,
    /// Who owns its record.
    pub user: Option<u32>,
}

/// An agent that gave no usable answer.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Silence {
    /// What it last called its machine, or else the name by which it was asked.
    pub node: String,
    /// What went wrong.
    pub why: String,
    /// Its ranks when it last answered, if it ever did.
    pub ranks: Option<Vec<Pulse>>,
    /// When that was, in seconds since 1970.
    #[serde(default)]
    pub heard: f64,
}

#[derive(Debug, Serialize, Deserialize)]
enum Part {
    Process(Box<Process>),
    Silence(Silence),
}

/// One part of a file of summaries.
#[derive(Debug, Clone)]
pub struct Packed(Vec<u8>);

/// Why some bytes gave no summaries.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    /// The file could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// They are something else.
    #[error("it does not hold fabtrace's summaries")]
    Foreign,
    /// They have this version of the format.
    #[error(
        "it has format version {0}, and this release reads up to {VERSION}; use a later fabtrace"
    )]
    Newer(u64),
    /// Their end is missing.
    #[error("it is cut short")]
    Cut,
    /// A part is not what it must be.
    #[error("it is damaged")]
    Damaged,
    /// They exceed the reader's limits.
    #[error("it holds more than the limits of 16 MiB a rank and 256 MiB in all")]
    TooLarge,
}

impl Packed {
    /// The summary of a process.
    pub fn summary(recording: &Recording, place: Place, clues: Clues) -> Self {
        let sizes = recording.communicators.iter().map(|it| it.open.ranks);
        let ranks = sizes.fold(recording.process.ranks, u32::max);
        Self::new(&Part::Process(Box::new(Process {
            place,
            clues,
            ..Process::new(recording, summary::depth(ranks as usize))
        })))
    }

    /// The news that an agent gave none.
    pub fn silence(silence: Silence) -> Self {
        Self::new(&Part::Silence(silence))
    }

    fn new(part: &Part) -> Self {
        let plain = rmp_serde::to_vec(part).unwrap_or_default();
        let mut packed = compress_to_vec_zlib(&plain, LEVEL);
        packed.shrink_to_fit();
        Self(packed)
    }

    /// How many bytes it takes.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// A whole file.
    pub fn join(parts: impl IntoIterator<Item = Self>) -> Vec<u8> {
        let mut bytes = [MAGIC, VERSION.to_le_bytes()].concat();
        for Self(part) in parts.into_iter().chain([Self(Vec::new())]) {
            bytes.extend((part.len() as u32).to_le_bytes());
            bytes.extend(part);
        }
        bytes
    }
}

/// The best summary of each of some processes.
#[derive(Debug, Default)]
pub struct Collection {
    /// By user and `process` id.
    pub(crate) processes: FxHashMap<(Option<u32>, u64), Process>,
    silences: Vec<Silence>,
    /// How many parts were whole, and made no sense.
    impossible: usize,
}

impl Collection {
    /// Reads the bytes of a file.
    pub fn parse(bytes: &[u8]) -> Result<Self, Refusal> {
        let mut rest = match bytes.strip_prefix(&MAGIC) {
            Some(rest) => rest,
            None if MAGIC.starts_with(bytes) => return Err(Refusal::Cut),
            None => return Err(Refusal::Foreign),
        };
        match u64::from_le_bytes(take(&mut rest)?) {
            VERSION => {}
            0 => return Err(Refusal::Damaged),
            newer => return Err(Refusal::Newer(newer)),
        }
        let (mut collection, mut room) = (Self::default(), MAX_BYTES);
        while let length @ 1.. = u32::from_le_bytes(take(&mut rest)?) {
            let packed = rest.split_off(..length as usize).ok_or(Refusal::Cut)?;
            let plain = decompress_to_vec_zlib_with_limit(packed, MAX_PART_BYTES.min(room));
            let plain = plain.map_err(|error| match error.status {
                TINFLStatus::HasMoreOutput => Refusal::TooLarge,
                _ => Refusal::Damaged,
            })?;
            room -= plain.len();
            // A part that is whole is as the agent made it, perhaps from a user's damaged file.
            match rmp_serde::from_slice(&plain) {
                Ok(Part::Process(mut process)) => match process.is_possible() {
                    true => collection.keep(*process),
                    false => collection.impossible += 1,
                },
                Ok(Part::Silence(silence)) => collection.silences.push(silence),
                Err(_) => collection.impossible += 1,
            }
        }
        rest.is_empty()
            .then_some(collection)
            .ok_or(Refusal::Damaged)
    }

    pub(crate) fn load(path: &Path) -> Result<Self, Refusal> {
        if !fs::metadata(path)?.is_file() {
            return Err(Refusal::Foreign);
        }
        let mut bytes = Vec::new();
        (File::open(path)?.take(MAX_BYTES as u64)).read_to_end(&mut bytes)?;
        Self::parse(&bytes)
    }

    /// Adds all of another.
    pub fn extend(&mut self, other: Self) {
        (other.processes.into_values()).for_each(|process| self.keep(process));
        self.add_silences(other.silences);
        self.impossible += other.impossible;
    }

    /// Adds agents that gave no summaries.
    pub fn add_silences(&mut self, silences: Vec<Silence>) {
        self.silences.extend(silences);
        self.silences.sort_by(|a, b| a.node.cmp(&b.node));
        self.silences.dedup();
    }

    /// Whether it has no summary.
    pub fn is_empty(&self) -> bool {
        self.processes.is_empty()
    }

    /// Diagnoses one of its jobs.
    pub fn diagnose(self, options: &Options<'_>) -> Result<Report, Error> {
        let loaded = Loaded {
            found: self,
            ..Loaded::default()
        };
        crate::conclude(loaded, &[], options)
    }

    /// Diagnoses each of its jobs. Only what is `recent` counts as slowness.
    pub fn diagnose_all(self, recent: Duration) -> Vec<Report> {
        let notes = self.notes();
        let diagnose = |mut job: Job| {
            job.recent = Some(recent.as_secs_f64());
            let mut report = Report::new(&job, checks::run(&job));
            report.notes.extend_from_slice(&notes);
            report
        };
        self.into_jobs(false).into_iter().map(diagnose).collect()
    }

    pub(crate) fn keep(&mut self, process: Process) {
        match self.processes.entry((process.place.user, process.id)) {
            Entry::Vacant(slot) => drop(slot.insert(process)),
            Entry::Occupied(mut slot) if process.supersedes(slot.get()) => {
                slot.insert(process);
            }
            Entry::Occupied(_) => {}
        }
    }

    /// What it lacks.
    pub(crate) fn notes(&self) -> Vec<String> {
        let named = self.silences.iter().take(NAMED);
        let mut notes = Vec::from_iter(named.map(Silence::sentence));
        if let more @ 1.. = self.silences.len().saturating_sub(NAMED) {
            notes.push(format!("Nor did {}.", words::count(more, "other agent")));
        }
        if self.impossible > 0 {
            let records = words::count(self.impossible, "damaged record");
            notes.push(format!("The summary of {records} was passed over."));
        }
        notes
    }

    /// The latest first.
    pub(crate) fn into_jobs(self, may_guess: bool) -> Vec<Job> {
        let mut processes = Vec::from_iter(self.processes.into_values());
        processes.sort_by_key(|process| (process.rank, process.pid, process.id));
        let mut jobs = job::split(processes);
        for job in &mut jobs {
            job.place_missing(&self.silences);
            if may_guess {
                job.guess_rest(&self.silences);
            }
        }
        jobs
    }
}

impl Silence {
    /// What happened, for a report.
    pub fn sentence(&self) -> String {
        let why = self.why.trim_end_matches('.');
        words::printable(&format!(
            "The agent of {} gave no usable answer: {why}.",
            self.node
        ))
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Refusal> {
    let (taken, rest) = bytes.split_first_chunk().ok_or(Refusal::Cut)?;
    *bytes = rest;
    Ok(*taken)
}
