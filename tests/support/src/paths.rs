//! Finding what was built and the tools that read it.

use std::env;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// The root of the checkout.
pub fn repository() -> &'static Path {
    (Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2)).expect("this is tests/support")
}

/// The plugin library that was built with this test.
pub fn library() -> PathBuf {
    built("TEST_LIBRARY", "libnccl_net_fabtrace.so")
}

/// The `fabtrace` command that was built with this test.
pub fn command() -> PathBuf {
    built("TEST_COMMAND", "fabtrace")
}

fn built(variable: &str, name: &str) -> PathBuf {
    if let Some(path) = env::var_os(variable) {
        return std::path::absolute(path).expect(variable);
    }
    let test = env::current_exe().expect("the test binary has a path");
    let mut beside = test
        .ancestors()
        .skip(1)
        .take(2)
        .map(|folder| folder.join(name));
    (beside.find(|path| path.is_file()))
        .unwrap_or_else(|| panic!("no {name} beside {}: set {variable}", test.display()))
}

/// A path under `target/tools`, or `None` after a loud [`skip`].
pub fn tool(relative: &str) -> Option<PathBuf> {
    let path = repository().join("target/tools").join(relative);
    if !path.exists() {
        skip(&format!(
            "{} is missing, and `make test` installs it",
            path.display()
        ));
        return None;
    }
    Some(path)
}

/// The Python of the tools' virtual environment, or `None` after a loud [`skip`].
pub fn python() -> Option<PathBuf> {
    tool("venv/bin/python")
}

/// The folder that `LD_LIBRARY_PATH` names for libfabric 2, or `None` after a loud [`skip`].
pub fn libfabric2() -> Option<PathBuf> {
    tool("libfabric2/lib")
}

/// A program on `PATH` or among the administrator's, or `None` after a loud [`skip`].
pub fn program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/usr/sbin".into()]);
    let found = folders
        .map(|folder| folder.join(name))
        .find(|path| path.is_file());
    if found.is_none() {
        skip(&format!("{name} is missing, and `make test` installs it"));
    }
    found
}

/// Says that this test is skipped, past the harness's capture. In CI it fails the test instead.
#[track_caller]
pub fn skip(why: &str) {
    assert!(
        env::var_os("CI").is_none_or(|ci| ci != "true"),
        "CI may not skip this test: {why}"
    );
    let thread = std::thread::current();
    let _ = writeln!(
        io::stderr(),
        "SKIPPED {}: {why}",
        thread.name().unwrap_or("a test")
    );
}
