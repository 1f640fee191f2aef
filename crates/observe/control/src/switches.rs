//! Carries switches out, and undoes those that were for a time.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use fabtrace_dispatch::{Context, Hub};

use crate::{Reply, SinkState, Switch, Switchboard};

pub(crate) struct Switches {
    job_id: String,
    hub: Arc<Hub>,
    board: Arc<dyn Switchboard>,
    /// When each sink goes back, and whether that is to on.
    timers: BTreeMap<String, (Instant, bool)>,
}

impl Switches {
    pub(crate) fn new(context: &Context, board: Arc<dyn Switchboard>) -> Self {
        Self {
            job_id: context.process.job.to_string(),
            hub: Arc::clone(&context.hub),
            board,
            timers: BTreeMap::new(),
        }
    }

    pub(crate) fn answer(&mut self, switch: Option<&Switch>) -> Reply {
        let each = switch
            .iter()
            .flat_map(|s| s.sinks.iter().map(move |sink| (sink, s)));
        let errors = each.filter_map(|(sink, switch)| self.apply(sink, switch).err());
        Reply {
            errors: errors.collect(),
            job_id: Some(self.job_id.clone()).filter(|id| !id.is_empty()),
            sinks: self.states(),
        }
    }

    pub(crate) fn next_timer(&self) -> Option<Instant> {
        self.timers.values().map(|&(at, _)| at).min()
    }

    pub(crate) fn run_timers(&mut self) {
        let now = Instant::now();
        let due = Vec::from_iter(self.timers.extract_if(.., |_, (at, _)| *at <= now));
        for (sink, (_, on)) in due {
            if let Err(why) = self.switch(&sink, on) {
                tracing::warn!("cannot switch the {sink} sink back after `fabtrace ctl`: {why}");
            }
        }
    }

    /// The latest order decides, but one for a time still ends in the state before the first.
    fn apply(&mut self, sink: &str, order: &Switch) -> Result<(), String> {
        let was_on = match self.timers.get(sink) {
            Some(&(_, was_on)) => was_on,
            None => self.hub.sinks().iter().any(|(name, _)| name == sink),
        };
        self.switch(sink, order.on)?;
        // Timed from here, as a sink may take a while to start.
        let until = (order.lasting).and_then(|lasting| Instant::now().checked_add(lasting));
        match until.filter(|_| was_on != order.on) {
            Some(until) => self.timers.insert(sink.to_owned(), (until, was_on)),
            None => self.timers.remove(sink),
        };
        Ok(())
    }

    fn switch(&self, sink: &str, on: bool) -> Result<(), String> {
        catch_unwind(AssertUnwindSafe(|| self.board.switch(sink, on)))
            .unwrap_or_else(|_| Err(format!("the {sink} sink panicked")))
    }

    fn states(&self) -> Vec<SinkState> {
        let on = self.hub.sinks().into_iter();
        let off = self.timers.iter().filter(|(_, (_, back_on))| *back_on);
        let all = (on.map(|(name, dropped)| (name, true, dropped)))
            .chain(off.map(|(name, _)| (name.clone(), false, 0)));
        let left = |&(at, _): &(Instant, _)| (at - Instant::now()).as_secs_f64();
        all.map(|(name, on, dropped)| SinkState {
            seconds_left: self.timers.get(&name).map(left),
            name,
            on,
            dropped,
        })
        .collect()
    }
}
