//! Jobs that route around a rail.

use std::time::Duration;

use fabtrace_clues::{Clues, Nic, Seen};
use fabtrace_diagnose::{Collection, Kind, Packed, Place};
use fabtrace_sink::event::*;

use crate::scene::SECOND;
use crate::*;

/// Two ranks, and the rail of their link.
type Way = (usize, usize, u8);

fn link((from, to, _): Way) -> u64 {
    (from.min(to) * 100 + from.max(to)) as u64
}

/// An event about a rail that names the peer.
macro_rules! towards {
    ($name:ident, $way:expr, $peer:expr, $($field:ident $(: $value:expr)?),+) => {
        $name {
            link: link($way),
            rail: $way.2,
            rails: 2,
            peer_process: $peer.process,
            peer_pid: $peer.pid,
            peer_rank: $peer.rank,
            peer_host: $peer.host,
            $($field $(: $value)?,)+
            ..Default::default()
        }
    };
}

impl Scene {
    fn lose(&mut self, ways: &[Way]) {
        for &way @ (from, to, rail) in ways {
            for (who, peer) in [(from, to), (to, from)] {
                let peer = self.ranks[peer].process;
                self.ranks[who].emit(towards!(RailLost, way, peer, fault: Fault::RailDead));
            }
            let (link, dev, bytes) = (link(way), 0, 128 << 10);
            self.ranks[from].emit(RailResent {
                link,
                dev,
                rail,
                bytes,
            });
        }
    }

    fn restore(&mut self, ways: &[Way], duration_ns: u64, outcome: Outcome) {
        for &way @ (from, to, rail) in ways {
            let (link, dev) = (link(way), 0);
            for who in [from, to] {
                self.ranks[who].emit(RailRestored {
                    link,
                    dev,
                    rail,
                    duration_ns,
                    outcome,
                });
            }
        }
    }

    /// The senders give these rails this share, and their siblings the rest.
    fn reweight(&mut self, ways: &[Way], share: u32, gain_percent: u32) {
        for &(from, to, rail) in ways {
            let peer = self.ranks[to].process;
            for (rail, share_permille) in [(rail, share), (1 - rail, (1000 - share) % 1000)] {
                let way = (from, to, rail);
                let event = towards!(RailReweighted, way, peer, share_permille, gain_percent);
                self.ranks[from].emit(event);
            }
        }
    }

    /// Trains for about so many seconds.
    fn work(&mut self, world: &Comm, seconds: u64) {
        for _ in 0..10 * seconds {
            self.pass(90 * MS);
            self.train(world, 1);
        }
    }

    /// The rails are out for so many seconds, and then back for five.
    fn blink(&mut self, world: &Comm, ways: &[Way], seconds: u64) {
        self.lose(ways);
        self.work(world, seconds);
        self.restore(ways, seconds * SECOND, Outcome::Ok);
        self.work(world, 5);
    }

    /// The diagnosis of a watch, through summaries.
    fn watch(&self) -> Report {
        let taken = self.ranks[0].now;
        let pack = |who| {
            let recording = self.recording(who, taken);
            Packed::summary(&recording, Place::default(), Clues::default())
        };
        let bytes = Packed::join((0..self.ranks.len()).map(pack));
        let collection = Collection::parse(&bytes).unwrap();
        collection.diagnose_all(Duration::from_secs(30)).remove(0)
    }
}

fn job(ranks: usize, per_host: usize) -> (Scene, Comm) {
    let mut scene = Scene::new(1, ranks, per_host);
    for (rank, rail) in (0..ranks).flat_map(|rank| [(rank, 0), (rank, 1)]) {
        let name = format!("eth{rail}").as_str().into();
        scene.ranks[rank].emit(Rail {
            rail,
            name,
            ..Rail::default()
        });
    }
    trained_in(scene, true)
}

/// The diagnosis of a job that has lost these rails 10 s ago.
fn without(ranks: usize, per_host: usize, ways: &[Way]) -> Report {
    let (mut scene, world) = job(ranks, per_host);
    scene.lose(ways);
    scene.work(&world, 10);
    scene.diagnose()
}

fn kinds(report: &Report) -> Vec<(Kind, Option<i32>)> {
    Vec::from_iter(report.findings.iter().map(|it| (it.kind, it.culprit.rank)))
}

