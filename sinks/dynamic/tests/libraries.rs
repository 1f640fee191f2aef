//! Sink libraries written in C: good, failing, and no sinks at all.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use fabtrace_dispatch::Emitter;
use fabtrace_sink::event::{SendStart, Stall};
use fabtrace_sink::{Event, FieldType, Kind, Value};
use fabtrace_testkit::{Warnings, c_library, context, repository, sample, soon};
use tempfile::TempDir;

/// `probe.c`, built with some macros.
struct Probe {
    dir: TempDir,
    library: PathBuf,
}

impl Probe {
    fn build(flags: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let library = dir.path().join("libprobe.so");
        let out = format!("-DOUT={:?}", dir.path().join("out"));
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/probe.c");
        c_library(&source, &library, &[flags, &[&out]].concat());
        Self { dir, library }
    }

    /// Switches it on and off around `events`, and returns all that it has written.
    fn run(&self, events: impl IntoIterator<Item = Event>) -> String {
        let context = context(&[]);
        let output = fabtrace_dynamic::start(&context, &self.library).unwrap();
        context.hub.attach("probe", output);
        let mut emitter = Emitter::new(&context.hub);
        emitter.set_time(77);
        events.into_iter().for_each(|e| emitter.emit_any(e));
        context.hub.detach("probe", soon());
        fs::read_to_string(self.dir.path().join("out")).unwrap()
    }
}

#[track_caller]
fn refused(library: &Path, says: &str) {
    let error = fabtrace_dynamic::start(&context(&[]), library).err();
    let error = error.expect("it must not start").to_string();
    let named = error.contains(library.to_str().unwrap());
    assert!(named && error.contains(says), "{error}");
}

#[test]
fn c_reads_every_field_of_every_event_through_the_header() {
    let mut checks = String::from("-DIN_RECORD=");
    let kinds = &Kind::ALL[1..];
    for &kind in kinds {
        let member = match kind {
            Kind::Register => "register_",
            _ => kind.info().name,
        };
        let mut types = kind.info().fields.iter().map(|field| field.ty);
        sample(kind).visit(|name, value| {
            let field = format!("r->{member}.{name}");
            let differs = match (value, types.next().unwrap()) {
                (Value::Unsigned(number), _) => format!("{field} != {number}u"),
                (Value::Signed(number), _) => format!("{field} != {number}"),
                (Value::Flag(flag), _) => format!("{field} != {flag}"),
                (_, FieldType::Choice(names)) => format!("{field} != {}", names.len() - 1),
                (Value::Text(text), _) => format!("__builtin_strcmp({field}, {text:?})"),
            };
            let number = kind as u32;
            write!(
                checks,
                "if (r->kind == {number} && {differs}) return {field:?};"
            )
            .unwrap();
        });
    }
    let seen = Probe::build(&[&checks]).run(kinds.iter().copied().map(sample));
    let lines = kinds
        .iter()
        .map(|&k| format!("{} from 1 at 77\n", k as u32));
    assert_eq!(seen, String::from_iter(lines) + "closed\n");
}

#[test]
fn a_sink_built_for_a_later_release_finds_its_new_fields_zero() {
    let header = repository().join("sinks/core/include/fabtrace_sink.h");
    let mut header = fs::read_to_string(header).unwrap();
    let start = header.find("struct fabtrace_send_start {").unwrap();
    let end = start + header[start..].find("};").unwrap();
    header.insert_str(end, "uint64_t added;\nchar note[64];\n");
    let later = tempfile::tempdir().unwrap();
    fs::write(later.path().join("fabtrace_sink.h"), header).unwrap();

    let probe = Probe::build(&[
        &format!("-I{}", later.path().display()),
        "-DIN_RECORD=if (r->kind == FABTRACE_SEND_START && \
         (r->send_start.added || r->send_start.note[0])) return \"stale\"",
    ]);
    // The longer event comes first, so that anything left of it would show.
    let seen = probe.run([sample(Kind::Error), sample(Kind::SendStart)]);
    assert_eq!(seen, "25 from 1 at 77\n6 from 1 at 77\nclosed\n");
}

#[test]
fn a_failure_closes_the_sink_with_one_warning_and_it_can_start_again() {
    let warnings = Warnings::capture();
    let probe = Probe::build(&["-DIN_RECORD=if (r->kind == FABTRACE_STALL) return \"no room\""]);
    let (good, bad) = (SendStart::default().into(), Stall::default().into());
    let once = "6 from 1 at 77\nclosed\n";
    assert_eq!(probe.run([good, bad, bad, good]), once);
    let warning = warnings.only(probe.library.to_str().unwrap());
    assert!(warning.contains("no room"), "{warning}");
    assert_eq!(probe.run([good]), once.repeat(2));
}

#[test]
fn a_library_that_is_no_usable_sink_is_refused_with_the_cause() {
    for (flag, says) in [
        (
            "-DVERSION=2",
            "version 2 of the sink interface, and this release has version 1",
        ),
        ("-Dfabtrace_sink=misnamed", "is not a fabtrace sink"),
        ("-DRECORD=NULL", "has no `record` function"),
        (
            "-DIN_OPEN=return \"no licence\"",
            "did not open: no licence",
        ),
        (
            "-DIN_OPEN=void absent(void); absent()",
            "undefined symbol: absent",
        ),
    ] {
        refused(&Probe::build(&[flag]).library, says);
    }
}

#[test]
fn a_file_that_is_no_library_is_refused_with_the_cause() {
    let probe = Probe::build(&[]);
    let whole = fs::read(&probe.library).unwrap();
    for (bytes, says) in [
        (&b""[..], "file too short"),
        (&[b'#'; 4096], "invalid ELF header"),
        (&whole[..2000], "is cut short"),
    ] {
        fs::write(&probe.library, bytes).unwrap();
        refused(&probe.library, says);
    }
    refused(probe.dir.path(), "Is a directory");
    refused(&probe.dir.path().join("absent.so"), "No such file");
}

#[test]
fn a_library_that_never_opens_is_given_up() {
    let probe = Probe::build(&["-DIN_OPEN=pause()"]);
    refused(&probe.library, "did not open within 5s");
}
