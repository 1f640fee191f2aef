//! The log sink, from an emitter to the lines in its file.

use std::fs;
use std::path::PathBuf;

use fabtrace_dispatch::{Context, Emitter, StartError};
use fabtrace_sink::event::{CommClose, Error, Outcome, Path, SendComplete, SendStart};
use fabtrace_sink::{Kind, Value};
use fabtrace_testkit::{Warnings, context, sample, soon};
use serde_json::json;
use tempfile::TempDir;

struct Log {
    dir: TempDir,
    context: Context,
    emitter: Emitter,
}

impl Log {
    fn new(format: &str, filter: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let context = context(&[
            ("FABTRACE_DIR", dir.path().to_str().unwrap()),
            ("FABTRACE_LOG_FORMAT", format),
            ("FABTRACE_LOG_FILTER", filter),
        ]);
        let emitter = Emitter::new(&context.hub);
        Self {
            dir,
            context,
            emitter,
        }
    }

    fn start(&self) {
        let output = fabtrace_log::start(&self.context).unwrap();
        self.context.hub.attach("log", output);
    }

    fn path(&self, extension: &str) -> PathBuf {
        let name = format!("{}.{extension}", self.context.file_stem());
        self.dir.path().join(name)
    }

    fn stop(&self, extension: &str) -> String {
        assert_eq!(self.context.hub.detach("log", soon()), Some(0));
        fs::read_to_string(self.path(extension)).unwrap()
    }

    fn wanted(&self) -> Vec<&str> {
        let kinds = Kind::ALL.iter().filter(|&&kind| self.emitter.wants(kind));
        kinds.map(|kind| kind.info().name).collect()
    }
}

#[test]
fn a_text_line_has_the_time_of_its_event_and_every_field() {
    let mut log = Log::new("text", "send_complete,error,comm_close");
    log.start();
    log.emitter.set_time(1_700_000_000_000_000_042);
    log.emitter.emit(|| SendComplete {
        conn: 7,
        msg: 3,
        op: 0,
        bytes: 4096,
        path: Path::Eager,
        outcome: Outcome::Ok,
    });
    log.emitter.emit(|| Error {
        message: "two\nlines \x1b[31m".into(),
        ..Error::default()
    });
    log.emitter.set_time(1_700_000_061_999_999_999);
    log.emitter.emit(|| CommClose { comm: 5, rank: -1 });
    assert_eq!(
        log.stop("log"),
        r#"2023-11-14T22:13:20.000000042Z DEBUG send_complete: source=1 conn=7 msg=3 op=0 bytes=4096 path="eager" outcome="ok"
2023-11-14T22:13:20.000000042Z ERROR error: source=1 conn=0 direction="unknown" dev=0 rail=0 fault="unknown" message="two\nlines \u{1b}[31m" peer_process=0 peer_pid=0 peer_rank=0 peer_host=""
2023-11-14T22:14:21.999999999Z  INFO comm_close: source=1 comm=5 rank=-1
"#
    );
}

#[test]
fn every_event_is_a_json_object_with_typed_fields() {
    let mut log = Log::new("json", "trace");
    log.start();
    for &kind in Kind::ALL {
        log.emitter.emit_any(sample(kind));
    }
    let text = log.stop("jsonl");
    let lines = text.lines().map(|line| serde_json::from_str(line).unwrap());
    let lines: Vec<serde_json::Value> = lines.collect();
    assert_eq!(lines.len(), 1 + Kind::ALL.len());
    assert_eq!(lines[0]["pid"], std::process::id());
    for (line, &kind) in lines[1..].iter().zip(Kind::ALL) {
        assert_eq!(line["target"], kind.info().name);
        assert_eq!(
            line.as_object().unwrap().len(),
            4 + kind.info().fields.len()
        );
        sample(kind).visit(|name, value| {
            let value = match value {
                Value::Unsigned(number) => json!(number),
                Value::Signed(number) => json!(number),
                Value::Flag(flag) => json!(flag),
                Value::Text(text) => json!(text),
            };
            assert_eq!(line[name], value, "{name} in {line}");
        });
    }
}

#[test]
fn the_filter_narrows_what_is_emitted() {
    for (filter, wanted) in [
        ("warn", "stall error dropped rail_lost"),
        (
            " WARN, Send ,",
            "send_start send_complete stall error dropped rail_lost",
        ),
        ("recv=debug,recv_start=off", "recv_complete dropped"),
        ("[{age_ns}]", "stall dropped call_stall"),
    ] {
        let log = Log::new("text", filter);
        log.start();
        assert_eq!(log.wanted().join(" "), wanted, "{filter}");
    }
    let off = fabtrace_log::start(&Log::new("text", "off").context);
    assert!(matches!(off, Err(StartError::Unneeded(_))));
}

#[test]
fn a_wrong_filter_warns_and_logs_everything() {
    for (filter, says) in [
        ("info,sedn_start", "did you mean send_start?"),
        ("send=loud", "error parsing level"),
    ] {
        let log = Log::new("text", filter);
        let warnings = Warnings::capture();
        log.start();
        assert!(warnings.only(filter).contains(says));
        assert_eq!(log.wanted().len(), Kind::ALL.len());
    }
}

#[test]
fn a_second_start_appends() {
    let mut log = Log::new("text", "send_start");
    for lines in 1..=2 {
        log.start();
        log.emitter.emit(SendStart::default);
        assert_eq!(log.stop("log").lines().count(), lines);
    }
}

#[test]
fn an_unwritable_folder_is_named_with_the_remedy() {
    let error = fabtrace_log::start(&context(&[("FABTRACE_DIR", "/dev/null/logs")]));
    let error = error.err().unwrap().to_string();
    assert!(error.contains("/dev/null/logs") && error.contains("set FABTRACE_DIR"));
}
