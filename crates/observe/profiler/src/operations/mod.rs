//! The open operations of one communicator, from `op_start` to `op_complete`.
//!
//! An operation is completed in the callback that ends its last child, if it can have no more.
//! One that might have more, or none at all, is completed by [`Operations::tick`] after a quiet
//! while, and never while anything launched before it or with it is under way.

mod launch;

use fabtrace_dispatch::Emitter;
use fabtrace_sink::Text;
use fabtrace_sink::event::{Func, KernelChannel, OpComplete, OpStart, Outcome, Sign, StepState};

use crate::id::{Id, Tag};
use crate::operation::{Network, Operation};
use crate::report::{Communicator, Task};
use crate::skew::Channels;
use crate::table::Table;

const MAX_OPEN: usize = 1 << 14;
/// Peers beyond this many get no P2p sequence numbers.
const MAX_PEERS: u32 = 1 << 20;
/// How many quiet ticks show that no child is coming.
const PATIENCE: u8 = 3;
/// The same, for a function that has had proxy operations before.
const LONG_PATIENCE: u8 = 20;

#[derive(Debug)]
pub(crate) struct Operations {
    home: Id,
    comm: Communicator,
    kernel_events: bool,
    open: Table<Operation>,
    /// How many sends and receives each peer has had.
    p2p_counts: Vec<[u64; 2]>,

    /// NCCL starts all operations of a launch, then stops them all.
    launching: bool,
    launch: u64,
    launch_follows: u32,
    launch_gives_sign: bool,
    /// The latest launch with an operation that is over.
    ran_launch: u64,
    /// When the last proxy operation of any operation ended.
    proxy_end_ns: u64,
    /// A bit for each function that has had a proxy operation.
    networked: u32,
    /// A kernel channel has been reported.
    has_channels: bool,
    /// For how many more ticks the first may yet come, once data has moved without it.
    channel_grace: u8,
    /// An operation was seen to have no child.
    childless: bool,
    /// The channels that a send to self has skewed, for the operations that follow it.
    skewed: Channels,
    /// The channels that were caught giving wrong times, for every operation.
    caught: Channels,
    unfinished: u64,
}

impl Operations {
    pub(crate) fn new(home: Id, comm: Communicator, kernel_events: bool, latest: u32) -> Self {
        Self {
            home,
            comm,
            kernel_events,
            open: Table::new(MAX_OPEN, latest),
            p2p_counts: vec![[0; 2]; comm.ranks.min(MAX_PEERS) as usize],
            launching: false,
            launch: 0,
            launch_follows: 0,
            launch_gives_sign: false,
            ran_launch: 0,
            proxy_end_ns: 0,
            networked: 0,
            has_channels: false,
            channel_grace: PATIENCE * u8::from(comm.nccl.reports_channels_late()),
            childless: false,
            skewed: Channels::default(),
            caught: Channels::default(),
            unfinished: 0,
        }
    }

    pub(crate) fn latest(&self) -> u32 {
        self.open.latest()
    }

