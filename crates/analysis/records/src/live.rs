//! Reads the words of a live file. Nothing in them is trusted.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use fabtrace_sink::Event;
use fabtrace_sink::event::{Direction, Fault, OpStart, Outcome};

use crate::layout::{
    MAX_CELLS, Progress, RawRecord, TableId, choice, connection, counter, header, row, total,
};
use crate::records::RecordsBuilder;
use crate::shared::cell::{self, Cell, Found};
use crate::shared::ring;
use crate::shared::ring::LINE_WORDS;
use crate::shared::table::Region;
use crate::{
    Communicator, Connection, Counters, Depth, Gap, Liveness, LoadError, Loss, Moment, Part,
    Recording, Records, Request, Timed, Total, series,
};

/// A busy cell is whole again within nanoseconds, unless its writer lost the CPU or died.
const ATTEMPTS: usize = 16;
const MAX_CELL_WORDS: usize = 1 << 12;

/// Reads a file whose magic and version are known to be right. The copy is dated at the last
/// heartbeat, and its process has exited or is in an unknown state: the caller may know better.
pub(crate) fn read(words: &[AtomicU64], depth: Depth) -> Result<Recording, LoadError> {
    if words.len() < header::WORDS {
        return Err(LoadError::Damaged);
    }
    let mut reader = Reader {
        words,
        gaps: Vec::new(),
    };
    macro_rules! events {
        ($table:ident, $kind:ident) => {
            reader.table(TableId::$table, |entry| match entry.event()? {
                (time_ns, Event::$kind(event)) => Some(Timed { time_ns, event }),
                _ => None,
            })
        };
    }
    let process = events!(Process, Process).pop();
    let mut recording = Recording {
        process: process.ok_or(LoadError::Damaged)?.event,
        settings: reader.table(TableId::Settings, settings).concat(),
        rails: (events!(Rails, Rail).iter().map(|rail| rail.event)).collect(),
        errors: by_time(events!(Errors, Error)),
        stalls: by_time(events!(Stalls, Stall)),
        // Work is read before its owner, which is therefore found however new the work is.
        requests: reader.table(TableId::Requests, request),
        operations: by_time(events!(Operations, OpStart)),
        latest: by_time(newest_of_each_series(events!(Latest, OpStart))),
        connections: reader.table(TableId::Connections, connection),
        communicators: reader.table(TableId::Communicators, communicator),
        totals: summed(reader.table(TableId::Totals, total)),
        records: match depth {
            Depth::Tables => Records::default(),
            Depth::Everything => reader.records(),
        },
        // After the records, so that it covers those overwritten meanwhile.
        moment: reader.moment(),
        gaps: reader.gaps,
    };
    recording.requests.sort_by_key(|r| (r.started_ns, r.msg));
    recording.connections.sort_by_key(|conn| conn.opened_ns);
    recording.communicators.sort_by_key(|comm| comm.opened_ns);
    Ok(recording)
}

struct Reader<'a> {
    words: &'a [AtomicU64],
    gaps: Vec<Gap>,
}

/// The body of one cell.
#[derive(Clone, Copy)]
struct Entry<'a> {
    state: &'a [u64],
    record: &'a [u64],
}

