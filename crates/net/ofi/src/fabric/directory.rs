//! The addresses that endpoints send to.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;

use fabtrace_fabric::{Address, Error};

use crate::raw::{AddressVector, Domain};

/// An address vector. Providers disagree on what inserting an address twice means, so this counts
/// the uses of each.
#[derive(Debug)]
pub(crate) struct Directory {
    pub(super) vector: Rc<AddressVector>,
    known: RefCell<HashMap<Address, Known>>,
}

#[derive(Debug)]
struct Known {
    handle: u64,
    uses: usize,
}

/// One use of an address, which stays in the vector until its last use drops.
#[derive(Debug)]
pub(super) struct Listed {
    pub(super) address: Address,
    pub(super) handle: u64,
    directory: Rc<Directory>,
}

impl Directory {
    pub(super) fn open(domain: &Rc<Domain>) -> Result<Rc<Self>, Error> {
        Ok(Rc::new(Self {
            vector: AddressVector::open(domain)?,
            known: RefCell::default(),
        }))
    }

    pub(super) fn list(self: &Rc<Self>, address: Address) -> Result<Listed, Error> {
        let mut all = self.known.borrow_mut();
        let known = match all.entry(address.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(room) => room.insert(Known {
                handle: self.vector.insert(&address)?,
                uses: 0,
            }),
        };
        known.uses += 1;
        Ok(Listed {
            address,
            handle: known.handle,
            directory: Rc::clone(self),
        })
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        let mut all = self.directory.known.borrow_mut();
        let known = all.get_mut(&self.address).expect("it has this use");
        known.uses -= 1;
        if known.uses == 0 {
            all.remove(&self.address);
            // SAFETY: the handle is this vector's, and its last user has let it go.
            if let Err(error) = unsafe { self.directory.vector.remove(self.handle) } {
                tracing::debug!("{error}");
            }
        }
    }
}
