//! How a test and its ranks talk.

use std::fs;
use std::path::PathBuf;

use crate::wait_for;

/// Values by key, as files, so that they cross network namespaces and outlive their writer.
#[derive(Debug, Clone)]
pub struct Board(pub(crate) PathBuf);

impl Board {
    /// Publishes a value.
    pub fn put(&self, key: &str, value: impl AsRef<[u8]>) {
        let draft = self.0.join(format!(".{key}.{}", std::process::id()));
        fs::write(&draft, value).expect("the board can be written");
        fs::rename(draft, self.0.join(key)).expect("the board can be written");
    }

    /// A value, if it has been published.
    pub fn peek(&self, key: &str) -> Option<Vec<u8>> {
        fs::read(self.0.join(key)).ok()
    }

    /// Waits for a value.
    #[track_caller]
    pub fn get(&self, key: &str) -> Vec<u8> {
        wait_for(key, || self.peek(key))
    }
}
