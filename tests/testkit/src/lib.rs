//! What the tests of the sinks share: sample events, captured warnings, and the real readers.

mod every_sink;
pub mod lttng;
pub mod nvtx;
mod tools;
mod warnings;

use std::time::Instant;

use fabtrace_dispatch::Context;
use fabtrace_settings::Loaded;
use fabtrace_sink::{Event, FieldType, Kind};

pub use every_sink::EverySink;
pub use support::repository;
pub use tools::{c_library, example_sinks, own_process, run};
pub use warnings::Warnings;

/// A process with these settings and no others.
pub fn context(variables: &[(&str, &str)]) -> Context {
    let loaded = Loaded::from_vars(variables.iter().copied());
    assert_eq!(loaded.warnings, [""; 0]);
    Context::new(&loaded)
}

/// A deadline that only a stuck sink misses, even on a loaded machine.
pub fn soon() -> Instant {
    Instant::now() + support::limit()
}

/// An event whose fields differ from each other and from their defaults, as far as they can.
pub fn sample(kind: Kind) -> Event {
    let mut words = Vec::new();
    for (field, place) in kind.info().fields.iter().zip(1_u64..) {
        match field.ty {
            FieldType::Unsigned => words.push(1 << 63 | 1 << 31 | place),
            FieldType::Signed => words.push(place.wrapping_neg()),
            FieldType::Flag => words.push(1),
            FieldType::Choice(names) => words.push(names.len() as u64 - 1),
            FieldType::Text(size) => {
                let text = Vec::from_iter(field.name.bytes().cycle().take(size));
                words.extend(text.as_chunks().0.iter().map(|&b| u64::from_le_bytes(b)));
            }
        }
    }
    Event::decode(kind, &words)
}
