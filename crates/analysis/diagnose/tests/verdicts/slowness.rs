//! Jobs that run, but slowly.

use fabtrace_sink::Event;
use fabtrace_sink::event::{PollGap, Rail};

use crate::scene::SECOND;
use crate::*;

fn train_with(mut scene: Scene, mut each_step: impl FnMut(&mut Scene, usize)) -> Report {
    let world = scene.world(true);
    for step in 0..40 {
        each_step(&mut scene, step);
        scene.train(&world, 1);
    }
    scene.diagnose()
}

#[test]
fn a_steadily_late_rank_is_named_with_or_without_the_profiler() {
    for profiler in [true, false] {
        let scene = Scene {
            profiler,
            ..Scene::new(1, 4, 1)
        };
        let report = train_with(scene, |scene, _| scene.ranks[3].now += 20 * MS);
        assert_finds(&report, Kind::Straggler, Some(3));
        assert_says(&report, "51% waiting for peers");
    }
}

#[test]
fn lateness_that_moves_about_or_happens_once_is_no_finding() {
    for profiler in [true, false] {
        let scene = Scene {
            profiler,
            ..Scene::new(1, 4, 1)
        };
        assert_healthy(&train_with(scene.clone(), |scene, step| {
            scene.ranks[step % 4].now += 20 * MS;
        }));
        assert_healthy(&train_with(scene, |scene, step| {
            scene.ranks[1].now += if step == 9 { 5 * SECOND } else { 0 };
        }));
    }
}

#[test]
fn lateness_that_costs_too_little_to_tell_from_bad_luck_is_no_finding() {
    assert_healthy(&train_with(Scene::new(1, 4, 1), |scene, _| {
        scene.ranks[3].now += 10 * MS;
    }));
}

#[test]
fn lateness_that_a_shortage_of_cores_explains_is_no_finding() {
    let gap = PollGap {
        dev: 0,
        duration_ns: 10 * MS,
    };
    assert_healthy(&train_with(Scene::new(1, 4, 4), |scene, _| {
        scene.ranks[3].now += 20 * MS;
        scene.ranks.iter_mut().for_each(|rank| rank.emit(gap));
    }));
}

#[test]
fn a_rank_that_was_kept_waiting_elsewhere_is_not_late_itself() {
    let mut scene = Scene::new(1, 6, 1);
    let pair = scene.comm("pair", vec![0, 5], true);
    let rest = scene.comm("rest", (0..5).collect(), true);
    for _ in 0..30 {
        scene.ranks[5].now += 40 * MS;
        scene.collective(&pair, Func::AllReduce, COUNT);
        scene.train(&rest, 1);
    }
    assert_finds(&scene.diagnose(), Kind::Straggler, Some(5));
}

#[test]
fn a_slow_rail_is_named_with_its_direction_whatever_the_clocks() {
    let cases: [(&[(usize, usize)], &str); 2] = [
        (
            &[(2, 3)],
            "Rail 1 is slow from rank 2 (node2, pid 1002) to rank 3",
        ),
        (&[(1, 2), (2, 3)], "Rail 1 is slow both to and from rank 2"),
    ];
    for (paths, summary) in cases {
        let mut scene = Scene::new(1, 5, 1);
        scene.ranks[3].offset = 50 * MS;
        scene.delays = paths
            .iter()
            .map(|&(from, to)| ((from, to, 1), 15 * MS))
            .collect();
        let report = train_with(scene, |_, _| {});
        assert_finds(&report, Kind::SlowRail, Some(2));
        assert_says(&report, summary);
        assert_says(&report, "15 ms late");
    }
}

#[test]
fn a_slow_receiver_is_told_from_its_senders() {
    let mut scene = Scene::new(1, 4, 1);
    let backwards = scene.comm("backwards", vec![3, 2, 1, 0], true);
    scene.delays = [((0, 1, 0), 15 * MS), ((2, 1, 0), 15 * MS)].into();
    let report = train_with(scene, |scene, _| scene.train(&backwards, 1));
    assert_finds(&report, Kind::SlowRail, Some(1));
    assert_says(&report, "Rail 0 is slow into rank 1");
}

