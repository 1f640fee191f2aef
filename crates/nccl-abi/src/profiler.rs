//! The profiler interface.
