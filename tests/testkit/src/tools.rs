//! Runs compilers and other programs.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use support::{Child, Finished, repository};

/// Runs `command`, which must exist and succeed.
#[track_caller]
pub fn run(command: &mut Command) -> Finished {
    Child::run(command).success()
}

/// Builds the C file `source` into `library`, with the sink header on the include path.
pub fn c_library(source: &Path, library: &Path, flags: &[&str]) {
    run(Command::new("cc")
        .args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"])
        .args(flags)
        .arg("-I")
        .arg(repository().join("sinks/core/include"))
        .args([source, Path::new("-o"), library]));
}

/// Builds the C example into `dir` and the Rust example as a user would, outside the workspace.
pub fn example_sinks(dir: &Path) -> [PathBuf; 2] {
    let (examples, in_c) = (repository().join("examples"), dir.join("libtotals.so"));
    c_library(&examples.join("c-sink/totals.c"), &in_c, &[]);
    let target = repository().join("target/rust-sink");
    run(Command::new(env!("CARGO"))
        .args(["rustc", "--offline", "--target-dir"])
        .arg(&target)
        .args(["--", "-Dwarnings"])
        .current_dir(examples.join("rust-sink")));
    [in_c, target.join("debug/libtotals.so")]
}

/// Lets a test have a process of its own, for the libraries that read the environment once.
///
/// In the process that this makes, it gives `None`. Elsewhere it gives the command that runs the
/// calling test again.
pub fn own_process() -> Option<Command> {
    const MARK: &str = "TEST_HAS_OWN_PROCESS";
    env::var_os(MARK).is_none().then(|| {
        let mut command = Command::new(env::current_exe().unwrap());
        let test = thread::current()
            .name()
            .expect("a test's thread")
            .to_owned();
        command
            .args(["--exact", "--nocapture", &test])
            .env(MARK, "1");
        command
    })
}
