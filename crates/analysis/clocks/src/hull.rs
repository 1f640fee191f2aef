//! The lower convex hull of a stream of points.

/// No pair of clocks is taken to drift apart faster than this.
pub(crate) const MAX_DRIFT: f64 = 500e-6;

/// Of points (time, delay), the few that decide whether a line lies below them all.
#[derive(Debug, Default)]
pub(crate) struct Hull {
    points: Vec<(f64, f64)>,
    /// How many of the points are known to be corners.
    corners: usize,
}

impl Hull {
    pub(crate) fn add(&mut self, time: f64, delay: f64) {
        self.points.push((time, delay));
        if self.points.len() >= 2 * self.corners + 64 {
            self.prune();
        }
    }

    /// The highest that such a line can be at `time`.
    pub(crate) fn at(&mut self, time: f64) -> f64 {
        self.prune();
        let reach = |&(x, y): &(f64, f64)| y + MAX_DRIFT * (time - x).abs();
        let least = self.points.iter().map(reach).fold(f64::INFINITY, f64::min);
        match self
            .points
            .array_windows()
            .find(|[a, b]| a.0 <= time && time <= b.0)
        {
            Some([a, b]) => least.min(a.1 + (b.1 - a.1) * (time - a.0) / (b.0 - a.0)),
            None => least,
        }
    }

    fn prune(&mut self) {
        self.points
            .sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
        self.points.dedup_by_key(|point| point.0);
        let mut kept = 0;
        for at in 0..self.points.len() {
            let c = self.points[at];
            while let [.., a, b] = self.points[..kept]
                && (b.0 - a.0) * (c.1 - a.1) <= (b.1 - a.1) * (c.0 - a.0)
            {
                kept -= 1;
            }
            self.points[kept] = c;
            kept += 1;
        }
        self.points.truncate(kept);
        self.corners = kept;
    }
}
