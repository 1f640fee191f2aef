//! Temporary folders, and commands that stay inside them and on loopback.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

/// Variables with these prefixes would change what a test measures.
const UNINHERITED: [&str; 10] = [
    "FABTRACE_",
    "OFI_NCCL_",
    "NCCL_",
    "FI_",
    "NVTX_",
    "SLURM_",
    "OMPI_",
    "PMI",
    "TORCHELASTIC_",
    "RANK",
];

/// A temporary folder, removed when this is dropped.
#[derive(Debug)]
pub struct Sandbox(TempDir);

impl Default for Sandbox {
    fn default() -> Self {
        Self::new()
    }
}

impl Sandbox {
    /// Makes an empty one.
    pub fn new() -> Self {
        Self(TempDir::with_prefix("fabtrace-").expect("a temporary folder can be made"))
    }

    /// The folder, which is where its commands start.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Its commands' `FABTRACE_DIR`, which is theirs to make.
    pub fn dir(&self) -> PathBuf {
        self.path().join("out")
    }

    /// Its commands' `FABTRACE_RUN_DIR`, which is theirs to make.
    pub fn run_dir(&self) -> PathBuf {
        self.path().join("run")
    }

    /// The files of [`dir`](Self::dir) with this extension, sorted.
    pub fn files(&self, extension: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.dir()).into_iter().flatten().flatten();
        let mut files: Vec<_> = (entries.map(|entry| entry.path()))
            .filter(|path| path.extension() == Some(extension.as_ref()))
            .collect();
        files.sort();
        files
    }

    /// A command with none of the caller's settings, whose traffic stays on loopback.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let extra = env::var("TEST_ENV").unwrap_or_default();
        let mut command = Command::new(program);
        for (name, _) in env::vars_os() {
            if (UNINHERITED.iter()).any(|prefix| name.to_string_lossy().starts_with(prefix)) {
                command.env_remove(name);
            }
        }
        for name in ["TEST_LIBRARY", "TEST_COMMAND"] {
            // The command starts in another folder.
            let path = env::var_os(name).map(|path| std::path::absolute(path).expect(name));
            command.envs(path.map(|path| (name, path)));
        }
        command
            .current_dir(self.path())
            .envs(fabtrace_driver::workers::LOOPBACK)
            // Otherwise the rails would depend on whether this machine has a GPU.
            .env("FABTRACE_PROGRESS_THREADS", "off")
            .envs(
                extra
                    .split_whitespace()
                    .filter_map(|word| word.split_once('=')),
            )
            .env("FABTRACE_DIR", self.dir())
            .env("FABTRACE_RUN_DIR", self.run_dir());
        command
    }

    /// The built `fabtrace`, as a [`command`](Self::command) with these arguments.
    pub fn fabtrace(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(crate::command());
        command.args(arguments);
        command
    }
}
