//! A port: rails on one device and what runs on them, behind one lock.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use weft_protocol::{ReportSlice, collect_report};
use weft_status::{Kind, PortState, Rail, Traffic};

use crate::background::{self, Pollable};
use crate::error::{Error, Result};
use crate::fork;
use crate::network::{Device, GpuDirect, Network};
use crate::rails::Rails;

/// How long a closing port waits for its peers to confirm that they have all that it sent.
pub(crate) const LINGER: Duration = Duration::from_millis(500);
/// How long a port that is aborted, or whose process exits, tries to tell its peers.
const ABORT_LINGER: Duration = Duration::from_millis(100);
/// How long the background thread waits for the lock, when it must have it. A thread that spins on
/// `test` hands the lock over within a millisecond, if that thread has a core.
const PATIENCE: Duration = Duration::from_millis(20);
/// How long a wait spins before it starts to sleep between polls.
const SPIN: Duration = Duration::from_millis(2);

/// What runs on a port's rails: an endpoint for send and receive, or one rank of a GIN group.
pub(crate) trait Machine: Send + 'static {
    const KIND: Kind;

    /// Drives the network, and does a slice of the timed work. Returns whether anything happened.
    fn tick(&mut self, rails: &mut Rails) -> bool;
    /// Does the checks that are too rare for a tick. Only the background thread calls it.
    fn look_round(&mut self) {}
    /// Whether it has more timed work to do now.
    fn is_watching(&self) -> bool;
    /// Begins to close, or with `abort` to fail, and tells the peers.
    fn end(&mut self, rails: &mut Rails, abort: bool);
    /// Whether the rails can close without losing anything that a peer needs. After an `abort`,
    /// peers need only our `Close`.
    fn has_ended(&self, abort: bool) -> bool;
    /// How many messages it has ignored.
    fn dropped(&self) -> u64;
    /// One slice of its traffic and stalls, from index `start` on.
    fn report(&self, rails: &Rails, start: usize) -> ReportSlice;
    /// Why the whole machine has failed, if it has.
    fn failure(&self) -> Option<String>;
}

pub(crate) struct Port<M> {
    state: Mutex<Result<Box<Open<M>>>>,
    id: u64,
    /// Names this host, rank and device, for logs and errors.
    place: String,
    pub device: String,
    pub gpudirect: Option<GpuDirect>,
    /// The name of each rail's NIC.
    nics: Vec<String>,
    /// What each rail had carried when the port was last read, or when it closed.
    carried: Mutex<Vec<Traffic>>,
    /// How many times in a row the background thread has found the port locked.
    missed: AtomicU32,
}

struct Open<M> {
    /// Declared first, so that the rails close before the machine frees memory that they may use.
    rails: Rails,
    machine: M,
    /// Whether NCCL has called since the background thread last looked.
    is_attended: bool,
}

impl<M: Machine> Port<M> {
    /// Runs `body` under the lock, unless the port is closed.
    #[inline]
    pub fn with<T>(&self, body: impl FnOnce(&mut M, &mut Rails) -> Result<T>) -> Result<T> {
        run(&mut self.state.lock(), |open| {
            open.is_attended = true;
            body(&mut open.machine, &mut open.rails)
        })
    }

    /// Like [`Self::with`], for clean-up. It does nothing on a closed port, or in the child of a
    /// `fork`.
    pub fn tidy(&self, body: impl FnOnce(&mut M, &mut Rails)) {
        if !fork::is_child() {
            let _ = self.with(|machine, rails| {
                body(machine, rails);
                Ok(())
            });
        }
    }

    /// Drives the port until `is_done` holds. The lock is released between ticks, since other
    /// threads may be using the port.
    pub fn wait(&self, mut is_done: impl FnMut(&mut M, &mut Rails) -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        while !self.with(|machine, rails| {
            machine.tick(rails);
            is_done(machine, rails)
        })? {
            match start.elapsed() < SPIN {
                true => std::thread::yield_now(),
                false => std::thread::sleep(Duration::from_micros(200)),
            }
        }
        Ok(())
    }

    /// Names this host, rank and device, for logs and errors.
    pub fn place(&self) -> String {
        self.place.clone()
    }

    /// Fails all that uses the port and closes its rails, which stops the transfers under way. Later
    /// calls get the `error`.
    pub fn abort(&self, error: Error) {
        log::info!(
            "{}: memory was released with transfers in flight; closing the communicator's endpoints",
            self.device
        );
        self.end(true, Instant::now() + ABORT_LINGER, error);
    }

    /// Closes the port once its peers have all that it sent, or at the `deadline`.
    pub fn close(&self, deadline: Instant) {
        self.end(false, deadline, Error::finalized());
    }

    fn end(&self, abort: bool, deadline: Instant, afterwards: Error) {
        let mut state = self.state.lock();
        let ended = run(&mut state, |open| {
            open.wind_up(abort, deadline);
            self.note_traffic(&open.machine.report(&open.rails, usize::MAX));
            let (device, dropped, health) =
                (&self.device, open.machine.dropped(), &open.rails.health);
            log::debug!(
                "{device}: closing endpoints; {dropped} late or foreign messages were dropped; {health}"
            );
            Ok(())
        });
        if ended.is_ok() {
            // A deregistration that finds the port closed returns at once, so the rails close under the lock.
            *state = Err(afterwards);
        }
    }

    fn note_traffic(&self, slice: &ReportSlice) {
        slice.rails().clone_into(&mut self.carried.lock());
    }

