//! Has PyTorch's Flight Recorder write its dump.
//!
//! PyTorch writes one by itself only when its watchdog fires. But it can be made to listen on a named
//! pipe, and a byte there asks for a dump at once.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use std::{env, thread};

use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::process::geteuid;

use crate::Launch;

// Each variable's names, the one that wins first. We set the last, which every release knows.
const SIZE: &[&str] = &["TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"];
const PREFIX: &[&str] = &["TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"];
const PIPE: &[&str] = &["TORCH_NCCL_DEBUG_INFO_PIPE_FILE"];
const ON_TIMEOUT: &[&str] = &["TORCH_NCCL_DUMP_ON_TIMEOUT"];

/// PyTorch ends a rank that cannot make its pipe, and the ranks may run on other hosts or in
/// containers. NCCL needs this folder wherever it runs.
const PIPES: &str = "/dev/shm";
const PIPE_NAME: &str = "fabtrace-flight-";
/// No rank takes this long to open the pipe that it has made.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);
/// PyTorch looks at its pipe once a second.
const LONGEST_WAIT: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(50);

/// A Flight Recorder that can be asked for its dump.
#[derive(Debug)]
pub(crate) struct Listener {
    pipe: PathBuf,
    pub(crate) dump: PathBuf,
}

/// A dump that was asked for.
#[derive(Debug)]
pub(crate) struct Asked {
    path: PathBuf,
    before: Option<SystemTime>,
}

/// What the names of a launch's dumps in `dir` begin with. PyTorch's own tools want the same on all
/// hosts, but no launch must replace the dumps of another. `job` may be empty.
pub(crate) fn prefix(dir: &Path, job: &str, run_id: &str) -> String {
    let job: String = job.chars().filter(char::is_ascii_alphanumeric).collect();
    let prefix = format!("nccl_trace_{job}_rank_");
    let is_taken = fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .any(|entry| {
            entry.file_name().to_string_lossy().starts_with(&prefix)
                && written(&entry.path()).is_some()
        });
    match is_taken || ["", "none"].contains(&job.as_str()) {
        true => format!("nccl_trace_{run_id}_rank_"),
        false => prefix,
    }
}

/// The variables that switch the dumps on, less those that the user has set.
pub(crate) fn variables(launch: &Launch) -> Vec<(&'static str, OsString)> {
    let chosen = |names: &[&str]| names.iter().find_map(env::var_os);
    let is_off = |names| chosen(names).is_some_and(|value| value == "0");
    if is_off(SIZE) || is_off(ON_TIMEOUT) {
        return Vec::new();
    }
    remove_pipes("", ABANDONED_AFTER);
    let pipe = format!("{PIPES}/{PIPE_NAME}{}-", launch.run_id);
    let can_pipe = rustix::fs::mknodat(CWD, &pipe, FileType::Fifo, Mode::RUSR, 0).is_ok()
        && fs::remove_file(&pipe).is_ok();
    // PyTorch makes no folder.
    let can_dump = chosen(PREFIX).is_none() && fs::create_dir_all(&launch.dir).is_ok();
    let ours = [
        Some((SIZE, "2000".into())),
        can_dump.then(|| (PREFIX, launch.dir.join(&launch.dump_prefix).into())),
        can_pipe.then(|| (PIPE, pipe.into())),
    ];
    (ours.into_iter().flatten())
        .filter(|(names, _)| chosen(names).is_none())
        .map(|(names, value)| (names[names.len() - 1], value))
        .collect()
}

