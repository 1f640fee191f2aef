//! The report as one page, with no script and nothing fetched.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::grid::{Grid, State};
use super::tables::{self, Bin, MAX_ROWS, Tables};
use super::{Finding, Report, Verdict, lateness};
use crate::detail::Group;
use crate::summary::Activity;
use crate::words::{self, printable};

/// The template escapes all text. Should that ever fail, the browser still runs and loads nothing.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";
/// How many of the user's frames a stack shows.
const FRAMES_SHOWN: usize = 12;

impl Report {
    /// A self-contained page.
    pub fn html(&self) -> String {
        let tone = match self.verdict {
            Verdict::Healthy => "good",
            Verdict::Findings => "bad",
            Verdict::CannotTell => "unsure",
        };
        let blamed = self.findings.first().and_then(|first| first.culprit.rank);
        let notes = [self.notes.clone(), self.unchecked()].concat();
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta http-equiv="Content-Security-Policy" content=(POLICY);
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { "fabtrace: " (self.verdict.label()) }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body class=(tone) {
                    header { b { "fabtrace diagnose" } span { (printable(&self.subject)) } }
                    main {
                        @if self.findings.is_empty() {
                            section.finding {
                                p.kind { (self.verdict.label()) }
                                h1 { (self.all_clear()) }
                            }
                        }
                        @for (at, found) in self.findings.iter().enumerate() {
                            (finding(found, at == 0))
                        }
                        @if !self.stacks.is_empty() { (stacks(&self.stacks)) }
                        @if let Some(grid) = &self.grid { (operations(grid)) }
                        @if !self.lateness.is_empty() { (self.lateness_table(blamed)) }
                        @if self.time.total() > 0.0 {
                            div.pair {
                                (heat_map(&self.tables, blamed))
                                (self.time_chart(blamed))
                            }
                        }
                        @if !self.tables.rails.is_empty() { (rails(&self.tables)) }
                        @if !notes.is_empty() {
                            section #notes {
                                h2 { "About the record" }
                                ul { @for note in &notes { li { (prose(note)) } } }
                            }
                        }
                    }
                }
            }
        };
        page.into_string()
    }

    fn lateness_table(&self, blamed: Option<i32>) -> Markup {
        html! {
            section #lateness {
                h2 { "Lateness" }
                p.hint {
                    "Own work is the share of its time that a rank spends outside NCCL's kernels. \
                     It is late by what it has more than the median rank."
                    @if self.lateness.len() > MAX_ROWS {
                        " These are the latest " (MAX_ROWS) " of " (self.lateness.len()) "."
                    }
                }
                table.list.figures {
                    tr { @for head in lateness::HEADINGS { th { (head) } } }
                    @for row in self.lateness.iter().take(MAX_ROWS) {
                        tr {
                            th.blamed[blamed.is_some() && row.rank == blamed] scope="row" {
                                (printable(&row.name))
                            }
                            @for figure in row.figures() { td { (figure) } }
                        }
                    }
                }
            }
        }
    }

    fn time_chart(&self, blamed: Option<i32>) -> Markup {
        html! {
            section #time {
                h2 { "Where the time went" }
                p.hint { "Of all ranks' recorded time: " (tables::time_in_words(&self.time)) "." }
                table.bars {
                    @for bin in &self.tables.bins {
                        tr {
                            th.blamed[bin.holds(blamed)] scope="row" { (printable(&bin.name)) }
                            td { div.bar { @for activity in Activity::ALL { (slice(bin, activity)) } } }
                        }
                    }
                }
                ul.legend {
                    @for (class, phrase) in Activity::ALL.map(Activity::names) {
                        li { i class=(class) {} (phrase) }
                    }
                }
            }
        }
    }
}

impl Bin {
    fn holds(&self, rank: Option<i32>) -> bool {
        rank.is_some_and(|rank| self.ranks.contains(&rank))
    }
}

