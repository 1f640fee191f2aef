//! The private folder of a user's live recorder files and control sockets.
//!
//! Its default place is one where anyone can make a folder first, so it is checked before use,
//! and then reached only through the descriptor that was checked.

#![forbid(unsafe_code)]

mod logind;

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{self, Path, PathBuf};

use fabtrace_guest::fork::Private;
use fabtrace_settings::Settings;
use rustix::fs::{Mode, OFlags};
use rustix::process::geteuid;

pub use logind::is_emptied_at_logout;

/// Where the run folder is, under these settings.
pub fn locate(settings: &Settings) -> PathBuf {
    let default = || format!("/dev/shm/fabtrace-{}", geteuid().as_raw()).into();
    settings.run_dir.clone().unwrap_or_else(default)
}

/// The entries of `dir` with this extension, by name.
pub fn files_in(dir: &Path, extension: &str) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if path.extension().is_some_and(|found| found == extension) {
            paths.push(path);
        }
    }
    paths.sort();
    Ok(paths)
}

/// Whether `path` leads to this open file or folder.
pub fn is_named(file: &File, path: &Path) -> bool {
    let identity = |found: fs::Metadata| (found.dev(), found.ino());
    let (own, named) = (file.metadata(), fs::metadata(path));
    own.is_ok_and(|own| named.is_ok_and(|named| identity(own) == identity(named)))
}

/// The bytes that are free where `dir` is or would be made. There is no bound to them in a file
/// system that names no size.
pub fn room(dir: &Path) -> u64 {
    let dir = path::absolute(dir).unwrap_or_default();
    let system = dir.ancestors().find_map(|it| rustix::fs::statvfs(it).ok());
    (system.filter(|system| system.f_blocks > 0)).map_or(u64::MAX, |system| {
        system.f_bavail.saturating_mul(system.f_frsize)
    })
}

/// A run folder that no other user owns, and that is not open to all.
#[derive(Debug)]
pub struct RunDir {
    path: PathBuf,
    handle: Private<File>,
}

impl RunDir {
    /// Opens the folder, making it if it is missing.
    pub fn create(path: &Path) -> io::Result<Self> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
        made.map_err(|error| explain("make", path, &error))?;
        Self::open(path)
    }

    /// Opens a folder that exists.
    pub fn open(path: &Path) -> io::Result<Self> {
        let open = || {
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let handle =
                Private::open(|| rustix::fs::open(path, flags, Mode::empty()).map(File::from))?;
            let (link, folder) = (fs::symlink_metadata(path)?, handle.metadata()?);
            check(geteuid().as_raw(), link.uid(), folder.uid(), folder.mode())?;
            Ok(handle)
        };
        Ok(Self {
            handle: open().map_err(|error| explain("use", path, &error))?,
            // The process may change its directory later.
            path: path::absolute(path)?,
        })
    }

    /// Opens the folder that now has its name, making it if it is missing.
    pub fn reopen(&self) -> io::Result<Self> {
        Self::create(&self.path)
    }

    /// Whether its name still leads to it.
    pub fn is_in_place(&self) -> bool {
        is_named(&self.handle, &self.path)
    }

    /// The folder's absolute name.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A path to `name` in the folder, valid while `self` lives. It holds when the process changes
    /// its directory, and it fits a socket address however deep the folder lies.
    pub fn entry(&self, name: impl AsRef<OsStr>) -> PathBuf {
        Path::new(&format!("/proc/self/fd/{}", self.handle.as_raw_fd())).join(name.as_ref())
    }

    /// The [`entry`](Self::entry) of each of this user's files with this extension, by name.
    pub fn files(&self, extension: &str) -> io::Result<Vec<PathBuf>> {
        let mut paths = files_in(&self.entry(""), extension)
            .map_err(|error| explain("list", &self.path, &error))?;
        let user = geteuid().as_raw();
        paths.retain(|path| fs::symlink_metadata(path).is_ok_and(|file| file.uid() == user));
        Ok(paths)
    }
}

/// Root is trusted, and a sticky folder such as `/tmp` keeps users from each other's files.
fn check(user: u32, link_owner: u32, owner: u32, mode: u32) -> io::Result<()> {
    let refuse = |why: String| Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
    let stranger = [link_owner, owner]
        .into_iter()
        .find(|&owner| owner != user && owner != 0);
    match stranger {
        Some(stranger) => refuse(format!("it belongs to user {stranger}")),
        None if mode & 0o002 != 0 && mode & 0o1000 == 0 => refuse("anyone may write to it".into()),
        None => Ok(()),
    }
}

fn explain(action: &str, path: &Path, error: &io::Error) -> io::Error {
    let message = format!("cannot {action} the run folder {}: {error}", path.display());
    io::Error::new(error.kind(), message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_folder_is_private_and_lists_only_what_is_asked_for() {
        let temp = tempfile::tempdir().unwrap();
        let dir = RunDir::create(&temp.path().join("a/b")).unwrap();
        assert_eq!(fs::metadata(dir.path()).unwrap().mode() & 0o777, 0o700);
        for name in ["2.sock", "1.sock", "3.other"] {
            fs::write(dir.path().join(name), "").unwrap();
        }
        let sockets = dir.files("sock").unwrap();
        assert_eq!(sockets, [dir.entry("1.sock"), dir.entry("2.sock")]);
    }

    #[test]
    fn a_folder_that_another_user_controls_is_refused() {
        let refusal = |link, owner, mode| check(7, link, owner, mode).err().map(|e| e.to_string());
        assert_eq!(refusal(7, 7, 0o755), None);
        assert_eq!(refusal(0, 0, 0o1777), None);
        assert_eq!(refusal(8, 8, 0o700).unwrap(), "it belongs to user 8");
        assert_eq!(refusal(8, 7, 0o700).unwrap(), "it belongs to user 8");
        assert_eq!(refusal(7, 7, 0o777).unwrap(), "anyone may write to it");
    }
}
