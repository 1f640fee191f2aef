//! The operations that the provider holds.

use std::cell::Cell;
use std::io;

use fabtrace_fabric::{Completion, Error, Packet, PortId, Token};
use libfabric_sys as sys;
use memmap2::{Advice, MmapOptions, MmapRaw};
use slab::Slab;

use crate::raw::Entry;

/// The most operations in flight. Only the contexts that get used take memory.
const CAPACITY: usize = 1 << 20;
const CONTEXT_SIZE: usize = size_of::<sys::fi_context2>();
const MAPPING_SIZE: usize = CAPACITY * CONTEXT_SIZE;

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
    /// Each with its stamp.
    open: Slab<(usize, Operation)>,
    contexts: MmapRaw,
    /// What was added to the last context, and how much more is added to each.
    stamp: Cell<usize>,
    step: usize,
}

impl Operations {
    /// With `stamped`, no context is given twice, so an old one cannot end a newer operation. They
    /// then point at nothing, which suits only a provider that keeps nothing in them.
    pub(super) fn new(stamped: bool) -> io::Result<Self> {
        let mut options = MmapOptions::new();
        let contexts = options.len(MAPPING_SIZE).no_reserve_swap().map_anon()?;
        // This fails only on a kernel with no huge pages to avoid.
        let _ = contexts.advise(Advice::NoHugePage);
        Ok(Self {
            open: Slab::new(),
            contexts: contexts.into(),
            stamp: Cell::new(0),
            step: if stamped { MAPPING_SIZE } else { 0 },
        })
    }

    /// The context of the operation that is added next, if there is room for one.
    #[inline]
    pub(super) fn next_context(&self) -> Option<*mut sys::fi_context2> {
        let index = self.open.vacant_key();
        let first = self.contexts.as_mut_ptr().cast::<sys::fi_context2>();
        self.stamp.update(|stamp| stamp.wrapping_add(self.step));
        (index < CAPACITY).then(|| (first.wrapping_add(index)).wrapping_byte_add(self.stamp.get()))
    }

    #[inline]
    pub(super) fn add(&mut self, operation: Operation) {
        self.open.insert((self.stamp.get(), operation));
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
        let offset = context.wrapping_sub(self.contexts.as_ptr().addr());
        let (index, stamp) = (
            offset % MAPPING_SIZE / CONTEXT_SIZE,
            offset - offset % MAPPING_SIZE,
        );
        out.push(match self.open.get(index) {
            Some(&(own, _)) if own == stamp => self.open.remove(index).1.end(result),
            _ => Completion::Stray(result.err().unwrap_or_else(|| {
                Error::new("fi_cq_read", "a completion for no open operation").into()
            })),
        });
    }

    /// Fails what a closed endpoint left unfinished, once no queue holds an entry of it.
    pub(super) fn cancel(&mut self, port: PortId, rail: u8, out: &mut Vec<Completion>) {
        let open = self.open.iter();
        let left: Vec<_> = open
            .filter(|(_, (_, op))| (op.port, op.rail) == (port, rail))
            .map(|(index, _)| index)
            .collect();
        let error = || Err(Error::new("fi_close", "the endpoint was closed").into());
        out.extend(
            left.into_iter()
                .map(|index| self.open.remove(index).1.end(error())),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamped_context_that_was_refused_or_has_ended_fails_no_later_operation() {
        let mut operations = Operations::new(true).unwrap();
        let refused = operations.next_context().unwrap().addr();
        let start = |operations: &mut Operations, token| {
            let context = operations.next_context().unwrap().addr();
            operations.add(Operation {
                token,
                port: PortId(0),
                rail: 0,
                packet: None,
            });
            context
        };
        let fail = |operations: &mut Operations, context| {
            let (error, mut out) = (Error::new("fi_writemsg", "no answer"), Vec::new());
            operations.complete(0, Entry::Failure(context, error.into()), &mut out);
            match out[..] {
                [Completion::Done { token, .. }] => Some(token),
                _ => None,
            }
        };
        let first = start(&mut operations, 1);
        assert_eq!(fail(&mut operations, refused), None);
        assert_eq!(fail(&mut operations, first), Some(1));
        let second = start(&mut operations, 2);
        assert_eq!(fail(&mut operations, first), None);
        assert_eq!(fail(&mut operations, second), Some(2));
    }
}
