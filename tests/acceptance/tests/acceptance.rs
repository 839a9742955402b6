//! Runs `weft accept`, by `scripts/efa-acceptance`, against a mock launcher that prints what each test
//! tells it to.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use weft_tests::artifacts;

const HERE: &str = env!("CARGO_MANIFEST_DIR");
const BASELINE: &str = "--baseline baseline.so";

struct Outcome {
    code: Option<i32>,
    printed: String,
    /// The launcher's command lines.
    calls: Vec<String>,
}

impl Outcome {
    #[track_caller]
    fn expect(&self, code: i32, words: &str) -> &Self {
        assert!(self.code == Some(code) && self.printed.contains(words), "{}", self.printed);
        self
    }
}

/// Runs in a folder that holds the launchers, the plugins, nccl-tests and the file `hosts`.
fn run_on(hosts: &[u8], options: &str, variables: &[(&str, &str)]) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    let collectives =
        ["all_reduce_perf", "all_gather_perf", "reduce_scatter_perf", "alltoall_perf"];
    for name in ["mpirun", "srun", "weft.so", "baseline.so"].iter().chain(&collectives) {
        symlink(Path::new(HERE).join("tests/mock-launcher"), at(name)).unwrap();
    }
    fs::write(at("hosts"), hosts).unwrap();
    let path = format!("{}:{}", folder.path().display(), std::env::var("PATH").unwrap());

    let output = Command::new(Path::new(HERE).join("../../scripts/efa-acceptance"))
        .args("--hosts hosts --nccl-tests . --plugin weft.so --logs logs".split(' '))
        .args(options.split_whitespace())
        .current_dir(&folder)
        .env_remove("SLURM_JOB_ID")
        .env("PATH", path)
        .env("WEFT", artifacts::weft())
        .env("MOCK_CALLS", at("calls"))
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    Outcome {
        code: output.status.code(),
        printed: String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        calls: fs::read_to_string(at("calls"))
            .unwrap_or_default()
            .lines()
            .map(Into::into)
            .collect(),
    }
}

fn run(options: &str, variables: &[(&str, &str)]) -> Outcome {
    run_on(b"a.invalid\nb.invalid\n", options, variables)
}

fn weft(changes: &str) -> Outcome {
    run("", &[("MOCK_WEFT", changes)])
}

#[test]
fn a_healthy_cluster_passes_each_collective_whole_and_split() {
    let outcome = run("--env EXTRA=1", &[("FI_EFA_X", "2")]);
    outcome.expect(0, "8 of 8 passed").expect(0, "90.0% of line rate (3200 Gb/s a host)");
    let names = ["/all_reduce_perf", "/all_gather_perf", "/reduce_scatter_perf", "/alltoall_perf"];
    assert_eq!(outcome.calls.len(), 8);
    for (index, call) in outcome.calls.iter().enumerate() {
        let hosts = "--host a.invalid:8,b.invalid:8 -np 16";
        for words in [names[index / 2], hosts, "NCCL_NET=Weft", "EXTRA=1", "FI_EFA_X=2", "-c 1"] {
            assert!(call.contains(words), "no {words} in {call}");
        }
        assert_eq!(call.contains("NCCL_TESTS_SPLIT_MASK=0x7"), index % 2 == 1);
    }
}

#[test]
fn a_slurm_job_uses_srun() {
    let outcome = run("--ranks-per-host 4", &[("SLURM_JOB_ID", "1")]);
    outcome.expect(0, "8 of 8 passed");
    let start = "srun --nodes=2 --nodelist=a.invalid,b.invalid --ntasks=8 --ntasks-per-node=4 ";
    assert!(outcome.calls[0].starts_with(start), "{}", outcome.calls[0]);
}

#[test]
fn srun_gets_the_nodes_as_slurm_spells_them() {
    let job = [("SLURM_JOB_ID", "1"), ("SLURM_JOB_NODELIST", "GPU-[1-2],Node")];
    run_on(b"gpu-1\nGPU-2\n", "--dry-run", &job).expect(0, " --nodelist=GPU-1,GPU-2 ");
    let mut weft = Command::new(artifacts::weft());
    weft.args(["accept", "--dry-run", "--only=abort", "--plugin=weft.so"]).envs(job);
    let line = String::from_utf8(weft.output().unwrap().stdout).unwrap();
    assert!(line.contains(" --nodelist=GPU-1,GPU-2,Node "), "{line}");
}

