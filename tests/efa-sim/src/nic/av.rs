//! Address vectors, as EFA keeps them: no reference counts, and a reverse lookup without the qkey.

use std::collections::{BTreeMap, BTreeSet};

use libfabric_sys::{FI_ADDR_NOTAVAIL, fi_addr_t};

use super::{Address, Id, Nics};
use crate::config::config;
use crate::error::{EINVAL, Result, Rule, Status};

#[derive(Default)]
pub struct AddressVector {
    domain: Id,
    entries: Vec<Option<Address>>,
    free: BTreeSet<usize>,
    indices: BTreeMap<Address, usize>,
    /// The latest entry for each GID and QP number.
    sources: BTreeMap<([u8; 16], u16), usize>,
}

impl AddressVector {
    pub fn insert(&mut self, address: Address) -> fi_addr_t {
        let index = *self.indices.entry(address).or_insert_with(|| {
            let index = self.free.pop_first().unwrap_or(self.entries.len());
            self.entries.resize(self.entries.len().max(index + 1), None);
            self.entries[index] = Some(address);
            self.sources.insert((address.gid, address.qpn), index);
            index
        });
        index as fi_addr_t
    }

    pub fn get(&self, index: fi_addr_t) -> Option<Address> {
        *self.entries.get(index as usize)?
    }

    pub fn source(&self, address: &Address) -> fi_addr_t {
        self.sources
            .get(&(address.gid, address.qpn))
            .map_or(FI_ADDR_NOTAVAIL, |&it| it as fi_addr_t)
    }

    fn remove(&mut self, index: fi_addr_t) -> Option<Address> {
        let address = self.entries.get_mut(index as usize)?.take()?;
        self.free.insert(index as usize);
        self.indices.remove(&address);
        if self.source(&address) == index {
            self.sources.remove(&(address.gid, address.qpn));
        }
        Some(address)
    }

    fn has_gid(&self, gid: [u8; 16]) -> bool {
        let next = self.indices.range(Address { gid, qpn: 0, qkey: 0 }..).next();
        next.is_some_and(|(address, _)| address.gid == gid)
    }
}

impl Nics {
    pub fn open_av(&mut self, domain: Id) -> Id {
        let id = self.new_id();
        self.avs.insert(id, AddressVector { domain, ..Default::default() });
        id
    }

    pub fn close_av(&mut self, id: Id) {
        self.avs.remove(&id);
    }

    pub fn av(&mut self, id: Id) -> &mut AddressVector {
        self.avs.get_mut(&id).expect("an open AV")
    }

    /// Whether the domain of AV `id` has an address handle for `gid`, through any of its AVs.
    pub(super) fn has_handle(&self, id: Id, gid: [u8; 16]) -> bool {
        let own = &self.avs[&id];
        own.has_gid(gid) || self.avs.values().any(|av| av.domain == own.domain && av.has_gid(gid))
    }

    /// Removes an address. Removing the last entry with a GID destroys that GID's address handle,
    /// which fails the work that uses the handle. Before libfabric 2.2 each AV counts only its own
    /// entries.
    pub fn remove_address(&mut self, id: Id, index: fi_addr_t) -> Result<()> {
        let absent = || Rule(23).refuse(EINVAL, format_args!("address {index} is not in the AV"));
        let gid = self.av(id).remove(index).ok_or_else(absent)?.gid;
        let is_kept =
            if config().since(2, 2) { self.has_handle(id, gid) } else { self.av(id).has_gid(gid) };
        if !is_kept {
            let orphans = self.ops.iter().filter(|(_, op)| {
                op.header.target.gid == gid && self.endpoints[&op.endpoint].setup.av == id
            });
            for op in orphans.map(|(&op, _)| op).collect::<Vec<_>>() {
                self.give_up(op, Status::BadAddressHandle);
            }
        }
        Ok(())
    }
}
