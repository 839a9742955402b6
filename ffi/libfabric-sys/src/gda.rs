//! The EFA provider's operations for letting a GPU post work (GDA), from libfabric 2.6 on.

use std::ffi::{CStr, c_int, c_void};
use std::mem::offset_of;

use crate::{fi_addr_t, fi_cntr_attr, fid_cntr, fid_domain, fid_ep, fid_mr};

/// The name by which `fi_open_ops` finds [`fi_efa_ops_gda`] on a domain.
pub const FI_EFA_GDA_OPS: &CStr = c"efa gda ops";
/// A bit of [`fi_efa_comp_cntr_init_attr::flags`]: the caller supplies the memory that holds the
/// count of completions.
pub const FI_EFA_COMP_CNTR_INIT_WITH_COMP_EXTERNAL_MEM: u32 = 1;
pub const FI_EFA_MEMORY_LOCATION_DMABUF: u8 = 1;

/// A send or receive queue.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_efa_wq_attr {
    pub buffer: usize,
    pub entry_size: u32,
    pub num_entries: u32,
    pub doorbell: usize,
    pub max_batch: u32,
    /// This field is only padding in libfabric 2.6.0.
    pub caps: u16,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_efa_memory_location {
    /// The CPU's address of the memory, or 0 for GPU memory.
    pub ptr: usize,
    pub offset: u64,
    pub fd: i32,
    pub reserved: u32,
    pub type_: u8,
    pub padding: [u8; 7],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_efa_comp_cntr_init_attr {
    pub comp_mask: u64,
    pub flags: u32,
    pub reserved: u32,
    pub comp_cntr_ext_mem: fi_efa_memory_location,
    pub err_cntr_ext_mem: fi_efa_memory_location,
}

/// The table of GDA operations. The table does not state its own size, and before libfabric 2.6 it
/// ends before `cntr_open_ext`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct fi_efa_ops_gda {
    /// Gives the address handle, the queue pair's number and its key.
    pub query_addr:
        unsafe extern "C" fn(*mut fid_ep, fi_addr_t, *mut u16, *mut u16, *mut u32) -> c_int,
    /// Gives the send queue and the receive queue.
    pub query_qp_wqs:
        unsafe extern "C" fn(*mut fid_ep, *mut fi_efa_wq_attr, *mut fi_efa_wq_attr) -> c_int,
    pub query_cq: Option<unsafe extern "C" fn() -> isize>,
    pub cq_open_ext: Option<unsafe extern "C" fn() -> isize>,
    pub get_mr_lkey: unsafe extern "C" fn(*mut fid_mr) -> u64,
    pub cntr_open_ext: unsafe extern "C" fn(
        *mut fid_domain,
        *mut fi_cntr_attr,
        *mut *mut fid_cntr,
        *mut c_void,
        *mut fi_efa_comp_cntr_init_attr,
    ) -> c_int,
}

const _: () = {
    assert!(size_of::<fi_efa_wq_attr>() == 32 && offset_of!(fi_efa_wq_attr, max_batch) == 24);
    assert!(offset_of!(fi_efa_memory_location, fd) == 16);
    assert!(offset_of!(fi_efa_memory_location, type_) == 24);
    assert!(size_of::<fi_efa_comp_cntr_init_attr>() == 80);
    assert!(offset_of!(fi_efa_comp_cntr_init_attr, comp_cntr_ext_mem) == 16);
    assert!(offset_of!(fi_efa_ops_gda, cntr_open_ext) == 40);
};
