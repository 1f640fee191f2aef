//! Offers events as LTTng tracepoints.

use std::sync::Arc;

use fabtrace_sink::runtime::{Context, Output, StartError};

/// Starts the sink.
pub fn start(_context: &Context) -> Result<Arc<dyn Output>, StartError> {
    Err(StartError::new(
        "this build has no lttng sink",
        "choose another",
    ))
}
