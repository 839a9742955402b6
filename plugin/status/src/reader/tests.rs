use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use super::*;
use crate::*;

/// A process has one board, so the tests take turns.
fn with_board(test: impl FnOnce(&Board, &Reader)) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    assert!(matches!(Reader::open(std::process::id()), Err(Error::Absent)));
    test(&Board::open().unwrap(), &Reader::open(std::process::id()).unwrap());
}

/// It has one of everything, and `peers` peers that each carry that number.
fn sample(peers: usize) -> Snapshot {
    let traffic = Traffic { sent_bytes: peers as u64, errors: 6, ..Traffic::default() };
    let lane =
        Lane { state: LaneState::Slow, bytes_per_second: Some(7), traffic, ..Lane::default() };
    let (host, lanes) = ("b".into(), vec![lane]);
    let peer = Peer { host, pid: Some(8), rank: Some(3), gin_rank: Some(9), traffic, lanes };
    let communicator = Some(CommunicatorId(5));
    let stall = Stall {
        peer: 0,
        direction: Direction::Receive,
        awaits: Awaited::Flush,
        bytes: 1,
        age_ms: 2,
        communicator,
    };
    let port = Port {
        rails: vec![Rail { nic: "c".into(), traffic }],
        peers: vec![peer; peers],
        stalls: vec![stall],
        failures: vec![Failure { peer: 0, communicator, error: "e".into() }],
        ..Port::default()
    };
    let gda = vec![GdaComm { failure: Some("d".into()), ..GdaComm::default() }];
    let error_peer = Some(Party::default());
    let communicators =
        vec![Communicator { id: communicator, error_peer, ..Communicator::default() }];
    Snapshot { host: "a".into(), communicators, ports: vec![port], gda, ..Snapshot::default() }
}

#[test]
fn the_encoding_changes_only_with_the_layout() {
    let bytes = postcard::to_extend(&sample(1), Vec::new()).unwrap();
    assert_eq!((LAYOUT, crc32fast::hash(&bytes)), (2, 3_258_954_517));
}

#[test]
fn a_reader_gets_the_latest_snapshot_and_its_request_is_taken_once() {
    with_board(|board, reader| {
        assert_eq!(reader.file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert!(!board.take_request());
        reader.ask().unwrap();
        assert_eq!(reader.read().unwrap(), None);
        for peers in [100, 1] {
            board.post(&sample(peers)).unwrap();
            assert_eq!(reader.read().unwrap(), Some(sample(peers)));
        }
        assert_eq!([board.take_request(), board.take_request()], [true, false]);
    });
}

#[test]
fn a_read_beside_a_write_gives_one_whole_snapshot_or_none() {
    with_board(|board, reader| {
        let (samples, is_over) = ([sample(300), sample(400)], AtomicBool::new(false));
        board.post(&samples[0]).unwrap();
        let reads: Vec<_> = std::thread::scope(|scope| {
            scope.spawn(|| {
                let turns = samples.iter().cycle().take_while(|_| !is_over.load(Ordering::Relaxed));
                turns.for_each(|sample| board.post(sample).unwrap());
            });
            let reads = (0..100).map(|_| reader.read()).collect();
            is_over.store(true, Ordering::Relaxed);
            reads
        });
        assert!(reads.into_iter().all(|read| samples.contains(&read.unwrap().unwrap())));
    });
}

#[test]
fn damage_and_other_layouts_are_named() {
    with_board(|board, reader| {
        let spoil = |at, bytes: &[u8]| {
            board.post(&sample(1)).unwrap();
            reader.file.write_all_at(bytes, HEADER_AT + at).unwrap();
            reader.read_once().unwrap_err()
        };
        assert!(matches!(spoil(0, &7_u32.to_ne_bytes()), Error::Layout(7)));
        assert!(matches!(spoil(8, &[0xFF; 8]), Error::Damaged));
        // The host's name, which would still decode.
        assert!(matches!(spoil(27, b"z"), Error::Damaged));
        board.post(&sample(0)).unwrap();
        assert!(matches!(reader.read_once(), Err(Error::Damaged)), "a stall names no peer");
    });
}

#[test]
fn a_killed_process_whose_thread_lingers_has_not_hidden_its_status() {
    let procfs = tempfile::tempdir().unwrap();
    let process = procfs.path().join("7");
    ["fd", "task/8"].iter().for_each(|it| fs::create_dir_all(process.join(it)).unwrap());
    fs::write(process.join("task/8/comm"), THREAD_NAME).unwrap();
    let open = |pending| {
        fs::write(process.join("status"), format!("ShdPnd:\t{pending:016x}\n")).unwrap();
        Reader::open_in(procfs.path(), 7)
    };
    assert!(matches!(open(0x4000), Err(Error::Hidden)));
    assert!(matches!(open(0x4100), Err(Error::Gone)));
}
