//! The `weft` command, run as a user runs it.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;

use serde_json::{Value, json};
use weft_tests::{Rig, artifacts};

use crate::{assert_contains, stdout};

/// A short run. The command has a deadline of its own.
const BRIEFLY: [&str; 4] = ["bench", "--rounds=1", "--sizes=8,10000", "--only=latency,stream"];

static FAULTY_PLUGIN: LazyLock<PathBuf> = LazyLock::new(|| {
    let arguments = ["--package=weft-tests", "--example=faulty_plugin"];
    artifacts::build(&arguments, "examples/libfaulty_plugin.so")
});

fn run(command: &mut Command, environment: &[(&str, &str)]) -> Output {
    let scratch = tempfile::tempdir().unwrap();
    Rig::current().configure(command, scratch.path());
    command.envs(environment.iter().copied()).output().unwrap()
}

fn bench(plugin: &Path) -> Command {
    let mut command = Command::new(artifacts::weft());
    command.args(BRIEFLY).arg("--plugin").arg(plugin);
    command
}

#[track_caller]
fn report(output: Output) -> Value {
    serde_json::from_str(&stdout(output)).unwrap()
}

/// One field of each of `rows`, as words.
fn column(rows: &Value, field: &str) -> String {
    let cells = rows.as_array().unwrap().iter().map(|row| row.pointer(field).unwrap().to_string());
    cells.collect::<Vec<_>>().join(" ").replace('"', "")
}

#[track_caller]
fn figure(row: &Value, contestant: usize, field: &str) -> f64 {
    let figure = row["figures"][contestant].pointer(field).and_then(Value::as_f64);
    figure.unwrap_or_else(|| panic!("no {field} in {row}"))
}

