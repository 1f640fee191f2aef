//! Jobs in which something failed.

use crate::scene::SECOND;
use crate::*;

#[test]
fn the_first_death_of_a_cascade_is_named_with_or_without_its_record() {
    let (mut scene, world) = trained(6);
    scene.post_without(&world, &[]);
    for rank in [4, 3, 5, 2, 0, 1] {
        scene.die(&world, rank);
    }
    assert_finds(&scene.diagnose(), Kind::Died, Some(4));
    assert_finds(&scene.diagnose_without(&[4]), Kind::Died, Some(4));
}

#[test]
fn a_watchdog_that_ends_a_hang_is_not_its_cause() {
    let (mut scene, world) = trained(4);
    scene.post_without(&world, &[2]);
    scene.pass(600 * SECOND);
    let mut aborted = scene.clone();
    aborted.fail(0, world.conn(0), Direction::Send, Fault::Aborted);
    aborted.fail(0, world.conn(3), Direction::Recv, Fault::Aborted);
    for mut scene in [scene, aborted] {
        for rank in [0, 2, 1, 3] {
            scene.die(&world, rank);
            scene.pass(3 * SECOND);
        }
        assert_finds(&scene.diagnose(), Kind::NeverPosted, Some(2));
    }
}

#[test]
fn a_working_job_that_is_killed_blames_nobody() {
    let (mut scene, world) = trained(6);
    scene.post_without(&world, &[5]);
    let mut noticed = scene.clone();
    scene.kill_all();
    assert_healthy(&scene.diagnose());
    assert_says(&scene.diagnose(), "The record cannot tell what did that");

    noticed.die(&world, 0);
    noticed.kill_all();
    assert_finds(&noticed.diagnose(), Kind::CannotTell, None);
}

#[test]
fn ranks_that_leave_one_by_one_after_their_work_are_healthy() {
    let (mut scene, world) = trained(4);
    for rank in [1, 2, 3, 0] {
        scene.die(&world, rank);
        scene.pass(10 * SECOND);
    }
    assert_healthy(&scene.diagnose());
}

#[test]
fn a_host_that_vanishes_is_named() {
    let (mut scene, world) = trained_in(Scene::new(1, 6, 2), true);
    scene.post_without(&world, &[2, 3]);
    scene.pass(60 * SECOND);
    scene.fail(1, world.conn(1), Direction::Send, Fault::PeerUnreachable);
    scene.fail(4, world.conn(3), Direction::Recv, Fault::PeerUnreachable);
    let report = scene.diagnose_without(&[2, 3]);
    assert_finds(&report, Kind::NoRecord, None);
    assert_eq!(report.findings[0].culprit.host.as_deref(), Some("node1"));
}

#[test]
fn a_host_that_is_cut_off_is_named_though_it_blames_the_others() {
    let (mut scene, world) = trained(4);
    for (from, to) in [(1, 2), (2, 3)] {
        scene.fail(
            from,
            world.conn(from),
            Direction::Send,
            Fault::PeerUnreachable,
        );
        scene.fail(
            to,
            world.conn(from),
            Direction::Recv,
            Fault::PeerUnreachable,
        );
    }
    assert_finds(&scene.diagnose(), Kind::Failed, Some(2));
}

#[test]
fn a_fabric_error_names_its_rail_and_not_those_who_followed() {
    let (mut scene, world) = trained(4);
    scene.post_without(&world, &[]);
    scene.fail(1, world.conn(1), Direction::Send, Fault::Fabric);
    for rank in [1, 2, 0, 3] {
        scene.die(&world, rank);
    }
    let report = scene.diagnose();
    assert_finds(&report, Kind::Failed, Some(1));
    assert_eq!(report.findings[0].culprit.rail, Some(1));
}

#[test]
fn a_rank_that_dies_while_the_others_wait_outside_nccl_is_named() {
    let (mut scene, _) = trained_in(Scene::new(1, 4, 4), false);
    scene.ranks[1].liveness = fabtrace_records::Liveness::Dead;
    scene.pass(60 * SECOND);
    assert_finds(&scene.diagnose(), Kind::Died, Some(1));
}
