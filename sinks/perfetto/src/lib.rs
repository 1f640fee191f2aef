//! Writes events as a Perfetto trace.

use std::sync::Arc;

use fabtrace_sink::runtime::{Context, Output, StartError};

/// Starts the sink.
pub fn start(_context: &Context) -> Result<Arc<dyn Output>, StartError> {
    Err(StartError::new(
        "this build has no perfetto sink",
        "choose another",
    ))
}
