//! The application's memory, with every access by the network checked.

use std::collections::BTreeMap;

use fabtrace_fabric::{Buffer, Location};

use crate::World;

/// Above the addresses that a CPU accepts.
const GPU_BASE: usize = 0x7000 << 48;

struct Allocation {
    /// Never moved or freed while the world lasts, so a stray access by the CPU does no harm.
    bytes: Vec<u8>,
    buffer: Buffer,
    freed: bool,
}

#[derive(Default)]
pub(crate) struct Heap {
    allocations: BTreeMap<usize, Allocation>,
    gpu_used: usize,
}

impl Heap {
    fn find(&mut self, buffer: Buffer) -> &mut Allocation {
        let found = self.allocations.range_mut(..=buffer.address()).next_back();
        let (_, found) = found
            .filter(|(_, found)| covers(found, buffer))
            .expect("memory outside any allocation was used");
        assert!(!found.freed, "memory was touched after it was freed");
        found
    }

    pub(crate) fn read(&mut self, buffer: Buffer) -> Vec<u8> {
        let allocation = self.find(buffer);
        let mut bytes = vec![0; buffer.len()];
        match buffer.location() {
            Location::Host => buffer.read(&mut bytes),
            Location::Cuda => {
                let offset = buffer.address() - allocation.buffer.address();
                bytes.copy_from_slice(&allocation.bytes[offset..][..buffer.len()]);
            }
        }
        bytes
    }

    pub(crate) fn write(&mut self, buffer: Buffer, bytes: &[u8]) {
        let allocation = self.find(buffer);
        match buffer.location() {
            Location::Host => buffer.write(bytes),
            Location::Cuda => {
                let offset = buffer.address() - allocation.buffer.address();
                allocation.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
            }
        }
    }
}

fn covers(allocation: &Allocation, buffer: Buffer) -> bool {
    allocation.buffer.part(buffer.address(), buffer.len()) == Some(buffer)
}

/// A buffer of the application's. Once it is dropped, the network panics if it touches it.
#[derive(Debug)]
pub struct Memory {
    world: World,
    buffer: Buffer,
}

impl Memory {
    pub(crate) fn new(world: &World, len: usize, location: Location) -> Self {
        let heap = &mut world.state().heap;
        // One more byte, so that even empty allocations have addresses of their own.
        let mut bytes = vec![0; len + 1];
        let start = match location {
            Location::Host => bytes.as_mut_ptr(),
            Location::Cuda => std::ptr::without_provenance_mut(GPU_BASE + heap.gpu_used),
        };
        heap.gpu_used += (len + 1).next_multiple_of(4096);
        // SAFETY: the bytes last as long as the world, and the world reaches them only through this
        // buffer and under its lock. Other users make the promise of `Memory::buffer`.
        let buffer = unsafe { Buffer::new(start, len, location) };
        heap.allocations.insert(
            buffer.address(),
            Allocation {
                bytes,
                buffer,
                freed: false,
            },
        );
        Self {
            world: world.clone(),
            buffer,
        }
    }

    /// The memory, as the plugin is lent it.
    ///
    /// # Safety
    ///
    /// The buffer is only for the fabrics of this world, which keep its bytes alive, and for their
    /// engines. No other thread may use the memory during a call of such an engine.
    pub unsafe fn buffer(&self) -> Buffer {
        self.buffer
    }

    /// Where it starts.
    pub fn address(&self) -> usize {
        self.buffer.address()
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.buffer.len()
    }

    /// Overwrites its start.
    pub fn write(&self, bytes: &[u8]) {
        self.world.state().heap.write(self.buffer, bytes);
    }

    /// All its bytes.
    pub fn read(&self) -> Vec<u8> {
        self.world.state().heap.read(self.buffer)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.world.state().heap.find(self.buffer).freed = true;
    }
}
