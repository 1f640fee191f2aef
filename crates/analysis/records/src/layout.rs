//! The live file, in 64-bit words. `docs/reference/file-formats.md` describes it.

use fabtrace_sink::event::{OpBegin, Sign, WaitFor};
use fabtrace_sink::{Event, Kind};

use crate::beat::{self, Beat};
use crate::shared::ring::{CHUNK_STATE, LINE_WORDS};
use crate::shared::table::Region;
use crate::{MAX_RAILS, Part, detour, digest};

pub(crate) const LIVE_MAGIC: [u8; 8] = *b"FABTLIVE";
pub(crate) const VERSION: u64 = 2;
/// The first version with checksums, heartbeats in a table, and the state of operations.
pub(crate) const CHECKED: u64 = 2;
/// What a process that gives its file up writes over its start time there.
pub(crate) const LET_GO: u64 = u64::MAX;

/// The words of the header, after the magic and the version.
pub(crate) mod header {
    /// Three words: the file's device and inode, and the boot of its host.
    pub(crate) const PLACE: usize = 2;
    /// When the process began, in clock ticks since boot.
    pub(crate) const BIRTH: usize = 5;
    /// These four words are in version 1 alone.
    pub(crate) const STARTED_NS: usize = 6;
    pub(crate) const HEARTBEAT_NS: usize = 7;
    /// The wall clock less the event clock. Unlike a second time, it fits any recent heartbeat.
    pub(crate) const WALL_OFFSET_NS: usize = 8;
    pub(crate) const EXITED: usize = 9;
    /// In their place, later versions have two words that name the area, if there is one,
    pub(crate) const AREA: usize = 6;
    /// and one that counts up before and after each renewal of the file.
    pub(crate) const RENEWALS: usize = 8;
    pub(crate) const ERRORS: usize = 10;
    pub(crate) const STALLS: usize = 11;
    pub(crate) const UNFINISHED: usize = 12;
    pub(crate) const OVERWRITTEN_NS: usize = 13;
    /// Two words, written by another process.
    pub(crate) const ENDING: usize = 14;
    /// A row of the directory follows for each table.
    pub(crate) const DIRECTORY: usize = 16;
    pub(crate) const WORDS: usize = 256;
}

/// The words of a row of the directory.
pub(crate) mod row {
    pub(crate) const OFFSET: usize = 0;
    pub(crate) const CELLS: usize = 1;
    pub(crate) const CELL_WORDS: usize = 2;
    pub(crate) const STATE_WORDS: usize = 3;
    pub(crate) const TICKETS: usize = 4;
    /// How many entries found no room.
    pub(crate) const MISSED: usize = 5;
    /// Of the first four words.
    pub(crate) const CHECKSUM: usize = 6;
    pub(crate) const WORDS: usize = 8;
}

/// The state of a connection and of a total both begin with these.
pub(crate) mod counter {
    pub(crate) const POSTED: usize = 0;
    pub(crate) const COMPLETED: usize = 1;
    pub(crate) const FAILED: usize = 2;
    pub(crate) const BYTES: usize = 3;
    pub(crate) const OPEN_NS: usize = 4;
    pub(crate) const CONTROL_WAIT_NS: usize = 5;
    pub(crate) const BACK_PRESSURE_NS: usize = 6;
    pub(crate) const RAIL_BYTES: usize = 7;
    pub(crate) const WORDS: usize = RAIL_BYTES + super::MAX_RAILS;
}

/// The rest of a connection's state: pairs of a time, 0 until it happens, and a value.
pub(crate) mod connection {
    pub(crate) const LAST_POSTED: usize = super::counter::WORDS;
    pub(crate) const LAST_COMPLETED: usize = LAST_POSTED + 2;
    pub(crate) const CLOSED: usize = LAST_COMPLETED + 2;
    pub(crate) const FAILED: usize = CLOSED + 2;
    pub(crate) const WORDS: usize = FAILED + 2;
}

/// The state of a communicator.
pub(crate) mod communicator {
    pub(crate) const CLOSED_NS: usize = 0;
    /// Two words for each level.
    pub(crate) const DIGESTS: usize = 1;
    pub(crate) const WORDS: usize = DIGESTS + 2 * super::digest::LEVELS;
}

/// The rest of a total's state.
pub(crate) mod total {
    pub(crate) const DEV: usize = super::counter::WORDS;
    pub(crate) const DIRECTION: usize = DEV + 1;
    pub(crate) const WORDS: usize = DIRECTION + 1;
}

