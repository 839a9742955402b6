//! Fabrics, and their event queues.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libfabric_sys::*;

use super::info::{DIRECT, SOFTWARE};
use super::object::{Kind, close, header, pointer, publish, state};
use super::{call, counted, domain, text};
use crate::config::config;
use crate::error::{EAGAIN, EAVAIL, EINVAL, ENODATA, ENOSYS};
use crate::nic::EventQueue;

/// The provider's own `prov_errno` for an emulated RMA that its target has refused.
const BAD_RMA_ADDRESS: c_int = 4111;

pub struct Fabric {
    pub direct: bool,
    /// The version that the caller gave `fi_getinfo`.
    pub api: u32,
}

impl Kind for Fabric {
    type Fid = fid_fabric;
    const CLASS: u32 = FI_CLASS_FABRIC;
    const NAME: &str = "fabric";
}

pub unsafe extern "C" fn open(
    attr: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    static FID: fi_ops = table!(fi_ops { close: close::<Fabric>, ops_open: open_ops } refuse bind control tostr ops_set);
    static OPS: fi_ops_fabric = table!(fi_ops_fabric { domain: domain::open, eq_open: open_eq }
        refuse passive_ep wait_open trywait domain2);
    // SAFETY: libfabric passes valid attributes, and a place for the object.
    call("fi_fabric", || unsafe {
        let direct = match text((*attr).name) {
            Some(DIRECT) if config().since(2, 1) => true,
            Some(SOFTWARE) => false,
            _ => return Err(ENODATA),
        };
        let api = (*attr).api_version;
        let fid = header::<Fabric>(&FID, context);
        publish(
            fid_fabric { fid, ops: pointer(&OPS), api_version: api },
            Fabric { direct, api },
            out,
        )
    })
}

/// `struct fi_efa_feature_ops`.
#[repr(C)]
struct FeatureOps {
    query: unsafe extern "C" fn(*const c_char) -> bool,
}

unsafe extern "C" fn open_ops(
    fabric: *mut fid,
    name: *const c_char,
    _flags: u64,
    out: *mut *mut c_void,
    _context: *mut c_void,
) -> c_int {
    unsafe extern "C" fn query<const DIRECT: bool>(feature: *const c_char) -> bool {
        // SAFETY: the caller passes a C string.
        DIRECT && unsafe { text(feature) } == Some("mixed_hmem_iov")
    }
    static FEATURES: [FeatureOps; 2] =
        [FeatureOps { query: query::<false> }, FeatureOps { query: query::<true> }];
    // SAFETY: the caller passes a fabric, a C string and a place for the table.
    call("fi_open_ops", || unsafe {
        let direct = state::<Fabric>(fabric)?.direct;
        match text(name) {
            _ if !config().since(2, 6) => return Err(ENOSYS),
            Some("efa feature ops") => out.write(pointer(&FEATURES[usize::from(direct)]).cast()),
            _ => return Err(EINVAL),
        }
        Ok(())
    })
}

pub struct Eq {
    pub errors: EventQueue,
    _fabric: Arc<Fabric>,
}

impl Kind for Eq {
    type Fid = fid_eq;
    const CLASS: u32 = FI_CLASS_EQ;
    const NAME: &str = "EQ";
}

unsafe extern "C" fn open_eq(
    fabric: *mut fid_fabric,
    _attr: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    static FID: fi_ops =
        table!(fi_ops { close: close::<Eq> } refuse bind control ops_open tostr ops_set);
    static OPS: fi_ops_eq = table!(fi_ops_eq { read: read_eq, readerr: read_eq_error, strerror: describe } refuse write sread);
    // SAFETY: the caller passes a fabric, and a place for the object.
    call("fi_eq_open", || unsafe {
        let eq = Eq { errors: EventQueue::default(), _fabric: state::<Fabric>(fabric)?.clone() };
        publish(fid_eq { fid: header::<Eq>(&FID, context), ops: pointer(&OPS) }, eq, out)
    })
}

unsafe extern "C" fn read_eq(
    eq: *mut fid_eq,
    _: *mut u32,
    _: *mut c_void,
    _: usize,
    _: u64,
) -> isize {
    counted("fi_eq_read", || {
        // SAFETY: the caller passes an EQ.
        let errors = unsafe { state::<Eq>(eq) }?.errors.load(Relaxed);
        Err(if errors == 0 { EAGAIN } else { EAVAIL })
    })
}

unsafe extern "C" fn read_eq_error(
    eq: *mut fid_eq,
    out: *mut fi_eq_err_entry,
    _flags: u64,
) -> isize {
    // SAFETY: the caller passes an EQ, and a place for the entry.
    counted("fi_eq_readerr", || unsafe {
        let errors = &state::<Eq>(eq)?.errors;
        errors.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).or(Err(EAGAIN))?;
        // Against libfabric's manual, the provider names no `fid` and gives a negative error.
        let (err, prov_errno) = (-EINVAL.0, BAD_RMA_ADDRESS);
        out.write(fi_eq_err_entry { err, prov_errno, ..Default::default() });
        Ok(size_of::<fi_eq_err_entry>())
    })
}

extern "C" fn describe(
    _: *mut fid_eq,
    _: c_int,
    _: *const c_void,
    _: *mut c_char,
    _: usize,
) -> *const c_char {
    c"a peer's emulated RMA has a bad key, range or access".as_ptr()
}
