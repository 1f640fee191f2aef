use std::collections::VecDeque;

use super::*;

const SIZE: usize = 1 << 20;
const IDLE: [u32; MAX_RAILS] = [0; _];

const TICK: Duration = Duration::from_millis(25);

/// Rails that are queues, with a delay that all of them have.
struct Model {
    shares: Shares,
    /// In bytes a second.
    speeds: Vec<f64>,
    /// Whether one CPU serves the rails in their order, so that only their sum matters.
    is_serial: bool,
    depth: usize,
    delay: Duration,
    /// How many bytes a shaper lets an idle rail save up, and how many each has saved.
    burst: f64,
    saved: [f64; MAX_RAILS],
    /// The sender is kept from its CPU for up to this long, after one message in eight.
    stall: Duration,
    rng: fastrand::Rng,
    free: [Duration; MAX_RAILS],
    open: VecDeque<(u32, Vec<Segment>)>,
    now: Duration,
    ticked: Duration,
}

type Segment = (u8, usize, Range<Duration>);

impl Model {
    fn new(megabytes: &[f64], depth: usize) -> Self {
        Self {
            shares: Shares::new(128 << 10, FirstRail::Equal),
            speeds: megabytes.iter().map(|speed| speed * 1e6).collect(),
            is_serial: false,
            depth,
            delay: Duration::from_micros(200),
            burst: 0.0,
            saved: [0.0; _],
            stall: Duration::ZERO,
            rng: fastrand::Rng::with_seed(0),
            free: Default::default(),
            open: VecDeque::new(),
            now: Duration::ZERO,
            ticked: Duration::ZERO,
        }
    }

    /// Sends for a while, and returns the speed as a part of the rails' sum.
    fn run(&mut self, seconds: u64) -> f64 {
        self.run_for(Duration::from_secs(seconds))
    }

    fn run_for(&mut self, time: Duration) -> f64 {
        let (began, rails) = (self.now, RailSet::of(self.speeds.iter().map(|_| true)));
        let mut bytes = 0;
        while self.now < began + time {
            let mut cut = self.shares.cut(SIZE, rails, IDLE);
            cut.sort_by_key(|segment| segment.0);
            let send =
                |(rail, range): (Option<u8>, Range<_>)| self.send(rail.unwrap(), range.len());
            let segments = cut.into_iter().map(send).collect();
            self.open.push_back((self.shares.round(), segments));
            if self.open.len() == self.depth {
                self.confirm();
                bytes += SIZE;
            }
            if self.now >= self.ticked + TICK {
                self.ticked = self.now;
                self.shares.review(rails, self.now);
            }
        }
        bytes as f64 / (self.now - began).as_secs_f64() / self.speeds.iter().sum::<f64>()
    }

    fn send(&mut self, rail: u8, len: usize) -> Segment {
        let (at, bytes) = (usize::from(rail), len as f64);
        let (speed, free) = (
            self.speeds[at],
            &mut self.free[if self.is_serial { 0 } else { at }],
        );
        let idle = self.now.saturating_sub(*free).as_secs_f64();
        let saved = self.burst.min(self.saved[at] + idle * speed);
        self.saved[at] = (saved - bytes).max(0.0);
        *free = self.now.max(*free) + Duration::from_secs_f64((bytes - saved).max(0.0) / speed);
        (rail, len, self.now..*free + self.delay)
    }

    /// A sender learns only how long before the last segment each of the others landed.
    fn confirm(&mut self) {
        let (round, segments) = self.open.pop_front().unwrap();
        let landed = segments.iter().map(|it| it.2.end).max().unwrap();
        if self.rng.u8(..8) == 0 {
            self.now += self.stall.mul_f64(self.rng.f64());
        }
        self.now = self.now.max(landed);
        let late = self.now - landed;
        let seen = |(rail, len, time): Segment| (rail, len, time.start..time.end + late);
        self.shares.measure(round, segments.into_iter().map(seen));
    }
}

