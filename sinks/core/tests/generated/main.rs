//! The files that derive from the event table. With `BLESS=1` these tests rewrite them.

mod header;
mod page;

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use fabtrace_sink::event::CHOICES;
use fabtrace_sink::{ChoiceInfo, FieldInfo, FieldType};
use fabtrace_testkit::{repository, run};

const HEADER: &str = "sinks/core/include/fabtrace_sink.h";

fn choice_of(field: &FieldInfo) -> &'static ChoiceInfo {
    let holds = |choice: &&ChoiceInfo| field.ty == FieldType::Choice(choice.values);
    CHOICES.iter().find(holds).expect("the field is a choice")
}

fn check(path: &Path, generated: &str) {
    if env::var_os("BLESS").is_some() {
        fs::write(path, generated).unwrap();
    }
    assert!(
        fs::read_to_string(path).unwrap() == generated,
        "{} has drifted from the event table; run `BLESS=1 cargo test -p fabtrace-sink`",
        path.display()
    );
}

#[test]
fn the_reference_page_is_current() {
    check(&repository().join("docs/events.md"), &page::generate());
}

#[test]
fn the_header_is_current_and_is_c_and_cpp() {
    let path = repository().join(HEADER);
    check(&path, &header::generate());
    for language in [["-xc", "-std=c11"], ["-xc++", "-std=c++11"]] {
        let strict = [
            "-fsyntax-only",
            "-Wall",
            "-Wextra",
            "-Wpedantic",
            "-Wpadded",
        ];
        let output = run(Command::new("cc").args(language).args(strict).arg(&path));
        // Only the table may be padded: in an event that would break the word encoding.
        assert_eq!(output.stderr.matches("warning:").count(), 1, "{output:?}");
    }
}
