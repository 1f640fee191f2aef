//! The report for a terminal or a log, in the form of a diagnosis.

use std::fmt;

use fabtrace_words as words;

use super::Report;

/// How many findings are spelled out, and how much evidence of each.
const SHOWN: (usize, usize) = (20, 6);

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_healthy() {
            return paragraph(f, "Healthy. ", &self.scope);
        }
        for finding in self.findings.iter().take(SHOWN.0) {
            paragraph(f, "", &finding.summary)?;
            for evidence in finding.evidence.iter().take(SHOWN.1) {
                paragraph(f, "  - ", evidence)?;
            }
            paragraph(f, "  Next: ", &finding.advice)?;
            writeln!(f)?;
        }
        let count = words::count(self.findings.len(), "finding");
        match self.findings.len() > SHOWN.0 {
            true => paragraph(f, "", &format!("--json shows all {count}. {}", self.scope)),
            false => paragraph(f, "", &format!("{count}. {}", self.scope)),
        }
    }
}

/// Writes the label, and the text wrapped beside it. All that other hosts said passes through here.
fn paragraph(f: &mut fmt::Formatter<'_>, label: &str, text: &str) -> fmt::Result {
    let indent = format!("\n{}", " ".repeat(label.len()));
    writeln!(f, "{label}{}", words::wrap(text, label.len()).join(&indent))
}
