//! The protocol on the simulator, under every provider's rules.
//!
//! Each scenario runs with several seeds. `PROTOCOL_SEEDS=500` runs more of them.

mod arguments;
mod chaos;
mod failover;
mod faults;
mod gpu;
mod hostile;
mod leaving;
mod rig;
mod set_up;
mod sharing;
mod story;
mod traffic;
