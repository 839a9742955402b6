//! Rails on which a NIC copies between host memory and its own GPU, for the GPU thread.
//!
//! Each copy is an RDMA read whose target is the rail itself, since every NIC with GPUDirect can read.
//! The thread has these rails to itself, so it waits neither for the port nor for the CUDA driver.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use weft_fabric::{
    Access, Completion, Error, Local, Memory, NicInfo, Rail, RailOptions, Refusal, RegionId,
    Remote, Source, Trouble,
};
use weft_gpu::{Direction, Transfer};

use crate::error::{ErrorKind, Result};
use crate::network::Network;
use crate::queue_pairs;

/// A second NIC takes over if the first is down.
const MOST_RAILS: usize = 2;
/// How often a copy that times out goes round the rails.
const ROUNDS: usize = 2;
const CQ_SIZE: usize = 4096;

/// The rails of one comm's GPU thread. They reach no memory until it has been added. Clones share the rails.
#[derive(Clone, Default)]
pub(super) struct Loopback {
    rails: Arc<Mutex<Vec<Looped>>>,
    /// The windows whose signals are never reset.
    never_reset: Arc<Mutex<Vec<Range<u64>>>>,
}

struct Looped {
    /// Each read's note is its index in the slice of transfers.
    rail: Rail<usize>,
    itself: u64,
    /// The regions, by start and end address. A range may be registered more than once.
    regions: BTreeMap<(u64, u64), Vec<RegionId>>,
    /// The mover's scratch space, through which the values of signals pass.
    words: Range<u64>,
    /// Whether the GPU sees a NIC's writes only after a read through that NIC.
    flushes: bool,
    patience: Duration,
}

/// Why some copies have not been made.
enum Setback {
    /// The reads have all ended, and the rail may work again.
    Failed(Error),
    /// Reads may still be under way, and only closing the rail ends them.
    Broken(Error),
}

impl Loopback {
    /// Opens rails on the first two of the `nics` that have room. It registers the host side of the
    /// copies: the `words` through which signals pass, and any `staging` buffers.
    ///
    /// # Safety
    /// That memory stays valid while a copy names it.
    pub unsafe fn open(
        &self,
        network: &Network,
        nics: &[Arc<NicInfo>],
        words: Range<u64>,
        staging: Option<Range<u64>>,
    ) -> Result<()> {
        let mut refusal = None;
        let opened = nics.iter().filter_map(|nic| {
            Looped::open(network, nic, words.clone()).map_err(|error| refusal = Some(error)).ok()
        });
        *self.rails.lock() = opened.take(MOST_RAILS).collect();
        if let Some(error) = refusal.filter(|_| !self.is_open()) {
            return Err(error);
        }
        let added = staging.into_iter().chain([words]).try_for_each(|Range { start, end }| {
            let memory =
                Memory { address: start, len: (end - start) as usize, source: Source::Host };
            // SAFETY: by the caller's promise.
            unsafe { self.add(&memory) }
        });
        added.inspect_err(|_| self.rails.lock().clear())
    }

    pub fn is_open(&self) -> bool {
        !self.rails.lock().is_empty()
    }

    /// Registers `memory` on every rail. A rail that refuses it is closed, unless all of them refuse.
    ///
    /// # Safety
    /// The memory is of the kind that its `source` says, and stays valid while a copy names it.
    pub unsafe fn add(&self, memory: &Memory<'_>) -> Result<()> {
        let (range, mut rails) =
            ((memory.address, memory.address + memory.len as u64), self.rails.lock());
        // SAFETY: by the caller's promise.
        let register =
            |looped: &mut Looped| unsafe { looped.rail.register(memory, Access::Looped) };
        let ids: Vec<_> = rails.iter_mut().map(register).collect();
        if let (Some(Err(error)), true) = (ids.first(), ids.iter().all(|id| id.is_err())) {
            return Err(error.clone().into());
        }
        let mut ids = ids.into_iter().map(|id| id.ok());
        rails.retain_mut(|looped| {
            ids.next()
                .flatten()
                .map(|id| looped.regions.entry(range).or_default().push(id))
                .is_some()
        });
        Ok(())
    }

