//! Loading a plugin.

use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::{Arc, Mutex};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::table::{self, Entries};
use crate::{Config, Error, Net, Result, Table};

/// The ABI versions that can be driven.
pub const VERSIONS: RangeInclusive<u32> = 6..=12;

/// One version of a net plugin. Its library is closed when the last thing made from it is dropped.
#[derive(Debug, Clone)]
pub struct Plugin(pub(crate) Arc<Loaded>);

#[derive(Debug)]
pub(crate) struct Loaded {
    pub(crate) table: Table,
    pub(crate) entries: Entries,
    /// Up to v10, `init` runs once however many communicators there are.
    pub(crate) initialised: Mutex<bool>,
    pub(crate) library: Option<Library>,
}

// SAFETY: the table's only data pointer is its constant name.
unsafe impl Send for Loaded {}

impl Plugin {
    /// Loads a library and takes its newest table, as NCCL does.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_newest(path.as_ref(), VERSIONS)
    }

    /// Loads a library and takes the table of one ABI version.
    pub fn open_version(path: impl AsRef<Path>, version: u32) -> Result<Self> {
        Self::open_newest(path.as_ref(), version..=version)
    }

    /// Takes a table that is linked into this program.
    pub fn linked(table: Table) -> Result<Self> {
        Self::new(table, None)
    }

    /// The name that `NCCL_NET` would select. Some plugins settle it only in `init`.
    pub fn name(&self) -> String {
        // SAFETY: `self` keeps the plugin loaded.
        unsafe { table::name(&self.0.table) }.unwrap_or_default()
    }

    /// The ABI version in use.
    pub fn version(&self) -> u32 {
        self.0.table.version()
    }

    /// The table itself, for calls that NCCL would never make.
    pub fn table(&self) -> &Table {
        &self.0.table
    }

    /// Starts the plugin for a communicator.
    pub fn init(&self, comm_id: u64) -> Result<Net> {
        self.init_with(Config {
            comm_id,
            ..Config::default()
        })
    }

    /// Starts the plugin for a communicator with more than an id.
    pub fn init_with(&self, config: Config) -> Result<Net> {
        Net::init(self, config)
    }

    fn new(table: Table, library: Option<Library>) -> Result<Self> {
        Ok(Self(Arc::new(Loaded {
            entries: Entries::of(&table)?,
            table,
            initialised: Mutex::new(false),
            library,
        })))
    }

    fn open_newest(path: &Path, versions: RangeInclusive<u32>) -> Result<Self> {
        // SAFETY: the caller names a plugin, whose initialisers are trusted like the rest of it.
        let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
        let library = library.map_err(|source| Error::Load {
            path: path.into(),
            source,
        })?;
        let Some(table) = versions
            .clone()
            .rev()
            .find_map(|version| find(&library, version))
        else {
            let symbol = match versions.into_inner() {
                (first, last) if first == last => format!("ncclNetPlugin_v{first}"),
                (first, last) => format!("any of ncclNetPlugin_v{first} to v{last}"),
            };
            return Err(Error::NoTable {
                path: path.into(),
                symbol,
            });
        };
        Self::new(table, Some(library))
    }
}

fn find(library: &Library, version: u32) -> Option<Table> {
    let symbol = format!("ncclNetPlugin_v{version}");
    // SAFETY: the ABI gives each of these symbols the type that it is read as.
    unsafe {
        match version {
            6 => read(library, &symbol).map(Table::V6),
            7 => read(library, &symbol).map(Table::V7),
            8 => read(library, &symbol).map(Table::V8),
            9 => read(library, &symbol).map(Table::V9),
            10 => read(library, &symbol).map(Table::V10),
            11 => read(library, &symbol).map(Table::V11),
            12 => read(library, &symbol).map(Table::V12),
            _ => None,
        }
    }
}

/// Copies a data symbol.
///
/// # Safety
/// If `symbol` exists, it is a `T`.
pub(crate) unsafe fn read<T>(library: &Library, symbol: &str) -> Option<T> {
    // SAFETY: the caller's promise.
    unsafe {
        library
            .get::<*const T>(symbol)
            .ok()
            .map(|table| table.read())
    }
}
