//! Keeps the latest events and all open work in shared memory.

mod recording;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use fabtrace_sink::Record;
use fabtrace_sink::runtime::{Context, Output, StartError};

pub use recording::*;

/// How often a running process shows that it runs.
pub const HEARTBEAT: Duration = Duration::from_millis(100);
/// The extension of live files and dumps.
pub const EXTENSION: &str = "ftrec";

/// Events in order of time, and in the order of emission within a source.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Records(Vec<Record>);

impl Records {
    /// How many there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Decodes them one by one.
    pub fn iter(&self) -> impl Iterator<Item = Record> + '_ {
        self.0.iter().copied()
    }
}

impl FromIterator<Record> for Records {
    fn from_iter<I: IntoIterator<Item = Record>>(records: I) -> Self {
        Self(records.into_iter().collect())
    }
}

/// Why a file gave no recording at all.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// It could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Recording {
    /// Reads a live file or a dump.
    pub fn load(_path: &Path) -> Result<Self, LoadError> {
        Err(io::Error::from(io::ErrorKind::Unsupported).into())
    }

    /// Reads all but the records, which is much quicker.
    pub fn load_tables(path: &Path) -> Result<Self, LoadError> {
        Self::load(path)
    }

    /// What the recorder would hold after these records, taken at the last of them.
    pub fn from_records(records: impl IntoIterator<Item = Record>) -> Self {
        Self {
            records: records.into_iter().collect(),
            ..Self::default()
        }
    }

    /// Writes a dump.
    pub fn save(&self, _path: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// The recorder files in a folder, by name.
pub fn files_in(dir: &Path) -> io::Result<Vec<PathBuf>> {
    fabtrace_rundir::files_in(dir, EXTENSION)
}

/// Starts the sink.
pub fn start(_context: &Context) -> Result<Arc<dyn Output>, StartError> {
    Err(StartError::new(
        "this build has no recorder sink",
        "choose another",
    ))
}
