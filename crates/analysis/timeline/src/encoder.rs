//! The canvas that makes Perfetto's packets.

use arrayvec::ArrayVec;
use fabtrace_records::varint;
use fabtrace_sink::Value;
use rustc_hash::FxHashMap;

use crate::batch::{self, Batch};
use crate::canvas::{Canvas, Mark, Shape, Track, TrackKind, is_id};
use crate::layout::MAX_ARGS;
use crate::wire::{PACKET, Put, take_bytes};

/// Field numbers and values from Perfetto's `protos/perfetto/trace`, a module per message.
mod packet {
    pub(super) const CLOCK_SNAPSHOT: u32 = 6;
    pub(super) const TIMESTAMP: u32 = 8;
    pub(super) const SEQUENCE_ID: u32 = 10;
    pub(super) const TRACK_EVENT: u32 = 11;
    pub(super) const INTERNED_DATA: u32 = 12;
    pub(super) const SEQUENCE_FLAGS: u32 = 13;
    pub(super) const TIMESTAMP_CLOCK_ID: u32 = 58;
    pub(super) const DEFAULTS: u32 = 59;
    pub(super) const TRACK_DESCRIPTOR: u32 = 60;
    pub(super) const STATE_CLEARED: u64 = 1;
    pub(super) const NEEDS_STATE: u64 = 2;
}

mod snapshot {
    pub(super) const CLOCKS: u32 = 1;
    pub(super) const CLOCK_ID: u32 = 1;
    pub(super) const CLOCK_TIMESTAMP: u32 = 2;
    pub(super) const BOOTTIME: u64 = 6;
    /// The first id that a sequence may define for itself.
    pub(super) const OURS: u64 = 64;
}

mod interned {
    pub(super) const EVENT_NAMES: u32 = 2;
    pub(super) const ANNOTATION_NAMES: u32 = 3;
    pub(super) const IID: u32 = 1;
    pub(super) const NAME: u32 = 2;
}

mod descriptor {
    pub(super) const UUID: u32 = 1;
    pub(super) const NAME: u32 = 2;
    pub(super) const PROCESS: u32 = 3;
    pub(super) const PARENT_UUID: u32 = 5;
    pub(super) const COUNTER: u32 = 8;
    pub(super) const CHILD_ORDERING: u32 = 11;
    pub(super) const SIBLING_ORDER_RANK: u32 = 12;
    pub(super) const PROCESS_ORDERING: u32 = 19;
    pub(super) const EXPLICIT_ORDER: u64 = 3;
    pub(super) const EXPLICIT_PROCESSES: u64 = 1;
    pub(super) const PROCESS_PID: u32 = 1;
    pub(super) const PROCESS_NAME: u32 = 6;
    pub(super) const PROCESS_LABELS: u32 = 8;
    pub(super) const COUNTER_UNIT: u32 = 3;
    pub(super) const UNIT_COUNT: u64 = 2;
    pub(super) const UNIT_BYTES: u64 = 3;
}

mod event {
    pub(super) const ANNOTATIONS: u32 = 4;
    pub(super) const TYPE: u32 = 9;
    pub(super) const NAME_IID: u32 = 10;
    pub(super) const TRACK_UUID: u32 = 11;
    pub(super) const COUNTER_VALUE: u32 = 30;
    pub(super) const FLOW_IDS: u32 = 47;
    pub(super) const TERMINATING_FLOW_IDS: u32 = 48;
    pub(super) const SLICE_BEGIN: u64 = 1;
    pub(super) const SLICE_END: u64 = 2;
    pub(super) const INSTANT: u64 = 3;
    pub(super) const COUNTER: u64 = 4;
}

mod annotation {
    pub(super) const NAME_IID: u32 = 1;
    pub(super) const BOOL: u32 = 2;
    pub(super) const UINT: u32 = 3;
    pub(super) const INT: u32 = 4;
    pub(super) const STRING: u32 = 6;
    pub(super) const POINTER: u32 = 7;
}

/// Where packets go, which decides how they name their sequence and their clock.
#[derive(Debug, Clone, Copy)]
pub enum Destination {
    /// A file, whose times are wall time.
    File {
        /// Tells its packets from those of another file that it is joined to.
        sequence: u32,
    },
    /// `traced`, which names sequences itself and counts time from boot.
    Service {
        /// One moment, on the clock of the records.
        time_ns: u64,
        /// The same moment, since boot.
        boot_ns: u64,
    },
}

