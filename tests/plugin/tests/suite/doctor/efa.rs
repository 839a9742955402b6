//! The doctor on simulated instances, whole and broken.

mod advice;

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::{env, fs, thread};

use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};
use weft_host::{MemoryKind, Version, log};
use weft_profiles::Profile;
use weft_tests::{Message, Test, libfabric, receive_all, say_skipped, send_all};

use super::{Diagnosis, Site, applied};
use crate::assert_contains;

/// Whether libfabric is too old for the simulator to offer GPU memory as EFA does today.
fn is_skipped() -> bool {
    is_older_than((1, 20))
}

fn is_older_than((major, minor): (u32, u32)) -> bool {
    let is_old = libfabric::version() < (major, minor);
    if is_old {
        say_skipped(
            thread::current().name().unwrap_or_default(),
            &format!("libfabric {major}.{minor}"),
        );
    }
    is_old
}

/// `text` without what depends on this machine: its paths, its libfabric and its memlock limit.
fn portable(text: &str, site: &Site) -> String {
    let (major, minor) = libfabric::version();
    let text = text.replace(site.root.to_str().unwrap(), "");
    let text = text.replace(&format!("libfabric {major}.{minor},"), "libfabric <version>,");
    let text = text.replace(concat!("Weft ", env!("CARGO_PKG_VERSION")), "Weft <version>");
    let paragraphs: Vec<_> =
        text.split("\n\n").filter(|it| !it.contains("[memlock-low]")).collect();
    let line = |line: &str| match line.get(9..).unwrap_or_default().split_once("  ") {
        Some(("libfabric", rest)) => {
            assert!(rest.starts_with(&format!("{major}.{minor} at /")) && rest.contains(" efa "));
            format!("{}libfabric  <version, path and providers>\n", &line[..9])
        }
        Some(("Memlock", _)) => "<any>    Memlock    <limit>\n".to_owned(),
        _ => format!("{line}\n"),
    };
    paragraphs.join("\n\n").lines().map(line).collect()
}

#[test]
fn each_profile_has_its_snapshot() {
    if is_skipped() {
        return;
    }
    for profile in Profile::ALL {
        let site = Site::on(profile.name);
        let weft = site.weft();
        let output =
            site.run(&["run", "--", weft.to_str().unwrap(), "doctor", "--require=efa,gin"]);
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success(), "{text}");
        insta::assert_snapshot!(profile.name, portable(&text, &site));
    }
}

/// Runs the doctor with 64 KiB of lockable memory, and no privilege to exceed that.
fn with_little_memlock(site: &Site) -> Diagnosis {
    let mut command = site.command(site.weft());
    let restrict = || {
        // Only root can give it up, and only root has it.
        let _ = remove_capability_from_bounding_set(CapabilitySet::IPC_LOCK);
        let limit = Some(64 << 10);
        Ok(setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit })?)
    };
    // SAFETY: it makes two system calls, and allocates nothing.
    unsafe { command.pre_exec(restrict) };
    Diagnosis::of(command.args(["doctor", "--json"]).output().unwrap())
}

#[test]
fn one_run_names_a_misnamed_plugin_a_missing_libfabric_and_a_low_memlock_limit() {
    let site = Site::on("p4d").with("NCCL_NET_PLUGIN", "weft").searching("copied");
    site.link("copied/libnccl_net_weft.so", weft_tests::artifacts::library());
    with_little_memlock(&site.with("WEFT_LIBFABRIC", "/nowhere/libfabric.so.1"))
        .assert_errors(&[
            ("plugin-misnamed", "rename that file to libnccl-net-weft.so"),
            ("libfabric-missing", "/nowhere/libfabric.so.1"),
        ])
        .assert_names("memlock-low", "only 64 KiB")
        .assert_lacks("plugin-says");
}

/// The plugin's own `init` would stop at the first of these.
#[test]
fn one_run_names_a_bad_setting_nics_that_do_not_open_and_a_libfabric_without_cuda() {
    let site = Site::on("p4d").selecting().with("WEFT_RAILS", "many").with("EFA_SIM_CUDA", "0");
    let diagnosis = site.with("EFA_SIM_FAULTS", "call fi_enable 1+ ENOMEM").doctor(&[]);
    diagnosis
        .assert_errors(&[
            ("setting-invalid", "WEFT_RAILS=many"),
            ("efa-cannot-open", "rdmap160s27-rdm: fi_enable failed"),
        ])
        .assert_names("libfabric-no-cuda", "built with CUDA")
        .assert_lacks("plugin-says");
    assert_eq!(diagnosis.0["uses_weft"], false);
    assert_eq!(diagnosis.0["line_rate_mbps"], 400_000);
}

