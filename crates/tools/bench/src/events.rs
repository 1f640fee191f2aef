//! What one event costs the thread that emits it.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;
use fabtrace_dispatch::{Context, Emitter};
use fabtrace_settings::Loaded;
use fabtrace_sink::event::{ConnOpen, Direction, Outcome, Path, SendComplete, SendStart};

use crate::plan::Figure;
use crate::worker::{Start, Trial};

const CONN: u64 = 1;

pub(crate) fn measure(trial: &Trial, recorder: Option<Start>) -> Result<Vec<Figure>> {
    let context = Context::new(&Loaded::from_env());
    let mut emitter = Emitter::new(&context.hub);
    let open = ConnOpen {
        conn: CONN,
        direction: Direction::Send,
        dev: 0,
        rails: 1,
        peer_process: 1,
        peer_pid: 1,
        peer_rank: 1,
        peer_dev: 0,
        peer_host: "peer".into(),
    };
    emitter.retain(CONN, open);

    let mut figures = vec![Figure::new(
        "unwanted",
        cost(trial, &mut emitter, |_| {})?,
        "ns",
    )];
    if let Some(start) = recorder {
        context.hub.attach("recorder", start(&context)?);
        let shared = cost(trial, &mut emitter, |_| {})?;
        let own = cost(trial, &mut emitter, Emitter::advance)?;
        context
            .hub
            .detach("recorder", Instant::now() + Duration::from_secs(1));
        figures.push(Figure::new("recorded", shared, "ns"));
        figures.push(Figure::new("recorded, with a clock reading", own, "ns"));
    }
    Ok(figures)
}

/// Nanoseconds per event, over the starts and ends of sends.
fn cost(trial: &Trial, emitter: &mut Emitter, before_each: impl Fn(&mut Emitter)) -> Result<f64> {
    let (conn, op, bytes) = (CONN, 0, 8);
    let seconds = trial.time(false, |count| {
        for msg in 0..count as u64 {
            let emitter = black_box(&mut *emitter);
            before_each(emitter);
            emitter.emit(|| SendStart {
                conn,
                msg,
                op,
                bytes,
            });
            before_each(emitter);
            emitter.emit(|| SendComplete {
                conn,
                msg,
                op,
                bytes,
                path: Path::Eager,
                outcome: Outcome::Ok,
            });
        }
        Ok(())
    })?;
    Ok(seconds * 1e9 / 2.0)
}
