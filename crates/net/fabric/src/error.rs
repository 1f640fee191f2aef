//! How a fabric says no.

use std::io;

/// A failed call or operation.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{call}: {detail}")]
pub struct Error {
    /// The call that failed, such as `fi_writemsg`.
    pub call: &'static str,
    /// What the provider said.
    pub detail: String,
    /// What the system called it, if it came from there.
    pub kind: Option<io::ErrorKind>,
}

impl Error {
    /// An error of `call`.
    pub fn new(call: &'static str, detail: impl ToString) -> Self {
        Self {
            call,
            detail: detail.to_string(),
            kind: None,
        }
    }

    /// An error that the system gave for `call`.
    pub fn of_system(call: &'static str, error: &io::Error) -> Self {
        Self {
            kind: Some(error.kind()),
            ..Self::new(call, error)
        }
    }
}

/// Why an operation was not posted. Nothing was started, and no completion will come.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Refusal {
    /// Back-pressure: poll, and then try again.
    Busy,
    /// Trying again will not help.
    Failed(Box<Error>),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Failed(Box::new(error))
    }
}
