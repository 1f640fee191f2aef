//! The second reading: draws each process in turn. Viewers sort by time themselves.

use std::io::Write;
use std::time::Duration;

use fabtrace_clocks::Alignment;
use fabtrace_sink::event::Process;
use fabtrace_sink::{Event, Record};
use fabtrace_timeline::{Canvas, Encoder, Finding, Options, Tally, Timeline};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use crate::chrome::Chrome;
use crate::input::{self, Contents};
use crate::merge::{Merge, Records};
use crate::select::Filter;
use crate::survey::{Member, Part};
use crate::{Error, Job, Progress, REPORT_EVERY, Selection};

const CHUNK: usize = 256 << 10;
/// Above every pid of Linux. A process whose pid another host has too is numbered from here.
const SPARE_PIDS: u32 = 10_000_000;
/// A kernel or an operation may have begun this long before the first record.
const JSON_LEAD_NS: u64 = 1_000_000_000;

/// The kind of file to write.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// Perfetto's own.
    Perfetto,
    /// Chrome's JSON.
    Chrome,
}

/// What a timeline holds.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Summary {
    /// Its processes, by rank.
    pub processes: Vec<ProcessSummary>,
    /// How many messages still arrive before they leave, with the clocks aligned.
    pub early_receives: u64,
    /// What could not be read, and other things that a reader should know.
    pub notes: Vec<String>,
}

/// What a timeline holds of one process.
#[derive(Debug, Clone, Serialize)]
pub struct ProcessSummary {
    /// The id of its job.
    pub job_id: Option<String>,
    /// Its rank, if it has exactly one.
    pub rank: Option<i32>,
    /// Its host.
    pub host: String,
    /// Its process id.
    pub pid: u32,
    /// How many `send` slices.
    pub sends: u64,
    /// How many `recv` slices.
    pub receives: u64,
    /// How many collectives and P2p operations.
    pub operations: u64,
    /// How many slices never ended.
    pub unfinished: u64,
    /// How many events its sinks dropped.
    pub dropped: u64,
    /// How its clock was corrected.
    pub clock: Alignment,
}

/// A canvas that gathers the bytes of a file.
trait Sheet: Canvas {
    fn bytes(&self) -> &[u8];
    fn clear(&mut self);

    fn write_to(&mut self, out: &mut dyn Write) -> Result<(), Error> {
        out.write_all(self.bytes()).map_err(Error::Write)?;
        self.clear();
        Ok(())
    }
}

impl Sheet for Encoder {
    fn bytes(&self) -> &[u8] {
        self.bytes()
    }

    fn clear(&mut self) {
        self.clear();
    }
}

impl Sheet for Chrome {
    fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    fn clear(&mut self) {
        self.bytes.clear();
    }
}

impl Job {
    /// Writes the selected part of the job as one timeline.
    pub fn write(
        &self,
        selection: &Selection,
        format: Format,
        out: &mut dyn Write,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Summary, Error> {
        let members: Vec<_> = self
            .members
            .iter()
            .filter(|member| selection.wants(member))
            .collect();
        let total = members
            .iter()
            .flat_map(|member| &member.parts)
            .map(|part| part.records)
            .sum();
        let mut writer = Writer {
            job: self,
            selection,
            origin_ns: self.origin_ns(selection),
            ranks: self
                .members
                .iter()
                .map(|member| (member.process.process, member.rank()))
                .collect(),
            out,
            progress,
            state: Progress {
                stage: "writing",
                done: 0,
                total,
            },
            summary: Summary {
                early_receives: self.early_receives,
                notes: self.notes.clone(),
                ..Summary::default()
            },
        };
        let is_twice = |[a, b]: &[&Member; 2]| a.rank() >= 0 && a.rank() == b.rank();
        if members.array_windows().any(is_twice) {
            let note = "some ranks appear twice, so these are the files of several jobs or runs";
            writer.summary.notes.push(note.into());
        }
        match format {
            Format::Perfetto => writer.draw_all(&members, Encoder::merged())?,
            Format::Chrome => {
                writer.draw_all(
                    &members,
                    Chrome::new(writer.origin_ns.saturating_sub(JSON_LEAD_NS)),
                )?;
                writer.out.write_all(Chrome::FOOTER).map_err(Error::Write)?;
            }
        }
        writer.out.flush().map_err(Error::Write)?;
        Ok(writer.summary)
    }
}

struct Writer<'a> {
    job: &'a Job,
    selection: &'a Selection,
    origin_ns: u64,
    /// By `process` id.
    ranks: FxHashMap<u64, i32>,
    out: &'a mut dyn Write,
    progress: &'a mut dyn FnMut(Progress),
    state: Progress,
    summary: Summary,
}

