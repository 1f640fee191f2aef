//! Takes the clues of a launch's ranks when they stall or end.
//!
//! A stall may be a checkpoint, or it may end in a SIGKILL that gives no warning. So clues go to the
//! run folder early and often, where that costs little, and to `FABTRACE_DIR` once the stall is long.
//! What a stall left there is removed if the job goes on.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use fabtrace_records::{CLUES_EXTENSION, EXTENSION, Liveness, Recording, files_in};

use crate::Launch;
use crate::flight::{self, Asked};
use crate::gpus::Gpus;
use crate::memory::Killer;
use crate::subject::Subject;

/// Stacks are taken again when a stall has grown by a quarter, within these bounds.
const RETAKE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));
/// How often GPUs and NICs are read while the job works.
const ROUND: Duration = Duration::from_secs(30);
/// A Flight Recorder dump costs a rank some of its time. A stall gets one once it has been watched
/// for this long,
const DUMP_AFTER: Duration = Duration::from_millis(700);
/// but short stalls get only this many, and one more for each such time that passes.
const DUMPS: (f64, Duration) = (4.0, Duration::from_secs(300));
/// Ranks that work on for this long after a signal or a failure have got over it.
const GIVING_UP: Duration = Duration::from_secs(30);
/// A launcher may start ranks again and again. This many are remembered.
const MAX_RANKS: usize = 256;

#[derive(Debug)]
pub(crate) struct Watch {
    launch: Launch,
    known: BTreeSet<PathBuf>,
    ranks: Vec<Subject>,
    gpus: Gpus,
    killer: Killer,
    round: Instant,
    stall: Option<Stall>,
    /// How many dumps short stalls may still have, and when that was worked out.
    allowance: (f64, Instant),
}

/// What has been done about one stall.
#[derive(Debug)]
struct Stall {
    /// When it was first seen, and last.
    noticed: Instant,
    seen: Instant,
    /// How many ranks had failed or ended before it.
    troubles: usize,
    stacks: Option<Instant>,
    /// When a rank had last posted, as of those stacks, and whether that was later than before.
    posted_ns: u64,
    has_moved: bool,
    dumps: Option<Vec<Asked>>,
    /// Its files in `FABTRACE_DIR`.
    saved: Option<Vec<PathBuf>>,
    /// After a signal, the ranks' stacks show only its doing.
    is_signalled: bool,
}

impl Watch {
    pub(crate) fn new(launch: Launch) -> Self {
        Self {
            launch,
            known: BTreeSet::new(),
            ranks: Vec::new(),
            gpus: Gpus::default(),
            killer: Killer::default(),
            round: Instant::now(),
            stall: None,
            allowance: (DUMPS.0, Instant::now()),
        }
    }

    /// Call it about twice a second.
    pub(crate) fn look(&mut self) {
        let mut has_news = self.refresh();
        let stalls = self.ranks.iter().filter_map(Subject::stall);
        match stalls.map(|stall| stall.is_long).max() {
            Some(is_long) => has_news |= self.attend_stall(is_long),
            None if (self.stall.as_ref()).is_some_and(|it| self.has_recovered(it)) => {
                self.forget_stall()
            }
            None => {}
        }
        if has_news || self.round.elapsed() >= ROUND {
            self.read_hardware();
        }
    }

    /// Takes what a signal is about to destroy, and then calls `pass_signal_on`.
    pub(crate) fn look_now(&mut self, pass_signal_on: impl FnOnce()) {
        self.refresh();
        let mut stall = self.take_stall();
        // The ranks may have had the signal already, so the stacks of a stall are the better ones.
        if stall.stacks.is_none() {
            self.take_stacks();
            stall.stacks = Some(Instant::now());
        }
        if self.ranks.iter().any(|rank| rank.stall().is_some()) && !stall.is_signalled {
            flight::wait_for(stall.dumps.get_or_insert_with(|| self.ask_for_dumps()));
        }
        stall.is_signalled = true;
        self.stall = Some(stall);
        pass_signal_on();
        self.read_hardware();
    }

