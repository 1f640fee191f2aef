//! Spells an event as a line of text.
//!
//! The line is the one that `tracing_subscriber::fmt` would write. A busy job has a million events
//! a second, which is more than `core::fmt` can spell on one thread.

use std::fmt;
use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

use tracing::Event;
use tracing::field::{Field, Visit};

const NS_PER_SECOND: u64 = 1_000_000_000;

/// Spells times, and keeps the part that changes once a second.
#[derive(Default)]
pub(crate) struct Stamp {
    second: Option<u64>,
    spelled: String,
}

impl Stamp {
    fn write(&mut self, line: &mut Vec<u8>, time_ns: u64) {
        let second = time_ns / NS_PER_SECOND;
        if self.second.replace(second) != Some(second) {
            let time = UNIX_EPOCH + Duration::from_secs(second);
            self.spelled = humantime::format_rfc3339_seconds(time).to_string();
            self.spelled.pop();
        }
        // The leading 1 keeps the zeros that follow it.
        let mut digits = itoa::Buffer::new();
        let fraction = &digits.format(NS_PER_SECOND + time_ns % NS_PER_SECOND)[1..];
        push(line, [&self.spelled, ".", fraction, "Z"]);
    }
}

/// Appends the line for `event` to `text`.
pub(crate) fn write(text: &mut Vec<u8>, stamp: &mut Stamp, time_ns: u64, event: &Event<'_>) {
    stamp.write(text, time_ns);
    let (level, target) = (event.metadata().level().as_str(), event.metadata().target());
    let padding = if level.len() < 5 { "  " } else { " " };
    push(text, [padding, level, " ", target, ":"]);
    event.record(&mut Pairs(text));
    text.push(b'\n');
}

#[inline(always)]
fn push<const N: usize>(line: &mut Vec<u8>, parts: [&str; N]) {
    for part in parts {
        line.extend_from_slice(part.as_bytes());
    }
}

struct Pairs<'a>(&'a mut Vec<u8>);

impl Visit for Pairs<'_> {
    fn record_u64(&mut self, field: &Field, value: u64) {
        let mut digits = itoa::Buffer::new();
        push(self.0, [" ", field.name(), "=", digits.format(value)]);
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        if (value.bytes()).all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
            push(self.0, [" ", field.name(), "=\"", value, "\""]);
        } else {
            self.record_debug(field, &value);
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        write!(self.0, " {field}={value:?}").expect("a vector takes any bytes");
    }
}
