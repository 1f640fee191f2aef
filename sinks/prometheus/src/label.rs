//! The labels that metrics have, and how their values are numbered.

use fabtrace_sink::event::{Fault, Func, WaitFor};

/// How many rails get series of their own. The rest share one, to bound the number of series.
pub(crate) const MAX_RAILS: usize = 64;

/// The upper bound of each size class but the last, in bytes.
pub(crate) const SIZE_BOUNDS: [u64; 4] = [64 << 10, 1 << 20, 16 << 20, 256 << 20];
const SIZE_CLASSES: [&str; SIZE_BOUNDS.len() + 1] = [
    "0-64KiB",
    "64KiB-1MiB",
    "1MiB-16MiB",
    "16MiB-256MiB",
    "256MiB+",
];

/// The labels of one series.
pub(crate) type Labels = Vec<(&'static str, String)>;

/// A rail, by its device and its number there.
pub(crate) type RailId = (u32, u8);

/// One dimension of a metric.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Label {
    /// A name, and every value that it can have.
    Listed(&'static str, &'static [&'static str]),
    /// `device` and `rail`, numbered in the order of their first traffic.
    Rail,
    /// A name whose values are known only when scraped.
    Open(&'static str),
}

macro_rules! names {
    ($choice:ty) => {
        &{
            let mut names = [""; <$choice>::ALL.len()];
            let mut at = 0;
            while at < names.len() {
                names[at] = <$choice>::ALL[at].name();
                at += 1;
            }
            names
        }
    };
}

pub(crate) const CACHED: Label = Label::Listed("cached", &["false", "true"]);
pub(crate) const DIRECTION: Label = Label::Listed("direction", &["send", "recv"]);
pub(crate) const FAULT: Label = Label::Listed("fault", names!(Fault));
pub(crate) const FUNCTION: Label = Label::Listed("function", names!(Func));
pub(crate) const MEMORY: Label = Label::Listed("memory", &["host", "cuda"]);
pub(crate) const OUTCOME: Label = Label::Listed("outcome", &["failed", "aborted"]);
pub(crate) const PATH: Label = Label::Listed("path", &["eager", "write"]);
pub(crate) const SIZE: Label = Label::Listed("size", &SIZE_CLASSES);
pub(crate) const UNTIMED: Label = Label::Listed("cause", &["no_children", "unfinished"]);
pub(crate) const WAITING_FOR: Label = Label::Listed("waiting_for", names!(WaitFor));

impl Label {
    /// How many values are counted apart.
    pub(crate) const fn len(self) -> usize {
        match self {
            Self::Listed(_, values) => values.len(),
            Self::Rail => MAX_RAILS + 1,
            Self::Open(_) => 0,
        }
    }

    /// Spells the value numbered `index`.
    pub(crate) fn spell(self, index: usize, rails: &[RailId]) -> Labels {
        match (self, rails.get(index)) {
            (Self::Listed(name, values), _) => vec![(name, values[index].into())],
            (Self::Rail, Some((dev, rail))) => {
                vec![("device", dev.to_string()), ("rail", rail.to_string())]
            }
            (Self::Rail, None) => vec![("device", "other".into()), ("rail", "other".into())],
            (Self::Open(name), _) => vec![(name, String::new())],
        }
    }
}
