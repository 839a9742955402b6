//! The measurements in `docs/reference/status.md`.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use weft_host::{Context, Handle, MemoryKind, RecvComm, SendComm, log};
use weft_status::{Awaited, Communicator, CommunicatorId, Direction, Lane, Peer, Port};
use weft_status::{Rail, Reader, Saved, Snapshot, Stall, Traffic};
use weft_tests::{KIB, Message, Slot, post};

use super::*;

const FIGURES_VARIABLE: &str = "PLUGIN_TEST_FIGURES";
const PERIOD: Duration = Duration::from_secs(15);

/// Reads this process for a while as fast as it answers, and writes down its own account of the cost.
fn measure(what: &str) {
    let (reader, mut readings) = (Reader::open(process::id()).unwrap(), Vec::new());
    let start = Instant::now();
    while start.elapsed() < PERIOD || readings.len() < 4 {
        reader.ask().unwrap();
        thread::sleep(Duration::from_millis(10));
        let reading = |it: Snapshot| (it.taken_unix_us, it.cost_us, it.ports[0].peers.len());
        readings.extend(reader.read().unwrap().map(reading));
        readings.dedup();
    }
    // The first was taken before this began.
    let (first, last) = (readings[1], readings[readings.len() - 1]);
    let cost = (last.1 - first.1) as f64;
    let (each, share) = (cost / (readings.len() - 2) as f64, cost / (last.0 - first.0) as f64);
    let mut figures =
        File::options().append(true).open(env::var(FIGURES_VARIABLE).unwrap()).unwrap();
    writeln!(
        figures,
        "{what}, {} peers: {each:.0} us each, {:.2}% of a core",
        last.2,
        100.0 * share
    )
    .unwrap();
}

/// It spins, since on a busy machine a yield for each step would take an hour in all.
fn connect(from: &Context, to: &Context) -> (SendComm, RecvComm) {
    let (listener, handle) = to.listen(0).unwrap();
    let (mut handle, mut ends) = (Handle::from(handle.bytes()), (None, None));
    let (idle, _) = to.listen(0).unwrap();
    loop {
        assert!(idle.accept().unwrap().is_none());
        ends = match ends {
            (Some(sender), Some(receiver)) => return (sender, receiver),
            (sender, receiver) => (
                sender.or_else(|| from.connect(0, &mut handle).unwrap()),
                receiver.or_else(|| listener.accept().unwrap()),
            ),
        };
    }
}

/// Makes a communicator, connects it to `hub` and ends it. The hub keeps the peer with its comm.
fn add_peer(rank: &Rank, hub: &Context) -> RecvComm {
    let spoke = rank.init();
    let (_, receiver) = connect(&spoke, hub);
    // With the `Close` frames exchanged, the communicator ends at once.
    let idle = [&spoke, hub].map(|context| context.listen(0).unwrap().0);
    idle.iter().cycle().take(16).for_each(|idle| assert!(idle.accept().unwrap().is_none()));
    receiver
}

#[test]
#[ignore = "it is a measurement"]
fn of_a_snapshot() {
    let figures = tempfile::NamedTempFile::new().unwrap();
    let test = Test::solo().tables(&[Version::V12]).on("p5", MemoryKind::Host);
    let test =
        test.env("EFA_SIM_FAST", "1").env(FIGURES_VARIABLE, figures.path().to_str().unwrap());
    test.env("WEFT_EAGER_MAX_SIZE", "off").allowing(Duration::from_secs(1200)).run(|rank| {
        let (context, mut ends) = (rank.init(), Vec::new());
        for connections in [1, 10_000] {
            ends.resize_with(connections, || connect(&context, &context));
            measure(&format!("{connections} idle connections"));
        }
        let stall = |(_, receiver): &(_, RecvComm)| {
            let slot = Slot::incoming(receiver, Message::new(0, KIB));
            post(|| receiver.irecv(&[slot.region()]));
            slot
        };
        let slots: Vec<_> = ends.iter().map(stall).collect();
        measure("a stalled receive on each");
        drop((slots, ends, context));

        let hub = rank.init();
        let _comms: Vec<_> = (0..16_384).map(|_| add_peer(rank, &hub)).collect();
        measure("4 rails to each peer");
        log::take();
    });
    eprint!("{}", fs::read_to_string(figures.path()).unwrap());
}

const RANKS: u32 = 16_384;
const CULPRIT: u32 = 12_345;

/// A rank of p5 that has four peers in each of its communicators. In the first, all but one wait in a ring.
fn rank_of_a_hung_job(rank: u32, communicators: u64) -> Snapshot {
    let traffic = Traffic { sent_bytes: 1 << 40, received_bytes: 1 << 40, ..Traffic::default() };
    let host = |rank: u32| format!("gpu-{}", rank / 8);
    let peer = |distance: u32| {
        let rank = (rank + distance) % RANKS;
        let lanes = (0..4).map(|rail| Lane { rail, traffic, ..Lane::default() }).collect();
        Peer { host: host(rank), pid: Some(rank), rank: Some(rank), gin_rank: None, traffic, lanes }
    };
    let port = |id| {
        let (direction, awaits, communicator) =
            (Direction::Receive, Awaited::Data, Some(CommunicatorId(id)));
        let stall =
            Stall { peer: 0, direction, awaits, bytes: 1 << 20, age_ms: 60_000, communicator };
        Port {
            rails: vec![Rail { nic: "rdmap79s0-rdm".into(), traffic }; 4],
            peers: [RANKS - 1, 1, 8, RANKS - 8].map(peer).into(),
            stalls: vec![stall; if id == 0 && rank != CULPRIT { 8 } else { 0 }],
            ..Port::default()
        }
    };
    let communicator =
        |id| Communicator { id: Some(CommunicatorId(id)), ..Communicator::default() };
    Snapshot {
        host: host(rank),
        own_pid: rank,
        rank: Some(rank),
        ranks: Some(RANKS),
        communicators: (0..communicators).map(communicator).collect(),
        ports: (0..communicators).map(port).collect(),
        ..Snapshot::default()
    }
}

#[test]
#[ignore = "it is a measurement"]
fn of_merging_the_files_of_16384_ranks() {
    for communicators in [1, 8] {
        let (folder, mut bytes) = (tempfile::tempdir().unwrap(), 0);
        for rank in 0..RANKS {
            let file =
                serde_json::to_vec(&Saved::from(&rank_of_a_hung_job(rank, communicators))).unwrap();
            bytes += file.len();
            fs::write(folder.path().join(format!("{rank}.json")), file).unwrap();
        }
        let (mut command, start) = (Command::new(artifacts::weft()), Instant::now());
        let answer = stdout(command.arg("status").arg(folder.path()).output().unwrap());
        eprintln!(
            "{communicators} communicators, {} MB: {:.1?}",
            bytes / 1_000_000,
            start.elapsed()
        );
        crate::assert_contains(&answer, &format!("on 2048 hosts.\n! rank {CULPRIT} (gpu-1543 "));
    }
}