#[test]
fn only_require_and_strict_make_it_an_error_not_to_be_on_efa() {
    let site = Site::on("g5").selecting().with("FI_PROVIDER", "tcp");
    let cause = ("efa-unused", "FI_PROVIDER=tcp rules out EFA");
    site.doctor(&[]).assert_errors(&[]).assert_names(cause.0, cause.1).assert_lacks("plugin-says");
    assert_eq!(site.doctor(&["--require=efa"]).assert_errors(&[cause]).0["uses_weft"], true);
    let strict = site.with("WEFT_STRICT", "1").doctor(&[]);
    assert_eq!(strict.assert_errors(&[cause]).0["uses_weft"], false);

    Site::plain().selecting().doctor(&["--require=efa", "--require=gpudirect,gin"]).assert_errors(
        &[
            ("efa-absent", "no EFA device"),
            ("gpudirect-off", "host memory only"),
            ("gin-unavailable", "no GPU"),
        ],
    );
}

#[test]
fn devices_that_libfabric_does_not_offer_are_named_with_their_cause() {
    let site = Site::on("p4d").selecting().with("EFA_SIM_NICS", "0-1");
    let nics = Profile::named("p4d").unwrap().nics();
    let folder = |nic: usize| site.root.join(format!("sys/bus/pci/devices/{}", nics[nic].pci));
    fs::remove_dir_all(folder(2).join("infiniband")).unwrap();
    fs::create_dir_all(folder(3).join("infiniband_verbs/uverbs99999")).unwrap();
    site.doctor(&["--require=efa"])
        .assert_errors(&[("efa-no-driver", "0000:90:1b.0")])
        .assert_names("efa-no-access", "uverbs99999")
        .assert_names("topology", "offers 2 of 4")
        .assert_lacks("plugin-says");
}

#[test]
fn gpudirect_that_fails_in_the_plugins_probe_is_named_with_the_plugins_reason() {
    if is_skipped() {
        return;
    }
    let site = Site::on("p4d").selecting().with("FAKE_CUDA_DMABUF", "0");
    let site = site.with("EFA_SIM_FAULTS", "call register_gpu_address 1+");
    site.doctor(&["--require=gpudirect"]).assert_errors(&[("gpudirect-off", "efa_nv_peermem")]);
}

#[test]
fn what_gin_lacks_is_named() {
    let site = Site::on("g5").selecting().with("FAKE_CUDA_VERSION", "12000");
    let site = site.with("NCCL_GIN_TYPE", "5").with("CUDA_DEVICE_MAX_CONNECTIONS", "1");
    site.with("FAKE_CUDA_VMM_RDMA", "0")
        .with("WEFT_GDRCOPY", "/nowhere/libgdrapi.so.2")
        .doctor(&[])
        .assert_errors(&[])
        .assert_names("gin-unavailable", "CUDA 12.2")
        .assert_names("gin-unavailable", "NCCL_GIN_TYPE=5")
        .assert_names("gin-unavailable", "cuMemCreate")
        .assert_names("gin-one-queue", "ncclWaitSignal hangs")
        .assert_names("gdrcopy-unusable", "/nowhere/libgdrapi.so.2");
}

#[test]
fn gpu_driven_gin_passes_only_where_nccl_would_run_it_and_all_that_it_lacks_is_named() {
    if is_older_than((2, 6)) {
        return;
    }
    let (asked, required) =
        (|profile| Site::on(profile).selecting().with("NCCL_GIN_TYPE", "5"), ["--require=gda"]);
    let diagnosis = asked("p5en").doctor(&required);
    assert_eq!(diagnosis.assert_errors(&[]).problems().count(), 0);
    assert_contains(&diagnosis.0["checks"]["gin"].to_string(), "driven by the GPU");
    Site::on("p5en")
        .selecting()
        .doctor(&required)
        .assert_errors(&[("gda-unavailable", "set NCCL_GIN_TYPE=5")]);

    let old = asked("p5")
        .with("EFA_SIM_FAULTS", "call cntr_open_ext 1+ ENOSYS")
        .with("WEFT_MAX_QUEUE_PAIRS", "4");
    let diagnosis = old.doctor(&["--require=gda", "--nccl-version=2.30.7"]);
    diagnosis.assert_names("gda-unavailable", "the job has 2.30.7");
    assert_eq!(diagnosis.assert_names("gin-unavailable", "unset NCCL_GIN_TYPE").0["ok"], false);
    for what in ["the instance type", "EFA's kernel driver", "libfabric", "queue pairs"] {
        diagnosis.assert_names("gda-unavailable", &format!("for want of {what}"));
    }
    let unmapped = asked("p6-b200").with("FAKE_CUDA_MAPS_IO", "0").doctor(&[]);
    unmapped.assert_errors(&[]).assert_names("gda-unavailable", "PeerMappingOverride=1");
}

