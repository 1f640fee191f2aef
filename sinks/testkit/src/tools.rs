//! Runs compilers and other programs.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// What a program wrote.
#[derive(Debug)]
pub struct Printed {
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

/// The root of the repository.
pub fn repository() -> &'static Path {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    here.ancestors().nth(2).expect("this is sinks/testkit")
}

/// Runs `command`, which must exist and succeed.
#[track_caller]
pub fn run(command: &mut Command) -> Printed {
    let output = match command.stdin(Stdio::null()).output() {
        Ok(output) => output,
        Err(error) => panic!("cannot run {command:?}: {error}; `make test` installs the tools"),
    };
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    let status = output.status;
    assert!(status.success(), "{command:?}: {status}\n{stdout}{stderr}");
    Printed { stdout, stderr }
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
        .args(["rustc", "--offline", "--locked", "--target-dir"])
        .arg(&target)
        .args(["--", "-Dwarnings"])
        .current_dir(examples.join("rust-sink")));
    [in_c, target.join("debug/libtotals.so")]
}
