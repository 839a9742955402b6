//! Registering memory.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd};

use libfabric_sys as sys;

use super::Rail;
use super::domain::Domain;
use crate::fid::{Fid, call};
use crate::{Error, Profile};

/// A range of memory to register.
#[derive(Clone, Copy, Debug)]
pub struct Memory<'a> {
    /// The address by which transfers name the first byte.
    pub address: u64,
    /// The length in bytes.
    pub len: usize,
    /// The kind of memory.
    pub source: Source<'a>,
}

/// How a NIC gets at a [`Memory`].
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Source<'a> {
    Host,
    /// GPU memory, by its address.
    Gpu {
        ordinal: u32,
    },
    /// Memory that starts at `offset` in a DMA-BUF: a GPU's, or with no `ordinal` the host's.
    DmaBuf {
        ordinal: Option<u32>,
        fd: BorrowedFd<'a>,
        offset: u64,
    },
}

/// What a region is for. A region gets no more rights than its use needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// We write from the region.
    Source,
    /// Peers write into the region, and we read it back to flush.
    Target,
    /// The region is both a source and a target, and our reads fill it.
    Window,
    /// Peers read the region, and our reads fill it.
    Pulled,
    /// Our own reads copy to the region and from it. Before libfabric 2.5, only `FI_RECV` gives the
    /// NIC the right to write there.
    Looped,
    /// The region holds the rail's packet buffers, and the sink of its reads.
    Own,
}

/// A region of one [`Rail`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionId(pub(super) usize);

/// A place in a peer's memory, or in our own as a peer would name it.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Remote {
    pub address: u64,
    pub key: u64,
}

/// The token that the provider wants along with any bytes of a region.
#[derive(Clone, Copy, Debug)]
pub struct Descriptor(pub(super) *mut c_void);

// SAFETY: Weft never dereferences the pointer, and passes it only to the rail that it came from.
unsafe impl Send for Descriptor {}
// SAFETY: a shared descriptor can only be copied.
unsafe impl Sync for Descriptor {}

pub(crate) struct Region {
    pub mr: Fid<sys::fid_mr>,
    address: u64,
}

/// `fi_mr_attr`, and zeros where newer libraries have more fields.
#[derive(Default)]
#[repr(C)]
struct PaddedAttr(sys::fi_mr_attr, [u64; 8]);

