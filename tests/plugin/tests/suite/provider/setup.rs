//! What `init` and the doctor make of this version and its NIC.

use std::env;
use std::process::Command;

use serde_json::Value;
use weft_host::log;
use weft_tests::{Test, artifacts, assert_carries, connect_locally, gpu, libfabric};

use super::solo;
use crate::faults::party;
use crate::settings::assert_stops_the_job;
use crate::{assert_contains, init_line};

const WEFT_VARIABLE: &str = "PLUGIN_TEST_WEFT";

#[test]
fn a_completion_queue_that_the_nic_refuses_is_cut_to_its_largest() {
    // Before 1.21 the `efa` fabric sizes the NIC's queue by itself.
    let test = solo("p5").needing("libfabric 1.21", libfabric::version() >= (1, 21));
    test.env("WEFT_CQ_SIZE", "100000").run(|rank| {
        let context = rank.init();
        let warnings = log::take_warnings().join("\n");
        assert_contains(&warnings, "no completion queue of 100000 entries, so Weft uses 32768");
        let (sender, receiver) = connect_locally(&context, 0);
        assert_carries(&sender, &receiver);
    });
}

/// 1.19.0 has the same fault, but a test cannot tell it from 1.19.1.
#[test]
fn a_version_that_loses_the_lengths_of_writes_is_refused_by_name_with_a_remedy_that_works() {
    let on_1_18 = || solo("p5").needing("libfabric 1.18", libfabric::version() == (1, 18));
    let cause = ["libfabric 1.18 does not say how long", "FI_EFA_USE_DEVICE_RDMA=0"];
    on_1_18().run(|rank| assert_stops_the_job(rank, &cause));
    on_1_18().env("FI_EFA_USE_DEVICE_RDMA", "0").run(|rank| {
        let (sender, receiver) = connect_locally(&rank.init(), 0);
        assert_carries(&sender, &receiver);
    });
}

#[test]
fn gin_takes_the_largest_completion_queue_that_the_nic_has() {
    solo("p5").needing("efa-direct", libfabric::version() >= (2, 1)).run(|_| {
        let _listener = party::init().unwrap().listen(0).unwrap();
        let lines = log::take();
        let refused = lines.iter().filter_map(|line| {
            line.text.split_once(": no completion queue of ")?.1.split(' ').next()
        });
        assert_eq!(refused.collect::<Vec<_>>(), ["132864", "131072", "65536"].repeat(4));
        assert_eq!(
            lines.iter().filter(|line| line.text.contains("so with 32768 a large")).count(),
            1
        );
    });
}

/// The versions that mend what this one has wrong on the `efa` fabric. Without CUDA, which only a
/// build of the newest has here, there is no fault of `cudaFree` among them.
fn remedies() -> Vec<String> {
    let ours = libfabric::version();
    // Each fault lasts from the first version until the second.
    let faults = [((1, 0), (2, 2)), ((1, 0), (2, 4)), ((2, 2), (2, 5)), ((1, 0), (2, 5))];
    let present = faults.into_iter().filter(|&(from, until)| (from..until).contains(&ours));
    present.map(|(_, (major, minor))| format!("use libfabric {major}.{minor} or later")).collect()
}

fn this_provider() -> String {
    let (major, minor) = libfabric::version();
    format!("the EFA provider of libfabric {major}.{minor} ")
}

#[test]
fn init_names_the_faults_of_this_version() {
    solo("p4d").run(|rank| {
        let (_context, lines) = (rank.init(), log::take());
        let named = lines.iter().filter(|line| line.text.contains(&this_provider()));
        let fixes: Vec<_> = named.filter_map(|line| line.text.rsplit("; ").next()).collect();
        assert_eq!(fixes, remedies());
        let asks_for_reads = init_line(&lines).contains("FI_EFA_USE_DEVICE_RDMA=1");
        assert_eq!(asks_for_reads, libfabric::version() == (1, 17));
    });
}

/// Before libfabric 2.0, opening a domain allocates GPU memory.
#[test]
fn a_port_opens_in_relaxed_capture_mode_before_libfabric_2() {
    solo("p4d").env("WEFT_CUDA_TRACE", "1").run(|rank| {
        let context = rank.init();
        log::take();
        let _listener = context.listen(0).unwrap();
        let lines = log::take();
        let changes =
            lines.iter().filter(|it| it.text.contains("cuThreadExchangeStreamCaptureMode"));
        let allocates = libfabric::version() < (2, 0);
        assert_eq!(changes.count(), if allocates { 2 } else { 0 }, "{lines:#?}");
    });
}

/// Tells the ranks where the command is, so that they need not build it.
fn with_the_command(test: Test) -> Test {
    let weft = env::var_os(WEFT_VARIABLE).unwrap_or_else(|| artifacts::weft().into());
    test.env(WEFT_VARIABLE, weft.to_str().unwrap())
}

#[test]
fn the_doctor_carries_data_on_p4d_and_names_the_faults_of_this_version() {
    with_the_command(solo("p4d")).run(|_| {
        let mut command = Command::new(env::var_os(WEFT_VARIABLE).unwrap());
        command
            .args(["doctor", "--json", "--timeout=20"])
            .env("NCCL_NET_PLUGIN", artifacts::library());
        let report: Value = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
        let problems = report["problems"].as_array().unwrap();
        let failed: Vec<_> = problems.iter().filter(|it| it["check"] == "loopback").collect();
        assert!(failed.is_empty(), "{failed:#?}");
        assert_contains(&report["checks"]["loopback"].to_string(), "host memory on 4 devices");
        let hazards: Vec<_> = problems.iter().filter(|it| it["id"] == "libfabric-hazard").collect();
        hazards
            .iter()
            .for_each(|it| assert_contains(it["message"].as_str().unwrap(), &this_provider()));
        assert_eq!(
            hazards.iter().map(|it| &it["fix"]).collect::<Vec<_>>(),
            Vec::from_iter(&remedies())
        );
    });
}

#[test]
fn the_probe_of_gpudirect_moves_bytes_into_gpu_memory() {
    for profile in ["p4d", "p5"] {
        solo(profile).with_gpudirect().run(|rank| {
            gpu().make_current().unwrap();
            let (_context, lines) = (rank.init(), log::take());
            assert_contains(init_line(&lines), "GPUDirect on (DMA-BUF)");
            assert!(lines.iter().all(|line| !line.text.contains("did not answer")), "{lines:#?}");
            // The `efa` fabric sends the bytes, and then copies them to the GPU by a read.
            let moved = rank.counts::<32>(0, |it| it.remote_write_bytes + it.read_bytes);
            assert_eq!(moved.iter().sum::<u64>(), 8);
        });
    }
}