/// The settings are `NAME=VALUE` texts, each ended by a NUL.
pub(crate) const SETTINGS_WORDS: usize = 1023;
/// No table has more cells.
pub(crate) const MAX_CELLS: usize = 1 << 20;

/// The tables, in the order of the directory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum TableId {
    Process,
    Settings,
    Rails,
    Communicators,
    Errors,
    Stalls,
    Totals,
    Latest,
    Operations,
    Requests,
    Connections,
    Ring,
    Beats,
    Detours,
}

impl TableId {
    pub(crate) const ALL: [Self; 14] = [
        Self::Process,
        Self::Settings,
        Self::Rails,
        Self::Communicators,
        Self::Errors,
        Self::Stalls,
        Self::Totals,
        Self::Latest,
        Self::Operations,
        Self::Requests,
        Self::Connections,
        Self::Ring,
        Self::Beats,
        Self::Detours,
    ];

    /// Where its row of the directory begins.
    pub(crate) const fn row(self) -> usize {
        header::DIRECTORY + self as usize * row::WORDS
    }

    pub(crate) const fn part(self) -> Part {
        match self {
            Self::Process | Self::Settings => Part::File,
            Self::Rails => Part::Rails,
            Self::Communicators => Part::Communicators,
            Self::Errors => Part::Errors,
            Self::Stalls => Part::Stalls,
            Self::Totals => Part::Totals,
            Self::Latest => Part::Latest,
            Self::Operations => Part::Operations,
            Self::Requests => Part::Requests,
            Self::Connections => Part::Connections,
            Self::Ring => Part::Records,
            Self::Beats => Part::Beats,
            Self::Detours => Part::Detours,
        }
    }

    /// How many words of a cell come before its record, in this version of the format.
    pub(crate) const fn state_words(self, version: u64) -> usize {
        match self {
            Self::Communicators if version >= CHECKED => communicator::WORDS,
            // When it began.
            Self::Operations if version >= CHECKED => 1,
            Self::Beats => Beat::WORDS,
            Self::Detours => detour::STATE_WORDS,
            Self::Settings => SETTINGS_WORDS,
            Self::Connections => connection::WORDS,
            Self::Totals => total::WORDS,
            Self::Ring => CHUNK_STATE,
            // When it was left; its `Progress`.
            Self::Communicators | Self::Requests => 1,
            _ => 0,
        }
    }

    /// Its cells and their size, in a file of `words` of which `left` are not yet planned.
    fn shape(self, words: usize, left: usize) -> (usize, usize) {
        let holding = |kind: Kind| RECORD_HEAD + kind.words();
        let line_up =
            |record: usize| (1 + self.state_words(VERSION) + record).next_multiple_of(LINE_WORDS);
        let fixed = |cells, record| (cells, line_up(record));
        let share = |part, record| (words / part / line_up(record), line_up(record));
        match self {
            Self::Process => fixed(1, holding(Kind::Process)),
            Self::Settings => fixed(1, 0),
            Self::Rails => fixed(256, holding(Kind::Rail)),
            Self::Errors => fixed(32, holding(Kind::Error)),
            Self::Stalls => fixed(32, holding(Kind::Stall)),
            Self::Communicators => share(48, holding(Kind::CommOpen)),
            Self::Totals => share(64, 0),
            Self::Latest | Self::Operations => share(32, holding(Kind::OpStart)),
            Self::Requests => share(16, holding(Kind::SendStart).max(holding(Kind::RecvStart))),
            Self::Connections => share(8, holding(Kind::ConnOpen)),
            Self::Detours => share(
                64,
                holding(Kind::RailLost).max(holding(Kind::RailReweighted)),
            ),
            Self::Beats => fixed(beat::CELLS, 0),
            Self::Ring => {
                // Small files get small chunks, so that hundreds of sources still have one each.
                let chunk = (left / 2048).next_power_of_two().clamp(128, 512);
                (left / chunk, chunk)
            }
        }
    }
}

/// The size of this many words.
pub(crate) const fn bytes(words: usize) -> usize {
    words * size_of::<u64>()
}

/// The whole words among these bytes.
pub(crate) fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    (bytes.as_chunks().0.iter()).map(|&word| u64::from_le_bytes(word))
}