impl Reader<'_> {
    fn word(&self, at: usize) -> u64 {
        cell::acquire(&self.words[at])
    }

    fn gap(&mut self, part: Part, loss: Loss, count: u64) {
        if count > 0 {
            self.gaps.push(Gap { part, loss, count });
        }
    }

    fn moment(&self) -> Moment {
        let heartbeat_ns = self.word(header::HEARTBEAT_NS);
        let heartbeat_wall_ns = heartbeat_ns.wrapping_add(self.word(header::WALL_OFFSET_NS));
        Moment {
            liveness: match self.word(header::EXITED) {
                0 => Liveness::Unknown,
                _ => Liveness::Exited,
            },
            taken_wall_ns: heartbeat_wall_ns,
            started_ns: self.word(header::STARTED_NS),
            heartbeat_ns,
            heartbeat_wall_ns,
            overwritten_ns: self.word(header::OVERWRITTEN_NS),
            errors: self.word(header::ERRORS),
            stalls: self.word(header::STALLS),
            unfinished: self.word(header::UNFINISHED),
            ..Moment::default()
        }
    }

    /// The part of a table that lies within the file, and the size of its cells' state.
    fn region(&mut self, id: TableId) -> Option<(Region, usize)> {
        let [offset, cells, cell_words, state_words] =
            [row::OFFSET, row::CELLS, row::CELL_WORDS, row::STATE_WORDS]
                .map(|at| self.word(id.row() + at) as usize);
        let lacks = |loss| Gap {
            part: id.part(),
            loss,
            count: 0,
        };
        if !(LINE_WORDS..=MAX_CELL_WORDS).contains(&cell_words)
            || !(id.state_words()..cell_words).contains(&state_words)
            || !(1..=MAX_CELLS).contains(&cells)
            || offset < header::WORDS
        {
            self.gaps.push(lacks(Loss::Torn));
            return None;
        }
        let region = Region {
            tickets: id.row() + row::TICKETS,
            offset,
            cells: cells.min(self.words.len().saturating_sub(offset) / cell_words),
            cell_words,
        };
        if region.cells < cells {
            self.gaps.push(lacks(Loss::Cut));
        }
        self.gap(id.part(), Loss::Full, self.word(id.row() + row::MISSED));
        Some((region, state_words))
    }

    fn table<T>(&mut self, id: TableId, parse: impl Fn(Entry<'_>) -> Option<T>) -> Vec<T> {
        let Some((region, state_words)) = self.region(id) else {
            return Vec::new();
        };
        let (mut entries, mut torn) = (Vec::new(), 0);
        for offset in region.used(self.word(region.tickets)) {
            let copy = |body: &[AtomicU64]| cell::load(&body[..region.cell_words - 1]);
            let mut attempts = (0..ATTEMPTS).map(|_| Cell::at(self.words, offset).read(copy));
            let entry = match attempts.find(|found| *found != Found::Torn) {
                Some(Found::Empty) => continue,
                Some(Found::Full(body)) => {
                    let (state, record) = body.split_at(state_words);
                    parse(Entry { state, record })
                }
                Some(Found::Torn) | None => None,
            };
            torn += u64::from(entry.is_none());
            entries.extend(entry);
        }
        self.gap(id.part(), Loss::Torn, torn);
        entries
    }

    fn records(&mut self) -> Records {
        let Some((region, _)) = self.region(TableId::Ring) else {
            return Records::default();
        };
        let chunks = ring::read(self.words, region);
        let (mut found, mut latest_ns, mut torn) = (Vec::new(), BTreeMap::new(), false);
        for chunk in &chunks {
            // Sorting by the latest time so far keeps a source's order even if its times step back.
            let latest_ns = latest_ns.entry(chunk.source).or_insert(0);
            let mut words = &chunk.records[..];
            while let Some(record) = RawRecord::take(&mut words) {
                *latest_ns = record.time_ns.max(*latest_ns);
                found.push((*latest_ns, chunk.source, record));
            }
            torn |= !words.is_empty();
        }
        found.sort_by_key(|&(time_ns, ..)| time_ns);
        let mut builder = RecordsBuilder::default();
        for (_, source, record) in found {
            builder.push(source, record);
        }
        let (records, unknown) = builder.finish();
        self.gap(Part::Records, Loss::Newer, unknown);
        self.gaps.extend(torn.then_some(Gap {
            part: Part::Records,
            loss: Loss::Torn,
            count: 0,
        }));
        records
    }
}

