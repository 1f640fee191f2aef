//! Reads a dump of PyTorch's Flight Recorder, as a pickle or as JSON.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use fabtrace_clues::{Frame, Stack};
use serde::Deserialize;
use serde::de::IgnoredAny;

const MAX_BYTES: u64 = 256 << 20;

/// Why a file gave no calls.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is not a Flight Recorder dump: {0}")]
    Pickle(#[from] serde::de::value::Error),
    #[error("it is not a Flight Recorder dump: {0}")]
    Json(#[from] serde_json::Error),
}

#[derive(Debug, Deserialize)]
struct Dump {
    #[serde(default)]
    entries: Vec<Entry>,
    /// Tells a dump with no entries from any other dictionary.
    #[serde(rename = "version")]
    _version: IgnoredAny,
}

/// One call of `torch.distributed`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Entry {
    /// Its group's number and description.
    pub(super) process_group: (String, String),
    /// Such as `nccl:all_reduce` or `nccl:send 0->1`.
    pub(super) profiling_name: String,
    pub(super) time_created_ns: u64,
    pub(super) input_sizes: Vec<Vec<u64>>,
    pub(super) input_dtypes: Vec<String>,
    pub(super) output_sizes: Vec<Vec<u64>>,
    /// Innermost first. PyTorch's own JSON has none.
    frames: Vec<TorchFrame>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct TorchFrame {
    filename: String,
    name: String,
    line: i64,
}

impl Entry {
    /// Its Python frames. Those of C++ are there too if the user asked for them.
    pub(super) fn stack(&self) -> Stack {
        let is_python = |frame: &&TorchFrame| {
            let extension = Path::new(&frame.filename).extension().unwrap_or_default();
            frame.filename != "??" && (extension.is_empty() || extension == "py")
        };
        let frames = self.frames.iter().filter(is_python).map(|frame| Frame {
            file: frame.filename.clone(),
            function: frame.name.clone(),
            line: frame.line.try_into().unwrap_or_default(),
        });
        Stack(frames.collect())
    }
}

/// Oldest first. An empty file is a dump that was asked for and never written.
pub(super) fn read(path: &Path) -> Result<Vec<Entry>, Error> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES).read_to_end(&mut bytes)?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let dump: Dump = match text.trim_ascii_start().first() {
        None => return Ok(Vec::new()),
        Some(b'{') => serde_json::from_slice(text)?,
        Some(_) => super::pickle::read(&bytes)?,
    };
    Ok(dump.entries)
}
