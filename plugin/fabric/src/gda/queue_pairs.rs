//! Opening the queue pairs of one NIC, each with its counters.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;
use std::sync::Arc;

use libfabric_sys as sys;
use libfabric_sys::gda::*;

use super::nic::{GdaNic, WIDE_INLINE_BYTES};
use crate::Error;
use crate::fid::{Fid, call};
use crate::rail::{Endpoint, address_of, enable, open_eq};

/// The depth for a queue that is never used. rdma-core makes no send queue shorter.
const LEAST_DEPTH: usize = 32;

/// A zeroed word of GPU memory, in which a NIC keeps a count.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct CounterPlace<'a> {
    pub dmabuf: BorrowedFd<'a>,
    pub offset: u64,
}

/// What a queue pair needs in order to post work.
#[derive(Clone, Copy, Debug)]
pub struct Sender<'a> {
    /// Where the NIC counts the queue pair's finished writes and reads.
    pub finished: CounterPlace<'a>,
    /// Whether the entries of the send queue have 128 bytes, and so can hold the bytes of a small
    /// write.
    pub is_wide: bool,
    /// How many entries the send queue should have. With `None` it has as many as the NIC allows.
    pub depth: Option<usize>,
}

/// An open queue pair.
#[derive(Clone, Copy, Debug)]
pub struct QueuePair {
    /// A peer's work request names the queue pair by this number and by `key`.
    pub number: u16,
    #[allow(missing_docs)]
    pub key: u32,
    /// Set if the queue pair was opened with a [`Sender`].
    pub send_queue: Option<SendQueue>,
}

/// The NIC's memory into which work requests are stored, at the CPU's addresses.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct SendQueue {
    pub ring: u64,
    pub doorbell: u64,
    pub entry_bytes: u32,
    /// How many entries the ring has, which is a power of two.
    pub entries: u32,
    /// The most entries that may be written before the doorbell is rung.
    pub max_batch: u32,
    /// How many bytes of a write an entry can hold.
    pub inline_bytes: u32,
}

/// A counter of finished work, and how many of its errors have been reported so far.
struct Finished {
    counter: Fid<sys::fid_cntr>,
    errors: u64,
}

/// Queue pairs of one NIC that are opened and closed together.
///
/// The fields are in the order in which they must be closed: a counter stays busy until its endpoint has gone.
pub struct QueuePairs {
    endpoints: Vec<Endpoint>,
    finished: Vec<Finished>,
    arrivals: Vec<Fid<sys::fid_cntr>>,
    /// Each queue pair that posts has a completion queue of its own. Closing an endpoint drains its
    /// queue, and libfabric must not meet the completions of a live endpoint there. Queue pairs
    /// that do not post make no completions, and share the first queue.
    cqs: Vec<Fid<sys::fid_cq>>,
    av: Fid<sys::fid_av>,
    eq: Fid<sys::fid_eq>,
    nic: Arc<GdaNic>,
}

impl QueuePairs {
    /// An empty set of queue pairs on `nic`.
    pub fn new(nic: &Arc<GdaNic>) -> Result<Self, Error> {
        let domain = &nic.domain;
        let (eq, av, idle) =
            (open_eq(domain)?, domain.open_av()?, domain.open_cq(LEAST_DEPTH, sys::FI_WAIT_NONE)?);
        let (endpoints, finished, arrivals) = Default::default();
        Ok(Self { endpoints, finished, arrivals, cqs: vec![idle], av, eq, nic: Arc::clone(nic) })
    }