#[test]
fn one_queue_is_no_danger_where_a_nic_applies_signals() {
    if is_skipped() {
        return;
    }
    let site = || {
        Site::on("p5")
            .selecting()
            .with("CUDA_DEVICE_MAX_CONNECTIONS", "1")
            .with("WEFT_DISABLE_GDRCOPY", "1")
    };
    let diagnosis = site().doctor(&[]);
    assert_eq!(diagnosis.problems().count(), 0);
    assert_contains(&diagnosis.0["checks"]["gin"].to_string(), "signals go through a NIC");
    site()
        .with("WEFT_GIN_LOOPBACK", "0")
        .doctor(&[])
        .assert_names("gin-one-queue", "ncclWaitSignal hangs");
}

#[test]
fn harmful_and_misspelt_variables_are_named() {
    let site = Site::on("p6-b200").selecting().with("FI_EFA_MTU_SIZE", "9000");
    let site = site.with("NCCL_PROTO", "Simple").with("NCCL_NET_GDR_LEVEL", "LOC");
    let site = site.with("WEFT_RAIL", "2").with("NCCL_BUFSIZE", "1").with("NCCL_DEBUG", "\"INFO\"");
    site.with("OFI_NCCL_MR_CACHE_DISABLE", "1")
        .with("OFI_NCCL_EAGER_MAX_SIZE", "-1")
        .doctor(&[])
        .assert_errors(&[("variable-harmful", "FI_EFA_MTU_SIZE=9000")])
        .assert_names("variable-harmful", "NCCL_PROTO=Simple")
        .assert_names("variable-harmful", "NCCL_NET_GDR_LEVEL=LOC")
        .assert_names("variable-harmful", "OFI_NCCL_MR_CACHE_DISABLE=1")
        .assert_names("variable-harmful", "OFI_NCCL_EAGER_MAX_SIZE=-1")
        .assert_names("setting-ignored", "did you mean WEFT_RAILS?")
        .assert_names("variable-misspelt", "did you mean NCCL_BUFFSIZE?")
        .assert_names("variable-quoted", "NCCL_DEBUG")
        .assert_lacks("plugin-says");
}

#[test]
fn the_transfer_finds_the_one_nic_that_changes_a_bit() {
    let site = Site::on("p5en").selecting().with("EFA_SIM_FAULTS", "nic 3 corrupt 4096");
    let diagnosis = site.doctor(&[]);
    let name = diagnosis.0["devices"][1]["name"].as_str().unwrap();
    let failure = format!("on {name}: moving 1048576 bytes of host memory: they arrived wrong");
    diagnosis.assert_errors(&[("loopback-failed", &failure)]);
    assert_contains(&diagnosis.0["checks"]["loopback"].to_string(), "host memory on 7 devices");
}

#[test]
fn the_transfer_finds_a_nic_that_is_down() {
    let site = Site::on("p4d").selecting().with("EFA_SIM_FAULTS", "nic 1 down");
    let diagnosis = site.doctor(&[]);
    diagnosis.assert_errors(&[("loopback-failed", "failed on rdmap32s27-rdm:")]);
    assert_contains(&diagnosis.0["checks"]["loopback"].to_string(), "host memory on 3 devices");
}

#[test]
fn a_libfabric_that_crashes_or_hangs_is_survived() {
    let crashing = Site::on("g5").selecting().with("EFA_SIM_TX_DEPTH", "deep");
    let diagnosis = crashing.doctor(&[]);
    diagnosis.assert_errors(&[("libfabric-crashes", "SIGABRT")]);
    diagnosis.assert_names("libfabric-crashes", "EFA_SIM_TX_DEPTH");
    assert_eq!(diagnosis.0["checks"]["gpu"]["status"], "ok");

    // Opening a pipe that nobody writes to never returns.
    let site = Site::plain().selecting();
    let pipe = site.root.join("pipe.so");
    mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
    let diagnosis = site.with("WEFT_LIBFABRIC", pipe).doctor(&["--timeout=1"]);
    diagnosis.assert_names("libfabric-crashes", "hung for 1 s");
    assert_eq!(diagnosis.0["ok"], false);
}

/// On tcp the plugin publishes none of the platform's defaults, and must withdraw `weft run`'s.
#[test]
fn a_rank_under_run_connects_to_one_without() {
    let is_rank = env::var_os("PLUGIN_TEST_ROLE").is_some();
    let mut variables = if is_rank { BTreeMap::new() } else { applied(&Site::on("p5en")) };
    variables.remove("LD_LIBRARY_PATH");
    assert!(is_rank || variables["NCCL_BUFFSIZE"] == "8388608");
    for provider in ["efa", "tcp"] {
        let test = Test::pair().on("p5en", MemoryKind::Host).env("FI_PROVIDER", provider);
        let test = variables.iter().fold(test, |test, (name, value)| test.env_of(1, name, value));
        let messages = [Message::new(0, 8)];
        test.tables(&[Version::V11]).connected(
            |_, comm| _ = (send_all(&comm, &messages), log::take()),
            |_, comm| _ = (receive_all(&comm, &messages), log::take()),
        );
    }
}
