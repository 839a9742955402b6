//! How a rail reports a failure.

use crate::Error;

/// A failure on a [`Rail`](super::Rail).
pub enum Trouble<T> {
    /// A write or a read of ours has failed.
    Failed(T, Error),
    /// A packet of ours has failed. These were its bytes.
    Undelivered(T, Error, Vec<u8>),
    /// A transfer with one peer has failed, and the provider does not say with which. The rail
    /// still serves the others.
    Unattributed(Error),
    /// The rail is of no more use.
    Broken(Error),
}

impl<T> Trouble<T> {
    /// The cause of the failure.
    pub fn error(&self) -> &Error {
        match self {
            Self::Failed(_, error)
            | Self::Undelivered(_, error, _)
            | Self::Unattributed(error)
            | Self::Broken(error) => error,
        }
    }
}
