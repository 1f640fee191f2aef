//! Version 1 of the dump: a [`Recording`] in compressed, checksummed blocks.
//! `docs/reference/file-formats.md` describes it.

mod codec;

use std::io::{self, Read, Write};

use miniz_oxide::deflate::compress_to_vec_zlib;
use miniz_oxide::inflate::decompress_to_vec_zlib_with_limit;
use miniz_oxide::inflate::stream::{InflateState, inflate};
use miniz_oxide::{DataFormat, MZFlush};

use self::codec::{Codec, take_nested};
use crate::{Depth, Gap, LoadError, Loss, Part, Recording};

pub(crate) const DUMP_MAGIC: [u8; 8] = *b"FABTDUMP";
pub(crate) const VERSION: u64 = 1;

// The first byte of a block.
const END: u8 = 0;
const ENTRIES: u8 = 1;
const RECORDS: u8 = 2;

// The first byte of an entry. The others are in `for_each_list`.
const PROCESS: u8 = 0;
const MOMENT: u8 = 1;

const ENTRY_BLOCK_BYTES: usize = 64 << 10;
const MAX_BLOCK_BYTES: usize = 1 << 20;
/// The most memory that an entry takes once it is read, roughly.
const ENTRY_BYTES: u64 = 512;
/// The quickest level that searches for repeats: a dump is made inside the training process.
const LEVEL: u8 = 2;

/// Calls a macro with each list's tag and field.
macro_rules! for_each_list {
    ($each:ident) => {
        $each! {
            2 gaps, 3 errors, 4 stalls, 5 rails, 6 communicators, 7 latest, 8 operations,
            9 requests, 10 totals, 11 connections, 12 settings, 13 begun, 14 paces, 15 calls,
            16 outages, 17 weightings
        }
    };
}

pub(crate) fn write(recording: &Recording, out: &mut impl Write) -> io::Result<()> {
    out.write_all(&DUMP_MAGIC)?;
    out.write_all(&VERSION.to_le_bytes())?;
    let mut block = vec![PROCESS];
    recording.process.put(&mut block);
    block.push(MOMENT);
    recording.moment.put(&mut block);
    macro_rules! put {
        ($($tag:literal $list:ident),+) => {$(
            for entry in &recording.$list {
                if block.len() >= ENTRY_BLOCK_BYTES {
                    write_block(out, ENTRIES, &std::mem::take(&mut block))?;
                }
                block.push($tag);
                entry.put(&mut block);
            }
        )+};
    }
    for_each_list!(put);
    write_block(out, ENTRIES, &block)?;
    for block in recording.records.blocks() {
        write_block(out, RECORDS, block)?;
    }
    write_block(out, END, &[])
}

fn write_block(out: &mut impl Write, tag: u8, body: &[u8]) -> io::Result<()> {
    let packed = compress_to_vec_zlib(&[&[tag], body].concat(), LEVEL);
    out.write_all(&(packed.len() as u32).to_le_bytes())?;
    out.write_all(&packed)
}

/// Reads what follows the magic and the version.
pub(crate) fn read(
    mut input: impl Read,
    depth: Depth,
    max_bytes: u64,
) -> Result<Recording, LoadError> {
    let mut reader = Reader::default();
    loop {
        let (block, loss) = match read_block(&mut input)? {
            Block::Whole(block) => (block, None),
            Block::Cut(start) => (start, Some(Loss::Cut)),
            Block::Damaged => (Vec::new(), Some(Loss::Torn)),
        };
        // Empty blocks count too, so that a file of them ends soon.
        reader.bytes += block.len().max(1 << 10) as u64;
        if reader.bytes > max_bytes || reader.entries as u64 > max_bytes / ENTRY_BYTES {
            return Err(LoadError::TooLarge);
        }
        let whole = match block.split_first() {
            Some((&END, _)) => break,
            Some((&RECORDS, _)) if depth == Depth::Tables => break,
            Some((&RECORDS, body)) => reader.records(body),
            Some((&ENTRIES, body)) => reader.entries(body),
            Some(_) => {
                reader.gap(Part::File, Loss::Newer);
                true
            }
            None => false,
        };
        if let Some(loss) = loss.or((!whole).then_some(Loss::Torn)) {
            reader.gap(reader.part_reached, loss);
        }
        if loss == Some(Loss::Cut) || !reader.identified {
            break;
        }
    }
    if !reader.identified {
        return Err(LoadError::Damaged);
    }
    reader.recording.gaps.extend(reader.gaps);
    Ok(reader.recording)
}

enum Block {
    Whole(Vec<u8>),
    /// The file ends within it. This much could be unpacked.
    Cut(Vec<u8>),
    Damaged,
}

fn read_block(input: &mut impl Read) -> io::Result<Block> {
    let mut take = |len: usize| {
        let mut bytes = Vec::with_capacity(len);
        let read = input.by_ref().take(len as u64).read_to_end(&mut bytes);
        read.map(|_| bytes)
    };
    let Ok(len) = take(size_of::<u32>())?.try_into().map(u32::from_le_bytes) else {
        return Ok(Block::Cut(Vec::new()));
    };
    if len as usize > MAX_BLOCK_BYTES {
        return Ok(Block::Damaged);
    }
    let packed = take(len as usize)?;
    if packed.len() < len as usize {
        return Ok(Block::Cut(unpack_start(&packed)));
    }
    let block = decompress_to_vec_zlib_with_limit(&packed, MAX_BLOCK_BYTES);
    Ok(block.map_or(Block::Damaged, Block::Whole))
}

fn unpack_start(packed: &[u8]) -> Vec<u8> {
    let mut state = InflateState::new_boxed(DataFormat::Zlib);
    let mut start = vec![0; MAX_BLOCK_BYTES];
    let result = inflate(&mut state, packed, &mut start, MZFlush::None);
    start.truncate(result.bytes_written);
    start
}

#[derive(Default)]
struct Reader {
    recording: Recording,
    /// Whether the process and the moment have been read.
    identified: bool,
    /// Once records have begun, nothing else can be missing.
    part_reached: Part,
    /// What this reading lacks. The recording's own gaps are entries.
    gaps: Vec<Gap>,
    entries: usize,
    bytes: u64,
}

impl Reader {
    fn gap(&mut self, part: Part, loss: Loss) {
        let count = 0;
        let gap = Gap { part, loss, count };
        if !self.gaps.contains(&gap) {
            self.gaps.push(gap);
        }
    }

    /// Returns whether the block ends with a whole record.
    fn records(&mut self, body: &[u8]) -> bool {
        self.part_reached = Part::Records;
        let (unknown, whole) = self.recording.records.push_block(body);
        if unknown > 0 {
            self.gap(Part::Records, Loss::Newer);
        }
        whole
    }

    /// Returns whether the block ends with a whole entry.
    fn entries(&mut self, mut body: &[u8]) -> bool {
        while let Some(&tag) = body.split_off_first() {
            let entry = &mut { body };
            if take_nested(&mut body).is_none() {
                return false;
            }
            self.entries += 1;
            self.identified |= tag == MOMENT;
            macro_rules! take {
                ($($tag:literal $list:ident),+) => {
                    match tag {
                        PROCESS => self.recording.process = Codec::take(entry),
                        MOMENT => self.recording.moment = Codec::take(entry),
                        $($tag => self.recording.$list.push(Codec::take(entry)),)+
                        _ => self.gap(Part::File, Loss::Newer),
                    }
                };
            }
            for_each_list!(take);
        }
        true
    }
}