    pub(crate) fn start(&mut self, out: &mut Emitter, parent: Id, task: &Task<'_>) -> Id {
        if let Some((serial, old)) = self.open.make_room(|op| op.active_ns != 0) {
            let never_had_children = self.networked == 0 && !self.kernel_events;
            let ended = never_had_children && !self.holds_up(&old);
            self.complete(out, serial, &old, ended);
        }
        if !self.launching {
            self.launching = true;
            self.launch += 1;
            self.launch_follows = self.open.latest();
            self.launch_gives_sign = false;
        }
        let op = Operation {
            seq: task.seq.unwrap_or_else(|| self.next_p2p(task)),
            launch: self.launch,
            after: self.launch_follows,
            skewed: self.skewed,
            graph: parent.tag() == Tag::Captured,
            start_ns: out.now_ns(),
            ..Operation::new(task, &self.comm, self.kernel_events)
        };
        self.launch_gives_sign |= self.gives_sign(&op);
        if op.network == Network::Never {
            self.skewed
                .insert_first(self.comm.nccl.skewed_by_send_to_self(task.channels));
        }
        let (seq, bytes) = (op.seq, op.bytes);
        let id = self.home.with(Tag::Op, self.open.insert(op));
        out.emit(|| OpStart {
            op: id.bits(),
            parent: parent.as_span(),
            comm: self.comm.id,
            rank: self.comm.rank,
            func: task.func,
            seq,
            count: task.count,
            bytes,
            peer: task.peer,
            channels: task.channels,
            graph: parent.tag() == Tag::Captured,
            datatype: Text::new(task.datatype),
            algorithm: Text::new(task.algorithm),
            protocol: Text::new(task.protocol),
            launch: self.launch,
            numbered: self.kernel_events || parent.tag() != Tag::Captured,
        });
        id
    }

    /// Adds a Broadcast that NCCL has enqueued without saying so.
    pub(crate) fn hidden_broadcast(&mut self, out: &mut Emitter, task: &Task<'_>) {
        self.skewed.insert_first(u8::MAX);
        let id = self.start(out, Id::NONE, task);
        self.enqueued(out, id);
    }

    pub(crate) fn enqueued(&mut self, out: &mut Emitter, id: Id) {
        let ends_launch = std::mem::take(&mut self.launching);
        // Inside one host operations come too fast to keep each one open for a while in vain.
        let is_local = self.comm.nodes == 1 && self.childless && self.networked == 0;
        let shows_nothing = is_local && !self.kernel_events;
        if ends_launch && !shows_nothing {
            self.launched(out);
        }
        let Some(op) = self.get(id) else { return };
        op.enqueued = true;
        if op.children() == 0 {
            op.end_ns = out.now_ns();
        }
        if shows_nothing {
            self.finish(out, id.serial());
        }
    }

    /// Counts a proxy operation, and returns whether NCCL will report its end.
    pub(crate) fn proxy_op_started(&mut self, id: Id) -> bool {
        let Some(op) = self.get(id) else {
            // Its operation is another process's, or we gave up on it too soon.
            if id.serial_at(self.home).is_some() {
                self.networked = u32::MAX;
            }
            return true;
        };
        if op.network == Network::Hidden {
            return false;
        }
        op.proxy_ops.start();
        op.quiet_ticks = 0;
        self.networked |= bit(op.func);
        true
    }

    pub(crate) fn proxy_op_in_progress(&mut self, out: &mut Emitter, id: Id) {
        if let Some(op) = self.get(id).filter(|op| op.active_ns == 0) {
            op.became_active(out.now_ns());
        }
    }

    pub(crate) fn proxy_op_ended(&mut self, out: &mut Emitter, id: Id, outcome: Outcome) {
        let Some(op) = self.get(id) else { return };
        op.proxy_ops.end();
        op.lost_child |= outcome != Outcome::Ok;
        if op.proxy_ops.open == 0 {
            op.end_ns = out.now_ns();
            self.proxy_end_ns = op.end_ns;
            self.give_up_on_channels(id);
            self.finish_if_over(out, id);
        }
    }

    /// Times the wait for the first data to send, less what the network or an earlier launch took.
    pub(crate) fn first_step(&mut self, out: &mut Emitter, id: Id, state: StepState) {
        let Some(op) = self.get(id).filter(|op| op.gpu_wait_ns.is_none()) else {
            return;
        };
        match state {
            StepState::RecvGpuWait if !op.sends_first => op.fed_ns = out.now_ns(),
            StepState::SendPeerWait => {
                let sends_first = op.sends_first;
                let (after, ready_ns) = (op.after, op.start_ns.max(op.active_ns).max(op.fed_ns));
                let wait_ns = match self.open.get_mut(after) {
                    Some(earlier) if earlier.proxy_ops.open > 0 => 0,
                    _ => out.now_ns().saturating_sub(ready_ns.max(self.proxy_end_ns)),
                };
                if let Some(op) = self.get(id) {
                    op.gpu_wait_ns = Some(wait_ns);
                }
                if sends_first {
                    let now_ns = out.now_ns();
                    self.began(out, id, now_ns, Sign::FirstSend);
                }
            }
            _ => {}
        }
    }

