//! `weft tune`, over the stand-ins for NCCL and CUDA and the real plugin's tuner.

use std::fs;
use std::process::{Output, Stdio};

use crate::assert_contains;
use crate::doctor::{BUILT, Site, text};

fn site(fault: &str) -> Site {
    let site = Site::plain().with("FAKE_CUDA_DEVICES", "1").with("FAKE_NCCL_VERSION", "23007");
    site.with("FAKE_NCCL_FAULT", fault).with("NCCL_MULTI_RANK_GPU_ENABLE", "1")
}

/// Starts a rank for each of `hosts`, and gives what each printed. The last gets `extra` too.
fn tune(site: &Site, hosts: &[&str], arguments: &[&str], extra: &[&str]) -> Vec<Output> {
    let meeting = tempfile::tempdir_in(&site.root).unwrap();
    let start = |(rank, host): (usize, &&str)| {
        let mut command = site.command(site.weft());
        command.args(["tune", "--min-size=4K", "--max-size=8K", "--timeout=60"]).args(arguments);
        command.args(if rank + 1 == hosts.len() { extra } else { &[] });
        command
            .arg("--nccl")
            .arg(BUILT.join("libfake_nccl.so"))
            .arg("--rendezvous")
            .arg(meeting.path());
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", hosts.len().to_string());
        command
            .env("NCCL_HOSTID", host)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let ranks: Vec<_> = hosts.iter().enumerate().map(start).collect();
    ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect()
}

#[track_caller]
fn report(outputs: &[Output]) -> &str {
    outputs.iter().for_each(|it| assert!(it.status.success(), "{}", text(&it.stderr)));
    assert!(outputs[1..].iter().all(|it| it.stdout.is_empty()));
    text(&outputs[0].stdout)
}

#[track_caller]
fn assert_all_fail(outputs: &[Output], cause: &str) {
    for output in outputs {
        assert_eq!(output.status.code(), Some(1));
        assert_contains(text(&output.stderr), cause);
    }
}

#[test]
fn it_writes_rules_for_both_shapes_that_beat_a_slow_choice_and_verifies_them() {
    let (site, hosts) = (site("slow"), ["a", "b", "a", "b"]);
    let outputs = tune(
        &site,
        &hosts,
        &["--collectives=AllGather,reduce_scatter", "--svg=gains.svg", "-v"],
        &[],
    );
    assert_contains(report(&outputs), "on 4 ranks on 2 nodes, and on 2 ranks on 2 nodes");
    ["█", "candidate", "reducescatter on 2 ranks"]
        .iter()
        .for_each(|part| assert_contains(report(&outputs), part));
    assert_contains(text(&outputs[0].stderr), "confirming ring simple");
    assert_contains(&fs::read_to_string(site.root.join("gains.svg")).unwrap(), "With the file");

    let file = fs::read_to_string(site.root.join("weft.tuner")).unwrap();
    let words = |line: &str| {
        line.split('#').next().unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let lines: Vec<_> = file.lines().map(words).filter(|line| !line.is_empty()).collect();
    assert_eq!(lines[..2], ["weft-tuner 1", "instance unknown"]);
    // LL128 is unsafe on tcp, so it was not tried.
    let rules = ["reducescatter 2 4", "allgather 2 4", "reducescatter 2 2", "allgather 2 2"];
    assert_eq!(lines[4..6], ["nccl 2.30", "buffsize 4MiB"]);
    // On a busy machine, noise may hide one of the wins.
    let rules = rules.map(|start| format!("{start} 4KiB 8KiB ring simple"));
    assert!(lines.len() > 6 && lines[6..].iter().all(|line| rules.contains(line)), "{file}");

    let outputs = tune(&site, &hosts, &["--verify=weft.tuner"], &[]);
    assert_contains(report(&outputs), "slower than no file at none of the");
}

#[test]
fn verifying_times_the_rules_as_a_job_applies_them() {
    let site = site("none");
    fs::write(site.root.join("file"), "allgather,0,-1,ring,ll,4,-1,-1").unwrap();
    // Without its channels, the rule is NCCL's own choice.
    let outputs = tune(&site, &["a", "b"], &["--verify=file"], &[]);
    assert_contains(report(&outputs), "changes none of these collectives");
}

#[test]
fn a_failure_at_the_end_is_that_of_every_rank() {
    let (site, hosts) = (site("slow"), ["a", "b"]);
    let rules = ["allreduce", "allgather", "reducescatter"];
    let rules = rules.map(|it| format!("{it} any any 0 any ring simple\n")).concat();
    fs::write(site.root.join("file"), format!("weft-tuner 1\n{rules}")).unwrap();
    // The stand-in's sleeps alone outlast this budget.
    assert_all_fail(&tune(&site, &hosts, &["--verify=file", "--budget=1"], &[]), "raise --budget");

    fs::create_dir(site.root.join("folder")).unwrap();
    let outputs =
        tune(&site, &hosts, &["--collectives=allgather", "--budget=1", "--svg=folder"], &[]);
    assert_all_fail(&outputs, "rank 0 could not write");
    assert_contains(text(&outputs[0].stderr), "folder");
    assert_contains(text(&outputs[0].stdout), "weft.tuner");
}

#[test]
fn wrong_data_on_one_rank_stops_all_and_leaves_no_file() {
    let site = site("tree");
    assert_all_fail(
        &tune(&site, &["a", "b", "c"], &[], &[]),
        "gave a rank 1 wrong values, by tree ll",
    );
    assert!(!site.root.join("weft.tuner").exists());
}

#[test]
fn what_would_spoil_the_run_is_refused_on_all_ranks_before_it_starts() {
    let (site, hosts) = (site("none"), ["a", "b"]);
    assert_all_fail(&tune(&site, &hosts, &["--output=nccl.conf"], &[]), "nccl.conf exists");
    assert_all_fail(
        &tune(&site, &hosts, &["--output=nowhere/file"], &[]),
        "cannot write nowhere/file",
    );
    assert_all_fail(&tune(&site, &hosts, &["--verify=nccl.conf"], &[]), "line 1");
    assert_all_fail(&tune(&site, &hosts, &[], &["--budget=7"]), "in 7 s, and rank 0 has");
    assert_all_fail(&tune(&site, &hosts, &[], &["--plugin=nowhere"]), "no plugin at nowhere");
    assert_all_fail(&tune(&site, &["a"], &[], &[]), "on every GPU");
    assert_all_fail(
        &tune(&site.with("FAKE_NCCL_VERSION", "22105"), &hosts, &[], &[]),
        "needs 2.22.0 or later",
    );
}
