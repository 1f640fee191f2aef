//! Jobs that have stopped.

use fabtrace_sink::event::{OpStart, RecvStart};

use crate::scene::{NEVER, SECOND};
use crate::*;

/// The job hangs for a minute, and then all its ranks are killed.
fn killed(mut scene: Scene) -> Report {
    scene.pass(60 * SECOND);
    scene.kill_all();
    scene.diagnose()
}

#[test]
fn a_rank_that_skips_a_collective_is_named_after_all_are_killed() {
    let (mut scene, world) = trained(4);
    scene.post_without(&world, &[2]);
    let report = killed(scene);
    assert_finds(&report, Kind::NeverPosted, Some(2));
    assert_says(
        &report,
        "Rank 2 (node2, pid 1002) never posted AllReduce #12. - Ranks 0, 1 and 3 posted it",
    );
}

#[test]
fn clocks_that_are_minutes_apart_change_nothing() {
    let mut scene = Scene::new(1, 4, 1);
    for (rank, minutes) in scene.ranks.iter_mut().zip([9, 20, 0, 5]) {
        rank.offset = minutes * 60 * SECOND;
    }
    let (mut scene, world) = trained_in(scene, true);
    assert_healthy(&scene.diagnose());
    scene.post_without(&world, &[2]);
    let report = killed(scene);
    assert_finds(&report, Kind::NeverPosted, Some(2));
    assert_says(&report, "clocks were up to 20 min apart");
}

#[test]
fn ranks_that_ran_less_far_ahead_are_not_blamed() {
    for net in [true, false] {
        let (mut scene, world) = trained_in(Scene::new(1, 4, 4), net);
        scene.post_without(&world, &[3]);
        scene.post_without(&world, &[3, 1]);
        scene.post_without(&world, &[3, 1, 0]);
        assert_finds(&killed(scene), Kind::NeverPosted, Some(3));
    }
}

#[test]
fn a_frozen_rank_is_named_even_if_it_ran_furthest_ahead() {
    for net in [true, false] {
        let (mut scene, world) = trained_in(Scene::new(1, 4, 4), net);
        scene.post_without(&world, &[]);
        scene.post_without(&world, &[0]);
        scene.ranks[2].liveness = Liveness::Stopped;
        scene.pass(5 * SECOND);
        assert_finds(&scene.diagnose(), Kind::Froze, Some(2));
        let kind = if net { Kind::Froze } else { Kind::Died };
        assert_finds(&killed(scene), kind, Some(2));
    }
}

#[test]
fn a_rank_that_skips_a_collective_and_goes_on_is_a_mismatch() {
    let (mut scene, world) = trained(4);
    scene.post_without(&world, &[1]);
    (0..4).for_each(|rank| _ = scene.post(&world, rank, Func::AllGather, 64));
    let report = killed(scene);
    assert_finds(&report, Kind::Mismatch, Some(1));
    assert_says(&report, "seems to have skipped AllReduce #12");
}

#[test]
fn a_mismatch_is_found_even_if_the_job_runs_on() {
    let (mut scene, world) = trained(4);
    scene.post_without(&world, &[1]);
    scene.post(&world, 1, Func::AllGather, 64);
    scene.train(&world, 5);
    let report = scene.diagnose();
    assert_finds(&report, Kind::Mismatch, Some(1));
    assert_says(&report, "its results are wrong");
}

#[test]
fn a_different_size_is_named_only_against_a_majority_or_a_habit() {
    for (ranks, steps, culprit) in [(4, 0, Some(1)), (2, 12, Some(1)), (2, 0, None)] {
        let mut scene = Scene::new(1, ranks, 1);
        let world = scene.world(true);
        scene.train(&world, steps);
        scene.post_without(&world, &[1]);
        scene.post(&world, 1, Func::AllReduce, 7);
        let report = scene.diagnose();
        assert_finds(&report, Kind::Mismatch, culprit);
        assert_says(&report, &format!("AllReduce #{steps} (7 × ncclFloat32)"));
    }
}

#[test]
fn a_collective_that_only_one_rank_calls_blames_nobody() {
    let (mut scene, world) = trained(4);
    scene.post_without(&world, &[1, 2, 3]);
    let report = killed(scene);
    assert_finds(&report, Kind::NeverPosted, None);
    assert_says(&report, "Only rank 0 posted AllReduce #12");
}

#[test]
fn waits_are_followed_across_communicators_and_nvlink() {
    let (mut scene, world) = trained_in(Scene::new(1, 8, 4), true);
    let [left, right] = [0..4, 4..8].map(|host| scene.comm("tensor", host.collect(), false));
    for comm in [&left, &right] {
        scene.collective(comm, Func::AllReduce, COUNT);
    }
    scene.post_without(&right, &[2]);
    scene.post_without(&world, &[4, 5, 6, 7]);
    let report = killed(scene);
    assert_finds(&report, Kind::NeverPosted, Some(6));
    assert_says(&report, "on communicator \"tensor\" (ranks 4-7)");
    assert_says(&report, "Ranks 0-3 waited in turn");
}

