//! Drives any NCCL net plugin through its C tables, as NCCL does.
