//! One NIC's domain for GPU-driven GIN, and the memory that is registered there.

use std::ptr;
use std::sync::Arc;

use libfabric_sys as sys;
use libfabric_sys::gda::{FI_EFA_GDA_OPS, fi_efa_ops_gda};

use crate::fid::call;
use crate::rail::{Domain, Nic, Region};
use crate::{Access, Error, Memory, NicInfo, Version};

/// Under an older API the provider promises counters of 64 bits, and so refuses those of the NIC.
const API: Version = Version(2, 5);
/// The first libfabric whose table of operations is whole.
const WITH_COUNTERS: Version = Version(2, 6);
/// To ask for more inline bytes than the 32 of a narrow work request makes them wide.
pub(super) const WIDE_INLINE_BYTES: usize = 64;

/// A NIC of `efa-direct`. All of a process share one domain on it, and so their address handles.
pub struct GdaNic {
    pub(super) domain: Arc<Domain>,
    pub(super) nic: Arc<Nic>,
    pub(super) ops: fi_efa_ops_gda,
    pub(super) narrow: NicInfo,
    /// Set where libfabric and the NIC have work requests of 128 bytes.
    pub(super) wide: Option<NicInfo>,
}

impl GdaNic {
    /// The error [is unimplemented](Error::is_unimplemented) if libfabric is to blame.
    pub fn open(offer: &NicInfo) -> Result<Self, Error> {
        let library = offer.info.library;
        let lacking = |text: String| Error { call: "fi_getinfo", code: sys::FI_ENOSYS, text };
        if library.version() < WITH_COUNTERS {
            return Err(lacking(format!(
                "libfabric {} has no counters in GPU memory",
                library.version()
            )));
        }
        let absent =
            || Error::invalid("fi_getinfo", format!("{} is not a NIC of efa-direct", offer.domain));
        let narrow = library.rediscover(offer, API, 0)?.ok_or_else(absent)?;
        // Counters are read while other threads open and close things.
        // SAFETY: the entry is ours, and a NIC's has its `domain_attr`.
        unsafe { (*(*narrow.info.as_ptr()).domain_attr).threading = sys::FI_THREAD_SAFE };
        let nic = Nic::named(&offer.domain);
        let domain = nic.gda_domain(&narrow)?;
        let mut ops = ptr::null_mut();
        // SAFETY: the domain is open, and the call stores one pointer.
        library.check("fi_open_ops", unsafe {
            call!(
                domain.fid.fid(),
                ops.ops_open(FI_EFA_GDA_OPS.as_ptr(), 0, &raw mut ops, ptr::null_mut())
            )
        })?;
        // SAFETY: by that name the provider gives this table, all of which is there in this version.
        let ops = unsafe { ops.cast::<fi_efa_ops_gda>().read() };
        Ok(Self {
            wide: library.rediscover(offer, API, WIDE_INLINE_BYTES)?,
            domain,
            nic,
            ops,
            narrow,
        })
    }

    /// The NIC as it is offered for this use.
    pub fn info(&self) -> &NicInfo {
        &self.narrow
    }

    /// Whether a [`Sender`](super::Sender) can be wide.
    pub fn has_wide_entries(&self) -> bool {
        self.wide.is_some()
    }

    /// How many counters the NIC has, if libfabric tells.
    pub fn max_counters(&self) -> Option<usize> {
        // SAFETY: a NIC's entry has its `domain_attr`, and libfabric 1.17 has this field.
        Some(unsafe { (*(*self.narrow.info.as_ptr()).domain_attr).cntr_cnt })
            .filter(|&count| count > 0)
    }

    /// Registers `memory` for our own reads and writes, and for those of peers.
    ///
    /// # Safety
    /// The memory is what it is said to be, and stays valid until the region is dropped.
    pub unsafe fn register(&self, memory: &Memory<'_>) -> Result<GdaRegion, Error> {
        // SAFETY: by the caller's promise.
        let region = unsafe { Region::open(&self.domain, memory, Access::Window) }?;
        // SAFETY: the region is open.
        let local_key = u32::try_from(unsafe { (self.ops.get_mr_lkey)(region.mr.as_ptr()) });
        let local_key =
            local_key.or(Err(Error::invalid("get_mr_lkey", "the NIC does not have the region")))?;
        let (remote_key, _domain) = (region.key() as u32, Arc::clone(&self.domain));
        Ok(GdaRegion { local_key, remote_key, _region: region, _domain })
    }
}

/// Registered memory. Once this has been dropped, work that names it fails.
pub struct GdaRegion {
    /// The key of our own work requests.
    pub local_key: u32,
    /// The key of a peer's.
    pub remote_key: u32,
    _region: Region,
    _domain: Arc<Domain>,
}

/// Whether the rdma-core that libfabric has loaded knows EFA's counters. `None` if it has loaded none.
pub fn rdma_core_has_counters() -> Option<bool> {
    // SAFETY: the names are C strings. Nothing new is loaded, and nothing that is found is called.
    unsafe {
        let library = ptr::NonNull::new(libc::dlopen(
            c"libefa.so.1".as_ptr(),
            libc::RTLD_LAZY | libc::RTLD_NOLOAD,
        ))?;
        let found = libc::dlsym(library.as_ptr(), c"efadv_create_comp_cntr".as_ptr());
        libc::dlclose(library.as_ptr());
        Some(!found.is_null())
    }
}
