//! How a rail reports a failure.

use crate::Error;

/// A failure on a [`Rail`](super::Rail).
pub enum Trouble<T> {
    /// A write or a read of ours has failed.
    Failed(T, Error),
    /// A packet of ours has failed. Its bytes come back, so that it can be sent again.
    Undelivered(T, Error, Vec<u8>),
    /// A transfer has failed, and the provider does not say whose it was. The rail still serves the
    /// other peers.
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