    /// Runs `body` under the lock if that comes within `patience`, and then hands the lock to any
    /// waiter.
    fn visit<T>(
        &self,
        patience: Duration,
        body: impl FnOnce(&mut Open<M>) -> T,
    ) -> Option<Result<T>> {
        let mut state = self.state.try_lock_for(patience)?;
        let outcome = run(&mut state, |open| Ok(body(open)));
        MutexGuard::unlock_fair(state);
        Some(outcome)
    }
}

impl<M: Machine> Open<M> {
    fn wind_up(&mut self, abort: bool, deadline: Instant) {
        let Self { machine, rails, .. } = self;
        machine.end(rails, abort);
        while !machine.has_ended(abort) {
            let has_events = machine.tick(rails);
            if Instant::now() >= deadline {
                return;
            } else if !has_events {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }
}

impl<M: Machine> Pollable for Port<M> {
    fn poll(&self) -> bool {
        // A thread that spins on `test` nearly always holds the lock, and may do no timed work. So
        // after a few misses this thread waits for the lock.
        let is_overdue = self.missed.fetch_add(1, Ordering::Relaxed) >= 4;
        let turn = self.visit(if is_overdue { PATIENCE } else { Duration::ZERO }, |open| {
            open.machine.look_round();
            let has_backlog = open.rails.check_events();
            let has_events = open.machine.tick(&mut open.rails);
            let is_busy = (!std::mem::take(&mut open.is_attended) && has_events) || has_backlog;
            (is_busy, open.machine.is_watching())
        });
        let Some(Ok((is_busy, mut is_watching))) = turn else { return false };
        self.missed.store(0, Ordering::Relaxed);
        while is_watching {
            let slice = self.visit(PATIENCE, |Open { machine, rails, .. }| {
                machine.tick(rails);
                machine.is_watching()
            });
            is_watching = matches!(slice, Some(Ok(true)));
        }
        is_busy
    }

    fn on_exit(&self) {
        // Peers watch a GIN rank even when they wait for nothing, so it must tell them that it leaves.
        if M::KIND == Kind::Gin {
            self.visit(ABORT_LINGER, |open| open.wind_up(false, Instant::now() + ABORT_LINGER));
        }
    }

    fn status(&self) -> weft_status::Port {
        let mut failure = None;
        let report = collect_report(|start| {
            let patience = if start == 0 { PATIENCE } else { 10 * PATIENCE };
            let slice = self.visit(patience, |Open { machine, rails, .. }| {
                failure = machine.failure();
                let slice = machine.report(rails, start);
                self.note_traffic(&slice);
                slice
            });
            slice.ok_or(None)?.map_err(Some)
        });
        let (state, error, mut report) = match report {
            Ok(report) if failure.is_none() => (PortState::Up, None, report),
            Ok(report) => (PortState::Failed, failure, report),
            Err(Some(error)) => (PortState::Failed, Some(error.to_string()), Default::default()),
            Err(None) => (PortState::Busy, None, Default::default()),
        };
        report.rails.iter_mut().zip(&self.nics).for_each(|(rail, nic)| rail.nic.clone_from(nic));
        let device = self.device.clone();
        weft_status::Port { id: self.id, kind: M::KIND, device, state, error, ..report }
    }

    fn carried(&self) -> Vec<Rail> {
        let rail = |(nic, &traffic): (&String, _)| Rail { nic: nic.clone(), traffic };
        self.nics.iter().zip(&*self.carried.lock()).map(rail).collect()
    }
}

/// Runs `body` on an open port. After a panic nothing in the port can be trusted, so it is closed.
#[inline]
fn run<S, T>(state: &mut Result<Box<S>>, body: impl FnOnce(&mut S) -> Result<T>) -> Result<T> {
    let open = state.as_mut().map_err(|error| error.clone())?;
    // The value bypasses `catch_unwind`, which would cost instructions to pack and unpack it.
    let mut value = None;
    let outcome = catch_unwind(AssertUnwindSafe(|| body(open).map(|it| value = Some(it))));
    outcome.unwrap_or_else(|payload| {
        let error = Error::from_panic(&*payload);
        *state = Err(error.clone());
        Err(error)
    })?;
    Ok(value.expect("it has returned"))
}

/// Keeps a port open, and polled by the background thread.
pub(crate) struct PortOwner<M: Machine> {
    pub port: Arc<Port<M>>,
}

impl<M: Machine> PortOwner<M> {
    pub fn new(network: &Network, device: &Device, machine: M, rails: Rails) -> Result<Self> {
        static PORTS: AtomicU64 = AtomicU64::new(0);
        let port = Arc::new(Port {
            id: PORTS.fetch_add(1, Ordering::Relaxed),
            nics: rails.set.names.clone(),
            state: Mutex::new(Ok(Box::new(Open { machine, rails, is_attended: true }))),
            missed: AtomicU32::new(0),
            carried: Mutex::default(),
            place: network.place(device),
            device: device.properties.name.clone(),
            gpudirect: network.gpudirect.clone(),
        });
        background::add(port.clone(), network)?;
        Ok(Self { port })
    }
}

impl<M: Machine> Drop for PortOwner<M> {
    fn drop(&mut self) {
        if !fork::is_child() {
            self.port.close(Instant::now() + LINGER);
            background::remove(&*self.port);
        }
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
                (crate::error::ErrorKind::Internal, "a bug in Weft: an index of 7")
            );
        }
        assert_eq!(Arc::strong_count(&rails), 1);
    }
}
