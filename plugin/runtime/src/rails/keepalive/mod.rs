//! Whether a peer's kernel still answers, on tcp.
//!
//! libfabric reports neither a closed socket nor a silent host. So each port listens on a socket of
//! its own, and a peer that is kept waiting connects to it with keep-alive on. A killed process
//! closes that connection at once, and a stopped one leaves it up.
//!
//! Another process may take the address of one that has died, so the listener greets each watcher
//! with its port's identity. A stopped process cannot greet, so the lack of a greeting proves nothing.

mod listener;
mod socket;
mod watch;

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use weft_protocol::wire::Address;

use self::listener::Listener;
use self::watch::{Loss, Watch};

/// A call of `tidy` starts no further work after this long.
const TIDY_BUDGET: Duration = Duration::from_micros(25);
/// How many watches a call of `tidy` looks at.
const WATCHES_PER_TIDY: usize = 16;

pub(super) struct Keepalive {
    listener: Listener,
    /// By the peer's identity.
    watches: BTreeMap<u64, Watch>,
    /// The peer at which the next `tidy` resumes.
    next_watch: u64,
    peer_timeout: Duration,
}

impl Keepalive {
    /// Listens at `ip` for the peers of the port that has this `identity`.
    pub fn open(ip: IpAddr, identity: u64, peer_timeout: Duration) -> io::Result<Self> {
        let listener = Listener::open(ip, identity)?;
        Ok(Self { listener, watches: BTreeMap::new(), next_watch: 0, peer_timeout })
    }

    /// The listener's address, encoded as the TCP port followed by the IP address.
    pub fn address(&self) -> Option<Address> {
        let address = self.listener.address().ok()?;
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        Address::new(&[&address.port().to_le_bytes()[..], &ip].concat())
    }

    /// Fails, with the likely cause, once the `peer` with this identity is dead. A peer that cannot be
    /// asked counts as alive. Call it every second for as long as the peer is awaited in silence.
    pub fn check(&mut self, peer: u64, address: &Address) -> Result<(), String> {
        let Some(address) = decode(address) else { return Ok(()) };
        let now = Instant::now();
        let watch = self.watches.entry(peer).or_insert_with(|| Watch::new(peer, address, now));
        watch.check(now, self.peer_timeout).map_err(|loss| match loss {
            Loss::Closed => "the peer's sockets have closed; its process has probably ended, or \
                             has aborted the communicator"
                .to_owned(),
            Loss::Replaced => format!(
                "something else now listens at {address}; the peer's process has probably ended, \
                 or has aborted the communicator"
            ),
            Loss::Silent => {
                format!("{} does not answer; that host is probably down or cut off", address.ip())
            }
        })
    }

    pub fn forget(&mut self, peer: u64) {
        self.watches.remove(&peer);
    }

    /// Does a bounded share of the upkeep: it greets new watchers, closes the connections of those
    /// that have left, and stops probing peers that are no longer awaited.
    ///
    /// Returns whether watchers may still be waiting for a greeting, so that it should run again soon.
    pub fn tidy(&mut self) -> bool {
        let now = Instant::now();
        let deadline = now + TIDY_BUDGET;
        let has_backlog = self.listener.greet(deadline);
        self.listener.sweep(deadline);
        let first = std::mem::take(&mut self.next_watch);
        for (count, (&peer, watch)) in self.watches.range_mut(first..).enumerate() {
            if count == WATCHES_PER_TIDY || (count > 0 && Instant::now() >= deadline) {
                self.next_watch = peer;
                break;
            }
            watch.stop_probing_if_idle(now);
        }
        has_backlog
    }
}

fn decode(address: &Address) -> Option<SocketAddr> {
    let (&port, ip) = address.as_bytes().split_first_chunk()?;
    let ip = <[u8; 4]>::try_from(ip)
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(ip).map(IpAddr::from));
    Some((ip.ok()?, u16::from_le_bytes(port)).into())
}
