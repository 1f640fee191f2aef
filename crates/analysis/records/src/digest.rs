//! A hash of all the collectives that one rank has called on one communicator.
//!
//! Ranks that ever disagreed have different digests from then on, long after the ring has lost the
//! calls. They are seldom at the same count, so each keeps its digests at a few round counts.

use std::hash::{Hash, Hasher};

use fabtrace_sink::event::{Func, OpStart};
use rustc_hash::FxHasher;
use serde::{Deserialize, Serialize};

use crate::layout::checksum;

/// Level `n` is for the counts that are a multiple of `4^n` times [`STEP`], and of no higher one.
pub(crate) const LEVELS: usize = 12;
const STEP: u64 = 16;

/// The hash of a rank's first `count` collectives: their order, sizes, datatypes and roots.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    /// How many it covers. Replays of CUDA graphs are left out.
    pub count: u64,
    /// Their hash.
    pub hash: u32,
}

impl Digest {
    /// Two words that check each other, since they are written one after the other.
    pub(crate) fn pack(self) -> [u64; 2] {
        let hash = u64::from(self.hash);
        [self.count, hash | checksum(&[self.count, hash])]
    }

    pub(crate) fn unpack(words: [u64; 2]) -> Option<Self> {
        let (count, hash) = (words[0], words[1] as u32);
        Some(Self { count, hash }).filter(|digest| count > 0 && digest.pack() == words)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Digester {
    count: u64,
    hash: u64,
}

impl Digester {
    /// Takes an operation. At a round count it returns the digest, and the level to keep it at.
    pub(crate) fn add(&mut self, op: &OpStart) -> Option<(usize, Digest)> {
        let root = match op.func {
            Func::Send | Func::Recv => return None,
            _ if op.graph => return None,
            Func::AllReduce | Func::AllGather | Func::ReduceScatter => 0,
            _ => op.peer,
        };
        let mut hasher = FxHasher::default();
        (self.hash, op.func, op.count, op.datatype, root).hash(&mut hasher);
        (self.count, self.hash) = (self.count + 1, hasher.finish());
        self.count.is_multiple_of(STEP).then(|| {
            let level = (self.count / STEP).trailing_zeros() as usize / 2;
            let (count, hash) = (self.count, (self.hash ^ self.hash >> 32) as u32);
            (level.min(LEVELS - 1), Digest { count, hash })
        })
    }
}
