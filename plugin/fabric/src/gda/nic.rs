//! One NIC's domain for GPU-driven GIN, and the memory that is registered there.

use std::ptr;
use std::sync::Arc;

use libfabric_sys as sys;
use libfabric_sys::gda::{FI_EFA_GDA_OPS, fi_efa_ops_gda};

use crate::fid::call;
use crate::rail::{Domain, Nic, Region};
use crate::{Access, Error, Memory, NicInfo, Version};

/// The API to ask for. Under an older one the provider promises counters of 64 bits, and so refuses
/// to use the NIC's.
const API: Version = Version(2, 5);
/// The first libfabric whose `fi_efa_ops_gda` has every function that Weft calls.
const WITH_COUNTERS: Version = Version(2, 6);
/// A narrow work request holds 32 inline bytes. Asking for more gets wide work requests.
pub(super) const WIDE_INLINE_BYTES: usize = 64;

/// A NIC of `efa-direct`, opened for GPU-driven GIN. All `GdaNic`s of a process on one NIC share a
/// domain, and so share their address handles.
pub struct GdaNic {
    pub(super) domain: Arc<Domain>,
    pub(super) nic: Arc<Nic>,
    pub(super) ops: fi_efa_ops_gda,
    pub(super) narrow: NicInfo,
    /// Set where libfabric and the NIC have work requests of 128 bytes.
    pub(super) wide: Option<NicInfo>,
}

impl GdaNic {
    /// Opens the NIC. If libfabric is too old or lacks the feature, the error
    /// [is unimplemented](Error::is_unimplemented).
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
        // Counters are read while other threads open and close objects of the same domain.
        // SAFETY: this `fi_info` is our own copy, and `NicInfo::new` has checked that it has a
        // `domain_attr`.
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
        // SAFETY: for that name the provider gives an `fi_efa_ops_gda`, which is complete from
        // `WITH_COUNTERS` on.
        let ops = unsafe { ops.cast::<fi_efa_ops_gda>().read() };
        Ok(Self {
            wide: library.rediscover(offer, API, WIDE_INLINE_BYTES)?,
            domain,
            nic,
            ops,
            narrow,
        })
    }

    /// The NIC as libfabric offers it for GPU-driven GIN.
    pub fn info(&self) -> &NicInfo {
        &self.narrow
    }

    /// Whether a [`Sender`](super::Sender) can be wide.
    pub fn has_wide_entries(&self) -> bool {
        self.wide.is_some()
    }

    /// How many counters the NIC has, if libfabric tells.
    pub fn max_counters(&self) -> Option<usize> {
        // SAFETY: `NicInfo::new` has checked that there is a `domain_attr`, and libfabric 1.17 has
        // this field.
        Some(unsafe { (*(*self.narrow.info.as_ptr()).domain_attr).cntr_cnt })
            .filter(|&count| count > 0)
    }

    /// Registers `memory` for our own reads and writes, and for those of peers.
    ///
    /// # Safety
    /// `memory` is of the kind that it claims, and stays valid until the region is dropped.
    pub unsafe fn register(&self, memory: &Memory<'_>) -> Result<GdaRegion, Error> {
        // SAFETY: the caller vouches for the kind of the memory and for its lifetime.
        let region = unsafe { Region::open(&self.domain, memory, Access::Window) }?;
        // SAFETY: the region is open.
        let local_key = u32::try_from(unsafe { (self.ops.get_mr_lkey)(region.mr.as_ptr()) });
        let local_key =
            local_key.or(Err(Error::invalid("get_mr_lkey", "the NIC does not have the region")))?;
        let (remote_key, _domain) = (region.key() as u32, Arc::clone(&self.domain));
        Ok(GdaRegion { local_key, remote_key, _region: region, _domain })
    }
}

/// Registered memory. Once the region has been dropped, work requests that name it fail.
pub struct GdaRegion {
    /// The key by which our own work requests name the memory.
    pub local_key: u32,
    /// The key by which a peer's work requests name the memory.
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
