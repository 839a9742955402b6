//! The scripts that judge the benchmarks' reports. Their figures here are made up.

/// Like the other tests of the command, these are run once.
mod command {
    use std::fs;
    use std::path::Path;
    use std::process::{Command, Output};

    use serde_json::{Value, json};

    use crate::{assert_contains, stdout};

    const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts");

    /// Runs `script` in `folder`, on a report of the emulated p5 that has these `cases`.
    fn judge(script: &str, arguments: &[&str], folder: &Path, cases: Value) -> Output {
        let report = json!({"profile": "p5", "cases": cases, "patterns": [], "floor": null});
        fs::write(folder.join("device-p5.json"), report.to_string()).unwrap();
        let mut command = Command::new("python3");
        command.arg("-B").arg(format!("{SCRIPTS}/{script}")).args(arguments);
        command.arg("device-p5.json").current_dir(folder).output().unwrap()
    }

    #[test]
    fn the_gate_fails_on_a_rise_of_three_percent_and_on_a_case_without_a_figure() {
        let folder = tempfile::tempdir().unwrap();
        let gate = |flags: &[&str], bytes: u32, own: u32| {
            let cases = json!([{"buffers": "host", "bytes": bytes, "results": [{"own": own}]}]);
            let arguments = [flags, &["--compiler=any", "figures.json"]].concat();
            judge("instruction_gate.py", &arguments, folder.path(), cases)
        };
        let complaint = |output: Output| {
            assert_eq!(output.status.code(), Some(1));
            String::from_utf8(output.stderr).unwrap()
        };

        stdout(gate(&["--rewrite"], 8, 1000));
        assert_contains(&stdout(gate(&[], 8, 1029)), "+2.9%");
        assert_contains(&stdout(gate(&[], 8, 900)), "A count has fallen");
        assert_contains(&complaint(gate(&[], 8, 1030)), "host, 8 B has risen by 3.0%");
        assert_contains(&complaint(gate(&[], 16, 1000)), "host, 16 B has no figure");
        stdout(gate(&["--rewrite"], 8, 1030));
        assert_contains(&stdout(gate(&[], 8, 1030)), "+0.0%");
    }

    #[test]
    fn a_missed_target_is_shown_with_its_figure_and_is_no_failure() {
        let folder = tempfile::tempdir().unwrap();
        let case = |bytes: u32, total: u32| {
            let results = json!([{"name": "weft", "total": total}, {"name": "ofi", "total": 1000}]);
            json!({"buffers": "gpu", "bytes": bytes, "results": results})
        };
        let cases = json!([case(8, 600), case(1 << 20, 610)]);

        let table = stdout(judge("bench_targets.py", &["--svg=plot.svg"], folder.path(), cases));

        let words = table.split_whitespace().collect::<Vec<_>>().join(" ");
        assert_contains(&words, "8 B 600 ofi 1000 0.60x 0.6x met");
        assert_contains(&words, "1 MiB 610 ofi 1000 0.61x 0.6x MISSED");
        assert_contains(&words, "Targets: 1 met, 1 missed");
        let plot = fs::read_to_string(folder.path().join("plot.svg")).unwrap();
        assert_contains(&plot, "0.61x ofi, missed");
    }
}
