//! Captures what would reach NCCL's logger.

use std::io::{self, Write};
use std::sync::{Mutex, Once};

use fabtrace_guest::lock;

static LOGGED: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// The warnings of every thread, and so of every test in the process.
#[derive(Debug)]
pub struct Warnings(());

impl Warnings {
    /// Starts to capture.
    pub fn capture() -> Self {
        static ONCE: Once = Once::new();
        ONCE.call_once(|| {
            let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
            subscriber.with_writer(|| Self(())).init();
        });
        Self(())
    }

    /// The warning that mentions `subject`. There must be exactly one.
    #[track_caller]
    pub fn only(&self, subject: &str) -> String {
        let all = lock(&LOGGED).clone();
        let about = Vec::from_iter(all.iter().filter(|line| line.contains(subject)));
        assert_eq!(about.len(), 1, "warnings about {subject} among {all:#?}");
        about[0].clone()
    }
}

impl Write for Warnings {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        lock(&LOGGED).push(String::from_utf8_lossy(line).into_owned());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