#[test]
fn the_callers_master_port_reaches_the_ranks_of_every_host() {
    run("--dry-run --only abort", &[("MASTER_PORT", "7000")]).expect(0, " MASTER_PORT=7000 ");
}

#[test]
fn a_wrong_value_fails_though_the_launcher_succeeds() {
    let outcome = weft("only=all_gather wrong=3");
    outcome.expect(1, "FAIL all_gather: wrong values at 8 bytes").expect(1, "6 of 8 passed");
    weft("wrong_in_place=1e+06").expect(1, "FAIL all_reduce: wrong values at 8 bytes");
    weft("total=2").expect(1, "FAIL alltoall: wrong values");
}

#[test]
fn a_run_that_checked_nothing_or_did_not_finish_fails() {
    weft("wrong=N/A").expect(1, "no complete, checked results");
    weft("end=early").expect(1, "no complete, checked results");
    weft("status=3").expect(1, "status 3: the peer went away");
    let hung = [("MOCK_WEFT", "only=alltoall hang=yes")];
    run("--timeout 2 --ranks-per-host 1", &hung).expect(1, "FAIL alltoall: still running");
}

#[test]
fn a_missing_size_fails_but_one_that_nccl_tests_rounds_or_gives_up_does_not() {
    let one = |changes| {
        run_on(b"a:1,b:1,c:1", "", &[("MOCK_WEFT", &format!("every_size=yes {changes}"))])
    };
    one("lost=8").expect(1, "FAIL all_reduce: it printed no result for 8 B");
    one("lost=1048576").expect(1, "no result for 1 MiB").expect(1, "0 of 4");
    one("lost=1073741824 every_size=").expect(1, "no result for 1 GiB").expect(1, "0 of 4");
    one("only=all_gather unit=48").expect(0, "4 of 4 passed");
    one("reduced=700000000").expect(0, "4 of 4 passed");
    one("reduced=700000000 lost=536870912").expect(1, "no result for 512 MiB");
}

#[test]
fn traffic_that_did_not_use_efa_fails() {
    weft("provider=tcp").expect(1, "not EFA: Weft used the provider tcp");
    weft("network=Socket").expect(1, "not EFA: NCCL used Socket");
    weft("network=").expect(1, "not EFA: no channel crossed a network");
    weft("devices=").expect(1, "not EFA: Weft did not log its provider");
}

#[test]
fn bandwidth_under_the_share_of_line_rate_fails() {
    weft("busbw=37.50").expect(0, "75.0% of line rate");
    weft("busbw=37.00").expect(1, "FAIL all_reduce-split: too slow: 74.0% of line rate");
    run("--min-line-share 91%", &[]).expect(1, "too slow: 90.0% of line rate");
    run("--line-rate 6400", &[]).expect(1, "too slow: 45.0% of line rate");
}

#[test]
fn line_rate_is_that_of_the_devices_in_use() {
    weft("devices=4 busbw=20").expect(0, "80.0% of line rate (1600 Gb/s a host)");
    run("--ranks-per-host 1", &[]).expect(0, "90.0% of line rate (400 Gb/s a host)");
}

#[test]
fn bandwidth_under_the_share_of_another_plugins_fails() {
    let close = run(BASELINE, &[("MOCK_BASELINE", "time=960"), ("NCCL_NET", "Weft")]);
    close.expect(0, "96.0% of the baseline");
    assert!(close.calls[1].contains("baseline.so") && !close.calls[1].contains("NCCL_NET="));
    run(BASELINE, &[("MOCK_BASELINE", "time=900")]).expect(1, "too slow: 90.0% of the baseline");
}

#[test]
fn the_baseline_counts_at_every_size_but_one_slow_run_does_not() {
    let compare =
        |changes| run(&format!("{BASELINE} --ranks-per-host 1"), &[("MOCK_WEFT", changes)]);
    let slow = compare("only=all_gather small=104.2");
    slow.expect(1, "FAIL all_gather: too slow: 50.0% of the baseline (at 8 B)").expect(1, "3 of 4");
    compare("only=all_gather small_in_place=103.8")
        .expect(1, "50.0% of the baseline (at 8 B, in place)");
    assert_eq!(compare("first_small=104.2").expect(0, "4 of 4 passed").calls.len(), 10);
}

