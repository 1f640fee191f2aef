//! Loads a user's sink from a shared library.

mod foreign;
mod library;

use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use fabtrace_dispatch::{Background, Context, Output, StartError};
use fabtrace_guest::spawn;

use crate::foreign::Foreign;

/// How long a library may take to load and open, while the job waits to start.
const PATIENCE: Duration = Duration::from_secs(5);

/// Starts the sink in the library at `path`.
pub fn start(context: &Context, path: &Path) -> Result<Arc<dyn Output>, StartError> {
    let name = path.display().to_string();
    let (opened, wait) = mpsc::channel();
    let path = path.to_owned();
    // On a thread of ours, the library cannot hold up the job, and the threads that it starts
    // inherit a mask that leaves the host its signals.
    spawn("fabtrace-open", move || {
        let open = |table| Foreign::open(path.display().to_string(), table);
        let _ = opened.send(library::load(&path).and_then(open));
    })
    .map_err(StartError::no_thread)?;
    let sink = wait.recv_timeout(PATIENCE).map_err(|_| {
        let cause = format!("{name} did not open within {PATIENCE:?}");
        StartError::new(cause, "have it do slow work after `open`")
    })??;
    let output = Background::start(&name, context.settings.queue_size, sink);
    Ok(Arc::new(output.map_err(StartError::no_thread)?))
}
