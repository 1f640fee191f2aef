//! What many connections cost.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fabtrace_driver::{Listener, Net, Receiver, Sender};

use crate::pipe::PluginPipe;
use crate::plan::Figure;
use crate::worker::{NO_PROGRESS_LIMIT, Trial, to_handle};

/// The time to make `count` connections, and the memory in use once each has carried a message.
pub(crate) fn set_up(
    trial: &Trial,
    init: impl Fn() -> Result<Net>,
    count: usize,
) -> Result<Vec<Figure>> {
    let before = resident_mib()?;
    let (ends, took) = connect(trial, &init()?, count)?;
    let mut kept = Vec::new();
    for (sender, receiver) in ends {
        kept.push([(*sender).clone(), (*receiver).clone()]);
        let mut pipe = PluginPipe::new(sender, receiver, 8)?;
        pipe.send_and_receive()?;
    }
    let after = resident_mib()?;
    trial.swap(&())?;
    Ok(vec![
        Figure::new("set-up", took.as_secs_f64() * 1e3, "ms"),
        Figure::new("resident", after, "MiB"),
        Figure::new("resident, since load", after - before, "MiB"),
    ])
}

/// The cost of testing a receive that stays open, before and after `count` connections are made.
pub(crate) fn idle(trial: &Trial, net: &Net, count: usize) -> Result<Vec<Figure>> {
    let (sender, receiver) = trial.both_ways(net)?;
    let mut pipe = PluginPipe::new(sender, receiver, 8)?;
    pipe.send_and_receive()?;
    let mut cost = || -> Result<f64> {
        let seconds = trial.time(false, |count| {
            (0..count).try_for_each(|_| pipe.test_unanswered())
        })?;
        trial.swap(&())?;
        Ok(seconds * 1e9)
    };
    let alone = cost()?;
    let _idle = connect(trial, net, count)?;
    let crowded = cost()?;
    pipe.send_and_receive()?;
    trial.swap(&())?;
    Ok(vec![
        Figure::new("alone", alone, "ns"),
        Figure::new(format!("beside {count} idle"), crowded, "ns"),
        Figure::new("their ratio", crowded / alone, "x"),
    ])
}

/// Makes half of `count` connections each way, all at once as NCCL does. The time is the slower
/// side's, without that of carrying the handles across.
fn connect(trial: &Trial, net: &Net, count: usize) -> Result<(Vec<(Sender, Receiver)>, Duration)> {
    let began = Instant::now();
    let listeners = (0..count.div_ceil(2)).map(|_| net.listen(0));
    let listeners: Vec<Listener> = listeners.collect::<Result<_, _>>()?;
    let listening = began.elapsed();

    let ours: Vec<_> = listeners
        .iter()
        .map(|listener| listener.handle().to_vec())
        .collect();
    let mut pairs = Vec::new();
    for (listener, handle) in listeners.into_iter().zip(trial.swap(&ours)?) {
        pairs.push((to_handle(&handle)?, Some(listener), None, None));
    }
    trial.swap(&())?;

    let began = Instant::now();
    while pairs
        .iter()
        .any(|(_, _, sender, receiver)| sender.is_none() || receiver.is_none())
    {
        ensure!(
            began.elapsed() < NO_PROGRESS_LIMIT,
            "{count} connections took more than {NO_PROGRESS_LIMIT:?}"
        );
        for (handle, listener, sender, receiver) in &mut pairs {
            if sender.is_none() {
                *sender = net.connect(0, handle)?;
            }
            if let Some(waiting) = listener {
                *receiver = waiting.accept()?;
                listener.take_if(|_| receiver.is_some());
            }
        }
    }
    let took = listening + began.elapsed();
    let ends = pairs
        .into_iter()
        .filter_map(|(_, _, sender, receiver)| sender.zip(receiver));
    Ok((ends.collect(), took.max(trial.swap(&took)?)))
}

fn resident_mib() -> Result<f64> {
    let pages = fs::read_to_string("/proc/self/statm")?;
    let pages: f64 = pages
        .split(' ')
        .nth(1)
        .context("/proc/self/statm is cut short")?
        .parse()?;
    Ok(pages * rustix::param::page_size() as f64 / f64::from(1 << 20))
}
