//! Diagnoses generated jobs of 400 and 4,096 ranks, and prints the time and memory that takes.

mod job;

use std::path::Path;
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use fabtrace_diagnose::{Kind, Options};

use crate::job::CULPRIT;

fn main() {
    // Measuring in a process of its own keeps the generator out of the peak memory.
    if let [_, flag, dir] = &env::args().collect::<Vec<_>>()[..]
        && flag == "--measure"
    {
        return measure(Path::new(dir));
    }
    for ranks in [400, 4096] {
        let dir = tempfile::tempdir().expect("there is a temporary folder");
        job::generate(ranks).save(dir.path(), 0..ranks);
        let mut command = Command::new(env::current_exe().expect("the benchmark has a path"));
        let status = command.arg("--measure").arg(dir.path()).status();
        assert!(status.is_ok_and(|status| status.success()));
    }
}

fn measure(dir: &Path) {
    let began = Instant::now();
    let report = fabtrace_diagnose::diagnose(&[dir.into()], &Options::default()).expect("it reads");
    let page = report.html();
    let took = began.elapsed().as_secs_f64();
    let first = &report.findings[0];
    assert_eq!(
        (first.kind, first.culprit.rank),
        (Kind::NeverPosted, Some(CULPRIT as i32))
    );

    let files = fabtrace_records::files_in(dir).expect("it lists");
    let size: u64 = files
        .iter()
        .flat_map(fs::metadata)
        .map(|file| file.len())
        .sum();
    println!(
        "{:>5} ranks, {:>4} MiB of files: {took:.2} s ({:.2} ms a rank), {} MiB at most, a page of {} KiB",
        files.len(),
        size >> 20,
        took * 1e3 / files.len() as f64,
        job::peak_mib(),
        page.len() >> 10,
    );
}
