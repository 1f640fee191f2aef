//! The figures of a run, as JSON or as a table.

use std::fmt;

use serde::Serialize;

use crate::plan::Figure;
use crate::{Plan, Subject, Test};

/// What a run measured. It serialises as `--json` and displays as the table.
#[derive(Debug, Serialize)]
pub struct Report {
    baseline: String,
    rounds: usize,
    measures: Vec<Measure>,
    failures: Vec<Failure>,
}

#[derive(Debug, Serialize)]
struct Measure {
    name: String,
    unit: String,
    results: Vec<Series>,
}

/// One subject's figures for one measure.
#[derive(Debug, Serialize)]
struct Series {
    subject: String,
    /// One for each round.
    values: Vec<f64>,
    #[serde(flatten)]
    spread: Spread,
    /// Of each value to the baseline's in the same round.
    ratio: Option<Spread>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
struct Spread {
    median: f64,
    min: f64,
    max: f64,
}

#[derive(Debug, Serialize)]
struct Failure {
    test: String,
    subject: String,
    error: String,
}

impl Report {
    /// Whether every trial gave its figures.
    pub fn is_complete(&self) -> bool {
        self.failures.is_empty()
    }

    pub(crate) fn new(plan: &Plan) -> Self {
        let baseline = plan.subjects[plan.baseline].name.clone();
        Self {
            baseline,
            rounds: plan.rounds,
            measures: Vec::new(),
            failures: Vec::new(),
        }
    }

    pub(crate) fn has_failed(&self, test: Test, subject: &Subject) -> bool {
        let test = test.to_string();
        (self.failures.iter())
            .any(|failure| failure.test == test && failure.subject == subject.name)
    }

    pub(crate) fn record(
        &mut self,
        test: Test,
        subject: &Subject,
        outcome: Result<Vec<Figure>, String>,
    ) {
        let subject = &subject.name;
        let figures = outcome.unwrap_or_else(|error| {
            self.failures.push(Failure {
                test: test.to_string(),
                subject: subject.clone(),
                error,
            });
            Vec::new()
        });
        for Figure {
            detail,
            value,
            unit,
        } in figures
        {
            let name = if detail.is_empty() {
                test.to_string()
            } else {
                format!("{test}, {detail}")
            };
            let new = || Measure {
                name: name.clone(),
                unit,
                results: Vec::new(),
            };
            let measure = find_or_push(&mut self.measures, |measure| measure.name == name, new);
            let new = || Series {
                subject: subject.clone(),
                values: Vec::new(),
                spread: Spread::default(),
                ratio: None,
            };
            find_or_push(
                &mut measure.results,
                |series| series.subject == *subject,
                new,
            )
            .values
            .push(value);
        }
    }

    /// Works out the spreads and ratios, once all is recorded.
    pub(crate) fn summarised(mut self) -> Self {
        for Measure { results, .. } in &mut self.measures {
            let baseline = results
                .iter()
                .find(|series| series.subject == self.baseline);
            let baseline = baseline.map(|series| series.values.clone());
            for series in results {
                series.spread = Spread::of(series.values.clone());
                series.ratio = (baseline
                    .as_ref()
                    .filter(|_| series.subject != self.baseline))
                .map(|base| {
                    Spread::of(series.values.iter().zip(base).map(|(a, b)| a / b).collect())
                });
            }
        }
        self
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ratio = format!("ratio to {}", self.baseline);
        let mut rows =
            vec![["measure", "subject", "median", "", "range", &ratio].map(String::from)];
        for Measure {
            name,
            unit,
            results,
        } in &self.measures
        {
            for (
                index,
                Series {
                    subject,
                    spread,
                    ratio,
                    ..
                },
            ) in results.iter().enumerate()
            {
                let ratio = ratio.map(|Spread { median, min, max }| {
                    format!("{median:.2} ({min:.2} to {max:.2})")
                });
                rows.push([
                    if index == 0 {
                        name.clone()
                    } else {
                        String::new()
                    },
                    subject.clone(),
                    rounded(spread.median),
                    unit.clone(),
                    format!("{} to {}", rounded(spread.min), rounded(spread.max)),
                    ratio.unwrap_or_default(),
                ]);
            }
        }
        let width = |column: usize| {
            rows.iter()
                .map(|row| row[column].chars().count())
                .max()
                .unwrap_or(0)
        };
        let [a, b, c, d, e] = std::array::from_fn(width);
        for [name, subject, median, unit, range, ratio] in &rows {
            let line =
                format!("{name:a$}  {subject:b$}  {median:>c$} {unit:d$}  {range:e$}  {ratio}");
            writeln!(f, "{}", line.trim_end())?;
        }
        for Failure {
            test,
            subject,
            error,
        } in &self.failures
        {
            writeln!(f, "{subject} failed at {test}: {error}")?;
        }
        Ok(())
    }
}

impl Spread {
    fn of(mut values: Vec<f64>) -> Self {
        let [min, median, max] = [0.0, 0.5, 1.0].map(|share| quantile(&mut values, share));
        Self { median, min, max }
    }
}

/// The value that `share` of `values` lie below, interpolated. There is at least one.
pub(crate) fn quantile(values: &mut [f64], share: f64) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    let place = share * (values.len() - 1) as f64;
    let (below, above) = (
        values[place.floor() as usize],
        values[place.ceil() as usize],
    );
    below + (above - below) * place.fract()
}

fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0]
        .iter()
        .filter(|&&limit| value.abs() < limit)
        .count();
    format!("{value:.decimals$}")
}

fn find_or_push<T>(
    items: &mut Vec<T>,
    is_it: impl Fn(&T) -> bool,
    new: impl FnOnce() -> T,
) -> &mut T {
    let index = items.iter().position(is_it).unwrap_or(items.len());
    if index == items.len() {
        items.push(new());
    }
    &mut items[index]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Transport;

    #[test]
    fn quantiles_interpolate() {
        let mut values = [4.0, 1.0, 3.0, 2.0];
        assert_eq!(
            [0.0, 0.5, 1.0].map(|share| quantile(&mut values, share)),
            [1.0, 2.5, 4.0]
        );
    }

    #[test]
    fn ratios_are_taken_within_a_round_so_drift_cancels() {
        let [ours, peer] = ["ours", "peer"].map(|name| Subject {
            name: name.into(),
            transport: Transport::BuiltIn,
            variables: Vec::new(),
        });
        let mut report = Report {
            baseline: "ours".into(),
            rounds: 3,
            measures: Vec::new(),
            failures: Vec::new(),
        };
        for (base, other) in [(1.0, 2.0), (10.0, 25.0), (100.0, 150.0)] {
            for (subject, value) in [(&ours, base), (&peer, other)] {
                report.record(
                    Test::Rate(8),
                    subject,
                    Ok(vec![Figure::new("", value, "k/s")]),
                );
            }
        }
        report.record(Test::Latency(1 << 16), &peer, Err("it hung".into()));
        assert!(
            report.has_failed(Test::Latency(1 << 16), &peer)
                && !report.has_failed(Test::Rate(8), &peer)
        );
        assert_eq!(
            report.summarised().to_string(),
            "measure  subject  median      range        ratio to ours\n\
             rate 8B  ours       10.0 k/s  1.00 to 100\n\
             \x20        peer       25.0 k/s  2.00 to 150  2.00 (1.50 to 2.50)\n\
             peer failed at latency 64KiB: it hung\n"
        );
    }
}
