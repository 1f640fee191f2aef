//! The plugin's own message buffers.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};

use crate::{Buffer, Location, RegionId};

/// A registered buffer for one message.
///
/// It has one owner: posting moves it into the fabric, and the completion gives it back.
#[derive(Debug)]
pub struct Packet {
    arena: Arc<MmapRaw>,
    offset: u32,
    len: u32,
    region: RegionId,
}

impl Packet {
    /// Maps whole pages for `count` packets of `size` bytes, and has `register` register them all
    /// at once. A packet must outlive that registration's use.
    pub fn arena<E: From<io::Error>>(
        count: usize,
        size: usize,
        register: impl FnOnce(Buffer) -> Result<RegionId, E>,
    ) -> Result<Vec<Self>, E> {
        let stride = size.next_multiple_of(128);
        let total = stride
            .checked_mul(count)
            .filter(|&total| u32::try_from(total).is_ok());
        let total = total.ok_or(io::Error::from(io::ErrorKind::OutOfMemory))?;
        let arena = Arc::new(MmapRaw::from(MmapOptions::new().len(total).map_anon()?));
        // SAFETY: the mapping lives as long as any packet, and each packet is its range's one user.
        let region = register(unsafe { Buffer::new(arena.as_mut_ptr(), total, Location::Host) })?;
        let packet = |index| Self {
            arena: Arc::clone(&arena),
            offset: (index * stride) as u32,
            len: size as u32,
            region,
        };
        Ok((0..count).map(packet).collect())
    }

    /// The registration that covers it.
    pub fn region(&self) -> RegionId {
        self.region
    }

    /// Its first byte, for handing to a provider.
    #[inline]
    pub fn as_raw(&self) -> *mut u8 {
        self.arena.as_mut_ptr().wrapping_add(self.offset as usize)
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
