//! Hosts with RDMA cards and GPUs, played by a stand-in libfabric and a stand-in CUDA driver.

use std::fs;
use std::path::Path;
use std::process::Command;

use support::{Child, Job, Program};

/// A job of one rank whose libfabric offers `provider`, on a host with `traits`.
pub(crate) fn host(program: &Program, provider: &str, traits: &str) -> Job {
    let job = program.job(1);
    let folder = job.sandbox().path().to_owned();
    let real = Child::run(Command::new("cc").arg("-print-file-name=libfabric.so.1")).success();
    let real = format!("-DREAL_LIBFABRIC={:?}", real.stdout.trim());
    compile(
        "libfabric.c",
        &folder.join("libfabric.so.1"),
        &[&real, "-Wl,--version-script=libfabric.map"],
    );
    let incomplete = traits
        .contains("incomplete-driver")
        .then_some("-DINCOMPLETE");
    compile("cuda.c", &folder.join("libcuda.so"), incomplete.as_slice());
    job.env("LD_LIBRARY_PATH", folder)
        .env("STAND_IN_PROVIDER", provider)
        .env("STAND_IN_TRAITS", traits)
}

/// In a rank, what the stand-ins have recorded since this was last called.
pub(crate) fn calls() -> Vec<String> {
    let calls = fs::read_to_string("calls").unwrap_or_default();
    fs::write("calls", "").unwrap();
    calls.lines().map(str::to_owned).collect()
}

fn compile(source: &str, library: &Path, flags: &[&str]) {
    let mut cc = Command::new("cc");
    cc.current_dir(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/fabric/stand_in"
    ));
    cc.args(["-shared", "-fPIC", "-Wall", "-Werror", source, "-ldl", "-o"])
        .arg(library);
    Child::run(cc.args(flags)).success();
}
