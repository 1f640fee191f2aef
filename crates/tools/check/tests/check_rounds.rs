//! The choice of pairs and the blame, on networks that are functions.

use std::collections::BTreeSet;

use fabtrace_check::rounds::{Cause, Failure, MAX_RETESTS, Outcome, Rounds, Shape, Trial};
use fastrand::Rng;

const FULL: u64 = 1_000_000_000;
const RATED: u32 = 10_000;

/// The position, the shape and the ranks of a fault.
type Found = (usize, Shape, Vec<usize>);

fn failed(cause: Cause) -> Outcome {
    Err(Failure { cause, quote: None })
}

fn start(hosts: usize, nics: usize) -> Rounds {
    Rounds::new((0..hosts).collect(), &vec![RATED; nics])
}

/// Plays all rounds, checks that they are few and that no NIC has two trials in one, and judges.
fn play(mut rounds: Rounds, mut network: impl FnMut(Trial) -> Outcome) -> Vec<Found> {
    let mut allowed = rounds.left_in_sweep() + MAX_RETESTS;
    while let Some(trials) = rounds.next_round() {
        allowed = allowed.checked_sub(1).expect("no more rounds than planned");
        let mut busy = BTreeSet::new();
        for trial @ Trial { nic, pair: [a, b] } in trials {
            assert!(busy.insert((nic, a)) && (a == b || busy.insert((nic, b))));
            rounds.record(trial, network(trial));
        }
    }
    found(&rounds)
}

fn found(rounds: &Rounds) -> Vec<Found> {
    let mut found = Vec::new();
    for (nic, faults) in rounds.faults().into_iter().enumerate() {
        found.extend((faults.into_iter()).map(|it| (nic, it.shape, Vec::from_iter(it.ranks))));
    }
    found.sort();
    found
}

/// A network in which the pairs that `is_bad` chooses go as `bad`.
fn with(bad: Outcome, is_bad: impl Fn(Trial) -> bool) -> impl Fn(Trial) -> Outcome {
    move |trial| match is_bad(trial) {
        true => bad.clone(),
        false => Ok([FULL; 2]),
    }
}

fn both_sorts() -> [Outcome; 2] {
    [failed(Cause::Dropped), Ok([FULL, FULL / 10])]
}

fn hosts_at(nic: usize, ranks: impl IntoIterator<Item = usize>) -> Vec<Found> {
    let fault = |rank| (nic, Shape::Host, vec![rank]);
    ranks.into_iter().map(fault).collect()
}

#[test]
fn a_healthy_network_takes_a_logarithm_of_rounds_and_tests_every_nic() {
    for hosts in (1..=40).chain([512, 513, 4096]) {
        let (mut rounds, mut played, mut tested) = (start(hosts, 2), 0, BTreeSet::new());
        while let Some(trials) = rounds.next_round() {
            played += 1;
            for trial in trials {
                tested.extend(trial.pair.map(|rank| (trial.nic, rank)));
                rounds.record(trial, Ok([FULL; 2]));
            }
        }
        assert!(played <= hosts.next_power_of_two().ilog2() + 1, "{hosts}");
        assert_eq!((tested.len(), found(&rounds)), (2 * hosts, vec![]));
    }
}

#[test]
fn one_bad_nic_is_named_wherever_it_is() {
    let small = (3..=17).flat_map(|hosts| (0..hosts).map(move |culprit| (hosts, culprit)));
    for (hosts, culprit) in small.chain([(512, 0), (513, 512), (513, 0), (4096, 2731)]) {
        for bad in both_sorts() {
            let network = with(bad, |it| it.nic == 1 && it.pair.contains(&culprit));
            let found = play(start(hosts, 2), network);
            assert_eq!(found, hosts_at(1, [culprit]), "of {hosts}");
        }
    }
}

#[test]
fn any_half_of_eight_hosts_may_be_bad() {
    for set in (1..256_u32).filter(|set| set.count_ones() <= 4) {
        let is_bad = |rank: &usize| set >> rank & 1 == 1;
        for bad in both_sorts() {
            let found = play(start(8, 1), with(bad, |it| it.pair.iter().any(is_bad)));
            assert_eq!(found, hosts_at(0, (0..8).filter(is_bad)));
        }
    }
}

#[test]
fn however_many_are_broken_no_innocent_is_accused_and_no_culprit_passes() {
    for hosts in 2..=9 {
        for set in 1..1_u32 << hosts {
            let is_bad = |rank: &usize| set >> rank & 1 == 1;
            let network = with(failed(Cause::NoLink), |it| it.pair.iter().any(is_bad));
            let mut named = BTreeSet::new();
            for (_, shape, ranks) in play(start(hosts, 1), network) {
                let is_undecided = matches!(shape, Shape::Pairs | Shape::Untested);
                assert!(is_undecided || ranks.iter().all(is_bad), "{hosts} {set:b}");
                named.extend(ranks);
            }
            assert!((0..hosts).filter(is_bad).all(|it| named.contains(&it)));
        }
    }
}

