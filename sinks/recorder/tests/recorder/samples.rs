//! Files of each format version. Every later release must read them alike.

use fabtrace_records::{Liveness, Reason, Recording};
use fabtrace_sink::event::{Func, Sign};
use fabtrace_sink::{Event, Record};
use miniz_oxide::inflate::decompress_to_vec_zlib;

use crate::damage::load;
use crate::script::{OK, event, record, troubled_rank};

pub(crate) const DUMP: &[u8] = include_bytes!("../samples/dump-v1.ftrec");
const DUMP_OF_LIVE_2: &[u8] = include_bytes!("../samples/dump-v1-paces.ftrec");
const MS: u64 = 1_000_000;

pub(crate) fn live() -> Vec<u8> {
    decompress_to_vec_zlib(include_bytes!("../samples/live-v1.ftrec.zlib")).unwrap()
}

pub(crate) fn live_2() -> Vec<u8> {
    decompress_to_vec_zlib(include_bytes!("../samples/live-v2.ftrec.zlib")).unwrap()
}

#[test]
fn version_1_is_still_read() {
    let expected = record(troubled_rank());
    let (live, dump) = (load(&live()).unwrap(), load(DUMP).unwrap());
    assert_eq!(
        (live.moment.liveness, dump.moment.liveness),
        (Liveness::Unknown, Liveness::Running)
    );
    assert_eq!(dump.moment.reason, Reason::Error);
    for mut sample in [live, dump] {
        let (process, moment) = (sample.process, sample.moment);
        assert_eq!(
            (process.host.as_str(), process.pid, process.rank),
            ("node-7", 4242, 3)
        );
        assert_eq!((moment.errors, moment.stalls), (1, 1));
        assert_eq!(
            sample.settings[0],
            ("FABTRACE_SINKS".into(), "recorder".into())
        );
        (sample.process, sample.moment, sample.settings) =
            (expected.process, expected.moment, vec![]);
        assert_eq!(sample, expected);
    }
}

/// What version 2 added, after [`troubled_rank`]: 40 collectives with a rest before each, one more
/// that has begun, and a call that is stuck. The samples hold these, so they never change.
fn training_rank() -> Vec<(u64, Event)> {
    let (comm, rank, func, sign) = (9, 3, Func::AllGather, Sign::Kernel);
    let mut events = Vec::from_iter((10..).step_by(10).zip(troubled_rank()));
    for seq in 0..=40 {
        let (op, start_ns) = (100 + seq, (seq + 1) * 100 * MS);
        let (begin_ns, end_ns) = (start_ns + 10 * MS, start_ns + 40 * MS);
        let start = event!(OpStart {
            op,
            comm,
            rank,
            func,
            seq,
            count: 8,
            bytes: 32,
            launch: seq + 1,
            numbered: true
        });
        events.extend([
            (start_ns, start),
            (begin_ns, event!(OpBegin { op, begin_ns, sign })),
        ]);
        let end = event!(OpComplete {
            op,
            comm,
            rank,
            func,
            seq,
            start_ns,
            active_ns: begin_ns,
            end_ns,
            children: 1,
            outcome: OK
        });
        events.extend((seq < 40).then_some((end_ns, end)));
    }
    events.push((
        4200 * MS,
        event!(CallStall {
            comm,
            rank,
            func,
            count: 16,
            age_ns: 50 * MS
        }),
    ));
    events
}

/// It is from a rank of `fabtrace demo` in a small `/dev/shm`, and its area is long gone.
#[test]
fn a_file_that_names_an_area_and_holds_only_tables_is_still_read() {
    let packed = include_bytes!("../samples/live-v2-tables.ftrec.zlib");
    let sample = load(&decompress_to_vec_zlib(packed).unwrap()).unwrap();
    assert_eq!(sample.process.host.as_str(), "node-7");
    assert_eq!((sample.records.len(), &sample.gaps[..]), (0, &[][..]));
    assert_eq!(sample.moment.overwritten_ns, sample.moment.heartbeat_ns);
    assert_eq!(sample.latest[0].event.func, Func::AllReduce);
    assert_eq!(sample.connections.len(), 2);
}

#[test]
fn version_2_is_still_read() {
    let timed = |(time_ns, event)| Record {
        time_ns,
        source: 1,
        event,
    };
    let expected = Recording::from_records(training_rank().into_iter().map(timed));
    for sample in [load(&live_2()).unwrap(), load(DUMP_OF_LIVE_2).unwrap()] {
        assert_eq!((sample.process.ranks, &sample.gaps[..]), (4, &[][..]));
        let pace = sample.paces.last().unwrap().event;
        assert_eq!(
            (pace.operations, pace.cpu_ns, pace.gpu_ns),
            (41, 40 * 60 * MS, 40 * 10 * MS)
        );
        assert_eq!((sample.begun[0].op, sample.calls[0].event.count), (140, 16));
        assert!(sample.communicators[0].digests.iter().any(Option::is_some));
        assert_eq!(sample.communicators, expected.communicators);
        assert_eq!(sample.operations, expected.operations);
        assert_eq!(sample.requests, expected.requests);
        assert_eq!(sample.records, expected.records);
    }
}