impl Writer<'_> {
    fn draw_all(&mut self, members: &[&Member], mut sheet: impl Sheet) -> Result<(), Error> {
        let mut pids = FxHashSet::default();
        let last_rank = members.iter().map(|member| member.rank()).max();
        let digits = last_rank.unwrap_or_default().to_string().len();
        let is_culprit = |member: &Member, finding: &crate::Finding| {
            let Process { host, pid, .. } = member.process;
            finding.culprit == Some((host.to_string(), pid))
        };
        for (number, member) in (1..).zip(members) {
            // A finding that blames none of them goes by the times of the first.
            let findings = self.job.findings.iter().filter(|finding| {
                let blamed = members.iter().position(|it| is_culprit(it, finding));
                blamed.unwrap_or(0) + 1 == number as usize
            });
            let is_blamed = (self.job.findings.iter()).any(|it| is_culprit(member, it));
            let findings = Vec::from_iter(findings.map(|finding| Finding {
                // The names of slices are interned by address. There are only a few of these.
                summary: finding.summary.clone().leak(),
                evidence: &finding.evidence,
                is_stop: finding.is_stop,
            }));
            let (Process { pid, host, .. }, clock) = (member.process, member.clock.alignment());
            let mut process = Process {
                rank: member.rank(),
                ..member.process
            };
            let mut label = match clock.error_ns {
                Some(0) => "reference clock".to_owned(),
                Some(error_ns) => format!("clock within {:.1?}", Duration::from_nanos(error_ns)),
                None => "clock not aligned".to_owned(),
            };
            if pid == 0 || !pids.insert(pid) {
                process.pid = SPARE_PIDS + number;
                label = format!("pid {pid}, {label}");
            }
            let name = match process.rank {
                rank @ 0.. => format!("rank {rank:0digits$}"),
                _ => format!("{host} {pid}"),
            };
            let options = Options {
                overview: Some(name + if is_blamed { " (culprit)" } else { "" }),
                first_track: u64::from(number) << 32,
                label,
                arrows: true,
            };
            let timeline = Timeline::new(&mut sheet, process, options);
            let tally = self.draw(member, timeline, &findings)?;
            let Tally {
                sends,
                receives,
                operations,
                unfinished,
                dropped,
            } = tally;
            let (rank, host) = (
                Some(process.rank).filter(|&rank| rank >= 0),
                host.to_string(),
            );
            self.summary.processes.push(ProcessSummary {
                job_id: Some(process.job.to_string())
                    .filter(|id| !["", "none"].contains(&id.as_str())),
                rank,
                host,
                pid,
                sends,
                receives,
                operations,
                unfinished,
                dropped,
                clock,
            });
        }
        sheet.write_to(self.out)
    }

    fn draw(
        &mut self,
        member: &Member,
        mut timeline: Timeline<&mut impl Sheet>,
        findings: &[Finding<'_>],
    ) -> Result<Tally, Error> {
        let mut end_ns = 0;
        let mut filter = Filter::new(self.selection, self.origin_ns);
        for (parts, until_ns) in stretches(&member.parts) {
            let mut files: Vec<_> = parts
                .iter()
                .filter_map(|&part| Some((part, self.open(part)?)))
                .collect();
            let records = files
                .iter_mut()
                .map(|(part, contents)| records_of(member, part, contents));
            for mut record in Merge::new(records.collect()) {
                self.restate(member, &mut record);
                filter.offer(&record, &mut |record| timeline.record(record));
                if timeline.canvas().bytes().len() >= CHUNK {
                    timeline.canvas().write_to(self.out)?;
                }
                self.state.done += 1;
                if self.state.done.is_multiple_of(REPORT_EVERY) {
                    (self.progress)(self.state);
                }
            }
            // Whatever is open ended unseen, if it ended before the next stretch.
            end_ns = filter.finish(member.clock.correct(until_ns), &mut |record| {
                timeline.record(record)
            });
            timeline.close_open(end_ns);
        }
        timeline.finish_overview(end_ns, findings);
        Ok(timeline.tally())
    }

    fn open(&mut self, part: Part) -> Option<Contents> {
        let input = &self.job.inputs[part.input];
        let note = |flaw| {
            self.summary
                .notes
                .push(format!("{}: {flaw}", input.path.display()))
        };
        input.open().map_err(note).ok()
    }

    /// Puts a record in the terms of the whole job.
    fn restate(&self, member: &Member, record: &mut Record) {
        member.correct(record);
        // The sources are in one order now, so they can share their counters.
        record.source = 0;
        match &mut record.event {
            Event::CommOpen(open) => {
                let name = self.job.comm_names.get(&open.comm);
                open.name = name.map_or(open.name, |name| name.as_str().into());
            }
            Event::ConnOpen(open) if open.peer_rank < 0 => {
                open.peer_rank = self.ranks.get(&open.peer_process).copied().unwrap_or(-1);
            }
            _ => {}
        }
    }
}

/// Groups parts that overlap in time, in order, each group with the time of its end.
fn stretches(parts: &[Part]) -> Vec<(Vec<Part>, u64)> {
    let mut parts = parts.to_vec();
    parts.sort_by_key(|part| part.from_ns);
    let mut stretches: Vec<(Vec<Part>, u64)> = Vec::new();
    for part in parts {
        match stretches.last_mut() {
            Some((group, until_ns)) if part.from_ns <= *until_ns => {
                group.push(part);
                *until_ns = part.until_ns.max(*until_ns);
            }
            _ => stretches.push((vec![part], part.until_ns)),
        }
    }
    stretches
}

/// The member's records in one file. The survey has noted why they stop, if they stop early.
pub(crate) fn records_of<'a>(
    member: &Member,
    part: &Part,
    contents: &'a mut Contents,
) -> Records<'a> {
    let process = member.process.process;
    match contents {
        Contents::Recording(recording) => Box::new(input::records(recording)),
        Contents::Trace(reader) => {
            let all = std::iter::from_fn(|| Some((reader.next()?.ok()?, reader.process())));
            let own = all.filter_map(move |(record, owner)| (owner == process).then_some(record));
            Box::new(own.take(part.records as usize))
        }
    }
}
