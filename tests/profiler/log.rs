//! One process's JSON lines, as events again.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use fabtrace_sink::{Event, FieldType, Kind};
use serde_json::Value;

pub(crate) struct Log {
    pub(crate) version: u32,
    pub(crate) pid: u32,
    pub(crate) events: Vec<Event>,
}

/// The events of one kind, in order.
macro_rules! all {
    ($log:expr, $kind:ident) => {
        Vec::from_iter($log.events.iter().filter_map(|event| match event {
            fabtrace_sink::Event::$kind(event) => Some(*event),
            _ => None,
        }))
    };
}
pub(crate) use all;

impl Log {
    /// The whole lines that have been written so far.
    pub(crate) fn read(dir: &Path, pid: u32, version: u32) -> Self {
        let mut text = String::new();
        for file in fs::read_dir(dir).into_iter().flatten().flatten() {
            let name = file.file_name().into_string().unwrap();
            if name.rsplit('-').nth(1) == Some(&pid.to_string()) {
                text = fs::read_to_string(file.path()).unwrap();
            }
        }
        let lines = text.split_inclusive('\n').filter(|l| l.ends_with('\n'));
        Self {
            version,
            pid,
            events: lines.map(parse).collect(),
        }
    }

    /// The place of the first event that `matches`.
    pub(crate) fn place(&self, matches: impl Fn(&Event) -> bool) -> usize {
        self.events.iter().position(matches).unwrap()
    }

    /// What holds for any timeline: each thing starts once and ends once, and its times are set.
    pub(crate) fn assert_whole(&self) {
        let (mut seen, mut open) = (HashSet::new(), HashSet::new());
        for event in &self.events {
            let started = match *event {
                Event::OpStart(start) => start.op,
                Event::CallStart(start) => start.span,
                Event::ProxyOpStart(start) => start.span,
                Event::ProxyStepStart(start) => start.span,
                Event::NetPluginStart(start) => start.span,
                Event::SpanComplete(end) => {
                    assert!(open.remove(&end.span), "{end:?}");
                    continue;
                }
                Event::OpComplete(end) => {
                    assert!(open.remove(&end.op), "{end:?}");
                    let times = [1, end.start_ns, end.active_ns, end.end_ns];
                    assert!(times.is_sorted(), "{end:?}");
                    assert!(end.gpu_wait_ns <= end.end_ns - end.active_ns, "{end:?}");
                    continue;
                }
                Event::KernelChannel(run) => {
                    assert!([1, run.start_ns, run.end_ns].is_sorted(), "{run:?}");
                    assert_eq!(run.end_ns - run.start_ns, run.gpu_end_ns - run.gpu_start_ns);
                    continue;
                }
                Event::Dropped(dropped) => panic!("{dropped:?}"),
                _ => continue,
            };
            assert!(started != 0 && seen.insert(started), "{event:?}");
            open.insert(started);
        }
        assert_eq!(open, HashSet::new(), "these never ended");
    }
}

fn parse(line: &str) -> Event {
    let line: Value = serde_json::from_str(line).unwrap();
    let is_named = |kind: &&Kind| line["target"] == kind.info().name;
    let kind = *Kind::ALL.iter().find(is_named).unwrap();
    let mut words = Vec::new();
    for field in kind.info().fields {
        let value = &line[field.name];
        match field.ty {
            FieldType::Unsigned => words.push(value.as_u64().unwrap()),
            FieldType::Signed => words.push(value.as_i64().unwrap().cast_unsigned()),
            FieldType::Flag => words.push(value.as_bool().unwrap().into()),
            FieldType::Choice(names) => {
                words.push(names.iter().position(|name| value == name).unwrap() as u64);
            }
            FieldType::Text(size) => {
                let mut text = value.as_str().unwrap().as_bytes().to_vec();
                text.resize(size, 0);
                words.extend(text.as_chunks().0.iter().map(|&b| u64::from_le_bytes(b)));
            }
        }
    }
    Event::decode(kind, &words)
}