#[test]
fn a_figure_that_the_nics_cannot_carry_fails() {
    let outcome = weft("busbw=370");
    outcome.expect(1, "FAIL all_reduce-split: impossible: 1 GiB would take 740.0% of line rate");
    outcome.expect(1, "PASS all_reduce:");
    weft("busbw=900").expect(1, "FAIL all_reduce: impossible");
}

#[test]
fn tagged_labelled_and_old_output_is_judged_like_any_other() {
    let one = |changes: String| run("--ranks-per-host 1", &[("MOCK_WEFT", &changes)]);
    for form in ["tag=mpirun", "tag=prterun", "tag=srun", "root= wrong=5e-07"] {
        one(form.into()).expect(0, "90.0% of line rate").expect(0, "4 of 4 passed");
        one(format!("{form} wrong_in_place=2")).expect(1, "wrong values at 8 bytes");
    }
    one("root= wrong=5e-01 total=1".into()).expect(1, "wrong values");
    one("wrong=nan".into()).expect(1, "wrong values");
    one("small=nan".into()).expect(1, "no complete, checked results");
}

#[test]
fn a_rail_that_fails_is_not_hidden_by_failover() {
    weft("only=alltoall warning=yes").expect(1, "FAIL alltoall: a rail failed: NET/Weft rail 1");
}

#[test]
fn a_dry_run_of_every_part_prints_lines_that_a_shell_reads_back() {
    let value = "A=$(id);'x\"";
    let outcome =
        run(&format!("--only soak,collectives,abort,communicators --dry-run --env {value}"), &[]);
    outcome
        .expect(0, "MASTER_ADDR=a.invalid ")
        .expect(0, " communicators 32\n")
        .expect(0, " soak 60\n");
    assert!(outcome.calls.is_empty() && outcome.printed.lines().count() == 11);
    let line = format!("printf '%s\\n' {}", outcome.printed.lines().next().unwrap());
    let words = Command::new("sh").args(["-c", &line]).output().unwrap().stdout;
    assert!(String::from_utf8(words).unwrap().lines().any(|word| word == value));
}

#[test]
fn a_baseline_that_did_not_use_efa_is_no_baseline() {
    for changes in ["network=Socket time=9000", "provider=tcp time=9000"] {
        run(BASELINE, &[("MOCK_BASELINE", changes)]).expect(1, "nothing to compare with: not EFA");
    }
}

#[test]
fn weft_is_no_baseline_under_any_name() {
    for changes in ["network=Weft", "network=Weft alias=Libfabric"] {
        let outcome = run(&format!("{BASELINE} --ranks-per-host 1"), &[("MOCK_BASELINE", changes)]);
        outcome.expect(1, "baseline.so is Weft itself").expect(1, "0 of 4");
    }
}

#[test]
fn neither_plugin_runs_with_the_others_tuner_or_with_what_weft_has_published() {
    let calls = |variables| {
        let outcome = run(&format!("{BASELINE} --ranks-per-host 1"), variables);
        outcome.expect(0, "4 of 4 passed");
        [0, 1].map(|run| outcome.calls[run].clone())
    };
    let tuner = |call: &str| {
        let value = call.split(' ').find_map(|word| word.strip_prefix("NCCL_TUNER_PLUGIN="));
        value.unwrap().rsplit('/').next().unwrap().to_owned()
    };
    assert_eq!(calls(&[("NCCL_TUNER_PLUGIN", "ofi")]).map(|it| tuner(&it)), ["weft.so", "ofi"]);

    let after_weft_env = calls(&[
        ("NCCL_TUNER_PLUGIN", "libnccl-net-weft.so"),
        ("NCCL_GIN_PLUGIN", "/gin.so"),
        ("NCCL_BUFFSIZE", "8"),
        ("NCCL_PROTO", "LL"),
        ("WEFT_PUBLISHED", "NCCL_GIN_PLUGIN=/gin.so NCCL_BUFFSIZE=8 NCCL_PROTO=Simple"),
    ]);
    assert_eq!(after_weft_env.each_ref().map(|it| tuner(it)), ["weft.so", "baseline.so"]);
    for call in after_weft_env {
        let is_clean =
            ["NCCL_GIN", "BUFFSIZE", "PUBLISHED"].iter().all(|name| !call.contains(name));
        assert!(is_clean && call.contains("NCCL_PROTO=LL"), "{call}");
    }
}

