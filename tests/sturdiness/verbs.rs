//! A lost rail on real verbs, in the emulated machine of `scripts/test-verbs`.

use std::process::Command;

use support::{Child, Program};

use crate::failover::{await_both, publish_longest_round};

fn run(script: &str) {
    Child::run(Command::new("sh").args(["-ec", script])).success();
}

/// The pauses are printed and not bounded, because the emulator's speed sets them.
#[test]
#[ignore = "needs the Soft-RoCE devices of `make test-verbs`"]
fn a_job_outlives_the_loss_of_either_device() {
    let program = Program::new(publish_longest_round);
    let nics = std::env::var("TEST_ROCE_NICS").expect("scripts/verbs/devices names them");
    for (rail, nic) in nics.split(',').enumerate() {
        let job = program.job(2).env("FABTRACE_FORCE_NUM_RAILS", "2");
        let mut job = job.start();
        job.get("flowing");
        run(&format!("ip link set {nic} down"));
        await_both(&mut job, "lost", rail, 1);
        job.put("enough", []);
        let longest = String::from_utf8(job.get("0.longest")).unwrap();
        println!("{longest} at most without {nic}");
        for rank in job.succeed() {
            let losses = Vec::from_iter(rank.stderr.lines().filter(|it| it.contains(" is lost")));
            let is_of_device = |loss: &str| loss.contains(&format!("from rxe{rail} "));
            assert!(matches!(losses[..], [it] if is_of_device(it)), "{rank:?}");
        }
        // A device takes no more connections once its interface has been down.
        run(&format!(
            "rdma link delete rxe{rail}; ip link set {nic} up
            rdma link add rxe{rail} type rxe netdev {nic}"
        ));
    }
}