    /// Notes that no signal in `range` is reset until that range is removed.
    pub fn declare_never_reset(&self, range: Range<u64>) {
        self.never_reset.lock().push(range);
    }

    /// Undoes one [`Self::add`] of that range, if there was one.
    pub fn remove(&self, range: &Range<u64>) {
        self.never_reset.lock().retain(|it| it != range);
        self.rails.lock().iter_mut().for_each(|looped| looped.remove(range));
    }
}

impl weft_gpu::Loopback for Loopback {
    fn reaches(&self, address: u64, len: usize) -> bool {
        self.rails.lock().first().is_some_and(|looped| looped.region(address, len).is_some())
    }

    fn may_be_reset(&self, address: u64) -> bool {
        !self.never_reset.lock().iter().any(|range| range.contains(&address))
    }

    fn copy(&mut self, transfers: &[Transfer]) -> weft_gpu::Result<()> {
        let (mut rails, mut cause) = (self.rails.lock(), "no rail is left".to_owned());
        let mut undone = u64::MAX >> (u64::BITS as usize - transfers.len());
        for _ in 0..ROUNDS * MOST_RAILS {
            let Some(looped) = rails.first_mut() else { break };
            let Err(setback) = looped.copy(transfers, &mut undone) else { return Ok(()) };
            let (Setback::Failed(error) | Setback::Broken(error)) = &setback;
            cause = format!("{}: {error}", looped.rail.name());
            let has_timed_out = matches!(&setback, Setback::Failed(error) if error.is_timeout());
            let stores_signal = transfers.iter().enumerate().any(|(index, it)| {
                undone >> index & 1 == 1
                    && it.direction == Direction::Up
                    && looped.words.contains(&it.host)
            });
            match setback {
                Setback::Failed(_) => rails.rotate_left(1),
                Setback::Broken(_) => drop(rails.remove(0)),
            }
            // A kernel may have seen the store and reset the word, so a repeat could raise the
            // signal twice. After a timeout the store has landed or never will, and the caller
            // reads the word to see which.
            if stores_signal && has_timed_out {
                return Err(weft_gpu::Error::StoreTimedOut(cause));
            } else if stores_signal {
                cause = format!("it is not known whether a signal was stored: {cause}");
                break;
            }
        }
        Err(weft_gpu::Error::Loopback(cause))
    }
}

impl Looped {
    fn open(network: &Network, nic: &NicInfo, words: Range<u64>) -> Result<Self> {
        if let (0, why) = queue_pairs::room(network, nic) {
            return Err(crate::Error::new(ErrorKind::System, why));
        }
        let batch = network.settings.cq_read_count;
        let options = RailOptions { packets: None, cq_size: CQ_SIZE, batch, waitable: false };
        let opened = network.driver()?.outside_capture(|| Ok(Rail::open(nic, options)))?;
        let mut rail = opened.map_err(|error| queue_pairs::explain_open_failure(nic, &error))?;
        let (itself, patience) = (rail.insert_itself()?, network.settings.peer_timeout);
        Ok(Self {
            rail,
            itself,
            regions: BTreeMap::new(),
            words,
            flushes: network.flushes_gin(),
            patience,
        })
    }

    fn remove(&mut self, range: &Range<u64>) {
        let Some(ids) = self.regions.get_mut(&(range.start, range.end)) else { return };
        // SAFETY: no read uses the region. `copy` holds the same lock, and returns only once its
        // reads have ended or their rail is closed.
        ids.pop().into_iter().for_each(|id| unsafe { self.rail.deregister(id) });
        if ids.is_empty() {
            self.regions.remove(&(range.start, range.end));
        }
    }