/// Removes the pipes that ranks have left by being killed: those of launches whose id begins like
/// this, which are this old and which nobody reads.
pub(crate) fn remove_pipes(run_id: &str, age: Duration) {
    let name = format!("{PIPE_NAME}{run_id}");
    let is_abandoned = |entry: &fs::DirEntry| {
        let pipe = entry
            .metadata()
            .ok()
            .filter(|it| it.file_type().is_fifo())?;
        let is_old =
            pipe.uid() == geteuid().as_raw() && pipe.modified().ok()?.elapsed().ok()? >= age;
        Some(is_old && open_pipe(&entry.path()).is_err())
    };
    for entry in fs::read_dir(PIPES).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(&name)
            && is_abandoned(&entry) == Some(true)
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Fails if nobody reads it.
fn open_pipe(path: &Path) -> io::Result<File> {
    let flags = OFlags::NONBLOCK.bits().cast_signed();
    File::options().write(true).custom_flags(flags).open(path)
}

impl Listener {
    /// The Flight Recorder of a process, if it listens. If its dump is not there yet, an empty one is
    /// made with the permissions `mode`, which PyTorch keeps.
    pub(crate) fn of(pid: u32, mode: u32) -> Option<Self> {
        let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
        let variable = |names: &[&str]| {
            names.iter().find_map(|name| {
                let mut pairs = environment.split(|&byte| byte == 0);
                pairs.find_map(|pair| pair.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
            })
        };
        let (pipes, prefix) = (variable(PIPE)?, variable(PREFIX)?);
        let pipes = pipes.rsplit(|&byte| byte == b'/').next()?;
        let mut open_files = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
        let (pipe, rank) = open_files.find_map(|file| {
            let target = fs::read_link(file.path()).ok()?;
            let name = target.file_name()?.as_bytes();
            let rank = name.strip_prefix(pipes)?.strip_suffix(b".pipe")?;
            Some((file.path(), rank.to_owned()))
        })?;
        let folder = fs::read_link(format!("/proc/{pid}/cwd")).ok()?;
        let dump = folder.join(OsStr::from_bytes(&[prefix, &rank].concat()));
        let _ = fs::create_dir_all(dump.parent()?);
        let _ = (File::options().write(true).create_new(true).mode(mode)).open(&dump);
        Some(Self { pipe, dump })
    }

    pub(crate) fn ask(self) -> Option<Asked> {
        let before = written(&self.dump);
        // The descriptor's number may have gone to another file by now.
        let handle = rustix::fs::open(&self.pipe, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let handle = File::from(handle.ok()?);
        let same = PathBuf::from(format!("/proc/self/fd/{}", handle.as_raw_fd()));
        let is_named = fs::read_link(&same).ok()?.extension() == Some("pipe".as_ref());
        if !is_named || !handle.metadata().ok()?.file_type().is_fifo() {
            return None;
        }
        open_pipe(&same).ok()?.write_all(b"1").ok()?;
        let path = self.dump;
        Some(Asked { path, before })
    }
}

/// Removes a dump that was made ready and never written.
pub(crate) fn remove_if_empty(dump: &Path) {
    if fs::metadata(dump).is_ok_and(|file| file.len() == 0) {
        let _ = fs::remove_file(dump);
    }
}

/// When the file was last written, unless it is empty.
fn written(path: &Path) -> Option<SystemTime> {
    let file = fs::metadata(path).ok().filter(|file| file.len() > 0)?;
    file.modified().ok()
}

/// Waits a little for the dumps to be written.
pub(crate) fn wait_for(dumps: &[Asked]) {
    let deadline = Instant::now() + LONGEST_WAIT;
    let is_due = |dump: &Asked| written(&dump.path).is_none_or(|time| Some(time) == dump.before);
    let mut is_waiting = dumps.iter().any(is_due);
    // The round after the last has appeared lets its one write end.
    while is_waiting && Instant::now() < deadline {
        is_waiting = dumps.iter().any(is_due);
        thread::sleep(POLL);
    }
}

/// Copies a dump into `dir`, if it was written and lies elsewhere.
pub(crate) fn copy(dump: &Path, dir: &Path, mode: u32) -> io::Result<()> {
    let (Some(name), Some(_)) = (dump.file_name(), written(dump)) else {
        return Ok(());
    };
    let copy = dir.join(name);
    let identity = |path: &Path| fs::metadata(path).map(|file| (file.dev(), file.ino()));
    if identity(&copy).ok() == Some(identity(dump)?) {
        return Ok(());
    }
    let mut options = File::options();
    options.write(true).create(true).truncate(true);
    let mut copy = options.mode(mode).open(copy)?;
    io::copy(&mut File::open(dump)?, &mut copy).map(drop)
}
