//! Checks that the events of one engine tell a whole story.

use std::collections::HashSet;

use fabtrace_sink::Event;
use fabtrace_sink::event::WaitFor;

/// Each thing that starts ends once, and a message's parts lie within it.
pub(crate) fn check(events: &[Event]) {
    let (mut open, mut stalled) = (HashSet::new(), HashSet::new());
    for event in events {
        let (name, starts, parent) = match *event {
            Event::ConnOpen(e) => ((e.direction.name(), e.conn, 0, 9), true, None),
            Event::ConnClose(e) => ((e.direction.name(), e.conn, 0, 9), false, None),
            Event::SendStart(e) => (("send", e.conn, e.msg, 0), true, None),
            Event::SendComplete(e) => (("send", e.conn, e.msg, 0), false, None),
            Event::RecvStart(e) => (("recv", e.conn, e.msg, 0), true, None),
            Event::RecvComplete(e) => (("recv", e.conn, e.msg, 0), false, None),
            Event::EagerSendStart(e) => (("eager", e.conn, e.msg, e.rail), true, Some("send")),
            Event::EagerSendComplete(e) => (("eager", e.conn, e.msg, e.rail), false, Some("send")),
            Event::CtrlWriteStart(e) => (("ctrl", e.conn, e.msg, e.rail), true, Some("recv")),
            Event::CtrlWriteComplete(e) => (("ctrl", e.conn, e.msg, e.rail), false, Some("recv")),
            Event::WriteSegmentStart(e) => (("segment", e.conn, e.msg, e.rail), true, Some("send")),
            Event::WriteSegmentComplete(e) => {
                (("segment", e.conn, e.msg, e.rail), false, Some("send"))
            }
            // A connect or accept that never succeeds has no such end.
            Event::Stall(e) if e.reason == WaitFor::Connect => {
                assert!(stalled.insert((e.conn, e.msg)), "twice: {event:?}");
                continue;
            }
            Event::WaitComplete(e) if e.reason == WaitFor::Connect => {
                assert!(stalled.remove(&(e.conn, e.msg)), "out of place: {event:?}");
                continue;
            }
            Event::WaitStart(e) => (("wait", e.conn, e.msg, 0), true, Some("send")),
            Event::WaitComplete(e) => (("wait", e.conn, e.msg, 0), false, Some("send")),
            Event::FlushStart(e) => (("flush", e.conn, e.flush, 0), true, None),
            Event::FlushComplete(e) => (("flush", e.conn, e.flush, 0), false, None),
            Event::RailLost(e) => (("lost", e.link, 0, e.rail), true, None),
            Event::RailRestored(e) => (("lost", e.link, 0, e.rail), false, None),
            _ => continue,
        };
        assert!(
            if starts {
                open.insert(name)
            } else {
                open.remove(&name)
            },
            "out of place: {event:?}"
        );
        assert!(
            parent.is_none_or(|parent| open.contains(&(parent, name.1, name.2, 0))),
            "orphaned: {event:?}"
        );
    }
    assert!(open.is_empty(), "never ended: {open:?}");
    let count = |test: fn(&Event) -> bool| events.iter().filter(|event| test(event)).count();
    assert_eq!(
        count(|event| matches!(event, Event::Register(_))),
        count(|event| matches!(event, Event::Deregister(_)))
    );
}

/// Payload by the events of requests, and by those of the wire: sent, sent, received, received.
pub(crate) fn bytes(events: &[Event]) -> [u64; 4] {
    let mut sums = [0; 4];
    for event in events {
        match event {
            Event::SendComplete(e) => sums[0] += e.bytes,
            Event::EagerSendStart(e) => sums[1] += e.bytes,
            Event::WriteSegmentComplete(e) => sums[1] += e.bytes,
            Event::RecvComplete(e) => sums[2] += e.bytes,
            Event::EagerRecv(e) => sums[3] += e.bytes,
            Event::RecvSegmentComplete(e) => sums[3] += e.bytes,
            _ => {}
        }
    }
    sums
}