    /// A region that holds these bytes, and their offset in it.
    fn region(&self, address: u64, len: usize) -> Option<(RegionId, u64)> {
        let mut before = self.regions.range(..=(address, u64::MAX)).rev();
        let ((start, _), ids) = before.find(|((_, end), _)| address + len as u64 <= *end)?;
        Some((ids[0], address - start))
    }

    /// Makes the copies whose bits are set in `undone`, and clears the bits of those that need no repeat.
    fn copy(&mut self, transfers: &[Transfer], undone: &mut u64) -> Result<(), Setback> {
        let mut left = *undone;
        let made = self.run(&mut left, |looped, index| {
            let Transfer { direction, host, device, len } = transfers[index];
            let (from, to) =
                if direction == Direction::Up { (host, device) } else { (device, host) };
            let ((sink, _), from) = (looped.find(to, len)?, looped.remote(from, len)?);
            let to =
                Local { descriptor: looped.rail.descriptor(sink), address: to, len: len as u32 };
            // SAFETY: both sides lie in regions of this rail. Those stay open until `run` has seen
            // the read end, or the caller has closed the rail.
            unsafe { looped.rail.read(looped.itself, from, to, index) }
        });
        let uploaded = transfers.iter().find(|it| it.direction == Direction::Up);
        let Some(&Transfer { device, .. }) = uploaded.filter(|_| self.flushes) else {
            *undone = left;
            return made;
        };
        // Only this rail can flush its own writes, so after a failure every copy is repeated.
        made?;
        // SAFETY: the rail's route to itself is never removed, and the byte lies in a region that
        // stays open until `run` has seen the read end, or the caller has closed the rail.
        self.run(&mut 1, |looped, index| unsafe {
            looped.rail.touch(looped.itself, looped.remote(device, 1)?, index)
        })
    }

    fn find(&self, address: u64, len: usize) -> Result<(RegionId, u64), Refusal> {
        let unknown =
            || Refusal::Failed(Error::invalid("fi_read", "the memory is not registered").into());
        self.region(address, len).ok_or_else(unknown)
    }

    fn remote(&self, address: u64, len: usize) -> Result<Remote, Refusal> {
        let (region, offset) = self.find(address, len)?;
        let start = self.rail.remote(region);
        Ok(Remote { address: start.address + offset, ..start })
    }

    /// Has `post` start a read for each bit of `undone`, waits for them all, and clears the bits of
    /// those that succeed.
    fn run(
        &mut self,
        undone: &mut u64,
        post: impl Fn(&mut Self, usize) -> Result<(), Refusal>,
    ) -> Result<(), Setback> {
        let (mut unposted, mut in_flight, mut failure) = (*undone, 0, None);
        let deadline = Instant::now() + self.patience;
        while unposted != 0 || in_flight > 0 {
            while unposted != 0 {
                match post(self, unposted.trailing_zeros() as usize) {
                    Ok(()) => (unposted, in_flight) = (unposted & (unposted - 1), in_flight + 1),
                    Err(Refusal::Busy | Refusal::Full) => break,
                    Err(Refusal::Failed(error)) => return Err(Setback::Broken(*error)),
                }
            }
            // The clock is read before the poll, so a process that was stopped still sees its
            // completions.
            let is_late = Instant::now() >= deadline;
            if !self.rail.poll() {
                self.rail.check_events();
                if is_late {
                    return Err(Setback::Broken(Error::invalid("fi_read", "it never ended")));
                }
                std::thread::yield_now();
            }
            while let Some(completion) = self.rail.next_completion() {
                match completion {
                    Completion::Finished(index) => *undone &= !(1 << index),
                    Completion::Trouble(trouble) => match *trouble {
                        Trouble::Failed(_, error) => failure = Some(error),
                        other => return Err(Setback::Broken(other.error().clone())),
                    },
                    Completion::Packet(_) | Completion::Landed { .. } => continue,
                }
                in_flight -= 1;
            }
        }
        failure.map_or(Ok(()), |error| Err(Setback::Failed(error)))
    }
}
