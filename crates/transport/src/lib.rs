//! The wire protocol, with no I/O of its own.
