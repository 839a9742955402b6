//! Requirements that only seem to be met, and advice that has to fit the machine.

use std::fs;

use weft_profiles::Profile;
use weft_tests::say_skipped;

use super::is_skipped;
use crate::doctor::{Diagnosis, Site};

const UNUSED: &str = "gpudirect-unused";

/// A container on p4d that has its first GPU, and one EFA device.
fn pod(nic: &str) -> Site {
    let gpu = Profile::named("p4d").unwrap().gpus()[0].to_string();
    Site::on("p4d").selecting().with("FAKE_CUDA_PCI_BUS_IDS", gpu).with("EFA_SIM_NICS", nic)
}

fn require(site: &Site) -> Diagnosis {
    site.doctor(&["--require=gpudirect"])
}

#[test]
fn gpudirect_is_met_only_by_a_nic_that_is_near_enough_for_nccl() {
    if is_skipped() {
        return;
    }
    require(&pod("0")).assert_errors(&[]);
    let far = pod("1");
    require(&far)
        .assert_errors(&[(UNUSED, "GPU at 0000:10:1c.0: no EFA device that this process has")]);
    far.doctor(&[]).assert_errors(&[]).assert_names(UNUSED, "NCCL_NET_GDR_LEVEL=SYS");
    require(&far.with("NCCL_NET_GDR_LEVEL", "PHB")).assert_errors(&[]);
    require(&pod("3").with("NCCL_NET_GDR_LEVEL", "3"))
        .assert_errors(&[(UNUSED, "same PCIe switch")]);
}

#[test]
fn gpudirect_reaches_a_nic_behind_a_grace_cpu_as_each_release_of_nccl_decides() {
    if is_skipped() {
        return;
    }
    // NIC 4 is under another switch of the first GPU's CPU, and NIC 8 is under the other CPU.
    let gpu = Profile::named("p6e-gb200").unwrap().gpus()[0].to_string();
    for (nic, release, conf, cause) in [
        ("4", "2.30.7", "", None),
        ("8", "2.30.7", "", Some("same PCIe switch")),
        ("4", "2.30.7", "NCCL_NET_GDR_C2C=0", Some("set NCCL_NET_GDR_C2C=1")),
        ("4", "2.30.7", "NCCL_NET_GDR_LEVEL=PXB", Some("unset NCCL_NET_GDR_LEVEL")),
        ("4", "2.28.9", "NCCL_NET_GDR_LEVEL=PXB", None),
        ("4", "2.26.2", "", Some("set NCCL_NET_GDR_C2C=1")),
    ] {
        let site = Site::on("p6e-gb200").selecting().with("FAKE_CUDA_C2C", "1").conf(conf);
        let site = site.with("FAKE_CUDA_PCI_BUS_IDS", &gpu).with("EFA_SIM_NICS", nic);
        let errors = Vec::from_iter(cause.map(|cause| (UNUSED, cause)));
        site.doctor(&["--require=gpudirect", "--nccl-version", release]).assert_errors(&errors);
    }
}

