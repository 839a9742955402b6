//! One rank of a group, as NCCL calls it.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use weft_protocol::gin::{Place, Record, Signal};

use super::rank::{Lookout, Rank};
use super::windows::Windows;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{DmaBuf, MemoryKind};
use crate::network::Network;
use crate::port::{Machine, PortOwner};
use crate::rails::Rails;

/// One in this many unfinished tests drives the network. Some must, since NCCL's host API may call
/// nothing else, but not all, since NCCL tests every request on each turn.
const TESTS_PER_TICK: u8 = 8;

/// The most bytes that a rank may give to [`Comm::all_gather`].
const MAX_GATHERED: usize = 1 << 16;

/// One rank of a group. Any thread may call it. Dropping it closes it, and joins its GPU thread.
pub struct Comm {
    owner: PortOwner<Rank>,
    /// Locked for a whole registration, which the data path does not wait for.
    windows: Mutex<Windows>,
    /// The first failure, which every later call repeats.
    failure: OnceLock<Error>,
}

impl Comm {
    /// Waits until all ranks have joined the group that runs on `owner`'s port, or until `is_aborted`.
    pub(super) fn join(
        network: &Arc<Network>,
        device: usize,
        owner: PortOwner<Rank>,
        is_aborted: impl Fn() -> bool,
    ) -> Result<Self> {
        let windows = Mutex::new(Windows::new(network, device, Arc::clone(&owner.port)));
        let comm = Self { owner, windows, failure: OnceLock::new() };
        let joined = comm.owner.port.wait(|rank, _| match is_aborted() {
            true => {
                Err(Error::new(ErrorKind::Usage, "the communicator was aborted as it connected"))
            }
            false => Ok(!rank.group.is_gathering()?),
        });
        joined.map_err(|error| comm.explain(error))?;
        comm.call(|rank, _| Ok(rank.group.join_outcome()?))?;
        if comm.call(|rank, _| Ok(rank.group.has_overflowed()))? {
            log::info!(
                "GIN: the group has more ranks than the completion queues have room for, so each put takes one more trip"
            );
        }
        Ok(comm)
    }

    /// Makes a window of `len` bytes at `address` and the other ranks' parts, and returns its
    /// number. It returns once all ranks have called it, and fails on all if it fails on one. So a
    /// caller whose arguments are wrong must call it too, and pass that error as `kind`.
    ///
    /// # Safety
    /// The memory is of that kind, and stays valid until the window is deregistered or this comm is
    /// dropped. Other ranks may read and write it at any time.
    pub unsafe fn register(
        &self,
        address: u64,
        len: usize,
        kind: Result<MemoryKind>,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<u32> {
        self.check()?;
        // SAFETY: by the caller's promise.
        let registered = unsafe { self.windows.lock().register(address, len, kind, dmabuf) };
        // A failure of the group is the better reason, and is repeated by later calls.
        registered.map_err(|error| self.check().err().unwrap_or(error))
    }

    /// Takes NCCL's promise that no signal in a window is ever reset, so that a store which has timed
    /// out can be repeated even on a word that is 0.
    pub fn declare_never_reset(&self, number: u32) {
        self.windows.lock().declare_never_reset(number);
    }

    /// When this returns, nothing touches the window's memory again. It does not wait for peers.
    /// It waits for the copies that the GPU has been given, but not under the port's lock.
    pub fn deregister(&self, number: u32) -> Result<()> {
        self.windows.lock().deregister(number)
    }

    /// Returns every rank's `bytes`, by rank, once all ranks have called it. The lengths may differ.
    pub(crate) fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        // Each rank's length goes first, so that all make as many rounds as the longest needs.
        let ours = [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
        let unframe = |framed: &Vec<u8>| {
            let (len, rest) = framed.split_first_chunk()?;
            rest.get(..u32::from_le_bytes(*len) as usize).map(<[u8]>::to_vec)
        };
        let mut all: Vec<Vec<u8>> = Vec::new();
        for start in (0..=MAX_GATHERED).step_by(size_of::<Record>()) {
            let record: Record =
                std::array::from_fn(|at| ours.get(start + at).copied().unwrap_or(0));
            self.call(|rank, _| Ok(rank.group.gather(&record)?))?;
            let gathered = self.owner.port.wait(|rank, _| Ok(!rank.group.is_gathering()?));
            gathered.map_err(|error| self.explain(error))?;
            let records = self.call(|rank, _| Ok(rank.group.take_records()))?;
            all.resize(records.len(), Vec::new());
            all.iter_mut().zip(records).for_each(|(framed, record)| framed.extend(record));
            if let Some(whole) = all.iter().map(unframe).collect() {
                return Ok(whole);
            }
        }
        Err(Error::new(ErrorKind::Remote, "a rank has too much to tell"))
    }

    /// Has the background thread ask `lookout` from now on whether the group must fail.
    pub(crate) fn post(&self, lookout: Lookout) {
        self.owner.port.tidy(|rank, _| rank.lookout = Some(lookout));
    }

    /// Puts `len` bytes `from` our window `to` that of `rank`, and then gives the `signal`. If NCCL
    /// hints that another put `follows`, this one may wait to share its doorbell.
    #[inline]
    pub fn put(
        &self,
        rank: usize,
        from: Place,
        to: Place,
        len: u64,
        signal: Option<Signal>,
        follows: bool,
    ) -> Result<usize> {
        self.call(|us, rails| {
            let request = us.group.put(rank, from, to, len, signal)?;
            us.start(rails, rank, len > 0, follows);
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
