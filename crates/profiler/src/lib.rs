//! Follows NCCL's operations from enqueue to their last byte.

pub mod join;
