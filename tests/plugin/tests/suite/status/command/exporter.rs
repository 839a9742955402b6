//! `weft exporter`, and the files that come with it.

use std::net::TcpStream;
use std::path::Path;
use std::time::Duration;

use weft_host::MemoryKind;

use super::*;
use crate::status::exporter::{Exporter, dashboard_queries, exchange, shipped};

fn series(metrics: &str) -> usize {
    metrics.lines().filter(|line| !line.starts_with('#')).count()
}

fn await_line(exporter: &Exporter, line: &str) -> String {
    until(|| {
        thread::sleep(Duration::from_millis(20));
        Some(exporter.scrape()).filter(|metrics| metrics.lines().any(|it| it == line))
    })
}

#[test]
fn a_p5_has_under_500_series_whatever_runs_and_its_counts_outlast_the_process() {
    look_for_promtool();
    prepare(Test::pair()).on("p5", MemoryKind::Host).run(|rank| {
        let (job, messages) = (pid_of_the_peer(rank), Message::series([MIB; 2]));
        if rank.index == 1 {
            rank.barrier();
            let ends =
                Vec::from_iter((0..37).map(|group| connect_locally(&rank.init(), group % 8)));
            rank.barrier();
            rank.barrier();
            // It closes nothing, and is gone before the exporter can ask again.
            let (sender, receiver) = &ends[0];
            thread::scope(|scope| {
                scope.spawn(|| send_all(sender, &messages));
                receive_all(receiver, &messages);
            });
            return std::mem::forget(ends);
        }
        let exporter = Exporter::start(&[job], &["--interval=0.3"]);
        let before = exporter.scrape();
        rank.barrier();
        rank.barrier();
        let during = await_line(&exporter, "weft_host_communicators 37");
        rank.barrier();
        let after = await_line(&exporter, r#"weft_host_processes{state="running"} 0"#);
        for way in ["sent", "received"] {
            let by_nic = values(&after, &format!("weft_nic_{way}_bytes_total"), "");
            assert_eq!(
                (by_nic.len(), by_nic.iter().sum::<f64>()),
                (32, (2 * MIB) as f64),
                "{after}"
            );
        }
        assert_eq!([series(&during), series(&after)], [series(&before); 2]);
        // Prometheus adds five of its own.
        assert!(series(&before) + 5 < 500, "{} series", series(&before));
        check_metrics(&during);

        let rules =
            fs::read_to_string(shipped("alerts.yml")).unwrap() + &dashboard_queries().join(" ");
        let words = rules.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
        for name in words.filter(|word| word.starts_with("weft_")) {
            assert_contains(&before, &format!("# TYPE {name} "));
        }
    });
}

#[test]
fn hardware_counters_are_followed_and_a_nic_that_vanishes_is_down() {
    prepare(Test::solo()).run(|_| {
        let exporter = Exporter::start(&[], &["--interval=0.1", "--all-counters"]);
        let nic = exporter.nic().file_name().unwrap().to_str().unwrap().to_owned();
        fs::write(exporter.port().join("hw_counters/tx_bytes"), "no number").unwrap();
        exporter.set_counter("odd name", 1);
        exporter.set_counter("rdma_write_wr_err", 7);
        let metrics =
            await_line(&exporter, &format!(r#"weft_efa_rdma_write_wr_err_total{{nic="{nic}"}} 7"#));
        assert!(!metrics.contains("lifespan") && !metrics.contains("odd"), "{metrics}");
        assert_eq!(values(&metrics, "weft_efa_tx_bytes_total", "").len(), 31);
        assert_eq!(values(&metrics, "weft_efa_up", ""), [1.0; 32]);
        fs::remove_file(exporter.nic()).unwrap();
        await_line(&exporter, &format!(r#"weft_efa_up{{nic="{nic}"}} 0"#));
        assert_contains(&exporter.scrape(), "\nweft_efa_missing_nics 0\n");
    });
}

#[test]
fn a_nic_that_was_gone_before_the_exporter_started_is_missing() {
    prepare(Test::solo()).run(|_| {
        // Each case has the instance type, whether the NIC has left the PCI bus or has only lost its
        // driver, an option, and the answer.
        for (instance_type, is_off_the_bus, option, missing) in [
            ("p5.48xlarge", true, "--interval=5", 1.0),
            ("p5.48xlarge", true, "--nics=31", 0.0),
            ("other.metal", false, "--interval=5", 1.0),
            ("other.metal", true, "--interval=5", 0.0),
        ] {
            let lose_a_nic = |sysfs: &Path| {
                let nics = fs::read_dir(sysfs.join("class/infiniband")).unwrap();
                let nic = nics.map(|it| it.unwrap().path()).next().unwrap();
                let function = nic.join("device").canonicalize().unwrap();
                fs::remove_file(nic).unwrap();
                if is_off_the_bus {
                    let address = function.file_name().unwrap();
                    fs::remove_file(sysfs.join("bus/pci/devices").join(address)).unwrap();
                }
                fs::write(sysfs.join("devices/virtual/dmi/id/product_name"), instance_type)
                    .unwrap();
            };
            let metrics = Exporter::start_after(lose_a_nic, &[], &[option]).scrape();
            assert_contains(&metrics, &format!("\nweft_efa_missing_nics {missing}\n"));
        }
    });
}

#[test]
fn bad_requests_and_silent_clients_keep_nobody_waiting_and_bad_options_say_why() {
    prepare(Test::solo()).run(|_| {
        let exporter = Exporter::start(&[], &[]);
        let _silent =
            Vec::from_iter((0..20).map(|_| TcpStream::connect(&exporter.address).unwrap()));
        let endless = format!("GET /metrics HTTP/1.1\r\nA: {}\r\n\r\n", "a".repeat(MIB));
        assert!(!exchange(&exporter.address, &endless).is_ok_and(|it| it.contains("weft_")));
        for (request, status) in [
            ("GET /other HTTP/1.1", "404"),
            ("POST /metrics HTTP/1.1", "405"),
            ("nonsense", "400"),
            ("GET /metrics?a=b HTTP/1.1", "200"),
        ] {
            let response = exchange(&exporter.address, &format!("{request}\r\n\r\n")).unwrap();
            assert!(response.starts_with(&format!("HTTP/1.1 {status} ")), "{response}");
        }

        let command = |flag: &str| {
            let mut command = Command::new(weft_status().get_program());
            command.args(["exporter", flag]);
            command
        };
        assert_contains(&stdout(command("--help").output().unwrap()), "[default: 127.0.0.1:19464]");
        assert_contains(&complaint(&mut command("--listen=19464")), "give a host and a port");
        assert_contains(
            &complaint(&mut command(&format!("--listen={}", exporter.address))),
            "cannot listen on",
        );
        assert_contains(
            &complaint(command("--listen=127.0.0.1:0").arg("--sysfs=/no/sys")),
            "cannot list /no/sys",
        );
    });
}

#[test]
fn each_alert_fires_on_the_series_of_its_fault_and_on_no_others() {
    let cases = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/status/alerts.test.yml");
    match promtool().args(["test", "rules", cases]).output() {
        Ok(output) => assert!(output.status.success(), "{output:#?}"),
        Err(_) => say_skipped("the test of the alert rules", "promtool"),
    }
}
