//! In-memory fabrics for tests and benchmarks.
