//! Choosing a network on a host that has others too, or in an image that was made for another plugin.

use std::fs;

use weft_tests::{artifacts, say_skipped};

use crate::assert_contains;
use crate::doctor::{Diagnosis, PLUGIN, Site, changes, text};

/// A site that leaves the provider to Weft. It still has only loopback.
fn unpinned() -> Site {
    Site::plain().selecting().without("FI_PROVIDER")
}

#[test]
fn tcp_beside_a_faster_fabric_is_a_warning_and_under_strict_an_error() {
    let slingshot = unpinned();
    slingshot.link(
        "providers/libcxi-fi.so",
        &artifacts::build(
            &["--package=weft-tests", "--example=cxi_provider"],
            "examples/libcxi_provider.so",
        ),
    );
    let slingshot = slingshot.with("FI_PROVIDER_PATH", "providers");
    let slower = ("plugin-says", "far slower than this host's cxi0 of provider cxi");
    slingshot.doctor(&[]).assert_errors(&[]).assert_names(slower.0, slower.1);
    let strict = slingshot.with("WEFT_STRICT", "1");
    assert_eq!(strict.doctor(&[]).assert_errors(&[slower]).0["uses_weft"], false);
    strict.with("FI_PROVIDER", "tcp").doctor(&[]).assert_errors(&[]).assert_lacks("plugin-says");
}

#[test]
fn a_faster_fabric_is_seen_in_sysfs_where_libfabric_has_no_provider_for_it() {
    let site = unpinned();
    for (nic, state) in [("mlx5_0", "1: DOWN"), ("mlx5_1", "4: ACTIVE")] {
        site.folder(&format!("sys/class/infiniband/{nic}/device"));
        let port = site.folder(&format!("sys/class/infiniband/{nic}/ports/1"));
        fs::write(port.join("state"), state).unwrap();
    }
    site.doctor(&[]).assert_names("plugin-says", "this host's mlx5_1, which Weft cannot drive");
}

#[test]
fn the_interfaces_that_nccl_is_told_to_avoid_are_no_devices() {
    let script = r#"ip link add node0 type veth peer name vpc0 &&
        ip address add 169.254.7.7/32 dev node0 && ip address add 192.0.2.1/24 dev vpc0 &&
        for link in lo node0 vpc0; do ip link set $link up; done &&
        until [ "$(ip -o link | grep -c 'state UP')" = 2 ]; do sleep 0.05; done && exec "$@""#;
    let site = Site::plain()
        .selecting()
        .without("FI_TCP_IFACE")
        .with("PATH", "/usr/bin:/usr/sbin:/bin:/sbin");
    let on_a_node = || {
        let mut command = site.command("unshare");
        command.args(["--map-root-user", "--net", "sh", "-c", script, "sh"]);
        command
    };
    if !on_a_node().arg("true").output().is_ok_and(|it| it.status.success()) {
        return say_skipped("the_interfaces_that_nccl_is_told_to_avoid", "a network namespace");
    }
    for (value, expected) in
        [("^lo,docker,node", &["vpc0"][..]), ("=vpc0", &["vpc0"]), ("", &["node0", "vpc0"])]
    {
        let mut command = on_a_node();
        command.env("NCCL_SOCKET_IFNAME", value).arg(site.weft()).args(["doctor", "--json"]);
        let diagnosis = Diagnosis::of(command.output().unwrap());
        let devices = diagnosis.0["devices"].as_array().unwrap().iter();
        let mut names = Vec::from_iter(devices.map(|device| device["name"].as_str().unwrap()));
        names.sort_unstable();
        assert_eq!(names, expected, "{value}");
    }
}

#[test]
fn a_tuner_or_a_gin_plugin_that_is_named_and_not_there_is_a_warning() {
    let site = Site::plain().selecting().with("NCCL_TUNER_PLUGIN", "/opt/gone/libnccl-tuner.so");
    fs::write(site.root.join("broken.so"), "").unwrap();
    site.with("NCCL_GIN_PLUGIN", "./broken.so")
        .doctor(&[])
        .assert_errors(&[])
        .assert_names(
            "companion-missing",
            "NCCL_TUNER_PLUGIN=/opt/gone/libnccl-tuner.so names no file",
        )
        .assert_names("companion-missing", "NCCL_GIN_PLUGIN=./broken.so does not load");
}

#[test]
fn override_replaces_what_an_image_has_selected_and_nothing_else() {
    let site = Site::on("p4d").with("NCCL_NET_PLUGIN", "aws-ofi").with("NCCL_BUFFSIZE", "1048576");
    let site = site.conf("NCCL_NET=IB\nNCCL_TUNER_PLUGIN=aws-ofi\nNCCL_GIN_PLUGIN=aws-ofi\n");
    assert_contains(text(&site.run(&["env"]).stderr), "--override replaces it");

    let output = site.run(&["run", "--override", "--", "env", "-0"]);
    let variables = changes(&site, &output);
    let selection =
        ["NCCL_NET_PLUGIN", "NCCL_NET", "NCCL_TUNER_PLUGIN"].map(|name| &*variables[name]);
    assert_eq!((selection, text(&output.stderr)), (["weft", "Weft", PLUGIN], ""));
    assert!(
        variables["NCCL_GIN_PLUGIN"].ends_with(PLUGIN) && !variables.contains_key("NCCL_BUFFSIZE")
    );

    let script = r#"eval "$("$0" env --override)" && exec "$0" doctor --json"#;
    let shell = site.command("sh").args(["-c", script]).arg(site.weft()).output().unwrap();
    Diagnosis::of(shell)
        .assert_errors(&[])
        .assert_lacks("companion-missing")
        .assert_lacks("tuner-other");
}
