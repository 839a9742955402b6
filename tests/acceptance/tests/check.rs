//! Runs `weft check` on simulated hosts. Its reasoning has unit tests, against a model.
//!
//! The ignored tests take minutes: `cargo test --workspace --test check -- --ignored --nocapture`.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use serde_json::Value;
use weft_tests::artifacts;

/// Each NIC's rate in MB/s, low enough that the timer sets it and not the load on this machine.
const RATE: u32 = 10;

/// The folder that holds `weft`, the plugin and the rigs.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| artifacts::build(&["--workspace"], ""));

/// Clusters that share two cores would only slow each other.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

fn script(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts").join(name)
}

/// A command that has nothing of the caller's but its path and its libfabric.
fn bare(program: impl AsRef<Path>) -> Command {
    let kept = ["PATH", "WEFT_LIBFABRIC", "LIBFABRIC_2", "CARGO_TARGET_DIR"];
    let mut command = Command::new(program.as_ref());
    command.env_clear().envs(env::vars().filter(|(name, _)| kept.contains(&name.as_str())));
    command.env("NCCL_CONF_FILE", "/dev/null").env("EFA_SIM_REAL_GPU", "0");
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[derive(Clone, Copy)]
enum Fault {
    NicDown,
    HalfSpeed,
    Corrupts,
    CutOff,
    NicMissing,
    OtherSettings,
}

impl Fault {
    const ALL: [Self; 6] = [
        Self::NicDown,
        Self::HalfSpeed,
        Self::Corrupts,
        Self::CutOff,
        Self::NicMissing,
        Self::OtherSettings,
    ];

    fn id(self) -> &'static str {
        ["nic-down", "nic-slow", "nic-corrupts", "host-cut-off", "nic-missing", "setting-differs"]
            [self as usize]
    }
}

#[derive(Clone, Copy)]
struct Cluster {
    rig: &'static str,
    profile: &'static str,
    hosts: usize,
    /// Without one, the NICs are as fast as the cores allow, and as uneven.
    rate: Option<u32>,
}

const SIMULATED: Cluster = Cluster { rig: "on-sim", profile: "p4d", hosts: 16, rate: Some(RATE) };

impl Cluster {
    fn nics(self) -> usize {
        match self.profile {
            "p5" => 32,
            "p4d" => 4,
            _ => 1,
        }
    }

    /// Each fault comes with its host. That of a NIC strikes the last one.
    fn command(self, faults: &[(usize, Fault)]) -> Command {
        let mut command = bare(script(self.rig));
        command.arg("--prebuilt").arg(&*BUILT).arg(self.profile).arg(script("as-hosts"));
        command.arg(self.hosts.to_string()).arg(BUILT.join("weft")).args(["check", "--json"]);
        let (mut lines, nic) = (Vec::new(), self.nics() - 1);
        if let Some(rate) = self.rate {
            for host in 0..self.hosts {
                lines.extend((0..=nic).map(|nic| format!("host {host} nic {nic} slow {rate}")));
            }
        }
        for &(host, fault) in faults {
            let mut set = |variable: String| _ = command.env(format!("HOST_{host}"), variable);
            match fault {
                Fault::NicDown => lines.push(format!("host {host} nic {nic} down")),
                Fault::HalfSpeed => {
                    lines.push(format!("host {host} nic {nic} slow {}", self.rate.unwrap() / 2));
                }
                Fault::Corrupts => lines.push(format!("host {host} nic {nic} corrupt 1024")),
                Fault::CutOff => lines.push(format!("host {host} unreachable")),
                Fault::NicMissing => set(format!("EFA_SIM_NICS=0-{}", nic - 1)),
                Fault::OtherSettings => set("WEFT_MIN_STRIPE_SIZE=1M".into()),
            }
        }
        command.env("EFA_SIM_FAULTS", lines.join(";"));
        command
    }

    /// Checks that these faults are found, and nothing else. They are in the order of their hosts.
    #[track_caller]
    fn expect(self, faults: &[(usize, Fault)]) -> Value {
        let report = report(&self.command(faults).output().unwrap());
        let expected = faults.iter().map(|(host, fault)| format!("{} host{host}", fault.id()));
        assert_eq!(errors(&report), Vec::from_iter(expected), "{:#}", report["findings"]);
        let hosts: Vec<_> = faults.iter().map(|(host, _)| format!("host{host}")).collect();
        assert_eq!(report["exclude"], Value::from(hosts));

        let sound = (0..self.hosts).find(|host| faults.iter().all(|fault| fault.0 != *host));
        let nics = report["hosts"][sound.unwrap()]["nics"].as_array().unwrap();
        assert!(nics.len() == self.nics() && nics.iter().all(|nic| nic["status"] == "ok"));
        // The rigs number NICs in the order of their buses, which need not be that of the rails.
        let names = nics.iter().map(|nic| nic["name"].as_str().unwrap());
        let last = names.max_by_key(|name| (name.len(), *name)).unwrap();
        for finding in report["findings"].as_array().unwrap() {
            if finding["id"].as_str().unwrap().starts_with("nic-") {
                assert_eq!(finding["nics"], Value::from([last]));
            }
        }
        report
    }
}

