//! Which NICs serve which GPUs, and in what order.

use crate::MAX_RAILS;
use crate::host::Host;
use crate::pci::{Endpoint, PciAddress};

/// The EFA devices and the GPUs that meet at one switch or host bridge.
#[derive(Debug)]
pub(crate) struct Pool<'a> {
    /// Indices of [`Host::efas`], in bus order.
    pub efas: Vec<usize>,
    /// The first of the GPUs. Its place in the PCI tree stands for that of the pool.
    pub gpu: &'a Endpoint,
    /// All the pool's GPUs, in bus order.
    pub gpus: Vec<PciAddress>,
    /// How many switches are above all the pool's members; 0 if they meet at the host bridge.
    pub switches: usize,
}

/// Groups the GPUs and NICs into pools. Each GPU belongs to the lowest switch or host bridge above
/// it that also has a NIC below it. Each NIC joins the lowest such place above it. A NIC with no
/// GPU under its host bridge is in no pool.
pub(crate) fn pools(host: &Host) -> Vec<Pool<'_>> {
    let mut pools: Vec<Pool<'_>> = Vec::new();
    for gpu in &host.gpus {
        let nearest = host.efas.iter().filter_map(|efa| gpu.shared_switches(&efa.endpoint)).max();
        let Some(switches) = nearest else { continue };
        let address = gpu.node.address;
        match pools.iter_mut().find(|pool| pool.switches == switches && pool.is_above(gpu)) {
            Some(pool) => pool.gpus.push(address),
            None => pools.push(Pool { efas: Vec::new(), gpu, gpus: vec![address], switches }),
        }
    }
    for (index, efa) in host.efas.iter().enumerate() {
        let above = pools.iter_mut().filter(|pool| pool.is_above(&efa.endpoint));
        if let Some(pool) = above.max_by_key(|pool| pool.switches) {
            pool.efas.push(index);
        }
    }
    pools
}

impl Pool<'_> {
    fn is_above(&self, endpoint: &Endpoint) -> bool {
        self.gpu.shared_switches(endpoint).is_some_and(|shared| shared >= self.switches)
    }

    /// Splits the pool's `usable` NICs into devices. Each device lists its NICs in rail order.
    ///
    /// If all the NICs are usable, there is one device for each GPU. If only some are, the number
    /// of devices shrinks in proportion: a container with one of two GPUs and two of four NICs gets
    /// one device of two rails.
    pub fn cut(&self, host: &Host, mut usable: Vec<usize>) -> Vec<Vec<usize>> {
        let whole = self.efas.len().max(1);
        let devices = (usable.len() * self.gpus.len().min(whole)).div_ceil(whole);
        let devices = devices.max(usable.len().div_ceil(MAX_RAILS));
        if devices < usable.len() {
            alternate(host, &mut usable);
        }
        let bound = |device: usize| (device * usable.len()).div_ceil(devices);
        (0..devices).map(|device| usable[bound(device)..bound(device + 1)].to_vec()).collect()
    }
}

/// Orders NICs so that their indices on the card go 0, 1, 0, 1, and otherwise keeps bus order. Two
/// EFA devices may share a card, in a bus order that differs from host to host, and each performs
/// best with a peer that has the same index.
fn alternate(host: &Host, efas: &mut [usize]) {
    let index = |efa: usize| host.efas[efa].guid.map_or(0, |guid| guid.index);
    let bus_order = efas.to_vec();
    efas.sort_by_key(|&efa| {
        let turn = bus_order.iter().filter(|&&other| other < efa && index(other) == index(efa));
        (turn.count(), index(efa))
    });
}
