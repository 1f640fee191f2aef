//! What an event costs with the recorder on, dispatch and clock included.

use std::hint::black_box;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use fabtrace_dispatch::{Context, Emitter, clock};
use fabtrace_settings::Loaded;
use fabtrace_sink::event::*;
use rustix::time::{ClockId, clock_gettime};

const CONNECTIONS: u64 = 16;
const ROUNDS: usize = 21;
const MESSAGES: u64 = 100_000;

/// Emits one message's events and returns their number. The clock is read wherever the transport
/// would have left and come back.
type Message = fn(&mut Emitter, u64, u64) -> u64;

macro_rules! emit {
    ($events:ident, $conn:ident, $msg:ident: $($name:ident { $($field:ident: $value:expr),* })+) => {{
        $events.advance();
        $($events.emit(|| $name { $conn, $msg, $($field: $value,)* ..Default::default() });)+
        [$(stringify!($name)),+].len() as u64
    }};
}

fn eager(events: &mut Emitter, conn: u64, msg: u64) -> u64 {
    emit!(events, conn, msg: RecvStart { bytes: 8 })
        + emit!(events, conn, msg: SendStart { bytes: 8 } EagerSendStart { bytes: 8 })
        + emit!(events, conn, msg: EagerSendComplete { outcome: Outcome::Ok }
            SendComplete { outcome: Outcome::Ok })
        + emit!(events, conn, msg: EagerRecv { bytes: 8 } RecvComplete { outcome: Outcome::Ok })
}

fn written(events: &mut Emitter, conn: u64, msg: u64) -> u64 {
    emit!(events, conn, msg: SendStart { bytes: 8 } WaitStart { reason: WaitFor::Control })
        + emit!(events, conn, msg: RecvStart { bytes: 8 } CtrlWriteStart {} CtrlWriteComplete {})
        + emit!(events, conn, msg: CtrlRecv {} WaitComplete {} WriteSegmentStart { bytes: 8 })
        + emit!(events, conn, msg: WriteSegmentComplete { bytes: 8, outcome: Outcome::Ok }
            SendComplete { outcome: Outcome::Ok })
        + emit!(events, conn, msg: RecvSegmentComplete { bytes: 8 }
            RecvComplete { outcome: Outcome::Ok })
}

fn clock_alone(_: &mut Emitter, _: u64, _: u64) -> u64 {
    black_box(clock::now_ns());
    1
}

fn thread_time() -> Duration {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.try_into().expect("CPU time is not negative")
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let dir = tempfile::tempdir_in("/dev/shm")?;
    let variables = [("FABTRACE_RUN_DIR", dir.path().to_string_lossy())];
    let context = Context::new(&Loaded::from_vars(variables));
    let hub = &context.hub;
    hub.attach("recorder", fabtrace_recorder::start(&context)?);
    let mut events = Emitter::new(hub);
    for conn in 0..CONNECTIONS {
        for direction in [Direction::Send, Direction::Recv] {
            events.emit(|| ConnOpen {
                conn,
                direction,
                ..ConnOpen::default()
            });
        }
    }

    let cases: [(&str, Message); 3] = [
        ("an event of an eager message", eager),
        ("an event of a written message", written),
        ("a clock reading", clock_alone),
    ];
    let mut costs = cases.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for ((_, message), costs) in cases.iter().zip(&mut costs) {
            let started = thread_time();
            let each = (0..MESSAGES).map(|n| message(&mut events, n % CONNECTIONS, n));
            let count: u64 = each.sum();
            costs.push((thread_time() - started).as_nanos() as f64 / count as f64);
        }
    }
    for ((name, _), mut costs) in cases.into_iter().zip(costs) {
        costs.sort_by(f64::total_cmp);
        let (least, median, most) = (costs[0], costs[ROUNDS / 2], costs[ROUNDS - 1]);
        writeln!(
            io::stdout(),
            "{name}: {median:.1} ns ({least:.1} to {most:.1})"
        )?;
    }
    hub.detach("recorder", Instant::now() + Duration::from_secs(5));
    Ok(())
}
