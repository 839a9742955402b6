//! Completion queues.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use libfabric_sys::*;

use super::domain::Domain;
use super::object::{Kind, close, header, pointer, publish, state};
use super::threading::{Lane, Lookups};
use super::{call, counted, put_text, text};
use crate::config::config;
use crate::error::{EAGAIN, EINVAL, ENOSYS, Result, Rule};
use crate::nic::{Entry, Id};

const DEFAULT_SIZE: usize = 12288;
/// After this many empty polls a thread yields, so that more ranks than cores can busy-poll.
const PATIENCE: u32 = 256;

pub struct Cq {
    pub id: Id,
    pub domain: Arc<Domain>,
    pub lane: Option<Arc<Lane>>,
    pub lookups: Arc<Lookups>,
    /// The size of an entry in the CQ's format. Every format is a prefix of the tagged one.
    entry_len: usize,
    attention: Arc<AtomicBool>,
    /// What the latest error entry's `err_data` points to.
    message: Mutex<CString>,
}

impl Kind for Cq {
    type Fid = fid_cq;
    const CLASS: u32 = FI_CLASS_CQ;
    const NAME: &str = "CQ";

    fn control_lane(&self) -> Option<Arc<Lane>> {
        self.domain.control.clone()
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        self.domain.engine.close(|nics| nics.close_cq(self.id));
    }
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    static FID: fi_ops =
        table!(fi_ops { close: close::<Cq> } refuse bind control ops_open tostr ops_set);
    static OPS: fi_ops_cq = table!(fi_ops_cq { read: read, readfrom: readfrom, readerr: readerr, strerror: strerror }
            refuse sread sreadfrom signal);
    call("fi_cq_open", || {
        // SAFETY: the caller passes a domain, and attributes.
        let (domain, attr) =
            unsafe { (state::<Domain>(domain)?.clone(), attr.as_ref().ok_or(EINVAL)?) };
        let direct = domain.fabric.direct;
        let entry_len = match attr.format {
            _ if attr.wait_obj != FI_WAIT_NONE => return Err(ENOSYS),
            FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT => size_of::<fi_cq_entry>(),
            FI_CQ_FORMAT_MSG => size_of::<fi_cq_msg_entry>(),
            FI_CQ_FORMAT_DATA => size_of::<fi_cq_data_entry>(),
            FI_CQ_FORMAT_TAGGED if !direct => size_of::<fi_cq_tagged_entry>(),
            _ => return Err(ENOSYS),
        };
        let size = match attr.size.max(domain.least_cq_size) {
            0 => DEFAULT_SIZE,
            size => size,
        };
        // rdma-core rounds the size up before the driver checks it.
        if size.checked_next_power_of_two().is_none_or(|ring| ring > config().max_cq_entries) {
            return Err(
                Rule(25).refuse(EINVAL, format_args!("the NIC has no CQ of {size} entries"))
            );
        }
        let (id, attention) = domain.control(|nics| nics.open_cq(domain.nic, size, direct))?;
        let (lane, lookups, message) = (domain.data_lane(), Arc::default(), Mutex::default());
        let cq = Cq { id, domain, lane, lookups, entry_len, attention, message };
        // SAFETY: the caller passes a place for the object.
        unsafe { publish(fid_cq { fid: header::<Cq>(&FID, context), ops: pointer(&OPS) }, cq, out) }
    })
}

impl Cq {
    /// # Safety
    /// `out` has room for `count` entries, and so has `sources` unless it is null.
    unsafe fn read(
        &self,
        out: *mut c_void,
        count: usize,
        sources: *mut fi_addr_t,
    ) -> Result<usize> {
        let _alone = Lane::enter(&self.lane);
        let _reading = (!sources.is_null()).then(|| self.lookups.read());
        self.domain.engine.poll();
        if !self.attention.load(Relaxed) {
            idle();
            return Err(EAGAIN);
        }
        EMPTY_POLLS.set(0);
        let take = |index: usize, entry: &Entry, source| {
            let entry = tagged(entry);
            // SAFETY: the index is below `count`.
            unsafe {
                let place = out.cast::<u8>().add(index * self.entry_len);
                place.copy_from_nonoverlapping((&raw const entry).cast(), self.entry_len);
                if !sources.is_null() {
                    sources.add(index).write(source);
                }
            }
        };
        self.domain.engine.with(|nics| nics.read_cq(self.id, count, take))
    }
}

thread_local! {
    static EMPTY_POLLS: Cell<u32> = const { Cell::new(0) };
}

fn idle() {
    if !config().fast && EMPTY_POLLS.replace((EMPTY_POLLS.get() + 1) % PATIENCE) == PATIENCE - 1 {
        std::thread::yield_now();
    }
}

fn tagged(entry: &Entry) -> fi_cq_tagged_entry {
    fi_cq_tagged_entry {
        op_context: entry.context.pointer as *mut c_void,
        flags: entry.flags,
        len: entry.len,
        buf: std::ptr::null_mut(),
        data: entry.data.into(),
        tag: entry.tag,
    }
}

unsafe extern "C" fn read(cq: *mut fid_cq, out: *mut c_void, count: usize) -> isize {
    // SAFETY: the caller passes a CQ, and room for `count` entries.
    counted("fi_cq_read", || unsafe { state::<Cq>(cq)?.read(out, count, std::ptr::null_mut()) })
}

unsafe extern "C" fn readfrom(
    cq: *mut fid_cq,
    out: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
) -> isize {
    // SAFETY: the caller passes a CQ, and room for `count` entries and sources.
    counted("fi_cq_readfrom", || unsafe { state::<Cq>(cq)?.read(out, count, sources) })
}

unsafe extern "C" fn readerr(cq: *mut fid_cq, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    counted("fi_cq_readerr", || {
        // SAFETY: the caller passes a CQ.
        let cq = unsafe { state::<Cq>(cq) }?;
        let _alone = Lane::enter(&cq.lane);
        let entry = cq.domain.engine.with(|nics| nics.read_cq_error(cq.id))?;
        let (errno, description) = entry.status.explain();
        // SAFETY: the caller's entry is valid, and has room for `err_data_size` bytes at
        // `err_data`. It has a `src_addr` from API version 1.20.
        unsafe {
            out.cast::<fi_cq_tagged_entry>().write(tagged(&entry));
            (*out).olen = 0;
            ((*out).err, (*out).prov_errno) = (errno.0, entry.status as c_int);
            let room = (*out).err_data_size;
            let len = put_text(description, (*out).err_data.cast(), room);
            (*out).err_data_size = if room == 0 { len } else { len.min(room) };
            if room == 0 {
                let mut message = cq.message.lock().unwrap();
                *message = CString::new(description).unwrap_or_default();
                (*out).err_data = message.as_ptr().cast_mut().cast();
            }
            if cq.domain.fabric.api >= fi_version(1, 20) {
                (*out).src_addr = FI_ADDR_NOTAVAIL;
            }
        }
        Ok(1)
    })
}

unsafe extern "C" fn strerror(
    _: *mut fid_cq,
    _status: c_int,
    err_data: *const c_void,
    _out: *mut c_char,
    _len: usize,
) -> *const c_char {
    // As on EFA, the caller's buffer is left alone.
    // SAFETY: `err_data` is null, or what `readerr` gave.
    if unsafe { text(err_data.cast()) }.is_some() {
        err_data.cast()
    } else {
        c"an EFA error".as_ptr()
    }
}
