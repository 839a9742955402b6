//! The devices that NCCL sees, on whole machines and on odd ones.

use std::collections::BTreeSet;
use std::path::{Component, PathBuf};
use std::{env, fs};

use weft_host::MemoryKind::{Cuda, Host};
use weft_profiles::{PciAddress, Profile};
use weft_tests::{Rank, Rig, assert_carries, connect_locally};

use super::{Start, best_buffers, since, solo};
use crate::assert_contains;

/// Each profile's devices, rails, Gb/s and latency.
const EXPECTED: [(&str, usize, usize, i32, f32); 7] = [
    ("p4d", 4, 1, 100, 75.0),
    ("p5", 8, 4, 400, 75.0),
    ("p5en", 8, 2, 400, 35.0),
    ("p6-b200", 8, 1, 400, 35.0),
    ("p6-b300", 8, 2, 800, 35.0),
    ("p6e-gb200", 4, 2, 400, 35.0),
    ("g5", 1, 1, 100, 75.0),
];

fn sysfs(path: &str) -> PathBuf {
    PathBuf::from(env::var_os("WEFT_SYSFS_ROOT").unwrap()).join(path)
}

fn folder_of(function: PciAddress) -> PathBuf {
    sysfs(&format!("bus/pci/devices/{function}")).canonicalize().unwrap()
}

fn host_bridge_of(function: PciAddress) -> String {
    let folder = folder_of(function);
    let mut names = folder.components().map(Component::as_os_str).filter_map(|it| it.to_str());
    names.find(|name| name.starts_with("pci0000:")).unwrap().to_owned()
}

/// Checks that every device works and that no two share a NIC. Returns the NICs that each device
/// wrote through.
fn nics_by_device(rank: &Rank, start: &Start) -> Vec<Vec<usize>> {
    // On the first generation, the real provider makes writes out of sends and reads.
    let is_emulated = Rig::has_real_provider()
        && matches!(Rig::current(), Rig::Efa { profile, .. } if profile.generation == 1);
    let written = || match is_emulated {
        true => rank.counts::<32>(0, |it| it.send_bytes + it.read_bytes),
        false => rank.counts(0, |it| it.write_bytes),
    };
    // The `Close` frames of the device before may still be leaving, and are sends too.
    let (stray_bytes, mut used) = (if is_emulated { 4096 } else { 0 }, BTreeSet::new());
    let nics_of = |device| {
        let (before, (sender, receiver)) = (written(), connect_locally(&start.context, device));
        assert_carries(&sender, &receiver);
        let bytes = since(before, written());
        let nics: Vec<_> = (0..bytes.len()).filter(|&nic| bytes[nic] > stray_bytes).collect();
        assert!(nics.iter().all(|&nic| used.insert(nic)), "device {device} shares {nics:?}");
        nics
    };
    (0..start.context.devices().unwrap()).map(nics_of).collect()
}

fn rail_counts(rank: &Rank, start: &Start) -> Vec<usize> {
    nics_by_device(rank, start).iter().map(Vec::len).collect()
}

#[test]
fn each_profile_has_its_devices_beside_their_gpus() {
    for profile in Profile::ALL {
        let expected = EXPECTED.iter().find(|row| row.0 == profile.name);
        let &(_, devices, rails, gbps, latency_us) = expected.unwrap();
        solo(profile.name, best_buffers(profile), &[]).run(|rank| {
            let (start, nics, gpus) = (Start::quiet(rank), profile.nics(), profile.gpus());
            assert_contains(&start.line, &format!(", {devices} device"));
            assert_contains(&start.line, &format!(", {rails} rail"));
            assert_contains(&start.line, &format!(", {gbps} Gb/s"));
            let (groups, mut guids) = (nics_by_device(rank, &start), BTreeSet::new());
            assert_eq!(groups.len(), devices);
            for (device, group) in groups.iter().enumerate() {
                let it = start.context.properties(device as i32).unwrap();
                assert_eq!(group.len(), rails);
                assert_eq!((it.speed_mbps, it.latency_us), (gbps * 1000, latency_us));
                assert!(guids.insert(it.guid), "NCCL would take two devices for one card");

                let mut members = group.iter().map(|&nic| &nics[nic]);
                let gpu = gpus[device * gpus.len() / devices];
                assert!(members.clone().all(|nic| host_bridge_of(nic.pci) == host_bridge_of(gpu)));
                let first = members.find(|nic| it.name == Some(format!("{}-rdm", nic.ibdev)));
                assert_eq!(it.pci_path.map(PathBuf::from), Some(folder_of(first.unwrap().pci)));
            }
        });
    }
}

