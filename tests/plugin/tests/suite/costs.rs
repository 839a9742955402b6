//! `weft bench instructions`, `trips` and `nccl`, and the script that they run a peer under.

/// These tests set up their own rigs, so like the other tests of the command they are run once.
mod command {
    use std::fs;
    use std::process::{Command, Output};

    use serde_json::{Value, json};
    use weft_tests::{artifacts, say_skipped};

    use crate::assert_contains;

    const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts");

    /// `scripts/with-peer`, on the simulated `profile` or else on tcp.
    fn with_peer(profile: Option<&str>) -> Command {
        let mut command = Command::new("env");
        command.args(["-u", "EFA_SIM_PROFILE", "EFA_SIM_REAL_GPU=0"]);
        command.args(profile.into_iter().flat_map(|it| [format!("{SCRIPTS}/on-sim"), it.into()]));
        command.arg(format!("{SCRIPTS}/with-peer"));
        command
    }

    /// `scripts/on-device`, with the stand-in driver and any libfabric.
    fn on_device(profile: &str) -> Command {
        let mut command = Command::new(format!("{SCRIPTS}/on-device"));
        command.arg(profile).env("EFA_SIM_REAL_GPU", "0");
        command.env("WEFT_DISABLE_GDR_REQUIRED_CHECK", "1");
        command
    }

    /// Adds `weft bench SUBCOMMAND`, with Weft under test and as each of `peers`.
    fn bench(mut command: Command, subcommand: &str, peers: &[&str]) -> Command {
        command.arg(artifacts::weft()).args(["bench", subcommand, "--json", "--rounds=1"]);
        command.arg("--plugin").arg(artifacts::library());
        command
            .args(peers.iter().map(|it| format!("--peer={it}={}", artifacts::library().display())));
        command
    }

