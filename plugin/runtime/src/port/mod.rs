//! A port: the rails of one communicator on one device and what runs on them, behind one lock.

mod checksum;
mod health;
mod keepalive;
mod memory;
mod placement;
mod publisher;
mod rails;
mod registry;
mod status;
mod uninherited;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use weft_protocol::report::Report;
use weft_protocol::{Address, Config, Endpoint, Failure};
use weft_status::Kind;

pub(crate) use self::placement::order_stores;
pub(crate) use self::publisher::Publisher;
pub(crate) use self::rails::{Rails, rail_options};
pub use self::registry::MemoryHandle;
pub(crate) use self::registry::Wanted;
use crate::housekeeping::{self, Charge};
use crate::network::Device;
use crate::{Error, ErrorKind, GpuDirect, Network, Result};

/// How long a closing port waits for its peers to confirm that they have all that it sent.
const LINGER: Duration = Duration::from_millis(500);
/// How long a port that is aborted, or whose process exits, tries to tell its peers.
const ABORT_LINGER: Duration = Duration::from_millis(100);

/// What runs on a port's rails: an endpoint for send and receive, or one rank of a GIN group.
pub(crate) trait Machine: Send + 'static {
    /// Whether peers watch it although they wait for nothing, so that it must say when it leaves.
    const IS_WATCHED: bool = false;
    const KIND: Kind;

    /// Drives it, and returns whether the network had news.
    fn tick(&mut self, rails: &mut Rails) -> bool;
    /// Begins to close, or with `abort` to fail, and tells the peers.
    fn end(&mut self, rails: &mut Rails, abort: bool);
    /// Whether closing the rails would keep nothing from a peer. After an `abort`, only news counts.
    fn has_ended(&self, abort: bool) -> bool;
    /// How many messages it has ignored.
    fn dropped(&self) -> u64;
    /// What it has carried, and what it waits for.
    fn report(&self, now: Instant) -> Report;
    /// Why nothing on it works any more, if so.
    fn failure(&self) -> Option<String>;
}

impl Machine for Endpoint {
    const KIND: Kind = Kind::Net;

    fn tick(&mut self, rails: &mut Rails) -> bool {
        self.tick(rails, Instant::now())
    }

    fn end(&mut self, rails: &mut Rails, abort: bool) {
        // Otherwise each connection has said its own farewell.
        if abort {
            self.abort(rails);
        }
    }

    fn has_ended(&self, abort: bool) -> bool {
        if abort { self.is_silent() } else { self.is_drained() }
    }

    fn dropped(&self) -> u64 {
        self.dropped()
    }

    fn report(&self, now: Instant) -> Report {
        self.report(now)
    }

    fn failure(&self) -> Option<String> {
        self.is_broken().then(|| "every connection has failed; the job's log says why".to_owned())
    }
}

pub(crate) struct Port<M = Endpoint> {
    state: Mutex<Result<Box<Open<M>>>>,
    id: u64,
    host: String,
    device: String,
    gpudirect: Option<GpuDirect>,
    pub flushes: bool,
    /// How many times in a row the housekeeping thread has found it locked.
    missed: AtomicU32,
}

struct Open<M> {
    machine: M,
    rails: Rails,
    /// Whether NCCL has called since the housekeeping thread last looked.
    attended: bool,
}

impl Port {
    pub fn open(network: &Network, device: &Device) -> Result<Self, weft_fabric::Error> {
        let settings = &network.settings;
        let mut rails =
            Rails::open(network, device, settings.eager_max_size.is_some(), settings.cq_size)?;
        let config = Config {
            introduction: rails.introduce(network)?,
            fabric: network.wire_protocol(device),
            min_stripe_bytes: network.min_stripe_bytes(),
            threaded_bytes: rails.has_threads().then_some(settings.rail_thread_min_size as u32),
            small_bytes: device.rails[0].profile.small_bytes,
            bounce_buffers: rails.bounce_buffers(),
            max_landings: rails.max_landings,
            connect_timeout: settings.connect_timeout,
            peer_timeout: settings.peer_timeout,
            checksums: settings.checksum,
        };
        Ok(Self::new(network, device, Endpoint::new(&mut rails, config, Instant::now()), rails))
    }

    pub fn is_usable(&self) -> bool {
        self.state.lock().as_ref().is_ok_and(|open| !open.machine.is_broken())
    }

    /// A peer's address, for messages.
    pub fn describe(&self, address: &Address) -> String {
        self.with(|_, rails| Ok(rails.describe(address))).unwrap_or_else(|_| "a peer".to_owned())
    }
}

impl<M: Machine> Port<M> {
    pub fn new(network: &Network, device: &Device, machine: M, rails: Rails) -> Self {
        static PORTS: AtomicU64 = AtomicU64::new(0);
        Self {
            id: PORTS.fetch_add(1, Ordering::Relaxed),
            state: Mutex::new(Ok(Box::new(Open { machine, rails, attended: true }))),
            missed: AtomicU32::new(0),
            host: network.host.clone(),
            device: device.properties.name.clone(),
            gpudirect: network.gpudirect.clone(),
            flushes: !network.settings.gdr_flush_disable,
        }
    }

