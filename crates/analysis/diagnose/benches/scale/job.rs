//! The job that the benchmarks diagnose.
//!
//! Each host has eight ranks, which share a communicator over NVLink. All ranks also form one ring
//! over two rails. After 200 steps, one rank skips the collective of its host.

#[path = "../../tests/verdicts/scene.rs"]
mod scene;

use std::fs;

use fabtrace_sink::event::Func;

use self::scene::{MS, SECOND, Scene};

const STEPS: usize = 200;
pub(crate) const PER_HOST: usize = 8;
pub(crate) const CULPRIT: usize = 317;
const COUNT: u64 = 1 << 20;

pub(crate) fn generate(ranks: usize) -> Scene {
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

/// The most memory that this process has had.
pub(crate) fn peak_mib() -> u64 {
    let status = fs::read_to_string("/proc/self/status").expect("this is Linux");
    let peak = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    let peak: u64 = peak
        .and_then(|kib| kib.trim().parse().ok())
        .expect("the peak is listed");
    peak >> 10
}
