//! What the clues add to a finding, and what they must not.

use fabtrace_clues::{Clues, Frame, Nic, Seen, Stack};

use crate::scene::{NEVER, SECOND};
use crate::*;

/// Diagnoses the scene with the clues that `fill` gives each rank, which is told the time.
fn with_clues(scene: &Scene, fill: impl Fn(usize, u64, &mut Clues)) -> Report {
    let dir = tempfile::tempdir().unwrap();
    scene.save(dir.path(), 0..scene.ranks.len());
    for (who, rank) in scene.ranks.iter().enumerate() {
        let mut clues = Clues {
            process: rank.process.process,
            ..Clues::default()
        };
        fill(
            who,
            scene.recording(who, 0).moment.heartbeat_wall_ns,
            &mut clues,
        );
        let path = dir.path().join(format!("{who}.ftclue"));
        clues.save(&path, 0o600).unwrap();
    }
    diagnose(dir.path())
}

fn stack(wall_ns: u64, files: &[&str]) -> Option<Seen<Stack>> {
    let frame = |file: &&str| Frame {
        file: file.to_string(),
        function: "f".into(),
        line: 7,
    };
    let value = Stack(files.iter().map(frame).collect());
    Some(Seen { wall_ns, value })
}

fn hung() -> Scene {
    let (mut scene, world) = trained(4);
    scene.post_without(&world, &[2]);
    scene.pass(60 * SECOND);
    scene
}

#[test]
fn a_stack_from_an_earlier_pause_is_not_shown() {
    for (age, is_shown) in [(SECOND, true), (61 * SECOND, false)] {
        let report = with_clues(&hung(), |_, now, clues| {
            clues.stack = stack(now - age, &["a.py"])
        });
        assert_finds(&report, Kind::NeverPosted, Some(2));
        assert_eq!(report.to_string().contains("a.py:7"), is_shown, "{report}");
    }
}

#[test]
fn names_in_a_stack_stay_text() {
    let file = "<img src=x>\x1b[2J.py";
    let report = with_clues(&hung(), |_, now, clues| {
        clues.stack = stack(now, &[&format!("/{file}")])
    });
    assert!(!format!("{report}").contains('\x1b'), "{report}");
    let page = report.html();
    assert!(page.contains("&lt;img src=x&gt;") && !page.contains("<img"));
}

#[test]
fn only_steady_stacks_in_a_collective_name_a_rank_that_nccl_does_not() {
    let (mut scene, _) = trained(4);
    scene.pass(60 * SECOND);
    for (module, is_steady, culprit) in [
        ("distributed_c10d.py", true, Some(2)),
        ("distributed_c10d.py", false, None),
        ("checkpoint/filesystem.py", true, None),
    ] {
        let report = with_clues(&scene, |who, now, clues| {
            let torch = format!("/v/site-packages/torch/distributed/{module}");
            clues.stack = stack(now, &[&torch, "a.py"][usize::from(who == 2)..]);
            clues.is_steady = is_steady;
        });
        assert_eq!(report.findings[0].culprit.rank, culprit, "{report}");
    }
}

#[test]
fn the_out_of_memory_killer_is_quoted_for_a_death_alone() {
    let (mut scene, world) = trained(4);
    scene.post_without(&world, &[]);
    for rank in [1, 0, 2, 3] {
        scene.die(&world, rank);
    }
    for (scene, victim, is_quoted) in [(&scene, 1, true), (&scene, 3, false), (&hung(), 2, false)] {
        let report = with_clues(scene, |who, _, clues| clues.out_of_memory = who == victim);
        assert_eq!(
            report.to_string().contains("out-of-memory"),
            is_quoted,
            "{report}"
        );
    }
}

#[test]
fn a_link_that_went_down_tells_which_end_of_a_stuck_path_is_at_fault() {
    let (mut scene, world) = trained(4);
    scene.delays.insert((1, 2, 1), NEVER);
    scene.post_without(&world, &[]);
    scene.pass(60 * SECOND);
    let nic = |name: &str, up, errors| Nic {
        name: name.into(),
        up,
        speed_mbps: Some(400_000),
        errors: [("link_downed".into(), errors)].into(),
        at_start: None,
    };
    let report = with_clues(&scene, |who, wall_ns, clues| {
        let since = |start: Nic, now| Nic {
            at_start: Some(start.into()),
            ..now
        };
        let value = vec![
            since(nic("spare", false, 9), nic("spare", false, 9)),
            since(
                nic("mlx5_1", true, 4),
                nic("mlx5_1", who != 2, 4 + u64::from(who == 2)),
            ),
        ];
        clues.nics = Some(Seen { wall_ns, value });
    });
    assert_finds(&report, Kind::StuckRail, Some(2));
    let quoted =
        "On the host of rank 2, mlx5_1 has its link down and has counted link_downed 1 since";
    assert!(
        report.findings[0].evidence.concat().contains(quoted),
        "{report}"
    );
    assert!(!report.to_string().contains("spare"), "{report}");
}
