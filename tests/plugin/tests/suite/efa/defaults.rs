//! The variables that `init` publishes for NCCL and libfabric.

use std::collections::BTreeSet;
use std::{env, fs};

use weft_host::MemoryKind::Host;
use weft_host::{Code, Version};
use weft_profiles::Profile;
use weft_tests::{Footprint, Message, Test};

use super::{Start, assert_both_refuse, assert_delivers, pair, solo};
use crate::{assert_contains, assert_fails};

const MARKER: &str = "WEFT_PUBLISHED";
const TOPO_FILE: &str = "NCCL_TOPO_FILE";
const STEPS: &str = "NCCL_BUFFSIZE=8388608 NCCL_P2P_NET_CHUNKSIZE=524288";
const NVLS: &str =
    "NCCL_NVLS_CHUNKSIZE=524288 NCCL_NVLSTREE_MAX_CHUNKSIZE=524288 NCCL_NET_FORCE_FLUSH=0";

fn value(name: &str) -> Option<String> {
    env::var(name).ok()
}

/// Every variable, as `NAME=value`.
fn environment() -> BTreeSet<String> {
    env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display())).collect()
}

fn words(text: &str) -> BTreeSet<String> {
    text.split(' ').map(String::from).collect()
}

#[test]
fn each_profile_publishes_its_defaults_and_lists_them_in_the_marker() {
    for profile in Profile::ALL {
        let expected = match profile.name {
            "g5" => "NCCL_PROTO=simple NCCL_SYM_GIN_KERNELS_ENABLE=0".to_owned(),
            "p4d" => format!("{STEPS} NCCL_PROTO=simple NCCL_SYM_GIN_KERNELS_ENABLE=0"),
            "p5en" | "p6-b200" => format!("{STEPS} {NVLS} NCCL_NETDEVS_POLICY=max:1"),
            _ => format!("{STEPS} {NVLS}"),
        };
        solo(profile.name, Host, &[]).run(|rank| {
            let (before, _start) = (environment(), Start::quiet(rank));
            let (topology, marker) = (value(TOPO_FILE).unwrap(), value(MARKER).unwrap());
            let mut expected =
                words(&format!("{expected} FI_EFA_FORK_SAFE=1 {TOPO_FILE}={topology}"));
            assert_eq!(words(&marker), expected);
            expected.insert(format!("{MARKER}={marker}"));
            assert_eq!(&environment() ^ &before, expected);
        });
    }
}

#[test]
fn checksums_stage_gin_and_so_keep_nccls_collectives_off_it() {
    solo("p5", Host, &[("WEFT_CHECKSUM", "1")]).run(|rank| {
        let _start = Start::quiet(rank);
        assert_eq!(value("NCCL_SYM_GIN_KERNELS_ENABLE").as_deref(), Some("0"));
    });
}

/// An `environ` that was once published is never freed, so each new one is a leak.
#[test]
fn cycles_of_init_and_finalize_publish_the_same_arrays_again() {
    unsafe extern "C" {
        static environ: *const *const std::ffi::c_char;
    }
    solo("g5", Host, &[]).run(|rank| {
        // SAFETY: only this thread's calls change `environ`.
        let array = || unsafe { (&raw const environ).read_volatile() };
        let cycle = || {
            let (context, during) = (rank.init(), array());
            context.finalize().unwrap();
            assert_eq!(value(TOPO_FILE), None);
            [during, array()]
        };
        let [_, second, third, fourth] = [(); 4].map(|()| cycle());
        assert_eq!([third, fourth], [second; 2]);
    });
}

#[test]
fn the_users_values_win() {
    let users =
        [("NCCL_BUFFSIZE", "1048576"), (TOPO_FILE, "/nowhere.xml"), ("FI_EFA_FORK_SAFE", "0")];
    solo("p6-b200", Host, &users).run(|rank| {
        let start = Start::quiet(rank);
        assert_contains(&value(MARKER).unwrap(), "NCCL_P2P_NET_CHUNKSIZE=524288");
        assert!(users.iter().all(|(name, _)| !value(MARKER).unwrap().contains(name)));
        start.context.finalize().unwrap();
        for (name, users) in users {
            assert_eq!(value(name).as_deref(), Some(users));
        }
    });
}

#[test]
fn switching_dmabuf_off_switches_off_libfabrics_too_unless_the_user_has_chosen() {
    const NAME: &str = "FI_HMEM_CUDA_USE_DMABUF";
    for (users, expected) in [(&[][..], "0"), (&[(NAME, "1")], "1")] {
        solo("g5", Host, users).env("WEFT_DISABLE_DMABUF", "1").run(|rank| {
            let _start = Start::quiet(rank);
            assert_eq!(value(NAME).unwrap(), expected);
        });
    }
}

/// The EFA provider aborts when it is asked for both.
#[test]
fn fork_safety_is_not_asked_for_along_with_huge_pages() {
    for (huge_pages, is_on) in [("1", true), ("Yes", true), ("0", false), ("off", false)] {
        solo("g5", Host, &[("FI_EFA_USE_HUGE_PAGE", huge_pages)]).run(|rank| {
            let _start = Start::quiet(rank);
            assert_eq!(value("FI_EFA_FORK_SAFE").is_none(), is_on);
        });
    }
}

