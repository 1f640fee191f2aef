//! The part of Perfetto's schema (`protos/perfetto/trace`) that a timeline uses, for `prost`.
//!
//! `perfetto-sdk` has these messages too, but writes them through its C++ library, which
//! `fabtrace export` must do without.
//!
//! A field that we always give is `required` here, so that it is written even when it is 0.

use fabtrace_records::varint;
use prost::{Enumeration, Message, Oneof};

/// What each packet of a file starts with: the key of `Trace.packet`, field 1 with a length.
pub(crate) const PACKET_KEY: u8 = 1 << 3 | 2;
/// What a packet starts with if it holds [`Data::Records`].
pub(crate) const RECORDS_KEY: u64 = 70_001 << 3 | 2;

/// Bits of [`TracePacket::sequence_flags`].
pub(crate) const STATE_CLEARED: u32 = 1;
pub(crate) const NEEDS_STATE: u32 = 2;

pub(crate) const BOOTTIME_CLOCK: u32 = 6;
/// The first id that a sequence may define for itself.
pub(crate) const OWN_CLOCK: u32 = 64;

/// Takes a length, and that many bytes, off the front of `bytes`.
pub(crate) fn take_delimited<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = usize::try_from(varint::take(bytes)?).ok()?;
    bytes.split_off(..len)
}

#[derive(Message)]
pub(crate) struct TracePacket {
    /// Readers of format 1 need records to come first. `prost` puts a oneof at its lowest tag.
    #[prost(oneof = "Data", tags = "6, 11, 60, 70001")]
    pub(crate) data: Option<Data>,
    #[prost(uint64, optional, tag = 8)]
    pub(crate) timestamp: Option<u64>,
    #[prost(uint32, optional, tag = 10)]
    pub(crate) trusted_packet_sequence_id: Option<u32>,
    #[prost(message, optional, boxed, tag = 12)]
    pub(crate) interned_data: Option<Box<InternedData>>,
    #[prost(uint32, optional, tag = 13)]
    pub(crate) sequence_flags: Option<u32>,
    #[prost(message, optional, tag = 59)]
    pub(crate) trace_packet_defaults: Option<TracePacketDefaults>,
}

#[derive(Oneof)]
pub(crate) enum Data {
    #[prost(message, tag = 6)]
    ClockSnapshot(ClockSnapshot),
    #[prost(message, tag = 11)]
    TrackEvent(TrackEvent),
    #[prost(message, tag = 60)]
    TrackDescriptor(Box<TrackDescriptor>),
    /// A [`Batch`](crate::Batch). The field is ours; Perfetto's own are all far below it.
    #[prost(bytes, tag = 70001)]
    Records(Vec<u8>),
}

#[derive(Message)]
pub(crate) struct TracePacketDefaults {
    #[prost(uint32, required, tag = 58)]
    pub(crate) timestamp_clock_id: u32,
}

#[derive(Message)]
pub(crate) struct ClockSnapshot {
    #[prost(message, repeated, tag = 1)]
    pub(crate) clocks: Vec<Clock>,
}

#[derive(Message)]
pub(crate) struct Clock {
    #[prost(uint32, required, tag = 1)]
    pub(crate) clock_id: u32,
    #[prost(uint64, required, tag = 2)]
    pub(crate) timestamp: u64,
}

#[derive(Message)]
pub(crate) struct InternedData {
    #[prost(message, repeated, tag = 2)]
    pub(crate) event_names: Vec<InternedName>,
    #[prost(message, repeated, tag = 3)]
    pub(crate) debug_annotation_names: Vec<InternedName>,
}

/// `EventName` and `DebugAnnotationName`, which are alike.
#[derive(Clone, Message)]
pub(crate) struct InternedName {
    #[prost(uint64, required, tag = 1)]
    pub(crate) iid: u64,
    #[prost(string, required, tag = 2)]
    pub(crate) name: String,
}

#[derive(Message)]
pub(crate) struct TrackDescriptor {
    #[prost(uint64, optional, tag = 1)]
    pub(crate) uuid: Option<u64>,
    #[prost(string, optional, tag = 2)]
    pub(crate) name: Option<String>,
    #[prost(message, optional, tag = 3)]
    pub(crate) process: Option<ProcessDescriptor>,
    #[prost(uint64, optional, tag = 5)]
    pub(crate) parent_uuid: Option<u64>,
    #[prost(message, optional, tag = 8)]
    pub(crate) counter: Option<CounterDescriptor>,
    #[prost(enumeration = "ChildOrdering", optional, tag = 11)]
    pub(crate) child_ordering: Option<i32>,
    #[prost(int32, optional, tag = 12)]
    pub(crate) sibling_order_rank: Option<i32>,
    #[prost(enumeration = "ProcessOrdering", optional, tag = 19)]
    pub(crate) process_ordering: Option<i32>,
}

#[derive(Debug, Clone, Copy, Enumeration)]
pub(crate) enum ChildOrdering {
    Explicit = 3,
}

#[derive(Debug, Clone, Copy, Enumeration)]
pub(crate) enum ProcessOrdering {
    Explicit = 1,
}

#[derive(Message)]
pub(crate) struct ProcessDescriptor {
    #[prost(int32, required, tag = 1)]
    pub(crate) pid: i32,
    #[prost(string, required, tag = 6)]
    pub(crate) process_name: String,
    #[prost(string, repeated, tag = 8)]
    pub(crate) process_labels: Vec<String>,
}

#[derive(Message)]
pub(crate) struct CounterDescriptor {
    #[prost(enumeration = "Unit", required, tag = 3)]
    pub(crate) unit: i32,
}

#[derive(Debug, Clone, Copy, Enumeration)]
pub(crate) enum Unit {
    Count = 2,
    SizeBytes = 3,
}

#[derive(Message)]
pub(crate) struct TrackEvent {
    #[prost(message, repeated, tag = 4)]
    pub(crate) debug_annotations: Vec<DebugAnnotation>,
    #[prost(enumeration = "EventType", required, tag = 9)]
    pub(crate) r#type: i32,
    #[prost(uint64, optional, tag = 10)]
    pub(crate) name_iid: Option<u64>,
    #[prost(uint64, required, tag = 11)]
    pub(crate) track_uuid: u64,
    #[prost(int64, optional, tag = 30)]
    pub(crate) counter_value: Option<i64>,
    #[prost(fixed64, repeated, packed = "false", tag = 47)]
    pub(crate) flow_ids: Vec<u64>,
    /// `terminating_flow_ids`, of which a mark has at most one.
    #[prost(fixed64, optional, tag = 48)]
    pub(crate) terminating_flow_id: Option<u64>,
}

#[derive(Debug, Clone, Copy, Enumeration)]
pub(crate) enum EventType {
    SliceBegin = 1,
    SliceEnd = 2,
    Instant = 3,
    Counter = 4,
}

#[derive(Message)]
pub(crate) struct DebugAnnotation {
    #[prost(uint64, required, tag = 1)]
    pub(crate) name_iid: u64,
    #[prost(oneof = "AnnotationValue", tags = "2, 3, 4, 6, 7")]
    pub(crate) value: Option<AnnotationValue>,
}

#[derive(Oneof)]
pub(crate) enum AnnotationValue {
    #[prost(bool, tag = 2)]
    Bool(bool),
    #[prost(uint64, tag = 3)]
    Uint(u64),
    #[prost(int64, tag = 4)]
    Int(i64),
    #[prost(string, tag = 6)]
    String(String),
    #[prost(uint64, tag = 7)]
    Pointer(u64),
}
