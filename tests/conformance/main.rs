//! The library's C tables, driven across processes with every byte checked.
//!
//! The test binary also runs by itself on another provider: see `support` for the variables that
//! say where the library is and which provider to use. `TEST_MAX_SIZE` leaves out larger messages.

mod abi;
mod callback;
mod connections;
mod efa;
mod errors;
mod events;
mod registration;
mod script;
mod transfers;
