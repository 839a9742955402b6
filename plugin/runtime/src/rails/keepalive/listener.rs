//! The keepalive's listening end, to which *watchers* connect.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SocketFlags, accept_with};
use socket2::{Socket, TcpKeepalive};

use super::socket::{Greeting, greeting, socket};
use crate::fork::Uninherited;

/// The most watchers whose connections we take. Further ones wait in the kernel, without a greeting.
const MAX_WATCHERS: usize = 4096;
/// How many watchers one sweep looks at.
const WATCHERS_PER_SWEEP: usize = 32;
/// After this much silence the kernel probes a watcher, in case its close was lost.
const WATCHER_IDLE: Duration = Duration::from_secs(600);

pub(super) struct Listener {
    socket: Uninherited<Socket>,
    greeting: Greeting,
    watchers: Vec<Uninherited<Socket>>,
    /// The index at which the next sweep starts.
    next_watcher: usize,
}

impl Listener {
    pub fn open(ip: IpAddr, identity: u64) -> io::Result<Self> {
        let socket = Uninherited::new(socket((ip, 0).into())?);
        // Users with a firewall open this range for libfabric, so the listener keeps to it too.
        let bound =
            |end| std::env::var(format!("FI_TCP_PORT_{end}_RANGE")).ok()?.trim().parse().ok();
        let range = bound("LOW").zip(bound("HIGH")).filter(|(low, high)| low <= high);
        let (low, high): (u16, u16) = range.unwrap_or((0, 0));
        // With a random start, a process that replaces this one seldom takes the same TCP port.
        let start = low + (identity % (u64::from(high - low) + 1)) as u16;
        let mut ports = (start..=high).chain(low..start);
        if !ports.any(|port| socket.bind(&SocketAddr::from((ip, port)).into()).is_ok()) {
            return Err(io::Error::last_os_error());
        }
        // Accepted sockets inherit this.
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(WATCHER_IDLE))?;
        socket.listen(MAX_WATCHERS as i32)?;
        Ok(Self { socket, greeting: greeting(identity), watchers: Vec::new(), next_watcher: 0 })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()?.as_socket().ok_or_else(|| ErrorKind::Unsupported.into())
    }

    /// Greets at least one new watcher, and more until `deadline`. Returns whether time ran out.
    pub fn greet(&mut self, deadline: Instant) -> bool {
        while self.watchers.len() < MAX_WATCHERS
            && let Ok(fd) = accept_with(&*self.socket, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC)
        {
            let watcher = Uninherited::new(Socket::from(fd));
            // If this fails the watcher has left, which a sweep will find.
            let _ = watcher.send_with_flags(&self.greeting, libc::MSG_NOSIGNAL);
            self.watchers.push(watcher);
            if Instant::now() >= deadline {
                return true;
            }
        }
        false
    }

    /// Looks at the next few watchers, and closes the connections of those that have left. It deals
    /// with at least one, and with more until `deadline`.
    pub fn sweep(&mut self, deadline: Instant) {
        if self.next_watcher >= self.watchers.len() {
            self.next_watcher = 0;
        }
        let start = self.next_watcher;
        let slice = self.watchers[start..].iter().take(WATCHERS_PER_SWEEP);
        let mut fds: ArrayVec<_, WATCHERS_PER_SWEEP> =
            slice.map(|watcher| PollFd::new(&**watcher, PollFlags::IN)).collect();
        self.next_watcher += fds.len();
        if fds.is_empty() || poll(&mut fds, Some(&Timespec::default())).unwrap_or(0) == 0 {
            return;
        }
        let ready = (start..).zip(fds).filter(|(_, fd)| !fd.revents().is_empty());
        let ready: ArrayVec<_, WATCHERS_PER_SWEEP> = ready.map(|(index, _)| index).collect();
        // This goes backwards, so that a removal moves none of the watchers still to be looked at.
        for &index in ready.iter().rev() {
            // A query is read and dropped. Unread data would turn our close into a reset.
            let has_left = match (&*self.watchers[index]).read(&mut [0; 256]) {
                Ok(len) => len == 0,
                Err(error) => error.kind() != ErrorKind::WouldBlock,
            };
            if has_left {
                self.watchers.swap_remove(index);
            }
            if Instant::now() >= deadline {
                break;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpStream;

    use super::*;

    #[test]
    fn with_no_time_to_spare_each_call_serves_one_watcher_and_all_are_served_in_the_end() {
        const WATCHERS: usize = 3 * WATCHERS_PER_SWEEP + 1;
        let mut listener = Listener::open([127, 0, 0, 1].into(), 7).unwrap();
        let (address, past) = (listener.address().unwrap(), Instant::now());
        let mut streams: Vec<_> =
            (0..WATCHERS).map(|_| TcpStream::connect(address).unwrap()).collect();
        for greeted in 1..=WATCHERS {
            while !listener.greet(past) {}
            assert_eq!(listener.watchers.len(), greeted);
        }
        assert!(!listener.greet(past));
        for stream in &mut streams {
            let mut heard = Greeting::default();
            stream.read_exact(&mut heard).unwrap();
            assert_eq!(heard, greeting(7));
        }
        streams.truncate(1);
        while let before @ 2.. = listener.watchers.len() {
            listener.sweep(past);
            assert!(listener.watchers.len() >= before - 1);
            assert!(past.elapsed() < Duration::from_secs(30), "{before} watchers remain");
        }
        let remaining = listener.watchers[0].peer_addr().unwrap().as_socket();
        assert_eq!(remaining, streams[0].local_addr().ok());
    }
}
