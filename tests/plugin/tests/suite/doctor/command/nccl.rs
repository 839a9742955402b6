//! The doctor finds the NCCL that a job would load, and `weft env` has the remedies for its faults.

use std::fs;

use crate::assert_contains;
use crate::doctor::{BUILT, Diagnosis, PLUGIN, Site, applied};

fn with_nccl(site: Site, folder: &str) -> Site {
    site.link(&format!("{folder}/libnccl.so.2"), &BUILT.join("libfake_nccl.so"));
    site.with("FAKE_NCCL_VERSION", "23207")
}

fn summary(diagnosis: &Diagnosis) -> &str {
    diagnosis.0["checks"]["nccl"]["summary"].as_str().unwrap()
}

#[test]
fn pytorchs_own_nccl_comes_before_the_loaders_and_a_preloaded_one_before_both() {
    let site = with_nccl(with_nccl(Site::plain().selecting(), "system"), "python/nvidia/nccl/lib");
    let (packages, preloaded) = (site.root.join("python"), site.root.join("system/libnccl.so.2"));
    fs::write(site.folder("python/torch").join("__init__.py"), "raise SystemExit").unwrap();
    let site = site.with("PYTHONPATH", packages);
    let diagnosis = site.doctor(&[]);
    assert_contains(
        summary(&diagnosis),
        "nccl/lib/libnccl.so.2 (PyTorch's); Weft guards against pat-averages",
    );
    assert_eq!(diagnosis.assert_errors(&[]).0["nccl_version"], "2.32.7");
    assert_contains(
        summary(&site.with("LD_PRELOAD", preloaded).doctor(&[])),
        "system/libnccl.so.2 (preloaded)",
    );
}

#[test]
fn the_release_that_is_found_decides_how_the_plugin_is_looked_for() {
    let site =
        with_nccl(Site::plain().selecting(), "system").without("PATH").with("PATH", "/nowhere");
    let path = site.lib().join(PLUGIN);
    let site = site.with("NCCL_NET_PLUGIN", path).with("FAKE_NCCL_VERSION", "22005");
    let diagnosis = site.doctor(&[]);
    diagnosis.assert_errors(&[("plugin-missing", "only a suffix")]);
    assert_contains(summary(&diagnosis), "(on the loader's path); it needs no guard");
}

#[test]
fn a_fault_that_nothing_prevents_is_a_warning_and_a_named_library_must_load() {
    let site =
        Site::plain().selecting().with("NCCL_TUNER_PLUGIN", "none").with("NCCL_PAT_ENABLE", "1");
    site.doctor(&["--nccl-version=2.32.7"]).assert_names("nccl-fault", "unset NCCL_PAT_ENABLE");
    let site = site.with("WEFT_DISABLE_GUARD", "all");
    site.doctor(&["--nccl-version=2.27"]).assert_names("nccl-fault", "crashes if a profiler");
    site.doctor(&["--nccl=nccl.conf"]).assert_errors(&[("nccl-unusable", "file too short")]);
}

#[test]
fn env_names_the_plugin_for_gin_as_a_default_that_the_plugin_may_drop() {
    let site = Site::plain();
    let (variables, plugin) = (applied(&site), site.lib().join(PLUGIN));
    let expected = format!("NCCL_GIN_PLUGIN={} NCCL_GIN_PLUGIN_REF_COUNT=1", plugin.display());
    assert_eq!(variables["WEFT_PUBLISHED"], expected);
    assert_eq!(variables["NCCL_GIN_PLUGIN"], plugin.to_str().unwrap());

    site.link("system/libnccl-gin.so", &BUILT.join("libfake_cuda.so"));
    assert_eq!(applied(&site).get("NCCL_GIN_PLUGIN"), None);
}
