//! Where the operations of a finding were called.

use fabtrace_clues::Frame;
use serde::Serialize;

use crate::job::{Job, Seat, Who};
use crate::pytorch::Call;
use crate::summary::Op;
use crate::{Finding, words};

/// Of ranks that did alike, this many are asked, since PyTorch leaves no dump for some.
const ASKED: usize = 4;

/// An operation that a finding is about, as some ranks posted it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Cited {
    /// `AllReduce #6`.
    name: String,
    /// Each rank's own id for it.
    pub(crate) ops: Vec<(Who, u64)>,
}

/// Where some ranks called an operation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct CallSite {
    /// The operation.
    pub operation: String,
    /// The ranks.
    pub ranks: Vec<i32>,
    /// The datatypes and shapes of what they passed.
    pub tensors: String,
    /// The frames of the user's code, innermost first.
    pub stack: Vec<Frame>,
}

impl Finding {
    /// Says that it is about `op`, as these ranks posted it.
    pub(crate) fn citing<'a>(mut self, op: &Op, seats: impl IntoIterator<Item = Seat<'a>>) -> Self {
        let ops = seats.into_iter().filter_map(|seat| {
            let own = op.key().map_or(Some(op), |key| seat.member.find(key))?;
            Some((seat.who, own.id))
        });
        let (name, ops) = (op.to_string(), ops.take(ASKED).collect());
        let cited = Cited { name, ops };
        let is_known = |known: &Cited| known.ops.iter().any(|op| cited.ops.contains(op));
        if !cited.ops.is_empty() && !self.cited.iter().any(is_known) {
            self.cited.push(cited);
        }
        self
    }
}

pub(super) fn add(job: &Job, finding: &mut Finding) {
    for Cited { name, ops } in &finding.cited {
        let mut alike: Vec<(_, Vec<Who>)> = Vec::new();
        for &(who, op) in ops {
            let Some(Call { stack, tensors }) = job[who].calls.get(&op) else {
                continue;
            };
            // A backward pass has no frame of the user's.
            let mut frames = Vec::from_iter(stack.user_frames().cloned());
            frames.extend(stack.0.last().filter(|_| frames.is_empty()).cloned());
            let call = (frames, tensors.as_str());
            match alike.iter_mut().find(|(known, _)| *known == call) {
                Some((_, callers)) => callers.push(who),
                None => alike.push((call, vec![who])),
            }
        }
        for ((stack, tensors), callers) in alike {
            let names = words::capital(&job.names(callers.iter().copied()));
            let at = stack.first().map(|frame| format!(" at {frame}"));
            let (at, with) = match tensors {
                "" => (at.unwrap_or_default(), String::new()),
                _ => (at.unwrap_or_default(), format!(" with {tensors}")),
            };
            (finding.evidence).push(format!("{names} called {name}{with}{at}."));
            finding.calls.push(CallSite {
                operation: name.clone(),
                ranks: callers.iter().filter_map(|&who| job[who].rank).collect(),
                tensors: tensors.to_owned(),
                stack,
            });
        }
    }
}
