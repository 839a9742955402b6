//! Comparing rules among the ranks of one host, which may never meet on the network.
//!
//! Abstract socket names serve as locks that go with their process; nothing is sent. The first
//! rank with some rules takes a name made of their digest, and then the communicator's name. If
//! another rank holds that already, it has other rules.

use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use weft_tuner::Shape;

/// What a rank holds for one communicator.
pub(super) enum Claim {
    /// It has no rules, so it must look whether another has some.
    NoRules(String),
    /// It is the first with these rules. The communicator's name must go first, as it does here.
    First { _communicator: UnixDatagram, _rules: UnixDatagram },
    /// Another rank has spoken for the same rules, or the host gives no socket.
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

    /// For the first collective, by when NCCL has had every rank of the host make its claim.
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
