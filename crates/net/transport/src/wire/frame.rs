//! Packets on the fabric: a [`Header`], then frames. A frame is a kind byte and its fields.

use fabtrace_fabric::MAX_RAILS;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Carried, Malformed, check_version};

const CONTROL_MESSAGE: u8 = 3;
const CUT_SHORT: Malformed = Malformed::Damaged("a packet ends in mid-field");

/// The start of every packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Header {
    /// The wire version.
    pub version: u16,
    /// How many of the addressee's packets have a buffer posted for them again.
    pub credits: u16,
    /// The link, as the addressee names it.
    pub link: u64,
    /// The packet's number, on a link that fails over.
    pub number: u32,
    /// On such a link, the number of the first packet that has not arrived from the addressee.
    pub awaited: u32,
}

/// Asks a listener for a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Open {
    /// The listener, from its handle.
    pub listener: u64,
    /// The id that both ends put in their events.
    pub id: u64,
    /// The connection, as its sender names it.
    pub sender: u64,
}

/// Answers an [`Open`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Opened {
    /// The connection, as the addressee names it.
    pub conn: u64,
    /// The connection, as its receiver names it.
    pub receiver: u64,
    /// 0 if the listener is closed or full.
    pub accepted: u8,
}

/// Tells the sender where one message may be written.
///
/// Only the targets of the link's rails are sent. Its size matters: between network namespaces, a
/// packet of 114 bytes adds a sixth to the latency of the write beside it, and one of 111 does not.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct ControlMessage {
    /// The link's last rail.
    pub last_rail: u8,
    /// The connection, as the addressee names it.
    pub conn: u64,
    /// The message.
    pub msg: u64,
    /// The size of the buffer.
    pub capacity: u32,
    /// The receiver's name for the buffer. Its low 16 bits tell it from the others that are open.
    pub landing: u32,
    /// [`ControlMessage::GPU`] and [`ControlMessage::SILENT`].
    pub flags: u8,
    /// The buffer's address and key on each rail.
    pub targets: [[u64; 2]; MAX_RAILS],
}

/// A whole small message. Its payload follows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Eager {
    /// The connection, as the addressee names it.
    pub conn: u64,
    /// The message.
    pub msg: u64,
    /// The size of the payload.
    pub len: u32,
    /// Not 0 to have control messages held back: the sender expects to go on eagerly, and will
    /// send a [`Want`] when it cannot.
    pub hold_control: u8,
}

/// Asks for the control messages that were held back.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Want {
    /// The connection, as the addressee names it.
    pub conn: u64,
    /// How many eager messages before it had `hold_control`. It overrules them even if they are
    /// late.
    pub control_holds: u64,
}

/// Says about a segment what its immediate could not.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Notice {
    /// The buffer, from its control message.
    pub landing: u32,
    /// How many segments the message has.
    pub segments: u8,
    /// The segment's rail.
    pub rail: u8,
    /// That rail's epoch.
    pub epoch: u32,
    /// The segment's length.
    pub len: u32,
    /// Not 0 if the segment has landed and had no immediate; 0 if this only states a length.
    pub landed: u8,
}

/// Confirms a written message, on a link that fails over.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Received {
    /// The buffer, from its control message.
    pub landing: u32,
    /// How long before the message was whole each rail had done its part, in nanoseconds.
    pub lead_ns: [u32; MAX_RAILS],
}

/// Says that a buffer has nothing from a rail's epoch, which is over.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Resend {
    /// The buffer, from its control message.
    pub landing: u32,
    /// The rail.
    pub rail: u8,
    /// The epoch.
    pub epoch: u32,
}

/// The last frame of one end of a connection, though not always the last to arrive.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Close {
    /// The connection, as the addressee names it.
    pub conn: u64,
    /// All that a sender has sent.
    pub sent: Carried,
    /// Not 0 if that end failed or was given up with work open.
    pub failed: u8,
    /// If it failed because a send was too large, that send's size; otherwise 0.
    pub size: u32,
    /// The size of that send's receive.
    pub capacity: u32,
}

impl Header {
    /// The size of a header.
    pub const SIZE: usize = size_of::<Self>();

    /// Writes it to the start of `packet`.
    #[inline]
    pub fn write(&self, packet: &mut [u8]) {
        packet[..Self::SIZE].copy_from_slice(self.as_bytes());
    }

    /// Splits a packet into its header and its frames.
    #[inline]
    pub fn parse(packet: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let (header, frames) = Self::read_from_prefix(packet).map_err(|_| CUT_SHORT)?;
        check_version(header.version)?;
        Ok((header, frames))
    }
}

impl ControlMessage {
    /// The buffer is GPU memory, so a write is quicker than an eager message.
    pub const GPU: u8 = 1;
    /// The receive has already completed, and wants to hear nothing of the write.
    pub const SILENT: u8 = 2;
}

impl Eager {
    /// What a packet needs besides the payload of one eager message.
    pub const OVERHEAD: usize = Header::SIZE + 1 + size_of::<Self>();
}

/// How many bytes of a frame's `fields` are sent. `whole` is their size with every rail.
#[inline(always)]
fn sent_size(kind: u8, whole: usize, fields: &[u8]) -> usize {
    match (kind, fields.first()) {
        (CONTROL_MESSAGE, Some(&last_rail)) => {
            whole - size_of::<[u64; 2]>() * (MAX_RAILS - 1).saturating_sub(last_rail.into())
        }
        _ => whole,
    }
}

macro_rules! frames {
    ($($kind:tt $name:ident,)+) => {
        /// One frame, without the payload that follows an [`Eager`].
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Frame {
            $(#[doc = concat!("See [`", stringify!($name), "`].")] $name($name),)+
        }

        impl Frame {
            /// Writes the frame to the start of `room` and returns its size, if it fits.
            #[inline]
            pub fn write(&self, room: &mut [u8]) -> Option<usize> {
                let (kind, rest) = room.split_first_mut()?;
                match self {$(
                    Self::$name(fields) => {
                        fields.write_to_prefix(rest).ok()?;
                        *kind = $kind;
                        Some(1 + sent_size($kind, size_of::<$name>(), rest))
                    }
                )+}
            }

            /// Takes the next frame and its payload off the front of `bytes`.
            #[inline]
            pub fn parse<'a>(bytes: &mut &'a [u8]) -> Result<(Self, &'a [u8]), Malformed> {
                let (frame, rest) = match bytes.split_first().ok_or(CUT_SHORT)? {
                    $((&$kind, rest) => {
                        let size = sent_size($kind, size_of::<$name>(), rest);
                        let (sent, rest) = rest.split_at_checked(size).ok_or(CUT_SHORT)?;
                        let mut fields = $name::new_zeroed();
                        fields.as_mut_bytes()[..size].copy_from_slice(sent);
                        (Self::$name(fields), rest)
                    })+
                    _ => return Err(Malformed::Damaged("a frame is of no known kind")),
                };
                let len = if let Self::Eager(eager) = frame { eager.len as usize } else { 0 };
                let (payload, rest) = rest.split_at_checked(len).ok_or(CUT_SHORT)?;
                *bytes = rest;
                Ok((frame, payload))
            }
        }
    };
}

frames! {
    1 Open,
    2 Opened,
    CONTROL_MESSAGE ControlMessage,
    4 Eager,
    5 Want,
    6 Notice,
    7 Close,
    8 Received,
    9 Resend,
}