    pub(crate) fn end(&mut self, has_failed: bool) {
        flight::remove_pipes(&self.launch.run_id, Duration::ZERO);
        self.refresh();
        for dump in self.ranks.iter().flat_map(|rank| &rank.clues.flight_dump) {
            let name = dump.file_name().unwrap_or_default().to_string_lossy();
            match has_failed || !name.starts_with(&self.launch.dump_prefix) {
                true => flight::remove_if_empty(dump),
                false => remove([dump]),
            }
        }
        if has_failed {
            self.save_clues();
            // The driver may be what is stuck, so all else was saved first.
            self.read_hardware();
            self.save_clues();
        } else {
            self.forget_stall();
            self.ranks.iter().for_each(Subject::discard);
        }
    }

    /// Reads the ranks' tables. Returns whether one has begun, ended or named a GPU.
    fn refresh(&mut self) -> bool {
        let mut has_news = self.find_new_ranks();
        let mut dead = Vec::new();
        for rank in self.ranks.iter_mut().filter(|rank| rank.may_change()) {
            let before = (rank.is_alive(), rank.gpus());
            rank.refresh();
            has_news |= (rank.is_alive(), rank.gpus()) != before;
            dead.extend(Some(rank).filter(|it| it.recording.moment.liveness == Liveness::Dead));
        }
        // Asked last, since the kernel counts a kill before its victim ends.
        let has_struck = self.killer.has_struck();
        for rank in dead {
            rank.clues.out_of_memory = has_struck;
        }
        has_news
    }

    fn find_new_ranks(&mut self) -> bool {
        let files = BTreeSet::from_iter(files_in(&self.launch.run_dir).unwrap_or_default());
        let new = files
            .difference(&self.known)
            .filter_map(|p| Subject::new(p));
        let new = Vec::from_iter(new.filter(|rank| self.launch.owns(&rank.recording)));
        let is_any = !new.is_empty();
        for mut rank in new {
            let is_same = |known: &&mut Subject| known.clues.process == rank.clues.process;
            match self.ranks.iter_mut().find(is_same) {
                // It has left the note of its exit, or switched its recorder on again.
                Some(known) => (known.path, known.recording) = (rank.path, rank.recording),
                None => {
                    rank.read_nics_at_start();
                    self.ranks.push(rank);
                }
            }
        }
        if self.ranks.len() > MAX_RANKS {
            self.ranks.retain(Subject::is_alive);
        }
        self.known = files;
        is_any
    }

    /// How many ranks have failed or ended.
    fn troubles(&self) -> usize {
        let is_troubled = |rank: &&Subject| !rank.is_alive() || rank.recording.has_failed();
        self.ranks.iter().filter(is_troubled).count()
    }

    /// When the last operation was posted, by any rank.
    fn posted_ns(&self) -> u64 {
        let latest = self.ranks.iter().flat_map(|rank| &rank.recording.latest);
        latest.map(|op| op.time_ns).max().unwrap_or(0)
    }

    /// The stall that is going on, or else a new one.
    fn take_stall(&mut self) -> Stall {
        self.stall.take().unwrap_or_else(|| Stall {
            noticed: Instant::now(),
            seen: Instant::now(),
            troubles: self.troubles(),
            stacks: None,
            posted_ns: self.posted_ns(),
            has_moved: false,
            dumps: None,
            saved: None,
            is_signalled: false,
        })
    }

    /// Whether the job works again. Ranks that give up after a signal or a failure also seem to.
    fn has_recovered(&self, stall: &Stall) -> bool {
        let is_whole = self.troubles() == stall.troubles && !stall.is_signalled;
        self.ranks.iter().any(Subject::is_alive) && (is_whole || stall.seen.elapsed() >= GIVING_UP)
    }

