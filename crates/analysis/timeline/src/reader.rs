//! Reads the records of a trace back.
//!
//! It finds the packets itself, because `prost` decodes only what is whole and in memory, and a
//! trace may be huge or cut short.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use fabtrace_records::varint;
use fabtrace_sink::Record;

use crate::batch::{self, Decoder};
use crate::proto::{PACKET_KEY, RECORDS_KEY, take_delimited};

/// No packet is longer: ours are far shorter, and `traced` refuses others.
const MAX_PACKET: u64 = 256 << 20;

/// Why a trace cannot be read, or read further.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// The system could not read it.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Something else wrote it.
    #[error("it is not a trace that fabtrace wrote")]
    Foreign,
    /// `fabtrace export` wrote it.
    #[error("it is a merged timeline, which holds no records")]
    Merged,
    /// A later release wrote it.
    #[error("it has format {0} and this release reads {known}; use a newer fabtrace", known = batch::VERSION)]
    Newer(u64),
    /// It ends within the packet at this offset.
    #[error("it is cut short after byte {0}")]
    CutShort(u64),
    /// The packet at this offset makes no sense.
    #[error("it is damaged after byte {0}")]
    Damaged(u64),
}

/// Reads a whole trace, of which the last packet may be cut short.
pub fn read(path: impl AsRef<Path>) -> Result<Vec<Record>, ReadError> {
    Reader::open(path)?
        .filter(|record| !matches!(record, Err(ReadError::CutShort(_))))
        .collect()
}

/// The records of a trace, in the order in which the sink got them. An error is the last item.
#[derive(Debug)]
pub struct Reader<R = BufReader<File>> {
    input: R,
    position: u64,
    packet: Vec<u8>,
    packet_position: u64,
    /// The part of `packet` that holds records not yet given out.
    unread: std::ops::Range<usize>,
    decoder: Decoder,
    process: Option<u64>,
    ended: bool,
}

impl Reader {
    /// Opens a file.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self::new(BufReader::with_capacity(
            64 << 10,
            File::open(path)?,
        )))
    }
}

impl<R: BufRead> Reader<R> {
    /// Reads from anything.
    pub fn new(input: R) -> Self {
        Self {
            input,
            position: 0,
            packet: Vec::new(),
            packet_position: 0,
            unread: 0..0,
            decoder: Decoder::default(),
            process: None,
            ended: false,
        }
    }

    /// The `process` id of the latest record. A trace that `traced` wrote may hold several.
    pub fn process(&self) -> u64 {
        self.process.unwrap_or(0)
    }

    /// How many bytes have been read.
    pub fn position(&self) -> u64 {
        self.position
    }

    fn next_record(&mut self) -> Result<Option<Record>, ReadError> {
        loop {
            while !self.unread.is_empty() {
                let mut bytes = &self.packet[self.unread.clone()];
                let record = self
                    .decoder
                    .take(&mut bytes)
                    .ok_or_else(|| self.damaged())?;
                self.unread.start = self.unread.end - bytes.len();
                if record.is_some() {
                    return Ok(record);
                }
            }
            if !self.next_packet()? {
                let foreign = self.process.is_none() && self.position > 0;
                return if foreign {
                    Err(ReadError::Foreign)
                } else {
                    Ok(None)
                };
            }
            self.open_batch()?;
        }
    }

    /// Reads a packet, unless the input has ended.
    fn next_packet(&mut self) -> Result<bool, ReadError> {
        self.packet_position = self.position;
        match self.byte()? {
            None => return Ok(false),
            Some(PACKET_KEY) => {}
            Some(_) => return Err(self.damaged()),
        }
        let cut_short = ReadError::CutShort(self.packet_position);
        let mut failure = None;
        let len = varint::read(|| self.byte().map_err(|error| failure = Some(error)).ok()?);
        let len = match (len, failure) {
            (_, Some(error)) => return Err(error.into()),
            (None, _) => return Err(cut_short),
            (Some(len), _) if len > MAX_PACKET => return Err(self.damaged()),
            (Some(len), _) => len,
        };
        self.packet.clear();
        if let Some(whole) = self.input.fill_buf()?.get(..len as usize) {
            self.packet.extend_from_slice(whole);
            self.input.consume(len as usize);
        } else if self
            .input
            .by_ref()
            .take(len)
            .read_to_end(&mut self.packet)?
            < len as usize
        {
            return Err(cut_short);
        }
        self.position += len;
        Ok(true)
    }

    fn byte(&mut self) -> io::Result<Option<u8>> {
        let byte = self.input.fill_buf()?.first().copied();
        if byte.is_some() {
            self.input.consume(1);
            self.position += 1;
        }
        Ok(byte)
    }

    /// Makes the packet's records the unread ones, if it is a batch.
    fn open_batch(&mut self) -> Result<(), ReadError> {
        let mut rest = &self.packet[..];
        if varint::take(&mut rest) != Some(RECORDS_KEY) {
            return Ok(());
        }
        let mut body = take_delimited(&mut rest).ok_or_else(|| self.damaged())?;
        let version = varint::take(&mut body).ok_or_else(|| self.damaged())?;
        if version > batch::VERSION {
            return Err(ReadError::Newer(version));
        }
        if body.is_empty() {
            return Err(ReadError::Merged);
        }
        self.process = Some(varint::take(&mut body).ok_or_else(|| self.damaged())?);
        let end = self.packet.len() - rest.len();
        self.unread = end - body.len()..end;
        self.decoder = Decoder::default();
        Ok(())
    }

    fn damaged(&self) -> ReadError {
        match self.process {
            Some(_) => ReadError::Damaged(self.packet_position),
            None => ReadError::Foreign,
        }
    }
}

impl<R: BufRead> Iterator for Reader<R> {
    type Item = Result<Record, ReadError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.ended {
            return None;
        }
        let next = self.next_record().transpose();
        self.ended = !matches!(next, Some(Ok(_)));
        next
    }
}
