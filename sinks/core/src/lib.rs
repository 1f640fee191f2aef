//! The events of fabtrace, and the interface of the sinks that receive them.
//!
//! Implement [`Sink`] to receive [`Record`]s on a thread of the sink's own. Traffic never waits for
//! a sink: what it cannot take in time is dropped and reported as [`event::Dropped`].
//! [`export_sink!`] makes a library of it that `FABTRACE_SINKS` can name.
//!
//! Later releases add events, fields and named values, so matches and patterns need a `_` or `..`.
//! Hidden items and the `exhaustive` feature belong to the plugin, and may change in any release.

#[doc(hidden)]
pub mod abi;
mod declare;
pub mod event;
mod field;
mod interest;
mod record;
mod schema;
mod values;

pub use event::{Event, Kind};
pub use field::Text;
pub use interest::Interest;
pub use record::{Record, Sink};
#[cfg(feature = "exhaustive")]
pub use schema::ChoiceInfo;
#[doc(hidden)]
pub use schema::Typed;
pub use schema::{FieldInfo, FieldType, KindInfo, Value};
