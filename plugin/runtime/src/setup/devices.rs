//! From the NICs that libfabric offers to the devices that NCCL sees.

use std::sync::Arc;

use weft_fabric::NicInfo;
use weft_settings::Settings;
use weft_topology::{Host, Nic, PciAddress};

use crate::network::{Device, Properties};

/// What NCCL assumes of an interface that reports no speed.
const DEFAULT_SPEED_MBPS: u32 = 10_000;

/// On a host with fewer cores than this, rails get no threads by default, since NCCL's own threads
/// spin.
const CORES_FOR_THREADS: usize = 8;
const MOST_THREADS: usize = 6;

/// How many rails a device has where the rails after the first have threads, or `None` where rails
/// have no threads.
pub(super) fn threaded_rails(nic: &NicInfo, settings: &Settings) -> Option<usize> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    if !(nic.profile.copies_in_kernel
        && settings.rail_threads.unwrap_or(cores >= CORES_FOR_THREADS))
    {
        return None;
    }
    if !nic.profile.suits_threads {
        log::info!(
            "one core copies all large messages; threads for them need the tcp provider of libfabric 1.19 or later"
        );
        return None;
    }
    let threads = (cores / 2).saturating_sub(2).clamp(1, MOST_THREADS);
    let rails = settings.rails.unwrap_or(1 + threads);
    if rails > 1 {
        log::info!("threads copy large messages on {} of {rails} rails", rails - 1);
    }
    Some(rails)
}

/// Groups the `offers` into devices. Also returns a topology file, if NCCL needs one in order to
/// judge the devices.
pub(super) fn assemble(
    offers: Vec<NicInfo>,
    host: &Host,
    settings: &Settings,
    threaded_rails: Option<usize>,
) -> (Vec<Device>, Option<String>) {
    let offers: Vec<_> = offers.into_iter().map(Arc::new).collect();
    let device = |mut properties: Properties, nics: &[usize]| {
        let rails = threaded_rails.or(settings.rails).unwrap_or(nics.len());
        if rails < nics.len() {
            log::info!(
                "{} uses {rails} of its {} NICs; unset WEFT_RAILS to use all",
                properties.name,
                nics.len()
            );
            properties.speed_mbps = properties.speed_mbps / nics.len() as u32 * rails as u32;
        }
        properties.latency_us = settings.net_latency.unwrap_or(properties.latency_us);
        Device::new(
            properties,
            nics.iter().cycle().take(rails).map(|&nic| Arc::clone(&offers[nic])).collect(),
        )
    };

    if !offers.iter().all(|offer| offer.profile.uses_platform_nics) {
        let alone = offers.iter().enumerate().map(|(index, offer)| {
            let interface = host.interface(&offer.domain);
            let speed_mbps =
                offer.speed_mbps.or(interface.speed_mbps).unwrap_or(DEFAULT_SPEED_MBPS);
            let properties = Properties {
                name: offer.domain.clone(),
                pci_path: interface.pci_path,
                guid: index as u64,
                speed_mbps,
                latency_us: 0.0,
            };
            device(properties, &[index])
        });
        return (alone.collect(), None);
    }

    let nic = |offer: &Arc<NicInfo>| Nic {
        name: offer.domain.clone(),
        pci: offer.pci.map(|(domain, bus, device, function)| PciAddress {
            domain,
            bus,
            device,
            function,
        }),
        speed_mbps: offer.speed_mbps,
    };
    let layout = host.layout(&offers.iter().map(nic).collect::<Vec<_>>());
    if let Some(warning) = layout.warning {
        log::warn!("{warning}");
    }
    let latency_us = host.platform().latency_us;
    let grouped = layout.devices.into_iter().map(
        |weft_topology::Device { name, nics, pci_path, guid, speed_mbps }| {
            device(Properties { name, pci_path, guid, speed_mbps, latency_us }, &nics)
        },
    );
    (grouped.collect(), layout.topology_xml)
}
