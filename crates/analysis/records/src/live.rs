//! Reads the words of a live file. Nothing in them is trusted.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::thread;
use std::time::Duration;

use fabtrace_sink::Event;
use fabtrace_sink::event::{Direction, Fault, OpStart, Outcome};

use crate::beat::{self, Beat};
use crate::layout::{
    self, CHECKED, MAX_CELLS, Progress, RawRecord, TableId, choice, communicator, connection,
    counter, header, row, total,
};
use crate::records::RecordsBuilder;
use crate::shared::cell::{self, Cell, Found};
use crate::shared::ring;
use crate::shared::ring::LINE_WORDS;
use crate::shared::table::Region;
use crate::{
    Communicator, Connection, Counters, Depth, Digest, Gap, Liveness, LoadError, Loss, Moment,
    Outage, Part, Recording, Records, Request, Timed, Total, Weighting, series,
};

/// A busy cell is whole again within nanoseconds, unless its writer lost the CPU or died.
const ATTEMPTS: usize = 16;
/// So the last half of the attempts are this far apart,
const PAUSE: Duration = Duration::from_millis(1);
/// until one read has paused this often.
const MAX_PAUSES: u32 = 32;
const MAX_CELL_WORDS: usize = 1 << 12;

/// Reads a file whose magic and version are known to be right. The copy is dated at the last
/// heartbeat, and its process has exited or is in an unknown state: the caller may know better.
pub(crate) fn read(words: &[AtomicU64], depth: Depth) -> Result<Recording, LoadError> {
    if words.len() < header::WORDS {
        return Err(LoadError::Damaged);
    }
    let mut reader = Reader {
        words,
        version: cell::acquire(&words[1]),
        gaps: Vec::new(),
        pauses: 0,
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
    let process = process.ok_or(LoadError::Damaged)?.event;
    let (mut operations, mut begun, mut calls) = (Vec::new(), Vec::new(), Vec::new());
    let open = |entry: Entry<'_>| Some((entry.event()?, entry.state.first().copied()));
    for ((time_ns, event), state) in reader.table(TableId::Operations, open) {
        match event {
            Event::OpStart(event) => {
                operations.push(Timed { time_ns, event });
                begun.extend(state.and_then(|word| layout::unpack_begin(event.op, word)));
            }
            Event::CallStall(event) => calls.push(Timed { time_ns, event }),
            _ => reader.gap(Part::Operations, Loss::Torn, 1),
        }
    }
    let (outages, weightings) = reader.detours();
    let mut recording = Recording {
        process,
        outages,
        weightings,
        settings: reader.table(TableId::Settings, settings).concat(),
        rails: (events!(Rails, Rail).iter().map(|rail| rail.event)).collect(),
        errors: by_time(events!(Errors, Error)),
        stalls: by_time(events!(Stalls, Stall)),
        // Work is read before its owner, which is therefore found however new the work is.
        requests: reader.table(TableId::Requests, request),
        operations: by_time(operations),
        begun,
        calls: by_time(calls),
        latest: by_time(newest_of_each_series(events!(Latest, OpStart))),
        connections: reader.table(TableId::Connections, connection),
        communicators: reader.table(TableId::Communicators, communicator),
        totals: summed(reader.table(TableId::Totals, total)),
        records: match depth {
            Depth::Tables => Records::default(),
            Depth::Everything => reader.records(),
        },
        ..Recording::default()
    };
    // After the records, so that it covers those overwritten meanwhile.
    let beats = reader.beats();
    recording.moment = reader.moment(beats.last().ok_or(LoadError::Damaged)?);
    recording.moment.drift_ppb = beat::drift_ppb(&beats);
    let paced = beats.iter().filter(|beat| beat.pace.operations > 0);
    recording.paces = Vec::from_iter(paced.map(|beat| Timed {
        time_ns: beat.time_ns,
        event: beat.pace,
    }));
    recording
        .begun
        .sort_by_key(|begin| (begin.begin_ns, begin.op));
    recording.gaps = reader.gaps;
    recording.requests.sort_by_key(|r| (r.started_ns, r.msg));
    recording.connections.sort_by_key(|conn| conn.opened_ns);
    recording.communicators.sort_by_key(|comm| comm.opened_ns);
    Ok(recording)
}

/// The first good result, or else the last.
fn patiently<T>(pauses: &mut u32, attempt: impl Fn() -> T, is_good: impl Fn(&T) -> bool) -> T {
    for number in 1..ATTEMPTS {
        let result = attempt();
        if is_good(&result) {
            return result;
        }
        if number >= ATTEMPTS / 2 && *pauses < MAX_PAUSES {
            *pauses += 1;
            thread::sleep(PAUSE);
        }
    }
    attempt()
}

struct Reader<'a> {
    words: &'a [AtomicU64],
    version: u64,
    gaps: Vec<Gap>,
    pauses: u32,
}

