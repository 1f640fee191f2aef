//! A folder that someone else controls. Nothing in it, or on the way to it, is followed if it is a link.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path};

use fabtrace_records::EXTENSION;
use rustix::fs::{CWD, Dir, Mode, OFlags, openat};

/// How many entries of a folder are looked at.
const MAX_ENTRIES: usize = 4096;

/// What tells one file from all others: its device and its inode.
pub(crate) type FileId = (u64, u64);

pub(crate) fn id_of(metadata: &Metadata) -> FileId {
    (metadata.dev(), metadata.ino())
}

#[derive(Debug)]
pub(crate) struct Folder {
    handle: File,
    pub(crate) id: FileId,
    pub(crate) owner: u32,
}

impl Folder {
    /// Opens `path` within `root`. Only `root` is trusted, and may lead through links.
    pub(crate) fn open(root: &Path, path: &Path) -> io::Result<Self> {
        let step = |from: BorrowedFd<'_>, name: &OsStr, flags| -> io::Result<OwnedFd> {
            let flags = flags | OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            Ok(openat(from, name, flags, Mode::empty())?)
        };
        let mut handle = step(CWD, root.as_os_str(), OFlags::empty())?;
        for component in path.components() {
            handle = match component {
                Component::Normal(name) => step(handle.as_fd(), name, OFlags::NOFOLLOW)?,
                Component::RootDir | Component::CurDir => handle,
                _ => return Err(io::ErrorKind::InvalidInput.into()),
            };
        }
        let handle = File::from(handle);
        let metadata = handle.metadata()?;
        let (id, owner) = (id_of(&metadata), metadata.uid());
        Ok(Self { handle, id, owner })
    }

    /// The name and inode of each entry that is named like a recorder file.
    pub(crate) fn records(&self) -> io::Result<Vec<(OsString, u64)>> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let entries = Dir::new(openat(&self.handle, ".", flags, Mode::empty())?)?;
        let entries = entries.take(MAX_ENTRIES).flatten().filter_map(|entry| {
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            (Path::new(name).extension()? == EXTENSION).then(|| (name.to_owned(), entry.ino()))
        });
        Ok(entries.collect())
    }

    /// Opens a regular file that has no other name.
    pub(crate) fn file(&self, name: &OsStr) -> io::Result<File> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let found = File::from(openat(&self.handle, name, flags, Mode::empty())?);
        let metadata = found.metadata()?;
        if !metadata.is_file() || metadata.nlink() > 1 {
            return Err(io::Error::other("it is a link, or not a regular file"));
        }
        // Only now is it really opened, since opening a device may set it off. Its owner's lease
        // on it must not make us wait.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let same = format!("/proc/self/fd/{}", found.as_raw_fd());
        Ok(rustix::fs::open(same, flags, Mode::empty())?.into())
    }
}
