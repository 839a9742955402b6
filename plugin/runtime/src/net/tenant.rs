//! One communicator's use of a port, and how that ends without harm to others.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use weft_gpu::Fence;
use weft_protocol::Failure;
use weft_protocol::net::{CommId, Communicator, Endpoint};

use super::machine::Net;
use super::pool::{self, SharedPort};
use super::record::Record;
use crate::background::{self, Source};
use crate::error::{Error, ErrorKind, Result};
use crate::fork;
use crate::memory::MemoryHandle;
use crate::network::Network;
use crate::port::{LINGER, Port};
use crate::rails::Rails;

/// How long a deregistration waits for the writes of a comm that has failed, before it aborts.
const FAILED_WRITES: Duration = Duration::from_millis(200);
/// How long an eviction waits for the NIC to finish reading the communicator's memory. After that
/// the regions are closed under their writes, which is a less proven way to end them.
const EVICTED_WRITES: Duration = Duration::from_millis(500);

pub(super) struct Tenant {
    pub port: Arc<Port<Net>>,
    pub id: Communicator,
    pub flushes: bool,
    pub record: Arc<Record>,
    /// Publishes the record of a communicator that NCCL will not finalize.
    _source: Option<Source>,
    /// Keeps the port open until the communicator is finalized. It is locked for the whole of an abort.
    shared: Mutex<Option<Arc<SharedPort>>>,
    /// Set once the tenant has been aborted or evicted. The protocol then no longer knows its ids.
    ended: OnceLock<Error>,
}

impl Tenant {
    pub fn join(network: &Arc<Network>, device: usize, record: Arc<Record>) -> Result<Self> {
        static TENANTS: AtomicU64 = AtomicU64::new(0);
        let shared = pool::join(network, device)?;
        let tenant = Self {
            port: Arc::clone(&shared.owner.port),
            id: Communicator(TENANTS.fetch_add(1, Ordering::Relaxed)),
            flushes: !network.settings.gdr_flush_disable,
            _source: record.id.is_none().then(|| record.publish(network)),
            record,
            shared: Mutex::new(Some(shared)),
            ended: OnceLock::new(),
        };
        if let Some(name) = tenant.record.id {
            tenant.tidy(|endpoint, _| endpoint.name(tenant.id, name));
        }
        Ok(tenant)
    }

    /// Adds the communicator and this host to an error that concerns no particular peer.
    #[cold]
    pub fn explain(&self, error: Error) -> Error {
        self.record.explain(&error, self.port.place(), None)
    }

    /// Runs `body` under the port's lock, unless this tenant or the port has ended.
    #[inline]
    pub fn with<T>(&self, body: impl FnOnce(&mut Endpoint, &mut Rails) -> Result<T>) -> Result<T> {
        let outcome = self.port.with(
            #[inline(always)]
            |net, rails| match self.ended.get() {
                None => body(&mut net.endpoint, rails),
                Some(error) => Err(error.clone()),
            },
        );
        outcome.map_err(|error| self.ended.get().cloned().unwrap_or(error))
    }

    /// Like [`Self::with`], for clean-up. It does nothing once the tenant has ended.
    pub fn tidy(&self, body: impl FnOnce(&mut Endpoint, &mut Rails)) {
        self.port.tidy(|net, rails| {
            if self.ended.get().is_none() {
                body(&mut net.endpoint, rails)
            }
        });
    }

    pub fn is_usable(&self) -> bool {
        self.with(|endpoint, _| Ok(endpoint.check()?)).is_ok()
    }

    /// Returns a new `handle`. If another thread has evicted the tenant meanwhile, releases it and
    /// fails.
    pub fn confirm(&self, handle: MemoryHandle) -> Result<MemoryHandle> {
        self.with(|_, _| Ok(handle)).inspect_err(|_| {
            self.port.tidy(|_, rails| {
                if let Ok((number, _)) = rails.registry.user_of(handle, self.id) {
                    // SAFETY: the handle has not been given out, so no transfer can use it.
                    unsafe { rails.release(number) };
                }
            })
        })
    }

