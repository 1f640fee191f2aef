//! Files that another program reads while this process runs: scrape targets and textfiles.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use fabtrace_guest::fork::Private;

/// A file that is replaced whole, and removed when this is dropped.
#[derive(Debug)]
pub(crate) struct Published {
    path: PathBuf,
    /// Locked for as long as we live, which tells it from a killed process's file.
    held: Option<Private<File>>,
}

impl Published {
    /// Names a file `HOST-PID-ID` plus `suffix`, and removes this host's leftovers beside it.
    pub(crate) fn new(dir: &Path, stem: &str, suffix: &str) -> Self {
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let other = name.to_str().and_then(|name| name.strip_suffix(suffix));
            // A shared file system may not carry locks between hosts.
            if other.is_some_and(|other| host_of(other) == host_of(stem)) {
                let _ = remove_if_abandoned(&entry.path());
            }
        }
        Self {
            path: dir.join(format!("{stem}{suffix}")),
            held: None,
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Replaces the contents. A reader sees the old ones or the new ones, never a part.
    pub(crate) fn write(&mut self, contents: &str) -> io::Result<()> {
        let draft = self.path.with_added_extension("tmp");
        let mut file = Private::open(|| File::create(&draft))?;
        // Where there are no locks, nobody can take one to remove the file either.
        let _ = file.try_lock();
        (file.write_all(contents.as_bytes()))
            .and_then(|()| fs::rename(&draft, &self.path))
            .inspect_err(|_| _ = fs::remove_file(&draft))?;
        self.held = Some(file);
        Ok(())
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn host_of(stem: &str) -> Option<&str> {
    let (rest, id) = stem.rsplit_once('-')?;
    let (host, pid) = rest.rsplit_once('-')?;
    (u32::from_str_radix(id, 16).is_ok() && pid.parse::<u32>().is_ok()).then_some(host)
}

fn remove_if_abandoned(path: &Path) -> io::Result<()> {
    let file = Private::open(|| File::open(path))?;
    file.try_lock_shared()?;
    // A textfile that was replaced meanwhile is lost only until its next write.
    fs::remove_file(path)
}
