//! Loads a user's sink from a shared library.

use std::path::Path;
use std::sync::Arc;

use fabtrace_sink::runtime::{Context, Output, StartError};

/// Starts the sink in the library at `path`.
pub fn start(_context: &Context, _path: &Path) -> Result<Arc<dyn Output>, StartError> {
    Err(StartError::new(
        "this build loads no sink libraries",
        "choose a built-in sink",
    ))
}