/// The body of one cell.
#[derive(Clone, Copy)]
struct Entry<'a> {
    state: &'a [u64],
    record: &'a [u64],
    version: u64,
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

    /// The heartbeats on record, oldest first. Version 1 has the latest in its header.
    fn beats(&mut self) -> Vec<Beat> {
        if self.version < CHECKED {
            let time_ns = self.word(header::HEARTBEAT_NS);
            return vec![Beat {
                time_ns,
                wall_ns: time_ns.wrapping_add(self.word(header::WALL_OFFSET_NS)),
                started_ns: self.word(header::STARTED_NS),
                exited: self.word(header::EXITED),
                ..Beat::default()
            }];
        }
        let mut beats = self.table(TableId::Beats, |entry| Beat::unpack(entry.state));
        beats.sort_by_key(|beat| beat.number);
        beats.dedup_by_key(|beat| beat.number);
        beats
    }

    fn detours(&mut self) -> (Vec<Outage>, Vec<Weighting>) {
        let (mut outages, mut weightings) = (Vec::new(), Vec::new());
        // Earlier releases leave this row of the directory blank.
        if (0..row::WORDS).all(|at| self.word(TableId::Detours.row() + at) == 0) {
            return (outages, weightings);
        }
        let parse = |entry: Entry<'_>| Some((entry.event()?, *entry.state.first_chunk()?));
        for ((time_ns, event), state) in self.table(TableId::Detours, parse) {
            match event {
                Event::RailLost(event) => {
                    outages.push(Outage::unpack(Timed { time_ns, event }, state));
                }
                Event::RailReweighted(event) => {
                    weightings.push(Weighting::unpack(Timed { time_ns, event }, state));
                }
                _ => self.gap(Part::Detours, Loss::Torn, 1),
            }
        }
        outages.sort_by_key(|it| it.lost.time_ns);
        weightings.sort_by_key(|it| it.latest.time_ns);
        (outages, weightings)
    }

    fn moment(&self, beat: &Beat) -> Moment {
        Moment {
            liveness: match beat.exited {
                0 => Liveness::Unknown,
                _ => Liveness::Exited,
            },
            taken_wall_ns: beat.wall_ns,
            started_ns: beat.started_ns,
            heartbeat_ns: beat.time_ns,
            heartbeat_wall_ns: beat.wall_ns,
            overwritten_ns: self.word(header::OVERWRITTEN_NS),
            errors: self.word(header::ERRORS),
            stalls: self.word(header::STALLS),
            unfinished: self.word(header::UNFINISHED),
            ..Moment::default()
        }
    }

    /// The part of a table that lies within the file, and the size of its cells' state.
    fn region(&mut self, id: TableId) -> Option<(Region, usize)> {
        let shape = [row::OFFSET, row::CELLS, row::CELL_WORDS, row::STATE_WORDS];
        let shape = shape.map(|at| self.word(id.row() + at));
        let [offset, cells, cell_words, state_words] = shape.map(|word| word as usize);
        let is_damaged = self.version >= CHECKED
            && self.word(id.row() + row::CHECKSUM) != layout::checksum(&shape);
        let lacks = |loss| Gap {
            part: id.part(),
            loss,
            count: 0,
        };
        if is_damaged
            || !(LINE_WORDS..=MAX_CELL_WORDS).contains(&cell_words)
            || !(id.state_words(self.version)..cell_words).contains(&state_words)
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
        let misplaced = self.misplaced(region);
        self.gap(id.part(), Loss::Torn, misplaced);
        self.gap(id.part(), Loss::Full, self.word(id.row() + row::MISSED));
        Some((region, state_words))
    }

    /// Counts the cells that were claimed and hold only zeros, and one that is written unclaimed.
    fn misplaced(&mut self, region: Region) -> u64 {
        if self.version < CHECKED {
            return 0;
        }
        let (words, mut pauses) = (self.words, self.pauses);
        let is_blank = |&offset: &usize| Cell::at(words, offset).is_blank();
        let count = || {
            let tickets = self.word(region.tickets);
            let next = region.used(u64::MAX).nth(tickets as usize);
            let is_unclaimed = next.is_some_and(|next| !is_blank(&next));
            region.used(tickets).filter(is_blank).count() as u64 + u64::from(is_unclaimed)
        };
        // A writer may be between its claim and its write.
        let count = patiently(&mut pauses, count, |&count| count == 0);
        self.pauses = pauses;
        count
    }

    fn table<T>(&mut self, id: TableId, parse: impl Fn(Entry<'_>) -> Option<T>) -> Vec<T> {
        let Some((region, state_words)) = self.region(id) else {
            return Vec::new();
        };
        let (mut entries, mut torn) = (Vec::new(), 0);
        for offset in region.used(self.word(region.tickets)) {
            let copy = |body: &[AtomicU64]| cell::load(&body[..region.cell_words - 1]);
            let cell = Cell::at(self.words, offset);
            let entry = match patiently(
                &mut self.pauses,
                || cell.read(copy),
                |found| *found != Found::Torn,
            ) {
                Found::Empty => continue,
                Found::Full(body) => {
                    let (state, record) = body.split_at(state_words);
                    let version = self.version;
                    parse(Entry {
                        state,
                        record,
                        version,
                    })
                }
                Found::Torn => None,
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
            while let Some(record) = RawRecord::take(&mut words, self.version) {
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
        let record = RawRecord::take(&mut self.record, self.version)?;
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
        closed_ns: Some(entry.state[communicator::CLOSED_NS]).filter(|&time_ns| time_ns != 0),
        digests: std::array::from_fn(|level| {
            let words = entry.state.get(communicator::DIGESTS + 2 * level..)?;
            Digest::unpack(*words.first_chunk()?)
        }),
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
