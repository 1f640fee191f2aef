//! What the check makes of a launcher's variables.

use fabtrace_check::{Flags, Place};

/// The place in a few words, or the error, for `NAME=VALUE` words.
fn place(flags: &Flags, variables: &str) -> String {
    let lookup = |name: &str| {
        let mut pairs = variables.split(' ').filter_map(|word| word.split_once('='));
        pairs.rfind(|pair| pair.0 == name).map(|pair| pair.1.into())
    };
    match Place::find(flags, lookup) {
        Ok(Place { meeting: None, .. }) => "alone".into(),
        Ok(Place {
            rank,
            hosts,
            meeting: Some(at),
        }) => format!("{rank} of {hosts} at {at}"),
        Err(error) => format!("{error:#}"),
    }
}

const TORCH: &str = "RANK=2 WORLD_SIZE=4 LOCAL_WORLD_SIZE=1 MASTER_ADDR=head MASTER_PORT=6000";
const BATCH: &str = "SLURM_PROCID=0 SLURM_NTASKS=32 SLURM_JOB_NODELIST=gpu[01-04]";
const STEP: &str = "SLURM_PROCID=1 SLURM_NTASKS=32 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=3 \
    SLURM_STEP_ID=0 SLURM_STEP_NODELIST=gpu[02-04] SLURM_LAUNCH_NODE_IPADDR=10.9.9.9";

#[test]
fn launchers_are_understood() {
    let range = "FI_TCP_PORT_LOW_RANGE=50000 FI_TCP_PORT_HIGH_RANGE=50100";
    for (base, more, expected) in [
        ("", "", "alone"),
        ("", "RANK=0 WORLD_SIZE=1", "alone"),
        (BATCH, "", "alone"),
        (TORCH, "", "2 of 4 at head:6001"),
        (TORCH, "MASTER_PORT=65535", "2 of 4 at head:65534"),
        (TORCH, "MASTER_ADDR=[fd00::1]", "2 of 4 at [fd00::1]:6001"),
        (TORCH, range, "2 of 4 at head:50100"),
        (STEP, "", "1 of 3 at gpu02:29501"),
        (STEP, "WORLD_SIZE=24 RANK=", "1 of 3 at gpu02:29501"),
        (STEP, "SLURM_STEP_NODELIST=a,b[1-2]", "1 of 3 at a:29501"),
        (
            STEP,
            "SLURM_STEP_NODELIST=r[2,4]-n[07-9]x,z",
            "1 of 3 at r2-n07x:29501",
        ),
        (STEP, TORCH, "2 of 4 at head:6001"),
    ] {
        let variables = format!("{base} {more}");
        assert_eq!(
            place(&Flags::default(), &variables),
            expected,
            "{variables}"
        );
    }
}

#[test]
fn a_wrong_start_names_its_cause() {
    for (base, more, expected) in [
        ("", "RANK=1", "Set WORLD_SIZE or --hosts"),
        ("", "WORLD_SIZE=4", "set RANK or --rank"),
        (TORCH, "RANK=4", "RANK is 4, but WORLD_SIZE is 4"),
        (TORCH, "RANK=-1", "RANK=\"-1\" is not a valid number"),
        (TORCH, "WORLD_SIZE=0", "WORLD_SIZE is 0, and must be"),
        (TORCH, "MASTER_ADDR=", "MASTER_ADDR is not set"),
        (TORCH, "MASTER_PORT=70000", "MASTER_PORT=\"70000\""),
        (TORCH, "LOCAL_WORLD_SIZE=2", "--nproc-per-node 1"),
        (
            STEP,
            "SLURM_STEP_NUM_TASKS=24",
            "--ntasks=3 --ntasks-per-node=1",
        ),
        (
            STEP,
            "SLURM_STEP_NUM_TASKS=24 RANK=1 WORLD_SIZE=24",
            "--ntasks=3 --ntasks-per-node=1",
        ),
        (STEP, "SLURM_STEP_NODELIST=gpu[1", "is no list of nodes"),
    ] {
        let said = place(&Flags::default(), &format!("{base} {more}"));
        assert!(said.contains(expected), "{more}: {said}");
    }
}

#[test]
fn flags_come_before_variables() {
    for (meet, variables, expected) in [
        ("node0", "", "1 of 2 at node0:29501"),
        ("node0", TORCH, "1 of 2 at node0:6001"),
        ("10.0.0.1:7", STEP, "1 of 2 at 10.0.0.1:7"),
        ("fd00::7", "", "1 of 2 at [fd00::7]:29501"),
        ("[fd00::1]:7", "", "1 of 2 at [fd00::1]:7"),
        (
            "node0:x",
            "",
            "--meet \"node0:x\" is neither HOST nor HOST:PORT",
        ),
    ] {
        let flags = Flags {
            rank: Some(1),
            hosts: Some(2),
            meet: Some(meet.into()),
        };
        assert_eq!(place(&flags, variables), expected);
    }
}
