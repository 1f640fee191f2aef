//! A disk that fills and is freed. The limit on file size is the process's, so this test is alone.

use fabtrace_dispatch::Emitter;
use fabtrace_sink::event::SendStart;
use fabtrace_testkit::{Warnings, context, soon};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[test]
fn a_full_disk_costs_one_warning_and_counted_drops() {
    let warnings = Warnings::capture();
    let dir = tempfile::tempdir().unwrap();
    let context = context(&[
        ("FABTRACE_DIR", dir.path().to_str().unwrap()),
        ("FABTRACE_LOG_FORMAT", "json"),
        ("FABTRACE_LOG_FILTER", "send"),
    ]);
    let hub = &context.hub;
    hub.attach("log", fabtrace_log::start(&context).unwrap());
    let mut emitter = Emitter::new(hub);
    let mut send = |count| {
        (0..count).for_each(|_| emitter.emit(SendStart::default));
        hub.flush(soon());
    };

    let unlimited = getrlimit(Resource::Fsize);
    let current = Some(100_000);
    setrlimit(
        Resource::Fsize,
        Rlimit {
            current,
            ..unlimited
        },
    )
    .unwrap();
    (0..4).for_each(|_| send(1000));
    setrlimit(Resource::Fsize, unlimited).unwrap();
    send(1);

    let path = dir.path().join(format!("{}.jsonl", context.file_stem()));
    let (mut written, mut reported) = (0, 0);
    for line in std::fs::read_to_string(path).unwrap().lines() {
        let line: serde_json::Value = serde_json::from_str(line).expect("lines are whole");
        match line["count"].as_u64() {
            Some(count) => reported += count,
            None => written += 1,
        }
    }
    assert!(written > 1 && reported > 3000, "{written} and {reported}");
    assert_eq!(written + reported, 4001);
    assert_eq!(hub.sinks(), [("log".to_owned(), reported)]);
    assert!(warnings.only("log sink").contains("File too large"));
}
