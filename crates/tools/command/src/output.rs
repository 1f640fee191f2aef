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

/// Passes on the errors of `printed`, but for a closed pipe. Whoever reads the text may have seen
/// enough of it, and the exit status must still be the command's own.
pub(crate) fn despite_closed_pipe(printed: io::Result<()>) -> io::Result<()> {
    match printed {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}
