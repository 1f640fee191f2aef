//! A NCCL network plugin over libfabric, built to be observed.
