//! Traffic that both ends derive from the same description, and check to the byte.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;
use std::{env, thread};

use fabtrace_driver::{Buffer, Connection, MAX_GROUP, Part, Receiver, Request, Sender};
use fastrand::Rng;
use support::{Rank, done, irecv, isend, pattern};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
/// The default of `FABTRACE_EAGER_MAX_SIZE`.
pub(crate) fn eager_max() -> usize {
    fabtrace_settings::Settings::default()
        .eager_max_size
        .expect("eager is on by default")
}
/// The default of `FABTRACE_MIN_STRIPE_SIZE`.
pub(crate) fn min_stripe() -> usize {
    fabtrace_settings::Settings::default().min_stripe_size
}

/// The largest message that this run may send.
pub(crate) fn max_size() -> usize {
    let parse = fabtrace_settings::parse::size(KIB..=1 << 30);
    env::var("TEST_MAX_SIZE").map_or(1 << 30, |text| parse(&text).expect("TEST_MAX_SIZE"))
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Message {
    pub(crate) size: usize,
    /// The size of its receive.
    pub(crate) room: usize,
    pub(crate) tag: i32,
    pub(crate) seed: u64,
}

/// A message's place in a registered buffer, at an odd address and with guard bytes around it.
pub(crate) struct Slot {
    buffer: Buffer,
    start: usize,
    pub(crate) message: Message,
}

impl Slot {
    const GUARD: usize = 64;
    const UNTOUCHED: u8 = 0xA5;

    pub(crate) fn new(connection: &Connection, message: Message) -> Self {
        let start = Self::GUARD + message.seed as usize % 131;
        let size = start + message.room.max(message.size) + Self::GUARD;
        let mut buffer = connection.buffer(size).unwrap();
        buffer.bytes_mut().fill(Self::UNTOUCHED);
        Self {
            buffer,
            start,
            message,
        }
    }

    /// Fills in the message, and gives it to be sent.
    pub(crate) fn filled(&mut self) -> Part<'_> {
        let payload = self.payload();
        pattern::fill(
            &mut self.buffer.bytes_mut()[payload.clone()],
            self.message.seed,
        );
        self.buffer.part(payload).tag(self.message.tag)
    }

    /// The room to receive it.
    pub(crate) fn room(&self) -> Part<'_> {
        (self.buffer.part(self.start..self.start + self.message.room)).tag(self.message.tag)
    }

    /// Asserts that the message is there, and that nothing else was written.
    pub(crate) fn check(&mut self, reported: usize) {
        let (message, payload) = (self.message, self.payload());
        assert_eq!(reported, message.size, "{message:?}");
        let bytes = self.buffer.bytes();
        pattern::check(&bytes[payload.clone()], message.seed);
        for outside in [&bytes[..payload.start], &bytes[payload.end..]] {
            assert!(
                outside == vec![Self::UNTOUCHED; outside.len()],
                "written around {message:?}"
            );
        }
    }

    fn payload(&self) -> Range<usize> {
        self.start..self.start + self.message.size
    }
}

/// Grouped receives, in the order they are posted.
#[derive(Debug, Clone)]
pub(crate) struct Script {
    pub(crate) groups: Vec<Vec<Message>>,
    /// How many groups each end keeps open.
    pub(crate) window: usize,
    /// How long the receiver stays away before it posts each group.
    pub(crate) dawdle: Duration,
}

impl Script {
    /// A receive for each size, in turns exactly as large and larger.
    pub(crate) fn sizes(sizes: impl IntoIterator<Item = usize>) -> Self {
        let message = |(size, seed): (usize, u64)| {
            let spare = if seed % 2 == 0 { 0 } else { 20 * KIB };
            vec![Message {
                size,
                room: (size + spare).min(1 << 30),
                tag: 0,
                seed,
            }]
        };
        let sizes = sizes.into_iter().filter(|&size| size <= max_size());
        Self::of(sizes.zip(0..).map(message).collect())
    }

