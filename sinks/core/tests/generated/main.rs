//! The files that derive from the event table. With `BLESS=1` these tests rewrite them.

mod header;
mod page;

use std::process::Command;

use fabtrace_sink::event::CHOICES;
use fabtrace_sink::{ChoiceInfo, FieldInfo, FieldType};
use fabtrace_testkit::run;
use support::{assert_current, repository};

const HEADER: &str = "sinks/core/include/fabtrace_sink.h";

fn choice_of(field: &FieldInfo) -> &'static ChoiceInfo {
    let holds = |choice: &&ChoiceInfo| field.ty == FieldType::Choice(choice.values);
    CHOICES.iter().find(holds).expect("the field is a choice")
}

#[test]
fn the_reference_page_is_current() {
    assert_current("docs/reference/events.md", &page::generate());
}

#[test]
fn the_header_is_current_and_is_c_and_cpp() {
    assert_current(HEADER, &header::generate());
    let path = repository().join(HEADER);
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