#[test]
fn unequal_rails_reach_nine_tenths_of_their_sum() {
    let cases: [&[f64]; 5] = [
        &[120.0, 12.0],
        &[12.0, 120.0],
        &[120.0, 60.0],
        &[100.0, 25.0, 50.0],
        &[120.0, 120.0, 12.0, 120.0],
    ];
    for (speeds, depth) in cases.into_iter().flat_map(|it| [(it, 1), (it, 8)]) {
        let mut model = Model::new(speeds, depth);
        model.run(5);
        let reached = model.run(60);
        assert!(reached > 0.9, "{speeds:?} at depth {depth}: {reached}");
        assert!(model.shares.proven().unwrap().gain > 1.3);
    }
}

/// A rail with time to spare then looks many times faster than it is, and so does the whole link
/// just after its shares have changed.
#[test]
fn so_they_do_behind_shapers_and_no_fast_rail_is_blamed() {
    let cases: [&[f64]; 5] = [
        &[72.0, 108.0],
        &[120.0, 120.0, 120.0, 12.0],
        &[120.0, 18.0],
        &[26.0, 120.0, 11.0, 38.0],
        &[60.0, 120.0, 120.0],
    ];
    for speeds in cases {
        for (burst, stall) in [(16e3, 8), (256e3, 0), (256e3, 8), (1e6, 0), (1e6, 8)] {
            let mut model = Model::new(speeds, 8);
            (model.burst, model.stall) = (burst, Duration::from_millis(stall));
            let case = format!("{speeds:?} with bursts of {burst} and stalls of {stall} ms");
            let fastest = speeds.iter().copied().fold(0.0, f64::max);
            while model.now < Duration::from_secs(5) {
                model.run_for(TICK);
                let shares = model.shares.proven().map_or([1.0; _], |it| it.shares);
                let mut fast = speeds.iter().zip(shares).filter(|it| *it.0 == fastest);
                let equal = 1.0 / speeds.len() as f64;
                assert!(fast.all(|it| it.1 > equal), "{case}: {shares:?}");
            }
            for _ in 0..4 {
                let reached = model.run(8);
                assert!(reached > 0.9, "{case}: {reached}");
            }
        }
    }
}

#[test]
fn one_rail_of_four_that_is_a_little_slower_is_found() {
    let mut model = Model::new(&[120.0, 120.0, 94.0, 120.0], 8);
    model.run(5);
    let reached = model.run(60);
    assert!(reached > 0.9, "{reached}");
}

#[test]
fn a_delay_as_long_as_a_message_takes_does_not_hide_the_slow_rail() {
    let cases: [&[f64]; 3] = [
        &[120.0, 120.0, 120.0, 12.0],
        &[46.0, 120.0, 120.0, 120.0],
        &[120.0, 73.0],
    ];
    for speeds in cases {
        let mut model = Model::new(speeds, 8);
        model.delay = Duration::from_millis(3);
        model.run(5);
        let reached = model.run(60);
        assert!(reached > 0.9, "{speeds:?}: {reached}");
    }
}

#[test]
fn shares_are_equal_again_once_a_rail_has_recovered() {
    let mut model = Model::new(&[120.0, 12.0], 8);
    model.run(100);
    model.speeds[1] = model.speeds[0];
    model.run(3);
    assert_eq!(model.shares.proven(), None);
    assert!(model.run(3) > 0.97);
}

#[test]
fn a_rail_that_only_waits_for_the_cpu_is_never_called_slow() {
    for rails in [2, 4] {
        let mut model = Model::new(&vec![1000.0; rails], 1);
        model.is_serial = true;
        for _ in 0..30 {
            model.run(1);
            assert_eq!(model.shares.proven(), None);
        }
    }
}

#[test]
fn nor_is_it_while_the_cpu_keeps_changing_its_speed() {
    for (rails, seed) in (0..40).flat_map(|seed| [(2, seed), (4, seed)]) {
        let mut model = Model::new(&vec![500.0; rails], 1);
        (model.is_serial, model.stall) = (true, Duration::from_millis(8));
        model.rng.seed(seed);
        while model.now < Duration::from_secs(20) {
            let (speed, lasts) = (model.rng.u32(250..500), model.rng.u64(20..600));
            model.speeds.fill(f64::from(speed) * 1e6);
            model.run_for(Duration::from_millis(lasts));
            assert_eq!(model.shares.proven(), None, "{rails} rails, seed {seed}");
        }
    }
}