/// A sentence, with what is between backticks set as code.
fn prose(text: &str) -> Markup {
    html! {
        @for (at, part) in printable(text).split('`').enumerate() {
            @if at % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

fn finding(finding: &Finding, first: bool) -> Markup {
    let summary = printable(&finding.summary);
    html! {
        section.finding {
            p.kind { (finding.kind.label()) }
            @if first { h1 { (summary) } } @else { h2 { (summary) } }
            ul { @for evidence in &finding.evidence { li { (prose(evidence)) } } }
            p.next { b { "Next " } (prose(&finding.advice)) }
        }
    }
}

fn stacks(groups: &[Group]) -> Markup {
    html! {
        section #stacks {
            h2 { "Stacks" }
            p.hint { "Where each rank's Python code stands, innermost first. Equal stacks are merged." }
            div.stacks {
                @for group in groups.iter().take(MAX_ROWS) {
                    div.stack.culprit[group.is_culprit] {
                        h3 { (printable(&words::capital(&group.name))) }
                        ol {
                            @for (frame, is_own) in (group.inside.iter().map(|it| (it, false)))
                                .chain(group.stack.iter().take(FRAMES_SHOWN).map(|it| (it, true)))
                            {
                                li.own[is_own] title=(printable(&frame.file)) { (printable(&frame.to_string())) }
                            }
                        }
                    }
                }
            }
        }
    }
}

fn operations(grid: &Grid) -> Markup {
    let cells = grid.rows.iter().flat_map(|row| &row.cells).flatten();
    let is_used = move |state: &State| cells.clone().any(|cell| cell.state == *state);
    html! {
        section #operations {
            h2 { "The last operations" }
            p.hint { "What each rank did about the operations around the finding, oldest first." }
            table.grid {
                tr {
                    td {}
                    @for (name, comm) in &grid.columns {
                        th scope="col" { (name) small { (printable(comm)) } }
                    }
                }
                @for row in &grid.rows {
                    tr {
                        th.blamed[row.is_culprit] scope="row" { (printable(&row.name)) }
                        @for cell in &row.cells {
                            @if let Some(cell) = cell {
                                @let (class, name) = cell.state.names();
                                td class=(class) title=(name) { (printable(&cell.text)) }
                            } @else {
                                td {}
                            }
                        }
                    }
                }
            }
            ul.legend {
                @for (class, name) in State::ALL.into_iter().filter(is_used).map(State::names) {
                    li { i class=(class) {} (name) }
                }
            }
        }
    }
}

fn slice(bin: &Bin, activity: Activity) -> Markup {
    let (class, phrase) = activity.names();
    let share = bin.time.share(activity);
    html! {
        @if share > 0.0 {
            span class=(class) style={ "width:" (format!("{:.2}", share * 100.0)) "%" }
                title={ (words::percent(share)) " " (phrase) } {}
        }
    }
}

fn heat_map(tables: &Tables, blamed: Option<i32>) -> Markup {
    let bins = &tables.bins;
    let roomy = bins.len() <= 8;
    let labelled = |at: usize| bins.len() <= 16 || at.is_multiple_of(4);
    html! {
        section #waits {
            h2 { "Who waits for whom" }
            p.hint { "The share of its time that each rank (row) waited for a peer (column)." }
            table.heat.roomy[roomy] {
                tr {
                    td.corner {}
                    @for (at, bin) in bins.iter().enumerate() {
                        th.blamed[bin.holds(blamed)] scope="col" { @if labelled(at) { (bin.number) } }
                    }
                }
                @for (row, waits) in std::iter::zip(bins, &tables.waits) {
                    tr {
                        th.blamed[row.holds(blamed)] scope="row" { (row.number) }
                        @for (column, share) in std::iter::zip(bins, waits) {
                            @if let Some(share) = *share {
                                @let percent = words::percent(share);
                                @let title = format!("{} waited for {}: {percent}", row.name, column.name);
                                td.used.hot[share > 0.75] style={ "--heat:" (percent) } title=(printable(&title)) {
                                    @if roomy { (percent) }
                                }
                            } @else {
                                td {}
                            }
                        }
                    }
                }
            }
        }
    }
}

fn rails(tables: &Tables) -> Markup {
    html! {
        section #rails {
            h2 { "Rails" }
            p.hint {
                "Lag is how much later a rail's median segment arrives than that of the best rail \
                 of its connection, or of like paths in the job."
                @if tables.rail_count > tables.rails.len() {
                    " These are " (tables.rails.len()) " of " (tables.rail_count) ", slow ones first."
                }
            }
            table.list {
                tr { @for head in ["Process", "Host", "Rail", "Sent", "Received", "Lag out", "Lag in"] { th { (head) } } }
                @for row in &tables.rails {
                    tr {
                        @for name in [&row.owner, &row.host, &row.name] { td { (printable(name)) } }
                        @for bytes in [row.sent, row.received] { td { (words::bytes(bytes)) } }
                        @for lag in row.lags {
                            @match lag {
                                Some((lag, slow)) => td.slow[slow] { (words::duration(lag)) @if slow { " (slow)" } },
                                None => td { "–" },
                            }
                        }
                    }
                }
            }
        }
    }
}
