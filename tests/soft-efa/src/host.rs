//! A process that uses cards, whose memory they reach without its help.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::protocol::{Region, Span};

const WORD: u64 = 8;

#[derive(Debug, Clone, Copy)]
struct Slot {
    address: u64,
    is_full: bool,
    next_place: u64,
}

/// Each method gives `None` for memory that is not there, as when the process has just died.
#[derive(Debug)]
pub(crate) struct Host {
    pub(crate) pid: u32,
    /// By key.
    pub(crate) regions: HashMap<u64, Region>,
    memory: File,
}

impl Host {
    pub(crate) fn new(pid: u32) -> io::Result<Self> {
        let path = format!("/proc/{pid}/mem");
        Ok(Self {
            pid,
            regions: HashMap::new(),
            memory: File::options().read(true).write(true).open(path)?,
        })
    }

    /// Whether `span` is registered in `domain` for this `access`.
    pub(crate) fn allows(&self, domain: u64, span: Span, access: u64) -> bool {
        self.regions.get(&span.key).is_some_and(|region| {
            region.domain == domain
                && region.access & access == access
                && region.address <= span.address
                && span.address + span.length <= region.address + region.length
        })
    }

    pub(crate) fn read(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.memory.read_exact_at(&mut bytes, address).ok()?;
        Some(bytes)
    }

    pub(crate) fn write(&self, address: u64, bytes: &[u8]) -> Option<()> {
        self.memory.write_all_at(bytes, address).ok()
    }

    /// Takes the oldest entry of the ring at `ring`, if it has one.
    pub(crate) fn pop<const N: usize>(&self, ring: u64) -> Option<[u64; N]> {
        let slot = self.slot::<N>(ring).filter(|slot| slot.is_full)?;
        let entry = self.words(slot.address + WORD)?;
        self.hand_over(ring, slot)?;
        Some(entry)
    }

    /// Adds an entry to the ring at `ring`, and says whether there was room.
    pub(crate) fn push<const N: usize>(&self, ring: u64, entry: [u64; N]) -> Option<bool> {
        let slot = self.slot::<N>(ring)?;
        if !slot.is_full {
            let bytes = entry.map(u64::to_ne_bytes);
            self.write(slot.address + WORD, bytes.as_flattened())?;
            self.hand_over(ring, slot)?;
        }
        Some(!slot.is_full)
    }

    /// The cards' next slot in a `struct ring` whose entries have `N` words after `is_full`.
    fn slot<const N: usize>(&self, ring: u64) -> Option<Slot> {
        let [capacity, place] = self.words(ring)?;
        let address = ring + (3 + place * (1 + N as u64)) * WORD;
        Some(Slot {
            address,
            is_full: self.words(address)? != [0],
            next_place: (place + 1) % capacity,
        })
    }

    fn hand_over(&self, ring: u64, slot: Slot) -> Option<()> {
        self.write(slot.address, &u64::from(!slot.is_full).to_ne_bytes())?;
        self.write(ring + WORD, &slot.next_place.to_ne_bytes())
    }

    fn words<const N: usize>(&self, address: u64) -> Option<[u64; N]> {
        let mut words = [[0; 8]; N];
        let bytes = words.as_flattened_mut();
        self.memory.read_exact_at(bytes, address).ok()?;
        Some(words.map(u64::from_ne_bytes))
    }
}
