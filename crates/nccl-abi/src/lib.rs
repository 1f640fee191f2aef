//! The C layouts of NCCL's plugin interfaces.