/// What a failed run said. It must have given no figures.
#[track_caller]
fn complaint(output: Output) -> String {
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(output.stdout, b"");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn bench_finds_the_plugin_that_is_installed_with_it() {
    // A link, since a copy could still be open for writing in another test's child.
    let prefix = tempfile::tempdir_in(artifacts::weft().parent().unwrap()).unwrap();
    let [bin, lib] = ["bin", "lib"].map(|folder| prefix.path().join(folder));
    fs::create_dir(&bin).and(fs::create_dir(&lib)).unwrap();
    fs::hard_link(artifacts::weft(), bin.join("weft")).unwrap();
    let weft = || run(Command::new(bin.join("weft")).args(BRIEFLY), &[]);
    assert_contains(&complaint(weft()), "--plugin");

    std::os::unix::fs::symlink(artifacts::library(), lib.join("libnccl-net-weft.so")).unwrap();
    let table = stdout(weft());
    for part in ["table v11", "One-way latency", "p99", "window 8", "10000 B", "weft/this"] {
        assert_contains(&table, part);
    }
}

#[test]
fn bench_compares_plugins_each_with_its_own_settings() {
    let plot = tempfile::NamedTempFile::new().unwrap();
    let mut command = bench(artifacts::library());
    command.arg(format!("--peer=other={}", artifacts::library().display()));
    command.args(["--json", "--table=6", "--rails=3", "--env=other:WEFT_RAILS=2", "--svg"]);
    let report = report(run(command.arg(plot.path()), &[]));
    assert_eq!((&report["table"], &report["hosts"]), (&json!(6), &json!(1)));
    let contestants = &report["contestants"];
    assert_eq!(column(contestants, "/name"), "weft other socket");
    assert_contains(&contestants[0]["init_log"].to_string(), "3 rails");
    assert_contains(&contestants[1]["init_log"].to_string(), "2 rails");
    assert_eq!(column(&report["results"], "/measure"), "latency latency stream stream");
    assert_eq!(column(&report["results"], "/bytes"), "8 10000 8 10000");
    for row in report["results"].as_array().unwrap() {
        // With one round, a ratio is that of the medians.
        for other in [1, 2] {
            let [ours, theirs] = [0, other].map(|it| figure(row, it, "/median"));
            assert!((figure(row, other, "/ratio/median") * theirs / ours - 1.0).abs() < 1e-9);
        }
    }
    let plot = fs::read_to_string(plot.path()).unwrap();
    assert_eq!(plot.matches("<path").count(), 4 * 3, "{plot}");
}

/// The command checks every byte, so a window whose receives overlapped would fail it.
#[test]
fn bench_times_a_ping_pong_with_receives_posted_ahead() {
    let mut command = Command::new(artifacts::weft());
    command.args(["bench", "--json", "--rounds=1", "--only=ahead", "--sizes=8", "--window=3"]);
    let results = &report(run(command.arg("--plugin").arg(artifacts::library()), &[]))["results"];
    assert_eq!([column(results, "/measure"), column(results, "/window")], ["ahead", "3"]);
    assert!(figure(&results[0], 0, "/p99") >= figure(&results[0], 0, "/median"), "{results}");
}

#[test]
fn bench_measures_many_connections() {
    let mut command = Command::new(artifacts::weft());
    command.args(["bench", "--json", "--rounds=1", "--only=rate,peers,idle,setup", "--fan-in=2"]);
    command.args(["--idle=70,0", "--connections=10,100", "--setup-rounds=1", "--plugin"]);
    let results = &report(run(command.arg(artifacts::library()), &[]))["results"];
    assert_eq!(
        column(results, "/measure"),
        "rate peers idle idle start_time start_memory setup_time setup_time setup_memory setup_memory"
    );
    assert_eq!(column(results, "/connections"), "8 2 0 70 1 1 10 100 10 100");
    for row in [3, 7, 9] {
        let [few, many] = [row - 1, row].map(|row| figure(&results[row], 0, "/median"));
        assert!((figure(&results[row], 0, "/growth/median") * few / many - 1.0).abs() < 1e-9);
    }
    assert!(figure(&results[5], 0, "/median") > 1024.0, "starting takes some MiB");
}

#[test]
fn bench_counts_nic_operations_between_gpu_buffers_on_the_simulator() {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/on-sim"));
    command.arg("p6e-gb200").arg(artifacts::weft());
    command.args(["bench", "--json", "--rounds=1", "--only=stream", "--sizes=16K", "--window=1"]);
    command.args(["--buffers=gpu", "--flush", "--plugin"]).arg(artifacts::library());
    let report = report(command.env("EFA_SIM_FAST", "1").output().unwrap());
    assert_eq!((&report["simulator"], &report["buffers"]), (&json!("p6e-gb200"), &json!("gpu")));
    // A grant, a write and a flush, and now and then a probe.
    let operations = figure(&report["results"][0], 0, "/nic_operations");
    assert!((3.0..3.1).contains(&operations), "{operations}");
}

/// Runs a listening side and a connecting side, after a stranger has called on the first.
fn between_hosts(listening: &mut Command, connecting: &mut Command) -> [Output; 2] {
    let scratch = tempfile::tempdir().unwrap();
    for command in [&mut *listening, connecting] {
        Rig::current().configure(command, scratch.path());
    }
    listening.arg("--listen=127.0.0.1:0").stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut listener = listening.spawn().unwrap();
    let (mut said, mut line) = (BufReader::new(listener.stderr.take().unwrap()), String::new());
    said.read_line(&mut line).unwrap();
    let address = line.trim().strip_prefix("Listening on ").expect(&line);
    TcpStream::connect(address).unwrap().write_all(b"good morning\n").unwrap();
    let connected = connecting.args(["--connect", address]).output().unwrap();
    let mut listened = listener.wait_with_output().unwrap();
    said.read_to_end(&mut listened.stderr).unwrap();
    [listened, connected]
}

#[test]
fn bench_runs_between_two_commands_that_each_load_their_own_plugin() {
    let [mut listening, mut connecting] = [(); 2].map(|()| bench(artifacts::library()));
    let [listened, connected] = between_hosts(&mut listening, connecting.arg("--json"));
    assert_eq!(stdout(listened), "");
    let report = report(connected);
    assert_eq!(report["hosts"], 2);
    assert!(figure(&report["results"][3], 1, "/ratio/median") > 0.0);

    let [listened, connected] =
        between_hosts(&mut bench(Path::new("/dev/null")), &mut bench(artifacts::library()));
    assert_contains(&complaint(listened), "cannot load the plugin");
    assert_contains(
        &complaint(connected),
        "on the other host: contestant null: rank 1: cannot load",
    );
}

#[test]
fn bench_refuses_another_host_that_has_other_options() {
    let [mut listening, mut connecting] = [(); 2].map(|()| bench(artifacts::library()));
    connecting.args(["--window=4", "--peer=other=/dev/null"]);
    let [listened, connected] = between_hosts(&mut listening, &mut connecting).map(complaint);
    assert_contains(&listened, "--window is 8 here and 4 there");
    assert_contains(&connected, r#"--peer is ["other"] here and [] there"#);
}

#[test]
fn bench_refuses_options_that_do_not_fit() {
    for (argument, message) in [
        ("--flush", "--flush needs --buffers gpu"),
        ("--env=ofi:FI_PROVIDER=tcp", "--env names ofi, but the plugins are: weft"),
        ("--peer=socket=/dev/null", "two contestants are named socket"),
    ] {
        assert_contains(&complaint(run(bench(artifacts::library()).arg(argument), &[])), message);
    }
}

#[test]
fn bench_fails_on_a_plugin_that_is_missing_or_is_none() {
    let missing = complaint(run(&mut bench(Path::new("/nowhere/plugin.so")), &[]));
    assert_contains(&missing, "no plugin at /nowhere/plugin.so");
    let not_a_library = complaint(run(&mut bench(Path::new("/dev/null")), &[]));
    assert_contains(&not_a_library, "cannot load the plugin");
}

#[test]
fn bench_shows_the_plugins_reason_for_failing() {
    let output = run(&mut bench(artifacts::library()), &[("WEFT_RAILS", "many")]);
    let complaint = complaint(output);
    assert_contains(&complaint, "listen returned ncclInvalidUsage");
    assert_contains(&complaint, "WEFT_RAILS");
}

#[test]
fn bench_catches_a_plugin_that_misbehaves() {
    for (fault, timeout, message) in [
        ("corrupt", "30", "arrived wrong"),
        ("truncate", "30", "reported 7 bytes for a message of 8"),
        ("overrun", "30", "getProperties wrote past the end"),
        ("stale", "30", "isend did not write `request`"),
        ("fail", "30", "isend returned ncclSystemError"),
        ("exit", "30", "the process died"),
        ("hang", "1", "no progress for 1 s"),
    ] {
        let inner = artifacts::library().to_str().unwrap();
        let environment = [("FAULTY_PLUGIN_INNER", inner), ("FAULTY_PLUGIN_FAULT", fault)];
        let output = run(bench(&FAULTY_PLUGIN).args(["--timeout", timeout]), &environment);
        assert_contains(&complaint(output), message);
    }
}

#[test]
fn nccl_check_without_a_gpu_skips_only_when_allowed_to() {
    let check = |arguments: &[&str]| {
        let mut command = Command::new(artifacts::weft());
        run(command.arg("nccl-check").args(arguments), &[("CUDA_VISIBLE_DEVICES", "")])
    };
    assert_contains(&stdout(check(&["--if-available"])), "Skipped the NCCL all-reduce: no ");
    assert_contains(&complaint(check(&[])), "weft: no ");
    let named = check(&["--if-available", "--nccl=/nowhere/libnccl.so.2"]);
    assert_contains(&complaint(named), "/nowhere/libnccl.so.2");
}
