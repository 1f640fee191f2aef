//! Writes the counts in Prometheus's text format.

use std::sync::{Arc, Weak};

use fabtrace_dispatch::Hub;
use metrics::{Key, Label};
use metrics_exporter_prometheus::LabelSet;
use metrics_exporter_prometheus::formatting::{
    write_help_line, write_metric_line, write_type_line,
};

use crate::collective::derive_bandwidths;
use crate::counts::{Registry, Summer, Totals};
use crate::label::{Labels, RailId};
use crate::table::{Family, Kind, Metric};

/// How many sinks have their drops shown.
const MAX_SINKS: usize = 32;

/// The reading side of the counts.
#[derive(Debug)]
pub(crate) struct Page {
    registry: Arc<Registry>,
    /// Weak, because the hub owns the sink.
    hub: Weak<Hub>,
    summer: Summer,
    /// The totals at the last [`Page::upkeep`].
    earlier: Totals,
}

impl Page {
    pub(crate) fn new(registry: &Arc<Registry>, hub: &Arc<Hub>) -> Self {
        Self {
            registry: Arc::clone(registry),
            hub: Arc::downgrade(hub),
            summer: Summer::default(),
            earlier: Totals::default(),
        }
    }

    /// Frees the shards of ended sources, and starts a new interval for the bandwidths.
    pub(crate) fn upkeep(&mut self) {
        self.earlier = self.totals();
    }

    /// Every series, each with the `common` labels too.
    pub(crate) fn render(&mut self, common: &Labels) -> String {
        let (totals, rails) = (self.totals(), self.registry.used_rails());
        let mut text = String::new();
        for &metric in Metric::ALL {
            let family = metric.family();
            write_help_line(&mut text, family.name, None, None, family.help);
            write_type_line(&mut text, family.name, None, None, family.type_name());
            let rows = totals.0[metric.cells()].chunks(family.width()).enumerate();
            let shown =
                rows.filter(|(_, cells)| !family.is_sparse() || cells.iter().any(|&n| n != 0));
            for (row, cells) in shown {
                write_series(
                    &mut text,
                    family,
                    &labels_of(family, row, &rails),
                    common,
                    cells,
                );
            }
            for (labels, value) in self.open_series(metric) {
                write_series(&mut text, family, &labels, common, &[value]);
            }
        }
        text
    }

    fn totals(&mut self) -> Totals {
        let mut totals = self.summer.sum(&self.registry);
        derive_bandwidths(&mut totals, &self.earlier);
        totals
    }

    /// The series of a metric whose label values are known only now.
    fn open_series(&self, metric: Metric) -> Vec<(Labels, u64)> {
        match metric {
            Metric::BuildInfo => vec![(vec![("version", env!("CARGO_PKG_VERSION").into())], 1)],
            Metric::ProviderInfo => (self.registry.described_rails().iter())
                .map(|rail| {
                    let labels = vec![
                        ("device", rail.dev.to_string()),
                        ("rail", rail.rail.to_string()),
                        ("nic", rail.name.to_string()),
                        ("provider", rail.provider.to_string()),
                        ("speed_mbps", rail.speed_mbps.to_string()),
                    ];
                    (labels, 1)
                })
                .collect(),
            Metric::DroppedEvents => (self.hub.upgrade().iter().flat_map(|hub| hub.sinks()))
                .take(MAX_SINKS)
                .map(|(sink, dropped)| (vec![("sink", sink)], dropped))
                .collect(),
            _ => Vec::new(),
        }
    }
}

/// The inverse of the numbering in [`Metric::cell`].
fn labels_of(family: &Family, mut row: usize, rails: &[RailId]) -> Labels {
    let mut labels = Labels::new();
    for label in family.labels.iter().rev() {
        labels.splice(..0, label.spell(row % label.len(), rails));
        row /= label.len();
    }
    labels
}

fn write_series(text: &mut String, family: &Family, own: &Labels, common: &Labels, cells: &[u64]) {
    // The exporter takes a backslash for the start of an escape that was already made.
    let each = own.iter().chain(common);
    let labels = each.map(|(name, value)| Label::new(*name, value.replace('\\', r"\\")));
    let key = Key::from_parts(family.name, labels.collect::<Vec<_>>());
    let labels = LabelSet::from_key_and_global(&key, &Default::default());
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
