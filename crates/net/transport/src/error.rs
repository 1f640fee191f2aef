//! What can go wrong.

use std::sync::Arc;

use fabtrace_fabric::Refusal;
use fabtrace_sink::event::Fault;

use crate::wire::LineMessage;

/// Why a connection failed for good. It was logged when it happened.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// The kind of cause.
    pub fault: Fault,
    /// The peer, the rail and the cause, in words.
    pub message: String,
}

/// A failed call of an engine.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The caller passed something wrong. Nothing has changed.
    #[error("{0}")]
    Invalid(Box<str>),
    /// This host could not provide what the call needs.
    #[error(transparent)]
    System(Box<fabtrace_fabric::Error>),
    /// The connection has failed. Each later call on it says the same.
    #[error(transparent)]
    Failed(Arc<Failure>),
}

impl Error {
    /// An error of the caller's.
    #[cold]
    pub fn invalid(what: impl ToString) -> Self {
        Self::Invalid(what.to_string().into())
    }

    #[cold]
    pub(crate) fn stale(what: &str) -> Self {
        Self::invalid(format_args!(
            "the {what} is not open: it has ended, or it never existed"
        ))
    }
}

impl From<fabtrace_fabric::Error> for Error {
    fn from(error: fabtrace_fabric::Error) -> Self {
        Self::System(Box::new(error))
    }
}

/// A cause of failure, before it is put to a connection.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Cause {
    pub(crate) fault: Fault,
    /// The rail at fault, if one is.
    pub(crate) rail: Option<u8>,
    pub(crate) detail: String,
    /// Whether the peer said so, and therefore lived.
    pub(crate) reported: bool,
}

impl Cause {
    #[cold]
    pub(crate) fn new(fault: Fault, detail: impl ToString) -> Self {
        Self {
            fault,
            rail: None,
            detail: detail.to_string(),
            reported: false,
        }
    }

    pub(crate) fn on_rail(self, rail: u8) -> Self {
        Self {
            rail: Some(rail),
            ..self
        }
    }

    #[cold]
    pub(crate) fn fabric(error: &fabtrace_fabric::Error, rail: u8) -> Self {
        Self::new(Fault::Fabric, error).on_rail(rail)
    }

    /// No packets could be made. Another rail would not help.
    #[cold]
    pub(crate) fn memory(error: fabtrace_fabric::Error) -> Self {
        Self::new(Fault::Fabric, error)
    }

    /// Nothing for back-pressure, which passes.
    pub(crate) fn refusal(refusal: Refusal, rail: u8) -> Result<(), Self> {
        match refusal {
            Refusal::Busy => Ok(()),
            Refusal::Failed(error) => Err(Self::fabric(&error, rail)),
        }
    }

    /// Whether it may only be a symptom. The fabric often notices a lost peer first, but only the
    /// lifeline knows what became of it.
    pub(crate) fn is_provisional(&self) -> bool {
        self.fault == Fault::Fabric && !self.reported
    }

    /// Whether `later` explains this cause.
    pub(crate) fn yields_to(&self, later: &Self) -> bool {
        // A peer without descriptors says so only once it hears that a rail is silent.
        let is_explained = self.blames_rails() && later.fault == Fault::Exhausted;
        is_explained || (self.is_provisional() && later.fault != Fault::Fabric)
    }

    /// Whether it casts doubt on this host's own rails, so that work which needs no peer may never
    /// end either.
    pub(crate) fn blames_rails(&self) -> bool {
        matches!(self.fault, Fault::RailDead | Fault::Mtu | Fault::Fabric)
    }

    /// Its kind for our own connections, which a peer closes by giving up or by running out.
    pub(crate) fn own_fault(&self) -> Fault {
        match self.fault {
            Fault::Aborted | Fault::Exhausted if self.reported => Fault::PeerClosed,
            fault => fault,
        }
    }

    /// What the peer is told.
    pub(crate) fn message(&self) -> LineMessage {
        LineMessage::Fault {
            fault: self.fault,
            rail: self.rail,
            detail: self.detail.as_str().into(),
        }
    }

    #[cold]
    pub(crate) fn protocol(what: impl std::fmt::Display) -> Self {
        Self::new(
            Fault::Protocol,
            format_args!("the peer broke the protocol: {what}"),
        )
    }

    #[cold]
    pub(crate) fn oversize(size: usize, capacity: usize) -> Self {
        let detail =
            format!("a send of {size} bytes is larger than its receive of {capacity} bytes");
        Self::new(Fault::Oversize, detail)
    }
}
