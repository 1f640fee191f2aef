//! Descriptions of events, for sinks and generators that treat them all alike.

use crate::{Event, Kind};

/// The struct of one event.
#[doc(hidden)]
pub trait Typed: Into<Event> {
    /// Its kind.
    const KIND: Kind;
}

/// What an event is called, what it means and which fields it has.
#[derive(Debug)]
#[non_exhaustive]
pub struct KindInfo {
    /// The name in every sink, such as `send_start`.
    pub name: &'static str,
    /// What it means.
    pub doc: &'static str,
    /// Its fields, in the order of their encoding.
    pub fields: &'static [FieldInfo],
}

/// One field of an event.
#[derive(Debug)]
#[non_exhaustive]
pub struct FieldInfo {
    /// The name in every sink. One that ends in `_ns` is in nanoseconds.
    pub name: &'static str,
    /// What it means.
    pub doc: &'static str,
    /// What it holds.
    pub ty: FieldType,
}

/// A set of named values.
#[cfg(feature = "exhaustive")]
#[doc(hidden)]
#[derive(Debug)]
pub struct ChoiceInfo {
    /// The name of its type.
    pub name: &'static str,
    /// What it tells.
    pub doc: &'static str,
    /// The name of each value, in the order of their encoding.
    pub values: &'static [&'static str],
    /// The meaning of each value.
    pub docs: &'static [&'static str],
}

/// What a field holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
pub enum FieldType {
    /// An unsigned number.
    Unsigned,
    /// A signed number.
    Signed,
    /// True or false.
    Flag,
    /// One of these names, encoded as its index.
    Choice(&'static [&'static str]),
    /// Text in an array of this many bytes.
    Text(usize),
}

impl FieldType {
    /// How many words its encoding takes.
    #[doc(hidden)]
    pub const fn words(self) -> usize {
        match self {
            Self::Text(size) => size / size_of::<u64>(),
            Self::Unsigned | Self::Signed | Self::Flag | Self::Choice(_) => 1,
        }
    }
}

/// The value of a field.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
pub enum Value<'a> {
    /// An unsigned number.
    Unsigned(u64),
    /// A signed number.
    Signed(i64),
    /// True or false.
    Flag(bool),
    /// Text, or the name of a choice.
    Text(&'a str),
}