    /// Counts a kernel channel, and returns whether its times can be its own.
    pub(crate) fn kernel_started(&mut self, out: &mut Emitter, id: Id, channel: u8) -> bool {
        self.has_channels = true;
        let (skewed, is_caught) = (self.skewed, self.caught.contains(channel));
        let Some(op) = self.get(id) else {
            return !is_caught && !skewed.contains(channel);
        };
        op.quiet_ticks = 0;
        if is_caught || op.skewed.contains(channel) {
            op.skewed_kernels = op.skewed_kernels.saturating_add(1);
            self.finish_if_over(out, id);
            return false;
        }
        op.kernels.start();
        true
    }

    /// Takes a kernel channel back if it ended too early to be the operation's own, and returns
    /// whether it did. This catches skew that began while NCCL was asked for nothing.
    pub(crate) fn disown_kernel(&mut self, out: &mut Emitter, id: Id, run: &KernelChannel) -> bool {
        let is_too_early =
            |op: &&mut Operation| op.kernel_follows_start() && run.end_ns < op.start_ns;
        let Some(op) = self.get(id).filter(is_too_early) else {
            return false;
        };
        op.kernels.end();
        op.kernels.started = op.kernels.started.saturating_sub(1);
        op.skewed_kernels = op.skewed_kernels.saturating_add(1);
        self.caught.insert(run.channel);
        self.finish_if_over(out, id);
        true
    }

    pub(crate) fn kernel_ended(&mut self, out: &mut Emitter, id: Id, run: &KernelChannel) {
        let Some(op) = self.get(id) else { return };
        op.kernels.end();
        op.lost_child |= run.outcome != Outcome::Ok;
        op.became_active(run.start_ns);
        op.end_ns = op.end_ns.max(run.end_ns);
        self.finish_if_over(out, id);
    }

    /// Completes the operations that only doubt has kept open for long enough.
    pub(crate) fn tick(&mut self, out: &mut Emitter) {
        self.spend_channel_grace(out, 1);
        for serial in self.in_doubt() {
            let (networked, ran_launch) = (self.networked, self.ran_launch);
            let Some(op) = self.open.get_mut(serial) else {
                continue;
            };
            let is_settled = op.network == Network::Never || op.launch < ran_launch;
            let may_get_more = !is_settled && (op.children() > 0 || networked & bit(op.func) != 0);
            op.quiet_ticks += 1;
            if op.quiet_ticks
                >= if may_get_more {
                    LONG_PATIENCE
                } else {
                    PATIENCE
                }
            {
                self.finish(out, serial);
            }
        }
    }

    /// Completes the operations that only doubt has kept open, since no child can come any more.
    pub(crate) fn settle(&mut self, out: &mut Emitter) {
        self.spend_channel_grace(out, u8::MAX);
        for serial in self.in_doubt() {
            self.finish(out, serial);
        }
    }

    /// Ends every operation as unfinished, and returns how many ever were.
    pub(crate) fn abandon(&mut self, out: &mut Emitter) -> u64 {
        let rest: Vec<_> = self.open.entries().map(|(serial, _)| serial).collect();
        for serial in rest {
            if let Some(op) = self.open.remove(serial) {
                self.complete(out, serial, &op, false);
            }
        }
        std::mem::take(&mut self.unfinished)
    }

