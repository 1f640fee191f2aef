//! Has PyTorch's Flight Recorder write its dump.
//!
//! PyTorch writes one by itself only when its watchdog fires. But it can be made to listen on a named
//! pipe, and a byte there asks for a dump at once.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use std::{env, thread};

use rustix::fs::{CWD, FileType, Mode, OFlags};

// Each variable's names, the one that wins first. We set the last, which every release knows.
const SIZE: &[&str] = &["TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"];
const PREFIX: &[&str] = &["TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"];
const PIPE: &[&str] = &["TORCH_NCCL_DEBUG_INFO_PIPE_FILE"];
const ON_TIMEOUT: &[&str] = &["TORCH_NCCL_DUMP_ON_TIMEOUT"];

/// PyTorch ends a rank that cannot make its pipe, and the ranks may run on other hosts or in
/// containers. NCCL needs this folder wherever it runs.
const PIPES: &str = "/dev/shm";
/// PyTorch looks at its pipe once a second.
const LONGEST_WAIT: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(50);

/// A dump that was asked for.
#[derive(Debug)]
pub(crate) struct Asked {
    pub(crate) path: PathBuf,
    before: Option<SystemTime>,
}

/// The variables that switch the dumps on, less those that the user has set. `job` may be empty.
pub fn variables(dir: &Path, job: &str, run_id: &str) -> Vec<(&'static str, OsString)> {
    let chosen = |names: &[&str]| names.iter().find_map(env::var_os);
    let is_off = |names| chosen(names).is_some_and(|value| value == "0");
    if is_off(SIZE) || is_off(ON_TIMEOUT) {
        return Vec::new();
    }
    let job: String = job.chars().filter(char::is_ascii_alphanumeric).collect();
    let name = match job.as_str() {
        "" | "none" => "nccl_trace_rank_".to_owned(),
        job => format!("nccl_trace_{job}_rank_"),
    };
    let pipe = pipe_prefix(run_id);
    let can_pipe = rustix::fs::mknodat(CWD, &pipe, FileType::Fifo, Mode::RUSR, 0).is_ok()
        && fs::remove_file(&pipe).is_ok();
    let ours = [
        Some((SIZE, "2000".into())),
        Some((PREFIX, dir.join(name).into())),
        can_pipe.then(|| (PIPE, pipe.into())),
    ];
    (ours.into_iter().flatten())
        .filter(|(names, _)| chosen(names).is_none())
        .map(|(names, value)| (names[names.len() - 1], value))
        .collect()
}

fn pipe_prefix(run_id: &str) -> String {
    format!("{PIPES}/fabtrace-flight-{run_id}-")
}

/// Removes the pipes that the ranks of a launch have left by being killed.
pub(crate) fn remove_pipes(run_id: &str) {
    let prefix = pipe_prefix(run_id);
    for entry in fs::read_dir(PIPES).into_iter().flatten().flatten() {
        if entry.path().to_string_lossy().starts_with(&prefix) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Asks a process for its dump, if it listens.
pub(crate) fn ask(pid: u32, mode: u32) -> Option<Asked> {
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
        let is_pipe = fs::metadata(file.path()).ok()?.file_type().is_fifo();
        is_pipe.then(|| (file.path(), rank.to_owned()))
    })?;
    let folder = fs::read_link(format!("/proc/{pid}/cwd")).ok()?;
    let path = folder.join(OsStr::from_bytes(&[prefix, &rank].concat()));

    // PyTorch makes no folder, and keeps the permissions of a file that is there.
    fs::create_dir_all(path.parent()?).ok()?;
    let _ = (File::options().write(true).create_new(true))
        .mode(mode)
        .open(&path);
    let before = written(&path);
    let mut pipe = (File::options().write(true))
        .custom_flags(OFlags::NONBLOCK.bits().cast_signed())
        .open(pipe)
        .ok()?;
    pipe.write_all(b"1").ok()?;
    Some(Asked { path, before })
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
    if fs::canonicalize(&copy).ok() == Some(fs::canonicalize(dump)?) {
        return Ok(());
    }
    let mut options = File::options();
    options.write(true).create(true).truncate(true);
    let mut copy = options.mode(mode).open(copy)?;
    io::copy(&mut File::open(dump)?, &mut copy).map(drop)
}