#[track_caller]
fn assert_blames_nobody(report: &Report) {
    assert_finds(report, Kind::LostRail, None);
    assert_eq!(report.findings[0].culprit.host, None, "{report}");
}

/// Rail 1 of rank 2, in a ring.
const NIC: [Way; 2] = [(1, 2, 1), (2, 3, 1)];

#[test]
fn a_dead_nic_is_named_with_its_cost() {
    let report = without(5, 1, &NIC);
    assert_finds(&report, Kind::LostRail, Some(2));
    let culprit = &report.findings[0].culprit;
    assert_eq!(
        (culprit.rail, culprit.nic.as_deref()),
        (Some(1), Some("eth1"))
    );
    assert_says(
        &report,
        "Rail 1 (eth1) of rank 2 (node2, pid 1002) is down, and the job has routed",
    );
    assert_says(
        &report,
        "2 links did without 1 of their 2 rails (50%) for up to 10 s, and sent 256 KiB again.",
    );
}

#[test]
fn a_lone_link_names_both_ends_unless_one_nic_says_that_it_is_down() {
    let (mut scene, world) = job(4, 1);
    scene.lose(&NIC[..1]);
    scene.work(&world, 10);
    let report = scene.diagnose();
    assert_blames_nobody(&report);
    let ends = report.findings[0].culprit.ends.clone().unwrap();
    assert_eq!(ends.map(|end| end.rank), [Some(1), Some(2)]);

    let dir = tempfile::tempdir().unwrap();
    scene.save(dir.path(), 0..4);
    let value = vec![Nic {
        name: "eth1".into(),
        up: false,
        ..Nic::default()
    }];
    let nics = Some(Seen {
        wall_ns: scene.ranks[2].now,
        value,
    });
    let clues = Clues {
        process: scene.ranks[2].process.process,
        nics,
        ..Clues::default()
    };
    clues.save(&dir.path().join("2.ftclue"), 0o600).unwrap();
    assert_finds(&diagnose(dir.path()), Kind::LostRail, Some(2));
}

#[test]
fn ranks_that_share_a_nic_are_one_witness() {
    // Rank 0 has lost two peers, but they are behind one NIC.
    assert_blames_nobody(&without(4, 2, &[(0, 2, 1), (0, 3, 1)]));
    let report = without(6, 2, &[(1, 2, 1), (3, 4, 1)]);
    assert_finds(&report, Kind::LostRail, None);
    let culprit = &report.findings[0].culprit;
    assert_eq!(
        (culprit.host.as_deref(), culprit.nic.as_deref()),
        (Some("node1"), Some("eth1"))
    );
}

#[test]
fn no_nic_is_named_where_others_fit_as_well() {
    // A switch; and the NICs of ranks 1 and 3, with an innocent between them.
    for links in [6, 4] {
        let ways = Vec::from_iter((0..links).map(|from| (from, (from + 1) % 6, 1)));
        assert_blames_nobody(&without(6, 1, &ways));
    }
    let (mut scene, world) = job(5, 1);
    scene.lose(&NIC);
    scene.work(&world, 10);
    assert_blames_nobody(&scene.diagnose_without(&[1, 3]));
}

#[test]
fn two_dead_nics_are_both_named_if_all_talk_to_all() {
    let pairs = (0..6).flat_map(|from| (from + 1..6).map(move |to| (from, to, 1)));
    let ways =
        Vec::from_iter(pairs.filter(|way| [1, 4].iter().any(|&it| it == way.0 || it == way.1)));
    let found = kinds(&without(6, 1, &ways));
    assert_eq!(
        found,
        [(Kind::LostRail, Some(1)), (Kind::LostRail, Some(4))]
    );
}

#[test]
fn a_rail_that_has_just_gone_accuses_nobody_and_is_a_note_once_it_is_back() {
    let (mut scene, world) = job(5, 1);
    scene.lose(&NIC);
    scene.work(&world, 1);
    assert_blames_nobody(&scene.diagnose());
    scene.restore(&NIC, SECOND, Outcome::Ok);
    scene.work(&world, 1);
    let report = scene.diagnose();
    assert_healthy(&report);
    assert_says(
        &report,
        "Rail 1 was lost between rank 1 and rank 2, and between rank 2 and rank 3, and no link lacks it now.",
    );
}

