//! Domains, and what the rails of one process have in common on a NIC.

use std::collections::{BTreeMap, VecDeque};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use libfabric_sys as sys;
use parking_lot::{Mutex, MutexGuard};

use crate::fid::{ControlLock, Fid, call};
use crate::info::Info;
use crate::{Error, Libfabric, NicInfo, Profile};

/// How many closed rails' address vectors are kept for one NIC. Each can hold megabytes.
const MOST_KEPT: usize = 16;

/// The part of an EFA address that names a NIC.
pub(super) type Gid = [u8; 16];

/// One process's use of a NIC. It lasts until the last rail on that NIC has closed.
pub(crate) struct Nic {
    pub endpoints: AtomicUsize,
    /// Held while a rail opens on a shared domain. The `efa` fabric closes its shared memory when
    /// the first endpoint forbids that, and the close fails if another rail has opened objects
    /// there by then.
    pub(super) opening: Mutex<()>,
    /// The domains that rails share. There are several only if rails differ in their profiles, as
    /// when one takes GPU memory and another does not.
    shared: Mutex<Vec<Weak<Domain>>>,
    /// The domain of GPU-driven GIN, which needs a newer API than the rails ask for.
    for_gda: Mutex<Weak<Domain>>,
    /// The address vectors of closed rails, oldest first. They are kept open only where
    /// [domains interfere](Profile::domains_interfere).
    kept: Mutex<VecDeque<Objects>>,
    /// How many addresses use each address handle, by protection domain and peer.
    pub(super) handles: Mutex<BTreeMap<(usize, Gid), usize>>,
}

/// Each NIC in use, by process id and name. The child of a `fork` inherits its parent's entries,
/// and leaves them alone.
static NICS: Mutex<Vec<(u32, String, Weak<Nic>)>> = Mutex::new(Vec::new());

impl Nic {
    /// This process's entry for the NIC of that name.
    pub fn named(name: &str) -> Arc<Self> {
        let (process, mut nics) = (std::process::id(), NICS.lock());
        nics.retain(|(.., nic)| nic.strong_count() > 0);
        let mut ours = nics.iter().filter(|entry| entry.0 == process && entry.1 == name);
        ours.find_map(|(.., nic)| nic.upgrade()).unwrap_or_else(|| {
            let nic = Arc::new(Self {
                endpoints: AtomicUsize::new(0),
                opening: Mutex::default(),
                shared: Mutex::default(),
                for_gda: Mutex::default(),
                kept: Mutex::default(),
                handles: Mutex::default(),
            });
            nics.push((process, name.to_owned(), Arc::downgrade(&nic)));
            nic
        })
    }

    pub fn gda_domain(&self, info: &NicInfo) -> Result<Arc<Domain>, Error> {
        let mut shared = self.for_gda.lock();
        let domain = shared.upgrade().map_or_else(|| Domain::open(info).map(Arc::new), Ok)?;
        *shared = Arc::downgrade(&domain);
        Ok(domain)
    }

    fn shared_domain(&self, info: &NicInfo) -> Result<Arc<Domain>, Error> {
        let mut shared = self.shared.lock();
        shared.retain(|domain| domain.strong_count() > 0);
        if let Some(domain) =
            shared.iter().filter_map(Weak::upgrade).find(|domain| domain.profile == info.profile)
        {
            return Ok(domain);
        }
        let domain = Arc::new(Domain::open(info)?);
        shared.push(Arc::downgrade(&domain));
        Ok(domain)
    }
}

impl NicInfo {
    /// How many endpoints this process has open on the NIC now. On EFA each is a queue pair.
    pub fn open_endpoints(&self) -> usize {
        Nic::named(&self.domain).endpoints.load(Ordering::Relaxed)
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        self.kept.get_mut().drain(..).for_each(Objects::close);
    }
}

/// A fabric and a domain on it. The fields are in the order in which they must be closed.
pub(crate) struct Domain {
    pub fid: Fid<sys::fid_domain>,
    pub fabric: Fid<sys::fid_fabric>,
    pub control: ControlLock,
    pub library: Libfabric,
    pub profile: Profile,
}

// SAFETY: a domain that is not shared is reached through one rail alone. On a shared domain, every
// call on the fabric or the domain is made under `control`, and the threading level lets each rail
// use its own endpoints and queue meanwhile.
unsafe impl Sync for Domain {}

impl Domain {
    fn open(nic: &NicInfo) -> Result<Self, Error> {
        // The provider may keep or change the `fi_info` that it is given, so it gets a copy.
        let copy = nic.info.try_clone()?;
        let (library, info, profile) = (copy.library, copy.as_ptr(), nic.profile);
        // SAFETY: `info` came from this library, and each call stores an object of the kind asked for.
        unsafe {
            let fabric = Fid::open(&library, "fi_fabric", |out| {
                (library.sys.fi_fabric)((*info).fabric_attr, out, ptr::null_mut()) as isize
            })?;
            let fid = Fid::open(&library, "fi_domain", |out| {
                call!(fabric, ops.domain(info, out, ptr::null_mut()))
            })?;
            let control = ControlLock::new(profile.shares_domains);
            Ok(Self { fid, fabric, control, library, profile })
        }
    }

