//! Writes events as text or JSON lines.

use std::sync::Arc;

use fabtrace_sink::runtime::{Context, Output, StartError};

/// Starts the sink.
pub fn start(_context: &Context) -> Result<Arc<dyn Output>, StartError> {
    Err(StartError::new(
        "this build has no log sink",
        "choose another",
    ))
}
