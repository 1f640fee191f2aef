//! One NIC's share of a fabric.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;

use fabtrace_fabric::{Address, Error};

use crate::quirks::Quirks;
use crate::raw::{AddressVector, CompletionQueue, Domain, Endpoint, EventQueue, Info};

/// A domain with the queue and the address vector that all its endpoints share.
#[derive(Debug)]
pub(crate) struct Rail {
    pub(super) domain: Rc<Domain>,
    pub(super) queue: Rc<CompletionQueue>,
    /// Only for a provider that has errors of its own making.
    pub(super) events: Option<Rc<EventQueue>>,
    vector: Rc<AddressVector>,
    /// Providers disagree on what inserting an address twice means, so the uses are counted here.
    known: HashMap<Address, Known>,
}

#[derive(Debug)]
struct Known {
    handle: u64,
    uses: usize,
}

impl Rail {
    pub(crate) fn open(info: Info, quirks: &Quirks) -> Result<Self, Error> {
        let domain = Domain::open(info)?;
        Ok(Self {
            queue: CompletionQueue::open(&domain, quirks.queue_size)?,
            events: (quirks.may_emulate_writes)
                .then(|| EventQueue::open(&domain))
                .transpose()?,
            vector: AddressVector::open(&domain)?,
            known: HashMap::new(),
            domain,
        })
    }

    /// A new endpoint, not yet enabled. On tcp it listens on `port`, unless that is 0.
    pub(crate) fn endpoint(&self, port: u16) -> Result<Endpoint, Error> {
        Endpoint::open(
            &self.domain,
            port,
            &self.queue,
            self.events.as_ref(),
            &self.vector,
        )
    }

    /// The handle of `address`, which is valid until the matching [`Self::forget`].
    pub(super) fn learn(&mut self, address: &Address) -> Result<u64, Error> {
        let known = match self.known.entry(address.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(room) => room.insert(Known {
                handle: self.vector.insert(address)?,
                uses: 0,
            }),
        };
        known.uses += 1;
        Ok(known.handle)
    }

    pub(super) fn forget(&mut self, address: Address) {
        let Entry::Occupied(mut known) = self.known.entry(address) else {
            return;
        };
        known.get_mut().uses -= 1;
        if known.get().uses == 0 {
            // SAFETY: the handle is this vector's, and its last user has let it go.
            if let Err(error) = unsafe { self.vector.remove(known.remove().handle) } {
                tracing::debug!("{error}");
            }
        }
    }
}
