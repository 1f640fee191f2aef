//! Finds the rank or rail that holds a job up.
