//! A sink that prints how much a process sent and received. From this folder:
//!
//! ```sh
//! cargo build --release
//! FABTRACE_SINKS=target/release/libtotals.so fabtrace demo
//! ```

use fabtrace_sink::event::Outcome;
use fabtrace_sink::{Event, Interest, Kind, Record, Sink};

#[derive(Default)]
struct Totals {
    sends: u64,
    sent: u64,
    recvs: u64,
    received: u64,
    missed: u64,
}

impl Sink for Totals {
    fn interest(&self) -> Interest {
        Interest::of(&[Kind::SendComplete, Kind::RecvComplete, Kind::Dropped])
    }

    fn record(&mut self, record: &Record) {
        match record.event {
            Event::SendComplete(send) if send.outcome == Outcome::Ok => {
                self.sends += 1;
                self.sent += send.bytes;
            }
            Event::RecvComplete(recv) if recv.outcome == Outcome::Ok => {
                self.recvs += 1;
                self.received += recv.bytes;
            }
            Event::Dropped(dropped) => self.missed += dropped.count,
            _ => {}
        }
    }
}

impl Drop for Totals {
    fn drop(&mut self) {
        let line = format!(
            "Rust sink: sent {} messages, {} bytes; received {} messages, {} bytes; \
             missed {} events\n",
            self.sends, self.sent, self.recvs, self.received, self.missed
        );
        // One write, so that the lines of several ranks do not mingle.
        eprint!("{line}");
    }
}

fabtrace_sink::export_sink!(Totals::default());
