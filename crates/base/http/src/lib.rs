//! Serves and fetches pages within bounds, with a token and over TLS.
//!
//! hyper and rustls do the work. This crate adds the limits, and the words for each refusal. It is
//! for the command alone: the library inside a training process has no async runtime.

#![forbid(unsafe_code)]

mod client;
mod secrets;
mod server;

use std::io;

pub use client::{Client, Failure};
pub use hyper::StatusCode;
pub use secrets::{Authority, Identity, SecretError, Token};
pub use server::{Reply, Request, Server};

/// A runtime that runs on the thread that drives it.
pub fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
}
