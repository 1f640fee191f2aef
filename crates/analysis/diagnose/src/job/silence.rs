//! Puts the ranks that are not on record on the hosts whose agents did not answer.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::Job;
use crate::summary::Process;
use crate::{Pulse, Silence, stats};

impl Job {
    /// By what the agents last said, and by the names of their hosts.
    pub(crate) fn place_missing(&mut self, silences: &[Silence]) {
        let (id, user) = (self.id().unwrap_or_default().to_owned(), self[0].place.user);
        let heard = silences.iter().flat_map(|silence| {
            let pulses = silence.ranks.iter().flatten();
            pulses.map(move |pulse| (silence, pulse))
        });
        let ours = heard.filter(|(_, it)| (&it.job_id, Some(it.user)) == (&id, user));
        let by_id = FxHashMap::from_iter(ours.clone().map(|it| (it.1.process, it)));
        // An earlier job may have had the same id, and its agents may have left with it.
        let started = stats::min(self.recorded().map(|(_, it)| it.started)).unwrap_or_default();
        let alive = |(silence, pulse): &(&Silence, &Pulse)| silence.heard - pulse.silent;
        let mut current = Vec::from_iter(ours.filter(|it| alive(it) >= started));
        current.sort_by(|a, b| alive(a).total_cmp(&alive(b)));
        let by_rank =
            FxHashMap::from_iter(current.into_iter().filter_map(|it| Some((it.1.rank?, it))));
        let end = self.end();
        let by_name = FxHashMap::from_iter(silences.iter().map(|it| (short(&it.node), it)));

        for process in self.processes.iter_mut().filter(|it| !it.is_recorded()) {
            let known = match process.id {
                0 => process.rank.and_then(|rank| by_rank.get(&rank)),
                id => by_id.get(&id),
            };
            if let Some(&(silence, pulse)) = known {
                (process.host, process.pid) = (Some(pulse.host.clone()), Some(pulse.pid));
                process.place.pod.clone_from(&pulse.pod);
                if pulse.has_ended() {
                    process.liveness = pulse.state;
                    process.alive = alive(&(silence, pulse)).max(started).min(end);
                }
                put(process, silence);
            } else if let Some(silence) =
                process.host.as_ref().and_then(|it| by_name.get(short(it)))
            {
                put(process, silence);
            }
        }
    }

    /// If one agent has never answered, the rest are on its host, provided that they fit on one. That
    /// is a guess, which is good enough for someone who reads the report, and not to drain a node.
    pub(crate) fn guess_rest(&mut self, silences: &[Silence]) {
        let Some(silence) = stats::sole(silences).filter(|it| it.ranks.is_none()) else {
            return;
        };
        let mut ranks_of_host = BTreeMap::<_, usize>::new();
        for (_, process) in self.recorded() {
            *ranks_of_host.entry(&process.host).or_default() += 1;
        }
        let missing = self.processes.iter().filter(|it| !it.is_recorded());
        let fits = ranks_of_host
            .values()
            .any(|&most| missing.clone().count() <= most);
        let mut named = BTreeSet::from_iter(missing.filter_map(|it| it.host.clone()));
        let host = named.pop_first();
        if !fits || !named.is_empty() || (host.is_some() && ranks_of_host.contains_key(&host)) {
            return;
        }
        // An address may belong to a host of any name.
        let is_address = silence.node.parse::<std::net::IpAddr>().is_ok();
        let is_it = (host.as_ref()).is_none_or(|it| short(it) == short(&silence.node));
        for process in self.processes.iter_mut().filter(|it| !it.is_recorded()) {
            if is_it || is_address {
                process.host = host.clone().or_else(|| Some(silence.node.clone()));
                put(process, silence);
            }
        }
    }
}

fn put(process: &mut Process, silence: &Silence) {
    process.place.node = Some(silence.node.clone());
    process.unheard = Some(silence.sentence());
}

/// A name without its domain.
fn short(name: &str) -> &str {
    match name.split_once('.') {
        Some((first, _)) if first.parse::<u8>().is_err() => first,
        _ => name,
    }
}
