//! Hosts as they really are: with bridges, firewalls, two IP versions and few descriptors.

#![cfg(feature = "recorder")]

mod descriptors;
mod failures;
mod interfaces;
mod rig;
