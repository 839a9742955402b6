//! Comparing rules among the ranks of one host, which may never meet on the network.
//!
//! From 2.28, NCCL starts the tuner of every rank of a host, and then has those ranks wait for each
//! other without a time limit. So no rank may fail as its tuner starts. Each learns of a conflict by
//! that barrier, and fails at its first collective.
//!
//! Abstract socket names serve as locks that end with their process. A rank that has failed may
//! exit before another has looked, so each rank also has a mailbox, in which the news outlasts its
//! sender.

use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use weft_tuner::Shape;

/// What a rank holds for one communicator. On a host that allows no socket, it finds no conflict.
#[derive(Default)]
pub(super) struct Claim {
    /// The names that this rank was the first to take, in the order in which it must release them.
    names: Vec<UnixDatagram>,
    /// It is kept until the first collective. Any datagram in it reports a conflict.
    mailbox: Option<UnixDatagram>,
    has_conflict: bool,
}

impl Claim {
    /// `digest` is that of this rank's rules, if it has any.
    pub fn new(communicator: u64, shape: Shape, digest: Option<u32>) -> Self {
        let folder = format!("weft-tuner/{communicator:016x}/{}/{}", shape.nodes, shape.ranks);
        let name = |last: &str| format!("{folder}/{last}");
        let mailboxes = || (0..shape.ranks).map(|index| name(&index.to_string()));
        let mailbox = mailboxes().map(|it| take(&it)).find(|taken| !is_in_use(taken));
        let mut claim = Self { mailbox: mailbox.and_then(Result::ok), ..Self::default() };

        // A rank takes its names before it looks at the others, so of two ranks that differ, at
        // least one sees the other.
        let differs = match digest {
            None => {
                let _ = claim.hold(&name("no-rules"));
                is_taken(&name("rules"))
            }
            Some(digest) => {
                // Only the first rank with each set of rules asks for the name that all sets share.
                let is_first = claim.hold(&name(&format!("rules/{digest:08x}"))).is_ok();
                is_first && is_in_use(&claim.hold(&name("rules"))) || is_taken(&name("no-rules"))
            }
        };
        if differs {
            // Ranks that come later find this name, and the earlier ones have a mailbox by now.
            let _ = claim.hold(&name("conflict"));
            mailboxes().for_each(|it| _ = connect(&it).and_then(|socket| socket.send(&[0])));
        }
        claim.has_conflict = differs || is_taken(&name("conflict"));
        claim
    }

    /// Whether ranks of this host have different rules. It is asked at each collective, and only the
    /// first makes a system call.
    pub fn has_conflict(&mut self) -> bool {
        if let Some(mailbox) = self.mailbox.take() {
            self.has_conflict |= mailbox.recv(&mut [0]).is_ok();
        }
        self.has_conflict
    }

    fn hold(&mut self, name: &str) -> io::Result<()> {
        take(name).map(|socket| self.names.insert(0, socket))
    }
}

fn take(name: &str) -> io::Result<UnixDatagram> {
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    socket.set_nonblocking(true).map(|()| socket)
}

fn connect(name: &str) -> io::Result<UnixDatagram> {
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    socket.connect_addr(&SocketAddr::from_abstract_name(name)?).map(|()| socket)
}

fn is_taken(name: &str) -> bool {
    connect(name).is_ok()
}

fn is_in_use<T>(taken: &io::Result<T>) -> bool {
    taken.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
}
