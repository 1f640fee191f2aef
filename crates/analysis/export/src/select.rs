//! Chooses the part of a job to draw.

use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use fabtrace_sink::event::{Func, Outcome};
use fabtrace_sink::{Event, Kind, Record, Value};
use fabtrace_timeline::is_identity;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::survey::Member;

/// Only lost ends let more than this be open, and then all are forgotten.
const MAX_OPEN: usize = 1 << 17;

/// What to draw. The default is everything.
#[derive(Debug, Clone, Default)]
pub struct Selection {
    /// Only the processes of the job with this id.
    pub job_id: Option<String>,
    /// Leave out what ended before this long after the job's first event.
    pub from: Option<Duration>,
    /// Leave out what began later than this long after it.
    pub to: Option<Duration>,
    /// Only the processes of these ranks, if there are any.
    pub ranks: Vec<RangeInclusive<u64>>,
    /// Only these operations and their work, if there are any.
    pub collectives: Vec<Collective>,
}

impl Selection {
    /// Parses `3` or `3-7`.
    pub fn range(text: &str) -> Result<RangeInclusive<u64>, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
            _ => Err(format!(
                "`{text}` is neither a number nor a rising range such as 4-7"
            )),
        }
    }

    pub(crate) fn wants_job(&self, member: &Member) -> bool {
        (self.job_id.as_deref()).is_none_or(|id| id == member.process.job.as_str())
    }

    pub(crate) fn wants(&self, member: &Member) -> bool {
        self.wants_job(member) && self.wants_ranks(&member.ranks())
    }

    /// Whether it leaves out some records of the processes that it wants.
    pub(crate) fn is_narrow(&self) -> bool {
        self.from.is_some() || self.to.is_some() || !self.collectives.is_empty()
    }

    /// Whether a record that a [`Filter`] has passed is one that was asked for.
    pub(crate) fn is_met_by(&self, event: &Event) -> bool {
        match self.collectives.is_empty() {
            true => !is_identity(event) && !draws_nothing(event),
            false => matches!(event, Event::OpStart(_) | Event::OpComplete(_)),
        }
    }

    fn wants_ranks(&self, ranks: &[i32]) -> bool {
        let wanted = |&rank: &i32| {
            self.ranks
                .iter()
                .any(|range| range.contains(&(rank as u64)))
        };
        self.ranks.is_empty() || ranks.iter().any(wanted)
    }
}

/// Some operations of one function, written `AllReduce`, `AllReduce:12` or `AllReduce:10-20`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Collective {
    func: Func,
    seqs: RangeInclusive<u64>,
}

impl FromStr for Collective {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, seqs) = match text.split_once(':') {
            Some((name, seqs)) => (name, Selection::range(seqs)?),
            None => (text, 0..=u64::MAX),
        };
        let known = Func::ALL
            .iter()
            .copied()
            .filter(|&func| func != Func::Unknown);
        let plain = name.trim().replace(['_', '-'], "");
        let func = known
            .clone()
            .find(|func| func.name().eq_ignore_ascii_case(&plain));
        let names = || known.map(Func::name).collect::<Vec<_>>().join(", ");
        let func = func.ok_or_else(|| format!("`{name}` is none of {}", names()))?;
        Ok(Self { func, seqs })
    }
}

/// Names something that starts and ends, by the kind of its start and its ids.
type Key = (Kind, u64, u64, u8);

enum Edge {
    Start(Key),
    End(Key),
}

fn edge(event: &Event) -> Option<Edge> {
    use Edge::{End, Start};
    let span = |span| (Kind::CallStart, span, 0, 0);
    Some(match *event {
        Event::SendStart(e) => Start((Kind::SendStart, e.conn, e.msg, 0)),
        Event::SendComplete(e) => End((Kind::SendStart, e.conn, e.msg, 0)),
        Event::RecvStart(e) => Start((Kind::RecvStart, e.conn, e.msg, 0)),
        Event::RecvComplete(e) => End((Kind::RecvStart, e.conn, e.msg, 0)),
        Event::EagerSendStart(e) => Start((Kind::EagerSendStart, e.conn, e.msg, 0)),
        Event::EagerSendComplete(e) => End((Kind::EagerSendStart, e.conn, e.msg, 0)),
        Event::CtrlWriteStart(e) => Start((Kind::CtrlWriteStart, e.conn, e.msg, 0)),
        Event::CtrlWriteComplete(e) => End((Kind::CtrlWriteStart, e.conn, e.msg, 0)),
        Event::WriteSegmentStart(e) => Start((Kind::WriteSegmentStart, e.conn, e.msg, e.rail)),
        Event::WriteSegmentComplete(e) => End((Kind::WriteSegmentStart, e.conn, e.msg, e.rail)),
        Event::WaitStart(e) => Start((Kind::WaitStart, e.conn, e.msg, 0)),
        Event::WaitComplete(e) => End((Kind::WaitStart, e.conn, e.msg, 0)),
        Event::FlushStart(e) => Start((Kind::FlushStart, e.conn, e.flush, 0)),
        Event::FlushComplete(e) => End((Kind::FlushStart, e.conn, e.flush, 0)),
        Event::OpStart(e) => Start((Kind::OpStart, e.op, 0, 0)),
        Event::OpComplete(e) => End((Kind::OpStart, e.op, 0, 0)),
        Event::CallStart(e) => Start(span(e.span)),
        Event::ProxyOpStart(e) => Start(span(e.span)),
        Event::ProxyStepStart(e) => Start(span(e.span)),
        Event::NetPluginStart(e) => Start(span(e.span)),
        Event::SpanComplete(e) => End(span(e.span)),
        Event::RailLost(e) => Start((Kind::RailLost, e.link, 0, e.rail)),
        Event::RailRestored(e) => End((Kind::RailLost, e.link, 0, e.rail)),
        Event::RailReweighted(e) => match (Kind::RailReweighted, e.link, 0, e.rail) {
            key if e.share_permille == 0 => End(key),
            key => Start(key),
        },
        _ => return None,
    })
}

