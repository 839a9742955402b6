//! GPU-initiated networking: one rank of a group, with its windows.
//!
//! Each comm has a port to itself, so that its failure leaves send and receive working.

mod memory;
mod windows;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use weft_protocol::group::{Config, Group};
pub use weft_protocol::group::{MAX_RANKS, Place, Signal};
use weft_protocol::report::Report;
use weft_protocol::wire::Link;
use weft_protocol::{Handle, Introduction};
use weft_status::Kind;

use self::memory::Copier;
use self::windows::Windows;
use crate::port::{Machine, Port, PortOwner, Rails};
use crate::{Error, ErrorKind, HandleBytes, Network, Result, setup};

/// Room for a write on 4 rails from each of 32,000 ranks. A NIC may have less.
const LARGE_CQ_SIZE: usize = 1 << 17;
/// NCCL tests every unfinished request on each turn, and its host API may call nothing else.
const TESTS_PER_TICK: u8 = 8;
/// How long a collective spins before it starts to sleep between polls.
const SPIN: Duration = Duration::from_millis(2);

/// Rails that wait to join a group. Nothing drives them yet: what comes early waits in the network.
pub struct Listener {
    network: Arc<Network>,
    device: usize,
    unused: Mutex<Option<(Rails, Introduction)>>,
}

impl Listener {
    /// Opens rails on `device`, and gives the handle by which the other ranks reach them.
    pub fn open(network: Arc<Network>, device: i32) -> Result<(Self, HandleBytes)> {
        let index = network.index(device)?;
        network.check()?;
        let device = &network.devices[index];
        // Any rank may write at any time, so a large group needs the largest queues that the NIC has.
        let (usual, direct) =
            (network.settings.cq_size, device.rails[0].profile.writes_complete_on_nic);
        let cq_size = if direct { usual.max(LARGE_CQ_SIZE) } else { usual };
        let opened = Rails::open(&network, device, false, cq_size)
            .and_then(|rails| Ok((rails.introduce(&network)?, rails)));
        let (introduction, rails) =
            opened.map_err(|error| setup::explain_open_failure(&device.properties.name, &error))?;
        let handle = Handle {
            fabric: network.wire_protocol(device),
            endpoint: introduction.endpoint,
            listener: Link::new(0, weft_fabric::random() as u32),
            address: introduction.control.clone(),
        };
        Ok((
            Self { network, device: index, unused: Mutex::new(Some((rails, introduction))) },
            handle.encode(),
        ))
    }

    /// Joins the group whose ranks have these `handles`. It returns when all have called it.
    pub fn connect(&self, handles: &[&HandleBytes], rank: usize) -> Result<Comm> {
        let handles = handles
            .iter()
            .map(|bytes| Handle::decode(bytes))
            .collect::<Result<Vec<_>, _>>()
            .map_err(Error::argument)?;
        let (network, device) = (&self.network, &self.network.devices[self.device]);
        let (settings, mut unused) = (&network.settings, self.unused.lock());
        let used = || Error::argument("the listener has already joined a group");
        let (rails, introduction) = unused.as_ref().ok_or_else(used)?;
        let config = Config {
            introduction: introduction.clone(),
            fabric: network.wire_protocol(device),
            // `init` tried only the first NIC, so these rails must confirm that they write.
            direct: !network.stages_gin() && rails.writes_natively(),
            flushes: !network.writes_visible && !settings.gdr_flush_disable,
            connects: device.rails[0].profile.connects,
            min_stripe_bytes: network.min_stripe_bytes(),
            max_landings: rails.max_landings,
            connect_timeout: settings.connect_timeout,
            peer_timeout: settings.peer_timeout,
        };
        let rank = Rank {
            group: Group::new(config, &handles, rank, Instant::now())?,
            copier: Copier::default(),
            tests: 0,
        };
        let (rails, _) = unused.take().ok_or_else(used)?;
        let comm = Comm {
            owner: PortOwner::new(Port::new(network, device, rank, rails))?,
            windows: Mutex::new(Windows::new(network)),
            failure: OnceLock::new(),
        };
        comm.finish_gather()?;
        Ok(comm)
    }
}

