//! The system backend, against the service of Perfetto's SDK: that of `traced`, less the socket.

use std::sync::{Arc, Mutex};

use fabtrace_dispatch::Emitter;
use fabtrace_sink::Event;
use fabtrace_sink::event::PollGap;
use fabtrace_testkit::{context, own_process, run, soon};
use fabtrace_timeline::Reader;
use perfetto_sdk::producer::{Backends, Producer, ProducerInitArgsBuilder};
use perfetto_sdk::tracing_session::TracingSession;

/// `buffers { size_kb: 8192 } data_sources { config { name: "fabtrace" } }`
const CONFIG: &[u8] = b"\x0a\x03\x08\x80\x40\x12\x0c\x0a\x0a\x0a\x08fabtrace";

#[test]
fn each_session_gets_the_identity_and_the_events_of_its_own_time() {
    if let Some(mut command) = own_process() {
        // Keeps the sink from any `traced` of this host.
        let dir = tempfile::tempdir().unwrap();
        run(command.env("PERFETTO_PRODUCER_SOCK_NAME", dir.path().join("none")));
        return;
    }
    Producer::init(
        ProducerInitArgsBuilder::new()
            .backends(Backends::IN_PROCESS)
            .build(),
    );
    let context = context(&[
        ("FABTRACE_PERFETTO_BACKEND", "system"),
        ("FABTRACE_DIR", "/dev/null/unused"),
    ]);
    context
        .hub
        .attach("perfetto", fabtrace_perfetto::start(&context).unwrap());
    let mut emitter = Emitter::new(&context.hub);
    let mut emit = |dev, count| {
        (0..count).for_each(|duration_ns| emitter.emit(|| PollGap { dev, duration_ns }))
    };

    for dev in [1, 2] {
        emit(0, 10);
        context.hub.flush(soon());
        let mut session = TracingSession::in_process().unwrap();
        session.setup(CONFIG);
        session.start_blocking();
        emit(dev, 3000);
        session.stop_blocking();

        let bytes = Arc::new(Mutex::new(Vec::new()));
        let gathered = Arc::clone(&bytes);
        session
            .read_trace_blocking(move |data, _| gathered.lock().unwrap().extend_from_slice(data));
        let events = Vec::from_iter(
            Reader::new(&bytes.lock().unwrap()[..]).map(|record| record.unwrap().event),
        );
        let gaps = (0..3000).map(|duration_ns| PollGap { dev, duration_ns }.into());
        let expected = Vec::from_iter([Event::from(context.process)].into_iter().chain(gaps));
        assert!(
            events == expected,
            "session {dev} got {} events",
            events.len()
        );
    }
    context.hub.detach("perfetto", soon());
}