/// Passes on the selected records of one process. A slice that reaches into the selected time is
/// kept whole.
pub(crate) struct Filter<'a> {
    times: RangeInclusive<u64>,
    collectives: &'a [Collective],
    /// The open operations that were selected.
    ops: FxHashSet<u64>,
    /// Starts from before the selected time, numbered in order, whose ends have not come.
    held: FxHashMap<Key, (u64, Record)>,
    numbered: u64,
    /// Starts that were passed on.
    open: FxHashSet<Key>,
}

impl<'a> Filter<'a> {
    pub(crate) fn new(selection: &'a Selection, origin_ns: u64) -> Self {
        let time = |after: Duration| {
            origin_ns.saturating_add(after.as_nanos().try_into().unwrap_or(u64::MAX))
        };
        Self {
            times: selection.from.map_or(0, time)..=selection.to.map_or(u64::MAX, time),
            collectives: &selection.collectives,
            ops: FxHashSet::default(),
            held: FxHashMap::default(),
            numbered: 0,
            open: FxHashSet::default(),
        }
    }

    /// Takes the next record, in order of time.
    pub(crate) fn offer(&mut self, record: &Record, pass: &mut impl FnMut(&Record)) {
        let event = &record.event;
        let everything = self.times == (0..=u64::MAX) && self.collectives.is_empty();
        if everything || is_identity(event) || draws_nothing(event) {
            return pass(record);
        }
        if self.ops.len() + self.held.len() + self.open.len() >= MAX_OPEN {
            self.forget();
        }
        self.reach(record.time_ns, pass);
        let wanted = self.belongs(event);
        let (start_ns, end_ns) = match event {
            Event::OpComplete(op) => (op.start_ns, op.end_ns),
            Event::KernelChannel(kernel) => (kernel.start_ns, kernel.end_ns),
            _ => (record.time_ns, record.time_ns),
        };
        let (early, late) = (end_ns < *self.times.start(), start_ns > *self.times.end());
        let selected = wanted && !early && !late;
        match edge(event) {
            Some(Edge::Start(key)) if selected => {
                self.open.insert(key);
                pass(record);
            }
            Some(Edge::Start(key)) if wanted && early => {
                self.held.insert(key, (self.numbered, *record));
                self.numbered += 1;
            }
            Some(Edge::End(key)) => {
                self.held.remove(&key);
                // The end of an operation can be drawn without its start.
                if self.open.remove(&key) || (selected && key.0 == Kind::OpStart) {
                    pass(record);
                }
            }
            None if selected => pass(record),
            None if early && matches!(event, Event::Dropped(_)) => self.forget(),
            _ => {}
        }
    }

    /// Says that the records stop at `time_ns`. Returns when the slices that are open should.
    pub(crate) fn finish(&mut self, time_ns: u64, pass: &mut impl FnMut(&Record)) -> u64 {
        self.reach(time_ns, pass);
        self.forget();
        time_ns.min(*self.times.end())
    }

    /// Passes on the held starts, once the selected time has come.
    fn reach(&mut self, time_ns: u64, pass: &mut impl FnMut(&Record)) {
        if time_ns >= *self.times.start() && !self.held.is_empty() {
            self.open.extend(self.held.keys());
            let mut starts: Vec<_> = self.held.drain().map(|(_, start)| start).collect();
            starts.sort_by_key(|&(number, _)| number);
            starts.iter().for_each(|(_, record)| pass(record));
        }
    }

    fn forget(&mut self) {
        self.ops.clear();
        self.held.clear();
        self.open.clear();
    }

    /// Whether an event is part of a selected operation, or concerns them all.
    fn belongs(&mut self, event: &Event) -> bool {
        let selects = |func, seq| {
            self.collectives
                .iter()
                .any(|c| c.func == func && c.seqs.contains(&seq))
        };
        match *event {
            _ if self.collectives.is_empty() => true,
            Event::Dropped(_) | Event::Error(_) => true,
            Event::RailLost(_) | Event::RailRestored(_) | Event::RailReweighted(_) => true,
            Event::OpStart(op) => {
                let selected = selects(op.func, op.seq);
                self.ops.extend(selected.then_some(op.op));
                selected
            }
            Event::OpComplete(op) => self.ops.remove(&op.op) || selects(op.func, op.seq),
            _ => {
                let mut belongs = false;
                event.visit(|name, value| {
                    belongs |= matches!((name, value), ("op", Value::Unsigned(op)) if self.ops.contains(&op));
                });
                belongs
            }
        }
    }
}

/// Whether an event only ends an identity.
fn draws_nothing(event: &Event) -> bool {
    match event {
        Event::ConnClose(close) => close.outcome == Outcome::Ok,
        event => matches!(event, Event::CommClose(_)),
    }
}
