//! Diagnoses generated jobs of 400 and 4,096 ranks, and prints the time and memory that takes.
//!
//! Each host has eight ranks, which share a communicator over NVLink. All ranks also form one ring
//! over two rails. After 200 steps, one rank skips the collective of its host.

#[path = "../tests/verdicts/scene.rs"]
mod scene;

use std::path::Path;
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use fabtrace_diagnose::{Kind, Options};
use fabtrace_sink::event::Func;

use crate::scene::{MS, SECOND, Scene};

const STEPS: usize = 200;
const PER_HOST: usize = 8;
const CULPRIT: usize = 317;
const COUNT: u64 = 1 << 20;

fn main() {
    // Measuring in a process of its own keeps the generator out of the peak memory.
    if let [_, flag, dir] = &env::args().collect::<Vec<_>>()[..]
        && flag == "--measure"
    {
        return measure(Path::new(dir));
    }
    for ranks in [400, 4096] {
        let dir = tempfile::tempdir().expect("there is a temporary folder");
        generate(ranks).save(dir.path(), 0..ranks);
        let mut command = Command::new(env::current_exe().expect("the benchmark has a path"));
        let status = command.arg("--measure").arg(dir.path()).status();
        assert!(status.is_ok_and(|status| status.success()));
    }
}

fn generate(ranks: usize) -> Scene {
    let mut scene = Scene::new(1, ranks, PER_HOST);
    let all: Vec<usize> = (0..ranks).collect();
    let world = scene.comm("world", all.clone(), true);
    let hosts: Vec<_> = (all.chunks(PER_HOST))
        .map(|host| scene.comm("host", host.to_vec(), false))
        .collect();
    for _ in 0..STEPS {
        scene.pass(10 * MS);
        hosts
            .iter()
            .for_each(|host| scene.collective(host, Func::AllGather, COUNT));
        scene.collective(&world, Func::AllReduce, COUNT);
    }
    for rank in (0..ranks).filter(|&rank| rank != CULPRIT) {
        scene.post(
            &hosts[rank / PER_HOST],
            rank % PER_HOST,
            Func::AllGather,
            COUNT,
        );
        if rank / PER_HOST != CULPRIT / PER_HOST {
            scene.post(&world, rank, Func::AllReduce, COUNT);
        }
    }
    scene.pass(600 * SECOND);
    scene.kill_all();
    scene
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
    let status = fs::read_to_string("/proc/self/status").expect("this is Linux");
    let peak = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    let peak: u64 = peak
        .and_then(|kib| kib.trim().parse().ok())
        .expect("the peak is listed");
    println!(
        "{:>5} ranks, {:>4} MiB of files: {took:.2} s ({:.2} ms a rank), {} MiB at most, a page of {} KiB",
        files.len(),
        size >> 20,
        took * 1e3 / files.len() as f64,
        peak >> 10,
        page.len() >> 10,
    );
}