    /// Opens one more queue pair. It can post work if it has a `sender`. It counts the writes that
    /// land through it if there is a place for those `arrivals`.
    ///
    /// # Safety
    /// The places of both counters stay valid, and hold nothing else, until `self` is dropped.
    pub unsafe fn open(
        &mut self,
        sender: Option<Sender<'_>>,
        arrivals: Option<CounterPlace<'_>>,
    ) -> Result<QueuePair, Error> {
        let nic = Arc::clone(&self.nic);
        let _alone = nic.domain.control.lock();
        let is_wide = sender.is_some_and(|sender| sender.is_wide);
        let offer = if is_wide { nic.wide.as_ref() } else { Some(&nic.narrow) };
        let info = offer
            .ok_or_else(|| Error::invalid("fi_getinfo", "no wide entries"))?
            .info
            .try_clone()?;
        // SAFETY: this `fi_info` is our own copy, and `NicInfo::new` has checked that it has both
        // structs.
        let (tx, rx) = unsafe { (&mut *(*info.as_ptr()).tx_attr, &mut *(*info.as_ptr()).rx_attr) };
        let depth = sender.map_or(LEAST_DEPTH, |sender| sender.depth.unwrap_or(tx.size));
        (tx.size, rx.size) = (depth.max(LEAST_DEPTH).min(tx.size), LEAST_DEPTH.min(rx.size));

        let (mut bindings, mut cq) = (vec![(self.av.fid(), 0), (self.eq.fid(), 0)], 0);
        if let Some(sender) = sender {
            cq = self.cqs.len();
            self.cqs.push(nic.domain.open_cq(tx.size, sys::FI_WAIT_NONE)?);
            let counter = self.open_counter(sender.finished)?;
            bindings.push((counter.fid(), sys::FI_WRITE | sys::FI_READ));
            self.finished.push(Finished { counter, errors: 0 });
        }
        if let Some(place) = arrivals {
            let counter = self.open_counter(place)?;
            bindings.push((counter.fid(), sys::FI_REMOTE_WRITE));
            self.arrivals.push(counter);
        }
        bindings.push((self.cqs[cq].fid(), sys::FI_TRANSMIT | sys::FI_RECV));
        // SAFETY: the bound objects belong to `self`, which closes its endpoints first.
        let endpoint = unsafe { nic.domain.open_endpoint(&info, bindings) }?;
        let endpoint = enable(&info.library, endpoint, &nic.nic)?;
        let address = address_of(&info.library, &endpoint)?;
        let send_queue = sender.map(|_| self.send_queue(&endpoint, is_wide)).transpose()?;
        self.endpoints.push(endpoint);
        self.look_up(&address).map(|(_, number, key)| QueuePair { number, key, send_queue })
    }

    /// The address that a peer passes to [`Self::reach`]. Panics if no queue pair has been opened.
    pub fn address(&self) -> Result<Vec<u8>, Error> {
        address_of(&self.nic.domain.library, &self.endpoints[0])
    }

    /// Makes an address handle for the NIC that has a peer's `address`. The target of a read or a
    /// write needs one too, since a NIC takes those only from NICs that it has a handle for.
    pub fn reach(&mut self, address: &[u8]) -> Result<u16, Error> {
        if address.len() != self.address()?.len() {
            return Err(Error::invalid(
                "fi_av_insert",
                "the peer's address is of another kind than ours",
            ));
        }
        self.look_up(address).map(|(handle, ..)| handle)
    }

    /// How many writes and reads have failed since the last call.
    ///
    /// A kernel sees only the count of operations that have succeeded, and would wait for ever for
    /// the entries of failed ones. So this adds the failures to that count.
    pub fn release_failed(&mut self) -> u64 {
        let release = |Finished { counter, errors }: &mut Finished| {
            // SAFETY: the counter is open, and its domain allows calls from any thread.
            let all = unsafe { call!(counter, ops.readerr()) } as u64;
            let new = all.saturating_sub(std::mem::replace(errors, all));
            // SAFETY: the counter is open, and its domain allows calls from any thread.
            let added = if new > 0 { unsafe { call!(counter, ops.add(new)) } } else { 0 };
            if let Err(error) = self.nic.domain.library.check("fi_cntr_add", added) {
                log::warn!(
                    "{}: a kernel may wait for work that has failed: {error}",
                    self.nic.narrow.domain
                );
            }
            new
        };
        self.finished.iter_mut().map(release).sum()
    }

