//! One rank of GPU-driven GIN, as NCCL calls it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::contexts::Contexts;
use super::shape::Request;
use super::team::Team;
use super::watch::{GRACE, Watch};
use super::window::Window;
use crate::background::Source;
use crate::error::{Error, Result};
use crate::gin::Listener;
use crate::memory::{DmaBuf, MemoryKind};
use crate::network::HandleBytes;

/// One rank of GPU-driven GIN. Any thread may call its methods. Dropping it closes the contexts and
/// windows that are left.
pub struct Comm {
    _status: Source,
    watch: Arc<Watch>,
    /// Locked for the whole of each collective call.
    turns: Mutex<Turns>,
    windows: Mutex<BTreeMap<u32, Window>>,
    team: Team,
}

/// Counts that are equal on every rank, since only collective calls advance them.
#[derive(Default)]
struct Turns {
    last_number: u32,
    /// The rail of the next context.
    rail: usize,
}

/// A set of contexts or a window that a collective call has made.
#[derive(Clone, Copy, Debug)]
pub struct Made {
    /// The number by which the comm knows it. It is never 0.
    pub number: u32,
    /// The GPU's address of the structs that describe it to kernels.
    pub address: u64,
}

impl Comm {
    /// Joins the ranks that have these `handles`, with the GPU of the current context. It returns
    /// when all ranks have called it, or when `is_aborted` returns true.
    pub fn connect(
        listener: &Listener,
        handles: &[&HandleBytes],
        rank: usize,
        is_aborted: impl Fn() -> bool,
    ) -> Result<Self> {
        let (network, device) = listener.place();
        let team =
            Team::form(listener.connect_unless(handles, rank, is_aborted)?, network, device, rank)?;
        let device = network.devices[device].properties.name.clone();
        let watch = Arc::new(Watch::new(format!("{} ({device})", network.host)));
        let [looking, reporting] = [&watch; 2].map(Arc::clone);
        team.group.post(Box::new(move |verdict| looking.look(verdict)));
        let status = weft_status::GdaComm {
            device,
            rank: rank as u32,
            ranks: team.ranks as u32,
            ..Default::default()
        };
        let _status = Source::gda(network, move || reporting.report(status.clone()));
        Ok(Self { _status, watch, turns: Mutex::default(), windows: Mutex::default(), team })
    }

    /// Makes a set of contexts, and returns it with the size of its structs in bytes.
    ///
    /// It returns when all ranks have called it, and fails on all ranks if it fails on one. So a
    /// `request` that is already known to be wrong comes here too, as an error.
    pub fn create_contexts(&self, request: Result<Request>) -> Result<(Made, usize)> {
        let mut turns = self.turns.lock();
        let contexts = Contexts::create(&self.team, request, turns.rail)?;
        let (shape, (address, size)) = (contexts.shape, contexts.structs());
        log::info!(
            "EFA-GDA: the GPU drives {} contexts of {} signals and {} counters, on {} queue pairs and {} rails; backend version {}",
            shape.contexts,
            shape.signals,
            shape.counters,
            contexts.queue_pairs(),
            self.team.rails.len().min(shape.contexts),
            shape.backend as u8,
        );
        turns.rail = (turns.rail + shape.contexts) % self.team.rails.len();
        turns.last_number += 1;
        self.watch.contexts.lock().insert(turns.last_number, contexts);
        Ok((Made { number: turns.last_number, address }, size))
    }

    /// Destroys a set of contexts. It waits for the GPU's kernels, and then up to [`GRACE`] for the
    /// work that they have posted.
    pub fn destroy_contexts(&self, number: u32) {
        let taken =
            self.watch.contexts.lock().get_mut(&number).map(|it| (it.take_mappings(), it.drain()));
        let Some((mappings, is_drained)) = taken else { return };
        // Unmapping waits for running kernels. The contexts are still watched meanwhile, so a
        // kernel that waits for failed work is released.
        drop(mappings);
        // Closing a queue pair discards its work, for which the target may be waiting.
        let deadline = Instant::now() + GRACE;
        while self.check().is_ok() && is_drained().is_ok_and(|is_drained| !is_drained) {
            if Instant::now() >= deadline {
                self.watch.fail("a kernel's write or read had not ended when its contexts were destroyed; a path is probably down");
            }
            thread::sleep(Duration::from_millis(1));
        }
        // The contexts' counters close with them, so any errors that they have counted are
        // collected first.
        let _ = self.watch.check();
        let contexts = self.watch.contexts.lock().remove(&number);
        drop(contexts);
    }

    /// Makes a window. Like [`Self::create_contexts`], it waits for all ranks, and fails on all if
    /// it fails on one.
    ///
    /// # Safety
    /// The memory is of the given `kind`, and stays valid until the window is deregistered or this
    /// comm is dropped. Other ranks may read and write it at any time.
    pub unsafe fn register(
        &self,
        address: u64,
        len: usize,
        kind: Result<MemoryKind>,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<Made> {
        let mut turns = self.turns.lock();
        // SAFETY: the caller keeps the memory valid for as long as this comm holds the window.
        let window = unsafe { Window::register(&self.team, (address, len), kind, dmabuf) }?;
        turns.last_number += 1;
        let made = Made { number: turns.last_number, address: window.structs.address() };
        self.windows.lock().insert(made.number, window);
        Ok(made)
    }

    /// When this returns, no NIC touches the window's memory again. It does not wait for peers.
    pub fn deregister(&self, number: u32) -> Result<()> {
        let window = self.windows.lock().remove(&number);
        window.map(drop).ok_or_else(|| {
            Error::argument("the window's handle is deregistered, or from another comm")
        })
    }

    /// Returns the comm's failure, if it has one. A failure of the group names a rank, and so is
    /// preferred to a failure of our own work.
    pub fn check(&self) -> Result<()> {
        let own = self.watch.check();
        self.team.group.check().and(own)
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        let numbers: Vec<_> = self.watch.contexts.lock().keys().copied().collect();
        numbers.into_iter().for_each(|number| self.destroy_contexts(number));
        // A rank whose write was lost must not leave in good order, since its target would wait for ever.
        let deadline = Instant::now() + 2 * GRACE;
        while self.watch.is_untold() && self.team.group.check().is_ok() && Instant::now() < deadline
        {
            thread::sleep(Duration::from_millis(10));
        }
    }
}