#[test]
fn noise_accuses_nobody_and_hides_nobody() {
    for (hosts, culprits, seeds) in [(8, 0, 300), (8, 1, 300), (512, 5, 5), (4096, 40, 1)] {
        for seed in 0..seeds {
            let mut rng = Rng::with_seed(seed);
            let slow = BTreeSet::from_iter((0..culprits).map(|_| rng.usize(..hosts)));
            let network = |Trial { pair, .. }| {
                let is_slow = pair.iter().any(|it| slow.contains(it));
                let wire = if is_slow { FULL / 10 } else { FULL };
                match rng.u32(..200) {
                    0 => failed(Cause::Stopped),
                    1..10 => Ok([wire / 20; 2]),
                    _ => Ok([(); 2].map(|()| rng.u64(wire / 2..=wire))),
                }
            };
            let found = play(start(hosts, 1), network);
            assert_eq!(found, hosts_at(0, slow), "{hosts} hosts, seed {seed}");
        }
    }
}

#[test]
fn two_hosts_are_both_named() {
    let found = play(start(2, 1), |_| failed(Cause::Refused));
    assert_eq!(found, [(0, Shape::Pairs, vec![0, 1])]);
}

#[test]
fn a_nic_is_compared_only_with_those_of_its_rated_speed() {
    let second_is_slow = || with(Ok([FULL / 10; 2]), |it| it.nic == 1);
    let rated = |speeds| Rounds::new([0, 1].into(), speeds);
    let found = play(rated(&[RATED, RATED]), second_is_slow());
    assert_eq!(found, [(1, Shape::Pairs, vec![0, 1])]);
    assert_eq!(play(rated(&[RATED, RATED / 10]), second_is_slow()), []);
}

#[test]
fn a_bad_path_names_both_its_ends_and_several_the_host_that_they_share() {
    for bad in both_sorts() {
        let found = play(start(8, 1), with(bad.clone(), |it| it.pair == [2, 6]));
        assert_eq!(found, [(0, Shape::Pairs, vec![2, 6])]);
        let network = with(bad, |it| [[2, 6], [6, 7]].contains(&it.pair));
        assert_eq!(
            play(start(8, 1), network),
            [(0, Shape::HostInPart, vec![6])]
        );
    }
}

#[test]
fn a_rack_that_is_cut_off_is_named_as_one() {
    let cut = |hosts, rack: std::ops::Range<usize>| {
        let crosses = |Trial { pair: [a, b], .. }| rack.contains(&a) != rack.contains(&b);
        play(start(hosts, 1), with(failed(Cause::NoRoute), crosses))
    };
    assert_eq!(cut(512, 32..64), [(0, Shape::Group, (32..64).collect())]);
    let halves = Shape::Halves((4..8).collect());
    assert_eq!(cut(8, 0..4), [(0, halves, (0..8).collect())]);
}

#[test]
fn corruption_is_not_forgotten_when_a_repeat_goes_well() {
    let mut rounds = start(2, 1);
    let trial = rounds.next_round().unwrap()[0];
    rounds.record(trial, failed(Cause::Corrupt));
    rounds.record(trial, Ok([FULL; 2]));
    assert_eq!(found(&rounds), [(0, Shape::Pairs, vec![0, 1])]);
}

#[test]
fn a_host_that_leaves_takes_its_failures_along_and_its_partner_gets_another() {
    // Of five hosts, the sweep pairs the last with the first alone.
    let mut rounds = start(5, 1);
    let network = with(failed(Cause::Dropped), |it| it.pair.contains(&0));
    for trial in rounds.next_round().unwrap() {
        rounds.record(trial, network(trial));
    }
    rounds.withdraw(0);
    let found = play(rounds, with(failed(Cause::Dropped), |it| it.pair[1] == 4));
    assert_eq!(found, hosts_at(0, [4]));
}

#[test]
fn hosts_that_there_was_no_time_for_do_not_pass() {
    let mut rounds = start(3, 1);
    for trial in rounds.next_round().unwrap() {
        rounds.record(trial, Ok([FULL; 2]));
    }
    assert_eq!(found(&rounds), [(0, Shape::Untested, vec![2])]);
}

#[test]
fn what_there_was_no_time_to_repeat_accuses_nobody_and_does_not_pass() {
    for bad in both_sorts() {
        let mut rounds = start(8, 1);
        let network = with(bad, |it| [[2, 6], [6, 7]].contains(&it.pair));
        while rounds.left_in_sweep() > 0 {
            for trial in rounds.next_round().unwrap() {
                rounds.record(trial, network(trial));
            }
        }
        assert_eq!(found(&rounds), [(0, Shape::Untested, vec![2, 6, 7])]);
    }
}

#[test]
fn retests_that_have_the_cpus_to_themselves_accuse_nobody() {
    for seed in 0..100 {
        let (mut rounds, mut rng) = (start(8, 8), Rng::with_seed(seed));
        let mut share = 1;
        while let Some(trials) = rounds.next_round() {
            for trial in trials {
                let speed = FULL * share / rng.u64(1..=5);
                rounds.record(trial, Ok([speed; 2]));
            }
            share = if rounds.left_in_sweep() == 0 { 8 } else { 1 };
        }
        assert_eq!(found(&rounds), [], "seed {seed}");
    }
}
