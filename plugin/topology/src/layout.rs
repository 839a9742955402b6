//! The NCCL devices that a set of NICs makes.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::path::PathBuf;

use crate::grouping::{self, Pool};
use crate::host::{Efa, Host};
use crate::pci::{Endpoint, Link, PciAddress};
use crate::platform::Quirk;
use crate::xml;

/// The speed assumed for a NIC if neither libfabric nor sysfs reports one. It is the speed of the
/// first EFA generation.
const DEFAULT_MBPS: u32 = 100_000;

/// An EFA NIC that libfabric offers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nic {
    /// Its RDMA device (`rdmap79s0`) or its libfabric domain (`rdmap79s0-rdm`).
    pub name: String,
    /// The NIC's PCI address. If it is `None`, the NIC is looked up in sysfs by name.
    pub pci: Option<PciAddress>,
    /// The NIC's speed. If it is `None`, the speed is read from sysfs.
    pub speed_mbps: Option<u32>,
}

/// One device, as NCCL is told of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// The name of its first NIC; unique in the layout.
    pub name: String,
    /// Its NICs in rail order, as indices of the slice given to [`Host::layout`]: at least one, at
    /// most [`MAX_RAILS`](crate::MAX_RAILS).
    pub nics: Vec<usize>,
    /// The sysfs folder of its first NIC.
    pub pci_path: Option<PathBuf>,
    /// NCCL assumes that devices with the same GUID share their bandwidth, so the GUID is equal for
    /// devices on one card. It differs between hosts, since NCCL merges the topologies of a
    /// multi-node NVLink domain.
    pub guid: u64,
    /// The sum of the speeds of its NICs.
    pub speed_mbps: u32,
}

/// The devices of a process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// In bus order. There is at least one if there is a NIC.
    pub devices: Vec<Device>,
    /// The contents for `NCCL_TOPO_FILE`, where NCCL would misjudge the machine without it.
    pub topology_xml: Option<String>,
    /// Everything that makes this layout worse than the machine's best, in one message.
    pub warning: Option<String>,
    /// The faults that `warning` consists of, one by one.
    pub faults: Vec<Fault>,
}

/// Something that makes a layout worse than the machine's best.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// What is amiss.
    pub what: String,
    /// What to do about it, if the user can do anything.
    pub remedy: Option<&'static str>,
}

impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.remedy {
            Some(remedy) => write!(f, "{}: {remedy}.", self.what),
            None => write!(f, "{}.", self.what),
        }
    }
}

/// The NICs that make up one device, as entries of sysfs.
struct Group<'a> {
    /// Indices of [`Host::efas`], in rail order.
    efas: Vec<usize>,
    pool: Option<&'a Pool<'a>>,
}

/// The NICs that libfabric offers, matched with sysfs. Repeats are left out.
struct Offer<'a> {
    host: &'a Host,
    nics: &'a [Nic],
    /// From an index of [`Host::efas`] to one of `nics`.
    placed: BTreeMap<usize, usize>,
    /// Indices of those `nics` that sysfs does not show.
    unplaced: Vec<usize>,
}

impl Host {
    /// Groups `nics`, given in any order, into devices. A NIC is left out only if it is listed
    /// twice, or is a second PCI function of a card that is already in use.
    pub fn layout(&self, nics: &[Nic]) -> Layout {
        let offer = Offer::new(self, nics);
        let pools = grouping::pools(self);
        let groups = offer.groups(&pools);

        let placed = groups.iter().map(|group| {
            let rails = group.efas.iter().map(|efa| (offer.placed[efa], Some(&self.efas[*efa])));
            rails.collect::<Vec<_>>()
        });
        let unplaced = offer.unplaced.iter().map(|&nic| vec![(nic, None)]);
        let mut devices = Vec::new();
        for rails in placed.chain(unplaced) {
            devices.push(offer.device(&rails, &devices));
        }

        let faults = offer.faults(&pools, &groups);
        let sentences: Vec<_> = faults.iter().map(Fault::to_string).collect();
        Layout {
            devices,
            topology_xml: self.topology_xml(&groups),
            warning: (!faults.is_empty()).then(|| sentences.join(" ")),
            faults,
        }
    }

