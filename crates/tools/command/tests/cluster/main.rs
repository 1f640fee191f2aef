//! Agents, and the commands that ask them.

#![cfg(feature = "recorder")]

mod alerts;
mod files;
mod refusals;
mod rig;
mod trainer;
