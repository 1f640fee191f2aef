//! Finds the tracker that a report belongs to, or answers it without one.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once, OnceLock};

use fabtrace_dispatch::{Emitter, Hub};
use fabtrace_guest::lock;
use fabtrace_sink::Kind;
use fabtrace_sink::event::{Direction, SpanKind};
use nccl_abi::profiler::Handle;

use crate::id::{Id, MAX_SERIAL, SLOTS, Tag};
use crate::mask::{self, overlap};
use crate::report::{Call, Communicator, ProxyOp, Start, State, Transfer, What};
use crate::steps::Steps;
use crate::tracker::{Serials, Tracker};

/// The slot for the sends that this process's proxies make for other processes, under PXN.
const GUESTS: usize = 0;

/// Each has cache lines of its own, since each communicator has threads of its own.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Slot(Mutex<Place>);

#[derive(Debug, Default)]
struct Place {
    /// What `init` returned for its tracker.
    context: Id,
    tracker: Option<Box<Tracker>>,
    latest: Serials,
}

#[derive(Debug, Default)]
struct Registry {
    /// NCCL's mask, by each slot that is in use. A process may hold several copies of NCCL.
    masks: BTreeMap<usize, &'static AtomicI32>,
    contexts: u32,
}

/// The profiler of one process. Any thread may call any method, with any handle.
#[derive(Debug)]
pub struct Profiler {
    hub: Arc<Hub>,
    pid: u32,
    /// Settled at the first communicator, unless the user has chosen.
    kernel_events: OnceLock<bool>,
    /// Whether some communicator's NCCL may report a Broadcast only as a call.
    hides_broadcasts: AtomicBool,
    slots: Box<[Slot; SLOTS]>,
    /// Taken before any slot.
    registry: Mutex<Registry>,
}

impl Profiler {
    /// A profiler that emits on `hub`, for the process `pid`.
    pub fn new(hub: &Arc<Hub>, pid: u32, kernel_events: Option<bool>) -> Self {
        let slots: Box<[Slot]> = (0..SLOTS).map(|_| Slot::default()).collect();
        Self {
            hub: Arc::clone(hub),
            pid,
            kernel_events: kernel_events.map(OnceLock::from).unwrap_or_default(),
            hides_broadcasts: AtomicBool::new(false),
            slots: slots.try_into().expect("there are `SLOTS` of them"),
            registry: Mutex::default(),
        }
    }

