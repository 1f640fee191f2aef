//! How every subcommand prints.

use std::env;
use std::io::{self, IsTerminal, Write};

use serde::Serialize;

/// Whether what goes to stdout may be styled.
pub(crate) fn colour() -> bool {
    io::stdout().is_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// Writes `value` as one line of JSON.
pub(crate) fn json(mut out: impl Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut out, value)?;
    writeln!(out)
}
