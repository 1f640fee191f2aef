//! Finds traces and recorder files, and reads both kinds alike.

use std::path::{Path, PathBuf};
use std::{fs, io};

use fabtrace_records::{Liveness, Outage, Recording};
use fabtrace_sink::event::{Direction, RailRestored, RecvStart, SendStart};
use fabtrace_sink::{Event, Record};
use fabtrace_timeline::{ReadError, Reader};
use rustc_hash::FxHashSet;

use crate::Error;

const TRACE_EXTENSION: &str = "pftrace";

/// A file that may hold records.
#[derive(Debug)]
pub(crate) struct Input {
    pub(crate) path: PathBuf,
    pub(crate) size: u64,
}

/// The files that `paths` name, and the traces and recorder files in the folders that they name.
pub(crate) fn find(paths: &[PathBuf]) -> Result<Vec<Input>, Error> {
    let mut inputs = Vec::new();
    for path in paths {
        let unreadable = |error| Error::Read(path.clone(), error);
        let metadata = fs::metadata(path).map_err(unreadable)?;
        if !metadata.is_dir() && !metadata.is_file() {
            let why = "it is not a regular file, and each input is read twice";
            return Err(unreadable(io::Error::other(why)));
        }
        if metadata.is_file() {
            inputs.push(Input {
                path: path.clone(),
                size: metadata.len(),
            });
            continue;
        }
        for entry in fs::read_dir(path).map_err(unreadable)? {
            let path = entry.map_err(unreadable)?.path();
            if (is_recording(&path) || has_extension(&path, TRACE_EXTENSION))
                && let Ok(metadata) = fs::metadata(&path)
                && metadata.is_file()
            {
                inputs.push(Input {
                    path,
                    size: metadata.len(),
                });
            }
        }
    }
    inputs.sort_by(|a, b| a.path.cmp(&b.path));
    inputs.dedup_by(|a, b| a.path == b.path);
    Ok(inputs)
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found == extension)
}

fn is_recording(path: &Path) -> bool {
    has_extension(path, fabtrace_records::EXTENSION)
}

/// An open file.
pub(crate) enum Contents {
    Trace(Reader),
    Recording(Box<Recording>),
}

impl Input {
    /// Opens the file, or says why it cannot be.
    pub(crate) fn open(&self) -> Result<Contents, String> {
        if is_recording(&self.path) {
            let recording = Recording::load(&self.path).map_err(|error| error.to_string())?;
            Ok(Contents::Recording(Box::new(recording)))
        } else {
            Reader::open(&self.path)
                .map(Contents::Trace)
                .map_err(|error| error.to_string())
        }
    }
}

/// What is wrong with a trace, if it is worth a word. An earlier export's output is not.
pub(crate) fn flaw(error: &ReadError) -> Option<String> {
    (!matches!(error, ReadError::Merged)).then(|| error.to_string())
}

/// The last moment at which a recording shows how its process was.
pub(crate) fn known_until(recording: &Recording) -> u64 {
    match recording.moment.liveness {
        Liveness::Running | Liveness::Stopped => recording.moment.taken_ns(),
        Liveness::Dead | Liveness::Exited | Liveness::Unknown => recording.moment.heartbeat_ns,
    }
}

/// The events of a recording's ring, and among them those that only its tables still know of.
pub(crate) fn records(recording: &Recording) -> impl Iterator<Item = Record> + '_ {
    let mut ring = recording.records.iter().peekable();
    let mut tables = from_tables(recording).into_iter().peekable();
    std::iter::from_fn(move || match (tables.peek(), ring.peek()) {
        (Some(table), Some(next)) if table.time_ns > next.time_ns => ring.next(),
        _ => tables.next().or_else(|| ring.next()),
    })
}

/// The latest loss and share of each rail, unless the ring still holds them.
fn overwritten_detours(recording: &Recording) -> Vec<(u64, Event)> {
    let changes = recording.weightings.iter().map(|it| it.latest);
    let mut events = Vec::from_iter(changes.map(|it| (it.time_ns, it.event.into())));
    for Outage { lost, ended, .. } in &recording.outages {
        events.push((lost.time_ns, lost.event.into()));
        events.extend(ended.map(|ended| {
            let restored = RailRestored {
                link: lost.event.link,
                dev: lost.event.dev,
                rail: lost.event.rail,
                duration_ns: ended.time_ns.saturating_sub(lost.time_ns),
                outcome: ended.event,
            };
            (ended.time_ns, restored.into())
        }));
    }
    let key = |time_ns: u64, event: &Event| match *event {
        Event::RailLost(e) => Some((time_ns, event.kind(), e.link, e.rail)),
        Event::RailRestored(e) => Some((time_ns, event.kind(), e.link, e.rail)),
        Event::RailReweighted(e) => Some((time_ns, event.kind(), e.link, e.rail)),
        _ => None,
    };
    if !events.is_empty() {
        let ring = recording.records.iter();
        let held = FxHashSet::from_iter(ring.filter_map(|it| key(it.time_ns, &it.event)));
        events.retain(|(time_ns, event)| key(*time_ns, event).is_none_or(|it| !held.contains(&it)));
    }
    events
}

/// In order of time. A start that the ring holds too does no harm.
fn from_tables(recording: &Recording) -> Vec<Record> {
    let mut events: Vec<(u64, Event)> = vec![(0, recording.process.into())];
    events.extend(recording.rails.iter().map(|&rail| (0, rail.into())));
    events.extend(
        recording
            .connections
            .iter()
            .map(|end| (end.opened_ns, end.open.into())),
    );
    events.extend(
        recording
            .communicators
            .iter()
            .map(|comm| (comm.opened_ns, comm.open.into())),
    );
    events.extend(
        recording
            .operations
            .iter()
            .map(|op| (op.time_ns, op.event.into())),
    );
    events.extend(overwritten_detours(recording));
    events.extend(recording.requests.iter().map(|request| {
        let (conn, msg, op, bytes) = (request.conn, request.msg, request.op, request.bytes);
        let event = match request.direction {
            Direction::Recv => RecvStart {
                conn,
                msg,
                op,
                bytes,
            }
            .into(),
            _ => SendStart {
                conn,
                msg,
                op,
                bytes,
            }
            .into(),
        };
        (request.started_ns, event)
    }));
    let errors = recording
        .errors
        .iter()
        .map(|error| (error.time_ns, error.event.into()));
    let stalls = recording
        .stalls
        .iter()
        .map(|stall| (stall.time_ns, stall.event.into()));
    let mut alerts: Vec<(u64, Event)> = errors.chain(stalls).collect();
    for record in recording.records.iter() {
        if matches!(record.event, Event::Error(_) | Event::Stall(_)) {
            alerts.retain(|alert| *alert != (record.time_ns, record.event));
        }
    }
    events.append(&mut alerts);
    events.sort_by_key(|&(time_ns, _)| time_ns);
    events
        .into_iter()
        .map(|(time_ns, event)| Record {
            time_ns,
            source: 0,
            event,
        })
        .collect()
}
