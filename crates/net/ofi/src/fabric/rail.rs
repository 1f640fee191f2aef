//! One NIC's share of a fabric.

use std::rc::Rc;

use fabtrace_fabric::Error;

use super::Directory;
use crate::profile::Profile;
use crate::raw::{CompletionQueue, Domain, Endpoint, EventQueue, Info};

/// A domain with what all its endpoints share.
#[derive(Debug)]
pub(crate) struct Rail {
    pub(super) domain: Rc<Domain>,
    pub(super) queue: Rc<CompletionQueue>,
    /// Only for a provider that has errors of its own making.
    pub(super) events: Option<Rc<EventQueue>>,
    /// None where each endpoint needs its own.
    directory: Option<Rc<Directory>>,
}

impl Rail {
    pub(crate) fn open(mut info: Info, profile: &Profile) -> Result<Self, Error> {
        let quirks = profile.quirks;
        info.limit_depth(quirks.depth.unwrap_or(usize::MAX));
        let domain = Domain::open(info)?;
        Ok(Self {
            queue: CompletionQueue::open(&domain, quirks.queue_size)?,
            events: (quirks.may_emulate_writes)
                .then(|| EventQueue::open(&domain))
                .transpose()?,
            directory: (profile.shares_vectors)
                .then(|| Directory::open(&domain))
                .transpose()?,
            domain,
        })
    }

    /// The directory for a new endpoint.
    pub(crate) fn directory(&self) -> Result<Rc<Directory>, Error> {
        (self.directory.clone()).map_or_else(|| Directory::open(&self.domain), Ok)
    }

    /// A new endpoint, not yet enabled. On tcp it listens on `port`, unless that is 0. It sends in
    /// `class`, or else in the rail's own traffic class.
    pub(crate) fn endpoint(
        &self,
        peers: &Directory,
        port: u16,
        class: Option<u32>,
    ) -> Result<Endpoint, Error> {
        let mut info = self.domain.info.with_traffic_class(class)?;
        if let Some(ip) = info.ip().filter(|_| port != 0) {
            info = info.on_interface(&info.domain(), (ip, port).into())?;
        }
        Endpoint::open(
            &self.domain,
            &info,
            &self.queue,
            self.events.as_ref(),
            &peers.vector,
        )
    }
}
