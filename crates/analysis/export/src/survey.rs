//! The first reading: which processes there are, where their records lie, and their clocks.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use fabtrace_clocks::Clock;
use fabtrace_sink::event::{CommOpen, Process};
use fabtrace_sink::{Event, Record};
use fabtrace_timeline::is_identity;
use fabtrace_words::Roster;
use rustc_hash::FxHashMap;

use crate::flights::Sightings;
use crate::input::{self, Contents, Input};
use crate::{Error, Progress, REPORT_EVERY, Selection};

/// What one file holds of one process.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Part {
    pub(crate) input: usize,
    /// How many records. A running process adds more, which the clocks were not fitted to.
    pub(crate) records: u64,
    /// The time in which it misses nothing, on the process's own clock.
    pub(crate) from_ns: u64,
    pub(crate) until_ns: u64,
}

/// One process of the job.
#[derive(Debug, Default)]
pub(crate) struct Member {
    pub(crate) process: Process,
    pub(crate) parts: Vec<Part>,
    /// The time of the first thing that it did.
    first_ns: Option<u64>,
    /// Its ranks in its largest communicators, and their size.
    comm_ranks: BTreeSet<i32>,
    comm_size: u32,
    comms: BTreeMap<u64, CommOpen>,
    pub(crate) clock: Clock,
}

impl Member {
    /// The rank that the launcher gave it, or else those that it has in NCCL.
    pub(crate) fn ranks(&self) -> Vec<i32> {
        match self.process.rank {
            0.. => vec![self.process.rank],
            _ => self.comm_ranks.iter().copied().collect(),
        }
    }

    /// Its rank, if it has exactly one; otherwise -1.
    pub(crate) fn rank(&self) -> i32 {
        match self.ranks()[..] {
            [rank] => rank,
            _ => -1,
        }
    }

    /// Puts the times of one of its records on the aligned clock.
    pub(crate) fn correct(&self, record: &mut Record) {
        let correct = |time_ns: &mut u64| *time_ns = self.clock.correct(*time_ns);
        correct(&mut record.time_ns);
        match &mut record.event {
            Event::OpComplete(op) => [&mut op.start_ns, &mut op.active_ns, &mut op.end_ns]
                .into_iter()
                .for_each(correct),
            Event::KernelChannel(kernel) => [&mut kernel.start_ns, &mut kernel.end_ns]
                .into_iter()
                .for_each(correct),
            Event::OpBegin(begin) => correct(&mut begin.begin_ns),
            Event::ProxyOpSteps(steps) => [&mut steps.ready_ns, &mut steps.done_ns]
                .into_iter()
                .filter(|time_ns| **time_ns != 0)
                .for_each(correct),
            _ => {}
        }
    }

    fn note(&mut self, input: usize, record: &Record) {
        if self.parts.last().is_none_or(|part| part.input != input) {
            self.parts.push(Part {
                input,
                records: 0,
                from_ns: u64::MAX,
                until_ns: 0,
            });
        }
        let part = self.parts.last_mut().expect("one was just added");
        part.records += 1;
        if let Event::CommOpen(open) = record.event {
            self.comms.insert(open.comm, open);
        }
        match record.event {
            Event::Process(process) => {
                self.process = Process {
                    process: self.process.process,
                    ..process
                }
            }
            Event::CommOpen(open) if open.ranks >= self.comm_size => {
                if open.ranks > self.comm_size {
                    (self.comm_size, self.comm_ranks) = (open.ranks, BTreeSet::new());
                }
                self.comm_ranks.insert(open.rank);
            }
            event if is_identity(&event) => {}
            // These are drawn, but may be repeated from long before this part began.
            Event::RailLost(_) | Event::RailReweighted(_) => {
                part.until_ns = part.until_ns.max(record.time_ns);
                let first_ns = self.first_ns.unwrap_or(u64::MAX);
                self.first_ns = Some(first_ns.min(record.time_ns));
            }
            _ => {
                part.from_ns = part.from_ns.min(record.time_ns);
                part.until_ns = part.until_ns.max(record.time_ns);
                self.first_ns = Some(
                    self.first_ns
                        .map_or(part.from_ns, |first| first.min(part.from_ns)),
                );
            }
        }
    }
}

/// The files of a job, surveyed.
#[derive(Debug)]
pub struct Job {
    pub(crate) inputs: Vec<Input>,
    /// By rank.
    pub(crate) members: Vec<Member>,
    pub(crate) notes: Vec<String>,
    pub(crate) early_receives: u64,
    /// What each communicator is called, by id.
    pub(crate) comm_names: BTreeMap<u64, String>,
    pub(crate) findings: Vec<Finding>,
}

/// What a diagnosis of the job found.
#[derive(Debug, Clone)]
pub struct Finding {
    /// One sentence.
    pub summary: String,
    /// What was seen.
    pub evidence: String,
    /// The host and pid of the process that it blames.
    pub culprit: Option<(String, u32)>,
    /// Whether it stopped the job, as against slowing it all along.
    pub is_stop: bool,
}

