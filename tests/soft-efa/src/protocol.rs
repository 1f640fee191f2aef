//! What the cards and the library in each process say to each other. `verbs/card.h` is the other half.

/// A queue pair: its card, and its number there.
pub(crate) type QueueId = (u64, u64);

/// The size of the largest command, in words.
pub(crate) const MAX_WORDS: usize = 22;

#[derive(Debug)]
pub(crate) enum Command {
    Describe,
    Register(Region),
    Deregister {
        key: u64,
    },
    AddPeer {
        card: u64,
        peer: u64,
    },
    RemovePeer {
        card: u64,
        peer: u64,
    },
    CreateQueue {
        card: u64,
        layout: QueueLayout,
    },
    SetQueue {
        queue: QueueId,
        key: u64,
        retries: u64,
    },
    DestroyQueue(QueueId),
    Post(Work),
    ReportFull,
}

/// Registered memory.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Region {
    pub(crate) domain: u64,
    pub(crate) address: u64,
    pub(crate) length: u64,
    /// Bits of [`access`].
    pub(crate) access: u64,
}

/// verbs' `ibv_access_flags`. Reading local memory needs none.
pub(crate) mod access {
    pub(crate) const LOCAL_READ: u64 = 0;
    pub(crate) const LOCAL_WRITE: u64 = 1;
    pub(crate) const REMOTE_WRITE: u64 = 2;
    pub(crate) const REMOTE_READ: u64 = 4;
}

/// A queue pair's domain, and the addresses of its rings.
#[derive(Debug, Clone, Copy)]
pub(crate) struct QueueLayout {
    pub(crate) domain: u64,
    pub(crate) receives: u64,
    pub(crate) send_completions: u64,
    pub(crate) receive_completions: u64,
    /// Whether a write with immediate data needs no receive.
    pub(crate) unsolicited: bool,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Span {
    pub(crate) address: u64,
    pub(crate) length: u64,
    pub(crate) key: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verb {
    Send,
    Write,
    Read,
}

/// An entry of a send queue.
#[derive(Debug, Clone)]
pub(crate) struct Work {
    pub(crate) id: u64,
    pub(crate) verb: Verb,
    pub(crate) from: QueueId,
    pub(crate) to: QueueId,
    pub(crate) queue_key: u64,
    /// The peer's memory, in a write or a read. Its length is that of any work.
    pub(crate) remote: Span,
    pub(crate) immediate: Option<u64>,
    pub(crate) spans: [Span; 2],
    pub(crate) inline: Vec<u8>,
}

/// Why work failed, by the device's own numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Status {
    Unsupported = 3,
    BadLocalKey = 5,
    TooLong = 6,
    BadRemoteKey = 7,
    NoSuchQueue = 9,
    NoReceive = 10,
    ReceiveTooShort = 11,
    NoAnswer = 13,
    UnknownPeer = 14,
    UnlikeQueues = 18,
}

/// An entry of a completion queue.
#[derive(Debug)]
pub(crate) enum Completion<'a> {
    /// At the work's own queue pair.
    Ended(&'a Work, Result<(), Status>),
    /// At its peer, with the id of the receive that it took, if any.
    Arrived {
        work: &'a Work,
        receive: Option<u64>,
        knows_sender: bool,
    },
}

impl Command {
    /// Reads a command whose missing words are zero.
    pub(crate) fn parse(words: &[u64; MAX_WORDS]) -> Self {
        let [command, a, b, c, d, e, f, ..] = *words;
        match command {
            0 => Self::Describe,
            1 => Self::Register(Region {
                domain: a,
                address: b,
                length: c,
                access: d,
            }),
            2 => Self::Deregister { key: a },
            3 => Self::AddPeer { card: a, peer: b },
            4 => Self::RemovePeer { card: a, peer: b },
            5 => Self::CreateQueue {
                card: a,
                layout: QueueLayout {
                    domain: b,
                    receives: c,
                    send_completions: d,
                    receive_completions: e,
                    unsolicited: f != 0,
                },
            },
            6 => Self::SetQueue {
                queue: (a, b),
                key: c,
                retries: d,
            },
            7 => Self::DestroyQueue((a, b)),
            8 => Self::Post(Work::parse(words)),
            9 => Self::ReportFull,
            _ => panic!("the library has no command {command}"),
        }
    }
}

impl Work {
    fn parse(words: &[u64; MAX_WORDS]) -> Self {
        let [
            _,
            card,
            queue,
            id,
            opcode,
            to_card,
            to_queue,
            queue_key,
            rest @ ..,
        ] = *words;
        let [address, key, immediate, rest @ ..] = rest;
        let [spans @ .., inline_length, a, b, c, d] = rest;
        let spans = [0, 3].map(|at| Span {
            address: spans[at],
            length: spans[at + 1],
            key: spans[at + 2],
        });
        let inline = [a, b, c, d].map(u64::to_ne_bytes);
        // verbs' `ibv_wr_opcode`.
        let (verb, has_immediate) = match opcode {
            0 | 1 => (Verb::Write, opcode == 1),
            2 | 3 => (Verb::Send, opcode == 3),
            _ => (Verb::Read, false),
        };
        Self {
            id,
            verb,
            from: (card, queue),
            to: (to_card, to_queue),
            queue_key,
            remote: Span {
                address,
                length: inline_length + spans[0].length + spans[1].length,
                key,
            },
            immediate: has_immediate.then_some(immediate),
            spans,
            inline: inline.as_flattened()[..inline_length as usize].to_vec(),
        }
    }

    pub(crate) fn length(&self) -> u64 {
        self.remote.length
    }
}

impl Completion<'_> {
    /// As `struct completion`. The opcodes are verbs' `ibv_wc_opcode`.
    pub(crate) fn words(&self) -> [u64; 9] {
        match *self {
            Self::Ended(work, result) => {
                let status = result.err().map_or(0, |status| status as u64);
                // rdma-core reports a read as a send, and libfabric 1.17 knows it as nothing else.
                let (opcode, queue) = (u64::from(work.verb == Verb::Write), work.from.1);
                [work.id, opcode, status, work.length(), 0, 0, queue, 0, 0]
            }
            Self::Arrived {
                work,
                receive,
                knows_sender,
            } => {
                let flags = [work.immediate.is_some(), receive.is_none(), knows_sender];
                [
                    receive.unwrap_or(0),
                    if work.verb == Verb::Send { 128 } else { 129 },
                    0,
                    work.length(),
                    work.immediate.unwrap_or(0),
                    (0..).zip(flags).map(|(bit, is)| u64::from(is) << bit).sum(),
                    work.to.1,
                    work.from.0,
                    work.from.1,
                ]
            }
        }
    }
}