impl Entry<'_> {
    fn event(mut self) -> Option<(u64, Event)> {
        let record = RawRecord::take(&mut self.record)?;
        Some((record.time_ns, record.event()?))
    }

    fn pair<T>(self, at: usize, value: impl FnOnce(u64) -> T) -> Option<Timed<T>> {
        (self.state[at] != 0).then(|| Timed {
            time_ns: self.state[at],
            event: value(self.state[at + 1]),
        })
    }

    fn counters(self) -> Counters {
        let state = self.state;
        let ended = state[counter::COMPLETED].saturating_add(state[counter::FAILED]);
        Counters {
            // Requests may have come and gone between the loads.
            posted: state[counter::POSTED].max(ended),
            completed: state[counter::COMPLETED],
            failed: state[counter::FAILED],
            bytes: state[counter::BYTES],
            open_ns: state[counter::OPEN_NS],
            control_wait_ns: state[counter::CONTROL_WAIT_NS],
            back_pressure_ns: state[counter::BACK_PRESSURE_NS],
            rail_bytes: std::array::from_fn(|rail| state[counter::RAIL_BYTES + rail]),
        }
    }
}

fn settings(entry: Entry<'_>) -> Option<Vec<(String, String)>> {
    let bytes: Vec<u8> = entry.state.iter().flat_map(|w| w.to_le_bytes()).collect();
    let text = String::from_utf8_lossy(&bytes);
    let pairs = text.split('\0').filter_map(|pair| pair.split_once('='));
    Some(pairs.map(|(k, v)| (k.to_owned(), v.to_owned())).collect())
}

fn request(entry: Entry<'_>) -> Option<Request> {
    let (started_ns, event) = entry.event()?;
    let (direction, conn, msg, op, bytes) = match event {
        Event::SendStart(e) => (Direction::Send, e.conn, e.msg, e.op, e.bytes),
        Event::RecvStart(e) => (Direction::Recv, e.conn, e.msg, e.op, e.bytes),
        _ => return None,
    };
    let progress = Progress::unpack(entry.state[0]);
    Some(Request {
        conn,
        direction,
        msg,
        op,
        bytes,
        started_ns,
        waiting: progress.waiting,
        rails_busy: progress.rails_busy,
        rails_done: progress.rails_done,
        stalled: progress.stalled,
    })
}

fn connection(entry: Entry<'_>) -> Option<Connection> {
    let (opened_ns, Event::ConnOpen(open)) = entry.event()? else {
        return None;
    };
    Some(Connection {
        open,
        opened_ns,
        closed: entry.pair(connection::CLOSED, |word| choice(Outcome::ALL, word)),
        failed: entry.pair(connection::FAILED, |word| choice(Fault::ALL, word)),
        last_posted: entry.pair(connection::LAST_POSTED, |msg| msg),
        last_completed: entry.pair(connection::LAST_COMPLETED, |msg| msg),
        counters: entry.counters(),
    })
}

fn communicator(entry: Entry<'_>) -> Option<Communicator> {
    let (opened_ns, Event::CommOpen(open)) = entry.event()? else {
        return None;
    };
    Some(Communicator {
        open,
        opened_ns,
        closed_ns: Some(entry.state[0]).filter(|&time_ns| time_ns != 0),
    })
}

fn total(entry: Entry<'_>) -> Option<Total> {
    Some(Total {
        dev: entry.state[total::DEV] as u32,
        direction: choice(Direction::ALL, entry.state[total::DIRECTION]),
        counters: entry.counters(),
    })
}

/// Each source has totals of its own.
fn summed(totals: Vec<Total>) -> Vec<Total> {
    let mut sums: BTreeMap<_, Total> = BTreeMap::new();
    for total in totals {
        sums.entry((total.dev, total.direction))
            .and_modify(|sum| sum.counters = sum.counters.zip(total.counters, u64::wrapping_add))
            .or_insert(total);
    }
    sums.into_values().collect()
}

fn newest_of_each_series(mut ops: Vec<Timed<OpStart>>) -> Vec<Timed<OpStart>> {
    ops.sort_by_key(|op| (op.time_ns, op.event.seq));
    let newest: BTreeMap<_, _> = ops.into_iter().map(|op| (series(&op.event), op)).collect();
    newest.into_values().collect()
}

fn by_time<E>(mut events: Vec<Timed<E>>) -> Vec<Timed<E>> {
    events.sort_by_key(|event| event.time_ns);
    events
}