#[test]
fn a_cpu_that_gets_faster_during_a_trial_proves_nothing() {
    let mut model = Model::new(&[500.0; 2], 1);
    model.is_serial = true;
    while !matches!(model.shares.mode, Mode::Trying { .. }) {
        model.run_for(WINDOW / 2);
    }
    model.speeds.fill(1e9);
    for _ in 0..100 {
        model.run_for(WINDOW);
        assert_eq!(model.shares.proven(), None);
    }
}

#[test]
fn a_rail_that_gets_worse_has_its_gain_measured_again() {
    let mut model = Model::new(&[120.0, 85.0], 8);
    model.run(100);
    model.speeds[1] = 12e6;
    model.run(5);
    assert!(model.shares.proven().unwrap().gain > 4.0);
}

#[test]
fn unequal_segments_tile_a_message_and_fit_their_immediates() {
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..20_000 {
        let mut shares = Shares::new(1, FirstRail::Equal);
        shares.balance.rails = RailSet(rng.u8(1..16));
        shares.balance.shares = shares
            .balance
            .normalised([(); _].map(|()| rng.f64().powi(4)));
        let bits = rng.u32(0..=30);
        let size = rng.usize(1..=1 << bits);
        let mut end = 0;
        for (rail, range) in shares.cut_unequally(size) {
            assert!(shares.balance.rails.iter().any(|own| Some(own) == rail));
            assert!(range.start == end && !range.is_empty());
            assert!(range.end == size || stripe::fit(range.len()) == range.len());
            end = range.end;
        }
        assert_eq!(end, size);
    }
}

#[test]
fn a_halved_first_rail_has_half_a_share_but_no_less_than_the_least() {
    let mut shares = Shares::new(128 << 10, FirstRail::Halved);
    for (kib, lens) in [(512, [128; 4]), (1792, [256, 512, 512, 512])] {
        let (cut, mut end) = (shares.cut(kib << 10, RailSet(0b1111), IDLE), 0);
        let expected = (0..).zip(lens).map(|(rail, kib)| {
            end += kib << 10;
            (Some(rail), end - (kib << 10)..end)
        });
        assert_eq!(cut, Cut::from_iter(expected));
    }
}

#[test]
fn a_spared_first_rail_has_a_full_share_of_only_the_largest_messages() {
    let mut shares = Shares::new(128 << 10, FirstRail::Spared);
    let mut cut = |kib: usize| {
        let cut = shares.cut(kib << 10, RailSet(0b1111), IDLE).into_iter();
        Vec::from_iter(cut.map(|(rail, range)| (rail.unwrap(), range.len() >> 10)))
    };
    assert_eq!(cut(384), [(1, 128), (2, 128), (3, 128)]);
    assert_eq!(cut(1024), [(0, 256), (1, 256), (2, 256), (3, 256)]);
}

#[test]
fn a_halved_first_rail_steps_in_only_while_each_other_has_one_segment() {
    let rails = |first_rail, kib: usize, pending| {
        let cut = Shares::new(128 << 10, first_rail).cut(kib << 10, RailSet(0b1111), pending);
        Vec::from_iter(cut.into_iter().map(|(rail, _)| rail.unwrap()))
    };
    assert_eq!(rails(FirstRail::Halved, 128, [0, 1, 1, 1]), [0]);
    assert_eq!(rails(FirstRail::Halved, 256, [0, 1, 1, 1]), [0, 1]);
    assert_eq!(rails(FirstRail::Spared, 128, [0, 1, 1, 1]), [1]);
    for pending in [IDLE, [0, 1, 0, 1], [0, 2, 1, 1], [1, 1, 1, 1]] {
        assert_eq!(rails(FirstRail::Halved, 128, pending), [1], "{pending:?}");
    }
}
