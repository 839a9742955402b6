//! The judging of the benchmarks' reports. Their figures here are made up.

/// Like the other tests of the command, these are run once.
mod command {
    use std::os::unix::fs::symlink;
    use std::path::Path;
    use std::process::{Command, Output};
    use std::{env, fs};

    use serde_json::{Value, json};
    use tempfile::TempDir;
    use weft_tests::artifacts;

    use crate::{assert_contains, stdout};

    const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts");
    /// Stand-ins for the rigs' scripts, the GPU and PyTorch.
    const STAND_INS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/targets");

    #[track_caller]
    fn complaint(output: Output) -> String {
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    }

    fn words(text: &str) -> String {
        text.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_gate_fails_on_a_rise_of_three_percent_and_on_a_case_without_a_figure() {
        let folder = tempfile::tempdir().unwrap();
        let gate = |flags: &[&str], bytes: u32, own: u32| {
            let cases = json!([{"buffers": "host", "bytes": bytes, "results": [{"own": own}]}]);
            let report = json!({"cases": cases, "patterns": []});
            fs::write(folder.path().join("device-p5.json"), report.to_string()).unwrap();
            let mut command = Command::new("python3");
            command.arg("-B").arg(format!("{SCRIPTS}/instruction_gate.py")).args(flags);
            command.args(["--compiler=any", "figures.json", "device-p5.json"]);
            command.current_dir(&folder).output().unwrap()
        };

        stdout(gate(&["--rewrite"], 8, 1000));
        assert_contains(&stdout(gate(&[], 8, 1029)), "+2.9%");
        assert_contains(&stdout(gate(&[], 8, 900)), "A count has fallen");
        assert_contains(&complaint(gate(&[], 8, 1030)), "host, 8 B has risen by 3.0%");
        assert_contains(&complaint(gate(&[], 16, 1000)), "host, 16 B has no figure");
        stdout(gate(&["--rewrite"], 8, 1030));
        assert_contains(&stdout(gate(&[], 8, 1030)), "+0.0%");
    }

    /// `weft bench targets` with one peer, in a folder where every benchmark prints `report`.
    fn targets(section: &str, report: &Value) -> (Command, TempDir) {
        let folder = tempfile::tempdir().unwrap();
        let link = |to: &Path, name| symlink(to, folder.path().join(name)).unwrap();
        fs::write(folder.path().join("report.json"), report.to_string()).unwrap();
        for name in ["on-device", "with-peer"] {
            link(&Path::new(STAND_INS).join("rig"), name);
        }
        for name in ["valgrind", "nvidia-smi"] {
            link(Path::new("/bin/true"), name);
        }
        let mut command = Command::new(artifacts::weft());
        command.args(["bench", "targets", section, "--scripts=.", "--out=out"]);
        command.arg("--peer=ofi=/dev/null").arg("--plugin").arg(artifacts::library());
        command.env("PATH", format!("{}:{}", folder.path().display(), env::var("PATH").unwrap()));
        command
            .current_dir(&folder)
            .env("PYTHONPATH", STAND_INS)
            .env("PYTHONDONTWRITEBYTECODE", "1");
        (command, folder)
    }

    #[test]
    fn a_missed_target_is_shown_with_its_figure_and_is_no_failure() {
        let calls = json!({"isend": 1, "irecv": 1, "test": 2});
        let figure = |name: &str, total: u32| {
            json!({"name": name, "total": total, "own": 0, "own_object": 0, "libfabric": total,
                "excluded": {}, "libfabric_calls": {}, "calls": calls, "idle_calls": calls})
        };
        let case = |bytes: u32, total: u32| {
            let results = [figure("weft", total), figure("ofi", 1000)];
            json!({"pattern": "single", "buffers": "gpu", "bytes": bytes, "results": results})
        };
        let report = json!({"profile": "p5", "rig": "", "window": 1, "messages": 1, "notes": [],
            "contestants": [], "cases": [case(8, 604), case(1 << 20, 610)], "patterns": []});
        let (mut command, folder) = targets("device", &report);

        let table = stdout(command.output().unwrap());

        assert_contains(&words(&table), "8 B 604 ofi 1000 0.60x 0.6x met");
        assert_contains(&words(&table), "1 MiB 610 ofi 1000 0.61x 0.6x MISSED");
        // The section runs as two machines.
        assert_contains(&table, "Targets: 2 met, 2 missed");
        let kept = |name| fs::read_to_string(folder.path().join("out").join(name)).unwrap();
        assert_eq!(kept("targets.txt"), table);
        assert_eq!(kept("device-p5en.json"), report.to_string());
        assert_contains(&kept("targets.svg"), "0.61x ofi, missed");
    }

    #[test]
    fn a_dropped_contestant_is_a_failure_unless_it_is_the_peer_that_ran_as_rxm() {
        let run = |dropped: &[&str]| {
            let contestants = ["weft", "ofi", "rxm"].map(|name| {
                json!({"name": name, "env": {}, "failure": dropped.contains(&name).then_some("hung")})
            });
            let means = [json!({"name": "weft", "us": 10}), json!({"name": "rxm", "us": 25})];
            let report = json!({"nccl_version": "", "stand_in": false, "rounds": 1,
                "contestants": contestants, "sizes": [], "geometric_means": means});
            let (mut command, _folder) = targets("nccl", &report);
            command.env("RIG_STATUS", "1").output().unwrap()
        };
        let table = stdout(run(&["ofi"]));
        assert_contains(&words(&table), "geometric mean 10.0 µs rxm 25.0 µs 0.40x 0.5x met");
        assert_contains(
            &table,
            "Could not run ofi on plain tcp, in nccl, though it ran as rxm: hung",
        );
        for dropped in [&["weft"][..], &["rxm"], &["ofi", "rxm"]] {
            assert_contains(&complaint(run(dropped)), "these failed: nccl");
        }
    }

    #[test]
    fn the_footprint_is_that_of_a_rank_on_each_network() {
        let (mut command, _folder) = targets("footprint", &Value::Null);
        let table = words(&stdout(command.arg("--env=weft:THREADS=3").output().unwrap()));
        assert_contains(&table, "threads, 37 groups 4.00 socket 1.00 4.00x 1.25x MISSED");
        assert_contains(&table, "resident memory, after destroying 36");

        let complaint = complaint(command.arg("--env=NCCL_NET=Socket").output().unwrap());
        assert_contains(&complaint, "PyTorch on Weft: NCCL's log says that NET/Socket carried");
    }
}
