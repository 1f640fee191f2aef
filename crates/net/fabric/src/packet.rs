//! The plugin's own message buffers.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};

use crate::RegionId;

/// Packets start on cache lines of their own.
const ALIGNMENT: usize = 128;

/// Whole pages for packets that are registered all at once.
///
/// It gives out no [`Buffer`](crate::Buffer), which could outlive the pages. A fabric that makes
/// one of [`Arena::as_raw`] keeps a packet for as long as it has that buffer.
#[derive(Debug)]
pub struct Arena {
    pages: MmapRaw,
    count: u32,
    size: u32,
    stride: u32,
}

impl Arena {
    /// Maps room for `count` packets of `size` bytes.
    pub fn new(count: usize, size: usize) -> io::Result<Self> {
        let layout = || {
            let stride = u32::try_from(size.checked_next_multiple_of(ALIGNMENT)?).ok()?;
            let count = u32::try_from(count).ok()?;
            Some((count, stride, count.checked_mul(stride)?))
        };
        let (count, stride, total) = layout().ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self {
            pages: MmapOptions::new().len(total as usize).map_anon()?.into(),
            count,
            size: size as u32,
            stride,
        })
    }

    /// All its bytes, for registering. They stay mapped until it and its packets are dropped.
    pub fn as_raw(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.pages.as_mut_ptr(), self.pages.len())
    }

    /// Divides it into its packets, which `region` covers.
    pub fn into_packets(self, region: RegionId) -> Vec<Packet> {
        let pages = Arc::new(self.pages);
        let packet = |index| Packet {
            pages: Arc::clone(&pages),
            offset: index * self.stride,
            len: self.size,
            region,
        };
        (0..self.count).map(packet).collect()
    }
}

/// A registered buffer for one message.
///
/// It has one owner: posting moves it into the fabric, and the completion gives it back.
#[derive(Debug)]
pub struct Packet {
    pages: Arc<MmapRaw>,
    offset: u32,
    len: u32,
    region: RegionId,
}

impl Packet {
    /// The registration that covers it.
    pub fn region(&self) -> RegionId {
        self.region
    }

    /// Its first byte, for handing to a provider.
    #[inline]
    pub fn as_raw(&self) -> *mut u8 {
        self.pages.as_mut_ptr().wrapping_add(self.offset as usize)
    }
}

impl Deref for Packet {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is within the mapping, zeroed at first, and this packet's alone.
        unsafe { std::slice::from_raw_parts(self.as_raw(), self.len as usize) }
    }
}

impl DerefMut for Packet {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed uniquely.
        unsafe { std::slice::from_raw_parts_mut(self.as_raw(), self.len as usize) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packets_do_not_overlap_and_each_keeps_the_pages() {
        let mut packets = Arena::new(3, 130).unwrap().into_packets(RegionId(0));
        for (byte, packet) in (1..).zip(&mut packets) {
            packet.fill(byte);
        }
        let middle = packets.swap_remove(1);
        drop(packets);
        assert_eq!(*middle, [2; 130]);
    }

    #[test]
    fn sizes_that_overflow_are_refused() {
        for (count, size) in [(1, usize::MAX), (1, 1 << 32), (1 << 16, 1 << 16)] {
            let error = Arena::new(count, size).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::OutOfMemory);
        }
    }
}