/// What runs on a GIN comm's port.
pub(crate) struct Rank {
    group: Group,
    copier: Copier,
    /// The unfinished tests since the last tick.
    tests: u8,
}

impl Machine for Rank {
    const IS_WATCHED: bool = true;
    const KIND: Kind = Kind::Gin;

    fn tick(&mut self, rails: &mut Rails) -> bool {
        self.tests = 0;
        self.group.tick(rails, &mut self.copier, Instant::now())
    }

    fn end(&mut self, _: &mut Rails, abort: bool) {
        if abort { self.group.abort() } else { self.group.leave() }
    }

    fn has_ended(&self, abort: bool) -> bool {
        if abort { self.group.is_silent() } else { self.group.is_drained() }
    }

    fn dropped(&self) -> u64 {
        self.group.dropped()
    }

    fn report(&self, now: Instant) -> Report {
        self.group.report(now)
    }

    fn failure(&self) -> Option<String> {
        self.group.check().err().map(|failure| failure.to_string())
    }
}

/// One rank of a group. Any thread may call it. Dropping it closes it, and joins its GPU thread.
pub struct Comm {
    owner: PortOwner<Rank>,
    /// Locked for a whole registration, which the data path does not wait for.
    windows: Mutex<Windows>,
    /// The first failure, which every later call repeats.
    failure: OnceLock<Error>,
}

impl Comm {
    /// Puts `len` bytes `from` our window `to` that of `rank`, and then gives the `signal`.
    #[inline]
    pub fn put(
        &self,
        rank: usize,
        from: Place,
        to: Place,
        len: u64,
        signal: Option<Signal>,
    ) -> Result<usize> {
        self.call(|Rank { group, copier, .. }, rails| {
            let request = group.put(rank, from, to, len, signal)?;
            // Signals alone wait for the next progress call, and then share a packet.
            if len > 0 {
                group.transmit(rails, copier, rank);
            }
            Ok(request)
        })
    }

    /// Gets `len` bytes `from` the window of `rank` `to` ours, where the GPU sees them once it is done.
    pub fn get(&self, rank: usize, from: Place, to: Place, len: u64) -> Result<usize> {
        self.call(|Rank { group, .. }, _| Ok(group.get(rank, from, to, len)?))
    }

    /// Whether `request` is done. Once it is, it is forgotten.
    #[inline]
    pub fn test(&self, request: usize) -> Result<bool> {
        self.call(|rank, rails| {
            if rank.group.test(request)? {
                return Ok(true);
            }
            rank.tests += 1;
            if rank.tests == TESTS_PER_TICK {
                rank.tick(rails);
            }
            Ok(rank.group.test(request)?)
        })
    }

    /// Sends what waits, and applies what peers have sent.
    #[inline]
    pub fn progress(&self) -> Result<()> {
        self.call(|rank, rails| {
            rank.tick(rails);
            Ok(rank.group.check()?)
        })
    }

    /// The comm's failure, if it has one.
    pub fn check(&self) -> Result<()> {
        self.call(|rank, _| Ok(rank.group.check()?))
    }

    /// Drives the port until `done`. It holds the lock only for a turn, since NCCL's progress thread
    /// may be using the comm meanwhile.
    fn wait(&self, mut done: impl FnMut(&mut Rank, &mut Rails) -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        while !self.call(|rank, rails| {
            rank.tick(rails);
            done(rank, rails)
        })? {
            if start.elapsed() < SPIN {
                std::thread::yield_now()
            } else {
                std::thread::sleep(Duration::from_micros(200))
            }
        }
        Ok(())
    }

    fn finish_gather(&self) -> Result<()> {
        self.wait(|rank, _| Ok(!rank.group.is_gathering()?))
    }

    #[inline]
    fn call<T>(&self, body: impl FnOnce(&mut Rank, &mut Rails) -> Result<T>) -> Result<T> {
        self.owner.port.with(body).map_err(|error| self.explain(error))
    }

    #[cold]
    fn explain(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::Argument {
            return error;
        }
        self.failure
            .get_or_init(|| error.at(format_args!("GIN on {}", self.owner.port.place())))
            .clone()
    }
}
