//! The process that runs one side of one trial.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use fabtrace_dispatch::{Context, Output, StartError};
use fabtrace_driver::{Handle, Net, Plugin, Receiver, Sender, Table, workers};
use rustix::thread::{CpuSet, sched_setaffinity};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::pipe::PluginPipe;
use crate::plan::Figure;
use crate::raw::RawPipe;
use crate::{Test, Transport, connections, events, traffic};

/// How long a subject may make no progress before its trial fails.
pub(crate) const NO_PROGRESS_LIMIT: Duration = Duration::from_secs(30);

/// Starts a sink.
pub(crate) type Start = fn(&Context) -> Result<Arc<dyn Output>, StartError>;

/// The parts of fabtrace that only the command has.
#[derive(Debug, Clone, Copy)]
pub struct BuiltIn {
    /// The plugin.
    pub table: Table,
    /// Makes its next `init` use the null fabric.
    pub use_null_fabric: fn(),
    /// The recorder, if this build has it.
    pub recorder: Option<Start>,
}

/// What a worker is told.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Trial {
    pub(crate) transport: Transport,
    pub(crate) test: Test,
    pub(crate) leads: bool,
    pub(crate) time: Duration,
    pub(crate) cpu: Option<usize>,
}

/// What a worker says.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum News {
    /// JSON for the other side's worker, whose own is awaited in return.
    Swap(String),
    Done(Vec<Figure>),
    Failed(String),
}

/// Runs the trial that the parent process gives on this one's input.
pub fn work(built_in: BuiltIn) -> Result<()> {
    let trial: Trial = workers::read()?;
    let outcome = trial.run(built_in);
    let news = outcome.map_or_else(|error| News::Failed(format!("{error:#}")), News::Done);
    Ok(workers::write(&news)?)
}

impl Trial {
    fn run(&self, built_in: BuiltIn) -> Result<Vec<Figure>> {
        let net = || -> Result<Net> {
            let plugin = match &self.transport {
                Transport::Library(path) => Plugin::open(path)?,
                _ => Plugin::linked(built_in.table)?,
            };
            let net = plugin.init(1)?;
            // Not every plugin survives being unloaded, and the process is about to end anyway.
            std::mem::forget(plugin);
            ensure!(net.devices()? > 0, "the plugin found no device");
            Ok(net)
        };
        match self.test {
            Test::Latency(size) | Test::Bandwidth(size) | Test::Rate(size) => {
                match self.transport {
                    Transport::Libfabric => traffic::measure(self, &mut RawPipe::open(self, size)?),
                    _ => {
                        let (sender, receiver) = self.both_ways(&net()?)?;
                        traffic::measure(self, &mut PluginPipe::new(sender, receiver, size)?)
                    }
                }
            }
            Test::Connections(count) => connections::set_up(self, net, count),
            Test::Idle(count) => connections::idle(self, &net()?, count),
            Test::Overhead => {
                (built_in.use_null_fabric)();
                traffic::overhead(self, &net()?)
            }
            Test::Events => events::measure(self, built_in.recorder),
        }
    }

    /// Connects to the other side, and accepts it.
    pub(crate) fn both_ways(&self, net: &Net) -> Result<(Sender, Receiver)> {
        let listener = net.listen(0)?;
        let handle = to_handle(&self.swap(&listener.handle().to_vec())?)?;
        Ok(net.connect_and_accept(0, handle, listener, NO_PROGRESS_LIMIT)?)
    }

    /// Gives the other side's worker a value and takes its own, so it is also a barrier.
    pub(crate) fn swap<T: Serialize + DeserializeOwned>(&self, ours: &T) -> Result<T> {
        workers::write(&News::Swap(serde_json::to_string(ours)?))?;
        Ok(serde_json::from_str(&workers::read::<String>()?)?)
    }

    /// Warms up with ever longer runs of `repeat`, then runs it for about the trial's time. Gives
    /// the seconds per repetition. If `together`, both sides do so with the same counts.
    pub(crate) fn time(
        &self,
        together: bool,
        mut repeat: impl FnMut(usize) -> Result<()>,
    ) -> Result<f64> {
        self.pin()?;
        let mut timed = |count| -> Result<f64> {
            let began = Instant::now();
            repeat(count)?;
            let ours = began.elapsed().as_secs_f64();
            let theirs = if together { self.swap(&ours)? } else { ours };
            Ok(if self.leads { ours } else { theirs })
        };
        // The first use of a connection may finish making it.
        timed(1)?;
        let wanted = self.time.as_secs_f64();
        let wanted = if together {
            wanted.min(self.swap(&wanted)?)
        } else {
            wanted
        };
        let (mut count, mut warm) = (1, false);
        loop {
            let took = timed(count)?;
            if warm && took >= wanted / 2.0 {
                return Ok(took / count as f64);
            }
            warm = took >= wanted / 8.0;
            count = (count as f64 * (wanted / took).min(8.0)).ceil() as usize;
        }
    }

    /// Pins only this thread, and only once the subject has started its own.
    fn pin(&self) -> Result<()> {
        let Some(cpu) = self.cpu else { return Ok(()) };
        let mut set = CpuSet::new();
        set.set(cpu);
        sched_setaffinity(None, &set).with_context(|| format!("cannot run on CPU {cpu}"))
    }
}

pub(crate) fn to_handle(bytes: &[u8]) -> Result<Handle> {
    bytes
        .try_into()
        .context("the other side's handle has the wrong size")
}

/// Busy-polls, as NCCL's proxy does. Only a long wait yields, in case the peer needs this CPU.
#[inline]
pub(crate) fn spin<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let mut since = None;
    loop {
        for _ in 0..512 {
            if let Some(value) = attempt()? {
                return Ok(value);
            }
        }
        let waited = since.get_or_insert_with(Instant::now).elapsed();
        ensure!(
            waited < NO_PROGRESS_LIMIT,
            "nothing happened for {NO_PROGRESS_LIMIT:?}"
        );
        thread::yield_now();
    }
}
