//! What `listen` gives NCCL to carry to the sender.

use serde::{Deserialize, Serialize};

use super::introduction::Contact;
use super::numbers::Link;

/// The version of all wire formats. It is byte 4 of a handle in every release, and no endpoint sends
/// anything before it has seen its own version there.
pub const VERSION: u8 = 2;
const MAGIC: [u8; 4] = *b"WEFT";

/// How to reach a listener.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handle {
    /// Equal on endpoints whose providers understand each other.
    pub fabric: u32,
    /// The listener's endpoint.
    pub contact: Contact,
    /// The listener.
    pub listener: Link,
}

/// Why some bytes are not a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum HandleError {
    #[error("the handle is not from Weft; set NCCL_NET_PLUGIN=weft on every rank")]
    Foreign,
    #[error(
        "the peer speaks wire version {0} and this host version {VERSION}; install one release of Weft on all hosts"
    )]
    Version(u8),
    #[error("the handle is damaged")]
    Damaged,
}

impl Handle {
    /// NCCL's `NCCL_NET_HANDLE_MAXSIZE`.
    pub const BYTES: usize = 128;

    /// The bytes for NCCL. A second address that does not fit is left out; EFA's 32 bytes do fit.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        if postcard::to_slice(&(MAGIC, VERSION, self), &mut bytes).is_ok() {
            return bytes;
        }
        Self { contact: Contact { second: None, ..self.contact.clone() }, ..*self }.encode()
    }

    /// Reads what [`Self::encode`] wrote.
    pub fn decode(bytes: &[u8; Self::BYTES]) -> Result<Self, HandleError> {
        match (bytes.starts_with(&MAGIC), bytes[4]) {
            (true, VERSION) => {
                let handle = postcard::from_bytes::<Self>(&bytes[5..]).ok();
                handle
                    .filter(|it| !it.contact.first.as_bytes().is_empty())
                    .ok_or(HandleError::Damaged)
            }
            (true, version) => Err(HandleError::Version(version)),
            (false, _) => Err(HandleError::Foreign),
        }
    }
}
