//! Loads libfabric as the plugin does, and opens each EFA device that it offers.

use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr};
use std::{fs, ptr};

use anyhow::Result;
use libfabric_sys as sys;
use serde::{Deserialize, Serialize};
use weft_fabric::{Hazard, Libfabric, NicInfo, Rail};
use weft_runtime::provider::{find_nics, prepare_environment, rail_options};
use weft_settings::Settings;
use weft_topology::PciAddress;

use super::Probe;

#[derive(Default, Serialize, Deserialize)]
pub struct Fabric {
    /// The version of libfabric, if it was loaded.
    pub version: Option<String>,
    pub path: Option<String>,
    /// Why libfabric was not loaded, or why it could not list its NICs.
    pub error: Option<String>,
    /// All providers that this libfabric has, whether or not Weft can use them.
    pub providers: BTreeSet<String>,
    /// The provider that the plugin would choose.
    pub provider: Option<String>,
    pub takes_gpu_memory: bool,
    /// What this libfabric needs in order to take GPU memory on EFA.
    pub needs_for_gpu_memory: String,
    /// What can go wrong with this version on these NICs, each with its remedy.
    pub hazards: Vec<(String, String)>,
    /// The EFA NICs that libfabric offers.
    pub nics: Vec<Nic>,
}

#[derive(Serialize, Deserialize)]
pub struct Nic {
    pub name: String,
    pci: Option<(u16, u8, u8, u8)>,
    speed_mbps: Option<u32>,
    /// Why the NIC cannot be opened, and whether that is for lack of some resource.
    pub refusal: Option<(String, bool)>,
}

impl Nic {
    pub fn for_layout(&self) -> weft_topology::Nic {
        let address =
            |(domain, bus, device, function)| PciAddress { domain, bus, device, function };
        let (name, speed_mbps) = (self.name.clone(), self.speed_mbps);
        weft_topology::Nic { name, pci: self.pci.map(address), speed_mbps }
    }
}

pub(super) fn run(probe: &mut Probe<Fabric>, settings: &Settings) -> Result<()> {
    prepare_environment(settings);
    probe.step("it was loaded")?;
    let library = match Libfabric::load(settings.libfabric.as_deref()) {
        Ok(library) => library,
        Err(error) => {
            probe.found.error = Some(error.to_string());
            return Ok(());
        }
    };
    probe.found.version = Some(library.version().to_string());
    probe.found.needs_for_gpu_memory = library.needs_for_gpu_memory().to_owned();
    probe.found.path = loaded_path(settings);
    probe.step("listing its providers")?;
    probe.found.providers = probe.found.path.iter().flat_map(|it| providers(it.as_ref())).collect();

    probe.step("listing its NICs")?;
    // The NICs are opened for host memory, as the plugin does when GPUDirect fails, so that trouble
    // with a GPU is not blamed on a NIC.
    let offers = find_nics(&library, settings, false).unwrap_or_else(|error| {
        probe.found.error = Some(error.to_string());
        Vec::new()
    });
    probe.found.provider = offers.first().map(|first| first.provider.clone());
    let with_gpu = find_nics(&library, settings, true);
    probe.found.takes_gpu_memory = with_gpu.iter().flatten().any(|offer| offer.profile.gpu_memory);
    if let Some(first) = with_gpu.iter().flatten().next() {
        let hazards = Hazard::all(&first.profile, library.version(), probe.found.takes_gpu_memory);
        probe.found.hazards = hazards.iter().map(|it| (it.what.clone(), it.remedy())).collect();
    }

    let efa: Vec<_> = offers.iter().filter(|offer| offer.provider == "efa").collect();
    let nic = |offer: &&NicInfo| {
        let NicInfo { pci, speed_mbps, .. } = **offer;
        Nic { name: offer.domain.clone(), pci, speed_mbps, refusal: None }
    };
    probe.found.nics = efa.iter().map(nic).collect();
    for (index, offer) in efa.into_iter().enumerate() {
        probe.step(format!("opening {}", offer.domain))?;
        let refusal = Rail::<()>::open(offer, rail_options(offer, settings, 0)).err();
        probe.found.nics[index].refusal = refusal.map(|it| (it.to_string(), it.is_exhaustion()));
    }
    Ok(())
}

/// Gives the file of libfabric: the one that `WEFT_LIBFABRIC` names, or else the one that this
/// process has mapped.
fn loaded_path(settings: &Settings) -> Option<String> {
    if let Some(file) = settings.libfabric.as_ref().filter(|path| path.is_file()) {
        return Some(file.display().to_string());
    }
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    paths.find(|path| path.contains("/libfabric.so")).map(Into::into)
}

fn providers(path: &OsStr) -> Vec<String> {
    let (mut names, mut head) = (Vec::new(), ptr::null_mut());
    // SAFETY: the file is the libfabric that is already loaded. With this flag it gives a list of
    // our own, each entry of which has a provider's name.
    unsafe {
        let Ok(library) = sys::Library::open(path) else { return names };
        let (version, flags) = (sys::fi_version(1, 17), sys::FI_PROV_ATTR_ONLY);
        let (node, service, hints) = (ptr::null(), ptr::null(), ptr::null());
        if (library.fi_getinfo)(version, node, service, flags, hints, &raw mut head) != 0 {
            return names;
        }
        let mut entry = head;
        while !entry.is_null() {
            let name = CStr::from_ptr((*(*entry).fabric_attr).prov_name);
            names.push(name.to_string_lossy().into_owned());
            entry = (*entry).next;
        }
        (library.fi_freeinfo)(head);
    }
    // Providers with these prefixes are layers and hooks, which carry nothing themselves.
    names.retain(|name| !name.starts_with("ofi_") && !name.starts_with("off_"));
    names
}
