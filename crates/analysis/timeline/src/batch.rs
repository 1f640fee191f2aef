//! The records inside a trace. `docs/reference/file-formats.md` describes the format.

use fabtrace_records::varint;
use fabtrace_sink::{Event, Kind, Record};

/// The version of the format. New kinds of event and appended fields do not change it.
pub(crate) const VERSION: u64 = 1;

/// What a packet's records follow. A merged trace names no process.
pub(crate) fn header(process: Option<u64>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for number in [VERSION].into_iter().chain(process) {
        varint::put(&mut bytes, number);
    }
    bytes
}

/// The words of the latest record of each kind, and the latest time. A record is stored as its
/// difference from these, which is mostly zeros.
#[derive(Debug)]
struct Latest {
    time_ns: u64,
    words: Vec<[u64; Event::MAX_WORDS]>,
}

impl Default for Latest {
    fn default() -> Self {
        let kinds = Kind::ALL.iter().map(|&kind| kind as usize + 1).max();
        Self {
            time_ns: 0,
            words: vec![[0; Event::MAX_WORDS]; kinds.unwrap_or(0)],
        }
    }
}

/// Records of one process, on their way into a packet that can be read with no other.
#[derive(Debug, Default)]
pub struct Batch {
    latest: Latest,
    bytes: Vec<u8>,
}

impl Batch {
    /// Adds a record.
    pub fn push(&mut self, record: &Record) {
        let kind = record.event.kind();
        let mut words = [0; Event::MAX_WORDS];
        let count = record.event.encode(&mut words);
        varint::put(&mut self.bytes, kind as u64);
        varint::put(&mut self.bytes, record.source.into());
        varint::put_step(&mut self.bytes, &mut self.latest.time_ns, record.time_ns);
        varint::put(&mut self.bytes, count as u64);
        for (latest, &word) in self.latest.words[kind as usize]
            .iter_mut()
            .zip(&words[..count])
        {
            varint::put(&mut self.bytes, *latest ^ word);
            *latest = word;
        }
    }

    /// How many bytes the records take.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Moves the records to the end of `out`.
    pub(crate) fn drain_into(&mut self, out: &mut Vec<u8>) {
        out.append(&mut self.bytes);
        self.latest.time_ns = 0;
        self.latest.words.fill([0; Event::MAX_WORDS]);
    }
}

/// Decodes a batch one record at a time.
#[derive(Debug, Default)]
pub(crate) struct Decoder(Latest);

impl Decoder {
    /// Takes a record off the front of `bytes`: `None` if they are damaged, and `Some(None)` for
    /// a kind that a later release added.
    pub(crate) fn take(&mut self, bytes: &mut &[u8]) -> Option<Option<Record>> {
        let kind = Kind::from_number(varint::take(bytes)?);
        let source = u32::try_from(varint::take(bytes)?).ok()?;
        varint::take_step(bytes, &mut self.0.time_ns)?;
        let words = kind.map_or(&mut [][..], |kind| &mut self.0.words[kind as usize]);
        for at in 0..varint::take(bytes)? {
            let difference = varint::take(bytes)?;
            if let Some(word) = words.get_mut(at as usize) {
                *word ^= difference;
            }
        }
        let time_ns = self.0.time_ns;
        Some(kind.map(|kind| Record {
            time_ns,
            source,
            event: Event::decode(kind, words),
        }))
    }
}

#[cfg(test)]
mod tests {
    use fabtrace_sink::event::Dropped;

    use super::*;

    #[test]
    fn kinds_and_fields_of_later_releases_are_passed_over() {
        let unknown_kind = [63, 1, 20, 2, 9, 9];
        let extra_field = [Kind::Dropped as u8, 1, 2, 2, 5, 9];
        let mut bytes = &[unknown_kind, extra_field].concat()[..];
        let mut decoder = Decoder::default();
        assert_eq!(decoder.take(&mut bytes), Some(None));
        let known = Record {
            time_ns: 11,
            source: 1,
            event: Dropped { count: 5 }.into(),
        };
        assert_eq!(decoder.take(&mut bytes), Some(Some(known)));
        assert!(bytes.is_empty());
    }
}