    /// The GPUs that meet the EFA device at `nic` at one switch or host bridge, in bus order.
    pub fn gpus_beside(&self, nic: PciAddress) -> Vec<PciAddress> {
        let holds = |pool: &Pool<'_>| pool.efas.iter().any(|&efa| self.efas[efa].device.pci == nic);
        grouping::pools(self).into_iter().find(holds).map(|pool| pool.gpus).unwrap_or_default()
    }

    /// The topology file for NCCL, if one is needed. NCCL takes the lesser of a device's speed and
    /// the PCIe link of the device's first NIC. So a device of several NICs is given the link of
    /// its GPU, which is the true limit.
    fn topology_xml(&self, groups: &[Group<'_>]) -> Option<String> {
        let mut needed = self.differs_from_sys;
        let mut leaders: Vec<Endpoint> = Vec::new();
        for group in groups {
            let mut leader = self.efas[group.efas[0]].endpoint.clone();
            let bound = group.pool.and_then(|pool| pool.gpu.node.link).unwrap_or(Link::FASTEST);
            let several = group.efas.len() > 1;
            if leader.node.link.is_none_or(|own| several && own.is_slower_than(bound)) {
                leader.node.link = Some(bound);
                needed |= several;
            }
            leaders.push(leader);
        }
        let meets_a_gpu = groups.iter().any(|group| group.pool.is_some());
        (needed && meets_a_gpu).then(|| xml::write(self, &leaders)).flatten()
    }
}

impl<'a> Offer<'a> {
    fn new(host: &'a Host, nics: &'a [Nic]) -> Self {
        let mut offer = Self { host, nics, placed: BTreeMap::new(), unplaced: Vec::new() };
        for (index, nic) in nics.iter().enumerate() {
            let ibdev = Some(nic.name.strip_suffix("-rdm").unwrap_or(&nic.name));
            let by_name = || host.efas.iter().position(|efa| efa.device.ibdev.as_deref() == ibdev);
            let by_address = host.efas.iter().position(|efa| Some(efa.device.pci) == nic.pci);
            if let Some(efa) = by_address.or_else(by_name) {
                offer.placed.entry(efa).or_insert(index);
            } else if !nics[..index].contains(nic) {
                offer.unplaced.push(index);
            }
        }
        offer.unplaced.sort_by_key(|&nic| (nics[nic].pci, &nics[nic].name));
        offer
    }

