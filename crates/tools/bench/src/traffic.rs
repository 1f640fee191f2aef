//! Latency, bandwidth, message rate and the plugin's own time.

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use fabtrace_driver::{Net, relay};

use crate::Test;
use crate::pipe::Pipe;
use crate::plan::Figure;
use crate::report::quantile;
use crate::worker::{NO_PROGRESS_LIMIT, Trial};

/// The steps that NCCL keeps open for one operation.
const STEPS: usize = 8;
/// The requests that a connection must hold.
const REQUESTS: usize = 32;

pub(crate) fn measure(trial: &Trial, pipe: &mut impl Pipe) -> Result<Vec<Figure>> {
    Ok(match trial.test {
        Test::Latency(size) => latency(trial, pipe, size)?,
        Test::Bandwidth(size) => {
            vec![Figure::new(
                "",
                size as f64 / stream(trial, pipe, size, STEPS)? / 1e9,
                "GB/s",
            )]
        }
        Test::Rate(size) => vec![Figure::new(
            "",
            1e-3 / stream(trial, pipe, size, REQUESTS)?,
            "k/s",
        )],
        other => bail!("{other} moves no messages between workers"),
    })
}

/// Ping-pong, with the next receive always posted before its message is sent.
fn latency(trial: &Trial, pipe: &mut impl Pipe, size: usize) -> Result<Vec<Figure>> {
    let mut halves = Vec::new();
    trial.time(true, |count| {
        halves.clear();
        halves.resize(count, 0.0);
        let mut last = Instant::now();
        for (half, left) in halves.iter_mut().zip((1..=count).rev()) {
            if trial.leads {
                pipe.send(size, STEPS)?;
                pipe.receive(left.min(2))?;
                let now = Instant::now();
                *half = (now - std::mem::replace(&mut last, now)).as_secs_f64() * 1e6 / 2.0;
            } else {
                pipe.receive(left.min(2))?;
                pipe.send(size, STEPS)?;
            }
        }
        pipe.drain()
    })?;
    let figure = |(detail, share)| Figure::new(detail, quantile(&mut halves, share), "us");
    Ok([("median", 0.5), ("p99", 0.99)].map(figure).into())
}

/// Seconds per message one way, until the receiver has confirmed the last.
fn stream(trial: &Trial, pipe: &mut impl Pipe, size: usize, window: usize) -> Result<f64> {
    trial.time(true, |count| {
        if trial.leads {
            (0..count).try_for_each(|_| pipe.send(size, window))?;
            pipe.receive(1)?;
        } else {
            (1..=count)
                .rev()
                .try_for_each(|left| pipe.receive(left.min(window)))?;
            pipe.send(1, 1)?;
        }
        pipe.drain()
    })
}

/// Both ends on one thread, over the null fabric. Half of the time is each side's.
pub(crate) fn overhead(trial: &Trial, net: &Net) -> Result<Vec<Figure>> {
    const SIZE: usize = 8;
    let (mut sender, mut receiver) = net.pair(0, NO_PROGRESS_LIMIT)?;
    let (mut from, mut into) = (sender.buffer(SIZE)?, receiver.buffer(SIZE)?);
    let figure = |window: usize| {
        from.bytes_mut().fill(window as u8);
        let seconds = trial.time(false, |count| {
            let ends = ((&mut sender, &mut from), (&mut receiver, &mut into));
            Ok(relay(ends.0, ends.1, window, count)?)
        })?;
        ensure!(into.bytes() == from.bytes(), "the messages did not arrive");
        let detail = format!("per side, {window} at a time");
        Ok(Figure::new(
            detail,
            seconds * 1e9 / window as f64 / 2.0,
            "ns",
        ))
    };
    [1, STEPS].into_iter().map(figure).collect()
}
