//! Finds the words of a live file: in its area if that is within reach, or else in the file.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::AtomicU64;
use std::time::Duration;
use std::{io, thread};

use crate::area::Area;
use crate::layout::{self, CHECKED, TableId, header, row};
use crate::shared::cell;
use crate::{
    Depth, Ending, Gap, Liveness, LoadError, Loss, MAX_FILE_BYTES, Part, Recording, Stranger,
};
use crate::{file, live, liveness};

/// How often, and how far apart, to read a file while its process is renewing it.
const ATTEMPTS: usize = 16;
const PAUSE: Duration = Duration::from_millis(2);

type Header = [u64; header::WORDS];

/// Reads a live file whose magic and version are known to be right.
pub(crate) fn load(
    file: &File,
    depth: Depth,
    stranger: Option<Stranger>,
) -> Result<Recording, LoadError> {
    // Asked first: if the writer is dead by now, what is read next is final.
    let (held, taken_wall_ns) = (liveness::is_held(file), file::wall_ns());
    let header = read_header(file)?;
    let is_in_place = header[header::PLACE..].starts_with(&liveness::place(file)?);
    let area = Area::unpack([0, 1].map(|at| header[header::AREA + at]));
    let area = area.filter(|_| header[1] >= CHECKED);

    // A copy of a file shows the moment at which it was made, whatever the process did next.
    let metadata = file.metadata()?;
    let max_bytes = stranger.map_or(MAX_FILE_BYTES, |it| it.max_bytes);
    let is_its_own = |area: &Area| stranger.is_none() || area.fits(metadata.uid(), max_bytes);
    let memory = area
        .filter(|_| is_in_place)
        .filter(is_its_own)
        .and_then(Area::open);
    let may_lag = is_in_place && memory.is_none() && header[1] >= CHECKED;
    let mut recording = match memory {
        Some(memory) => live::read(memory.words(), depth)?,
        None if area.is_some() && header[TableId::Process.row() + row::TICKETS] == 0 => {
            return Err(LoadError::Elsewhere);
        }
        None => read_copy(file, depth, held == Some(true), max_bytes)?,
    };
    // A process also lets go of a file that it has removed or replaced. One who keeps the file open
    // reads on if someone else removes it, or to see the exit.
    let is_given_up = match stranger {
        Some(_) => {
            header[header::BIRTH] == layout::LET_GO && recording.moment.liveness != Liveness::Exited
        }
        None => file.metadata()?.nlink() == 0,
    };
    if held == Some(false) && is_in_place && is_given_up {
        return Err(io::Error::from(io::ErrorKind::NotFound).into());
    }

    let pid = stranger
        .and_then(|it| it.pid)
        .unwrap_or(recording.process.pid);
    let moment = &mut recording.moment;
    moment.may_lag = may_lag;
    moment.ending = Ending::unpack([0, 1].map(|at| header[header::ENDING + at]));
    if let Some(held) = held.filter(|_| is_in_place) {
        moment.taken_wall_ns = moment.taken_wall_ns.max(taken_wall_ns);
        moment.liveness = match moment.liveness {
            Liveness::Exited => Liveness::Exited,
            _ if held => liveness::of_holder(pid, header[header::BIRTH]),
            _ => Liveness::Dead,
        };
    }
    Ok(recording)
}

fn read_header(file: &File) -> Result<Header, LoadError> {
    let words = cell::load(&read_start(file, header::WORDS)?);
    words.try_into().map_err(|_| LoadError::Damaged)
}

/// The copy as one renewal left it, unless the writer is stopped or dead in the middle of one.
fn read_copy(
    file: &File,
    depth: Depth,
    is_held: bool,
    max_bytes: u64,
) -> Result<Recording, LoadError> {
    let mut attempts = if is_held { ATTEMPTS } else { 1 };
    loop {
        let before = read_header(file)?;
        let wanted = match depth {
            Depth::Tables => end_of_tables(&before),
            Depth::Everything => usize::MAX,
        };
        let words = read_start(file, wanted.min(max_bytes as usize / size_of::<u64>()))?;
        let renewals = before[header::RENEWALS];
        let is_whole = before[1] < CHECKED
            || (renewals % 2 == 0 && read_header(file)?[header::RENEWALS] == renewals);
        attempts -= 1;
        if is_whole || attempts == 0 {
            let mut recording = live::read(&words, depth)?;
            // Each cell is whole, but chunks of events may have gone that the header still counts.
            let (part, loss, count) = (Part::Records, Loss::Torn, 0);
            let gap = Gap { part, loss, count };
            if !is_whole && depth == Depth::Everything && !recording.gaps.contains(&gap) {
                recording.gaps.push(gap);
            }
            return Ok(recording);
        }
        thread::sleep(PAUSE);
    }
}

/// How many words hold every table but the ring.
fn end_of_tables(header: &Header) -> usize {
    let end = |id: TableId| {
        let word = |at| header[id.row() + at] as usize;
        let words = word(row::CELLS).saturating_mul(word(row::CELL_WORDS));
        word(row::OFFSET).saturating_add(words)
    };
    let tables = TableId::ALL.into_iter().filter(|&id| id != TableId::Ring);
    tables.map(end).fold(header::WORDS, usize::max)
}

/// The first `wanted` words of a file, or as many as it has.
fn read_start(file: &File, wanted: usize) -> io::Result<Vec<AtomicU64>> {
    const STEP: usize = 8 << 10;
    let wanted = wanted.min(file.metadata()?.len() as usize / size_of::<u64>());
    let mut words = Vec::with_capacity(wanted);
    let mut buffer = vec![0; layout::bytes(wanted.min(STEP))];
    while words.len() < wanted {
        let buffer = &mut buffer[..layout::bytes(STEP.min(wanted - words.len()))];
        match file.read_at(buffer, layout::bytes(words.len()) as u64) {
            Ok(read) if read < size_of::<u64>() => break,
            Ok(read) => words.extend(layout::words(&buffer[..read]).map(AtomicU64::new)),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(words)
}
