//! Loads, saves and generates recordings.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions, Permissions};
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use fabtrace_sink::event::Process;
use fabtrace_sink::{Event, Record};
use rustix::fs::OFlags;
use tempfile::NamedTempFile;

use crate::dump::{self, DUMP_MAGIC};
use crate::layout::{self, LIVE_MAGIC};
use crate::shared::mapping::Mapping;
use crate::write::{Store, Writer};
use crate::{EXTENSION, Liveness, Recording, source};

/// No larger file is read, and no dump that unpacks to more.
pub(crate) const MAX_FILE_BYTES: u64 = 1 << 30;
const GENERATED_BYTES: usize = 8 << 20;
/// The extension of a file that is still being made.
pub(crate) const UNFINISHED: &str = "ftrec-part";

/// Why a file gave no recording at all.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// It could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is something else.
    #[error("it is not a fabtrace recorder file")]
    Foreign,
    /// It has this version of its format, and this release reads up to that one.
    #[error("it has format version {0}, and this release reads up to {1}; use a later fabtrace")]
    Newer(u64, u64),
    /// Not even its process can be told.
    #[error("it is cut short or damaged before it names its process")]
    Damaged,
    /// It only names an area, which cannot be reached.
    #[error(
        "its folder had no room for a copy, and its shared memory is gone or out of reach; run \
         `fabtrace snapshot` in the job's container"
    )]
    Elsewhere,
    /// It exceeds the reader's limits.
    #[error("it holds more than the reader's limits of 1 GiB and 2 million table entries")]
    TooLarge,
    /// It exceeds [`Stranger::max_bytes`].
    #[error("it holds more than {0} MiB, which is this reader's limit")]
    OverBudget(u64),
}

/// How much of a file to read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// All but the records.
    Tables,
    /// All of it.
    Everything,
}

/// What the reader of another user's file knows, and may spend.
#[derive(Debug, Clone, Copy)]
pub struct Stranger {
    /// The id that its process has in the reader's pid namespace.
    pub pid: Option<u32>,
    /// No larger file is read.
    pub max_bytes: u64,
}

impl Recording {
    /// Reads a live file or a dump. What could not be read is in [`Recording::gaps`].
    pub fn load(path: &Path) -> Result<Self, LoadError> {
        load(path, Depth::Everything)
    }

    /// Reads all but the records, which is much quicker.
    pub fn load_tables(path: &Path) -> Result<Self, LoadError> {
        load(path, Depth::Tables)
    }

    /// Reads an open file of any user, also after its name has gone.
    pub fn load_open(file: &File, depth: Depth, stranger: Stranger) -> Result<Self, LoadError> {
        read(file, depth, Some(stranger))
    }

    /// Reads a dump that is in memory.
    pub fn from_dump(bytes: &[u8], max_bytes: u64) -> Result<Self, LoadError> {
        let mut rest = bytes;
        match read_format(&mut rest)? {
            DUMP_MAGIC => dump::read(rest, Depth::Everything, max_bytes),
            _ => Err(LoadError::Foreign),
        }
    }

    /// Its dump, in memory.
    pub fn to_dump(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        dump::write(self, &mut bytes).expect("memory takes every write");
        bytes
    }

    /// What a live file of 8 MiB would hold after these records, taken from a running
    /// process at the last of them.
    pub fn from_records(records: impl IntoIterator<Item = Record>) -> Self {
        let memory = Mapping::anonymous(GENERATED_BYTES);
        let mut process = Process::default();
        let store = Arc::new(Store::new(memory.expect("out of memory"), process, &[]));
        let (mut writers, mut first_ns, mut last_ns) = (BTreeMap::new(), u64::MAX, 0);
        for record in records {
            if let Event::Process(named) = record.event {
                process = named;
            }
            if last_ns != 0 && record.time_ns / 1_000_000_000 > last_ns / 1_000_000_000 {
                store.beat(record.time_ns, record.time_ns);
            }
            if Writer::INTEREST.contains(record.event.kind()) {
                let new = || Writer::new(&store, record.source);
                let writer = writers.entry(record.source).or_insert_with(new);
                writer.event(record.time_ns, &record.event);
            }
            (first_ns, last_ns) = (first_ns.min(record.time_ns), last_ns.max(record.time_ns));
        }
        store.set_started(first_ns.min(last_ns));
        store.beat(last_ns, last_ns);
        let mut recording = store.read(Depth::Everything).expect("it is whole");
        recording.process = process;
        recording.moment.liveness = Liveness::Running;
        recording
    }

    /// Writes a dump. It appears whole or not at all, in place of any file of that name.
    pub fn save(&self, path: &Path) -> io::Result<()> {
        let file = unfinished_file(path.parent().unwrap_or(path), self.mode())?;
        let mut out = BufWriter::new(file.as_file());
        dump::write(self, &mut out)?;
        out.flush()?;
        drop(out);
        file.persist(path)?;
        Ok(())
    }
}

/// The recorder files in a folder, by name.
pub fn files_in(dir: &Path) -> io::Result<Vec<PathBuf>> {
    fabtrace_rundir::files_in(dir, EXTENSION)
}

/// A new file in `dir` that readers pass over, and that is removed unless it is persisted.
pub(crate) fn unfinished_file(dir: &Path, mode: u32) -> io::Result<NamedTempFile> {
    tempfile::Builder::new()
        .suffix(&format!(".{UNFINISHED}"))
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(dir)
}

/// Opens a file without waiting for a writer, should it be a pipe.
pub(crate) fn open(path: &Path) -> io::Result<File> {
    let flags = OFlags::NONBLOCK.bits() as i32;
    OpenOptions::new().read(true).custom_flags(flags).open(path)
}

pub(crate) fn wall_ns() -> u64 {
    let since_1970 = SystemTime::now().duration_since(UNIX_EPOCH);
    since_1970.unwrap_or_default().as_nanos() as u64
}

fn load(path: &Path, depth: Depth) -> Result<Recording, LoadError> {
    read(&open(path)?, depth, None)
}

fn read(mut file: &File, depth: Depth, stranger: Option<Stranger>) -> Result<Recording, LoadError> {
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(LoadError::Foreign);
    }
    file.rewind()?;
    let max_bytes = stranger.map_or(MAX_FILE_BYTES, |it| it.max_bytes);
    let read = match read_format(&mut file)? {
        _ if metadata.len() > max_bytes => Err(LoadError::TooLarge),
        DUMP_MAGIC => dump::read(BufReader::new(file), depth, max_bytes),
        _ => source::load(file, depth, stranger),
    };
    read.map_err(|error| match error {
        LoadError::TooLarge if stranger.is_some() => LoadError::OverBudget(max_bytes >> 20),
        error => error,
    })
}

/// Takes the magic and the version. Returns the magic, if this release reads that version.
fn read_format(input: &mut impl Read) -> Result<[u8; 8], LoadError> {
    let mut start = Vec::new();
    input.take(16).read_to_end(&mut start)?;
    let (magic, version) = start.split_at(start.len().min(8));
    let formats = [(LIVE_MAGIC, layout::VERSION), (DUMP_MAGIC, dump::VERSION)];
    let format = formats.into_iter().find(|(it, _)| it.starts_with(magic));
    let (magic, known) = format.ok_or(LoadError::Foreign)?;
    match version.try_into().map(u64::from_le_bytes) {
        Ok(0) | Err(_) => Err(LoadError::Damaged),
        Ok(version) if version > known => Err(LoadError::Newer(version, known)),
        Ok(_) => Ok(magic),
    }
}
