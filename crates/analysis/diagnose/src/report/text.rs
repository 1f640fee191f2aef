//! The report for a terminal or a log.

use std::fmt;

use super::{Kind, Report, Verdict, tables};
use crate::words;

const WIDTH: usize = 100;
/// How many findings are spelled out.
const SHOWN: usize = 5;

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
        paragraph(f, ("Record: ", DIM), (&format!("{}.", self.subject), DIM))?;
        if self.time.total() > 0.0 {
            let time = format!("{}.", tables::time_in_words(&self.time));
            paragraph(f, ("Time:   ", DIM), (&time, DIM))?;
        }
        for note in &self.notes {
            paragraph(f, ("Note:   ", DIM), (note, DIM))?;
        }
        Ok(())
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
    let options = textwrap::Options::new(WIDTH - indent.len())
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    for line in textwrap::wrap(&words::printable(text.0), options) {
        writeln!(f, "{lead}{}", paint(&line, text.1))?;
        lead.clone_from(&indent);
    }
    Ok(())
}
