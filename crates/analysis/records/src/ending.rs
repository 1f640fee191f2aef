//! Follows the process of a live file, and notes in the file when and how it ended, which the
//! process itself cannot do.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::layout::{self, checksum, header};
use crate::{file, liveness};

/// The end of a process, as it was seen from outside.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Ending {
    /// When, by the wall clock of its host.
    pub wall_ns: u64,
    /// Its status as `wait` gives it, unless its parent was quicker.
    pub status: Option<u32>,
}

impl Ending {
    fn pack(self) -> [u64; 2] {
        let status = self.status.map_or(0, |status| u64::from(status as u16) + 1);
        [self.wall_ns, status | checksum(&[self.wall_ns, status])]
    }

    pub(crate) fn unpack(words: [u64; 2]) -> Option<Self> {
        let (wall_ns, status) = (words[0], (words[1] as u32).checked_sub(1));
        Some(Self { wall_ns, status }).filter(|ending| ending.pack() == words)
    }
}

/// Waits until the process `pid`, which writes this live file, lets go of it. If that is because it
/// is ending, notes so in the file.
///
/// The kernel drops the lock before it tells the parent, so the first rank to die is seen before a
/// launcher can end the others.
pub fn watch_for_end(path: &Path, pid: u32) -> io::Result<()> {
    let open = || File::options().read(true).write(true).open(path);
    let mut file = open()?;
    let birth = birth(&file)?;
    if liveness::is_held(&file) != Some(true) {
        return Ok(());
    }
    file.lock_shared()?;
    // A process whose file was removed or cut puts a new one there before it lets go of the old.
    while !fabtrace_rundir::is_named(&file, path) {
        file = open()?;
        file.lock_shared()?;
    }
    let wall_ns = file::wall_ns();
    let status = match liveness::stat(pid, birth) {
        Some(stat) if !stat.is_ending => return Ok(()),
        stat => stat.map(|stat| stat.status),
    };
    let words = Ending { wall_ns, status }.pack().map(u64::to_le_bytes);
    file.write_all_at(words.as_flattened(), offset(header::ENDING))
}

/// Whether `pid` is the process that writes this live file. It is not once that has ended, or if it
/// runs in another pid namespace.
pub fn is_written_by(path: &Path, pid: u32) -> bool {
    let birth = file::open(path).and_then(|file| birth(&file));
    birth.is_ok_and(|birth| liveness::stat(pid, birth).is_some_and(|stat| !stat.is_ending))
}

fn birth(file: &File) -> io::Result<u64> {
    let mut birth = [0; 8];
    file.read_exact_at(&mut birth, offset(header::BIRTH))?;
    Ok(u64::from_le_bytes(birth))
}

fn offset(word: usize) -> u64 {
    layout::bytes(word) as u64
}
