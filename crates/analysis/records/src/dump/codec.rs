//! The entries of a dump, as bytes.
//!
//! A number is a varint. Anything else is its length and then its parts, so that a later release
//! may append parts: a reader passes over those it does not know and takes missing ones as zero.

use crate::varint;
use fabtrace_sink::event::{
    CallStall, CommOpen, ConnOpen, Direction, Error, Fault, OpBegin, OpStart, Outcome, Process,
    Rail, RailLost, RailReweighted, Stall, WaitFor,
};
use fabtrace_sink::{Event, Kind};

use crate::layout::choice;
use crate::{
    Communicator, Connection, Counters, Digest, Ending, Gap, Liveness, Loss, Moment, Outage, Pace,
    Part, Reason, Request, Timed, Total, Weighting,
};

pub(super) trait Codec: Sized {
    fn put(&self, bytes: &mut Vec<u8>);
    fn take(bytes: &mut &[u8]) -> Self;
}

fn put_nested(bytes: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    let mut inner = Vec::new();
    fill(&mut inner);
    varint::put(bytes, inner.len() as u64);
    bytes.append(&mut inner);
}

/// Takes a length and that many bytes, unless they are not all there.
pub(super) fn take_nested<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = varint::take(bytes)?;
    bytes.split_off(..len as usize)
}

macro_rules! numbers {
    ($($ty:ty: $decode:expr;)+) => {$(
        impl Codec for $ty {
            fn put(&self, bytes: &mut Vec<u8>) {
                varint::put(bytes, *self as u64);
            }

            fn take(bytes: &mut &[u8]) -> Self {
                varint::take(bytes).map($decode).unwrap_or_default()
            }
        }
    )+};
}

numbers! {
    u64: |word| word;
    u32: |word| word as u32;
    i32: |word| word as i32;
    u8: |word| word as u8;
    bool: |word| word != 0;
    Direction: |word| choice(Self::ALL, word);
    Fault: |word| choice(Self::ALL, word);
    Liveness: |word| choice(Self::ALL, word);
    Loss: |word| choice(Self::ALL, word);
    Outcome: |word| choice(Self::ALL, word);
    Part: |word| choice(Self::ALL, word);
    Reason: |word| choice(Self::ALL, word);
    WaitFor: |word| choice(Self::ALL, word);
}

macro_rules! events {
    ($($name:ident),+) => {$(
        impl Codec for $name {
            fn put(&self, bytes: &mut Vec<u8>) {
                let mut words = [0; Kind::$name.words()];
                Event::from(*self).encode(&mut words);
                words.put(bytes);
            }

            fn take(bytes: &mut &[u8]) -> Self {
                let words: [u64; Kind::$name.words()] = Codec::take(bytes);
                match Event::decode(Kind::$name, &words) {
                    Event::$name(event) => event,
                    _ => unreachable!("an event is decoded as the kind that was asked for"),
                }
            }
        }
    )+};
}

events!(
    CallStall,
    CommOpen,
    ConnOpen,
    Error,
    OpBegin,
    OpStart,
    Process,
    Rail,
    RailLost,
    RailReweighted,
    Stall
);

macro_rules! structs {
    ($($name:ident $(<$param:ident>)? { $($field:ident),+ })+) => {$(
        impl$(<$param: Codec>)? Codec for $name$(<$param>)? {
            fn put(&self, bytes: &mut Vec<u8>) {
                put_nested(bytes, |bytes| { $(self.$field.put(bytes);)+ });
            }

            fn take(bytes: &mut &[u8]) -> Self {
                let mut bytes = take_nested(bytes).unwrap_or_default();
                Self { $($field: Codec::take(&mut bytes)),+ }
            }
        }
    )+};
}

structs! {
    Communicator { open, opened_ns, closed_ns, digests }
    Connection { open, opened_ns, closed, failed, last_posted, last_completed, counters }
    Counters {
        posted, completed, failed, bytes, open_ns, control_wait_ns, back_pressure_ns, rail_bytes
    }
    Digest { count, hash }
    Ending { wall_ns, status }
    Gap { part, loss, count }
    Moment {
        reason, liveness, taken_wall_ns, started_ns, heartbeat_ns, heartbeat_wall_ns,
        overwritten_ns, errors, stalls, unfinished, ending, drift_ppb, may_lag
    }
    Outage { lost, ended, losses, earlier_ns, out_ns, longest_ns, resent_bytes }
    Pace {
        first_ns, last_ns, operations, cpu_ns, gpu_ns, blind_ns, core_wait_ns, pauses_ns, rests,
        rests_ns
    }
    Request {
        conn, direction, msg, op, bytes, started_ns, waiting, rails_busy, rails_done, stalled
    }
    Timed<E> { time_ns, event }
    Total { dev, direction, counters }
    Weighting {
        latest, slow_ns, slow_until_ns, slow_share_permille, slow_rails, slow_gain_percent
    }
}

impl<T: Codec, const N: usize> Codec for [T; N] {
    fn put(&self, bytes: &mut Vec<u8>) {
        put_nested(bytes, |bytes| self.iter().for_each(|item| item.put(bytes)));
    }

    fn take(bytes: &mut &[u8]) -> Self {
        let mut bytes = take_nested(bytes).unwrap_or_default();
        std::array::from_fn(|_| Codec::take(&mut bytes))
    }
}

impl<T: Codec> Codec for Option<T> {
    fn put(&self, bytes: &mut Vec<u8>) {
        put_nested(bytes, |bytes| self.iter().for_each(|some| some.put(bytes)));
    }

    fn take(bytes: &mut &[u8]) -> Self {
        let mut bytes = take_nested(bytes).filter(|bytes| !bytes.is_empty())?;
        Some(T::take(&mut bytes))
    }
}

/// A setting.
impl Codec for (String, String) {
    fn put(&self, bytes: &mut Vec<u8>) {
        let (name, value) = self;
        put_nested(bytes, |bytes| {
            bytes.extend(format!("{name}={value}").bytes())
        });
    }

    fn take(bytes: &mut &[u8]) -> Self {
        let text = String::from_utf8_lossy(take_nested(bytes).unwrap_or_default());
        let (name, value) = text.split_once('=').unwrap_or_default();
        (name.to_owned(), value.to_owned())
    }
}
