//! Decides whether tcp's rails get progress threads.

use std::{fmt, fs, thread};

use crate::quirks::Medium;

/// With fewer CPUs to a rank, spinning threads would compete with the job's own.
const CPUS_WANTED: usize = 8;

/// What the host has to spare.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Host {
    gpus: usize,
    online_cpus: usize,
    /// Those that this process may use, by its affinity and its quota.
    allowed_cpus: usize,
}

impl Host {
    /// This host. A sandbox may hide its PCI tree, and show GPUs only as device files.
    pub(crate) fn this(pci_gpus: usize) -> Self {
        let is_gpu = |file: &fs::DirEntry| {
            let name = file.file_name();
            let number = name.to_str().and_then(|name| name.strip_prefix("nvidia"));
            number.is_some_and(|number| number.parse::<u32>().is_ok())
        };
        let files = fs::read_dir("/dev").into_iter().flatten().flatten();
        // SAFETY: it only reads a number.
        let online = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
        Self {
            gpus: pci_gpus.max(files.filter(is_gpu).count()),
            online_cpus: online.try_into().unwrap_or(1),
            allowed_cpus: thread::available_parallelism().map_or(1, usize::from),
        }
    }
}

/// The decision and its reason. It displays as the end of a sentence about progress threads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Threads {
    /// As the setting says.
    Set(bool),
    NotNativeTcp,
    NoGpu,
    /// By the number of CPUs that a rank can count on.
    Cpus(usize),
}

impl Threads {
    pub(crate) fn decide(setting: Option<bool>, medium: Medium, host: Host) -> Self {
        match (setting, host.online_cpus.checked_div(host.gpus)) {
            _ if medium != Medium::Tcp => Self::NotNativeTcp,
            (Some(on), _) => Self::Set(on),
            (None, None) => Self::NoGpu,
            (None, Some(share)) => Self::Cpus(share.min(host.allowed_cpus)),
        }
    }

    pub(crate) fn are_on(self) -> bool {
        matches!(self, Self::Set(true) | Self::Cpus(CPUS_WANTED..))
    }
}

impl fmt::Display for Threads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.are_on() {
            "are on: "
        } else {
            "are off: "
        })?;
        match self {
            Self::Set(_) => f.write_str("FABTRACE_PROGRESS_THREADS says so"),
            Self::NotNativeTcp => f.write_str("they are only for native tcp"),
            Self::NoGpu => f.write_str("the host has no GPU"),
            Self::Cpus(cpus) => write!(f, "a rank has {cpus} CPU(s), and they need {CPUS_WANTED}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_needs_native_tcp_a_gpu_and_eight_cpus_to_a_rank() {
        for (setting, medium, [gpus, online_cpus, allowed_cpus], on) in [
            (None, Medium::Tcp, [1, 8, 8], true),
            (None, Medium::Tcp, [8, 64, 8], true),
            (None, Medium::Tcp, [8, 63, 63], false),
            (None, Medium::Tcp, [1, 64, 7], false),
            (None, Medium::Tcp, [0, 64, 64], false),
            (None, Medium::LayeredTcp, [1, 64, 64], false),
            (Some(true), Medium::Rdma, [1, 64, 64], false),
            (Some(true), Medium::Tcp, [0, 1, 1], true),
            (Some(false), Medium::Tcp, [1, 64, 64], false),
        ] {
            let host = Host {
                gpus,
                online_cpus,
                allowed_cpus,
            };
            let threads = Threads::decide(setting, medium, host);
            assert_eq!(threads.are_on(), on, "{setting:?} {medium:?} {host:?}");
        }
    }
}
