//! A real Prometheus with the shipped rules, as they are, beside jobs that each have one fault.
//!
//! The rules take five minutes to fire, so these are trials, and `docs/reference/monitoring.md` says how to run
//! them. Jobs run on the simulator. The counters in sysfs are written by the trial, and so are the
//! snapshots that need a GPU.

use std::collections::BTreeSet;
use std::fs;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use weft_host::{MemoryKind, log};
use weft_status::{Board, GdaComm, Snapshot, unix_us};
use weft_tests::{KIB, Message, Slot, connect_locally, post, receive_all, send_all};

use super::exporter::{Exporter, Server, dashboard_queries, get, serve, shipped};
use super::*;

/// Longer than any rule needs.
const PERIOD: Duration = Duration::from_secs(345);
const TURN: Duration = Duration::from_secs(2);

struct Monitor {
    exporter: Exporter,
    address: String,
    _prometheus: Server,
}

impl Monitor {
    /// Returns once it has scraped the healthy host.
    fn start(pids: &[u32]) -> Self {
        let exporter = Exporter::start(pids, &[]);
        let (folder, target) = (exporter.root.path(), &exporter.address);
        let configuration = json!({
            "global": {"scrape_interval": "5s", "evaluation_interval": "5s"},
            "rule_files": [shipped("alerts.yml")],
            "scrape_configs": [{"job_name": "weft", "static_configs": [{"targets": [target]}]}],
        });
        fs::write(folder.join("prometheus.yml"), configuration.to_string()).unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let mut command = Command::new(env::var_os("PROMETHEUS").unwrap_or("prometheus".into()));
        command.args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--log.level=warn",
        ]);
        let prometheus =
            serve(command.arg(format!("--web.listen-address={address}")).current_dir(folder));
        let monitor = Self { exporter, address, _prometheus: prometheus };
        while monitor.query("weft_exporter_info").is_none_or(|found| found.is_empty()) {
            thread::sleep(TURN);
        }
        monitor
    }

    fn query(&self, query: &str) -> Option<Vec<Value>> {
        let query: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let body = get(&self.address, &format!("/api/v1/query?query={query}"))?;
        Some(items(&serde_json::from_str::<Value>(&body).unwrap()["data"]["result"]).to_vec())
    }

    /// Calls `turn` for the whole period, in which the `expected` alerts must fire, and no others.
    #[track_caller]
    fn assert_fires(&self, expected: &[&str], mut turn: impl FnMut(u64)) {
        let start = Instant::now();
        while start.elapsed() < PERIOD {
            turn(start.elapsed().as_secs());
            thread::sleep(TURN);
        }
        let fired = self.query(r#"max_over_time(ALERTS{alertstate="firing"}[1h])"#).unwrap();
        let names = fired.iter().map(|it| it["metric"]["alertname"].as_str().unwrap());
        assert_eq!(Vec::from_iter(BTreeSet::from_iter(names)), expected);
        log::take();
    }
}

fn on_p5(test: Test) -> Test {
    prepare(test).on("p5", MemoryKind::Host).allowing(2 * PERIOD)
}

/// Rank 0 sends under these `faults`, which begin once Prometheus has seen the healthy job.
fn with_traffic(
    faults: &str,
    timeout_ms: &str,
    expected: &[&str],
    check: impl Fn(&Monitor) + Sync,
) {
    let messages = Message::series([MIB; 2]);
    let test =
        on_p5(Test::pair()).env_of(1, "EFA_SIM_HOST", "1").env("EFA_SIM_TIMEOUT_MS", timeout_ms);
    test.connected(
        |rank, comm| {
            let monitor = Monitor::start(&[process::id()]);
            rank.network().inject(faults).unwrap();
            let mut turns = 0;
            monitor.assert_fires(expected, |seconds| {
                rank.announce(&turns.to_string(), b"more");
                send_all(&comm, &messages);
                monitor.exporter.set_counter("tx_bytes", seconds << 30);
                turns += 1;
            });
            check(&monitor);
            rank.announce(&turns.to_string(), &[]);
        },
        |rank, comm| {
            let mut turns = 0;
            loop {
                match rank.announcement(0, &turns.to_string()) {
                    None => thread::sleep(Duration::from_millis(20)),
                    Some(note) if note.is_empty() => return drop(log::take()),
                    Some(_) => {
                        receive_all(&comm, &messages);
                        turns += 1;
                    }
                }
            }
        },
    );
}

/// The host has no job, and `turn` does something to its first NIC.
fn with_hardware(expected: &str, turn: impl Fn(&Exporter, u64) + Sync) {
    on_p5(Test::solo()).run(|_| {
        let monitor = Monitor::start(&[]);
        monitor.assert_fires(&[expected], |seconds| turn(&monitor.exporter, seconds));
    });
}

/// This process posts that `snapshot` as its own.
fn with_snapshot(expected: &str, snapshot: Snapshot) {
    on_p5(Test::solo()).run(|_| {
        let (monitor, board) = (Monitor::start(&[process::id()]), Board::open().unwrap());
        let post =
            || board.post(&Snapshot { taken_unix_us: unix_us(), ..snapshot.clone() }).unwrap();
        let answer = || {
            board.take_request().then(post);
            thread::sleep(Duration::from_millis(50));
        };
        calling(answer, || monitor.assert_fires(&[expected], drop));
    });
}