impl Region {
    /// # Safety
    /// `memory` meets the contract of [`Rail::register`].
    pub unsafe fn open(
        domain: &Domain,
        memory: &Memory<'_>,
        access: Access,
    ) -> Result<Self, Error> {
        const CALL: &str = "fi_mr_regattr";
        let (&Memory { address, len, source }, profile) = (memory, &domain.profile);
        let mut attr = PaddedAttr::default();
        attr.0.iov_count = 1;
        attr.0.access = match access {
            // The `efa` fabric makes large writes out of sends, or of reads by the target. For a send
            // the NIC needs no right, and `FI_SEND` would only let peers read the region.
            Access::Source if profile.direct => sys::FI_WRITE,
            Access::Source => sys::FI_WRITE | sys::FI_SEND,
            Access::Target => sys::FI_REMOTE_WRITE | sys::FI_REMOTE_READ | sys::FI_RECV,
            Access::Window => {
                sys::FI_WRITE
                    | sys::FI_READ
                    | sys::FI_REMOTE_WRITE
                    | sys::FI_REMOTE_READ
                    | sys::FI_RECV
            }
            Access::Pulled => sys::FI_READ | sys::FI_REMOTE_READ,
            Access::Looped => sys::FI_READ | sys::FI_REMOTE_READ | sys::FI_RECV,
            Access::Own => sys::FI_SEND | sys::FI_RECV | sys::FI_READ,
        };
        let (iov, dmabuf);
        let (ordinal, flags) = match source {
            Source::DmaBuf { ordinal, fd, offset } if profile.dmabuf => {
                let base = address
                    .checked_sub(offset)
                    .ok_or_else(|| Error::invalid(CALL, "the offset is larger than the address"))?;
                dmabuf = sys::fi_mr_dmabuf {
                    fd: fd.as_raw_fd(),
                    offset,
                    len,
                    base_addr: base as *mut c_void,
                };
                attr.0.__bindgen_anon_1.dmabuf = &raw const dmabuf;
                (ordinal, sys::FI_MR_DMABUF)
            }
            // tcp would accept a DMA-BUF, and lose what is written to it.
            Source::DmaBuf { .. } => {
                return Err(Error::invalid(CALL, "this provider takes no DMA-BUF"));
            }
            Source::Gpu { .. } if !profile.gpu_memory => {
                return Err(Error::invalid(CALL, "this provider takes no GPU memory"));
            }
            Source::Host | Source::Gpu { .. } => {
                iov = sys::iovec { iov_base: address as *mut c_void, iov_len: len };
                attr.0.__bindgen_anon_1.mr_iov = &raw const iov;
                (if let Source::Gpu { ordinal } = source { Some(ordinal) } else { None }, 0)
            }
        };
        if let Some(ordinal) = ordinal {
            (attr.0.iface, attr.0.device.cuda) = (sys::FI_HMEM_CUDA, ordinal as i32);
        }
        let mut tries = 0;
        let mut may_export = profile.exports_gpu_memory && matches!(source, Source::Gpu { .. });
        loop {
            attr.0.requested_key =
                crate::random().checked_shr(64 - 8 * profile.own_key_bytes as u32).unwrap_or(0);
            // SAFETY: `attr` points to locals that are alive, and the call stores a region.
            match unsafe {
                domain.open_object(CALL, |out| {
                    call!(domain.fid, mr.regattr((&raw const attr).cast(), flags, out))
                })
            } {
                Err(error) if error.code == sys::FI_ENOKEY as i32 && tries < 16 => tries += 1,
                // The provider may have failed with a DMA-BUF of its own, and not tried the address.
                Err(_) if may_export => may_export = false,
                opened => return Self { mr: opened?, address }.checked(profile),
            }
        }
    }

    /// Refuses a region whose key is made up. Where the NIC cannot reach a GPU, EFA registers
    /// nothing and gives a key that is too wide for the NIC. `efa-direct` of libfabric 2.1 and 2.2
    /// would then crash on the first transfer.
    fn checked(self, profile: &Profile) -> Result<Self, Error> {
        if profile.efa && u32::try_from(self.key()).is_err() {
            let text = "libfabric found that the NIC cannot reach this memory";
            return Err(Error::invalid("fi_mr_regattr", text));
        }
        Ok(self)
    }

    pub fn key(&self) -> u64 {
        // SAFETY: the region is open.
        unsafe { (*self.mr.as_ptr()).key }
    }

    pub fn descriptor(&self) -> Descriptor {
        // SAFETY: the region is open.
        Descriptor(unsafe { (*self.mr.as_ptr()).mem_desc })
    }
}

impl<T: Copy + Default> Rail<T> {
    /// Registers `memory`.
    ///
    /// # Safety
    /// `memory` is of the kind that it claims. Any part of it that an operation names, ours or a
    /// peer's, stays valid until that operation has ended or the rail is dropped.
    pub unsafe fn register(
        &mut self,
        memory: &Memory<'_>,
        access: Access,
    ) -> Result<RegionId, Error> {
        // SAFETY: the caller vouches for the kind of the memory and for its lifetime.
        let region = unsafe { Region::open(&self.domain, memory, access) }?;
        Ok(RegionId(self.regions.insert(region)))
    }

    /// Closes a region.
    ///
    /// # Safety
    /// No operation in flight has the region as its source or its target, unless
    /// [`Profile::keys_fence_writes`]. On other providers, closing the region would not stop that
    /// operation.
    pub unsafe fn deregister(&mut self, region: RegionId) {
        self.regions.try_remove(region.0);
    }

    /// The descriptor of `region`, which is valid until the region is closed.
    pub fn descriptor(&self, region: RegionId) -> Descriptor {
        self.regions[region.0].descriptor()
    }

    /// How a peer names the first byte of `region`.
    pub fn remote(&self, region: RegionId) -> Remote {
        let region = &self.regions[region.0];
        Remote {
            address: if self.profile.virtual_addresses { region.address } else { 0 },
            key: region.key(),
        }
    }
}
