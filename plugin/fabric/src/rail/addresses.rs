//! The address vector, with the reference counts that EFA's lacks.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_char;
use std::ptr;
use std::sync::Arc;

use libfabric_sys as sys;

use super::Rail;
use super::domain::{DomainLease, Gid, Nic};
use crate::Error;
use crate::fid::call;
use crate::library::text;

pub(super) struct Addresses {
    references: BTreeMap<sys::fi_addr_t, usize>,
    /// The peers whose handshake is over, on the providers where writes must wait for that. Those
    /// providers remove no address, so a number never comes to mean another peer.
    pub greeted: BTreeSet<sys::fi_addr_t>,
    /// On EFA, the peer's NIC for each address in the vector. These are counted in [`Nic::handles`].
    gids: BTreeMap<sys::fi_addr_t, Gid>,
    protection_domain: usize,
    nic: Arc<Nic>,
}

impl Addresses {
    pub fn new(domain: &DomainLease) -> Self {
        let (references, greeted, gids) = Default::default();
        let (protection_domain, nic) = (domain.protection_domain(), Arc::clone(&domain.nic));
        Self { references, greeted, gids, protection_domain, nic }
    }

    fn count_handle(&mut self, number: sys::fi_addr_t, gid: Gid) {
        if self.gids.insert(number, gid).is_none() {
            *self.nic.handles.lock().entry((self.protection_domain, gid)).or_default() += 1;
        }
    }

    fn uncount_handle(&self, gid: Gid) {
        if let Entry::Occupied(mut users) =
            self.nic.handles.lock().entry((self.protection_domain, gid))
        {
            *users.get_mut() -= 1;
            if *users.get() == 0 {
                users.remove();
            }
        }
    }
}

impl Drop for Addresses {
    fn drop(&mut self) {
        self.gids.values().for_each(|&gid| self.uncount_handle(gid));
    }
}

impl<T: Copy + Default> Rail<T> {
    /// Makes a remote address known, and gives the number by which operations name it.
    pub fn insert(&mut self, address: &[u8]) -> Result<u64, Error> {
        if address.len() != self.data_address.len() {
            return Err(Error::invalid(
                "fi_av_insert",
                "the peer's address is of another kind than ours",
            ));
        }
        let mut number = sys::FI_ADDR_NOTAVAIL;
        let alone = self.domain.control.lock();
        // SAFETY: the address has this provider's length, and there is room for one result.
        let inserted = unsafe {
            call!(
                self.domain.av(),
                ops.insert(address.as_ptr().cast(), 1, &raw mut number, 0, ptr::null_mut())
            )
        };
        drop(alone);
        if inserted != 1 || number == sys::FI_ADDR_NOTAVAIL {
            return Err(self.explain_refusal(inserted));
        }
        if let Some(&gid) = address.first_chunk().filter(|_| self.profile.efa) {
            self.addresses.count_handle(number, gid);
        }
        *self.addresses.references.entry(number).or_default() += 1;
        Ok(number)
    }

    /// The error for a failed insert. It names both likely causes, since EFA gives the same answer
    /// whatever kept it from making an address handle.
    #[cold]
    fn explain_refusal(&self, status: isize) -> Error {
        let mut error = self.library.check("fi_av_insert", status).err().unwrap_or_else(|| {
            Error::invalid("fi_av_insert", "the provider refused the peer's address")
        });
        if self.profile.efa {
            let held = self.domain.nic.handles.lock().len();
            error.text += &format!(
                "; either the NIC's address handles are used up (this process holds {held} for its peers, and other processes and libraries on the host draw on the same supply), or the peer is in another availability zone, which EFA cannot reach"
            );
        }
        error
    }

    /// Like [`Self::insert`], for this rail's own address.
    pub fn insert_itself(&mut self) -> Result<u64, Error> {
        let address = self.data_address.clone();
        self.insert(&address)
    }

    /// A remote address as the provider prints it.
    pub fn describe(&self, address: &[u8]) -> String {
        let mut buffer = [0 as c_char; 256];
        let (av, mut len) = (self.domain.av().as_ptr(), buffer.len() - 1);
        // SAFETY: the address has this provider's length. The last byte of the buffer stays 0, and
        // the result is null or that buffer.
        unsafe {
            match (*av).ops.as_ref().and_then(|ops| ops.straddr) {
                Some(straddr) if address.len() == self.data_address.len() => {
                    text(straddr(av, address.as_ptr().cast(), buffer.as_mut_ptr(), &raw mut len))
                }
                _ => format!("{address:02x?}"),
            }
        }
    }

    /// Undoes one [`Self::insert`].
    ///
    /// # Safety
    /// Once the last insert of an address has been undone, no operation names `number`: neither one
    /// in flight nor a new one.
    pub unsafe fn remove(&mut self, mut number: u64) {
        let Some(references) = self.addresses.references.get_mut(&number) else { return };
        *references -= 1;
        if *references > 0 {
            return;
        }
        self.addresses.references.remove(&number);
        if self.profile.removes_addresses {
            if let Some(gid) = self.addresses.gids.remove(&number) {
                self.addresses.uncount_handle(gid);
            }
            let _alone = self.domain.control.lock();
            // SAFETY: the address is in the vector, and the caller promises that no operation names
            // it.
            let status = unsafe { call!(self.domain.av(), ops.remove(&raw mut number, 1, 0)) };
            if let Err(error) = self.library.check("fi_av_remove", status) {
                log::warn!("{}: {error}", self.name);
            }
        }
    }
}