#[test]
#[ignore = "it needs Prometheus, and six minutes"]
fn a_healthy_job_fires_nothing_and_fills_every_panel() {
    with_traffic("", "5000", &[], |monitor| {
        for query in dashboard_queries() {
            assert!(!monitor.query(&query).expect(&query).is_empty(), "{query}");
        }
        for query in ["sum(rate(weft_nic_sent_bytes_total[1m])) > 1e5", "count({job='weft'}) < 500"]
        {
            assert_eq!(monitor.query(query).unwrap().len(), 1, "{query}");
        }
    });
}

#[test]
#[ignore = "it needs Prometheus, and six minutes"]
fn a_rail_is_down() {
    with_traffic("nic 2 down", "500", &["WeftRailDown"], |_| {});
}

#[test]
#[ignore = "it needs Prometheus, and six minutes"]
fn a_rail_is_slow() {
    let faults = "nic 0 slow 30; nic 1 slow 30; nic 2 slow 1; nic 3 slow 30";
    with_traffic(faults, "5000", &["WeftRailSlow"], |_| {});
}

#[test]
#[ignore = "it needs Prometheus, and six minutes"]
fn a_receive_is_never_filled() {
    on_p5(Test::solo()).run(|rank| {
        let monitor = Monitor::start(&[process::id()]);
        let (_sender, receiver) = connect_locally(&rank.init(), 0);
        let slot = Slot::incoming(&receiver, Message::new(0, KIB));
        let mut request = post(|| receiver.irecv(&[slot.region()]));
        monitor.assert_fires(&["WeftJobStalled"], |_| _ = receiver.test(&mut request).unwrap());
    });
}

#[test]
#[ignore = "it needs Prometheus, and six minutes"]
fn a_job_fails_and_is_gone_before_the_next_sample() {
    on_p5(Test::solo()).run(|rank| {
        let monitor = Monitor::start(&[process::id()]);
        let context = rank.init();
        while monitor.query("weft_host_communicators > 0").unwrap().is_empty() {
            thread::sleep(TURN);
        }
        assert!(context.listen(99).is_err());
        drop(context);
        monitor.assert_fires(&["WeftJobFailed"], drop);
    });
}

#[test]
#[ignore = "it needs Prometheus, and six minutes"]
fn a_process_is_stopped() {
    on_p5(Test::pair()).run(|rank| {
        let (_ends, peer) = (connect_locally(&rank.init(), 0), pid_of_the_peer(rank));
        if rank.index == 0 {
            let (monitor, pid) = (Monitor::start(&[peer]), Pid::from_raw(peer as i32).unwrap());
            kill_process(pid, Signal::STOP).unwrap();
            monitor.assert_fires(&["WeftProcessUnresponsive"], drop);
            kill_process(pid, Signal::CONT).unwrap();
            rank.announce("over", &[]);
        }
        while rank.announcement(0, "over").is_none() {
            thread::sleep(TURN);
        }
    });
}

#[test]
#[ignore = "it needs Prometheus, and six minutes"]
fn a_process_hides() {
    on_p5(Test::solo()).env("WEFT_DISABLE_STATUS", "1").run(|rank| {
        let (monitor, _ends) = (Monitor::start(&[process::id()]), connect_locally(&rank.init(), 0));
        monitor.assert_fires(&["WeftProcessUnreadable"], drop);
    });
}

#[test]
#[ignore = "it needs Prometheus, and six minutes"]
fn signals_are_stuck() {
    with_snapshot(
        "WeftGinSignalsStuck",
        Snapshot { signal_wait_ms: Some(20_000), ..Snapshot::default() },
    );
}

#[test]
#[ignore = "it needs Prometheus, and six minutes"]
fn gpu_driven_gin_fails() {
    let gda = vec![GdaComm { errors: 1, ..GdaComm::default() }];
    with_snapshot("WeftGdaFailed", Snapshot { gda, ..Snapshot::default() });
}

#[test]
#[ignore = "it needs Prometheus, and six minutes"]
fn a_nic_is_down() {
    with_hardware("EfaNicDown", |it, _| fs::write(it.port().join("state"), "1: DOWN\n").unwrap());
}

#[test]
#[ignore = "it needs Prometheus, and six minutes"]
fn a_nic_drops_packets() {
    with_hardware("EfaNicDropping", |it, seconds| it.set_counter("rx_drops", 100 * seconds));
}

#[test]
#[ignore = "it needs Prometheus, and six minutes"]
fn a_nic_retransmits() {
    with_hardware("EfaNicRetransmitting", |it, seconds| {
        it.set_counter("tx_bytes", seconds << 30);
        it.set_counter("retrans_bytes", seconds << 26);
    });
}

#[test]
#[ignore = "it needs Prometheus, and six minutes"]
fn a_remote_nic_does_not_answer() {
    with_hardware("EfaRemoteUnresponsive", |it, _| it.set_counter("unresponsive_remote_events", 1));
}

#[test]
#[ignore = "it needs Prometheus, and six minutes"]
fn the_exporter_is_killed() {
    with_hardware("WeftExporterDown", |it, _| {
        kill_process(Pid::from_child(&it.server.0), Signal::KILL).unwrap();
    });
}

#[test]
#[ignore = "it needs Prometheus, and six minutes"]
fn a_read_of_a_counter_hangs() {
    with_hardware("WeftExporterStale", |it, _| {
        let pipe = it.port().join("pipe");
        rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RUSR).unwrap();
        fs::rename(pipe, it.port().join("hw_counters/rx_drops")).unwrap();
    });
}
