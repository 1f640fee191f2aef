//! Writes events as text or JSON lines, to a file per process in `FABTRACE_DIR`.

#![forbid(unsafe_code)]

mod callsite;
mod file;
mod filter;
mod format;
mod text;

use std::sync::Arc;

use fabtrace_dispatch::{Background, Context, Output, StartError};
use fabtrace_settings::LogFormat;

use crate::file::LogFile;
use crate::format::Lines;

/// Starts the sink. If it ran before in this process, it appends to the same file.
pub fn start(context: &Context) -> Result<Arc<dyn Output>, StartError> {
    let settings = &context.settings;
    let interest = filter::interest(&settings.log_filter)?;
    let extension = match settings.log_format {
        LogFormat::Text => "log",
        LogFormat::Json => "jsonl",
    };
    let name = format!("{}.{extension}", context.file_stem());
    let path = context.make_dir()?.join(name);
    let lines = Lines::new(settings.log_format);
    let file = LogFile::open(path.clone(), interest, lines).map_err(|error| {
        let cause = format!("cannot write {}: {error}", path.display());
        StartError::new(cause, "set FABTRACE_DIR to a folder that you can write")
    })?;
    let lost = file.lost();
    let queue =
        Background::start("log", settings.queue_size, file).map_err(StartError::no_thread)?;
    tracing::info!("the log sink writes to {}", path.display());
    Ok(Arc::new(queue.also_counting(lost)))
}
