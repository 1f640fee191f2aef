//! The sink's files, read back as records.

use std::fs;
use std::path::{Path, PathBuf};

use fabtrace_dispatch::{Context, Emitter, StartError};
use fabtrace_sink::event::PollGap;
use fabtrace_sink::{Event, Kind, Record, Sink};
use fabtrace_testkit::{Warnings, context, sample, soon};
use fabtrace_timeline::{ReadError, Reader, read};
use tempfile::tempdir;

/// Written by release 0.1.0, from [`samples`] of its 38 kinds.
const FORMAT_1: &[u8] = include_bytes!("format-1.pftrace");

fn in_dir(dir: &Path, max_size: &str) -> Context {
    context(&[
        ("FABTRACE_DIR", dir.to_str().unwrap()),
        ("FABTRACE_PERFETTO_MAX_SIZE", max_size),
    ])
}

fn files(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

fn samples() -> impl Iterator<Item = Record> {
    Kind::ALL.iter().map(|&kind| Record {
        time_ns: 1_800_000_000_000_000_000 + 1000 * kind as u64,
        source: kind as u32 % 3,
        event: sample(kind),
    })
}

/// Starts the sink, emits so many events and stops it. Returns how many it says it dropped.
fn trace(context: &Context, events: u64) -> u64 {
    let output = fabtrace_perfetto::start(context).unwrap();
    context.hub.attach("perfetto", output.clone());
    let mut emitter = Emitter::new(&context.hub);
    (0..events).for_each(|duration_ns| {
        emitter.emit(|| PollGap {
            dev: 0,
            duration_ns,
        })
    });
    context.hub.detach("perfetto", soon());
    output.dropped()
}

#[test]
fn every_event_reads_back_as_it_was_after_a_flush() {
    let dir = tempdir().unwrap();
    let mut sink = fabtrace_perfetto::FileSink::create(&in_dir(dir.path(), "1G")).unwrap();
    samples().for_each(|record| sink.record(&record));
    sink.flush();
    assert_eq!(
        read(&files(dir.path())[0]).unwrap(),
        Vec::from_iter(samples())
    );
}

#[test]
fn format_1_stays_readable() {
    let records: Vec<_> = Reader::new(FORMAT_1).map(Result::unwrap).collect();
    assert_eq!(records.len(), 38);
    for (record, now) in records.iter().zip(samples()) {
        assert_eq!(
            (record.time_ns, record.source, record.event.kind()),
            (now.time_ns, now.source, now.event.kind())
        );
    }
    assert!(
        matches!(records[0].event, Event::Process(p) if p.rank == -3 && p.host.as_str().starts_with("hosthost"))
    );
    assert!(
        matches!(records[6].event, Event::SendStart(send) if send.bytes == 1 << 63 | 1 << 31 | 4)
    );
}

#[test]
fn a_trace_cut_at_any_byte_is_not_called_damaged() {
    for len in 30..FORMAT_1.len() {
        let last = Reader::new(&FORMAT_1[..len]).last();
        assert!(
            matches!(last, None | Some(Err(ReadError::CutShort(_)))),
            "{len}: {last:?}"
        );
    }
}

#[test]
fn each_start_writes_a_new_file() {
    let dir = tempdir().unwrap();
    let context = in_dir(dir.path(), "1G");
    for (suffix, events) in [("", 1), ("-2", 2), ("-3", 3)] {
        assert_eq!(trace(&context, events), 0);
        let records = read(
            dir.path()
                .join(format!("{}{suffix}.pftrace", context.file_stem())),
        )
        .unwrap();
        assert_eq!(
            (records[0].event, records.len() as u64),
            (context.process.into(), 1 + events)
        );
    }
    assert_eq!(files(dir.path()).len(), 3);
}

#[test]
fn at_the_size_cap_it_warns_once_and_counts_the_rest() {
    let (dir, warnings) = (tempdir().unwrap(), Warnings::capture());
    let dropped = trace(&in_dir(dir.path(), "64K"), 10_000);
    let path = &files(dir.path())[0];
    assert!((56 << 10..=64 << 10).contains(&fs::metadata(path).unwrap().len()));
    let records: Vec<_> = Reader::open(path).unwrap().map(Result::unwrap).collect();
    let [_process, kept @ .., last] = &records[..] else {
        panic!("too few records")
    };
    assert!(matches!(last.event, Event::Dropped(last) if last.count == dropped));
    assert_eq!(kept.len() as u64 + dropped, 10_000);
    assert!(
        warnings
            .only(path.to_str().unwrap())
            .contains("FABTRACE_PERFETTO_MAX_SIZE")
    );
}

#[test]
fn a_folder_that_cannot_be_made_is_named_with_the_remedy() {
    let Err(StartError::Failed { cause, remedy }) =
        fabtrace_perfetto::start(&in_dir(Path::new("/dev/null/x"), "1G"))
    else {
        panic!("it started");
    };
    assert!(cause.contains("/dev/null/x") && remedy.contains("FABTRACE_DIR"));
}