    fn groups<'p>(&self, pools: &'p [Pool<'p>]) -> Vec<Group<'p>> {
        let mut groups = Vec::new();
        for pool in pools {
            let usable = pool.efas.iter().copied().filter(|efa| self.placed.contains_key(efa));
            let runs = pool.cut(self.host, usable.collect());
            groups.extend(runs.into_iter().map(|efas| Group { efas, pool: Some(pool) }));
        }
        if groups.is_empty() || !self.has_shared_cards() {
            let alone = self.placed.keys().filter(|&&efa| !is_pooled(pools, efa));
            groups.extend(alone.map(|&efa| Group { efas: vec![efa], pool: None }));
        }
        groups.sort_by_key(|group| group.efas.iter().min().copied());
        groups
    }

    fn has_shared_cards(&self) -> bool {
        self.host.platform().quirk == Some(Quirk::SharedCards)
    }

    /// Builds the next device after those in `earlier`. `rails` has at least one NIC, each with its
    /// entry in sysfs if it has one.
    fn device(&self, rails: &[(usize, Option<&Efa>)], earlier: &[Device]) -> Device {
        let (first, leader) = rails[0];
        let mut name = self.nics[first].name.clone();
        while earlier.iter().any(|device| device.name == name) {
            name = format!("{name}.{}", earlier.len());
        }

        // Only from generation 4 on can one device use all of a card's bandwidth.
        let leader_on_card = leader.filter(|efa| efa.endpoint.node.ids.efa_generation() >= Some(4));
        let card = leader_on_card.and_then(|efa| efa.guid).map(|guid| guid.card);
        let host_id = self.host.efas.iter().find_map(|efa| efa.guid).map_or(0, |guid| guid.mac);
        // A card's number has 24 bits.
        let local_id = card.map_or(1 << 24 | earlier.len() as u64, u64::from);

        let speeds = rails.iter().map(|&(nic, efa)| {
            let reported = self.nics[nic].speed_mbps.filter(|&mbps| mbps > 0);
            let corrected = self.host.platform().nic_mbps.or(reported);
            corrected.or_else(|| efa?.speed_mbps).unwrap_or(DEFAULT_MBPS)
        });
        Device {
            name,
            nics: rails.iter().map(|&(nic, _)| nic).collect(),
            pci_path: leader.map(|efa| efa.endpoint.path.clone()),
            guid: u64::from(host_id) << 32 | local_id,
            // NCCL holds the speed in an `int`.
            speed_mbps: speeds.fold(0, u32::saturating_add).min(i32::MAX.unsigned_abs()),
        }
    }

    fn faults(&self, pools: &[Pool<'_>], groups: &[Group<'_>]) -> Vec<Fault> {
        let (host, platform) = (self.host, self.host.platform());
        let mut faults = Vec::new();
        let mut add = |what, remedy| faults.push(Fault { what, remedy });
        if !platform.is_known() {
            let what = match host.instance_type() {
                Some(name) => format!("Instance type {name:?} is not one that Weft is tuned for"),
                None => "sysfs names no instance type, so its tuning is not applied".to_owned(),
            };
            add(what, None);
        }
        if !self.unplaced.is_empty() {
            let names = list(self.unplaced.iter().map(|&nic| &self.nics[nic].name));
            add(
                format!("sysfs does not show {names}, so NCCL cannot tell which GPU is near"),
                Some("mount the host's /sys, or name it in WEFT_SYSFS_ROOT"),
            );
        } else if host.efas.len() < platform.full_nics {
            let (name, has, takes) = (platform.name, host.efas.len(), platform.full_nics);
            add(
                format!(
                    "This {name} has {has} of the {takes} EFA devices that its full bandwidth takes"
                ),
                Some("attach the rest when launching it"),
            );
        }

        let wanted = |efa: usize| !self.has_shared_cards() || is_pooled(pools, efa);
        let withheld = (0..host.efas.len()).filter(|efa| !self.placed.contains_key(efa));
        let withheld: Vec<_> = withheld.filter(|&efa| wanted(efa)).collect();
        if !withheld.is_empty() {
            let (offered, all) = (self.placed.len(), host.efas.len());
            let names = list(withheld.iter().map(|&efa| &host.efas[efa].device));
            add(
                format!("libfabric offers {offered} of {all} EFA devices, without {names}"),
                Some(
                    "if that is not meant, give the container all of /dev/infiniband and check \
                     FI_EFA_IFACE",
                ),
            );
        }

        let is_far = |group: &&Group<'_>| group.pool.is_none_or(|pool| pool.switches == 0);
        let far: Vec<_> = groups.iter().filter(is_far).flat_map(|group| &group.efas).collect();
        if platform.gpudirect && !far.is_empty() {
            let names = list(far.iter().map(|&&efa| &host.efas[efa].device));
            add(
                format!(
                    "sysfs shows no GPU on a PCIe switch with {names}, so NCCL may not use \
                     GPUDirect there"
                ),
                Some("describe the machine in NCCL_TOPO_FILE, or set NCCL_NET_GDR_LEVEL=SYS"),
            );
        }
        faults
    }
}

fn is_pooled(pools: &[Pool<'_>], efa: usize) -> bool {
    pools.iter().any(|pool| pool.efas.contains(&efa))
}

/// The first few names and a count of the rest, since NCCL cuts a log line at 1024 bytes.
pub fn list(names: impl ExactSizeIterator<Item = impl Display>) -> String {
    const SHOWN: usize = 4;
    let rest = names.len().saturating_sub(SHOWN);
    let shown = names.take(SHOWN).map(|name| name.to_string()).collect::<Vec<_>>().join(", ");
    if rest == 0 { shown } else { format!("{shown} and {rest} more") }
}