#[track_caller]
fn report(output: &Output) -> Value {
    let stderr = String::from_utf8_lossy(&output.stderr);
    let report: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{stderr}"));
    assert_eq!(output.status.code(), Some((report["ok"] != true).into()), "{stderr}");
    report
}

/// Each as its id and its hosts. The manual has to know that id.
fn errors(report: &Value) -> Vec<String> {
    let findings = report["findings"].as_array().unwrap().iter();
    let describe = |finding: &Value| {
        let id = finding["id"].as_str().unwrap();
        assert!(
            include_str!("../../../docs/reference/check.md").contains(&format!("`{id}`")),
            "{finding}"
        );
        let hosts = finding["hosts"].as_array().unwrap().iter().map(|host| host.as_str().unwrap());
        format!("{id} {}", Vec::from_iter(hosts).join(","))
    };
    findings.filter(|finding| finding["severity"] == "error").map(describe).collect()
}

#[test]
fn six_faults_at_once_are_each_named_on_sixteen_simulated_hosts() {
    let _turn = take_turn();
    let report =
        SIMULATED.expect(&Vec::from_iter([0, 1, 6, 7, 12, 15].into_iter().zip(Fault::ALL)));
    assert!(report["hosts"][2]["nics"].as_array().unwrap().iter().all(|nic| nic["gpu"].is_u64()));
}

#[test]
fn the_real_provider_shows_a_slow_nic_and_a_host_that_is_cut_off() {
    let _turn = take_turn();
    let cluster = Cluster { rig: "on-device", hosts: 4, ..SIMULATED };
    cluster.expect(&[(1, Fault::HalfSpeed), (3, Fault::CutOff)]);
}

/// Ranks on tcp over loopback, which meet at `MASTER_ADDR`.
struct OnTcp {
    folder: tempfile::TempDir,
    port: u16,
    size: usize,
}

impl OnTcp {
    fn new(size: usize) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        Self { folder: tempfile::tempdir().unwrap(), port, size }
    }

    fn start(&self, rank: usize, options: &[&str]) -> Child {
        self.command(rank).args(options).spawn().unwrap()
    }

    fn command(&self, rank: usize) -> Command {
        let mut command = bare(BUILT.join("weft"));
        command.args(["check", "--host-name", &format!("host{rank}"), "--min-share", "0"]);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", self.size.to_string());
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", self.port.to_string());
        command.env("FI_PROVIDER", "tcp").env("FI_TCP_IFACE", "lo").env("FI_NET_IFACE", "lo");
        command.env("WEFT_SYSFS_ROOT", self.folder.path()).current_dir(&self.folder);
        command
    }
}

#[test]
fn a_host_that_dies_is_a_finding_and_the_others_are_still_tested() {
    let (_turn, job) = (take_turn(), OnTcp::new(3));
    let [mut leader, other, mut victim] =
        [0, 1, 2].map(|rank| job.start(rank, &["--heat-map", "map.svg"]));
    let mut progress = BufReader::new(leader.stderr.take().unwrap()).lines();
    progress.find(|line| line.as_ref().unwrap().contains("The doctor")).unwrap().unwrap();
    victim.kill().and_then(|()| victim.wait()).unwrap();

    let [leader, other] = [leader, other].map(|rank| rank.wait_with_output().unwrap());
    let text = String::from_utf8(leader.stdout).unwrap();
    for words in ["host2: it died", "[host-lost]", "through 2 NICs", "\n--exclude=host2\n"] {
        assert!(text.contains(words), "no {words} in {text}");
    }
    assert_eq!((leader.status.code(), other.status.code()), (Some(1), Some(1)));
    assert!(other.stdout.is_empty());
    assert!(fs::read_to_string(job.folder.path().join("map.svg")).unwrap().contains(">host2<"));
}

#[test]
fn a_host_whose_doctor_cannot_start_is_broken_and_one_with_another_nccl_is_named() {
    let (_turn, job) = (take_turn(), OnTcp::new(3));
    let nccl = job.folder.path().join("libnccl.so.2");
    std::os::unix::fs::symlink(BUILT.join("libfake_nccl.so"), &nccl).unwrap();
    let ranks = [
        job.start(0, &["--json"]),
        job.command(1).env("LD_LIBRARY_PATH", job.folder.path()).spawn().unwrap(),
        job.start(2, &["--plugin", "gone.so"]),
    ];
    let [leader, others @ ..] = ranks.map(|rank| rank.wait_with_output().unwrap());
    let report = report(&leader);
    assert_eq!(errors(&report), ["host-broken host2"]);
    assert_eq!((&report["exclude"], &report["rest_ok"]), (&["host2"].into(), &true.into()));
    let findings = report["findings"].to_string();
    for words in ["it could not be tested: no plugin at gone.so", "the version of NCCL is 2."] {
        assert!(findings.contains(words), "no {words} in {findings}");
    }
    assert_eq!(report["hosts"][1]["nics"][0]["status"], "ok");
    assert!(others.iter().all(|rank| rank.status.code() == Some(1)));
}

