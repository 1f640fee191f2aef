//! A clues file: a line with the format's name and version, and then JSON.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::Clues;

const MAGIC: &str = "FABTCLUE ";
const VERSION: u64 = 1;
const MAX_BYTES: u64 = 16 << 20;

/// Why a file gave no clues.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// It could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is something else.
    #[error("it is not a fabtrace clues file")]
    Foreign,
    /// It has this version of the format.
    #[error(
        "it has format version {0}, and this release reads up to {VERSION}; use a later fabtrace"
    )]
    Newer(u64),
    /// Its JSON is wrong.
    #[error("it is cut short or damaged: {0}")]
    Damaged(#[from] serde_json::Error),
}

impl Clues {
    /// Reads a file.
    pub fn load(path: &Path) -> Result<Self, LoadError> {
        if !fs::metadata(path)?.is_file() {
            return Err(LoadError::Foreign);
        }
        Self::read(File::open(path)?.take(MAX_BYTES))
    }

    /// Reads the contents of a file, to their end.
    pub fn read(mut input: impl Read) -> Result<Self, LoadError> {
        let mut bytes = Vec::new();
        input.read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let rest = text.strip_prefix(MAGIC).ok_or(LoadError::Foreign)?;
        let (version, json) = rest.split_once('\n').ok_or(LoadError::Foreign)?;
        match version.trim().parse() {
            Ok(VERSION) => Ok(serde_json::from_str(json)?),
            Ok(newer @ VERSION..) => Err(LoadError::Newer(newer)),
            _ => Err(LoadError::Foreign),
        }
    }

    /// Writes a file with the permissions `mode`. It appears whole or not at all.
    pub fn save(&self, path: &Path, mode: u32) -> io::Result<()> {
        let mut file = tempfile::Builder::new()
            .permissions(fs::Permissions::from_mode(mode))
            .tempfile_in(path.parent().unwrap_or(path))?;
        let json = serde_json::to_string(self)?;
        file.write_all(format!("{MAGIC}{VERSION}\n{json}\n").as_bytes())?;
        file.persist(path)?;
        Ok(())
    }
}