    /// Opens a counter whose count of successes is at `place`. Its errors are counted in host
    /// memory, where they can be read at no cost.
    fn open_counter(&self, place: CounterPlace<'_>) -> Result<Fid<sys::fid_cntr>, Error> {
        let (domain, open) = (&self.nic.domain, self.nic.ops.cntr_open_ext);
        let (fd, offset, type_) =
            (place.dmabuf.as_raw_fd(), place.offset, FI_EFA_MEMORY_LOCATION_DMABUF);
        let mut places = fi_efa_comp_cntr_init_attr {
            flags: FI_EFA_COMP_CNTR_INIT_WITH_COMP_EXTERNAL_MEM,
            comp_cntr_ext_mem: fi_efa_memory_location { fd, offset, type_, ..Default::default() },
            ..Default::default()
        };
        let mut attr = sys::fi_cntr_attr { events: sys::FI_CNTR_EVENTS_COMP, ..Default::default() };
        // SAFETY: the domain is open, the attributes are alive, and the call stores a counter.
        unsafe {
            domain.open_object("cntr_open_ext", |out| {
                open(domain.fid.as_ptr(), &raw mut attr, out, ptr::null_mut(), &raw mut places)
                    as isize
            })
        }
    }

    fn send_queue(&self, endpoint: &Endpoint, is_wide: bool) -> Result<SendQueue, Error> {
        const CALL: &str = "query_qp_wqs";
        let [mut sends, mut receives] = [fi_efa_wq_attr::default(); 2];
        // SAFETY: the endpoint is enabled, and the call fills two structs.
        let status = unsafe {
            (self.nic.ops.query_qp_wqs)(endpoint.as_ptr(), &raw mut sends, &raw mut receives)
        };
        self.nic.domain.library.check(CALL, status as isize)?;
        let fi_efa_wq_attr { entry_size: entry_bytes, num_entries: entries, max_batch, .. } = sends;
        if entry_bytes != 64 << u8::from(is_wide) || !entries.is_power_of_two() || max_batch == 0 {
            let shape =
                format!("{entries} entries of {entry_bytes} bytes, in batches of {max_batch}");
            return Err(Error::invalid(
                CALL,
                format!("NCCL's kernels cannot drive a queue of {shape}"),
            ));
        }
        Ok(SendQueue {
            ring: sends.buffer as u64,
            doorbell: sends.doorbell as u64,
            entry_bytes,
            entries,
            max_batch: max_batch.min(entries),
            inline_bytes: if is_wide { WIDE_INLINE_BYTES as u32 } else { 0 },
        })
    }

    /// Inserts `address` into the address vector. Returns its address handle, and the number and
    /// the key of its queue pair.
    fn look_up(&mut self, address: &[u8]) -> Result<(u16, u16, u32), Error> {
        let (domain, mut index) = (&self.nic.domain, sys::FI_ADDR_NOTAVAIL);
        let _alone = domain.control.lock();
        // SAFETY: the address has this provider's length, and there is room for one result.
        let inserted = unsafe {
            call!(
                self.av,
                ops.insert(address.as_ptr().cast(), 1, &raw mut index, 0, ptr::null_mut())
            )
        };
        if inserted != 1 {
            let causes = "either the NIC's address handles are used up, or the peer is in another availability zone";
            return Err(Error::invalid("fi_av_insert", causes));
        }
        let (mut handle, mut number, mut key) = (0, 0, 0);
        // SAFETY: the endpoint is enabled and bound to that vector, and the call writes three numbers.
        let status = unsafe {
            (self.nic.ops.query_addr)(
                self.endpoints[0].as_ptr(),
                index,
                &raw mut handle,
                &raw mut number,
                &raw mut key,
            )
        };
        domain.library.check("query_addr", status as isize).map(|()| (handle, number, key))
    }
}