    #[track_caller]
    fn report(output: &Output, code: i32) -> Value {
        assert_eq!(output.status.code(), Some(code), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    #[track_caller]
    fn number(value: &Value) -> f64 {
        value.as_f64().unwrap()
    }

    #[test]
    fn a_peer_reads_the_simulated_machine_where_sysfs_is() {
        let mut command = with_peer(Some("p5"));
        command.args(["sed", "-n", "p", "/sys/devices/virtual/dmi/id/product_name"]);
        command.arg("/sys/class/infiniband/rdmap79s0/ports/1/rate");
        assert_eq!(command.output().unwrap().stdout, b"p5.48xlarge\n100 Gb/sec\n");
    }

    #[test]
    fn instructions_are_the_plugins_own_and_follow_its_work() {
        if Command::new("valgrind").arg("--version").output().is_err() {
            return say_skipped("counting instructions", "valgrind");
        }
        let kept = tempfile::tempdir().unwrap();
        let mut command = bench(with_peer(Some("p5en")), "instructions", &["narrow"]);
        command.args([
            "--sizes=1M",
            "--buffers=host",
            "--env=narrow:WEFT_RAILS=1",
            "--timeout=120",
        ]);
        let report = report(&command.arg("--keep").arg(kept.path()).output().unwrap(), 0);

        let [message, idle] = [0, 1].map(|case| &report["cases"][case]["results"]);
        let [wide, narrow] = [0, 1].map(|column| number(&message[column]["own"]));
        assert!(wide > narrow, "a second stripe cost nothing: {message}");
        assert!((number(&message[1]["ratio"]) * narrow / wide - 1.0).abs() < 1e-9);
        assert!(number(&idle[0]["own"]) * 2.0 < narrow, "{idle}");
        assert!(number(&message[0]["own_object"]) <= wide);
        // The simulator copies the message twice, at no more than 32 bytes an instruction.
        assert!(number(&message[0]["excluded"]["libefa_sim_fi.so"]) > 65_536.0, "{message}");
        // One test for each end, and one that lets the receive be heard of.
        assert!(number(&message[0]["calls"]["test"]) < 3.5, "waiting was counted: {message}");
        let profile = fs::read_to_string(kept.path().join("narrow-idle.callgrind")).unwrap();
        assert_contains(&profile, "weft_protocol");
    }

    /// Without the fast mode's standstill, a poll would find its completion sooner or later.
    #[test]
    fn no_waiting_is_counted_on_the_real_provider() {
        if Command::new("valgrind").arg("--version").output().is_err() {
            return say_skipped("counting instructions", "valgrind");
        }
        let mut command = bench(on_device("p5en"), "instructions", &[]);
        command.args(["--sizes=128KiB", "--buffers=host", "--patterns=single"]);
        let message = &report(&command.output().unwrap(), 0)["cases"][0]["results"][0];
        assert_eq!([&message["calls"]["isend"], &message["calls"]["irecv"]], [1.0; 2]);
        // One test for each end, and at most one that lets the receive be heard of.
        assert!((2.0..=3.0).contains(&number(&message["calls"]["test"])), "{message}");
        let mut files = message["excluded"].as_object().unwrap().iter();
        let (_, beneath) = files.find(|(file, _)| file.starts_with("libfabric.so")).unwrap();
        let [own, libfabric, total] = ["own", "libfabric", "total"].map(|it| number(&message[it]));
        assert!((libfabric / number(beneath) - 1.0).abs() < 0.01, "{message}");
        assert!((own + libfabric - total).abs() < 1e-6, "{message}");
    }

    #[test]
    fn nccls_loop_pays_for_the_turns_that_a_trip_takes() {
        if Command::new("valgrind").arg("--version").output().is_err() {
            return say_skipped("counting instructions", "valgrind");
        }
        let mut command = bench(on_device("p5en"), "instructions", &[]);
        command.args(["--sizes=128KiB", "--buffers=host", "--patterns=all-to-all"]);
        let report = report(&command.args(["--fan-out=2", "--trip-turns=10"]).output().unwrap(), 0);

        let section = &report["patterns"][0];
        assert_eq!((&section["pattern"], &section["messages"]), (&json!("all-to-all"), &json!(2)));
        let figure = &section["cases"][0]["results"][0];
        let [calls, idle] = ["calls", "idle_calls"]
            .map(|kind| ["isend", "irecv", "test"].map(|call| number(&figure[kind][call])));
        // The peers' calls are left out, and every message is sent, received and seen done twice.
        assert_eq!([0, 1, 2].map(|call| calls[call] - idle[call]), [1.0, 1.0, 2.0], "{figure}");
        // The send waits one trip for its grant and two for its end, and the receive two in all.
        assert!((8.0..=11.0).contains(&idle[0]) && (36.0..=42.0).contains(&idle[2]), "{figure}");
    }

    #[test]
    fn the_floor_is_below_a_plugin_and_a_put_is_set_against_a_message() {
        if Command::new("valgrind").arg("--version").output().is_err() {
            return say_skipped("counting instructions", "valgrind");
        }
        let mut command = bench(on_device("p5en"), "instructions", &[]);
        command.args(["--sizes=8", "--buffers=host", "--patterns=gin,floor"]);
        let output = command.output().unwrap();
        if String::from_utf8_lossy(&output.stderr).contains("this needs efa-direct") {
            return say_skipped("libfabric's floor", "a libfabric with efa-direct");
        }
        let report = report(&output, 0);

        let message = &report["cases"][0]["results"][0];
        let floor = ["empty_read", "write", "mailbox_message", "message"];
        let floor = floor.map(|errand| number(&report["floor"][errand]));
        assert!(floor[0] > 0.0 && floor.is_sorted_by(|less, more| less < more), "{floor:?}");
        assert!(floor[1] < number(&message["libfabric"]), "{floor:?} {message}");

        let put = &report["patterns"][0]["cases"][0]["results"][0];
        assert_eq!(
            (&put["calls"]["iput_signal"], &put["calls"]["isend"]),
            (&json!(1.0), &json!(0.0))
        );
        assert!(number(&put["libfabric"]) > floor[1], "{floor:?} {put}");
        let ratio = number(&put["total"]) / number(&message["total"]);
        assert!((number(&put["over_message"]) / ratio - 1.0).abs() < 1e-9, "{put}");
    }

    #[test]
    fn a_late_receive_costs_a_trip_and_each_stripe_a_doorbell() {
        let mut command = bench(on_device("p5"), "trips", &["narrow"]);
        command.args(["--sizes=1M", "--buffers=host", "--env=narrow:WEFT_RAILS=1"]);
        let results = &report(&command.output().unwrap(), 0)["cases"][0]["results"];

        let [wide, narrow] = [0, 1].map(|column| &results[column]);
        for figures in [wide, narrow] {
            let trips = ["ahead", "together"].map(|when| number(&figures[when]["trips"]));
            assert_eq!(trips, [1.0, 2.0], "{figures}");
        }
        // A grant, and a write on each rail.
        let of_both = |field| [wide, narrow].map(|it| number(&it["ahead"][field]));
        let [doorbells, receive_doorbells] = ["doorbells", "receive_doorbells"].map(of_both);
        assert_eq!(of_both("operations"), [5.0, 2.0]);
        assert_eq!([0, 1].map(|it| doorbells[it] - receive_doorbells[it]), [5.0, 2.0]);
    }

    #[test]
    fn instructions_are_not_counted_off_the_simulator() {
        let output =
            bench(Command::new("env"), "instructions", &[]).env_remove("EFA_SIM_DIR").output();
        assert_contains(&String::from_utf8_lossy(&output.unwrap().stderr), "scripts/on-sim");
    }

    /// `weft bench nccl` on the stand-ins, with a peer for each of the stand-in NCCL's `faults`.
    fn bench_nccl(faults: &[&str]) -> Command {
        let nccl = artifacts::build(&["--package=weft-fake-nccl"], "libfake_nccl.so");
        let mut command = bench(with_peer(None), "nccl", faults);
        command.args(faults.iter().map(|it| format!("--env={it}:FAKE_NCCL_FAULT={it}")));
        command.arg("--nccl").arg(nccl);
        command
    }

    #[test]
    fn nccl_ratios_are_against_the_faster_socket_and_each_peer() {
        let folder = tempfile::tempdir().unwrap();
        let plot = folder.path().join("plot.svg");
        let mut command = bench_nccl(&["none"]);

        let report =
            report(&command.arg("--sizes=8,4100").arg("--svg").arg(&plot).output().unwrap(), 0);

        let contestants = report["contestants"].as_array().unwrap().iter();
        let networks: Vec<_> = contestants.map(|it| it["network"].clone()).collect();
        assert_eq!(
            (networks, &report["stand_in"]),
            (["Weft", "Weft", "Socket", "Socket"].map(Value::from).into(), &json!(true))
        );
        let mut product = 1.0;
        for size in report["sizes"].as_array().unwrap() {
            let results = &size["results"];
            let [weft, peer, plain, threaded] =
                [0, 1, 2, 3].map(|i| number(&results[i]["median_us"]));
            let over_socket = number(&results[0]["over_socket"]["median"]);
            assert!((over_socket * plain.min(threaded) / weft - 1.0).abs() < 1e-9, "{size}");
            product *= weft / peer;
        }
        let mean = number(&report["geometric_means"][1]["ratio"]);
        assert!((mean / f64::sqrt(product) - 1.0).abs() < 1e-9, "{report}");
        assert_contains(&fs::read_to_string(plot).unwrap(), "socket-4x1");
    }

    #[test]
    fn nccl_drops_a_contestant_that_goes_wrong_and_times_the_others() {
        let cases = [
            ("hang", "at 8 B: no progress for 3 s"),
            ("crash", "at 8 B: the process died"),
            ("stale", "rank 1: an all-reduce of 8 B gave 2 wrong values of 2"),
            ("fallback", "NET/Socket carried it instead"),
        ];
        let mut command = bench_nccl(&cases.map(|(fault, _)| fault));
        let report = report(&command.args(["--sizes=8", "--timeout=3"]).output().unwrap(), 1);
        for (index, (_, reason)) in cases.into_iter().enumerate() {
            let failure = report["contestants"][index + 1]["failure"].as_str().unwrap();
            assert_contains(failure, reason);
            assert_contains(failure, "[send] via NET/");
        }
        let results = report["sizes"][0]["results"].as_array().unwrap();
        let names: Vec<_> = results.iter().map(|it| it["name"].as_str().unwrap()).collect();
        assert_eq!(names, ["weft", "socket", "socket-4x1"]);
    }
}
