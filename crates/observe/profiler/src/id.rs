//! The integers that NCCL is given as contexts and handles, and that events carry as ids.
//!
//! From the top: a tag of 3 bits, the process id in 22, the tracker's slot in 10, and a serial
//! number in 29. No pointer has a tag, so another profiler's handle is never taken for ours. The
//! process id makes an id mean the same in every process of a host, which PXN needs.

use nccl_abi::profiler::Handle;

const SERIAL_BITS: u32 = 29;
const SLOT_BITS: u32 = 10;
/// Linux has no larger process ids.
const PID_BITS: u32 = 22;
const PID_SHIFT: u32 = SERIAL_BITS + SLOT_BITS;
const TAG_SHIFT: u32 = PID_SHIFT + PID_BITS;

pub(crate) const SLOTS: usize = 1 << SLOT_BITS;
pub(crate) const MAX_SERIAL: u32 = (1 << SERIAL_BITS) - 1;

/// What an id names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tag {
    /// Not one of ours.
    None,
    Op,
    Span,
    /// A call that a CUDA graph captured. Each replay names it as the parent, long after it has
    /// ended, so the id itself must say so. Its serial number is 0 if it has no span.
    Captured,
    Context,
    /// A group of calls that has no span.
    BareGroup,
    /// A step that has no span. It has the serial number of its proxy operation.
    BareSend,
    /// The same for a receive, whose stop is of no use.
    BareRecv,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Id(u64);

impl Id {
    pub(crate) const NONE: Self = Self(0);

    /// The id with no tag or serial number, from which a tracker's ids are made.
    #[inline]
    pub(crate) fn home(pid: u32, slot: usize) -> Self {
        let pid = u64::from(pid) & ((1 << PID_BITS) - 1);
        Self(pid << PID_SHIFT | ((slot % SLOTS) as u64) << SERIAL_BITS)
    }

    #[inline]
    pub(crate) fn with(self, tag: Tag, serial: u32) -> Self {
        let home = self.0 & ((1 << TAG_SHIFT) - 1) & !u64::from(MAX_SERIAL);
        Self((tag as u64) << TAG_SHIFT | home | u64::from(serial & MAX_SERIAL))
    }

    /// The same thing under another tag. Nothing stays nothing.
    #[inline]
    pub(crate) fn retag(self, tag: Tag) -> Self {
        match self.tag() {
            Tag::None => Self::NONE,
            _ => self.with(tag, self.serial()),
        }
    }

    #[inline]
    pub(crate) fn tag(self) -> Tag {
        match self.0 >> TAG_SHIFT {
            0 => Tag::None,
            1 => Tag::Op,
            2 => Tag::Span,
            3 => Tag::Captured,
            4 => Tag::Context,
            5 => Tag::BareGroup,
            6 => Tag::BareSend,
            _ => Tag::BareRecv,
        }
    }

    #[inline]
    pub(crate) fn slot(self) -> usize {
        (self.0 >> SERIAL_BITS) as usize % SLOTS
    }

    #[inline]
    pub(crate) fn serial(self) -> u32 {
        self.0 as u32 & MAX_SERIAL
    }

    #[inline]
    pub(crate) fn is_from(self, pid: u32) -> bool {
        self.serial_at(Self::home(pid, self.slot())).is_some()
    }

    /// Its serial number, if the tracker at `home` made it.
    #[inline]
    pub(crate) fn serial_at(self, home: Self) -> Option<u32> {
        (self.tag() != Tag::None && self.with(Tag::None, 0) == home).then(|| self.serial())
    }

    /// The id, if it names a span that events have named.
    #[inline]
    pub(crate) fn as_span(self) -> u64 {
        match self.tag() {
            Tag::Span | Tag::Captured if self.serial() != 0 => self.0,
            _ => 0,
        }
    }

    #[inline]
    pub(crate) fn bits(self) -> u64 {
        self.0
    }
}

impl From<Handle> for Id {
    #[inline]
    fn from(handle: Handle) -> Self {
        Self(handle as u64)
    }
}

impl From<Id> for Handle {
    #[inline]
    fn from(id: Id) -> Self {
        id.0 as Self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_fields_do_not_spill_into_each_other() {
        let pid = (1 << PID_BITS) - 1;
        let home = Id::home(pid, SLOTS - 1);
        for tag in [Tag::Op, Tag::Captured, Tag::Context, Tag::BareRecv] {
            let id = home.with(tag, MAX_SERIAL);
            assert_eq!((id.tag(), id.slot()), (tag, SLOTS - 1));
            assert_eq!(id.serial_at(home), Some(MAX_SERIAL));
            assert_eq!(id.serial_at(Id::home(pid, 0)), None);
            assert!(id.is_from(pid) && !id.is_from(pid - 1));
        }
    }

    #[test]
    fn a_pointer_is_not_an_id() {
        let id = Id::from(0x7fff_dead_beef);
        assert_eq!(id.tag(), Tag::None);
        assert_eq!(id.retag(Tag::Op), Id::NONE);
        assert!(!id.is_from(0x7fff_dead_beef_u64.wrapping_shr(PID_SHIFT) as u32));
    }
}
