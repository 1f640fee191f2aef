//! The shared memory in which a process keeps its record: a label, and then the words of a live file.
//!
//! An area has no name in any folder. Its live file holds its id, and its label leads back to that
//! file, so that it can be removed once the file has gone.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, io};

use crate::layout::{self, header};
use crate::shared::cell;
use crate::shared::mapping::Mapping;
use crate::shared::sysv::{Access, AreaId};

const MAGIC: u64 = u64::from_le_bytes(*b"FABTAREA");
/// The high bits of every key, by which other programs' areas are passed over unopened.
const KEY_PREFIX: u32 = 0xfab7 << 16;
/// How many keys to try.
const ATTEMPTS: u64 = 64;
/// The words of the smallest page.
const PAGE_WORDS: usize = 512;

/// The words of the label, after the magic.
mod label {
    pub(super) const PROCESS: usize = 1;
    /// The device of the run folder.
    pub(super) const DEVICE: usize = 2;
    /// The absolute path of the live file, padded with NULs.
    pub(super) const PATH: usize = 3;
    pub(super) const WORDS: usize = 1024;
}

/// Names one process's area, as its live file does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Area {
    id: AreaId,
    /// Ids are reused, and mean nothing in another IPC namespace.
    process: u64,
}

/// What a label says of its live file.
#[derive(Debug)]
pub(crate) struct Home {
    pub(crate) path: PathBuf,
    pub(crate) device: u64,
}

impl Area {
    /// Makes one with `bytes` of zeros for the live file at `path`, and takes its page faults now.
    pub(crate) fn create(process: u64, bytes: usize, path: &Path) -> io::Result<(Self, Mapping)> {
        let device = fs::metadata(path.parent().unwrap_or(path))?.dev();
        let mut path = path.as_os_str().as_bytes().to_vec();
        path.resize(layout::bytes(label::WORDS - label::PATH), 0);

        let key = |attempt| KEY_PREFIX | u32::from(process.wrapping_add(attempt) as u16);
        let create = |attempt| AreaId::create(key(attempt), layout::bytes(label::WORDS) + bytes);
        let taken = io::ErrorKind::AlreadyExists;
        let id = (0..ATTEMPTS)
            .map(create)
            .find(|id| !id.as_ref().is_err_and(|error| error.kind() == taken))
            .unwrap_or(Err(taken.into()))?;
        let mapping = Mapping::area(id, Access::Write).inspect_err(|_| id.remove())?;

        // First, so that the memory is reclaimed even if this process is killed while it takes it.
        cell::store(mapping.words(), &[MAGIC, process, device]);
        let path = Vec::from_iter(layout::words(&path));
        cell::store(&mapping.words()[label::PATH..], &path);
        let mapping = mapping.skip(label::WORDS);
        (mapping.words().iter().step_by(PAGE_WORDS)).for_each(|word| word.store(0, Relaxed));
        Ok((Self { id, process }, mapping))
    }

    /// This user's areas whose processes have ended.
    pub(crate) fn abandoned() -> impl Iterator<Item = (Self, Home, Mapping)> {
        let ours = AreaId::deserted().into_iter();
        ours.filter(|(key, _)| key & !0xffff == KEY_PREFIX)
            .filter_map(|(_, id)| attach(id))
    }

    /// Its words, to be read, unless it has gone or is out of this process's reach.
    pub(crate) fn open(self) -> Option<Mapping> {
        attach(self.id).and_then(|(found, _, mapping)| (found == self).then_some(mapping))
    }

    /// Whether it belongs to this user, and has no more than so many bytes of words.
    pub(crate) fn fits(self, owner: u32, bytes: u64) -> bool {
        let most = bytes + layout::bytes(label::WORDS) as u64;
        (self.id.status()).is_ok_and(|status| status.owner == owner && status.bytes as u64 <= most)
    }

    /// Whether it will outlive its process.
    pub(crate) fn lasts(self) -> bool {
        self.id.status().is_ok_and(|status| !status.is_removed)
    }

    /// The caller must have it attached, or the id might be another's by now.
    pub(crate) fn remove(self) {
        self.id.remove();
    }

    pub(crate) fn pack(self) -> [u64; 2] {
        [u64::from(self.id.0.cast_unsigned()) + 1, self.process]
    }

    pub(crate) fn unpack([id, process]: [u64; 2]) -> Option<Self> {
        let id = AreaId(id.checked_sub(1)?.try_into().ok()?);
        Some(Self { id, process })
    }
}

fn attach(id: AreaId) -> Option<(Area, Home, Mapping)> {
    let mapping = Mapping::area(id, Access::Read).ok()?;
    let words = mapping.words();
    if words.len() < label::WORDS + header::WORDS || cell::acquire(&words[0]) != MAGIC {
        return None;
    }
    let label = cell::load(&words[..label::WORDS]);
    let path = label[label::PATH..].iter().flat_map(|it| it.to_le_bytes());
    let path = Vec::from_iter(path.take_while(|&byte| byte != 0));
    let home = Home {
        path: OsStr::from_bytes(&path).into(),
        device: label[label::DEVICE],
    };
    let process = label[label::PROCESS];
    Some((Area { id, process }, home, mapping.skip(label::WORDS)))
}