#[test]
fn fewer_rails_lower_the_speed_that_nccl_is_told() {
    solo("p5", Host, &[("WEFT_RAILS", "3")]).run(|rank| {
        assert_eq!(Start::quiet(rank).context.properties(0).unwrap().speed_mbps, 300_000);
    });
}

#[test]
fn a_container_with_some_of_the_nics_gets_working_devices_and_one_warning() {
    let cases: [(_, _, _, &[&[usize]]); 3] = [
        ("p5", "8-11", "4 of 32", &[&[8, 9, 10, 11]]),
        ("p5", "2-6", "5 of 32", &[&[2, 3], &[4, 5, 6]]),
        ("p5en", "1-2", "2 of 16", &[&[1, 2]]),
    ];
    for (profile, nics, share, expected) in cases {
        solo(profile, Cuda, &[("EFA_SIM_NICS", nics)]).run(|rank| {
            let start = Start::warning_of(rank, &[share, "/dev/infiniband"]);
            assert_eq!(nics_by_device(rank, &start), expected);
        });
    }
}

#[test]
fn a_container_that_may_use_one_gpu_gets_all_the_devices() {
    solo("p5en", Cuda, &[("FAKE_CUDA_PCI_BUS_IDS", "0000:8b:00.0")]).run(|rank| {
        assert_eq!(rail_counts(rank, &Start::quiet(rank)), [2; 8]);
    });
}

#[test]
fn nics_whose_gpu_is_not_in_sysfs_serve_alone_with_one_warning() {
    solo("p6-b300", Cuda, &[]).run(|rank| {
        fs::remove_file(sysfs("bus/pci/devices/0000:58:00.0")).unwrap();
        let start = Start::warning_of(rank, &["no GPU", "rdmap86s0"]);
        assert_eq!(rail_counts(rank, &start), [1, 1, 2, 2, 2, 2, 2, 2, 2]);
    });
}

/// Runs on `profile`, with another instance type in sysfs.
fn assert_works_as(profile: &str, instance_type: &str, warning: &str, rails: &[usize]) {
    solo(profile, Cuda, &[]).run(|rank| {
        fs::write(sysfs("class/dmi/id/product_name"), instance_type).unwrap();
        assert_eq!(rail_counts(rank, &Start::warning_of(rank, &[warning])), rails);
    });
}

/// p4d's PCI tree shows no switch, and Weft restores the switches only if the instance type is p4d.
#[test]
fn a_flat_tree_gives_working_devices_and_one_warning() {
    assert_works_as("p4d", "p6-b200.48xlarge", "NCCL_NET_GDR_LEVEL", &[1; 4]);
}

#[test]
fn an_unknown_instance_type_gives_working_devices_and_one_warning() {
    assert_works_as("p6-b300", "z9.48xlarge", "z9.48xlarge", &[2; 8]);
}

#[test]
fn without_sysfs_each_nic_is_a_working_device_and_there_is_one_warning() {
    solo("p6e-gb200", Cuda, &[("WEFT_SYSFS_ROOT", "/nowhere")]).run(|rank| {
        let start = Start::warning_of(rank, &["WEFT_SYSFS_ROOT"]);
        assert_eq!(rail_counts(rank, &start), [1; 16]);
        assert_eq!(start.context.properties(0).unwrap().pci_path, None);
    });
}