#[test]
fn a_host_that_never_arrives_is_a_finding_even_if_it_was_to_lead() {
    let _turn = take_turn();
    let ranks = [0, 1].map(|present| {
        let job = OnTcp::new(2);
        (job.start(present, &["--json", "--timeout", "1"]), 1 - present, job)
    });
    for (rank, absent, _job) in ranks {
        let report = report(&rank.wait_with_output().unwrap());
        let mut findings = report["findings"].as_array().unwrap().iter();
        let finding = findings.find(|finding| finding["id"] == "host-absent").unwrap();
        assert_eq!((&finding["ranks"], &report["ok"]), (&[absent].into(), &false.into()));
        // Without rank 0 no host is tested.
        assert_eq!(report["rest_ok"], absent != 0);
    }
}

#[test]
#[ignore = "it takes minutes"]
fn each_fault_is_found_singly_and_three_at_once_on_both_rigs() {
    let _turn = take_turn();
    for rig in ["on-sim", "on-device"] {
        let cluster = Cluster { rig, ..SIMULATED };
        for fault in Fault::ALL {
            cluster.expect(&[(3 * fault as usize, fault)]);
        }
        for faults in Fault::ALL.chunks(3) {
            cluster.expect(&Vec::from_iter([4, 5, 11].into_iter().zip(faults.iter().copied())));
        }
    }
}

#[test]
#[ignore = "it takes minutes"]
fn six_faults_are_found_among_the_32_nics_of_p5_on_both_rigs() {
    let _turn = take_turn();
    for (rig, hosts) in [("on-sim", 16), ("on-device", 8)] {
        let faults = Vec::from_iter([0, 1, 3, 4, 6, 7].into_iter().zip(Fault::ALL));
        Cluster { rig, hosts, profile: "p5", rate: Some(RATE) }.expect(&faults);
        println!("{rig}: all found");
    }
}

#[test]
#[ignore = "it takes minutes"]
fn a_healthy_cluster_passes_twenty_times_in_twenty() {
    let _turn = take_turn();
    for run in 1..=20 {
        let report = Cluster { rate: None, ..SIMULATED }.expect(&[]);
        assert_eq!(report["findings"], Value::Array(Vec::new()));
        println!("run {run} passed in {} rounds", report["rounds"]);
    }
}

/// The peak resident memory in KiB of each `weft check` below `pid`, by its host's name, and of
/// each worker.
fn peaks_below(pid: &str, peaks: &mut Vec<(String, u64)>) {
    let read = |file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let (status, line) = (read("status"), read("cmdline"));
    let words: Vec<_> = line.split_terminator('\0').collect();
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    match (&words[..], peak.map(|kib| kib.parse().unwrap())) {
        ([_, "check", .., name], Some(kib)) => peaks.push((name.to_string(), kib)),
        ([_, "check-worker", ..], Some(kib)) => peaks.push(("worker".into(), kib)),
        _ => {}
    }
    let children = read(&format!("task/{pid}/children"));
    children.split_whitespace().for_each(|child| peaks_below(child, peaks));
}

/// What the processes that this one has waited for have used. Linux counts it in hundredths.
fn cpu_seconds_of_children() -> u64 {
    let stat = fs::read_to_string("/proc/self/stat").unwrap();
    let fields = stat.rsplit(") ").next().unwrap().split(' ');
    fields.skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>() / 100
}

#[test]
#[ignore = "it takes minutes"]
fn the_rounds_stay_few_from_16_to_160_hosts() {
    let _turn = take_turn();
    // With more NICs, 160 doctors that spin on two cores would take too long.
    for hosts in [16, 160] {
        let mut command =
            Cluster { hosts, profile: "g5", ..SIMULATED }.command(&[(5, Fault::NicDown)]);
        let job = command.args(["--timeout", "300"]).spawn().unwrap();
        let pid = job.id().to_string();
        let waiter = thread::spawn(|| job.wait_with_output().unwrap());
        let (start, cpu, mut peaks) = (Instant::now(), cpu_seconds_of_children(), Vec::new());
        while !waiter.is_finished() {
            peaks_below(&pid, &mut peaks);
            thread::sleep(Duration::from_millis(500));
        }
        let output = waiter.join().unwrap();
        let report = report(&output);
        assert_eq!(errors(&report), ["nic-down host5"]);
        assert!(report["rounds"].as_u64().unwrap() <= 6);
        let mib = |name| peaks.iter().filter(|it| it.0 == name).map(|it| it.1).max().unwrap() >> 10;
        println!(
            "{}{hosts} hosts: {:.0?}, {} s of CPU; MiB of rank 0: {}, of another: {}, of a worker: {}",
            String::from_utf8_lossy(&output.stderr),
            start.elapsed(),
            cpu_seconds_of_children() - cpu,
            mib("host0"),
            mib("host1"),
            mib("worker"),
        );
    }
}