    /// Groups of `width` buffers with shuffled tags, and sizes from `size`.
    pub(crate) fn grouped(
        seed: u64,
        groups: usize,
        width: std::ops::RangeInclusive<usize>,
        size: impl Fn(&mut Rng) -> usize,
    ) -> Self {
        let mut random = Rng::with_seed(seed);
        let group = |_| {
            let mut tags: [i32; MAX_GROUP + 2] = [0, 1, 2, 3, 4, 5, 6, 7, 4095, 1_000_000];
            random.shuffle(&mut tags);
            let tags = &tags[..random.usize(width.clone())];
            let message = |&tag| {
                let size = size(&mut random).min(max_size());
                Message {
                    size,
                    room: size + random.usize(..2) * 9 * KIB,
                    tag,
                    seed: random.u64(..),
                }
            };
            tags.iter().map(message).collect()
        };
        Self::of((0..groups).map(group).collect())
    }

    /// Groups of any width, with empty, eager, written and striped messages side by side.
    pub(crate) fn mixed(seed: u64, groups: usize) -> Self {
        Self::grouped(seed, groups, 1..=MAX_GROUP, |random| {
            match random.u8(..16) {
                0 => 0,
                1..=9 => random.usize(1..=eager_max()),
                10..=14 => random.usize(eager_max()..min_stripe()),
                _ => random.usize(2 * min_stripe()..5 * min_stripe()),
            }
        })
    }

    fn of(groups: Vec<Vec<Message>>) -> Self {
        Self {
            groups,
            window: 8,
            dawdle: Duration::ZERO,
        }
    }

    pub(crate) fn messages(&self) -> impl Iterator<Item = Message> {
        self.groups.iter().flatten().copied()
    }

    /// Has rank 0 send and rank 1 receive it, on a connection of its own.
    pub(crate) fn play(&self, rank: &Rank, net: &fabtrace_driver::Net, name: &str) {
        if rank.index() == 0 {
            let mut sender = rank.connect(net, name);
            self.send(&mut sender);
            sender.close().unwrap();
        } else {
            let mut receiver = rank.accept(net, name);
            self.receive(&mut receiver);
            receiver.close().unwrap();
        }
    }

    /// Sends a window of groups at a time. Only messages of one tag keep their order, so one for a
    /// later receive often leaves before one for the current.
    pub(crate) fn send(&self, sender: &mut Sender) {
        let mut random = Rng::with_seed(self.groups.len() as u64);
        for window in self.groups.chunks(self.window) {
            let mut by_tag: BTreeMap<i32, VecDeque<Message>> = BTreeMap::new();
            for message in window.iter().flatten() {
                by_tag.entry(message.tag).or_default().push_back(*message);
            }
            let mut tags: Vec<i32> = window.iter().flatten().map(|message| message.tag).collect();
            random.shuffle(&mut tags);
            let mut open = Vec::new();
            for tag in tags {
                let message = by_tag.get_mut(&tag).and_then(VecDeque::pop_front).unwrap();
                let mut slot = Slot::new(sender, message);
                open.push((isend(sender, slot.filled()), slot));
            }
            for (request, slot) in open {
                finish_send(request, slot);
            }
        }
    }

    /// Keeps a window of receives posted and, as NCCL does, tests only the oldest.
    pub(crate) fn receive(&self, receiver: &mut Receiver) {
        let mut open = VecDeque::new();
        for group in &self.groups {
            if open.len() == self.window {
                finish_receive(open.pop_front().unwrap());
            }
            thread::sleep(self.dawdle);
            open.push_back(post(receiver, group));
        }
        open.into_iter().for_each(finish_receive);
    }
}

/// Waits for a send, then spoils its source, which the plugin must be done with.
pub(crate) fn finish_send(request: Request, mut slot: Slot) {
    assert_eq!(done(request).size(0), slot.message.size);
    slot.buffer.bytes_mut().fill(0);
    slot.buffer.deregister().unwrap();
}

pub(crate) fn post(receiver: &mut Receiver, group: &[Message]) -> (Request, Vec<Slot>) {
    let slots: Vec<_> = group
        .iter()
        .map(|&message| Slot::new(receiver, message))
        .collect();
    let parts: Vec<_> = slots.iter().map(Slot::room).collect();
    (irecv(receiver, &parts), slots)
}

pub(crate) fn finish_receive((request, slots): (Request, Vec<Slot>)) {
    let request = done(request);
    for (index, mut slot) in slots.into_iter().enumerate() {
        slot.check(request.size(index));
        slot.buffer.deregister().unwrap();
    }
}