    /// Starts to follow a communicator, and keeps `mask` in step with the sinks until it closes.
    /// Returns its context, which is never 0.
    pub fn open(&self, comm: Communicator, mask: &'static AtomicI32) -> Handle {
        self.kernel_events.get_or_init(|| {
            comm.nccl.has_safe_kernel_events() && mask::follows_operations(self.hub.interest())
        });
        (self.hides_broadcasts).fetch_or(comm.nccl.may_hide_broadcasts(), Relaxed);
        let mut registry = lock(&self.registry);
        registry.contexts = registry.contexts % MAX_SERIAL + 1;
        let free = (GUESTS + 1..SLOTS).find(|slot| !registry.masks.contains_key(slot));
        let home = Id::home(self.pid, free.unwrap_or(GUESTS));
        let context = home.with(Tag::Context, registry.contexts);
        if let Some(slot) = free {
            registry.masks.insert(slot, mask);
            let mut place = lock(&self.slots[slot].0);
            place.context = context;
            place.tracker = Some(self.new_tracker(slot, Some(comm), place.latest));
            mask.store(self.mask(), Relaxed);
        } else {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                let most = SLOTS - 1;
                tracing::warn!("over {most} communicators are open; further ones are not profiled");
            });
        }
        context.into()
    }

    /// Stops following a communicator. What is still open ends as unfinished.
    pub fn close(&self, context: Handle) {
        let (context, mut registry) = (Id::from(context), lock(&self.registry));
        if self.in_context(context, |_| ()).is_none() {
            return;
        }
        registry.masks.remove(&context.slot());
        self.vacate(context.slot());
        if registry.masks.is_empty() {
            self.vacate(GUESTS);
        }
    }

    /// Starts an event, and returns its handle; 0 if we need hear no more of it.
    #[inline(always)]
    pub fn start(&self, context: Handle, start: Start<'_>) -> Handle {
        let (context, parent) = (Id::from(context), Id::from(start.parent));
        let id = match start.what {
            What::Call(call) => self.call(context, parent, &call),
            What::Task(task) => self.in_context(context, |tracker| tracker.task(parent, &task)),
            What::ProxyOp(proxy_op) => Some(self.proxy_op(context, parent, &proxy_op)),
            What::Step(step) => self.step(parent, step),
            What::Transfer(transfer) => self.transfer(context, parent, transfer),
            What::Kernel { channel, gpu_ns } => {
                let op = operation(parent, self.pid);
                self.in_context(context, |tracker| tracker.kernel(op, channel, gpu_ns))
            }
        };
        id.unwrap_or_default().into()
    }

    /// Takes news of an event.
    #[inline(always)]
    pub fn state(&self, handle: Handle, news: State) {
        let id = Id::from(handle);
        let matters = match (id.tag(), news) {
            (Tag::BareSend | Tag::BareRecv, State::Step(state, _)) => Steps::counts(state),
            (tag, _) => tag == Tag::Span,
        };
        if matters {
            self.at_home(id, |tracker| tracker.state(id, news));
        }
    }

    /// Stops an event. For an operation that means only that it was enqueued.
    #[inline(always)]
    pub fn stop(&self, handle: Handle) {
        let id = Id::from(handle);
        if id.tag() != Tag::BareRecv {
            self.at_home(id, |tracker| tracker.stop(id));
        }
    }

    /// Follows the sinks with NCCL's mask, and completes the operations that have shown by their
    /// silence that no child is coming. Call it about every 50 ms.
    pub fn tick(&self) {
        let registry = lock(&self.registry);
        for mask in registry.masks.values() {
            // NCCL reads it for each operation, so leave its cache line alone if we can.
            if mask.load(Relaxed) != self.mask() {
                mask.store(self.mask(), Relaxed);
            }
        }
        self.each_tracker(&registry, Tracker::tick);
    }

    /// Ends all that is open as unfinished, because the process is exiting.
    pub fn exit(&self) {
        self.each_tracker(&lock(&self.registry), Tracker::abandon);
    }

    fn call(&self, context: Id, parent: Id, call: &Call<'_>) -> Option<Id> {
        let wanted = self.hub.interest();
        let finds_broadcasts =
            self.hides_broadcasts.load(Relaxed) && mask::follows_operations(wanted);
        let is_watched = (wanted.contains(Kind::CallStall) || finds_broadcasts) && !call.captured;
        // Only the communicator that was called first in a group hears of the group's end.
        if is_watched
            && matches!(call.kind, SpanKind::CollApi | SpanKind::P2pApi)
            && parent.serial_at(context.with(Tag::None, 0)).is_some()
        {
            self.in_context(context, |tracker| tracker.enter_call(call));
        }
        if wanted.contains(Kind::CallStart) {
            self.in_context(context, |tracker| tracker.call(parent, call))
        } else if is_watched && call.kind == SpanKind::GroupApi || call.kind == SpanKind::Group {
            // NCCL 2.27 reports no operation of a group that has no handle.
            Some(context.with(Tag::BareGroup, 0))
        } else {
            call.captured.then(|| context.with(Tag::Captured, 0))
        }
    }

    fn proxy_op(&self, context: Id, parent: Id, proxy_op: &ProxyOp) -> Id {
        let op = operation(parent, proxy_op.pid);
        let start = |tracker: &mut Tracker| tracker.proxy_op(op, proxy_op);
        let own = (proxy_op.pid == self.pid).then(|| self.in_context(context, start));
        own.flatten().unwrap_or_else(|| self.as_guest(start))
    }

    /// Under PXN a step's context is another process's, so only its parent can be trusted.
    #[inline(always)]
    fn step(&self, parent: Id, step: u32) -> Option<Id> {
        let is_shown = overlap(self.hub.interest(), mask::STEPS);
        let start = |tracker: &mut Tracker| tracker.step(parent, step, is_shown);
        (parent.tag() == Tag::Span).then(|| self.at_home(parent, start))?
    }

    #[inline(always)]
    fn transfer(&self, context: Id, parent: Id, mut transfer: Transfer<'_>) -> Option<Id> {
        let mut op = Id::NONE;
        let mut id = None;
        if matches!(parent.tag(), Tag::Span | Tag::BareSend | Tag::BareRecv) {
            id = self.at_home(parent, |tracker| {
                let direction;
                (op, direction) = tracker.origin(parent).unwrap_or_default();
                if transfer.direction == Direction::Unknown {
                    transfer.direction = direction;
                }
                tracker.transfer(parent, op, &transfer)
            });
        }
        if id.is_none() && self.hub.interest().contains(Kind::NetPluginStart) {
            let start = |tracker: &mut Tracker| tracker.transfer(Id::NONE, op, &transfer);
            let own = self.in_context(context, start);
            id = Some(own.unwrap_or_else(|| self.as_guest(start)));
        }
        if let Some(answer) = transfer.op {
            *answer = op.bits();
        }
        id
    }

    fn mask(&self) -> i32 {
        mask::mask(self.hub.interest(), self.kernel_events())
    }

    fn kernel_events(&self) -> bool {
        self.kernel_events.get() == Some(&true)
    }

    fn in_context<T>(&self, context: Id, act: impl FnOnce(&mut Tracker) -> T) -> Option<T> {
        let mut place = lock(&self.slots[context.slot()].0);
        let is_current = context.tag() == Tag::Context && place.context == context;
        let tracker = place.tracker.as_mut().filter(|_| is_current)?;
        Some(act(tracker.advance()))
    }

    /// Acts on the tracker that made `id`, if it is in this process.
    fn at_home<T>(&self, id: Id, act: impl FnOnce(&mut Tracker) -> T) -> Option<T> {
        if !id.is_from(self.pid) {
            return None;
        }
        let mut place = lock(&self.slots[id.slot()].0);
        Some(act(place.tracker.as_mut()?.advance()))
    }

    fn as_guest<T>(&self, act: impl FnOnce(&mut Tracker) -> T) -> T {
        let place = &mut *lock(&self.slots[GUESTS].0);
        let new = || self.new_tracker(GUESTS, None, place.latest);
        act(place.tracker.get_or_insert_with(new).advance())
    }

    fn each_tracker(&self, registry: &Registry, act: fn(&mut Tracker)) {
        for &slot in registry.masks.keys().chain([&GUESTS]) {
            if let Some(tracker) = &mut lock(&self.slots[slot].0).tracker {
                act(tracker.advance());
            }
        }
    }

    fn new_tracker(
        &self,
        slot: usize,
        comm: Option<Communicator>,
        latest: Serials,
    ) -> Box<Tracker> {
        let (home, out) = (Id::home(self.pid, slot), Emitter::new(&self.hub));
        Box::new(Tracker::new(home, comm, out, self.kernel_events(), latest))
    }

    fn vacate(&self, slot: usize) {
        let mut place = lock(&self.slots[slot].0);
        if let Some(mut tracker) = place.tracker.take() {
            tracker.advance();
            place.latest = tracker.close();
        }
    }
}

/// `parent`, if it names an operation of the process `pid`.
fn operation(parent: Id, pid: u32) -> Id {
    if parent.tag() == Tag::Op && parent.is_from(pid) {
        parent
    } else {
        Id::NONE
    }
}

#[cfg(test)]
mod tests;
