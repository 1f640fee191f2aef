//! How long data takes on each path through the network.

use fabtrace_records::AT_ONCE;
use std::collections::BTreeMap;

use crate::job::{Job, Link, Route, Who};
use crate::{Seconds, stats};

/// NCCL posts at most this many steps of a flow at once.
const SLOTS: u32 = 8;
/// How far clocks may be apart, as a multiple of the most by which anything arrived before it left.
const CLOCK_DOUBT: f64 = 4.0;

/// A process and its device.
pub(in crate::checks) type Port = (Who, u32);

/// One rail from one port to another; or, over another transport, all from one rank to another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Path {
    pub(crate) from: Port,
    pub(crate) to: Port,
    pub(crate) rail: Option<u8>,
}

/// When something left, and how long it seems to have taken.
#[derive(Debug, Clone, Copy)]
pub(super) struct Transfer {
    pub(super) left: Seconds,
    pub(super) took: Seconds,
}

/// The times in transit on one path. Each holds the offset between the two clocks.
#[derive(Debug, Default)]
pub(super) struct Transits {
    /// By the logarithm of the size.
    pub(super) classes: BTreeMap<u32, Vec<Transfer>>,
    /// The most of each time that can be that offset.
    pub(super) offset: Seconds,
    /// The quickest of anything between the two ports, and of anything the other way.
    quickest: Option<Seconds>,
    quickest_back: Option<Seconds>,
}

impl Transits {
    fn add(&mut self, bytes: u64, left: Seconds, took: Seconds) {
        if let Some(class) = bytes.checked_ilog2() {
            self.classes
                .entry(class)
                .or_default()
                .push(Transfer { left, took });
        }
    }
}

pub(super) fn all(job: &Job) -> BTreeMap<Path, Transits> {
    let mut paths = BTreeMap::new();
    job.links().for_each(|link| add_link(&mut paths, link));
    // Our own transport says more: it has rails, and the times of single messages.
    if paths.is_empty() {
        let routes = job.numbered_comms().flat_map(|comm| job.routes(comm));
        routes.for_each(|route| add_route(&mut paths, route));
    }
    if let Some(since) = job.recent.map(|recent| job.end() - recent) {
        let classes = paths.values_mut().flat_map(|it| it.classes.values_mut());
        classes.for_each(|transfers| transfers.retain(|it| it.left >= since));
    }
    let quickest = paths.values().filter_map(|transits| transits.quickest);
    let doubt = -CLOCK_DOUBT * stats::min(quickest).unwrap_or_default().min(0.0);
    for (path, transits) in &mut paths {
        // Nothing arrives before it leaves, and the answer to it is quick.
        let by_answers = transits.quickest_back.map(|back| -back);
        let most = transits.quickest.unwrap_or_default();
        // Clocks that were aligned by these very messages show no doubt.
        transits.offset = match job.skew > 0.0 && path.rail.is_some() {
            true => by_answers.unwrap_or(most).min(most),
            false => doubt.min(most),
        };
    }
    paths
}

fn add_link(paths: &mut BTreeMap<Path, Transits>, link: Link<'_>) {
    let open = link.sender.open;
    let (from, to) = ((link.from, open.dev), (link.to, open.peer_dev));
    let samples = || link.sender.transits(link.receiver);
    // An eager message waits for its receiver to poll, which it need not be doing.
    for (sample, transit) in samples().filter(|(sample, _)| !sample.eager) {
        let rail = Some(sample.rail);
        let transits = paths.entry(Path { from, to, rail }).or_default();
        transits.add(sample.bytes.into(), sample.time, transit);
    }
    let quickest = stats::min(samples().map(|(_, transit)| transit));
    let back = stats::min(link.receiver.control_transits(link.sender));
    let rail = |rail| Path { from, to, rail };
    for (_, transits) in paths.range_mut(rail(None)..=rail(Some(u8::MAX))) {
        transits.quickest = stats::min(transits.quickest.into_iter().chain(quickest));
        transits.quickest_back = stats::min(transits.quickest_back.into_iter().chain(back));
    }
}

/// A flow's time in transit is that of its last step.
fn add_route(paths: &mut BTreeMap<Path, Transits>, route: Route<'_>) {
    let Route {
        from,
        to,
        sender,
        receiver,
    } = route;
    // Under some protocols NCCL lets a receive end before its data has come.
    if !sender.is_over
        || !receiver.is_over
        || receiver.done_at - receiver.ready_at < AT_ONCE.as_secs_f64()
    {
        return;
    }
    let (from, to, rail) = ((from.who, 0), (to.who, 0), None);
    let transits: &mut Transits = paths.entry(Path { from, to, rail }).or_default();
    let transit = receiver.done_at - sender.ready_at;
    transits.quickest = stats::min(transits.quickest.into_iter().chain([transit]));
    // A receiver that comes late finds much data waiting, unless it only had to wait for a slot.
    let waited = receiver.done_at - sender.ready_at.max(receiver.ready_at);
    let is_in_time =
        receiver.ready_at - sender.ready_at < waited.max(0.0) || receiver.ready > SLOTS;
    if is_in_time {
        transits.add(sender.bytes, sender.ready_at, waited);
    }
}
