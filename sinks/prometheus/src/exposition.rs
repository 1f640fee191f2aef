//! One page in Prometheus's text format, rendered by the exporter.

use metrics::{Key, Label, Level, Metadata, Recorder};
use metrics_exporter_prometheus::formatting::{
    write_help_line, write_metric_line, write_type_line,
};
use metrics_exporter_prometheus::{LabelSet, PrometheusBuilder, PrometheusRecorder};

use crate::table::{Family, Kind};

const METADATA: Metadata = Metadata::new(module_path!(), Level::INFO, None);

/// Gathers the series of one scrape.
pub(crate) struct Exposition {
    /// Not the global one, which is the host's. It is new for each page, so that a series ends with
    /// its sink or rail.
    recorder: PrometheusRecorder,
    /// The families that the recorder cannot hold.
    others: String,
}

impl Exposition {
    pub(crate) fn new() -> Self {
        Self {
            recorder: PrometheusBuilder::new().build_recorder(),
            others: String::new(),
        }
    }

    /// Begins a family, whose series come next.
    pub(crate) fn describe(&mut self, family: &Family) {
        let Family { name, help, .. } = *family;
        match Route::of(family) {
            Route::Counter => (self.recorder).describe_counter(name.into(), None, help.into()),
            Route::Gauge => (self.recorder).describe_gauge(name.into(), None, help.into()),
            Route::Lines => {
                write_help_line(&mut self.others, name, None, None, help);
                write_type_line(&mut self.others, name, None, None, family.type_name());
            }
        }
    }

    /// Adds a series, from its [`Family::width`] cells.
    pub(crate) fn add<'a>(
        &mut self,
        family: &Family,
        labels: impl Iterator<Item = &'a (&'static str, String)>,
        cells: &[u64],
    ) {
        // The exporter takes a backslash for the start of an escape that was already made.
        let labels = labels.map(|(name, value)| Label::new(*name, value.replace('\\', r"\\")));
        let key = Key::from_parts(family.name, Vec::from_iter(labels));
        match Route::of(family) {
            Route::Counter => (self.recorder.register_counter(&key, &METADATA)).absolute(cells[0]),
            Route::Gauge => {
                (self.recorder.register_gauge(&key, &METADATA)).set(family.scale(cells[0]));
            }
            Route::Lines => self.write_lines(family, &key, cells),
        }
    }

    /// The page. The exporter's order is random, so it is sorted for those who compare two.
    pub(crate) fn render(self) -> String {
        let recorded = self.recorder.handle().render();
        let families = recorded.split_terminator("\n\n").map(|family| {
            let mut lines = Vec::from_iter(family.lines());
            lines.sort_unstable();
            lines.join("\n") + "\n"
        });
        let mut families = Vec::from_iter(families);
        families.sort_unstable();
        families.concat() + &self.others
    }

    fn write_lines(&mut self, family: &Family, key: &Key, cells: &[u64]) {
        let labels = LabelSet::from_key_and_global(key, &Default::default());
        let text = &mut self.others;
        let mut line = |suffix, bound: Option<String>, value: String| {
            let bound = bound.map(|bound| ("le", bound));
            write_metric_line(text, family.name, suffix, &labels, bound, value, None);
        };

        let Kind::Histogram(bounds) = family.kind else {
            return line(None, None, family.spell(cells[0]));
        };
        let spelled = bounds.iter().map(|&bound| family.spell(bound));
        let mut count = 0;
        for (bound, cell) in spelled.chain(["+Inf".into()]).zip(cells) {
            count += cell;
            line(Some("bucket"), Some(bound), count.to_string());
        }
        line(Some("sum"), None, family.spell(cells[bounds.len() + 1]));
        line(Some("count"), None, count.to_string());
    }
}

/// How a family reaches the page.
enum Route {
    Counter,
    Gauge,
    /// Through the exporter's line writers, because its recorder takes a histogram only sample by
    /// sample, and its counters cannot hold a fraction of a second.
    Lines,
}

impl Route {
    fn of(family: &Family) -> Self {
        match family.kind {
            Kind::Counter if !family.is_time() => Self::Counter,
            Kind::Gauge | Kind::Age | Kind::Least => Self::Gauge,
            Kind::Counter | Kind::Histogram(_) => Self::Lines,
        }
    }
}
