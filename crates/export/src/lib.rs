//! Merges the records of a job into one timeline.
