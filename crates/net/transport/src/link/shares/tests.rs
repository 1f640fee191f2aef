use std::collections::VecDeque;

use super::*;

const SIZE: usize = 1 << 20;

/// Rails that are queues, with a delay that all of them have.
struct Model {
    shares: Shares,
    /// In bytes a second.
    speeds: Vec<f64>,
    /// Whether one CPU serves the rails in their order, so that only their sum matters.
    is_serial: bool,
    depth: usize,
    delay: Duration,
    free: [Duration; MAX_RAILS],
    now: Duration,
}

impl Model {
    fn new(megabytes: &[f64], depth: usize) -> Self {
        Self {
            shares: Shares::new(128 << 10, false),
            speeds: megabytes.iter().map(|speed| speed * 1e6).collect(),
            is_serial: false,
            depth,
            delay: Duration::from_micros(200),
            free: Default::default(),
            now: Duration::ZERO,
        }
    }

    /// Sends for a while, and returns the speed as a part of the rails' sum.
    fn run(&mut self, seconds: u64) -> f64 {
        self.run_for(Duration::from_secs(seconds))
    }

    fn run_for(&mut self, time: Duration) -> f64 {
        let (began, rails) = (self.now, RailSet::of(self.speeds.iter().map(|_| true)));
        let (mut open, mut bytes) = (VecDeque::new(), 0);
        while self.now < began + time {
            let mut cut = self.shares.cut(SIZE, rails);
            cut.sort_by_key(|segment| segment.0);
            let time = |(rail, range): (Option<u8>, Range<usize>)| {
                let at = usize::from(rail.unwrap());
                let free = &mut self.free[if self.is_serial { 0 } else { at }];
                let takes = Duration::from_secs_f64(range.len() as f64 / self.speeds[at]);
                *free = self.now.max(*free) + takes;
                let landed = *free + self.delay;
                (at as u8, range.len(), self.now..landed)
            };
            open.push_back((
                self.shares.round(),
                Vec::from_iter(cut.into_iter().map(time)),
            ));
            if open.len() == self.depth {
                let (round, segments) = open.pop_front().unwrap();
                self.now = (segments.iter()).fold(self.now, |now, it| now.max(it.2.end));
                self.shares.measure(round, segments.into_iter());
                self.shares.review(rails, self.now);
                bytes += SIZE;
            }
        }
        bytes as f64 / (self.now - began).as_secs_f64() / self.speeds.iter().sum::<f64>()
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

#[test]
fn a_delay_as_long_as_a_message_takes_does_not_hide_the_slow_rail() {
    let mut model = Model::new(&[120.0, 120.0, 120.0, 12.0], 8);
    model.delay = Duration::from_millis(3);
    model.run(5);
    let reached = model.run(60);
    assert!(reached > 0.9, "{reached}");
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
        let mut shares = Shares::new(1, false);
        shares.rails = RailSet(rng.u8(1..16));
        shares.shares = shares.normalised([(); _].map(|()| rng.f64().powi(4)));
        let bits = rng.u32(0..=30);
        let size = rng.usize(1..=1 << bits);
        let mut end = 0;
        for (rail, range) in shares.cut_unequally(size) {
            assert!(shares.rails.iter().any(|own| Some(own) == rail));
            assert!(range.start == end && !range.is_empty());
            assert!(range.end == size || stripe::fit(range.len()) == range.len());
            end = range.end;
        }
        assert_eq!(end, size);
    }
}
