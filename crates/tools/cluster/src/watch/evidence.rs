//! Saves what a finding rests on, in a folder of its own.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use fabtrace_diagnose::{Report, SUMMARIES_EXTENSION};

use super::case::Alert;

const PREFIX: &str = "finding-";
/// How many findings keep their folders.
const KEPT: usize = 200;

/// Makes the folder now, so that a wrong one is not first noticed at a finding.
pub(super) fn prepare(dir: &Path) -> io::Result<()> {
    fs::create_dir_all(dir).map_err(|error| explain(dir, &error))
}

/// `files` hold the summaries that the report was made from. Returns the folder.
pub(super) fn save(
    dir: &Path,
    alert: &Alert,
    report: &Report,
    files: &[Vec<u8>],
) -> io::Result<PathBuf> {
    let job = alert.job_id.as_deref().unwrap_or("job");
    let job = job.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    let name = format!("{PREFIX}{:.3}-{job}-{}", crate::now(), alert.kind.name());
    let folder = std::path::absolute(dir.join(name))?;
    prune(dir);
    let write = || {
        // It holds the stacks of some user's job.
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&folder)?;
        fs::write(folder.join("report.html"), report.html())?;
        fs::write(folder.join("report.txt"), report.to_string())?;
        fs::write(
            folder.join("report.json"),
            serde_json::to_string(report)? + "\n",
        )?;
        let name = |number| folder.join(format!("{number}.{SUMMARIES_EXTENSION}"));
        (0_usize..)
            .zip(files)
            .try_for_each(|(number, file)| fs::write(name(number), file))
    };
    write().map_err(|error| explain(&folder, &error))?;
    Ok(folder)
}

/// Makes room for one more. The names begin with the time.
fn prune(dir: &Path) {
    let is_ours = |path: &PathBuf| {
        let name = path
            .file_name()
            .and_then(|name| name.to_str()?.strip_prefix(PREFIX));
        let time = name.and_then(|name| name.split_once('-'));
        time.is_some_and(|(time, _)| time.parse::<f64>().is_ok())
            && path.join("report.html").exists()
    };
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut folders = Vec::from_iter(entries.map(|entry| entry.path()).filter(is_ours));
    folders.sort();
    for folder in folders.iter().rev().skip(KEPT - 1) {
        let _ = fs::remove_dir_all(folder);
    }
}

fn explain(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(
        error.kind(),
        format!("cannot write in {}: {error}", path.display()),
    )
}
