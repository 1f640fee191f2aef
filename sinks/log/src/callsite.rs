//! Describes each kind of event to `tracing`, as its macros would at a call site.

use std::sync::OnceLock;

use fabtrace_sink::{Kind, Record, Value};
use tracing::callsite::{Callsite, Identifier};
use tracing::field::{self, FieldSet};
use tracing::subscriber::Interest;
use tracing::{Dispatch, Level, Metadata, metadata};

/// A record's source, and the most fields that an event can have.
const MAX_VALUES: usize = {
    let (mut kinds, mut most) = (Kind::ALL, 0);
    while let [kind, rest @ ..] = kinds {
        if kind.info().fields.len() > most {
            most = kind.info().fields.len();
        }
        kinds = rest;
    }
    1 + most
};

struct Site(OnceLock<Metadata<'static>>);

static SITES: [Site; Kind::ALL.len()] = [const { Site(OnceLock::new()) }; _];

impl Callsite for Site {
    fn set_interest(&self, _: Interest) {}

    fn metadata(&self) -> &Metadata<'_> {
        self.0.wait()
    }
}

/// The metadata of `kind`. Its target is the event's name, so that filters can select it.
pub(crate) fn metadata(kind: Kind) -> &'static Metadata<'static> {
    let site = &SITES[kind as usize];
    site.0.get_or_init(|| {
        let info = kind.info();
        let mut names = vec!["source"];
        names.extend(info.fields.iter().map(|field| field.name));
        let fields = FieldSet::new(names.leak(), Identifier(site));
        let (name, event) = (info.name, metadata::Kind::EVENT);
        Metadata::new(name, name, level(kind), None, None, None, fields, event)
    })
}

/// Gives `record` to `dispatch` as a `tracing` event.
pub(crate) fn dispatch(dispatch: &Dispatch, record: &Record) {
    let mut values = [Value::Unsigned(record.source.into()); MAX_VALUES];
    let mut len = 1;
    record.event.visit(|_, value| {
        values[len] = value;
        len += 1;
    });
    let values = values.each_ref().map(|value| -> Option<&dyn field::Value> {
        Some(match value {
            Value::Unsigned(number) => number,
            Value::Signed(number) => number,
            Value::Flag(flag) => flag,
            Value::Text(text) => text,
        })
    });
    let metadata = metadata(record.event.kind());
    let values = metadata.fields().value_set_all(&values[..len]);
    dispatch.event(&tracing::Event::new_child_of(None, metadata, &values));
}

fn level(kind: Kind) -> Level {
    use Kind::*;
    match kind {
        Error => Level::ERROR,
        Stall | Dropped | RailLost => Level::WARN,
        Process | Rail | ConnOpen | ConnClose | CommOpen | CommClose | RailRestored
        | RailReweighted => Level::INFO,
        Register | Deregister | SendStart | SendComplete | RecvStart | RecvComplete | OpStart
        | OpBegin | OpComplete | CallStall | RailFenced | RailResent => Level::DEBUG,
        EagerSendStart | EagerSendComplete | EagerRecv | CtrlWriteStart | CtrlWriteComplete
        | CtrlRecv | WriteSegmentStart | WriteSegmentComplete | RecvSegmentComplete
        | FlushStart | FlushComplete | WaitStart | WaitComplete | PollGap | CallStart
        | ProxyOpStart | ProxyStepStart | ProxyStepState | NetPluginStart | SpanComplete
        | KernelChannel | ProxyOpSteps => Level::TRACE,
    }
}
