//! The open requests of one source and direction, in the order of their starts.

use rustc_hash::FxHashMap;

/// A message: its connection and its number.
pub(crate) type Key = (u64, u64);

/// What NCCL may keep open on a connection, if it groups no receives.
const USUAL_PER_CONNECTION: usize = 32;
/// The node that is both ends of the list. Its start time is 0.
const ENDS: usize = 0;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Request {
    pub(crate) start_ns: u64,
    /// When its current wait began.
    pub(crate) waiting_since_ns: Option<u64>,
    /// The sum of its finished waits.
    pub(crate) waited_ns: u64,
}

#[derive(Debug, Clone, Copy, Default)]
struct Node {
    request: Request,
    older: usize,
    newer: usize,
}

/// A circular list in a slab. Every operation takes constant time, and memory follows the most
/// requests that were ever open, however long one of them is stuck.
#[derive(Debug)]
pub(crate) struct Open {
    places: FxHashMap<Key, usize>,
    nodes: Vec<Node>,
    /// The first unused node, or `ENDS`. They are chained through `newer`.
    free: usize,
}

impl Default for Open {
    fn default() -> Self {
        Self {
            places: FxHashMap::default(),
            nodes: vec![Node::default()],
            free: ENDS,
        }
    }
}

impl Open {
    /// Makes room ahead of the traffic of this many connections.
    pub(crate) fn reserve(&mut self, connections: usize) {
        let room = connections * USUAL_PER_CONNECTION;
        self.places.reserve(room.saturating_sub(self.places.len()));
        self.nodes
            .reserve((room + 1).saturating_sub(self.nodes.len()));
    }

    #[inline]
    pub(crate) fn insert(&mut self, key: Key, start_ns: u64) {
        if self.free == ENDS {
            self.free = self.nodes.len();
            self.nodes.push(Node::default());
        }
        let (at, older) = (self.free, self.nodes[ENDS].older);
        self.free = self.nodes[at].newer;
        let request = Request {
            start_ns,
            ..Request::default()
        };
        self.nodes[at] = Node {
            request,
            older,
            newer: ENDS,
        };
        self.nodes[older].newer = at;
        self.nodes[ENDS].older = at;
        if let Some(replaced) = self.places.insert(key, at) {
            self.unlink(replaced);
        }
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, key: Key) -> Option<&mut Request> {
        Some(&mut self.nodes[*self.places.get(&key)?].request)
    }

    #[inline]
    pub(crate) fn remove(&mut self, key: Key) -> Option<Request> {
        let at = self.places.remove(&key)?;
        Some(self.unlink(at))
    }

    pub(crate) fn len(&self) -> usize {
        self.places.len()
    }

    /// When the oldest request began; 0 if there is none.
    pub(crate) fn oldest_ns(&self) -> u64 {
        self.nodes[self.nodes[ENDS].newer].request.start_ns
    }

    fn unlink(&mut self, at: usize) -> Request {
        let node = self.nodes[at];
        self.nodes[node.older].newer = node.newer;
        self.nodes[node.newer].older = node.older;
        self.nodes[at].newer = std::mem::replace(&mut self.free, at);
        node.request
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_map_and_stays_small() {
        let mut random = fastrand::Rng::with_seed(7);
        let (mut open, mut model) = (Open::default(), BTreeMap::new());
        for now in 1..20_000 {
            let key = (random.u64(..3), random.u64(..4));
            if random.bool() {
                open.insert(key, now);
                model.insert(key, now);
            } else {
                let removed = open.remove(key).map(|request| request.start_ns);
                assert_eq!(removed, model.remove(&key));
            }
            assert_eq!(open.len(), model.len());
            assert_eq!(open.oldest_ns(), *model.values().min().unwrap_or(&0));
        }
        assert!(open.nodes.len() <= 3 * 4 + 2);
    }
}