    /// When this returns, no transfer through `handle` touches the memory again. If one is under way,
    /// that takes an abort of the communicator.
    pub fn deregister(&self, handle: MemoryHandle) -> Result<()> {
        if fork::is_child() {
            return Ok(());
        }
        let (mut deadline, mut fence) = (None, None);
        let is_released = loop {
            let outcome = self.with(|endpoint, rails| {
                let (number, user) = rails.registry.user_of(handle, self.id)?;
                fence = rails.checksum_fence();
                if !endpoint.is_using(user, number) {
                    // SAFETY: `is_using` has just shown, under the lock, that no transfer can touch it.
                    unsafe { rails.release(number) };
                    return Ok(Some(true));
                }
                // The writes of a failed comm have been cancelled, and most often end at once.
                let is_ending =
                    user.is_some_and(|id| matches!(id, CommId::Send(_)) && endpoint.has_failed(id));
                let now = Instant::now();
                if !is_ending || now >= *deadline.get_or_insert(now + FAILED_WRITES) {
                    return Ok(Some(false));
                }
                endpoint.tick(rails, now);
                Ok(None)
            });
            match outcome {
                Ok(Some(is_released)) => break is_released,
                Ok(None) => std::thread::sleep(Duration::from_micros(100)),
                Err(error) if error.kind() == ErrorKind::Argument => return Err(error),
                // Another thread's abort may still be waiting for the NIC.
                Err(_) => break false,
            }
        };
        fence.into_iter().for_each(Fence::wait);
        if !is_released {
            self.abort();
        }
        Ok(())
    }

    /// Deregisters what a closing `comm` has left registered, or with `None` what any comm has.
    pub fn deregister_all(&self, comm: Option<CommId>) {
        if fork::is_child() {
            return;
        }
        while let Some(handle) = self.first_handle(comm) {
            let _ = self.deregister(handle);
        }
        // Another thread's abort may still be waiting for the NIC.
        drop(self.shared.lock());
    }

    fn first_handle(&self, comm: Option<CommId>) -> Option<MemoryHandle> {
        self.with(|_, rails| Ok(rails.registry.first_of(self.id, comm))).ok()?
    }

    /// Stops all of the communicator's transfers. Only closing the port does that on most providers.
    fn abort(&self) {
        let shared = self.shared.lock();
        let Some(shared) = shared.as_ref().filter(|_| self.ended.get().is_none()) else { return };
        background::on_abort();
        let mut tenants = shared.tenants.lock();
        // If the port has already closed, that has stopped everything.
        if self.port.with(|_, _| Ok(())).is_err() {
            return;
        }
        *tenants -= 1;
        if *tenants > 0 && shared.can_evict {
            drop(tenants);
            log::info!(
                "{}: {} has released memory with transfers in flight",
                self.port.device,
                self.record.name
            );
            return self.evict(Failure::Aborted.into());
        }
        let for_others = format!(
            "{} was aborted, and this communicator shared its endpoints, since no more could be opened",
            self.record.name
        );
        let error = if *tenants > 0 {
            Error::new(ErrorKind::System, for_others)
        } else {
            Failure::Aborted.into()
        };
        let _ = self.ended.set(Failure::Aborted.into());
        self.port.abort(error);
    }

    /// Evicts the communicator from the port. Later calls get the `error`. Unless the port
    /// `can_evict`, the communicator must have no registration left.
    fn evict(&self, error: Error) {
        let _ = self.ended.set(error);
        // SAFETY: the caller has checked that the port `can_evict`, so that its keys fence writes,
        // or that the communicator has no registration.
        self.port.tidy(|net, rails| unsafe { net.evict(rails, self.id) });
        let deadline = Instant::now() + EVICTED_WRITES;
        let _ =
            self.port.wait(|net, _| Ok(!net.is_draining(self.id) || Instant::now() >= deadline));
        // SAFETY: the caller's check for `evict` covers `revoke` too.
        self.port.tidy(|net, rails| unsafe { net.revoke(rails, self.id) });
    }

    /// Leaves the port, as the communicator ends. The last tenant closes the port, by the `deadline`.
    pub fn leave(&self, deadline: Instant) {
        if fork::is_child() {
            return;
        }
        let mut held = self.shared.lock();
        let Some(shared) = held.clone() else { return };
        let mut tenants = shared.tenants.lock();
        if *tenants > 1 && !shared.can_evict && self.first_handle(None).is_some() {
            // The port will stay open, so memory that a peer may still write to takes an abort.
            drop((tenants, held));
            self.deregister_all(None);
            return self.leave(deadline);
        }
        *held = None;
        *tenants -= usize::from(self.ended.get().is_none());
        if *tenants == 0 {
            self.port.close(deadline);
        } else if self.ended.get().is_none() {
            drop(tenants);
            self.evict(Error::finalized());
        }
    }
}

impl Drop for Tenant {
    fn drop(&mut self) {
        self.leave(Instant::now() + LINGER);
    }
}
