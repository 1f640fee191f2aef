//! The canvas that makes Perfetto's packets.

use std::mem;

use fabtrace_records::varint;
use fabtrace_sink::Value;
use prost::Message;
use rustc_hash::FxHashMap;

use crate::batch::{self, Batch};
use crate::canvas::{Canvas, Mark, Shape, Track, TrackKind, is_id};
use crate::proto::{
    AnnotationValue, BOOTTIME_CLOCK, ChildOrdering, Clock, ClockSnapshot, CounterDescriptor, Data,
    DebugAnnotation, EventType, InternedData, InternedName, NEEDS_STATE, OWN_CLOCK, PACKET_KEY,
    ProcessDescriptor, ProcessOrdering, STATE_CLEARED, TracePacket, TracePacketDefaults,
    TrackDescriptor, TrackEvent, Unit, take_delimited,
};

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
    /// Empty between marks, and kept for its memory.
    annotations: Vec<DebugAnnotation>,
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
        this.put_data(Data::TrackDescriptor(Box::new(TrackDescriptor {
            uuid: Some(0),
            process_ordering: Some(ProcessOrdering::Explicit.into()),
            ..TrackDescriptor::default()
        })));
        this
    }

    fn new(destination: Destination, process: Option<u64>) -> Self {
        let mut this = Self {
            destination,
            bytes: Vec::new(),
            names: FxHashMap::default(),
            annotations: Vec::new(),
        };
        this.put_data(Data::Records(batch::header(process)));
        this.restart();
        this
    }

    /// Makes the packets that follow independent of the names and clock given so far.
    pub fn restart(&mut self) {
        self.names.clear();
        let mut packet = TracePacket {
            sequence_flags: Some(STATE_CLEARED),
            ..self.blank()
        };
        if let Destination::Service { time_ns, boot_ns } = self.destination {
            let clocks = [(OWN_CLOCK, time_ns), (BOOTTIME_CLOCK, boot_ns)];
            let clocks = clocks.map(|(clock_id, timestamp)| Clock {
                clock_id,
                timestamp,
            });
            packet.data = Some(Data::ClockSnapshot(ClockSnapshot {
                clocks: clocks.into(),
            }));
            packet.trace_packet_defaults = Some(TracePacketDefaults {
                timestamp_clock_id: OWN_CLOCK,
            });
        }
        self.put(&packet);
    }

    /// Empties `batch` into a packet.
    pub fn records(&mut self, process: u64, batch: &mut Batch) {
        if batch.size() > 0 {
            let mut records = batch::header(Some(process));
            batch.drain_into(&mut records);
            self.put_data(Data::Records(records));
        }
    }

    /// What was encoded since [`Encoder::clear`]: whole packets, framed as in a file.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The same packets, without their frames.
    pub fn packets(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = self.bytes();
        std::iter::from_fn(move || varint::take(&mut rest).and_then(|_| take_delimited(&mut rest)))
    }

    /// Forgets the bytes, once they have been written.
    pub fn clear(&mut self) {
        self.bytes.clear();
    }

    /// A packet that only names its sequence.
    fn blank(&self) -> TracePacket {
        TracePacket {
            trusted_packet_sequence_id: match self.destination {
                // 0 is no sequence, and 1 is that of `traced` itself.
                Destination::File { sequence } => Some(sequence.saturating_add(2)),
                Destination::Service { .. } => None,
            },
            ..TracePacket::default()
        }
    }

    fn put(&mut self, packet: &TracePacket) {
        self.bytes.push(PACKET_KEY);
        (packet.encode_length_delimited(&mut self.bytes)).expect("a vector has room");
    }

    fn put_data(&mut self, data: Data) {
        self.put(&TracePacket {
            data: Some(data),
            ..self.blank()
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
        let entry = InternedName {
            iid: name.iid,
            name: text.into(),
        };
        self.put(&TracePacket {
            sequence_flags: Some(NEEDS_STATE),
            interned_data: Some(Box::new(InternedData {
                event_names: vec![entry.clone()],
                debug_annotation_names: vec![entry],
            })),
            ..self.blank()
        });
        name
    }
}

impl Canvas for Encoder {
    fn track(&mut self, track: &Track<'_>) {
        self.put_data(Data::TrackDescriptor(Box::new(describe(track))));
    }

    fn mark(&mut self, mark: &Mark<'_>) {
        let (kind, name, counter_value) = match mark.shape {
            Shape::Begin(name) => (EventType::SliceBegin, Some(name), None),
            Shape::End => (EventType::SliceEnd, None, None),
            Shape::Instant(name) => (EventType::Instant, Some(name), None),
            Shape::Level(value) => (EventType::Counter, None, Some(value as i64)),
        };
        let name_iid = name.map(|name| self.name(name).iid);
        let mut debug_annotations = mem::take(&mut self.annotations);
        let args = mark.args.iter();
        debug_annotations.extend(args.map(|&(name, value)| annotate(self.name(name), value)));
        let packet = TracePacket {
            timestamp: Some(mark.time_ns),
            sequence_flags: Some(NEEDS_STATE),
            data: Some(Data::TrackEvent(TrackEvent {
                debug_annotations,
                r#type: kind.into(),
                name_iid,
                track_uuid: mark.track,
                counter_value,
                flow_ids: mark.arrows_out.into(),
                terminating_flow_id: mark.arrow_in,
            })),
            ..self.blank()
        };
        self.put(&packet);
        if let Some(Data::TrackEvent(event)) = packet.data {
            self.annotations = event.debug_annotations;
            self.annotations.clear();
        }
    }
}

fn describe(track: &Track<'_>) -> TrackDescriptor {
    let mut descriptor = TrackDescriptor {
        uuid: Some(track.id),
        sibling_order_rank: Some(track.order),
        ..TrackDescriptor::default()
    };
    if let TrackKind::Process { pid, label } = track.kind {
        descriptor.process = Some(ProcessDescriptor {
            pid: pid as i32,
            process_name: track.name.into(),
            process_labels: Vec::from_iter((!label.is_empty()).then(|| label.into())),
        });
    } else {
        descriptor.parent_uuid = Some(track.parent).filter(|&parent| parent != 0);
        descriptor.name = Some(track.name.into());
    }
    let counter = |unit: Unit| Some(CounterDescriptor { unit: unit.into() });
    match track.kind {
        TrackKind::Bytes => descriptor.counter = counter(Unit::SizeBytes),
        TrackKind::Count => descriptor.counter = counter(Unit::Count),
        TrackKind::Process { .. } | TrackKind::Group => {
            descriptor.set_child_ordering(ChildOrdering::Explicit);
        }
        TrackKind::Slices => {}
    }
    descriptor
}

#[inline]
fn annotate(name: Name, value: Value<'_>) -> DebugAnnotation {
    DebugAnnotation {
        name_iid: name.iid,
        value: Some(match value {
            Value::Unsigned(id) if name.is_id => AnnotationValue::Pointer(id),
            Value::Unsigned(number) => AnnotationValue::Uint(number),
            Value::Signed(number) => AnnotationValue::Int(number),
            Value::Flag(flag) => AnnotationValue::Bool(flag),
            Value::Text(text) => AnnotationValue::String(text.into()),
        }),
    }
}