/// Divides a file of `words` among the tables.
pub(crate) fn plan(words: usize) -> [Region; TableId::ALL.len()] {
    let (mut regions, mut offset) = ([Region::default(); _], header::WORDS);
    let mut order = TableId::ALL;
    // The heartbeats come first, since a file that is cut short is of no use without them.
    // The ring comes last, and takes what is left.
    order.sort_by_key(|&id| (id != TableId::Beats, id == TableId::Ring));
    for id in order {
        let (cells, cell_words) = id.shape(words, words - offset);
        let region = Region {
            tickets: id.row() + row::TICKETS,
            offset,
            cells: cells.min(MAX_CELLS),
            cell_words,
        };
        offset += region.cells * cell_words;
        regions[id as usize] = region;
    }
    regions
}

/// A checksum of `words`, in the high half of a word. It is there to notice damage, and is quick
/// enough for every event: its terms do not wait for each other.
#[inline(always)]
pub(crate) fn checksum(words: &[u64]) -> u64 {
    let terms = (0..).zip(words).map(|(at, word)| word.rotate_left(at * 7));
    let sum = terms.fold(0x9e37_79b9_7f4a_7c15, u64::wrapping_add);
    (sum ^ sum << 32) & !u64::from(u32::MAX)
}

/// When an operation began, with its sign in the two lowest bits. It is 0 until then.
pub(crate) fn pack_begin(begin: &OpBegin) -> u64 {
    begin.begin_ns.max(4) & !3 | begin.sign as u64 & 3
}

pub(crate) fn unpack_begin(op: u64, word: u64) -> Option<OpBegin> {
    let (begin_ns, sign) = (word & !3, choice(Sign::ALL, word & 3));
    (word != 0).then_some(OpBegin { op, begin_ns, sign })
}

/// A record is a word with its kind, number of fields and checksum, its time, and then the fields.
const RECORD_HEAD: usize = 2;
pub(crate) type RecordBuffer = [u64; RECORD_HEAD + Event::MAX_WORDS];

#[inline(always)]
pub(crate) fn encode<'a>(buffer: &'a mut RecordBuffer, time_ns: u64, event: &Event) -> &'a [u64] {
    let len = event.encode(&mut buffer[RECORD_HEAD..]);
    buffer[0] = event.kind() as u64 | (len as u64) << 8;
    buffer[1] = time_ns;
    buffer[0] |= checksum(&buffer[1..RECORD_HEAD + len]) ^ buffer[0] << 32;
    &buffer[..RECORD_HEAD + len]
}

/// A record whose kind this release may not know.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RawRecord<'a> {
    pub(crate) kind: u8,
    pub(crate) time_ns: u64,
    pub(crate) fields: &'a [u64],
}

impl<'a> RawRecord<'a> {
    /// Takes the first record off `words`, unless it is cut or damaged.
    pub(crate) fn take(words: &mut &'a [u64], version: u64) -> Option<Self> {
        let (&head, rest) = words.split_first()?;
        let (covered, rest) = rest.split_at_checked(1 + usize::from((head >> 8) as u8))?;
        let (&time_ns, fields) = covered.split_first()?;
        let shape = u64::from(head as u16);
        let sum = match version {
            CHECKED.. => checksum(covered) ^ shape << 32,
            _ => 0,
        };
        if fields.is_empty() || head != shape | sum {
            return None;
        }
        *words = rest;
        Some(Self {
            kind: head as u8,
            time_ns,
            fields,
        })
    }

    pub(crate) fn event(self) -> Option<Event> {
        let kind = Kind::from_number(self.kind.into())?;
        Some(Event::decode(kind, self.fields))
    }
}

/// How far a request has got. It is one word, so that it changes in place.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Progress {
    pub(crate) waiting: WaitFor,
    pub(crate) rails_busy: u8,
    pub(crate) rails_done: u8,
    pub(crate) stalled: bool,
}

impl Progress {
    #[inline]
    pub(crate) fn pack(self) -> u64 {
        let (waiting, stalled) = (self.waiting as u8, self.stalled.into());
        u32::from_le_bytes([waiting, self.rails_busy, self.rails_done, stalled]).into()
    }

    #[inline]
    pub(crate) fn unpack(word: u64) -> Self {
        let [waiting, rails_busy, rails_done, stalled, ..] = word.to_le_bytes();
        Self {
            waiting: choice(WaitFor::ALL, waiting.into()),
            rails_busy,
            rails_done,
            stalled: stalled != 0,
        }
    }
}

/// The value with this encoding, or the default if a later release added it.
#[inline]
pub(crate) fn choice<T: Copy + Default>(all: &[T], word: u64) -> T {
    all.get(word as usize).copied().unwrap_or_default()
}
