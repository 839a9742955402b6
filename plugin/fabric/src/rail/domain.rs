//! A rail's domain, with its fabric and its address vector.

use std::collections::{BTreeMap, VecDeque};
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr;
use std::time::Duration;

use libfabric_sys as sys;
use parking_lot::{Mutex, MutexGuard};

use crate::fid::{Fid, call};
use crate::offer::Info;
use crate::{Capabilities, Error, Offer};

/// How many closed rails' address vectors are kept for one NIC. Each can hold megabytes.
const MOST_KEPT: usize = 16;

/// The fields are in the order in which they must be closed.
pub(super) struct Objects {
    pub av: Fid<sys::fid_av>,
    pub domain: Fid<sys::fid_domain>,
    pub fabric: Fid<sys::fid_fabric>,
}

/// Where [`domains_interfere`](Capabilities::domains_interfere), domains open and close one
/// at a time, and a closed rail's stays until no other rail uses its NIC.
pub(super) struct Domain {
    objects: ManuallyDrop<Objects>,
    /// The name of its NIC, if it is counted in [`NICS`].
    nic: Option<String>,
    capabilities: Capabilities,
}

#[derive(Default)]
struct Nic {
    open_rails: usize,
    /// Oldest first.
    kept: VecDeque<Objects>,
}

static NICS: Mutex<BTreeMap<String, Nic>> = Mutex::new(BTreeMap::new());

/// Waits until no other thread opens or closes a domain.
///
/// Where domains call CUDA, that thread may be in `cudaFree`, behind a kernel that in turn waits for
/// this thread's connection. So the wait ends after a while, since a rare race on the provider's list
/// of domains is better than that certain hang.
fn take_turn(capabilities: &Capabilities) -> Option<MutexGuard<'static, ()>> {
    static TURN: Mutex<()> = Mutex::new(());
    match capabilities.domains_call_cuda {
        true => TURN.try_lock_for(Duration::from_secs(2)),
        false => Some(TURN.lock()),
    }
}

impl Domain {
    /// `info` is the rail's copy of the offer's.
    pub fn open(offer: &Offer, info: &Info) -> Result<Self, Error> {
        let interferes = offer.capabilities.domains_interfere;
        let _turn = interferes.then(|| take_turn(&offer.capabilities));
        let objects = ManuallyDrop::new(Objects::open(info)?);
        let nic = interferes.then(|| {
            NICS.lock().entry(offer.domain.clone()).or_default().open_rails += 1;
            offer.domain.clone()
        });
        Ok(Self { objects, nic, capabilities: offer.capabilities })
    }
}

impl Deref for Domain {
    type Target = Objects;

    fn deref(&self) -> &Objects {
        &self.objects
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let objects = unsafe { ManuallyDrop::take(&mut self.objects) };
        let Some(name) = self.nic.take() else { return };
        let (_turn, mut nics) = (take_turn(&self.capabilities), NICS.lock());
        let nic = nics.entry(name.clone()).or_default();
        nic.open_rails = nic.open_rails.saturating_sub(1);
        nic.kept.push_back(objects);
        if nic.open_rails == 0 {
            nics.remove(&name);
        } else if nic.kept.len() > MOST_KEPT {
            nic.kept.pop_front();
        }
    }
}

impl Objects {
    fn open(info: &Info) -> Result<Self, Error> {
        let (library, info) = (&info.library, info.as_ptr());
        let mut av_attr = sys::fi_av_attr { type_: sys::FI_AV_TABLE, ..Default::default() };
        // SAFETY: `info` came from this library, and each call stores an object of the kind asked for.
        unsafe {
            let fabric = Fid::open(library, "fi_fabric", |out| {
                (library.sys.fi_fabric)((*info).fabric_attr, out, ptr::null_mut()) as isize
            })?;
            let domain = Fid::open(library, "fi_domain", |out| {
                call!(fabric, ops.domain(info, out, ptr::null_mut()))
            })?;
            let av = Fid::open(library, "fi_av_open", |out| {
                call!(domain, ops.av_open(&raw mut av_attr, out, ptr::null_mut()))
            })?;
            Ok(Self { av, domain, fabric })
        }
    }
}
