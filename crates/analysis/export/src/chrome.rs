//! The canvas that makes Chrome's JSON trace format.

use std::io::Write;

use fabtrace_sink::Value;
use fabtrace_timeline::{Arg, Canvas, Mark, Shape, Track, TrackKind, is_id};
use rustc_hash::FxHashMap;

/// Appends to the output, which is in memory and cannot fail.
macro_rules! put {
    ($chrome:ident, $($format:tt)+) => {
        write!($chrome.bytes, $($format)+).expect("a vector takes any write")
    };
}

/// Makes each lane a thread of its process.
#[derive(Debug)]
pub(crate) struct Chrome {
    pub(crate) bytes: Vec<u8>,
    /// Times count from here: readers hold them as floats, which lose microseconds since 1970.
    origin_ns: u64,
    pid: u32,
    /// The names of the current process's counters.
    counters: FxHashMap<u64, String>,
    separator: &'static str,
}

impl Chrome {
    pub(crate) const FOOTER: &[u8] = b"\n]}\n";

    pub(crate) fn new(origin_ns: u64) -> Self {
        let mut this = Self {
            bytes: Vec::new(),
            origin_ns,
            pid: 0,
            counters: FxHashMap::default(),
            separator: "",
        };
        put!(
            this,
            r#"{{"displayTimeUnit":"ns","otherData":{{"origin_ns":"{origin_ns}"}},"traceEvents":["#
        );
        this
    }

    /// Opens an event's object, which the caller closes.
    fn open(&mut self, phase: char, track: u64, name: Option<&str>) {
        let (separator, pid, tid) = (self.separator, self.pid, track as u32);
        put!(
            self,
            "{separator}\n{{\"ph\":\"{phase}\",\"pid\":{pid},\"tid\":{tid}"
        );
        self.separator = ",";
        if let Some(name) = name {
            put!(self, r#","name":"#);
            self.text(name);
        }
    }

    fn open_at(&mut self, phase: char, mark: &Mark<'_>, name: Option<&str>) {
        self.open(phase, mark.track, name);
        let since_ns = mark.time_ns.saturating_sub(self.origin_ns);
        put!(self, r#","ts":{}.{:03}"#, since_ns / 1000, since_ns % 1000);
    }

    fn text(&mut self, text: &str) {
        serde_json::to_writer(&mut self.bytes, text).expect("a vector takes any string");
    }

    fn close(&mut self, args: &[Arg<'_>]) {
        put!(self, r#","args":{{"#);
        for (at, &(name, value)) in args.iter().enumerate() {
            put!(self, "{}\"{name}\":", if at == 0 { "" } else { "," });
            match value {
                Value::Unsigned(id) if is_id(name) => put!(self, "\"{id:#x}\""),
                Value::Unsigned(number) => put!(self, "{number}"),
                Value::Signed(number) => put!(self, "{number}"),
                Value::Flag(flag) => put!(self, "{flag}"),
                Value::Text(text) => self.text(text),
            }
        }
        put!(self, "}}}}");
    }

    fn metadata(&mut self, track: u64, name: &str, arg: Arg<'_>) {
        self.open('M', track, Some(name));
        self.close(&[arg]);
    }
}

impl Canvas for Chrome {
    fn track(&mut self, track: &Track<'_>) {
        let name = ("name", Value::Text(track.name));
        let order = ("sort_index", Value::Signed(track.order.into()));
        match track.kind {
            TrackKind::Process { pid, label } => {
                self.pid = pid;
                self.counters.clear();
                self.metadata(track.id, "process_name", name);
                self.metadata(track.id, "process_sort_index", order);
                self.metadata(track.id, "process_labels", ("labels", Value::Text(label)));
            }
            TrackKind::Slices => {
                self.metadata(track.id, "thread_name", name);
                self.metadata(track.id, "thread_sort_index", order);
            }
            TrackKind::Bytes | TrackKind::Count => {
                _ = self.counters.insert(track.id, track.name.to_owned())
            }
            TrackKind::Group => {}
        }
    }

    fn mark(&mut self, mark: &Mark<'_>) {
        match mark.shape {
            Shape::Begin(name) => self.open_at('B', mark, Some(name)),
            Shape::End => self.open_at('E', mark, None),
            // An arrow cannot end at an instant, but can at a slice of no length.
            Shape::Instant(name) => {
                self.open_at('X', mark, Some(name));
                put!(self, r#","dur":0"#);
            }
            Shape::Level(value) => {
                let name = self.counters.get(&mark.track).cloned();
                self.open_at('C', mark, name.as_deref());
                return self.close(&[("value", Value::Unsigned(value))]);
            }
        }
        self.close(mark.args);
        let starts = mark.arrows_out.iter().map(|&arrow| ('s', arrow));
        for (phase, arrow) in starts.chain(mark.arrow_in.map(|arrow| ('f', arrow))) {
            self.open_at(phase, mark, Some("arrow"));
            put!(self, r#","cat":"fabtrace","id":"{arrow:#x}","bp":"e"}}"#);
        }
    }
}
