//! The operations that the provider holds.

use std::io;

use fabtrace_fabric::{Completion, Error, Packet, PortId, Token};
use libfabric_sys as sys;
use memmap2::{Advice, MmapOptions, MmapRaw};
use slab::Slab;

use crate::raw::Entry;

/// The most operations in flight. Only the contexts that get used take memory.
const CAPACITY: usize = 1 << 20;
const CONTEXT_SIZE: usize = size_of::<sys::fi_context2>();

#[derive(Debug)]
pub(super) struct Operation {
    pub(super) token: Token,
    pub(super) port: PortId,
    pub(super) rail: u8,
    pub(super) packet: Option<Packet>,
}

impl Operation {
    fn end(self, result: Result<usize, Box<Error>>) -> Completion {
        Completion::Done {
            token: self.token,
            packet: self.packet,
            result,
        }
    }
}

/// Operation `n` lends the provider context `n` of one mapping, which never moves. So a context
/// that comes back is checked as a number, and never followed as a pointer.
#[derive(Debug)]
pub(super) struct Operations {
    open: Slab<Operation>,
    contexts: MmapRaw,
}

impl Operations {
    pub(super) fn new() -> io::Result<Self> {
        let mut options = MmapOptions::new();
        let contexts = options
            .len(CAPACITY * CONTEXT_SIZE)
            .no_reserve_swap()
            .map_anon()?;
        // This fails only on a kernel with no huge pages to avoid.
        let _ = contexts.advise(Advice::NoHugePage);
        Ok(Self {
            open: Slab::new(),
            contexts: contexts.into(),
        })
    }

    /// The context of the operation that is added next, if there is room for one.
    #[inline]
    pub(super) fn next_context(&self) -> Option<*mut sys::fi_context2> {
        let index = self.open.vacant_key();
        let first = self.contexts.as_mut_ptr().cast::<sys::fi_context2>();
        (index < CAPACITY).then(|| first.wrapping_add(index))
    }

    #[inline]
    pub(super) fn add(&mut self, operation: Operation) {
        self.open.insert(operation);
    }

    /// Appends what a queue's entry means, if anything.
    #[inline]
    pub(super) fn complete(&mut self, rail: u8, entry: Entry<'_>, out: &mut Vec<Completion>) {
        let (context, result) = match entry {
            Entry::Success(entry) if entry.flags & sys::FI_REMOTE_WRITE != 0 => {
                if entry.flags & sys::FI_REMOTE_CQ_DATA != 0 {
                    out.push(Completion::Landed {
                        rail,
                        immediate: entry.data as u32,
                    });
                }
                return;
            }
            Entry::Success(entry) => (entry.op_context.addr(), Ok(entry.len)),
            Entry::Failure(context, error) => (context, Err(error)),
        };
        let index = context.wrapping_sub(self.contexts.as_ptr().addr()) / CONTEXT_SIZE;
        out.push(match self.open.try_remove(index) {
            Some(operation) => operation.end(result),
            None => Completion::Stray(result.err().unwrap_or_else(|| {
                Error::new("fi_cq_read", "a completion for no open operation").into()
            })),
        });
    }

    /// Fails what a closed endpoint left unfinished, once no queue holds an entry of it.
    pub(super) fn cancel(&mut self, port: PortId, rail: u8, out: &mut Vec<Completion>) {
        let open = self.open.iter();
        let left: Vec<_> = open
            .filter(|(_, op)| (op.port, op.rail) == (port, rail))
            .map(|(index, _)| index)
            .collect();
        let error = || Err(Error::new("fi_close", "the endpoint was closed").into());
        out.extend(
            left.into_iter()
                .map(|index| self.open.remove(index).end(error())),
        );
    }
}
