//! Sorts processes into jobs. A folder that is used again holds several.

use std::collections::BTreeMap;

use petgraph::unionfind::UnionFind;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Job;
use crate::Seconds;
use crate::summary::Process;

/// Processes that are known to belong together.
#[derive(Debug, Default)]
struct Group {
    processes: Vec<Process>,
    comms: FxHashSet<u64>,
    seats: FxHashSet<(u64, i32)>,
    ranks: FxHashSet<i32>,
    started: Seconds,
    alive: Seconds,
}

impl Group {
    fn add(&mut self, process: Process) {
        if self.processes.is_empty() {
            self.started = process.started;
        }
        self.started = self.started.min(process.started);
        self.alive = self.alive.max(process.alive);
        self.ranks.extend(process.rank);
        for member in &process.members {
            self.comms.insert(member.comm);
            self.seats.insert((member.comm, member.rank));
        }
        self.processes.push(process);
    }

    /// Ranks that talk only over NVLink have no connections. They are of this job if they share
    /// a communicator with it, or ran at the same time under the same launcher.
    fn admits(&self, other: &Self) -> bool {
        if !self.comms.is_disjoint(&other.comms) {
            return self.seats.is_disjoint(&other.seats);
        }
        let [ours, theirs] = [self, other].map(|group| &group.processes[0].job);
        let ranked = !self.ranks.is_empty() && !other.ranks.is_empty();
        let together = self.started <= other.alive && other.started <= self.alive;
        ours == theirs && ranked && together && self.ranks.is_disjoint(&other.ranks)
    }
}

/// The jobs of these processes, the latest first.
pub(crate) fn split(processes: Vec<Process>) -> Vec<Job> {
    // Whatever one user's files claim, they say nothing of another's job.
    let mut by_user = BTreeMap::<_, Vec<Process>>::new();
    for process in processes {
        by_user.entry(process.place.user).or_default().push(process);
    }
    let mut jobs = Vec::from_iter(by_user.into_values().flat_map(jobs_of_user));
    // A launcher's helper may load the plugin and do nothing else.
    let has_worked =
        |job: &Group| (job.processes.iter()).any(|p| !p.ends.is_empty() || !p.members.is_empty());
    jobs.sort_by(|a, b| (has_worked(b).cmp(&has_worked(a))).then(b.started.total_cmp(&a.started)));
    let jobs = jobs.into_iter().map(|mut job| {
        job.processes.sort_by_key(|p| (p.rank, p.pid, p.id));
        Job::new(job.processes)
    });
    jobs.collect()
}

/// Communicators are the surer sign, so whole jobs are compared by their ranks, and not single processes.
fn jobs_of_user(processes: Vec<Process>) -> Vec<Group> {
    let shares =
        |job: &Group, group: &Group| !job.comms.is_disjoint(&group.comms) && job.admits(group);
    let jobs = merge(connected(processes), shares);
    merge(merge(jobs, shares), Group::admits)
}

/// Adds each group to the latest one before it that it belongs to.
fn merge(groups: Vec<Group>, belongs: impl Fn(&Group, &Group) -> bool) -> Vec<Group> {
    let mut jobs: Vec<Group> = Vec::new();
    for group in groups {
        match jobs.iter().rposition(|job| belongs(job, &group)) {
            Some(at) => group.processes.into_iter().for_each(|p| jobs[at].add(p)),
            None => jobs.push(group),
        }
    }
    jobs
}

/// The groups that connections join, oldest first. A shared peer joins them even if it is missing.
fn connected(processes: Vec<Process>) -> Vec<Group> {
    let mut sets = UnionFind::<usize>::new(processes.len());
    let mut first_to_know: FxHashMap<u64, usize> =
        processes.iter().map(|p| p.id).zip(0..).collect();
    for (at, process) in processes.iter().enumerate() {
        for peer in process.peers() {
            sets.union(at, *first_to_know.entry(peer.id).or_insert(at));
        }
    }
    let mut groups = FxHashMap::<usize, Group>::default();
    for (at, process) in processes.into_iter().enumerate() {
        groups.entry(sets.find(at)).or_default().add(process);
    }
    let mut groups: Vec<Group> = groups.into_values().collect();
    groups.sort_by(|a, b| a.started.total_cmp(&b.started));
    groups
}
