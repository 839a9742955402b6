//! The sockets that libfabric forgets when an endpoint closes.
//!
//! The tcp providers keep no list of the connections that they have accepted and not yet heard from,
//! so closing an endpoint leaves those open. Polling first would not do, since a peer speaks only
//! when its own provider is polled. Such a socket is known by its local address, which is the
//! endpoint's. Nothing else can bind that address while the endpoint listens.

use std::ffi::c_int;
use std::os::fd::{BorrowedFd, RawFd};
use std::{fs, io};

/// A descriptor, and the inode that tells its socket from a later one with the same number.
type Socket = (RawFd, u64);

/// Closes the forgotten sockets of one rail when it is dropped. It must be dropped after the rail's
/// domain.
#[derive(Default)]
pub(super) struct Sweeper {
    /// Where the rail's endpoints listen, as socket addresses.
    addresses: Vec<Vec<u8>>,
    /// The sockets that had those addresses before the rail accepted any. With a range of ports, an
    /// endpoint may listen on the port of someone else's connection.
    foreign: Vec<Socket>,
    accepted: Vec<Socket>,
    /// Whether the rail has been polled. Until then it has accepted no connection.
    pub was_polled: bool,
}

impl Sweeper {
    /// A sweeper for endpoints that listen at `addresses`, and have not been polled yet.
    pub fn new(addresses: Vec<Vec<u8>>) -> Self {
        match sockets_at(&addresses) {
            Ok(foreign) => Self { addresses, foreign, accepted: Vec::new(), was_polled: false },
            Err(error) => {
                log::debug!("sockets that libfabric forgets will stay open: {error}");
                Self::default()
            }
        }
    }

    /// Lists the sockets that the endpoints have accepted. They must still be listening.
    pub fn find_accepted(&mut self) {
        if self.was_polled && !self.addresses.is_empty() {
            self.accepted = sockets_at(&self.addresses).unwrap_or_default();
            self.accepted.retain(|socket| !self.foreign.contains(socket));
        }
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        for &(fd, _) in self.accepted.iter().filter(|&&(fd, was)| inode(fd) == Some(was)) {
            // SAFETY: the rail's provider accepted this socket, and has been closed without closing
            // it. So the socket has no owner.
            unsafe { libc::close(fd) };
        }
    }
}

/// The TCP sockets of this process whose local address is one of `addresses`.
fn sockets_at(addresses: &[Vec<u8>]) -> io::Result<Vec<Socket>> {
    let names = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let is_wanted = |fd| is_at(fd, addresses) && is_stream(fd);
    let found = names.filter_map(|name| name.to_str()?.parse().ok()).filter(|&fd| is_wanted(fd));
    // Another thread may have closed a descriptor meanwhile and opened something else under its
    // number, so each is checked again.
    let confirmed = found.filter_map(|fd| Some((fd, inode(fd)?))).filter(|&(fd, _)| is_wanted(fd));
    Ok(confirmed.collect())
}

fn is_at(fd: RawFd, addresses: &[Vec<u8>]) -> bool {
    let mut name = [0u8; size_of::<libc::sockaddr_in6>()];
    let mut len = name.len() as libc::socklen_t;
    // SAFETY: there is room for as many bytes as `len` says, and the call changes no descriptor.
    let status = unsafe { libc::getsockname(fd, name.as_mut_ptr().cast(), &raw mut len) };
    status == 0 && addresses.iter().any(|address| name.get(..len as usize) == Some(address))
}

fn is_stream(fd: RawFd) -> bool {
    let (mut kind, mut len): (c_int, _) = (0, size_of::<c_int>() as libc::socklen_t);
    // SAFETY: there is room for as many bytes as `len` says, and the call changes no descriptor.
    let status = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_TYPE, (&raw mut kind).cast(), &raw mut len)
    };
    status == 0 && kind == libc::SOCK_STREAM
}

/// The inode of a socket, or `None` unless the descriptor is an open socket.
fn inode(fd: RawFd) -> Option<u64> {
    // SAFETY: the descriptor is only asked what it is, which fails if it has been closed.
    let status = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(fd) }).ok()?;
    (status.st_mode & libc::S_IFMT == libc::S_IFSOCK).then_some(status.st_ino)
}