#[test]
fn a_rehearsal_gives_each_rank_its_own_host_id_and_says_what_it_is() {
    let outcome = run_on(b"localhost\nlocalhost\n", "--one-gpu --max-bytes 4MiB", &[]);
    outcome.expect(0, "4 of 4 passed. This was a rehearsal");
    let ranks: Vec<_> = outcome.calls[0].split(" : ").collect();
    assert_eq!(ranks.len(), 2);
    for (rank, call) in ranks.iter().enumerate() {
        let id = format!("NCCL_HOSTID=rank{rank}");
        for words in [&id, "NCCL_TESTS_DEVICE=0", "NCCL_SOCKET_IFNAME=lo", "-e 4194304"] {
            assert!(call.contains(words), "no {words} in {call}");
        }
    }
}

#[test]
fn host_lists_are_read_as_people_save_them() {
    let utf16: Vec<u8> =
        "\u{feff}n01\r\nn02\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (hosts, slots) in [
        (&b"\xef\xbb\xbfn01\r\n\r\n  n02 \r\n"[..], 8),
        (&utf16, 8),
        (b"# caf\xe9\nn01 slots=4 # first\nn02\tSlots = 4 max_slots=8", 4),
        (b"n01:2,n02:2,", 2),
        (b"\"n01\"; \"N02\"", 8),
        (b"n01 n02\n", 8),
        (b"n[01-02]\n", 8),
        (b"n[01,02] slots=4\n", 4),
        (b"n01\rn02\r\x1a", 8),
        (b"n01\nn01\nn02\nn02\n", 2),
    ] {
        run_on(hosts, "--dry-run", &[]).expect(0, &format!("--host n01:{slots},n02:{slots} "));
    }
    run("--dry-run --hosts node-a,ip-10-0-0-1,private,server", &[]).expect(0, " -np 32 ");
    run("--dry-run --hosts nid[000101-000102]", &[]).expect(0, "--host nid000101:8,nid000102:8 ");
}

#[test]
fn a_bad_host_list_or_option_names_its_cause_and_launches_nothing() {
    for (hosts, options, cause) in [
        ("# none\n", "", "two hosts or more; found none"),
        ("n1\nn1\n", "", "two hosts or more; found n1"),
        ("n1 slots=8\nn2\n", "", "n1 has 8, n2 has 1"),
        ("n1 slots=0\nn2 slots=0\n", "", "not 0"),
        ("n1\nn2 slots=many\n", "", "line 2 ('n2 slots=many'): 'slots=many' is neither"),
        ("n1,8\nn2,8\n", "", "'8' is not a host name"),
        ("Hostname\nn1\nn2\n", "", "looks like a heading"),
        ("Our GPU cluster\nn1\nn2\n", "", "one host a line"),
        ("n[4-1]\n", "", "runs backwards"),
        ("n1,n2", "--hosts gone/hosts", "cannot read the host list"),
        ("n1,n2", "--one-gpu", "no other host"),
        ("n1,n2", "--nccl-tests gone", "no program all_reduce_perf"),
        ("n1,n2", "--plugin gone.so", "run make build"),
        ("n1,n2", "--launcher gone", "cannot find gone"),
        ("n1,n2", "--min-line-share 80", "0.8 or 80%"),
        ("n1,n2", "--min-bytes 2G", "above --max-bytes"),
    ] {
        assert!(run_on(hosts.as_bytes(), options, &[]).expect(2, cause).calls.is_empty());
    }
    let headings = "NODELIST NODE_ADDR HOSTNAMES NodeHost PrivateIpAddress PrivateDnsName \
        InstanceId INTERNAL-IP ip_addresses FQDN";
    for heading in headings.split(' ') {
        run_on(format!("{heading}\ngpu[1-2]\n").as_bytes(), "", &[]).expect(2, "like a heading");
    }
    let alike = "namenode\ninternal-node\nprivate-host\ndns-host\n";
    run_on(alike.as_bytes(), "--dry-run", &[])
        .expect(0, "namenode:8,internal-node:8,private-host:8");
    let padded = format!("n[{}1-2]", "0".repeat(70_000));
    run_on(padded.as_bytes(), "", &[]).expect(2, "longer than 255 bytes");
}