    pub fn open_av(&self) -> Result<Fid<sys::fid_av>, Error> {
        let mut attr = sys::fi_av_attr { type_: sys::FI_AV_TABLE, ..Default::default() };
        // SAFETY: the domain is open, and the call stores an address vector.
        unsafe {
            self.open_object("fi_av_open", |out| {
                call!(self.fid, ops.av_open(&raw mut attr, out, ptr::null_mut()))
            })
        }
    }

    pub fn open_cq(
        &self,
        size: usize,
        wait_obj: sys::fi_wait_obj,
    ) -> Result<Fid<sys::fid_cq>, Error> {
        let format = sys::FI_CQ_FORMAT_DATA;
        let mut attr = sys::fi_cq_attr { size, format, wait_obj, ..Default::default() };
        // SAFETY: the domain is open, and the call stores a completion queue.
        unsafe {
            self.open_object("fi_cq_open", |out| {
                call!(self.fid, ops.cq_open(&raw mut attr, out, ptr::null_mut()))
            })
        }
    }

    /// Opens an endpoint from an `info` that matches the domain's own, and binds objects to the
    /// endpoint, each with its flags.
    ///
    /// # Safety
    /// The `bindings` are open objects of this domain or its fabric, and are closed after the
    /// endpoint.
    pub unsafe fn open_endpoint(
        &self,
        info: &Info,
        bindings: impl IntoIterator<Item = (NonNull<sys::fid>, u64)>,
    ) -> Result<Fid<sys::fid_ep>, Error> {
        // SAFETY: the domain is open, the call stores an endpoint, and the caller vouches for the rest.
        unsafe {
            let endpoint = self.open_object("fi_endpoint", |out| {
                call!(self.fid, ops.endpoint(info.as_ptr(), out, ptr::null_mut()))
            })?;
            for (object, flags) in bindings {
                self.library
                    .check("fi_ep_bind", call!(endpoint.fid(), ops.bind(object.as_ptr(), flags)))?;
            }
            Ok(endpoint)
        }
    }

    /// Opens an object on this domain or its fabric. The object is opened, and later closed, under
    /// the control lock.
    ///
    /// # Safety
    /// `open` meets the contract of [`Fid::open`].
    pub unsafe fn open_object<T>(
        &self,
        call: &'static str,
        open: impl FnOnce(*mut *mut T) -> isize,
    ) -> Result<Fid<T>, Error> {
        let _alone = self.control.lock();
        // SAFETY: the caller promises that `open` meets the contract of `Fid::open`.
        let object = unsafe { Fid::open(&self.library, call, open) }?;
        Ok(object.closing_under(&self.control))
    }
}

/// A rail's address vector and its domain. The fields are in the order in which they must be
/// closed.
struct Objects {
    av: Fid<sys::fid_av>,
    domain: Arc<Domain>,
}

impl Objects {
    fn close(self) {
        let _turn = take_turn(&self.domain.profile);
        drop(self);
    }
}

/// Where domains interfere, waits until no other thread is opening or closing a domain.
///
/// Where domains call CUDA, that other thread may be in `cudaFree`, behind a kernel that in turn
/// waits for this thread's connection. So there the wait ends after a while, since a rare race on
/// the provider's list of domains is better than that certain hang.
fn take_turn(profile: &Profile) -> Option<MutexGuard<'static, ()>> {
    static TURN: Mutex<()> = Mutex::new(());
    match (profile.domains_interfere, profile.domains_call_cuda) {
        (false, _) => None,
        (true, true) => TURN.try_lock_for(Duration::from_secs(2)),
        (true, false) => Some(TURN.lock()),
    }
}

/// A rail's hold on its domain, with the address vector that it has there.
///
/// Where [`domains_interfere`](Profile::domains_interfere), the domain and the vector stay open
/// after the rail has closed, until no other rail uses the NIC or [`MOST_KEPT`] later ones are
/// kept.
pub(super) struct DomainLease {
    objects: ManuallyDrop<Objects>,
    pub nic: Arc<Nic>,
}

impl DomainLease {
    pub fn open(info: &NicInfo, nic: &Arc<Nic>) -> Result<Self, Error> {
        let _turn = take_turn(&info.profile);
        let domain = match info.profile.shares_domains {
            true => nic.shared_domain(info)?,
            false => Arc::new(Domain::open(info)?),
        };
        let av = domain.open_av()?;
        Ok(Self { objects: ManuallyDrop::new(Objects { av, domain }), nic: Arc::clone(nic) })
    }

    pub fn av(&self) -> &Fid<sys::fid_av> {
        &self.objects.av
    }

    /// A number that is equal for rails of a NIC that have their address handles in common.
    pub fn protection_domain(&self) -> usize {
        if self.profile.domains_interfere { 0 } else { self.fid.as_ptr().addr() }
    }
}

impl std::ops::Deref for DomainLease {
    type Target = Domain;

    fn deref(&self) -> &Domain {
        &self.objects.domain
    }
}

impl Drop for DomainLease {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let objects = unsafe { ManuallyDrop::take(&mut self.objects) };
        if objects.domain.profile.domains_interfere {
            let mut kept = self.nic.kept.lock();
            kept.push_back(objects);
            let oldest = (kept.len() > MOST_KEPT).then(|| kept.pop_front()).flatten();
            drop(kept);
            oldest.into_iter().for_each(Objects::close);
        }
    }
}
