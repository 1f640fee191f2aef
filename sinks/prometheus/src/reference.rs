//! Generates the reference page, and fails when the one in `docs/` has drifted.

use std::collections::BTreeMap;
use std::fmt::Write;

use crate::label::{Label, MAX_RAILS};
use crate::table::{Kind, Metric};

fn ticked(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let each = items.into_iter().map(|item| format!("`{}`", item.as_ref()));
    each.collect::<Vec<_>>().join(", ")
}

fn page() -> Result<String, std::fmt::Error> {
    let mut page = String::from(
        "# Metrics\n\n\
         <!-- Generated from sinks/prometheus/src/table.rs: \
         BLESS=1 cargo test -p fabtrace-prometheus -->\n\n\
         What the [Prometheus sink](../tasks/monitor.md) serves for each process. A series with a \
         `device` or `function` label appears when it is first used; all others start at 0. Those \
         about a rail's losses and share appear with its first traffic.\n\n\
         | Metric | Type | Labels | Meaning |\n|---|---|---|---|\n",
    );
    let (mut values, mut buckets) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for family in Metric::ALL.iter().map(|metric| metric.family()) {
        let names = family.labels.iter().flat_map(|label| label.spell(0, &[]));
        let labels = ticked(names.map(|(name, _)| name));
        let (name, kind, help) = (family.name, family.type_name(), family.help);
        writeln!(page, "| `{name}` | {kind} | {labels} | {help} |")?;
        for label in family.labels {
            if let Label::Listed(name, listed) = label {
                values.insert(name, ticked(*listed));
            }
        }
        if let Kind::Histogram(bounds) = family.kind {
            let bounds: Vec<_> = bounds.iter().map(|&bound| family.spell(bound)).collect();
            buckets.entry(bounds.join(", ")).or_default().push(name);
        }
    }

    writeln!(page, "\n## Label values\n\n| Label | Values |\n|---|---|")?;
    writeln!(
        page,
        "| `device`, `rail` | their numbers, for the first {MAX_RAILS} rails that carry traffic; \
         then `other` |"
    )?;
    for (name, values) in values {
        writeln!(page, "| `{name}` | {values} |")?;
    }
    writeln!(
        page,
        "\n## Buckets\n\n| Histograms | Upper bounds |\n|---|---|"
    )?;
    for (bounds, names) in buckets {
        writeln!(page, "| {} | {bounds} |", ticked(names))?;
    }
    Ok(page)
}

#[test]
fn the_reference_page_is_current() {
    support::assert_current("docs/reference/metrics.md", &page().unwrap());
}