/// No NCCL is loaded here, so its version is hidden.
#[test]
fn nvls_is_turned_off_for_nccl_2_18_alone() {
    for (table, nvls) in [(Version::V6, Some("0")), (Version::V7, None)] {
        Test::solo().on("p5", Host).tables(&[table]).run(|rank| {
            let _start = Start::quiet(rank);
            assert_eq!(value("NCCL_NVLS_ENABLE").as_deref(), nvls);
        });
    }
}

#[test]
fn an_init_that_fails_on_an_efa_host_publishes_nothing() {
    solo("g5", Host, &[("FI_PROVIDER", "nonesuch")]).run(|rank| {
        let (plugin, before) = (rank.load(), Footprint::take());
        assert_fails(Code::SystemError, plugin.init(1));
        before.assert_same_environment();
    });
}

#[test]
fn a_child_process_drops_the_defaults_that_no_longer_apply_and_keeps_the_users_changes() {
    solo("p4d", Host, &[]).run(|rank| {
        if !rank.is_child() {
            let _start = Start::quiet(rank);
            let on_tcp = [("FI_PROVIDER", "tcp"), ("WEFT_SYSFS_ROOT", "/nowhere")];
            let changes = [&on_tcp[..], &[("NCCL_P2P_NET_CHUNKSIZE", "1024")]].concat();
            return rank.spawn_child(&changes).unwrap();
        }
        let names = ["NCCL_BUFFSIZE", TOPO_FILE, "NCCL_PROTO", "NCCL_P2P_NET_CHUNKSIZE"];
        assert!(names.iter().all(|name| value(name).is_some()), "they were not inherited");
        let _start = Start::quiet(rank);
        assert_eq!(names.map(value), [None, None, Some("^LL128".into()), Some("1024".into())]);
    });
}

fn topology() -> String {
    fs::read_to_string(value(TOPO_FILE).unwrap()).unwrap()
}

#[test]
fn the_topology_file_names_every_gpu_and_device_and_goes_with_the_last_finalize() {
    for profile in Profile::ALL {
        solo(profile.name, Host, &[]).run(|rank| {
            let (context, xml) = (Start::quiet(rank).context, topology());
            assert!(xml.starts_with("<system") && xml.trim_end().ends_with("</system>"), "{xml}");
            let nics = (0..context.devices().unwrap()).map(|device| {
                let path = context.properties(device).unwrap().pci_path.unwrap();
                path.rsplit('/').next().unwrap().to_owned()
            });
            for address in nics.chain(profile.gpus().iter().map(ToString::to_string)) {
                assert_contains(&xml, &format!("busid=\"{address}\""));
            }
            // NCCL reads the file for each communicator.
            rank.init().finalize().unwrap();
            assert_eq!(topology(), xml);
            context.finalize().unwrap();
            assert_eq!(value(TOPO_FILE), None);
        });
    }
}

#[test]
fn a_child_process_gets_a_topology_file_of_its_own() {
    solo("p4d", Host, &[]).run(|rank| {
        let _start = Start::quiet(rank);
        assert!(topology().starts_with("<system"));
        if !rank.is_child() {
            rank.spawn_child(&[]).unwrap();
        }
    });
}

#[test]
fn ends_that_would_cut_messages_differently_are_refused() {
    for (rank, name, users, parts) in [
        (0, "NCCL_BUFFSIZE", "4194304", ["NCCL_BUFFSIZE=4194304", "NCCL_BUFFSIZE=8388608"]),
        (1, "NCCL_PROTO", "simple", ["NCCL_PROTO=simple", "must agree"]),
        (0, "NCCL_SYM_GIN_KERNELS_ENABLE", "0", ["NCCL_SYM_GIN_KERNELS_ENABLE=0", "must agree"]),
        (1, "EFA_SIM_IN_ORDER", "0", ["NCCL_PROTO=simple", "write order"]),
    ] {
        assert_both_refuse(pair("p6-b200", Host, &[]).env_of(rank, name, users), &parts);
    }
}

#[test]
fn ends_agree_when_one_spells_out_the_default() {
    let test = pair("p4d", Host, &[]).env_of(0, "NCCL_BUFFSIZE", "0x800000");
    assert_delivers(test.env_of(1, "NCCL_PROTO", "Simple"), &Message::assortment());
}

#[test]
fn the_tcp_providers_buffers_are_made_small_unless_the_user_has_chosen() {
    const NAME: &str = "FI_TCP_MAX_RX_SIZE";
    for (users, expected) in [(None, "128"), (Some("4096"), "4096")] {
        let test = Test::solo().only_on_tcp().tables(&[Version::V11]);
        users.into_iter().fold(test, |test, it| test.env(NAME, it)).run(|rank| {
            let _context = rank.init();
            assert_eq!(value(NAME).unwrap(), expected);
        });
    }
}
