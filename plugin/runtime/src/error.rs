//! What goes back to NCCL: a kind, which becomes its result code, and a message for the log.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use weft_protocol::{Failure, Fault};

/// Whose fault an error is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The arguments of this call are wrong. The call has changed nothing.
    Argument,
    /// The job's settings are wrong, or its calls do not fit together.
    Usage,
    /// Something on this host has failed.
    System,
    /// The peer or the network has failed.
    Remote,
    /// Weft has a bug.
    Internal,
}

/// A failure, in words that say what to do about it.
#[derive(Clone, Debug)]
pub struct Error(Arc<(ErrorKind, String, AtomicBool)>);

#[allow(missing_docs)]
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    #[allow(missing_docs)]
    #[cold]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new((kind, message.to_string(), AtomicBool::new(true))))
    }

    /// An error of kind [`ErrorKind::Argument`].
    #[cold]
    pub fn argument(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Argument, message)
    }

    /// What a call gets once its communicator has gone.
    pub(crate) fn finalized() -> Self {
        Self::new(ErrorKind::Usage, "the communicator has been finalized")
    }

    /// The error for a panic that was caught with `payload`.
    #[cold]
    pub fn from_panic(payload: &(dyn Any + Send)) -> Self {
        let text = weft_gpu::panic_text(payload);
        Self::new(ErrorKind::Internal, format_args!("a bug in Weft: {text}"))
    }

    #[allow(missing_docs)]
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    /// Returns true only the first time that it is called on this error or any clone of it.
    pub fn is_unreported(&self) -> bool {
        self.0.2.swap(false, Ordering::Relaxed)
    }

    /// Puts `place` before the message.
    #[cold]
    pub(crate) fn at(&self, place: impl fmt::Display) -> Self {
        Self::new(self.kind(), format_args!("{place}: {self}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl std::error::Error for Error {}

impl From<Failure> for Error {
    #[cold]
    fn from(failure: Failure) -> Self {
        let kind = match &failure {
            Failure::Misuse(_) | Failure::OtherFabric | Failure::OutsideWindow { .. } => {
                ErrorKind::Argument
            }
            Failure::Oversized { .. } | Failure::Disagreement { .. } => ErrorKind::Usage,
            Failure::Aborted
            | Failure::Dropped
            | Failure::TooManyConnections(_)
            | Failure::TooManyRanks(_) => ErrorKind::System,
            Failure::Nic(error) if error.fault == Fault::Local => ErrorKind::System,
            Failure::Nic(_)
            | Failure::Lost
            | Failure::NoWindow
            | Failure::PeerAborted
            | Failure::PeerClosed
            | Failure::Rank { .. }
            | Failure::Refused
            | Failure::ReportedBy(_)
            | Failure::TimedOut(_)
            | Failure::Violation(_) => ErrorKind::Remote,
        };
        Self::new(kind, failure)
    }
}

impl From<Box<Failure>> for Error {
    #[cold]
    #[inline(never)]
    fn from(failure: Box<Failure>) -> Self {
        Self::from(*failure)
    }
}

impl From<weft_fabric::Error> for Error {
    fn from(error: weft_fabric::Error) -> Self {
        Self::new(ErrorKind::System, error)
    }
}

impl From<weft_gpu::Error> for Error {
    fn from(error: weft_gpu::Error) -> Self {
        Self::new(if error.is_system() { ErrorKind::System } else { ErrorKind::Argument }, error)
    }
}
