//! The rows at the top of a merged timeline: one for each process, and one for each finding.
//!
//! Perfetto opens with each process folded into a blank row, and older releases put the busiest first.
//! But it draws a track that belongs to no process, in order of name, if that track has a child.

use std::sync::LazyLock;

use fabtrace_sink::Value;
use fabtrace_sink::event::{Func, OpComplete, Outcome};

use crate::canvas::{Arg, Canvas, Mark, Shape, Track, TrackKind};

/// These tracks are numbered down from the last id that the process may use.
const LAST_TRACK: u64 = u32::MAX as u64;

/// For each function, the names of a slice that ends and of one that does not. They are not the names
/// of the operations' own slices, so that a query counts none twice.
static NAMES: LazyLock<Vec<[String; 2]>> = LazyLock::new(|| {
    let names = |func| [format!("in {func}"), format!("still in {func}")];
    Func::ALL.iter().map(names).collect()
});

/// What a diagnosis found.
#[derive(Debug, Clone, Copy)]
pub struct Finding<'a> {
    /// One sentence.
    pub summary: &'static str,
    /// What was seen.
    pub evidence: &'a str,
    /// Whether it stopped the job, as against slowing it all along.
    pub is_stop: bool,
}

/// The row of one process. It shows the operation that will end next.
#[derive(Debug)]
pub(super) struct Overview {
    row: u64,
    next_track: u64,
    first_ns: Option<u64>,
    /// When its last operation ended, and where the row has got to.
    worked_ns: u64,
    drawn_ns: u64,
}

impl Overview {
    pub(super) fn new(canvas: &mut impl Canvas, first_track: u64, name: &str, order: i32) -> Self {
        let row = first_track + LAST_TRACK;
        describe(canvas, row, name, order, "on record");
        Self {
            row,
            next_track: row - 2,
            first_ns: None,
            worked_ns: 0,
            drawn_ns: 0,
        }
    }

    pub(super) fn see(&mut self, time_ns: u64) {
        self.first_ns.get_or_insert(time_ns);
    }

    pub(super) fn operation(&mut self, canvas: &mut impl Canvas, op: &OpComplete) {
        let span = (op.start_ns, op.end_ns);
        self.draw(canvas, op.func, op.seq, span, op.outcome == Outcome::Ok);
    }

    pub(super) fn draw(
        &mut self,
        canvas: &mut impl Canvas,
        func: Func,
        seq: u64,
        (start_ns, end_ns): (u64, u64),
        has_ended: bool,
    ) {
        let start_ns = start_ns.max(self.drawn_ns);
        if end_ns > start_ns {
            let name = &NAMES[func as usize][usize::from(!has_ended)];
            let args = [("seq", Value::Unsigned(seq))];
            slice(canvas, self.row, (start_ns, end_ns), name, &args);
            self.drawn_ns = end_ns;
            self.worked_ns = if has_ended { end_ns } else { start_ns };
        }
    }

    pub(super) fn finish(
        &mut self,
        canvas: &mut impl Canvas,
        end_ns: u64,
        findings: &[Finding<'_>],
    ) {
        let Some(first_ns) = self.first_ns else {
            return;
        };
        slice(canvas, self.row - 1, (first_ns, end_ns), "on record", &[]);
        for finding in findings {
            let row = self.next_track;
            self.next_track -= 2;
            describe(canvas, row, "finding", -1, "evidence");
            let span = match finding.is_stop {
                true => (self.worked_ns.max(first_ns), end_ns),
                false => (first_ns, end_ns),
            };
            let args = [("evidence", Value::Text(finding.evidence))];
            slice(canvas, row, span, finding.summary, &args);
            slice(canvas, row - 1, span, "evidence", &args);
        }
    }
}

/// Describes a row, and its child, whose id is one less.
fn describe(canvas: &mut impl Canvas, row: u64, name: &str, order: i32, child: &str) {
    for (id, parent, name) in [(row, 0, name), (row - 1, row, child)] {
        let kind = TrackKind::Slices;
        canvas.track(&Track {
            id,
            parent,
            name,
            order,
            kind,
        });
    }
}

fn slice(
    canvas: &mut impl Canvas,
    track: u64,
    span: (u64, u64),
    name: &'static str,
    args: &[Arg<'_>],
) {
    canvas.mark(&Mark::new(track, span.0, Shape::Begin(name), args));
    canvas.mark(&Mark::new(track, span.1.max(span.0), Shape::End, &[]));
}