    /// Returns whether it took stacks.
    fn attend_stall(&mut self, is_long: bool) -> bool {
        let mut stall = self.take_stall();
        stall.seen = Instant::now();
        let age = stall.noticed.elapsed();
        // Once ranks fail, the others' stacks show how they give up.
        let pause = (age / 4).clamp(RETAKE.0, RETAKE.1);
        let is_due = |taken: Instant| taken.elapsed() >= pause && self.troubles() == stall.troubles;
        let is_due = !stall.is_signalled && stall.stacks.is_none_or(is_due);
        if is_due {
            self.take_stacks();
            stall.stacks = Some(Instant::now());
            // A hang can follow a checkpoint between two looks. What was taken is then out of date,
            // and is taken again once the ranks have come to rest.
            let posted_ns = self.posted_ns();
            let is_at_rest = posted_ns == stall.posted_ns;
            if is_at_rest && stall.has_moved {
                stall.dumps = None;
                remove(stall.saved.take().iter().flatten());
            }
            (stall.posted_ns, stall.has_moved) = (posted_ns, !is_at_rest);
            if let Some(dumps) = &mut stall.dumps {
                let owing = self.ranks.iter_mut().filter(|rank| rank.owes_dump);
                dumps.extend(owing.filter_map(Subject::ask_for_flight_dump));
            }
        }
        if stall.dumps.is_none() && (is_long || (age >= DUMP_AFTER && self.may_dump())) {
            stall.dumps = Some(self.ask_for_dumps());
        }
        if is_long && stall.saved.is_none() {
            stall.saved = Some(self.save_stall());
        }
        self.stall = Some(stall);
        is_due
    }

    fn forget_stall(&mut self) {
        remove(self.stall.take().and_then(|it| it.saved).iter().flatten());
    }

    fn may_dump(&mut self) -> bool {
        let (left, then) = self.allowance;
        let left = DUMPS.0.min(left + then.elapsed().div_duration_f64(DUMPS.1));
        let may = left >= 1.0;
        self.allowance = (left - f64::from(may), Instant::now());
        may
    }

    fn ask_for_dumps(&mut self) -> Vec<Asked> {
        let asked = (self.ranks.iter_mut()).filter_map(Subject::ask_for_flight_dump);
        let asked = Vec::from_iter(asked);
        self.ranks.iter().for_each(Subject::keep);
        asked
    }

    fn take_stacks(&mut self) {
        for rank in &mut self.ranks {
            rank.take_stack();
            rank.keep();
        }
    }

    fn read_hardware(&mut self) {
        for rank in &mut self.ranks {
            // PyTorch writes a dump unasked when an operation fails.
            rank.find_flight_recorder();
            rank.read_nics();
            rank.read_gpus(&mut self.gpus);
            rank.keep();
        }
        self.round = Instant::now();
    }

    /// The culprit never stalls, so nothing else would bring its record to a shared folder.
    fn save_stall(&self) -> Vec<PathBuf> {
        let _ = fs::create_dir_all(&self.launch.dir);
        let ranks = self.ranks.iter().filter(|rank| rank.is_alive());
        let files = ranks.flat_map(|rank| {
            let stem = rank.examined().stem;
            let path = |extension| self.launch.dir.join(format!("{stem}-lookout.{extension}"));
            let [dump, clues] = [EXTENSION, CLUES_EXTENSION].map(path);
            let _ = Recording::load(&rank.path).map(|recording| recording.save(&dump));
            let _ = rank.clues.save(&clues, rank.recording.mode());
            [dump, clues]
        });
        files.collect()
    }

    fn save_clues(&self) {
        for rank in &self.ranks {
            let _ = rank.examined().save(&self.launch.dir);
        }
    }
}

fn remove<'a>(files: impl IntoIterator<Item = &'a PathBuf>) {
    for file in files {
        let _ = fs::remove_file(file);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_whose_file_was_gone_for_a_moment_is_followed_again() {
        let dir = tempfile::tempdir().unwrap();
        let launch = Launch::new(dir.path().into(), dir.path().join("out"), "");
        let mut recording = Recording::default();
        recording.moment.liveness = Liveness::Running;
        recording.settings = vec![("FABTRACE_RUN_ID".into(), launch.run_id.clone())];
        let (mut watch, path) = (Watch::new(launch), dir.path().join("rank.ftrec"));
        recording.save(&path).unwrap();
        watch.refresh();

        // It goes and comes back between two listings of the folder.
        fs::remove_file(&path).unwrap();
        watch.ranks[0].refresh();
        assert!(!watch.ranks[0].is_alive());
        recording.save(&path).unwrap();
        watch.refresh();
        assert!(watch.ranks[0].is_alive());
    }
}
