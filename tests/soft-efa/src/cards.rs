//! The state of every card: its host, queue pairs and peers, and what work does to them.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io;

use crate::host::Host;
use crate::protocol::{Completion, QueueId, QueueLayout, Region, Span, Status, Verb, Work, access};
use crate::{Model, Seen};

const MTU: u64 = 8928;
/// The count of retries that means no limit.
const FOR_EVER: u64 = 7;

#[derive(Debug)]
pub(crate) struct QueuePair {
    layout: QueueLayout,
    key: u64,
    /// Whether work that finds no receive waits for one, or fails.
    waits_for_receives: bool,
    /// The serial numbers of the work that has not wholly left, oldest first.
    pub(crate) waiting: VecDeque<u64>,
}

/// Host *h* has the cards from *h* times the model's count. A host's number is never used again.
#[derive(Debug)]
pub(crate) struct Cards {
    pub(crate) model: Model,
    /// The first half of each card's address, which no other network has.
    pub(crate) subnet: u64,
    pub(crate) queues: BTreeMap<QueueId, QueuePair>,
    pub(crate) seen: Seen,
    hosts: Vec<Option<Host>>,
    /// How many address handles each card has for each other.
    peers: HashMap<(u64, u64), usize>,
    keys: u64,
}

impl Cards {
    pub(crate) fn new(model: Model) -> Self {
        Self {
            model,
            subnet: 0xfe80 << 48 | fastrand::u64(..1 << 48),
            queues: BTreeMap::new(),
            seen: Seen::default(),
            hosts: Vec::new(),
            peers: HashMap::new(),
            keys: 0,
        }
    }

    /// Gives a process its cards, and returns its number as a host.
    pub(crate) fn plug_in(&mut self, pid: u32) -> io::Result<usize> {
        self.hosts.push(Some(Host::new(pid)?));
        Ok(self.hosts.len() - 1)
    }

    /// Forgets a process that has ended, and returns the queue pairs that it left.
    pub(crate) fn unplug(&mut self, host: usize) -> Vec<QueueId> {
        self.hosts[host] = None;
        let queues = self.queues.keys().copied();
        (queues.filter(|&(card, _)| self.place(card).0 == host)).collect()
    }

    /// The pid of a card's process, if it is alive, and the card's index there.
    pub(crate) fn owner(&self, card: u64) -> Option<(u32, usize)> {
        Some((self.host(card)?.pid, self.place(card).1))
    }

    pub(crate) fn register(&mut self, host: usize, region: Region) -> u64 {
        self.keys += 1;
        if let Some(host) = &mut self.hosts[host] {
            host.regions.insert(self.keys, region);
        }
        self.keys
    }

    pub(crate) fn deregister(&mut self, host: usize, key: u64) {
        if let Some(host) = &mut self.hosts[host] {
            host.regions.remove(&key);
        }
    }

    /// The count of `card`'s address handles for `peer`.
    pub(crate) fn handles(&mut self, card: u64, peer: u64) -> &mut usize {
        self.peers.entry((card, peer)).or_default()
    }

    /// Takes the lowest free number, as the device does. Only its key tells it from an earlier user.
    pub(crate) fn create_queue(&mut self, card: u64, layout: QueueLayout) -> u64 {
        let is_free = |number: &u64| !self.queues.contains_key(&(card, *number));
        let number = (0..).find(is_free).expect("the numbers have no end");
        let queue = QueuePair {
            layout,
            key: 0,
            waits_for_receives: true,
            waiting: VecDeque::new(),
        };
        self.queues.insert((card, number), queue);
        number
    }

    pub(crate) fn set_queue(&mut self, id: QueueId, key: u64, retries: u64) {
        if let Some(queue) = self.queues.get_mut(&id) {
            (queue.key, queue.waits_for_receives) = (key, retries == FOR_EVER);
        }
    }

    pub(crate) fn waits_for_receives(&self, id: QueueId) -> bool {
        (self.queues.get(&id)).is_some_and(|queue| queue.waits_for_receives)
    }

    /// At the work's own card: checks it, and gives the bytes of a piece that it sends.
    pub(crate) fn fetch(&self, work: &Work, offset: u64, length: u64) -> Result<Vec<u8>, Status> {
        let (host, queue) = self.end(work.from).ok_or(Status::BadLocalKey)?;
        let need = match work.verb {
            Verb::Send if work.length() > MTU => return Err(Status::TooLong),
            Verb::Write if !self.model.writes => return Err(Status::Unsupported),
            Verb::Read => access::LOCAL_WRITE,
            Verb::Send | Verb::Write => access::LOCAL_READ,
        };
        let spans = || work.spans.into_iter().filter(|span| span.length > 0);
        if !spans().all(|span| host.allows(queue.layout.domain, span, need)) {
            return Err(Status::BadLocalKey);
        }
        let parts: Option<Vec<_>> = match work.verb {
            Verb::Send => (spans().map(|span| host.read(span.address, span.length))).collect(),
            Verb::Write => (host.read(work.spans[0].address + offset, length)).map(|it| vec![it]),
            Verb::Read => Some(Vec::new()),
        };
        let mut parts = parts.ok_or(Status::BadLocalKey)?;
        Ok(parts.iter_mut().fold(work.inline.clone(), |mut all, part| {
            all.append(part);
            all
        }))
    }

