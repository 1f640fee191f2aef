//! Starts the ranks, introduces them, and sees to their end.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, iter};

use anyhow::{Context, Result, bail};
use fabtrace_driver::workers::{self, Workers};
use fabtrace_settings::Settings;
use rustix::process::{Pid, Signal, kill_process};

use super::messages::{Assignment, News, Plan, Report};

/// The running ranks. Dropping this kills those that are left.
#[derive(Debug)]
pub(super) struct Ranks(Workers<News>);

impl Ranks {
    /// Starts the ranks and connects them in a ring. `prepare` may change each command in turn.
    pub(super) fn start(
        plan: &Plan,
        mut prepare: impl FnMut(&mut Command) -> Result<()>,
    ) -> Result<Self> {
        let mut workers = Workers::new("rank");
        for rank in 0..plan.ranks {
            let mut command = command(plan, rank)?;
            prepare(&mut command)?;
            workers.spawn(&mut command)?;
            workers.tell(
                rank,
                &Assignment {
                    rank,
                    plan: plan.clone(),
                },
            )?;
        }
        for _ in 0..plan.ranks {
            let (rank, News::Listening { handle }) = workers.hear()? else {
                bail!("a rank finished before the ring was connected");
            };
            workers.tell((rank + plan.ranks - 1) % plan.ranks, &handle)?;
        }
        Ok(Self(workers))
    }

    /// Their process ids, by rank.
    pub(super) fn pids(&self) -> Vec<u32> {
        self.0.pids()
    }

    /// Waits until the rank with the fault has come to its iteration.
    pub(super) fn wait_for_cue(&mut self) -> Result<()> {
        match self.0.hear()? {
            (_, News::Cue) => Ok(()),
            (rank, news) => bail!("rank {rank} spoke out of turn: {news:?}"),
        }
    }

    pub(super) fn signal(&self, rank: usize, signal: Signal) -> Result<()> {
        let pid = Pid::from_raw(self.pids()[rank].try_into()?).context("a rank has no pid")?;
        Ok(kill_process(pid, signal)?)
    }

    /// Waits until all have finished their work. It is an error if one ends first.
    pub(super) fn reports(&mut self) -> Result<Vec<Report>> {
        let count = self.pids().len();
        let heard = iter::repeat_with(|| match self.0.hear()? {
            (_, News::Finished(report)) => Ok(report),
            (rank, news) => bail!("rank {rank} spoke out of turn: {news:?}"),
        });
        heard.take(count).collect()
    }

    /// Lets them close their connections and exit, and waits for that.
    pub(super) fn finish(self) -> Result<()> {
        Ok(self.0.finish()?)
    }
}

fn command(plan: &Plan, rank: usize) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command
        .arg0("fabtrace")
        .args(["demo", "--as-rank"])
        .env("RANK", rank.to_string())
        .env("FABTRACE_FORCE_NUM_RAILS", plan.rails.to_string())
        // There are no kernels here, and the profiler would wait for their events.
        .env("FABTRACE_KERNEL_EVENTS", "off")
        .envs(workers::LOOPBACK);
    let mut sinks = Settings::default().sinks;
    sinks.push("perfetto".into());
    let defaults = [
        ("FABTRACE_SINKS", &*sinks.join(",")),
        ("FI_PROVIDER", "tcp,net"),
        ("NCCL_DEBUG", "WARN"),
    ];
    let is_unset = |name| env::var_os(name).is_none_or(|value| value.is_empty());
    command.envs(defaults.into_iter().filter(|&(name, _)| is_unset(name)));
    Ok(command)
}
