//! Why a call from NCCL failed.

use fabtrace_transport::wire::Malformed;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Transport(#[from] fabtrace_transport::Error),
    #[error("cannot connect with this handle: {0}")]
    Handle(#[from] Malformed),
    #[error("{0}")]
    Settings(Box<str>),
    #[error("init has not been called, or did not succeed")]
    NotStarted,
    #[error("a bug in fabtrace stopped this device's connections; see the panic on standard error")]
    Panicked,
    #[error("the process is exiting")]
    Exiting,
}

impl Error {
    /// An error of the caller's.
    pub(crate) fn invalid(what: impl ToString) -> Self {
        fabtrace_transport::Error::invalid(what).into()
    }
}

impl From<fabtrace_fabric::Error> for Error {
    fn from(error: fabtrace_fabric::Error) -> Self {
        Self::Transport(error.into())
    }
}
