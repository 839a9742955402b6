//! The address vector, with the reference counts that EFA's lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_char;
use std::ptr;

use libfabric_sys as sys;

use super::Rail;
use crate::Error;
use crate::fid::call;
use crate::library::text;

#[derive(Default)]
pub(super) struct Addresses {
    references: BTreeMap<sys::fi_addr_t, usize>,
    /// The peers whose handshake is over, where writes must wait for that. Those providers remove
    /// no address, so a number never comes to mean another peer.
    pub greeted: BTreeSet<sys::fi_addr_t>,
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
        // SAFETY: the address has this provider's length, and there is room for one result.
        let inserted = unsafe {
            call!(
                self.domain.av,
                ops.insert(address.as_ptr().cast(), 1, &raw mut number, 0, ptr::null_mut())
            )
        };
        self.library.check("fi_av_insert", inserted)?;
        if inserted != 1 || number == sys::FI_ADDR_NOTAVAIL {
            return Err(Error::invalid("fi_av_insert", "the provider refused the peer's address"));
        }
        *self.addresses.references.entry(number).or_default() += 1;
        Ok(number)
    }

    /// As [`Self::insert`], for this rail's own address.
    pub fn insert_itself(&mut self) -> Result<u64, Error> {
        let address = self.data_address.clone();
        self.insert(&address)
    }

    /// A remote address as the provider prints it.
    pub fn describe(&self, address: &[u8]) -> String {
        let mut buffer = [0 as c_char; 256];
        let (av, mut len) = (self.domain.av.as_ptr(), buffer.len() - 1);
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
    /// After the last of them, no operation names `number`: neither one in flight nor a new one.
    pub unsafe fn remove(&mut self, mut number: u64) {
        let Some(references) = self.addresses.references.get_mut(&number) else { return };
        *references -= 1;
        if *references > 0 {
            return;
        }
        self.addresses.references.remove(&number);
        if self.capabilities.removes_addresses {
            // SAFETY: it is in the vector, and the caller is done with it.
            let status = unsafe { call!(self.domain.av, ops.remove(&raw mut number, 1, 0)) };
            if let Err(error) = self.library.check("fi_av_remove", status) {
                tracing::warn!("{}: {error}", self.name);
            }
        }
    }
}
