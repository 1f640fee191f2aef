//! The Broadcasts that some releases of NCCL report only as calls.
//!
//! A rank can wait in one for ever, so each becomes an operation, with no children and no known end.

use std::collections::VecDeque;

use fabtrace_sink::event::Func;

use crate::Release;
use crate::report::{Call, Task};

/// Those that have been called and are not yet operations.
#[derive(Debug)]
pub(crate) struct HiddenBroadcasts {
    /// None where NCCL reports them.
    due: Option<VecDeque<Task<'static>>>,
    called: u64,
}

impl HiddenBroadcasts {
    pub(crate) fn new(release: Release) -> Self {
        Self {
            due: release.may_hide_broadcasts().then(VecDeque::new),
            called: 0,
        }
    }

    pub(crate) fn called(&mut self, call: &Call<'_>) {
        let Some(due) = &mut self.due else { return };
        let elements = Task {
            count: call.count,
            datatype: call.datatype,
            ..Task::default()
        };
        // Where NCCL reports a Broadcast, it counts bytes.
        due.push_back(Task {
            func: Func::Broadcast,
            seq: Some(self.called),
            count: elements.bytes(),
            datatype: "ncclInt8",
            peer: call.root,
            ..Task::default()
        });
        self.called += 1;
    }

    /// NCCL has reported one after all, and so will report the rest.
    pub(crate) fn seen(&mut self) {
        self.due = None;
    }

    /// Takes the oldest.
    pub(crate) fn take(&mut self) -> Option<Task<'static>> {
        self.due.as_mut()?.pop_front()
    }
}
