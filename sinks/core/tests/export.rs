//! `export_sink!`, called through its C table as the plugin of a later release would call it.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Mutex;

use fabtrace_sink::abi::{FIELD_WORDS, Failure, RawRecord, Table};
use fabtrace_sink::event::SendStart;
use fabtrace_sink::{Event, Interest, Kind, Record, Sink};

static SEEN: Mutex<Vec<Record>> = Mutex::new(Vec::new());
static SETTING: Mutex<&str> = Mutex::new("");

struct Probe;

impl Probe {
    fn new(_setting: u8) -> Self {
        Self
    }
}

impl Sink for Probe {
    fn interest(&self) -> Interest {
        Interest::ALL.without(Interest::of(&[Kind::Stall]))
    }

    fn record(&mut self, record: &Record) {
        assert!(record.event.kind() == Kind::SendStart, "not a send");
        SEEN.lock().unwrap().push(*record);
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        panic!("this must not reach C");
    }
}

fabtrace_sink::export_sink!(Probe::new(SETTING.lock().unwrap().parse()?));

unsafe extern "C" {
    #[link_name = "fabtrace_sink"]
    safe static TABLE: Table;
}

/// A record laid out by hand, with `fields` at the start of its words.
fn raw(kind: u64, fields: &[u64]) -> RawRecord {
    let mut words = [0; 2 + FIELD_WORDS];
    words[..2].copy_from_slice(&[77, kind << 32 | 3]);
    words[2..][..fields.len()].copy_from_slice(fields);
    // SAFETY: the sizes agree, and any bits are a valid record.
    unsafe { std::mem::transmute::<[u64; _], RawRecord>(words) }
}

fn text(failure: Failure) -> Option<&'static str> {
    // SAFETY: a Rust sink's failure is a C string that is never freed.
    (!failure.is_null()).then(|| unsafe { CStr::from_ptr(failure) }.to_str().unwrap())
}

fn open(setting: &'static str) -> Result<*mut c_void, &'static str> {
    *SETTING.lock().unwrap() = setting;
    let mut state = ptr::null_mut();
    // SAFETY: the call is as the header describes it.
    text(unsafe { TABLE.open.unwrap()(&mut state) }).map_or(Ok(state), Err)
}

#[test]
fn a_rust_sink_passes_over_what_is_new_and_keeps_its_panics() {
    assert_eq!(TABLE.version, 1);
    assert_eq!(open("many"), Err("invalid digit found in string"));
    let state = open("1").unwrap();
    // SAFETY: the state is open.
    let wants = |kind| unsafe { TABLE.wants.unwrap()(state, kind) };
    // SAFETY: the state is open.
    let record = |raw| text(unsafe { TABLE.record.unwrap()(state, &raw) });

    assert_eq!([6, 24, 63, 1000].map(wants), [true, false, false, false]);
    assert_eq!(record(raw(1000, &[1])), None);
    assert_eq!(record(raw(6, &[1, 2, 3, 4, 0, 0, 0, 0, 99])), None);
    let [
        Record {
            time_ns: 77,
            source: 3,
            event: Event::SendStart(send),
        },
    ] = SEEN.lock().unwrap()[..]
    else {
        panic!("not the one send");
    };
    let SendStart {
        conn,
        msg,
        op,
        bytes,
        ..
    } = send;
    assert_eq!([conn, msg, op, bytes], [1, 2, 3, 4]);

    assert_eq!(record(raw(7, &[])), Some("it panicked: not a send"));
    // SAFETY: the state is open, and is not used again.
    unsafe { TABLE.close.unwrap()(state) };
}