#[test]
fn a_brief_loss_at_the_close_of_a_link_is_a_note_once_the_job_has_worked_on() {
    let (mut scene, world) = job(5, 1);
    scene.lose(&NIC);
    scene.work(&world, 1);
    scene.restore(&NIC, SECOND, Outcome::Unfinished);
    assert_blames_nobody(&scene.diagnose());
    scene.work(&world, 5);
    assert_healthy(&scene.diagnose());
}

#[test]
fn an_older_record_does_not_keep_a_rail_out() {
    let (mut scene, world) = job(4, 1);
    scene.blink(&world, &NIC[..1], 1);
    let events = &mut scene.ranks[2].events;
    events.retain(|(_, event)| !matches!(event, Event::RailRestored(_)));
    assert_healthy(&scene.diagnose());
}

#[test]
fn a_rail_flaps_from_its_third_loss_unless_its_sibling_does_too() {
    let (mut scene, world) = job(5, 1);
    let mut crowded = scene.clone();
    for _ in 0..2 {
        scene.blink(&world, &NIC, 1);
    }
    assert_healthy(&scene.diagnose());
    scene.blink(&world, &NIC, 1);
    scene.work(&world, 40);
    for report in [scene.diagnose(), scene.watch()] {
        assert_finds(&report, Kind::LostRail, Some(2));
        assert_says(&report, "keeps failing");
        assert_says(&report, "for up to 3.0 s in 3 losses");
    }
    for rail in [0, 1, 0, 1, 1] {
        crowded.blink(&world, &[(1, 2, rail), (2, 3, rail)], 1);
    }
    assert_healthy(&crowded.diagnose());
}

#[test]
fn a_long_loss_stays_in_the_report_and_leaves_the_watch() {
    let (mut scene, world) = job(5, 1);
    scene.blink(&world, &NIC, 8);
    assert_finds(&scene.watch(), Kind::LostRail, Some(2));
    scene.work(&world, 30);
    assert_healthy(&scene.watch());
    let report = scene.diagnose();
    assert_finds(&report, Kind::LostRail, Some(2));
    assert_says(&report, "is back in use");
}

#[test]
fn a_finished_job_still_names_its_rail_without_its_rings() {
    let (mut scene, world) = job(5, 1);
    scene.lose(&NIC);
    scene.work(&world, 4);
    scene.restore(&NIC, 4 * SECOND, Outcome::Unfinished);
    let dir = tempfile::tempdir().unwrap();
    // Only the ranks that had trouble leave a dump.
    for who in 1..=3 {
        scene.ranks[who].liveness = Liveness::Exited;
        let mut recording = scene.recording(who, scene.ranks[who].now);
        recording.records = Default::default();
        recording
            .save(&dir.path().join(format!("{who}.ftrec")))
            .unwrap();
    }
    let report = diagnose(dir.path());
    assert_finds(&report, Kind::LostRail, Some(2));
    assert_says(&report, "was down, and the job routed around it");
}

#[test]
fn a_hang_or_a_death_comes_first_and_what_it_causes_is_left_out() {
    let (mut scene, world) = job(5, 1);
    let mut late = scene.clone();
    scene.lose(&NIC);
    scene.work(&world, 10);
    let mut killed = scene.clone();
    scene.post_without(&world, &[4]);
    scene.pass(20 * SECOND);
    let rail = (Kind::LostRail, Some(2));
    assert_eq!(
        kinds(&scene.diagnose()),
        [(Kind::NeverPosted, Some(4)), rail]
    );

    killed.post_without(&world, &[0]);
    killed.die(&world, 0);
    killed.pass(2 * SECOND);
    assert_eq!(kinds(&killed.diagnose()), [(Kind::Died, Some(0)), rail]);

    late.post_without(&world, &[4]);
    late.lose(&NIC);
    late.pass(20 * SECOND);
    assert_finds(&late.diagnose(), Kind::NeverPosted, Some(4));
}

#[test]
fn a_loss_long_ago_does_not_hide_a_straggler() {
    let (mut scene, world) = job(5, 1);
    scene.blink(&world, &NIC, 6);
    for _ in 0..300 {
        scene.ranks[4].now += 500 * MS;
        scene.train(&world, 1);
    }
    let found = kinds(&scene.diagnose());
    assert_eq!(
        found,
        [(Kind::LostRail, Some(2)), (Kind::Straggler, Some(4))]
    );
}