    /// At the peer's card: carries out a piece of a write or a read. `from` is the layout that the
    /// work's queue pair had, and `is_wanted` says whether it still has it.
    pub(crate) fn transfer(
        &self,
        (work, from): (&Work, QueueLayout),
        (offset, length): (u64, u64),
        bytes: &[u8],
        is_wanted: bool,
    ) -> Result<(), Status> {
        let (host, queue) = self.peer(work)?;
        let need = match work.verb {
            Verb::Send => return Ok(()),
            Verb::Write => access::REMOTE_WRITE,
            Verb::Read => access::REMOTE_READ,
        };
        if !self.knows_sender(work) {
            return Err(Status::UnknownPeer);
        }
        if work.immediate.is_some() && from.unsolicited != queue.layout.unsolicited {
            return Err(Status::UnlikeQueues);
        }
        if !host.allows(queue.layout.domain, work.remote, need) {
            return Err(Status::BadRemoteKey);
        }
        let remote = work.remote.address + offset;
        if work.verb == Verb::Write {
            return host.write(remote, bytes).ok_or(Status::BadRemoteKey);
        }
        let bytes = host.read(remote, length).ok_or(Status::BadRemoteKey)?;
        let own = self.host(work.from.0).filter(|_| is_wanted);
        own.filter(|own| own.allows(from.domain, work.spans[0], access::LOCAL_WRITE))
            .and_then(|own| own.write(work.spans[0].address + offset, &bytes))
            .ok_or(Status::BadLocalKey)
    }

    /// At the peer's card, once all of the work is there: tells the peer, if it is to be told.
    pub(crate) fn announce(&mut self, work: &Work, bytes: &[u8]) -> Result<(), Status> {
        let (host, queue) = self.peer(work)?;
        let is_send = work.verb == Verb::Send;
        if !is_send && work.immediate.is_none() {
            return Ok(());
        }
        let mut receive = None;
        if is_send || !queue.layout.unsolicited {
            let posted = host.pop(queue.layout.receives);
            let [id, address, length, key] = posted.ok_or(Status::NoReceive)?;
            let room = Span {
                address,
                length,
                key,
            };
            if is_send && length < work.length() {
                return Err(Status::ReceiveTooShort);
            }
            if is_send {
                let is_allowed = host.allows(queue.layout.domain, room, access::LOCAL_WRITE);
                let written = is_allowed.then(|| host.write(address, bytes)).flatten();
                written.ok_or(Status::BadRemoteKey)?;
            }
            receive = Some(id);
        }
        let completion = Completion::Arrived {
            work,
            receive,
            knows_sender: self.knows_sender(work),
        };
        self.push(work.to.0, queue.layout.receive_completions, &completion);
        Ok(())
    }

    /// At the work's own card: reports its end.
    pub(crate) fn complete(&mut self, work: &Work, result: Result<(), Status>) {
        if let Some(layout) = self.layout(work.from) {
            let completion = Completion::Ended(work, result);
            self.push(work.from.0, layout.send_completions, &completion);
        }
    }

    pub(crate) fn layout(&self, id: QueueId) -> Option<QueueLayout> {
        self.queues.get(&id).map(|queue| queue.layout)
    }

    fn push(&mut self, card: u64, ring: u64, completion: &Completion<'_>) {
        let had_room = (self.host(card)).and_then(|host| host.push(ring, completion.words()));
        self.seen.overruns += u64::from(had_room == Some(false));
    }

    fn peer(&self, work: &Work) -> Result<(&Host, &QueuePair), Status> {
        let end = self.end(work.to);
        (end.filter(|(_, queue)| queue.key == work.queue_key)).ok_or(Status::NoSuchQueue)
    }

    fn knows_sender(&self, work: &Work) -> bool {
        (self.peers.get(&(work.to.0, work.from.0))).is_some_and(|&handles| handles > 0)
    }

    fn end(&self, id: QueueId) -> Option<(&Host, &QueuePair)> {
        self.host(id.0).zip(self.queues.get(&id))
    }

    fn host(&self, card: u64) -> Option<&Host> {
        self.hosts.get(self.place(card).0)?.as_ref()
    }

    fn place(&self, card: u64) -> (usize, usize) {
        let (card, each) = (card as usize, self.model.cards);
        (card / each, card % each)
    }
}
