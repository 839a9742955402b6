//! What only a job of many processes would show.

mod files;
mod hangs;

use weft_status::*;

use super::survey::{Scope, Survey};
use super::table::{History, Tables};
use super::{findings, prometheus, summary};

fn stall(peer: usize, communicator: Option<CommunicatorId>) -> Stall {
    let (direction, awaits) = (Direction::Receive, Awaited::Data);
    Stall { peer, direction, awaits, bytes: 8, age_ms: 1500, communicator }
}

/// The process `pid` of the host `here`, with one rail. It waits for each of its `peers`.
fn process(pid: u32, peers: impl IntoIterator<Item = u32>) -> Snapshot {
    let peer = |pid| Peer {
        host: "here".into(),
        pid: Some(pid),
        lanes: vec![Lane::default()],
        ..Peer::default()
    };
    let peers: Vec<_> = peers.into_iter().map(peer).collect();
    let port = Port {
        rails: vec![Rail { nic: "nic-rdm".into(), ..Rail::default() }],
        stalls: (0..peers.len()).map(|peer| stall(peer, None)).collect(),
        peers,
        ..Port::default()
    };
    Snapshot { host: "here".into(), pid, own_pid: pid, ports: vec![port], ..Snapshot::default() }
}

fn texts(processes: &[Snapshot]) -> Vec<String> {
    let findings = findings::of(&Survey::of(processes.to_vec()), Scope::Job);
    findings.into_iter().map(|finding| finding.text).collect()
}

fn tables(survey: &Survey, scope: Scope, history: &History) -> String {
    Tables { survey, scope, findings: &findings::of(survey, scope), history }.to_string()
}

fn show(history: &mut History, process: &Snapshot) -> String {
    let survey = Survey::of(vec![process.clone()]);
    history.add(&survey.processes);
    tables(&survey, Scope::Host, history)
}

fn metrics(process: &Snapshot) -> String {
    prometheus::of(&Survey::of(vec![process.clone()])).encode().unwrap()
}

#[test]
fn a_rail_that_is_down_to_some_peers_names_them() {
    let down_to = |count| {
        let mut process = process(1, 2..7);
        let peers = process.ports[0].peers.iter_mut().take(count);
        peers.for_each(|peer| peer.lanes[0].state = LaneState::Down);
        texts(&[process]).remove(0)
    };
    assert_eq!(down_to(1), "here process 1: rail 0 (nic) is down to 1 of 5 peers (here process 2)");
    assert_eq!(down_to(5), "here process 1: rail 0 (nic) is down to all 5 peers");
}

#[test]
fn a_lane_far_behind_the_others_is_slow_before_the_job_shuns_it() {
    let slow = |speeds: [u64; 4], sent_bytes| {
        let traffic = Traffic { sent_bytes, ..Traffic::default() };
        let lane = |speed| Lane { bytes_per_second: Some(speed), traffic, ..Lane::default() };
        let mut peer = Peer { lanes: speeds.map(lane).into(), ..Peer::default() };
        summary::mark_slow_lanes(&mut peer);
        (0..4).filter(|&lane| peer.lanes[lane].state == LaneState::Slow).collect::<Vec<_>>()
    };
    assert_eq!(slow([110, 110, 29, 112], 1 << 30), [2]);
    assert!(slow([110, 110, 29, 112], 1 << 20).is_empty());
    assert!(slow([110, 60, 110, 900], 1 << 30).is_empty());
}

#[test]
fn a_thousand_peers_fit_a_screen() {
    let text = show(&mut History::default(), &process(1, 2..1002));
    assert_eq!(text.matches("and 992 more").count(), 3, "{text}");
    assert!(text.lines().count() < 40, "{text}");
}

#[test]
fn rates_come_from_the_last_two_snapshots_that_differ() {
    let (mut history, mut process) = (History::default(), process(1, []));
    process.ports[0].rails[0].traffic.sent_bytes = 5_000_000;
    assert!(!show(&mut history, &process).contains("SENDING"));
    process.taken_unix_us += 500_000;
    process.ports[0].rails[0].traffic.sent_bytes += 1_000_000;
    for _ in 0..2 {
        let text = show(&mut history, &process);
        assert!(text.contains("2.00 MB/s      0 B/s"), "{text}");
    }
}

#[test]
fn no_name_reaches_a_terminal_or_a_label_unescaped() {
    let (name, mut process) = ("é\"\\\n\x1b[2J\u{9b}\u{202e}", process(1, [2]));
    let port = &mut process.ports[0];
    port.peers[0].lanes[0].state = LaneState::Slow;
    let (nic, peer, error) =
        (&mut port.rails[0].nic, &mut port.peers[0].host, port.error.insert(String::new()));
    for text in [&mut process.command, &mut process.host, &mut port.device, nic, peer, error] {
        *text = name.to_owned();
    }
    let (table, metrics) = (show(&mut History::default(), &process), metrics(&process));
    for (text, escaped) in [
        (table, r#"é"\\n\u{1b}[2J\u{9b}\u{202e}"#),
        (metrics, r#""é\"\\\\n\\u{1b}[2J\\u{9b}\\u{202e}""#),
    ] {
        assert!(text.contains(escaped) && !text.replace(escaped, "").contains('é'), "{text}");
    }
}

#[test]
fn gpu_driven_gin_is_shown_and_its_troubles_are_findings() {
    let (device, mut process) = ("efa0".to_owned(), process(1, []));
    let well =
        GdaComm { device, rank: 2, ranks: 8, contexts: 4, queue_pairs: 12, ..GdaComm::default() };
    process.gda = vec![well.clone()];
    assert!(texts(std::slice::from_ref(&process)).is_empty());
    let table = show(&mut History::default(), &process);
    let row = table.lines().find(|line| line.contains("efa0")).unwrap();
    assert_eq!(Vec::from_iter(row.split_whitespace()), ["efa0", "up", "2", "8", "4", "12", "0"]);

    process.gda.push(GdaComm { id: 1, errors: 3, ..well.clone() });
    process.gda.push(GdaComm { id: 2, failure: Some("status 13".into()), ..well });
    process.signal_wait_ms = Some(12_000);
    let processes = [process];
    assert_eq!(
        texts(&processes),
        [
            "here process 1: GPU-driven GIN on efa0 (rank 2 of 8) has had 3 failed operations",
            "here process 1: GPU-driven GIN on efa0 (rank 2 of 8) has failed: status 13",
            "here process 1: a batch of GIN signals has waited 12.0 s for the CUDA driver",
        ]
    );
    let metrics = metrics(&processes[0]);
    for line in [
        r#"weft_gda_errors_total{host="here",pid="1",gda="1",device="efa0",gin_rank="2"} 3"#,
        r#"weft_gda_failed{host="here",pid="1",gda="2",device="efa0",gin_rank="2"} 1"#,
        r#"weft_gin_signal_wait_seconds{host="here",pid="1"} 12"#,
    ] {
        assert!(metrics.lines().any(|it| it == line), "{metrics}");
    }
}