#[test]
fn the_rail_that_stands_in_is_not_called_slow() {
    let (mut scene, world) = job(5, 1);
    scene.lose(&NIC);
    scene.delays = [((1, 2, 0), 15 * MS), ((2, 3, 0), 15 * MS)].into();
    scene.work(&world, 15);
    assert_finds(&scene.diagnose(), Kind::LostRail, Some(2));
}

#[test]
fn a_slow_nic_is_named_by_its_shares_until_they_are_long_equal() {
    let (mut scene, world) = job(5, 1);
    scene.reweight(&NIC, 90, 500);
    scene.work(&world, 10);
    let report = scene.diagnose();
    assert_finds(&report, Kind::SlowRail, Some(2));
    assert_says(&report, "Rail 1 (eth1) of rank 2 (node2, pid 1002) is slow");
    assert_says(&report, "It ran at 10% of the other rails' speed.");
    assert_finds(&scene.watch(), Kind::SlowRail, Some(2));
    scene.reweight(&NIC, 0, 100);
    scene.work(&world, 35);
    assert_says(
        &scene.diagnose(),
        "was slow, and the job moved traffic off it",
    );
    assert_healthy(&scene.watch());
}

#[test]
fn a_lone_slow_link_names_both_ends() {
    let (mut scene, world) = job(4, 1);
    scene.reweight(&NIC[..1], 90, 500);
    scene.work(&world, 10);
    let report = scene.diagnose();
    assert_finds(&report, Kind::SlowRail, Some(1));
    assert_eq!(
        report.findings[0].culprit.far_end.as_ref().unwrap().rank,
        Some(2)
    );
}

#[test]
fn shares_and_times_in_transit_give_one_finding() {
    for reweighted in [&NIC[..], &NIC[..1]] {
        let (mut scene, world) = job(5, 1);
        scene.delays = NIC.map(|way| (way, 15 * MS)).into();
        scene.reweight(reweighted, 90, 500);
        scene.work(&world, 15);
        let report = scene.diagnose();
        assert_finds(&report, Kind::SlowRail, Some(2));
        assert_says(&report, "10% of the other rails' speed");
    }
}

#[test]
fn mild_or_fleeting_shares_accuse_nobody() {
    let (mut scene, world) = job(5, 1);
    scene.reweight(&NIC, 300, 124);
    scene.work(&world, 20);
    assert_healthy(&scene.diagnose());
    scene.reweight(&NIC, 90, 500);
    scene.work(&world, 1);
    scene.reweight(&NIC, 0, 100);
    assert_healthy(&scene.diagnose());
}

#[test]
fn a_rail_that_was_slow_and_is_now_dead_is_one_finding() {
    let (mut scene, world) = job(5, 1);
    scene.reweight(&NIC, 90, 500);
    scene.work(&world, 5);
    scene.lose(&NIC);
    scene.work(&world, 5);
    assert_finds(&scene.diagnose(), Kind::LostRail, Some(2));
}

#[test]
fn segments_that_are_sent_again_are_no_error_and_move_no_clock() {
    let (mut scene, world) = job(4, 1);
    scene.work(&world, 5);
    let mut again = Vec::new();
    for &(time, event) in &scene.ranks[1].events {
        if let Event::WriteSegmentStart(start @ WriteSegmentStart { rail: 1, .. }) = event {
            let WriteSegmentStart {
                conn,
                msg,
                op,
                dev,
                rail,
                bytes,
            } = start;
            let outcome = Outcome::Failed;
            let failed = WriteSegmentComplete {
                conn,
                msg,
                op,
                dev,
                rail,
                bytes,
                outcome,
            };
            // Each was first tried well before the try that arrived.
            again.extend([(time - 9 * MS, event), (time - 8 * MS, failed.into())]);
        }
    }
    let more = Vec::from_iter(again.iter().map(|&(time, event)| (time - 30 * MS, event)));
    scene.ranks[1]
        .events
        .extend(again.into_iter().chain(more).skip(2));
    let report = scene.diagnose();
    assert_healthy(&report);
    assert_eq!(report.notes, [""; 0]);
}