#[test]
fn gpudirect_is_not_met_where_a_variable_or_a_topology_file_keeps_nccl_from_it() {
    if is_skipped() {
        return;
    }
    require(&pod("0").conf("NCCL_NET_GDR_LEVEL=LOC\nNCCL_NET_GDR_READ=0\n")).assert_errors(&[
        (UNUSED, "sends through host memory"),
        (UNUSED, "nccl.conf:1 rules it out"),
    ]);

    // p4d hides its switches, so only a file can show them.
    let (gpu, nic) = (r#"<pci busid="0000:10:1c.0"/>"#, r#"<pci busid="0000:10:1b.0"/>"#);
    for (tree, errors) in [
        (format!(r#"<pci busid="ffff:ff:01.0">{gpu}{nic}</pci>"#), &[][..]),
        (String::new(), &[(UNUSED, "NCCL_TOPO_FILE=topology.xml puts no device")]),
    ] {
        let (site, text) = (pod("0"), format!(r#"<system><cpu numaid="0">{tree}</cpu></system>"#));
        fs::write(site.root.join("topology.xml"), text).unwrap();
        require(&site.with("NCCL_TOPO_FILE", "topology.xml")).assert_errors(errors);
    }
}

#[test]
fn what_turns_rdma_off_is_harmful_only_to_a_nic_that_has_it() {
    let off = |site: Site| site.with("FI_EFA_USE_DEVICE_RDMA", "0").with("NCCL_NET_GDR_LEVEL", "0");
    off(Site::on("g5").selecting()).doctor(&[]).assert_lacks("variable-harmful");
    off(pod("0")).doctor(&[]).assert_names("variable-harmful", "makes the CPU do the NIC's RDMA");
}

#[test]
fn variables_on_which_libfabric_aborts_are_blamed_and_the_other_checks_go_on() {
    let on_g5 = || Site::on("g5").selecting().with("FI_EFA_ENABLE_SHM_TRANSFER", "0");
    let diagnosis = on_g5().with("FI_EFA_USE_DEVICE_RDMA", "1").doctor(&[]);
    diagnosis.assert_errors(&[("variable-harmful", "aborts here on FI_EFA_USE_DEVICE_RDMA=1\n")]);
    assert_eq!(diagnosis.0["checks"]["loopback"]["status"], "ok");

    // It is the real provider that aborts on these, unless it is old.
    if !is_skipped() {
        let both = on_g5().with("FI_EFA_USE_HUGE_PAGE", "1").with("FI_EFA_FORK_SAFE", "1");
        let blame = "on FI_EFA_FORK_SAFE=1 with FI_EFA_USE_HUGE_PAGE=1";
        both.doctor(&[]).assert_errors(&[("variable-harmful", blame)]);
    }
}

#[test]
fn a_nic_that_is_down_is_named_and_no_peer_is_blamed() {
    // With host memory alone, the other rail of a device takes over.
    for (profile, id) in [("p4d", "loopback-failed"), ("p5en", "nic-down")] {
        let site = Site::on(profile).selecting().with("EFA_SIM_CUDA", "0");
        let site = site.with("EFA_SIM_FAULTS", "nic 1 down");
        let nic = &Profile::named(profile).unwrap().nics()[1].ibdev;
        let diagnosis = site.doctor(&["--require=efa"]);
        diagnosis.assert_errors(&[(id, &format!("the NIC {nic} does not answer"))]);
        assert!(!diagnosis.0["problems"].to_string().contains("peer"), "{:#}", diagnosis.0);
    }
}

#[test]
fn an_rdma_device_that_hides_efa_from_libfabric_is_named() {
    let site = Site::on("p4d").selecting().without("FI_PROVIDER_PATH");
    for (file, ibdev) in [("uverbs70", "mlx5_0"), ("uverbs71", "mlx5_1")] {
        fs::write(site.folder(&format!("sys/class/infiniband_verbs/{file}")).join("ibdev"), ibdev)
            .unwrap();
    }
    // Not even root can open a folder for writing. The other device has no file, which does no harm.
    site.folder("dev/infiniband/uverbs70");
    let script = r#"touch dev/null && mount --bind /dev/null dev/null && mount --rbind dev /dev && exec "$@""#;
    let in_container = || {
        let mut command = site.command("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", script, "sh"]);
        command
    };
    if !in_container().arg("true").output().is_ok_and(|it| it.status.success()) {
        return say_skipped("an_rdma_device_that_hides_efa", "a mount namespace");
    }
    let output =
        in_container().arg(site.weft()).args(["doctor", "--json", "--require=efa"]).output();
    let diagnosis = Diagnosis::of(output.unwrap());
    diagnosis.assert_errors(&[(
        "rdma-blocked",
        "since it cannot open mlx5_0 (uverbs70: Is a directory",
    )]);
    diagnosis.assert_lacks("plugin-says");
    assert!(!diagnosis.0["problems"].to_string().contains("mlx5_1"), "{:#}", diagnosis.0);
}
