//! Comparing rules among the ranks of one host, which may never meet on the network.
//!
//! Abstract socket names serve as locks that end with their process; nothing is sent. The first
//! rank with a given set of rules binds a name made of their digest, and then the communicator's
//! name. If another rank holds the communicator's name already, that rank has other rules.

use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use weft_tuner::Shape;

/// What a rank holds for one communicator.
pub(super) enum Claim {
    /// This rank has no rules, so it must later check that no other rank holds this name.
    NoRules(String),
    /// This rank is the first with its rules. The communicator's name must be released first, so it
    /// is the first field.
    First { _communicator: UnixDatagram, _rules: UnixDatagram },
    /// Another rank holds the names for the same rules, or the host allows no socket.
    Nothing,
}

/// Ranks of this host have different rules.
pub(super) struct Conflict;

impl Claim {
    pub fn new(communicator: u64, shape: Shape, digest: Option<u32>) -> Result<Self, Conflict> {
        let name = format!("weft-tuner/{communicator:016x}/{}/{}", shape.nodes, shape.ranks);
        let Some(digest) = digest else { return Ok(Self::NoRules(name)) };
        let Ok(_rules) = take(&format!("{name}/{digest:08x}")) else { return Ok(Self::Nothing) };
        match take(&name) {
            Ok(_communicator) => Ok(Self::First { _communicator, _rules }),
            Err(error) if error.kind() == ErrorKind::AddrInUse => Err(Conflict),
            Err(_) => Ok(Self::Nothing),
        }
    }

    /// Fails if this rank has no rules and another rank has some. It is called at each collective,
    /// and by the first one NCCL has had every rank of the host make its claim.
    pub fn settle(&mut self) -> Result<(), Conflict> {
        if let Self::NoRules(name) = self {
            if is_taken(name).is_ok() {
                return Err(Conflict);
            }
            *self = Self::Nothing;
        }
        Ok(())
    }
}

fn take(name: &str) -> io::Result<UnixDatagram> {
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)
}

fn is_taken(name: &str) -> io::Result<()> {
    UnixDatagram::unbound()?.connect_addr(&SocketAddr::from_abstract_name(name)?)
}
