//! The variables that make NCCL use fabtrace.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, anyhow, bail};
use fabtrace_settings::Loaded;

use super::library::INSTALLED;

/// Which halves of the library NCCL is to use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Halves {
    /// The transport and the profiler.
    Both,
    /// The profiler, over whatever transport the job has.
    ProfilerOnly,
}

const PROFILER: &str = "NCCL_PROFILER_PLUGIN";

/// Words that show a command to start its ranks on other hosts, or in another environment than ours.
const ELSEWHERE: &[&str] = &[
    "srun",
    "sbatch",
    "salloc",
    "mpirun",
    "mpiexec",
    "ssh",
    "pdsh",
    "docker",
    "podman",
    "apptainer",
    "singularity",
    "enroot",
    "conda",
    "mamba",
    "micromamba",
    "pixi",
    "env",
    "export",
    "module",
    "source",
];

/// Whether the ranks of `command` will find what we find. A shell script may do anything.
pub(super) fn starts_here(command: &[OsString]) -> bool {
    let text = command.join(OsStr::new(" "));
    let text = text.to_string_lossy();
    let mut words = text.split(|c: char| c.is_whitespace() || "/;&|(".contains(c));
    !words.any(|word| ELSEWHERE.contains(&word) || word.ends_with(".sh"))
}

/// What to add to this process's environment so that NCCL loads `library`. If the ranks start
/// `here`, it is an error that the transport cannot.
pub(crate) fn environment(
    library: &Path,
    halves: Halves,
    here: bool,
) -> anyhow::Result<Vec<(&'static str, OsString)>> {
    // NCCL 2.27 takes no path in its plugin variables, so the loader must find the file by name.
    let (dir, file) = (library.parent().zip(library.file_name()))
        .with_context(|| format!("{} is not a file", library.display()))?;
    let mut variables = vec![("LD_LIBRARY_PATH", loader_path_with(dir)?)];

    if halves == Halves::Both {
        // Up to NCCL 2.20, only the short form works.
        let short = (file == INSTALLED).then_some(OsStr::new("fabtrace"));
        variables.push(("NCCL_NET_PLUGIN", short.unwrap_or(file).into()));
        // Without this, NCCL falls back to its own transports when ours cannot start.
        variables.push(("NCCL_NET", "fabtrace".into()));
        variables.extend(for_the_fabric(here)?);
    }
    variables.push((PROFILER, profilers(file, halves)));
    // Our warnings go through NCCL's logger, which is silent by default.
    if env::var_os("NCCL_DEBUG").is_none() {
        variables.push(("NCCL_DEBUG", "WARN".into()));
    }
    Ok(variables)
}

/// The value of [`PROFILER`], given the `file` that holds ours.
fn profilers(file: &OsStr, halves: Halves) -> OsString {
    let Some(chosen) = env::var_os(PROFILER).filter(|name| !name.is_empty()) else {
        return file.into();
    };
    // The transport works under any profiler, and from 2.32.7 NCCL adds the transport's own to it.
    if halves == Halves::Both {
        return chosen;
    }
    let names = chosen.as_bytes().split(|&byte| byte == b',');
    let names = names.map(|name| OsStr::from_bytes(name.trim_ascii()));
    let is_other = |name: &&OsStr| {
        !name.is_empty() && !name.eq_ignore_ascii_case("none") && !Path::new(name).ends_with(file)
    };
    let mut list: Vec<_> = names.filter(is_other).collect();
    // An earlier NCCL would load nothing from a list, and only the user knows which the job has.
    if !list.is_empty() && !chosen.as_bytes().contains(&b',') {
        let other = list.remove(0).display();
        let _ = writeln!(
            io::stderr(),
            "fabtrace: our profiler takes the place of {other}; with NCCL 2.32.7 or later, \
             {PROFILER}={other}, (with the comma) runs both"
        );
    }
    list.push(file);
    list.join(OsStr::new(","))
}

/// What this host's provider and topology need.
fn for_the_fabric(here: bool) -> anyhow::Result<Vec<(&'static str, OsString)>> {
    // libfabric and CUDA may start threads. Started from this one, they take none of our signals.
    let asking = fabtrace_guest::spawn("fabtrace-probe", move || {
        let settings = Loaded::from_env().settings;
        let answer = fabtrace_ofi::required_env(&settings);
        let is_fatal = here && answer.is_err() && fabtrace_ofi::has_nics(&settings).is_err();
        (answer, is_fatal)
    })?;
    let (answer, is_fatal) = asking.join().map_err(|_| anyhow!("cannot ask libfabric"))?;
    if let (Err(error), true) = (&answer, is_fatal) {
        bail!(
            "the transport cannot start on this host: {error}\n--profiler-only keeps the job's own \
             transport, and --no-check starts a job whose ranks run elsewhere"
        );
    }
    Ok(answer.unwrap_or_else(|error| {
        let _ = writeln!(
            io::stderr(),
            "fabtrace: no variables are set for the fabric: {error}"
        );
        Vec::new()
    }))
}

/// `LD_LIBRARY_PATH`, with `dir` first and nowhere else.
fn loader_path_with(dir: &Path) -> anyhow::Result<OsString> {
    let before = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
    let others = before.iter().flat_map(env::split_paths);
    let dirs = std::iter::once(dir.to_owned()).chain(others.filter(|other| other != dir));
    env::join_paths(dirs).with_context(|| format!("{} cannot go on LD_LIBRARY_PATH", dir.display()))
}