impl Job {
    /// Reads files, and the traces and recorder files in folders. What cannot be read of them is
    /// left out, with a note.
    pub fn survey(paths: &[PathBuf], progress: &mut dyn FnMut(Progress)) -> Result<Self, Error> {
        let inputs = input::find(paths)?;
        let mut survey = Survey::default();
        let mut notes = Vec::new();
        let (mut done, total) = (0, inputs.iter().map(|input| input.size).sum());
        for (index, input) in inputs.iter().enumerate() {
            let mut report = |read| {
                progress(Progress {
                    stage: "reading",
                    done: done + read,
                    total,
                })
            };
            let flaws = survey.read(index, input, &mut report)?;
            notes.extend(
                flaws
                    .iter()
                    .map(|flaw| format!("{}: {flaw}", input.path.display())),
            );
            report(input.size);
            done += input.size;
        }
        let Survey {
            mut members,
            sightings,
            ..
        } = survey;
        if members.is_empty() {
            return Err(if notes.is_empty() {
                Error::NoFiles
            } else {
                Error::NoRecords(notes)
            });
        }

        let key = |member: &Member| {
            let Process {
                host, pid, process, ..
            } = member.process;
            (
                member.ranks().first().map_or(u32::MAX, |&rank| rank as u32),
                host.to_string(),
                pid,
                process,
            )
        };
        let mut order: Vec<usize> = (0..members.len()).collect();
        order.sort_by_cached_key(|&index| key(&members[index]));
        members.sort_by_cached_key(key);
        let mut report = |done, total| {
            progress(Progress {
                stage: "aligning clocks",
                done,
                total,
            })
        };
        let fit = (sightings.join(&order, &mut report))
            .and_then(|flights| fabtrace_clocks::fit(order.len(), &flights))
            .map_err(Error::Scratch)?;
        for (member, clock) in members.iter_mut().zip(fit.clocks) {
            member.clock = clock;
        }
        Ok(Self {
            comm_names: comm_names(&members),
            findings: Vec::new(),
            inputs,
            members,
            notes,
            early_receives: fit.early_receives,
        })
    }

    /// Takes the findings to mark, and what their diagnosis calls each communicator.
    pub fn explain(&mut self, findings: Vec<Finding>, comm_names: Vec<(u64, String)>) {
        self.findings = findings;
        self.comm_names.extend(comm_names);
    }

    /// Whether the file at `path` is one that records come from.
    pub fn reads(&self, path: &Path) -> bool {
        use std::os::unix::fs::MetadataExt;
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let mut parts = self.members.iter().flat_map(|member| &member.parts);
        identity(path).is_some_and(|file| {
            parts.any(|part| identity(&self.inputs[part.input].path) == Some(file))
        })
    }

    /// The time of the first thing that the selected job did, on the aligned clock.
    pub(crate) fn origin_ns(&self, selection: &Selection) -> u64 {
        let firsts = self
            .members
            .iter()
            .filter(|member| selection.wants_job(member))
            .filter_map(|member| Some(member.clock.correct(member.first_ns?)));
        firsts.min().unwrap_or(0)
    }
}

fn comm_names(members: &[Member]) -> BTreeMap<u64, String> {
    let mut roster = Roster::default();
    for member in members {
        for (&comm, open) in &member.comms {
            let (rank, launched) = (member.rank(), member.process.ranks);
            roster.add(comm, open.ranks, open.name.as_str(), rank, launched);
        }
    }
    let names = roster.names().into_iter();
    names.map(|(comm, name)| (comm, name.to_string())).collect()
}

#[derive(Default)]
struct Survey {
    members: Vec<Member>,
    /// Where each `process` id is in `members`.
    places: FxHashMap<u64, usize>,
    sightings: Sightings,
}

impl Survey {
    /// Returns what is wrong with the file.
    fn read(
        &mut self,
        index: usize,
        input: &Input,
        report: &mut dyn FnMut(u64),
    ) -> Result<Vec<String>, Error> {
        match input.open() {
            Err(flaw) => Ok(vec![flaw]),
            Ok(Contents::Trace(_)) if input.size == 0 => Ok(vec!["it is empty".into()]),
            Ok(Contents::Trace(mut reader)) => {
                let mut count = 0_u64;
                while let Some(next) = reader.next() {
                    match next {
                        Ok(record) => self.note(index, reader.process(), &record)?,
                        Err(error) => return Ok(input::flaw(&error).into_iter().collect()),
                    };
                    count += 1;
                    if count.is_multiple_of(REPORT_EVERY) {
                        report(reader.position().min(input.size));
                    }
                }
                Ok(Vec::new())
            }
            Ok(Contents::Recording(recording)) => {
                let mut place = 0;
                for record in input::records(&recording) {
                    place = self.note(index, recording.process.process, &record)?;
                }
                let part = self.members[place]
                    .parts
                    .last_mut()
                    .expect("a recording gives a record");
                part.from_ns = part.from_ns.max(recording.moment.overwritten_ns);
                part.until_ns = part.until_ns.max(input::known_until(&recording));
                Ok(recording.gaps.iter().map(ToString::to_string).collect())
            }
        }
    }

    /// Returns the place of the record's process.
    fn note(&mut self, input: usize, process: u64, record: &Record) -> Result<usize, Error> {
        let place = *self.places.entry(process).or_insert_with(|| {
            let process = Process {
                process,
                rank: -1,
                host: "unknown host".into(),
                ..Process::default()
            };
            self.members.push(Member {
                process,
                ..Member::default()
            });
            self.members.len() - 1
        });
        self.members[place].note(input, record);
        self.sightings.note(place, record).map_err(Error::Scratch)?;
        Ok(place)
    }
}
