//! All the ranks of an agent, within bounds that one user cannot take from the others.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use fabtrace_diagnose::{Packed, Pulse};
use fabtrace_examine::Killer;
use fabtrace_http::Reply;
use fabtrace_records::{Liveness, LoadError};
use fabtrace_words::printable;

use crate::api::{self, Question, Roll};
use crate::folder::FileId;
use crate::rank::{Ended, Followed};
use crate::search::{Scope, Search};
use crate::visitor::Visitor;

/// How many ranks of one user are followed at a time.
const MAX_FOLLOWED: usize = 256;
/// How many that have ended are kept, and in how many bytes.
const MAX_ENDED: (usize, usize) = (128, 12 << 20);
/// How long one look spends on one user's ranks, and on the new files in that user's folders.
const SHARE: Duration = Duration::from_millis(400);
/// A file that was of no use is tried again after this long.
const RETRY: Duration = Duration::from_secs(30);
const BINARY: &str = "application/octet-stream";

/// A user and a `process` id.
type RankId = (u32, u64);
/// A folder, and a name and an inode in it.
type Entry = (FileId, OsString, u64);

#[derive(Debug)]
pub(crate) struct Ranks {
    node: String,
    search: Search,
    /// The entries that have been opened, and when to open them again.
    entries: BTreeMap<Entry, Option<Instant>>,
    followed: BTreeMap<RankId, (Entry, Followed)>,
    ended: BTreeMap<RankId, Ended>,
    visitor: Visitor,
    killer: Killer,
}

impl Ranks {
    pub(crate) fn new(node: String, scope: Scope, helper: Vec<OsString>) -> Self {
        Self {
            node,
            search: Search::new(scope),
            entries: BTreeMap::new(),
            followed: BTreeMap::new(),
            ended: BTreeMap::new(),
            visitor: Visitor::new(helper),
            killer: Killer::default(),
        }
    }

    pub(crate) fn look(&mut self) {
        self.refresh();
        self.find_new();
        self.visit();
        let settled = self
            .followed
            .extract_if(.., |_, (_, rank)| rank.has_settled());
        for (id, (_, rank)) in settled {
            self.ended.extend(rank.end(&self.node).map(|it| (id, it)));
        }
        self.forget_oldest();
    }

    pub(crate) fn answer(&self, question: &Question) -> Reply {
        let followed = self.followed.values().map(|(_, rank)| rank);
        match question {
            Question::Ranks => {
                let pulses = followed.map(|rank| rank.pulse.clone());
                let roll = Roll {
                    version: api::VERSION,
                    node: self.node.clone(),
                    ranks: pulses
                        .chain(self.ended.values().map(Ended::pulse))
                        .collect(),
                };
                Reply::page(
                    "application/json",
                    serde_json::to_vec(&roll).unwrap_or_default(),
                )
            }
            Question::Summaries(filter) => {
                let followed = followed.filter(|rank| filter.admits(&rank.pulse));
                let ended = self.ended.values().filter(|it| filter.admits(&it.pulse()));
                let fresh = followed.filter_map(|rank| rank.summary(&self.node));
                Reply::page(
                    BINARY,
                    Packed::join(fresh.chain(ended.map(|it| it.summary.clone()))),
                )
            }
            Question::Tables(filter) => {
                let followed = followed.filter(|rank| filter.admits(&rank.pulse));
                let ended = self.ended.values().filter(|it| filter.admits(&it.pulse()));
                let dumps = followed.filter_map(Followed::tables);
                Reply::page(
                    BINARY,
                    api::join_dumps(dumps.chain(ended.filter_map(Ended::tables))),
                )
            }
        }
    }

    fn refresh(&mut self) {
        let (mut dead, mut began) = (BTreeSet::new(), BTreeMap::new());
        self.followed.retain(|&id, (entry, rank)| {
            // A user's ranks follow one another.
            if began
                .entry(rank.user)
                .or_insert_with(Instant::now)
                .elapsed()
                > SHARE
            {
                return true;
            }
            let was_running = !rank.pulse.has_ended();
            let stays = rank.refresh();
            if !stays {
                self.entries.remove(entry);
            }
            dead.extend((was_running && rank.pulse.state == Liveness::Dead).then_some(id));
            stays
        });
        // Asked last, since the kernel counts a kill before its victim ends.
        let has_struck = self.killer.has_struck();
        for (_, (_, rank)) in self.followed.iter_mut().filter(|(id, _)| dead.contains(id)) {
            rank.clues.out_of_memory = has_struck;
        }
    }

    fn find_new(&mut self) {
        let mut known = std::mem::take(&mut self.entries);
        let mut began = BTreeMap::new();
        for ((owner, id), folder) in self.search.folders() {
            let began = *began.entry(owner).or_insert_with(Instant::now);
            for (name, inode) in folder.records().unwrap_or_default() {
                let entry = (id, name, inode);
                let retry = match known.remove(&entry) {
                    Some(retry) if retry.is_none_or(|at| began < at) => retry,
                    _ if began.elapsed() > SHARE => continue,
                    before => match Followed::open(&folder, &entry.1, &mut self.search) {
                        Ok(rank) => rank.and_then(|rank| self.follow(&entry, rank)),
                        Err(error) => {
                            if before.is_none() {
                                pass_over(&entry, &error);
                            }
                            Some(Instant::now() + RETRY)
                        }
                    },
                };
                self.entries.insert(entry, retry);
            }
        }
    }

    /// Returns when to try again, if there is no room for it now.
    fn follow(&mut self, entry: &Entry, rank: Followed) -> Option<Instant> {
        let id = (rank.user, rank.pulse.process);
        // The note of an exit says less than the live file did.
        let is_known = self.followed.contains_key(&id) || self.ended.contains_key(&id);
        if is_known && rank.pulse.has_ended() {
            return None;
        }
        if self.followed.range((id.0, 0)..=(id.0, u64::MAX)).count() >= MAX_FOLLOWED {
            return Some(Instant::now() + RETRY);
        }
        self.ended.remove(&id);
        self.followed.insert(id, (entry.clone(), rank));
        None
    }

    fn visit(&mut self) {
        let ranks = self.followed.values_mut();
        let due = ranks.filter_map(|(_, rank)| Some((rank.user, rank.due_visit()?)));
        for (user, clues) in self.visitor.step(|| due.collect()) {
            if let Some((_, rank)) = self.followed.get_mut(&(user, clues.process)) {
                rank.clues.merge(clues);
            }
        }
    }

    /// The user who has the most loses the oldest.
    fn forget_oldest(&mut self) {
        let bytes = |ended: &BTreeMap<_, Ended>| ended.values().map(Ended::size).sum::<usize>();
        while self.ended.len() > MAX_ENDED.0 || bytes(&self.ended) > MAX_ENDED.1 {
            let mut shares = BTreeMap::<u32, usize>::new();
            for (&(user, _), rank) in &self.ended {
                *shares.entry(user).or_default() += rank.size().max(MAX_ENDED.1 / MAX_ENDED.0);
            }
            let cost = |pulse: &Pulse| (shares[&pulse.user], pulse.silent as u64);
            let oldest = self.ended.values().map(Ended::pulse).max_by_key(cost);
            oldest.map(|it| self.ended.remove(&(it.user, it.process)));
        }
    }
}

fn pass_over((_, name, _): &Entry, error: &LoadError) {
    if !matches!(error, LoadError::Io(error) if error.kind() == io::ErrorKind::NotFound) {
        let name = printable(&name.to_string_lossy());
        let _ = writeln!(io::stderr(), "fabtrace: passed over {name}: {error}");
    }
}