#[derive(Debug, Clone, Copy)]
struct Name {
    iid: u64,
    is_id: bool,
}

/// Encodes a sequence of packets, as the bytes of a trace file.
#[derive(Debug)]
pub struct Encoder {
    destination: Destination,
    bytes: Vec<u8>,
    /// The interned names, by address: cheaper than by content, and a repeat does no harm.
    names: FxHashMap<(usize, usize), Name>,
}

impl Encoder {
    /// Starts the trace of this process, to which [`Encoder::records`] may be added.
    pub fn live(destination: Destination, process: u64) -> Self {
        Self::new(destination, Some(process))
    }

    /// Starts a trace that says that it was made from others.
    pub fn merged() -> Self {
        let mut this = Self::new(Destination::File { sequence: 0 }, None);
        // Track 0 stands for the whole trace. Older viewers ignore this, and put the busiest first.
        this.packet(|out| {
            out.message(packet::TRACK_DESCRIPTOR, |out| {
                out.number(descriptor::UUID, 0);
                out.number(descriptor::PROCESS_ORDERING, descriptor::EXPLICIT_PROCESSES);
            });
        });
        this
    }

    fn new(destination: Destination, process: Option<u64>) -> Self {
        let mut this = Self {
            destination,
            bytes: Vec::new(),
            names: FxHashMap::default(),
        };
        this.packet(|out| {
            out.message(batch::FIELD, |out| {
                out.varint(batch::VERSION);
                process.into_iter().for_each(|process| out.varint(process));
            });
        });
        this.restart();
        this
    }

    /// Makes the packets that follow independent of the names and clock given so far.
    pub fn restart(&mut self) {
        self.names.clear();
        let destination = self.destination;
        self.packet(|out| {
            out.number(packet::SEQUENCE_FLAGS, packet::STATE_CLEARED);
            let Destination::Service { time_ns, boot_ns } = destination else {
                return;
            };
            out.message(packet::CLOCK_SNAPSHOT, |out| {
                for (id, reading) in [(snapshot::OURS, time_ns), (snapshot::BOOTTIME, boot_ns)] {
                    out.message(snapshot::CLOCKS, |out| {
                        out.number(snapshot::CLOCK_ID, id);
                        out.number(snapshot::CLOCK_TIMESTAMP, reading);
                    });
                }
            });
            out.message(packet::DEFAULTS, |out| {
                out.number(packet::TIMESTAMP_CLOCK_ID, snapshot::OURS)
            });
        });
    }

    /// Empties `batch` into a packet.
    pub fn records(&mut self, process: u64, batch: &mut Batch) {
        if batch.size() > 0 {
            self.packet(|out| {
                out.message(batch::FIELD, |out| {
                    out.varint(batch::VERSION);
                    out.varint(process);
                    batch.drain_into(out);
                });
            });
        }
    }

    /// What was encoded since [`Encoder::clear`]: whole packets, framed as in a file.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The same packets, without their frames.
    pub fn packets(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = self.bytes();
        std::iter::from_fn(move || varint::take(&mut rest).and_then(|_| take_bytes(&mut rest)))
    }

    /// Forgets the bytes, once they have been written.
    pub fn clear(&mut self) {
        self.bytes.clear();
    }

    #[inline]
    fn packet(&mut self, body: impl FnOnce(&mut Vec<u8>)) {
        self.bytes.message(PACKET, |out| {
            body(out);
            if let Destination::File { sequence } = self.destination {
                // 0 is no sequence, and 1 is that of `traced` itself.
                out.number(packet::SEQUENCE_ID, sequence.saturating_add(2).into());
            }
        });
    }

    #[inline]
    fn name(&mut self, text: &'static str) -> Name {
        let key = (text.as_ptr().addr(), text.len());
        self.names
            .get(&key)
            .copied()
            .unwrap_or_else(|| self.intern(key, text))
    }

