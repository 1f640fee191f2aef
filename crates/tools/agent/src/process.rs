//! A rank's process, as the kernel shows it. What its record says of its pid counts for nothing.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::folder::{FileId, id_of};

/// How many of its descriptors are searched, and how much of its environment.
const MAX_DESCRIPTORS: usize = 1 << 16;
const MAX_ENVIRONMENT: u64 = 1 << 20;
/// The longest name that Kubernetes gives a pod.
const MAX_POD_NAME: usize = 253;

#[derive(Debug)]
pub(crate) struct Process {
    /// Its id in our pid namespace.
    pub(crate) pid: u32,
    /// Its folder in `/proc`, which never comes to mean another process.
    handle: File,
    /// Its IPC namespace, if that is not ours. While we hold it, its areas outlive its container.
    areas: Option<File>,
    pub(crate) pod: Option<String>,
}

impl Process {
    pub(crate) fn open(pid: u32) -> Option<Self> {
        let folder = folder_of(pid);
        let identity = |file: &File| file.metadata().ok().as_ref().map(id_of);
        let ours = File::open("/proc/thread-self/ns/ipc").ok();
        let areas = File::open(folder.join("ns/ipc")).ok();
        Some(Self {
            pid,
            handle: File::open(&folder).ok()?,
            areas: areas.filter(|it| identity(it) != ours.as_ref().and_then(identity)),
            pod: pod(&folder),
        })
    }

    /// Whether it has yet to end. One that is ending has no program any longer.
    pub(crate) fn is_running(&self) -> bool {
        let found = rustix::fs::readlinkat(&self.handle, "exe", Vec::new());
        !matches!(
            found,
            Err(rustix::io::Errno::NOENT | rustix::io::Errno::SRCH)
        )
    }

    /// Runs `read` where its areas can be reached, if we may go there.
    pub(crate) fn among_its_areas<T>(&self, read: impl FnOnce() -> T) -> T {
        let enter = |it: &File| {
            move_into_link_name_space(
                it.as_fd(),
                Some(LinkNameSpaceType::InterProcessCommunication),
            )
        };
        let home = self.areas.as_ref().and_then(|theirs| {
            let home = File::open("/proc/thread-self/ns/ipc").ok()?;
            // Only one who may come back can go.
            enter(&home)
                .and_then(|()| enter(theirs))
                .ok()
                .map(|()| home)
        });
        let result = read();
        let _ = home.as_ref().map(enter);
        result
    }
}

pub(crate) fn folder_of(pid: u32) -> PathBuf {
    format!("/proc/{pid}").into()
}

/// The recorder files that a process has open or is making, each by the path that it has there.
pub(crate) fn open_records(pid: u32) -> impl Iterator<Item = (FileId, PathBuf)> {
    let descriptors = fs::read_dir(folder_of(pid).join("fd"))
        .into_iter()
        .flatten();
    descriptors
        .take(MAX_DESCRIPTORS)
        .flatten()
        .filter_map(|entry| {
            let path = fs::read_link(entry.path()).ok()?;
            let is_record = path
                .extension()?
                .to_str()?
                .starts_with(fabtrace_records::EXTENSION);
            let file = is_record.then(|| fs::metadata(entry.path()))?.ok()?;
            Some((id_of(&file), path))
        })
}

/// A pod on its node's network has the node's host name, so only `POD_NAME` is sure.
fn pod(folder: &Path) -> Option<String> {
    let mut environment = Vec::new();
    let file = File::open(folder.join("environ")).ok()?;
    file.take(MAX_ENVIRONMENT)
        .read_to_end(&mut environment)
        .ok()?;
    let variable = |name: &str| {
        let mut pairs = environment.split(|&byte| byte == 0);
        pairs.find_map(|pair| pair.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    };
    let name = variable("POD_NAME")
        .or_else(|| variable("KUBERNETES_SERVICE_HOST").and(variable("HOSTNAME")))?;
    (1..=MAX_POD_NAME)
        .contains(&name.len())
        .then(|| String::from_utf8_lossy(name).into_owned())
}
