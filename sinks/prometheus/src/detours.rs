//! The levels of the rails that one source's links have lost or reweighted.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::counts::Shard;
use crate::table::Metric;

/// A link, and the number of a rail's label.
type Key = (u64, usize);

#[derive(Debug, Default)]
pub(crate) struct Detours {
    lost: FxHashSet<Key>,
    /// In thousandths of an equal share.
    shares: FxHashMap<Key, u64>,
}

impl Detours {
    pub(crate) fn set_lost(&mut self, shard: &Shard, key @ (_, rail): Key, is_lost: bool) {
        match is_lost {
            true => self.lost.insert(key),
            false => self.lost.remove(&key),
        };
        let links = self.lost.iter().filter(|key| key.1 == rail).count();
        shard.set(Metric::RailLostLinks, [rail], links as u64);
    }

    /// A `share` of 0 says that the link's shares are equal again.
    pub(crate) fn set_share(&mut self, shard: &Shard, key @ (_, rail): Key, share: u64) {
        match share {
            0 => self.shares.remove(&key),
            _ => self.shares.insert(key, share),
        };
        let shares = self.shares.iter().filter(|(key, _)| key.1 == rail);
        let least = shares.map(|(_, &share)| share).min();
        shard.set(Metric::RailShare, [rail], least.unwrap_or(0));
    }
}