    #[cold]
    fn intern(&mut self, key: (usize, usize), text: &str) -> Name {
        let name = Name {
            iid: self.names.len() as u64 + 1,
            is_id: is_id(text),
        };
        self.names.insert(key, name);
        self.packet(|out| {
            out.number(packet::SEQUENCE_FLAGS, packet::NEEDS_STATE);
            out.message(packet::INTERNED_DATA, |out| {
                for table in [interned::EVENT_NAMES, interned::ANNOTATION_NAMES] {
                    out.message(table, |out| {
                        out.number(interned::IID, name.iid);
                        out.bytes(interned::NAME, text.as_bytes());
                    });
                }
            });
        });
        name
    }
}

impl Canvas for Encoder {
    fn track(&mut self, track: &Track<'_>) {
        self.packet(|out| out.message(packet::TRACK_DESCRIPTOR, |out| put_track(out, track)));
    }

    fn mark(&mut self, mark: &Mark<'_>) {
        let (kind, detail) = match mark.shape {
            Shape::Begin(name) => (
                event::SLICE_BEGIN,
                Some((event::NAME_IID, self.name(name).iid)),
            ),
            Shape::End => (event::SLICE_END, None),
            Shape::Instant(name) => (event::INSTANT, Some((event::NAME_IID, self.name(name).iid))),
            Shape::Level(value) => (event::COUNTER, Some((event::COUNTER_VALUE, value))),
        };
        let mut names = ArrayVec::<Name, MAX_ARGS>::new();
        for &(name, _) in mark.args {
            names.push(self.name(name));
        }
        self.packet(|out| {
            out.number(packet::TIMESTAMP, mark.time_ns);
            out.number(packet::SEQUENCE_FLAGS, packet::NEEDS_STATE);
            out.message(packet::TRACK_EVENT, |out| {
                out.number(event::TYPE, kind);
                out.number(event::TRACK_UUID, mark.track);
                if let Some((field, value)) = detail {
                    out.number(field, value);
                }
                for (&name, &(_, value)) in names.iter().zip(mark.args) {
                    out.message(event::ANNOTATIONS, |out| put_annotation(out, name, value));
                }
                for &arrow in mark.arrows_out {
                    out.fixed(event::FLOW_IDS, arrow);
                }
                if let Some(arrow) = mark.arrow_in {
                    out.fixed(event::TERMINATING_FLOW_IDS, arrow);
                }
            });
        });
    }
}

fn put_track(out: &mut Vec<u8>, track: &Track<'_>) {
    out.number(descriptor::UUID, track.id);
    out.number(
        descriptor::SIBLING_ORDER_RANK,
        i64::from(track.order) as u64,
    );
    if let TrackKind::Process { pid, label } = track.kind {
        out.message(descriptor::PROCESS, |out| {
            out.number(descriptor::PROCESS_PID, pid.into());
            out.bytes(descriptor::PROCESS_NAME, track.name.as_bytes());
            if !label.is_empty() {
                out.bytes(descriptor::PROCESS_LABELS, label.as_bytes());
            }
        });
    } else {
        out.number(descriptor::PARENT_UUID, track.parent);
        out.bytes(descriptor::NAME, track.name.as_bytes());
    }
    let mut counter = |unit| {
        out.message(descriptor::COUNTER, |out| {
            out.number(descriptor::COUNTER_UNIT, unit)
        })
    };
    match track.kind {
        TrackKind::Bytes => counter(descriptor::UNIT_BYTES),
        TrackKind::Count => counter(descriptor::UNIT_COUNT),
        TrackKind::Process { .. } | TrackKind::Group => {
            out.number(descriptor::CHILD_ORDERING, descriptor::EXPLICIT_ORDER);
        }
        TrackKind::Slices => {}
    }
}

#[inline]
fn put_annotation(out: &mut Vec<u8>, name: Name, value: Value<'_>) {
    out.number(annotation::NAME_IID, name.iid);
    match value {
        Value::Unsigned(id) if name.is_id => out.number(annotation::POINTER, id),
        Value::Unsigned(number) => out.number(annotation::UINT, number),
        Value::Signed(number) => out.number(annotation::INT, number as u64),
        Value::Flag(flag) => out.number(annotation::BOOL, flag.into()),
        Value::Text(text) => out.bytes(annotation::STRING, text.as_bytes()),
    }
}
