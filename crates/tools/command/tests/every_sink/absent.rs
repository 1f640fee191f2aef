//! Hosts that lack what some sinks need.

use std::fs;
use std::process::Command;

use fabtrace_testkit::run;
use support::{Sandbox, library};

use crate::{DEMO, RANKS, story};

/// A sandbox whose folder, on `LD_LIBRARY_PATH`, keeps these libraries from loading.
fn without(libraries: &[&str]) -> Sandbox {
    let sandbox = Sandbox::new();
    for name in libraries {
        fs::write(sandbox.path().join(name), "").unwrap();
    }
    sandbox
}

#[test]
fn the_library_needs_only_the_c_runtime() {
    let listed = run(Command::new("readelf")
        .arg("-d")
        .arg(library())
        .env("LC_ALL", "C"))
    .stdout;
    let needed = listed
        .lines()
        .filter_map(|line| line.split_once("Shared library: ["));
    let needed = Vec::from_iter(needed.filter_map(|(_, name)| name.split(".so").next()));
    let runtime = ["libc", "libm", "libdl", "libpthread", "librt", "libgcc_s"];
    let allowed = |name: &&str| runtime.contains(name) || name.starts_with("ld-linux");
    assert!(
        needed.contains(&"libc") && needed.iter().all(allowed),
        "{needed:?}"
    );
}

#[test]
fn the_library_loads_with_no_lttng_cuda_libfabric_or_libstdcxx() {
    let sandbox = without(&[
        "liblttng-ust.so.1",
        "libcuda.so.1",
        "libfabric.so.1",
        "libstdc++.so.6",
    ]);
    let loaded = run((sandbox.command("cat").arg("/proc/self/maps"))
        .env("LD_LIBRARY_PATH", sandbox.path())
        .env("LD_BIND_NOW", "1")
        .env("LD_PRELOAD", library()));
    assert_eq!(loaded.stderr, "");
    assert!(
        loaded
            .stdout
            .contains(library().file_name().unwrap().to_str().unwrap())
    );
}

#[test]
fn each_sink_that_cannot_start_warns_once_and_traffic_runs_on() {
    let sandbox = without(&["liblttng-ust.so.1", "empty.so"]);
    let demo = run((sandbox.fabtrace(DEMO))
        .env("LD_LIBRARY_PATH", sandbox.path())
        .env("FABTRACE_DIR", "/dev/null/out")
        .env("FABTRACE_SINKS", "nvtx,lttng,log,./empty.so"));
    assert!(story::of_demo(&demo.stdout).sent.messages > 0);
    let lines_with = |words: [&str; 2]| {
        let says = |line: &&str| words.iter().all(|word| line.contains(word));
        demo.stderr.lines().filter(says).count()
    };
    let warnings = [
        ["cannot load lttng-ust", "install liblttng-ust1"],
        ["cannot make /dev/null/out", "set FABTRACE_DIR"],
        ["cannot load ./empty.so", "name a sink's shared library"],
    ];
    assert_eq!(warnings.map(lines_with), [RANKS; 3], "{}", demo.stderr);
    assert_eq!(demo.stderr.lines().count(), 3 * RANKS, "{}", demo.stderr);
}
