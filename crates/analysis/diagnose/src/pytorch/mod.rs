//! PyTorch's words for a job: the names of its groups, and the shapes and lines of its calls.

mod dump;
mod pairing;
mod pickle;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use fabtrace_clues::Stack;

use self::dump::Entry;
use self::pairing::Pair;
use crate::job::{Job, Who};
use crate::{Finding, words};

/// A dump takes long to read, so in a larger job only those of the ranks in a finding are.
const READ_ALL_UP_TO: usize = 16;
/// How many tensors of a call are spelled out.
const TENSORS: usize = 3;

/// One call of `torch.distributed`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Call {
    pub(crate) stack: Stack,
    /// `float32[8, 4096]`.
    pub(crate) tensors: String,
}

/// The files that may be Flight Recorder dumps, by rank.
#[derive(Debug, Default)]
pub(crate) struct Dumps(BTreeMap<i32, Vec<(PathBuf, Origin)>>);

/// Whether a file that turns out to be no dump is worth a note.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Named,
    InFolder,
}

impl Dumps {
    /// Takes the file if its name ends in a rank, as PyTorch's do.
    pub(crate) fn offer(&mut self, path: &Path, origin: Origin) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let mut stems = [".json", ".pkl", ".pickle"].iter();
        let stem = stems
            .find_map(|end| name.strip_suffix(end))
            .unwrap_or(&name);
        let prefix = stem.trim_end_matches(|c: char| c.is_ascii_digit());
        let is_likely =
            origin == Origin::Named || ["rank", "trace"].iter().any(|w| name.contains(w));
        let rank = stem[prefix.len()..].parse().ok();
        let rank = rank.filter(|_| is_likely && path.is_file());
        if let Some(rank) = rank {
            let files = self.0.entry(rank).or_default();
            files.push((path.to_owned(), origin));
        }
        rank.is_some()
    }

    /// Gives the job the calls and group names that bear on `findings`. Returns whether there were
    /// any, and adds to `notes` what could not be used.
    pub(crate) fn apply(
        &self,
        job: &mut Job,
        findings: &[Finding],
        notes: &mut Vec<String>,
    ) -> bool {
        let cited = findings.iter().flat_map(|finding| &finding.cited);
        let mut wanted = BTreeSet::from_iter(cited.flat_map(|it| &it.ops).map(|&(who, _)| who));
        if job.processes.len() <= READ_ALL_UP_TO && !findings.is_empty() {
            wanted.extend(0..job.processes.len());
        }
        let mut is_any = false;
        for who in wanted {
            let files = job[who].rank.and_then(|rank| self.0.get(&rank));
            // Several jobs may share a folder.
            let own = job[who].clues.flight_dump.clone();
            let own = own.as_deref().and_then(Path::file_stem);
            let files = files.into_iter().flatten().filter(|(path, origin)| {
                *origin == Origin::Named || own.is_none_or(|own| path.file_stem() == Some(own))
            });
            for (path, origin) in files {
                let is_worth_a_note =
                    *origin == Origin::Named || path.to_string_lossy().contains("trace_");
                let why = match dump::read(path).map(|entries| adopt(job, who, &entries)) {
                    Ok(true) => {
                        is_any = true;
                        continue;
                    }
                    Ok(false) if *origin == Origin::Named => {
                        "its calls are not that rank's latest operations".to_owned()
                    }
                    Err(error) if is_worth_a_note => error.to_string(),
                    _ => continue,
                };
                notes.push(format!("{} was passed over: {why}.", path.display()));
            }
        }
        job.name_comms();
        is_any
    }
}

/// Returns whether any entry is of this process.
fn adopt(job: &mut Job, who: Who, entries: &[Entry]) -> bool {
    let pairs = pairing::pair(&job[who], entries);
    let calls = Vec::from_iter(pairs.iter().map(|it| (it.op.id, call(it.entry))));
    // The latest pairs are the surest.
    let names = BTreeMap::from_iter(pairs.iter().rev().filter_map(group_name));
    let process = &mut job.processes[who];
    for member in &mut process.members {
        if let Some(name) = names.get(&member.comm) {
            member.group.clone_from(name);
        }
    }
    let is_any = !calls.is_empty();
    for (op, call) in calls {
        // JSON from PyTorch has no frames, and must not displace a pickle that has.
        if process
            .calls
            .get(&op)
            .is_none_or(|it| it.stack.0.is_empty())
        {
            process.calls.insert(op, call);
        }
    }
    is_any
}

fn group_name(pair: &Pair<'_>) -> Option<(u64, String)> {
    let (_, description) = &pair.entry.process_group;
    let is_named = !["", "undefined"].contains(&description.as_str());
    is_named.then(|| (pair.comm, description.clone()))
}

fn call(entry: &Entry) -> Call {
    let tensors = std::iter::zip(&entry.input_dtypes, &entry.input_sizes);
    let tensors = tensors.map(|(name, shape)| format!("{}{shape:?}", pairing::datatype(name).0));
    Call {
        stack: entry.stack(),
        tensors: match entry.input_sizes.len() {
            ..=TENSORS => words::list(tensors),
            count => words::count(count, "tensor"),
        },
    }
}
