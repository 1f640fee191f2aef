//! Switches sinks in a running process.