#[test]
fn a_rail_that_is_slow_everywhere_blames_no_rank() {
    let mut scene = Scene::new(1, 4, 1);
    scene.delays = (0..4)
        .map(|from| ((from, (from + 1) % 4, 1), 15 * MS))
        .collect();
    assert_finds(&train_with(scene, |_, _| {}), Kind::SlowRail, None);
}

/// Its segments of large messages, which queue, are as long as the other's of small ones.
#[test]
fn a_first_rail_with_half_a_share_is_not_called_slow() {
    const QUEUEING: u64 = 15 * MS;
    let mut scene = Scene::new(1, 2, 1);
    let world = scene.world(true);
    // What each rail's usual segment is divided by. The first has next to nothing of small messages.
    for (delay, divisors) in [(QUEUEING, [2, 1]), (0, [64, 2])] {
        let ways = [(0, 1, 0), (0, 1, 1), (1, 0, 0), (1, 0, 1)];
        scene.delays = ways.map(|way| (way, delay)).into();
        let before = Vec::from_iter(scene.ranks.iter().map(|rank| rank.events.len()));
        scene.train(&world, 20);
        for (rank, before) in scene.ranks.iter_mut().zip(before) {
            for (_, event) in &mut rank.events[before..] {
                let (rail, bytes) = match event {
                    Event::WriteSegmentStart(it) => (it.rail, &mut it.bytes),
                    Event::RecvSegmentComplete(it) => (it.rail, &mut it.bytes),
                    _ => continue,
                };
                *bytes /= divisors[usize::from(rail)];
            }
        }
    }
    assert_healthy(&scene.diagnose());
}

/// A ring trains over these NICs. `late` gives the rails that take longer from each rank.
fn train_on(nics: [&str; 4], late: &[&[u8]]) -> Report {
    let ways = late.iter().enumerate().flat_map(|(from, rails)| {
        (rails.iter()).map(move |&rail| (from, (from + 1) % late.len(), rail))
    });
    let mut scene = Scene {
        rails: 4,
        delays: ways.map(|way| (way, 15 * MS)).collect(),
        ..Scene::new(1, late.len(), 1)
    };
    for rank in &mut scene.ranks {
        for (rail, nic) in (0..).zip(nics) {
            rank.emit(Rail {
                rail,
                name: nic.into(),
                provider: "tcp".into(),
                ..Rail::default()
            });
        }
    }
    train_with(scene, |_, _| {})
}

/// It takes small messages only while they can leave at once, and the others take all that queue.
#[test]
fn rails_of_one_nic_are_not_measured_by_the_first() {
    let (others, all): (&[u8], &[u8]) = (&[1, 2, 3], &[0, 1, 2, 3]);
    assert_healthy(&train_on(["eth0"; 4], &[others; 2]));
    // Its segments of large messages do queue.
    assert_healthy(&train_on(["eth0"; 4], &[all, all, others, others]));
    for (nics, late) in [
        (["eth0"; 4], &[0][..]),
        (["eth0"; 4], &[1, 2]),
        (["eth0", "eth1", "eth2", "eth3"], others),
    ] {
        let kinds = Vec::from_iter(train_on(nics, &[late; 2]).findings.iter().map(|it| it.kind));
        assert!(kinds.contains(&Kind::SlowRail), "{nics:?}, {late:?}");
    }
}

#[test]
fn a_slow_nic_with_four_rails_is_named() {
    let all = &[0, 1, 2, 3];
    let report = train_on(["eth0"; 4], &[&[], all, all, &[], &[]]);
    assert_finds(&report, Kind::SlowRail, Some(2));
}

#[test]
fn a_proxy_that_is_mostly_away_is_named() {
    let mut scene = Scene::new(1, 4, 1);
    scene.delays = [((0, 1, 0), 30 * MS), ((0, 1, 1), 30 * MS)].into();
    let gap = PollGap {
        dev: 0,
        duration_ns: 30 * MS,
    };
    let report = train_with(scene, |scene, _| scene.ranks[1].emit(gap));
    assert_finds(&report, Kind::NotPolling, Some(1));
}
