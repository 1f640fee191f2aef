//! Events, held as compactly in memory as in a dump.

use std::{fmt, iter};

use crate::varint;
use fabtrace_sink::{Kind, Record};

use crate::layout::{self, RawRecord};

/// Each block can be decoded alone, so that damage to one costs only that one.
const BLOCK_BYTES: usize = 64 << 10;

/// Events in order of time, and in the order of emission within a source.
///
/// A decoded [`Record`] is some twenty times the size of a stored one, so they are decoded only as
/// they are visited.
#[derive(Clone, Default)]
pub struct Records {
    blocks: Vec<Vec<u8>>,
    len: usize,
}

impl Records {
    /// How many there are.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Decodes them one by one.
    pub fn iter(&self) -> impl Iterator<Item = Record> + '_ {
        self.blocks.iter().flat_map(|block| {
            let (mut last, mut bytes) = (Last::default(), &block[..]);
            iter::from_fn(move || {
                loop {
                    let (source, record) = last.take(&mut bytes)?;
                    if let Some(event) = record.event() {
                        return Some(Record {
                            time_ns: record.time_ns,
                            source,
                            event,
                        });
                    }
                }
            })
        })
    }

    pub(crate) fn blocks(&self) -> &[Vec<u8>] {
        &self.blocks
    }

    /// Adds a stored block. Returns how many of its records are of kinds that this release lacks,
    /// and whether it ends with a whole record.
    pub(crate) fn push_block(&mut self, block: &[u8]) -> (u64, bool) {
        let (mut last, mut bytes, mut whole, mut unknown) = (Last::default(), block, 0, 0);
        while let Some((_, record)) = last.take(&mut bytes) {
            whole = block.len() - bytes.len();
            unknown += self.count(record.kind);
        }
        self.blocks.push(block[..whole].to_vec());
        (unknown, whole == block.len())
    }

    /// Counts a record if its kind is known, and returns 1 if not.
    fn count(&mut self, kind: u8) -> u64 {
        let known = Kind::from_number(kind.into()).is_some();
        self.len += usize::from(known);
        u64::from(!known)
    }
}

impl PartialEq for Records {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl fmt::Debug for Records {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

impl FromIterator<Record> for Records {
    fn from_iter<I: IntoIterator<Item = Record>>(records: I) -> Self {
        let (mut builder, mut buffer) = (RecordsBuilder::default(), [0; _]);
        for record in records {
            let mut words = layout::encode(&mut buffer, record.time_ns, &record.event);
            let raw =
                RawRecord::take(&mut words, layout::VERSION).expect("an encoded record is whole");
            builder.push(record.source, raw);
        }
        builder.finish().0
    }
}

#[derive(Default)]
pub(crate) struct RecordsBuilder {
    records: Records,
    block: Vec<u8>,
    last: Last,
    unknown: u64,
}

impl RecordsBuilder {
    pub(crate) fn push(&mut self, source: u32, record: RawRecord<'_>) {
        if self.block.len() >= BLOCK_BYTES {
            self.end_block();
        }
        self.last.put(&mut self.block, source, record);
        self.unknown += self.records.count(record.kind);
    }

    /// The records, and how many more were of kinds that this release lacks.
    pub(crate) fn finish(mut self) -> (Records, u64) {
        if !self.block.is_empty() {
            self.end_block();
        }
        (self.records, self.unknown)
    }

    fn end_block(&mut self) {
        self.records.blocks.push(self.block.clone());
        self.block.clear();
        self.last = Last::default();
    }
}

/// What a block has held so far. A record is stored as its steps from there.
#[derive(Default)]
struct Last {
    time_ns: u64,
    fields_by_kind: Vec<Vec<u64>>,
}

impl Last {
    fn fields(&mut self, kind: u8, len: usize) -> &mut [u64] {
        let kind = usize::from(kind);
        if self.fields_by_kind.len() <= kind {
            self.fields_by_kind.resize(kind + 1, Vec::new());
        }
        let fields = &mut self.fields_by_kind[kind];
        if fields.len() != len {
            fields.resize(len, 0);
        }
        fields
    }

    fn put(&mut self, bytes: &mut Vec<u8>, source: u32, record: RawRecord<'_>) {
        let len = record.fields.len();
        bytes.extend([record.kind, len as u8]);
        varint::put(bytes, source.into());
        varint::put_step(bytes, &mut self.time_ns, record.time_ns);
        for (last, &field) in self.fields(record.kind, len).iter_mut().zip(record.fields) {
            varint::put_step(bytes, last, field);
        }
    }

    fn take(&mut self, bytes: &mut &[u8]) -> Option<(u32, RawRecord<'_>)> {
        let (&[kind, len], rest) = bytes.split_first_chunk()?;
        *bytes = rest;
        let source = varint::take(bytes)? as u32;
        varint::take_step(bytes, &mut self.time_ns)?;
        let time_ns = self.time_ns;
        let fields = self.fields(kind, len.into());
        for field in &mut *fields {
            varint::take_step(bytes, field)?;
        }
        let record = RawRecord {
            kind,
            time_ns,
            fields,
        };
        Some((source, record))
    }
}