#[test]
fn a_rank_that_went_on_to_another_communicator_is_the_odd_one_out() {
    let (mut scene, world) = trained(6);
    let group = scene.comm("group", vec![1, 3, 5], true);
    scene.post_without(&world, &[3]);
    scene.post(&group, 1, Func::AllReduce, COUNT);
    assert_finds(&killed(scene), Kind::Deadlock, Some(3));
}

#[test]
fn two_ranks_that_wait_for_each_other_blame_neither() {
    let (mut scene, world) = trained(2);
    let other = scene.comm("other", vec![0, 1], true);
    scene.post_without(&world, &[1]);
    scene.post_without(&other, &[0]);
    assert_finds(&killed(scene), Kind::Deadlock, None);
}

#[test]
fn a_receive_over_nvlink_leads_to_its_sender() {
    let (mut scene, world) = trained_in(Scene::new(1, 4, 4), false);
    scene.post_without(&world, &[1, 2]);
    let (comm, func) = (world.id, Func::Recv);
    scene.ranks[1].emit(OpStart {
        op: 99,
        comm,
        rank: 1,
        func,
        peer: 2,
        ..OpStart::default()
    });
    assert_finds(&killed(scene), Kind::NeverPosted, Some(2));
}

#[test]
fn a_rank_whose_gpu_never_began_the_collective_is_named() {
    let (mut scene, world) = trained(4);
    scene.post_without(&world, &[2]);
    scene.enqueue(&world, 2, Func::AllReduce, COUNT);
    assert_finds(&killed(scene), Kind::GpuStuck, Some(2));
}

/// NCCL 2.27 names no operation for most receives of an all-to-all, and posts them ahead of the GPU.
#[test]
fn a_stuck_gpu_is_named_though_a_nameless_receive_waits_behind_it() {
    let (mut scene, world) = trained(4);
    let conn = scene.world(true).conn(1);
    scene.post_without(&world, &[2]);
    let stuck = scene.enqueue(&world, 2, Func::AllReduce, COUNT);
    scene.ranks[2].emit(OpStart {
        op: stuck.op + 1,
        launch: stuck.launch + 1,
        func: Func::Recv,
        seq: 0,
        peer: 1,
        ..stuck
    });
    scene.ranks[2].emit(RecvStart {
        conn,
        ..RecvStart::default()
    });
    assert_finds(&killed(scene), Kind::GpuStuck, Some(2));
}

#[test]
fn a_segment_that_never_lands_names_its_rail() {
    let (mut scene, world) = trained(4);
    scene.delays.insert((1, 2, 1), NEVER);
    scene.post_without(&world, &[]);
    let report = killed(scene);
    assert_finds(&report, Kind::StuckRail, None);
    let culprit = &report.findings[0].culprit;
    let ends = culprit.ends.clone().unwrap().map(|end| end.rank);
    assert_eq!((culprit.rail, ends), (Some(1), [Some(1), Some(2)]));
}

#[test]
fn of_two_ranks_in_one_process_the_absent_one_is_named() {
    let mut scene = Scene::new(1, 1, 1);
    let pair = scene.comm("pair", vec![0, 0], true);
    scene.train(&pair, 3);
    scene.post_without(&pair, &[1]);
    assert_finds(&killed(scene), Kind::NeverPosted, Some(1));
}

#[test]
fn messages_alone_lead_to_the_rank_without_the_profiler_or_in_a_graph() {
    for (profiler, graph) in [(false, false), (true, true)] {
        let scene = Scene {
            profiler,
            graph,
            ..Scene::new(1, 4, 1)
        };
        let (mut scene, world) = trained_in(scene, true);
        assert_healthy(&scene.diagnose());
        scene.post_without(&world, &[2]);
        assert_finds(&killed(scene), Kind::NeverPosted, Some(2));
    }
}

#[test]
fn a_circle_of_messages_cannot_be_told() {
    let scene = Scene {
        profiler: false,
        ..Scene::new(1, 4, 1)
    };
    let (mut scene, world) = trained_in(scene, true);
    (0..4).for_each(|rank| _ = scene.enqueue(&world, rank, Func::AllReduce, COUNT));
    let report = killed(scene);
    assert_finds(&report, Kind::CannotTell, None);
    assert_eq!(report.verdict, Verdict::CannotTell);
}

#[test]
fn a_wait_that_is_short_or_usual_for_the_job_is_no_hang() {
    let (mut scene, world) = trained(4);
    let mut short = scene.clone();
    short.post_without(&world, &[2]);
    short.pass(700 * MS);
    assert_healthy(&short.diagnose());

    for slow in 0..4 {
        scene.ranks[slow].now += 4 * SECOND;
        scene.train(&world, 1);
    }
    scene.post_without(&world, &[2]);
    scene.pass(3 * SECOND);
    assert_healthy(&scene.diagnose());
    assert_finds(&killed(scene), Kind::NeverPosted, Some(2));
}
