//! Turns events into Prometheus metrics.

use std::sync::Arc;

use fabtrace_sink::runtime::{Context, Output, StartError};

/// Starts the sink.
pub fn start(_context: &Context) -> Result<Arc<dyn Output>, StartError> {
    Err(StartError::new(
        "this build has no prometheus sink",
        "choose another",
    ))
}
