//! The profiler's C tables.