    /// Runs `body` under the lock, unless the port is closed.
    #[inline(always)]
    pub fn with<T>(&self, body: impl FnOnce(&mut M, &mut Rails) -> Result<T>) -> Result<T> {
        run(&mut self.state.lock(), |open| {
            open.attended = true;
            body(&mut open.machine, &mut open.rails)
        })
    }

    /// As [`Self::with`], for clearing up, which a closed port has no need of.
    pub fn tidy(&self, body: impl FnOnce(&mut M, &mut Rails)) {
        if !housekeeping::is_forked_child() {
            let _ = self.with(|machine, rails| {
                body(machine, rails);
                Ok(())
            });
        }
    }

    /// This end, for messages.
    pub fn place(&self) -> String {
        format!("{} ({})", self.host, self.device)
    }

    /// Fails all that uses the port and closes its rails, which alone stops transfers under way.
    pub fn abort(&self) {
        tracing::info!(
            "{}: memory was released with transfers in flight; closing the communicator's endpoints",
            self.device
        );
        self.end(true, ABORT_LINGER, Failure::Aborted.into());
    }

    fn end(&self, abort: bool, linger: Duration, afterwards: Error) {
        let mut state = self.state.lock();
        let ended = run(&mut state, |open| {
            open.wind_up(abort, linger);
            let Open { machine, rails, .. } = open;
            tracing::debug!(
                "{}: closing endpoints; {} late or foreign messages were dropped; {}",
                self.device,
                machine.dropped(),
                rails.health
            );
            Ok(())
        });
        if ended.is_ok() {
            *state = Err(afterwards);
        }
    }
}

impl<M: Machine> Open<M> {
    fn wind_up(&mut self, abort: bool, linger: Duration) {
        let (Self { machine, rails, .. }, deadline) = (self, Instant::now() + linger);
        machine.end(rails, abort);
        while !machine.has_ended(abort) && Instant::now() < deadline {
            if !machine.tick(rails) {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }
}

impl<M: Machine> Charge for Port<M> {
    fn status(&self) -> weft_status::Port {
        self.snapshot()
    }

    fn say_farewell(&self) {
        if M::IS_WATCHED
            && let Some(mut state) = self.state.try_lock_for(ABORT_LINGER)
        {
            let _ = run(&mut state, |open| {
                open.wind_up(false, ABORT_LINGER);
                Ok(())
            });
        }
    }

    fn look_after(&self) -> bool {
        // A thread that spins on `test` holds the lock nearly always, and only we keep the time.
        let patience = if self.missed.fetch_add(1, Ordering::Relaxed) < 4 {
            Duration::ZERO
        } else {
            Duration::from_millis(5)
        };
        let Some(mut state) = self.state.try_lock_for(patience) else { return false };
        self.missed.store(0, Ordering::Relaxed);
        let busy = run(&mut state, |open| {
            let has_backlog = open.rails.check_events();
            let news = open.machine.tick(&mut open.rails);
            Ok((!std::mem::take(&mut open.attended) && news) || has_backlog)
        });
        busy.unwrap_or(false)
    }
}

/// After a panic nothing in the port can be trusted, so it is closed.
#[inline(always)]
fn run<S, T>(state: &mut Result<Box<S>>, body: impl FnOnce(&mut S) -> Result<T>) -> Result<T> {
    let open = state.as_mut().map_err(|error| error.clone())?;
    catch_unwind(AssertUnwindSafe(|| body(open))).unwrap_or_else(|payload| {
        let error = Error::from_panic(&*payload);
        *state = Err(error.clone());
        Err(error)
    })
}

/// Keeps a port open and looked after.
pub(crate) struct PortOwner<M: Machine = Endpoint> {
    pub port: Arc<Port<M>>,
}

impl<M: Machine> PortOwner<M> {
    pub fn new(port: Port<M>) -> Result<Self> {
        let port = Arc::new(port);
        housekeeping::add(port.clone())?;
        Ok(Self { port })
    }
}

impl<M: Machine> Drop for PortOwner<M> {
    fn drop(&mut self) {
        if !housekeeping::is_forked_child() {
            self.port.end(
                false,
                LINGER,
                Error::new(ErrorKind::Usage, "the communicator has been finalized"),
            );
            housekeeping::remove(&*self.port);
        }
    }
}

/// The use of a port by a comm, a listener or a connect.
#[derive(Clone)]
pub(crate) struct Lease {
    pub port: Arc<Port>,
    _owner: Option<Arc<PortOwner>>,
}

impl Lease {
    pub fn new(owner: Arc<PortOwner>, keeps_open: bool) -> Self {
        Self { port: Arc::clone(&owner.port), _owner: keeps_open.then_some(owner) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_closes_the_port_and_every_later_call_repeats_its_error() {
        let rails = Arc::new(());
        let mut state = Ok(Box::new(Arc::clone(&rails)));
        let first = run::<_, ()>(&mut state, |_| panic!("an index of {}", 7)).unwrap_err();
        let later = run(&mut state, |_| Ok(())).unwrap_err();
        for error in [first, later] {
            assert_eq!(
                (error.kind(), error.to_string().as_str()),
                (ErrorKind::Internal, "a bug in Weft: an index of 7")
            );
        }
        assert_eq!(Arc::strong_count(&rails), 1);
    }
}
