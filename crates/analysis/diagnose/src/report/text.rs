//! The report for a terminal or a log.

use std::fmt;

use super::{Kind, Report, Verdict, lateness, tables};
use crate::words;

/// How many findings are spelled out.
const SHOWN: usize = 5;

/// How many ranks the table of lateness has.
const LATE_SHOWN: usize = 8;

/// How many groups of equal stacks are shown, and how many of the user's frames in each.
const STACKS_SHOWN: (usize, usize) = (5, 3);

/// A style, as the parameters of its escape sequence.
type Style = &'static str;
const PLAIN: Style = "";
const BOLD: Style = "1";
const DIM: Style = "2";
const RED: Style = "1;31";
const GREEN: Style = "1;32";
const YELLOW: Style = "1;33";

/// Plain text; or with `{:#}`, coloured for a terminal.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let colour = match self.verdict {
            Verdict::Healthy => GREEN,
            Verdict::Findings => RED,
            Verdict::CannotTell => YELLOW,
        };
        if self.findings.is_empty() {
            let label = match self.verdict {
                Verdict::Healthy if self.killed => "Ended while healthy: ".to_owned(),
                verdict => format!("{}: ", verdict.label()),
            };
            paragraph(f, (&label, colour), (self.all_clear(), BOLD))?;
            writeln!(f)?;
        }
        for finding in self.findings.iter().take(SHOWN) {
            match finding.kind {
                Kind::CannotTell => {
                    paragraph(f, ("Cannot tell: ", colour), (&finding.summary, BOLD))?
                }
                _ => paragraph(f, ("", PLAIN), (&finding.summary, colour))?,
            }
            for evidence in &finding.evidence {
                paragraph(f, ("  - ", PLAIN), (evidence, PLAIN))?;
            }
            paragraph(f, ("  Next: ", BOLD), (&finding.advice, PLAIN))?;
            writeln!(f)?;
        }
        if let Some(more @ 1..) = self.findings.len().checked_sub(SHOWN) {
            writeln!(
                f,
                "--json and --html show {} more.\n",
                words::count(more, "finding")
            )?;
        }
        if !self.stacks.is_empty() {
            self.write_stacks(f)?;
        }
        if !self.lateness.is_empty() {
            self.write_lateness(f)?;
        }
        paragraph(f, ("Record: ", DIM), (&format!("{}.", self.subject), DIM))?;
        if self.time.total() > 0.0 {
            let time = format!("{}.", tables::time_in_words(&self.time));
            paragraph(f, ("Time:   ", DIM), (&time, DIM))?;
        }
        for note in self.notes.iter().chain(&self.unchecked()) {
            paragraph(f, ("Note:   ", DIM), (note, DIM))?;
        }
        Ok(())
    }
}

impl Report {
    fn write_stacks(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        paragraph(f, ("", PLAIN), ("Stacks, innermost first:", BOLD))?;
        let groups = self.stacks.iter().take(STACKS_SHOWN.0);
        let names = Vec::from_iter(groups.clone().map(|group| words::printable(&group.name)));
        let width = names.iter().map(String::len).max().unwrap_or_default();
        for (group, mut name) in std::iter::zip(groups, names) {
            let style = if group.is_culprit { RED } else { PLAIN };
            let inside = group.inside.iter().map(|it| (format!("({it})"), DIM));
            let own = group.stack.iter().take(STACKS_SHOWN.1);
            for (line, tone) in inside.chain(own.map(|it| (it.to_string(), style))) {
                let label = format!("  {:width$}  ", std::mem::take(&mut name));
                paragraph(f, (&label, style), (&line, tone))?;
            }
        }
        if let Some(more @ 1..) = self.stacks.len().checked_sub(STACKS_SHOWN.0) {
            writeln!(f, "--json and --html show {more} more.")?;
        }
        writeln!(f)
    }

    fn write_lateness(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.lateness.iter().take(LATE_SHOWN);
        let names = Vec::from_iter(rows.clone().map(|row| words::printable(&row.name)));
        let [first, headings @ ..] = lateness::HEADINGS;
        let width = names.iter().map(String::len).fold(first.len(), usize::max);
        let figures = rows.map(lateness::Row::figures);
        let lines = names.iter().map(String::as_str).zip(figures);
        for (name, [a, b, c, d]) in [(first, headings.map(str::to_owned))]
            .into_iter()
            .chain(lines)
        {
            writeln!(f, "{name:width$} {a:>9} {b:>8} {c:>7} {d:>7}")?;
        }
        if let Some(more @ 1..) = self.lateness.len().checked_sub(LATE_SHOWN) {
            writeln!(f, "The other {more} are no later; --json has them all.")?;
        }
        writeln!(f)
    }
}

/// Writes the label, and the text wrapped beside it. All recorded names pass through here.
fn paragraph(f: &mut fmt::Formatter<'_>, label: (&str, Style), text: (&str, Style)) -> fmt::Result {
    let coloured = f.alternate();
    let paint = |text: &str, style: Style| match coloured && style != PLAIN {
        true => format!("\x1b[{style}m{text}\x1b[0m"),
        false => text.to_owned(),
    };
    let indent = " ".repeat(label.0.len());
    let mut lead = paint(label.0, label.1);
    for line in words::wrap(text.0, indent.len()) {
        writeln!(f, "{lead}{}", paint(&line, text.1))?;
        lead.clone_from(&indent);
    }
    Ok(())
}
