//! Matches each departure with its arrival, however far apart their clocks and files are.
//!
//! Both are sorted by what travelled, on disk, which brings the two together.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;

use fabtrace_clocks::{Flight, Flights};
use fabtrace_sink::event::{Outcome, Path};
use fabtrace_sink::{Event, Record};

/// How many rows are in memory at once, while they are sorted and while they are merged.
const ROWS_IN_MEMORY: usize = 1 << 16;
const LEAST_BLOCK: usize = 16;

type Row = [u64; 4];

/// Rows in a file that has no name.
#[derive(Debug, Default)]
struct Table {
    file: Option<BufWriter<File>>,
    len: u64,
}

impl Table {
    fn push(&mut self, row: Row) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(BufWriter::new(tempfile::tempfile()?)),
        };
        self.len += 1;
        file.write_all(row.map(u64::to_ne_bytes).as_flattened())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.as_mut().map_or(Ok(()), Write::flush)
    }
}

/// Reads some of a table's rows, a block at a time.
struct Cursor<'a> {
    table: &'a Table,
    rows: std::ops::Range<u64>,
    block_rows: usize,
    block: Vec<[u8; 8]>,
    at: usize,
}

impl<'a> Cursor<'a> {
    fn new(table: &'a Table, rows: std::ops::Range<u64>, block_rows: usize) -> Self {
        Self {
            table,
            rows,
            block_rows,
            block: Vec::new(),
            at: 0,
        }
    }

    fn next(&mut self) -> io::Result<Option<Row>> {
        if self.at == self.block.len() {
            let Some(file) = self.table.file.as_ref().filter(|_| !self.rows.is_empty()) else {
                return Ok(None);
            };
            let rows = (self.rows.end - self.rows.start).min(self.block_rows as u64);
            self.block.resize(rows as usize * 4, [0; 8]);
            let offset = self.rows.start * size_of::<Row>() as u64;
            file.get_ref()
                .read_exact_at(self.block.as_flattened_mut(), offset)?;
            (self.rows.start, self.at) = (self.rows.start + rows, 0);
        }
        let words = &self.block[self.at..];
        self.at += 4;
        Ok(Some(std::array::from_fn(|at| {
            u64::from_ne_bytes(words[at])
        })))
    }
}

/// What travels for a message. A segment is this plus its rail.
const MESSAGE: u64 = 0;
const EAGER: u64 = 1;
const CONTROL: u64 = 2;
const SEGMENT: u64 = 3;

const DEPARTS: u64 = 0;
const ARRIVES: u64 = 1;

/// Departures and arrivals, in sorted runs. A row is `conn`, `msg`, what travelled with which of
/// the two it is and who saw it, and the time.
#[derive(Debug, Default)]
pub(crate) struct Sightings {
    unsorted: Vec<Row>,
    runs: Table,
}

impl Sightings {
    pub(crate) fn note(&mut self, process: usize, record: &Record) -> io::Result<()> {
        let (conn, msg, what, side) = match record.event {
            Event::SendStart(e) => (e.conn, e.msg, MESSAGE, DEPARTS),
            // A receive that NCCL watches for itself may end, with no size, before its data is sent.
            Event::RecvComplete(e)
                if e.outcome == Outcome::Ok && (e.bytes > 0 || e.path == Path::Eager) =>
            {
                (e.conn, e.msg, MESSAGE, ARRIVES)
            }
            Event::EagerSendStart(e) => (e.conn, e.msg, EAGER, DEPARTS),
            Event::EagerRecv(e) => (e.conn, e.msg, EAGER, ARRIVES),
            Event::CtrlWriteStart(e) => (e.conn, e.msg, CONTROL, DEPARTS),
            Event::CtrlRecv(e) => (e.conn, e.msg, CONTROL, ARRIVES),
            Event::WriteSegmentStart(e) => (e.conn, e.msg, SEGMENT + u64::from(e.rail), DEPARTS),
            Event::RecvSegmentComplete(e) => (e.conn, e.msg, SEGMENT + u64::from(e.rail), ARRIVES),
            _ => return Ok(()),
        };
        self.unsorted.push([
            conn,
            msg,
            what << 33 | side << 32 | process as u64,
            record.time_ns,
        ]);
        if self.unsorted.len() == ROWS_IN_MEMORY {
            self.spill()
        } else {
            Ok(())
        }
    }

    fn spill(&mut self) -> io::Result<()> {
        self.unsorted.sort_unstable();
        self.unsorted
            .drain(..)
            .try_for_each(|row| self.runs.push(row))
    }

    /// Pairs them up. Processes are numbered anew, by their place in `order`. `report` is told how
    /// many sightings are done, out of how many.
    pub(crate) fn join(
        mut self,
        order: &[usize],
        report: &mut dyn FnMut(u64, u64),
    ) -> io::Result<FlightFile> {
        let mut numbers = vec![0; order.len()];
        for (number, &known_as) in order.iter().enumerate() {
            numbers[known_as] = number;
        }
        self.spill()?;
        self.unsorted = Vec::new();
        self.runs.flush()?;
        let total = self.runs.len;
        let starts = (0..total).step_by(ROWS_IN_MEMORY);
        let block_rows = (ROWS_IN_MEMORY / starts.clone().count().max(1)).max(LEAST_BLOCK);
        let run = |start: u64| {
            Cursor::new(
                &self.runs,
                start..total.min(start + ROWS_IN_MEMORY as u64),
                block_rows,
            )
        };
        let mut runs: Vec<_> = starts.map(run).collect();
        let mut heads = BinaryHeap::new();
        for (index, run) in runs.iter_mut().enumerate() {
            heads.extend(run.next()?.map(|row| Reverse((row, index))));
        }

        let mut flights = Table::default();
        let mut departure: Option<(_, u64, u64)> = None;
        let mut done = 0_u64;
        while let Some(Reverse(([conn, msg, detail, time_ns], index))) = heads.pop() {
            heads.extend(runs[index].next()?.map(|row| Reverse((row, index))));
            let (what, process) = (
                (conn, msg, detail >> 33),
                numbers[detail as u32 as usize] as u64,
            );
            if detail >> 32 & 1 == DEPARTS {
                // A segment may be sent again, and only its first departure precedes every arrival.
                let first = departure.filter(|&(departed, ..)| departed == what);
                departure = first.or(Some((what, process, time_ns)));
            } else if let Some((departed, from, sent_ns)) = departure.take()
                && departed == what
                && from != process
            {
                flights.push([from, process, sent_ns, time_ns])?;
            }
            done += 1;
            if done.is_multiple_of(crate::REPORT_EVERY) {
                report(done, total);
            }
        }
        flights.flush()?;
        Ok(FlightFile(flights))
    }
}

/// Every flight of a job.
#[derive(Debug)]
pub(crate) struct FlightFile(Table);

impl Flights for FlightFile {
    type Error = io::Error;

    fn for_each(&self, mut visit: impl FnMut(Flight)) -> io::Result<()> {
        let mut cursor = Cursor::new(&self.0, 0..self.0.len, ROWS_IN_MEMORY / 16);
        while let Some([from, to, sent_ns, arrived_ns]) = cursor.next()? {
            visit(Flight {
                from: from as usize,
                to: to as usize,
                sent_ns,
                arrived_ns,
            });
        }
        Ok(())
    }
}
