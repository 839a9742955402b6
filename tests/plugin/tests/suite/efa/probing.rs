//! What `init` finds out about GPUDirect, and what it then tells NCCL.

use std::ffi::c_int;

use nccl_sys::{NCCL_PTR_CUDA, NCCL_PTR_DMABUF, NCCL_PTR_HOST};
use weft_host::MemoryKind::{Cuda, Host};
use weft_profiles::Profile;
use weft_tests::{Rank, Rig};

use super::{CHECKING_GPUDIRECT, Start, Variables, best_buffers, since, solo};
use crate::assert_contains;
use crate::faults::shim::Shim;

const ALL: c_int = NCCL_PTR_HOST | NCCL_PTR_CUDA | NCCL_PTR_DMABUF;
const NO_DMABUF: (&str, &str) = ("EFA_SIM_FAULTS", "call register_dmabuf 1+");
const NO_ADDRESS: (&str, &str) = ("EFA_SIM_FAULTS", "call register_gpu_address 1+");

/// Checks what every device offers, and that its traffic is registered in that way and no other.
#[track_caller]
fn assert_serves(rank: &Rank, start: &Start, ptr_support: c_int) {
    for device in 0..start.context.devices().unwrap() {
        assert_eq!(start.context.properties(device).unwrap().ptr_support, ptr_support);
    }
    let registrations = || {
        let counts = rank.network().counts(0, 0);
        [counts.dmabuf_registrations, counts.gpu_address_registrations]
    };
    let before = registrations();
    start.assert_works();
    let expected = [ptr_support == ALL, ptr_support == NCCL_PTR_HOST | NCCL_PTR_CUDA];
    assert_eq!(since(before, registrations()).map(|count| count > 0), expected);
}

#[test]
fn dmabuf_is_offered_on_every_profile_but_g5() {
    for profile in Profile::ALL {
        solo(profile.name, best_buffers(profile), &[]).run(|rank| {
            let start = Start::quiet(rank);
            let (state, ptr_support) = match profile.name {
                "g5" => ("GPUDirect off (", NCCL_PTR_HOST),
                _ => ("GPUDirect on (DMA-BUF)", ALL),
            };
            assert_contains(&start.line, state);
            assert_serves(rank, &start, ptr_support);
        });
    }
}

#[test]
fn dmabuf_needs_no_peer_memory_driver() {
    solo("p6-b200", Cuda, &[NO_ADDRESS]).run(|rank| assert_serves(rank, &Start::quiet(rank), ALL));
}

#[test]
fn where_dmabuf_does_not_work_gpu_memory_goes_by_address_and_the_log_says_why() {
    for (variable, why) in [
        (NO_DMABUF, "the NIC refuses a DMA-BUF"),
        (("WEFT_DISABLE_DMABUF", "1"), "switched off"),
        (("FAKE_CUDA_VERSION", "11060"), "CUDA 11.6"),
        (("FAKE_CUDA_DMABUF", "0"), "open kernel module"),
        (("FAKE_CUDA_FAIL", "cuMemGetHandleForAddressRange=801"), "CUDA_ERROR_NOT_SUPPORTED ("),
    ] {
        solo("p6-b200", Cuda, &[variable]).run(|rank| {
            let start = Start::quiet(rank);
            assert_contains(&start.line, "GPUDirect on (by address: ");
            assert_contains(&start.line, why);
            assert_serves(rank, &start, NCCL_PTR_HOST | NCCL_PTR_CUDA);
        });
    }
}

#[test]
fn where_nothing_works_only_host_memory_is_offered_and_a_warning_says_why() {
    let cases: [(Variables, _); 7] = [
        (&[("EFA_SIM_FAULTS", "call fi_writedata 1+")], "fi_writedata failed"),
        (&[("EFA_SIM_FAULTS", "call register_dmabuf 1+; call register_gpu_address 1+")], "peermem"),
        (&[NO_ADDRESS, ("WEFT_DISABLE_DMABUF", "1")], "peermem"),
        (&[NO_ADDRESS, ("FAKE_CUDA_VERSION", "11060")], "11.7 or newer"),
        (&[("FAKE_CUDA_GPUDIRECT", "0")], "does not support GPUDirect"),
        (&[("EFA_SIM_CUDA", "0")], "built with CUDA"),
        (&[("WEFT_CUDA_DRIVER", "/nowhere/libcuda.so.1")], "/nowhere/libcuda.so.1"),
    ];
    for (variables, why) in cases {
        let test = solo("p6-b200", Host, &[variables, &[CHECKING_GPUDIRECT]].concat());
        // Without CUDA in libfabric, that is the cause whatever else is wrong.
        let test = if why == "built with CUDA" { test } else { test.with_gpudirect() };
        test.run(|rank| {
            let parts = ["GPUDirect is off", "rdmap79s0", "p6-b200.48xlarge", why];
            let start = Start::warning_of(rank, &parts);
            assert_contains(&start.line, "GPUDirect off (");
            if why == "fi_writedata failed" {
                // Messages are written by the same call as the probe.
                rank.network().inject("clear").unwrap();
            }
            assert_serves(rank, &start, NCCL_PTR_HOST);
        });
    }
}

/// `efa-direct` of libfabric 2.1 and 2.2 gives such a key for memory that it has not registered.
#[test]
fn a_key_that_is_too_wide_for_the_nic_turns_gpudirect_off() {
    let test = solo("p6-b200", Host, &[("FAILING_LIBFABRIC_WIDE_GPU_KEYS", "1")]);
    Shim::Libfabric.under(test.with_gpudirect()).run(|rank| {
        let start = Start::warning_of(rank, &["GPUDirect is off", "cannot reach this memory"]);
        assert_eq!(rank.counts(0, |it| it.writes), [0; 8]);
        start.assert_works();
    });
}

#[test]
fn the_probe_leaves_nothing_open_on_the_nic() {
    solo("p6-b200", Cuda, &[]).run(|rank| {
        let (_start, registered) =
            (Start::quiet(rank), rank.counts(0, |it| it.dmabuf_registrations));
        match Rig::has_real_provider() {
            // The real provider lists the NICs in an order of its own, and makes a probe of its
            // own.
            true => assert_eq!(registered.iter().sum::<u64>(), 2),
            false => assert_eq!(registered, [1, 0, 0, 0, 0, 0, 0, 0]),
        }
        assert_eq!(rank.counts(0, |it| it.qps + it.cqs + it.mrs), [0; 8]);
    });
}