    /// The operations that were launched before all that are known to be under way.
    fn in_doubt(&self) -> Vec<u32> {
        if self.open.is_empty() {
            return Vec::new();
        }
        let under_way = self.open.entries().filter(|(_, op)| self.holds_up(op));
        let first = under_way.map(|(_, op)| op.launch).min().unwrap_or(u64::MAX);
        let earlier = self.open.entries().filter(|(_, op)| op.launch < first);
        earlier.map(|(serial, _)| serial).collect()
    }

    fn holds_up(&self, op: &Operation) -> bool {
        // Symmetric-memory kernels report no channels: only a later launch shows that they ran.
        let awaits_child = op.awaits_child() && op.launch >= self.ran_launch;
        !op.enqueued || op.has_open_children() || awaits_child
    }

    fn get(&mut self, id: Id) -> Option<&mut Operation> {
        self.open.get_mut(id.serial_at(self.home)?)
    }

    fn next_p2p(&mut self, task: &Task<'_>) -> u64 {
        let peer = usize::try_from(task.peer).unwrap_or(usize::MAX);
        self.p2p_counts.get_mut(peer).map_or(0, |counts| {
            let count = &mut counts[usize::from(task.func == Func::Recv)];
            *count += 1;
            *count - 1
        })
    }

    /// A kernel begins before its data moves. So where the data has moved and no channel was ever
    /// reported, none is coming.
    fn give_up_on_channels(&mut self, id: Id) {
        if !self.has_channels
            && self.channel_grace == 0
            && let Some(op) = self.get(id)
        {
            op.kernels_due = 0;
        }
    }

    /// Counts down the wait for a first kernel channel, and at its end lets operations go without.
    fn spend_channel_grace(&mut self, out: &mut Emitter, ticks: u8) {
        if self.has_channels || self.channel_grace == 0 || self.proxy_end_ns == 0 {
            return;
        }
        self.channel_grace = self.channel_grace.saturating_sub(ticks);
        if self.channel_grace > 0 {
            return;
        }
        let has_moved = |op: &Operation| op.proxy_ops.started > 0 && op.proxy_ops.open == 0;
        let moved = self.open.entries().filter(|(_, op)| has_moved(op));
        for id in Vec::from_iter(moved.map(|(serial, _)| self.home.with(Tag::Op, serial))) {
            self.give_up_on_channels(id);
            self.finish_if_over(out, id);
        }
    }

    fn finish_if_over(&mut self, out: &mut Emitter, id: Id) {
        if let Some(op) = self.get(id).filter(|op| op.is_over()) {
            let ran = if op.lost_child { 0 } else { op.launch };
            self.ran_launch = self.ran_launch.max(ran);
            self.finish(out, id.serial());
        }
    }

    fn finish(&mut self, out: &mut Emitter, serial: u32) {
        if let Some(op) = self.open.remove(serial) {
            self.complete(out, serial, &op, true);
        }
    }

    fn complete(&mut self, out: &mut Emitter, serial: u32, op: &Operation, ended: bool) {
        let ended = ended && !op.lost_child;
        self.unfinished += u64::from(!ended);
        self.childless |= ended && op.children() == 0 && op.network != Network::Never;
        // A kernel is launched just before NCCL reports its operations, and may be quicker.
        let active_ns = op.active_ns.max(op.start_ns);
        let end_ns = if ended { op.end_ns } else { out.now_ns() };
        out.emit(|| OpComplete {
            op: self.home.with(Tag::Op, serial).bits(),
            comm: self.comm.id,
            rank: self.comm.rank,
            ranks: self.comm.ranks,
            func: op.func,
            seq: op.seq,
            bytes: op.bytes,
            start_ns: op.start_ns,
            active_ns,
            end_ns: end_ns.max(active_ns),
            children: op.children(),
            gpu_wait_ns: op.gpu_wait_ns.unwrap_or(0),
            outcome: if ended {
                Outcome::Ok
            } else {
                Outcome::Unfinished
            },
        });
    }
}

fn bit(func: Func) -> u32 {
    1 << func as u32
}
