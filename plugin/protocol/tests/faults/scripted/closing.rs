//! Handshakes that fail, connections that end, and peers that misbehave.

use std::time::Duration;

use rand::Rng;
use weft_protocol::wire::Cookie;
use weft_protocol::{Fault, Landing, NicError, Route};

use super::*;
use crate::scenario::{CONNECT_TIMEOUT, PEER_TIMEOUT};

#[test]
fn an_oversized_send_fails_both_ends_and_writes_nothing() {
    for (seed, len) in (0..32).zip([11, 256, 257, 600].into_iter().cycle()) {
        let (mut rig, pipe) = Rig::pair(seed, calm(2));
        let source = rig.lend(0, vec![1; len as usize], true);
        if seed < 16 {
            rig.send(pipe, source, 0).unwrap();
            rig.settle();
        }
        let (target, request) = rig.expect(pipe, 10, true);
        let oversized = Failure::Oversized { len, capacity: 10 };
        assert_eq!(rig.until(|rig| rig.send(pipe, source, 0).err()), oversized);
        rig.settle();
        assert_eq!(rig.received(pipe, request), Err(oversized.clone()));
        assert_eq!(rig.receive(pipe, target, 0), Err(oversized));
        assert_eq!(rig.read(1, target), [0; 10]);
        assert!(!rig.nodes[1].is_using(None, target.region()));
    }
}

#[test]
fn what_was_sent_before_a_close_arrives_and_then_receives_fail() {
    for seed in 0..48 {
        let (mut rig, pipe) = Rig::pair(seed, calm(2));
        let lens = &[600, 0, 8, 300, 256][..seed as usize % 6];
        let receives: Vec<_> = (0..=lens.len()).map(|_| rig.expect(pipe, 600, true)).collect();
        lens.iter().for_each(|&len| rig.deliver(pipe, vec![7; len]));
        rig.close_sender(pipe);
        assert!(!rig.nodes[0].is_drained(), "the receiver has confirmed nothing");
        rig.settle();
        assert!(rig.nodes[0].is_drained());
        for (place, &(target, request)) in receives.iter().enumerate() {
            let expected = lens.get(place).map(|&len| Some(vec![len as u32]));
            assert_eq!(rig.received(pipe, request), expected.ok_or(Failure::PeerClosed));
            assert!(!rig.nodes[1].is_using(None, target.region()));
        }
    }
}

/// The network panics if it touches memory that `is_using` has let go.
#[test]
fn memory_is_in_use_for_as_long_as_a_write_can_land() {
    for (seed, delay, aborter) in (0..96).map(|seed| (seed, seed / 2 % 12, seed as usize % 2)) {
        let (mut rig, pipe) = Rig::pair(seed, calm(2));
        let (source, (target, request)) =
            (rig.lend(0, vec![1; 1000], true), rig.expect(pipe, 1000, true));
        let (mut is_sent, mut last_seen) = (false, [None, None]);
        for round in 0..100 {
            if round == delay {
                rig.on(aborter, |it, nic| it.abort(nic));
            }
            is_sent = is_sent || rig.send(pipe, source, 0) != Ok(None);
            rig.step();
            for (rank, buffer) in [source, target].into_iter().enumerate() {
                if is_sent && !rig.nodes[rank].is_using(None, buffer.region()) {
                    last_seen[rank].get_or_insert_with(|| rig.host(rank).memory.take_back(buffer));
                }
            }
        }
        match rig.received(pipe, request) {
            Ok(sizes) => {
                assert_eq!((sizes, &last_seen[1]), (Some(vec![1000]), &Some(vec![1; 1000])))
            }
            Err(failure) => assert_eq!(failure, [Failure::PeerAborted, Failure::Aborted][aborter]),
        }
    }
}

#[test]
fn ends_that_disagree_both_name_the_difference() {
    for seed in 0..16 {
        let mut rig = Rig::with(seed, Scenario { refusals: 0.2, repeats: 0.2, ..calm(2) }, |nic| {
            let mut config = nic.config();
            config.introduction.settings = format!("A=1\nB={}\n", nic.rank);
            config
        });
        let differs = |ours: &str, theirs: &str| Failure::Disagreement {
            ours: ours.into(),
            theirs: theirs.into(),
        };
        let (listener, handle) = rig.listen(1);
        assert_eq!(rig.until(|rig| rig.dial(0, &handle).err()), differs("B=0", "B=1"));
        assert_eq!(rig.accept(1, listener), Err(differs("B=1", "B=0")));
        rig.settle();
        assert!(!rig.has_routes(0) && !rig.has_routes(1));
    }
}

#[test]
fn junk_is_dropped_and_counted() {
    let (mut rig, pipe) = Rig::pair(1, calm(2));
    let (_, request) = rig.expect(pipe, 500, true);
    let mut rng = rig.net().fork_rng();
    for low_bits in 0..1024 {
        let rest: Vec<u8> = (0..rng.random_range(0..80)).map(|_| rng.random()).collect();
        rig.inject(1, Event::Packet([&[rng.random_range(1..6)], &rest[..]].concat().into()));
        // Among these is the cookie of a whole message for the posted buffer, but from a stranger.
        let (from, cookie) = (Some(Route(0x900)), Cookie(low_bits << 6));
        rig.inject(1, Event::Landed(Landing { rail: 0, from, cookie, len: 1 }));
    }
    rig.settle();
    assert!(rig.nodes[1].dropped() >= 2048);
    assert_eq!(rig.received(pipe, request), Ok(None));
    rig.deliver(pipe, vec![1; 500]);
    assert_eq!(rig.until(|rig| rig.received(pipe, request).unwrap()), [500]);
}

/// The network panics if a checksum reads outside the buffer.
#[test]
fn a_landing_that_is_longer_than_its_buffer_is_an_error_and_is_not_read() {
    let (mut rig, pipe) = Rig::pair(1, Scenario { checksums: true, rails: vec![1; 2], ..calm(2) });
    let (_, request) = rig.expect(pipe, 500, true);
    rig.settle();
    rig.host(1).stopped_until = Micros::MAX;
    rig.deliver(pipe, vec![1; 500]);
    rig.net().run_for(1000);
    for report in &mut rig.host(1).rails[0].queue {
        if let Event::Landed(landing) = &mut report.event {
            landing.len += 1;
        }
    }
    let failure = rig.until(|rig| rig.received(pipe, request).err());
    assert_eq!(failure, Failure::Violation("it wrote more than was granted"));
}

#[test]
fn a_listener_takes_many_connections_and_once_closed_refuses_and_forgets_the_caller() {
    let mut rig = Rig::new(1, calm(4));
    let (listener, handle) = rig.listen(0);
    for from in [1, 2, 1] {
        let sender = rig.until(|rig| rig.dial(from, &handle).unwrap());
        let pipe = Pipe { from, to: 0, sender, receiver: rig.accept(0, listener).unwrap() };
        let (_, request) = rig.expect(pipe, 8, true);
        rig.deliver(pipe, vec![1; from]);
        assert_eq!(rig.until(|rig| rig.received(pipe, request).unwrap()), [from as u32]);
    }
    rig.on(0, |it, nic| it.close_listener(nic, listener));
    let routes = rig.host(0).rails[0].routes.clone();
    assert_eq!(rig.until(|rig| rig.dial(3, &handle).err()), Failure::Refused);
    rig.settle();
    assert!(!rig.has_routes(3) && rig.host(0).rails[0].routes == routes);
}

#[test]
fn a_connect_that_gets_no_answer_fails_at_its_deadline() {
    let mut rig = Rig::new(1, calm(2));
    let ((_, handle), timeout) = (rig.listen(1), Duration::from_micros(CONNECT_TIMEOUT));
    for (wait, outcome) in
        [(0, Ok(None)), (CONNECT_TIMEOUT - 1, Ok(None)), (1, Err(Failure::TimedOut(timeout)))]
    {
        rig.net().run_for(wait);
        assert_eq!(rig.dial(0, &handle), outcome);
    }
}

#[test]
fn a_lost_welcome_fails_both_ends_in_about_the_peer_timeout() {
    let mut rig = Rig::new(1, Scenario { keepalive: true, ..calm(2) });
    let (listener, handle) = rig.listen(1);
    rig.dial(0, &handle).and_then(|_| rig.dial(0, &handle)).unwrap();
    rig.host(0).stopped_until = Micros::MAX;
    let receiver = rig.accept(1, listener).unwrap();
    rig.net().run_for(1000);
    rig.host(0).rails[0].queue.retain(|report| !matches!(report.event, Event::Packet(_)));
    rig.host(0).stopped_until = 0;
    let target = rig.lend(1, vec![0; 8], true);
    let request = rig.on(1, |it, nic| it.receive(nic, receiver, &[(target, 0)])).unwrap().unwrap();
    rig.pass(PEER_TIMEOUT + 3 * SECOND);
    assert_eq!(rig.dial(0, &handle), Err(Failure::Lost));
    assert_eq!(rig.test(1, CommId::Recv(receiver), request), Err(Failure::Lost));
}

#[test]
fn a_peer_that_has_gone_fails_its_own_connections_alone() {
    let (mut rig, doomed) = Rig::pair(1, calm(3));
    let (other, source) = (rig.connect(0, 2), rig.lend(0, vec![1; 8], true));
    rig.host(1).gone = true;
    let [lost, fine] = [doomed, other].map(|pipe| rig.send(pipe, source, 0).unwrap().unwrap());
    rig.settle();
    assert!(
        matches!(rig.sent(doomed, lost), Err(Failure::Nic(error)) if error.fault == Fault::Peer)
    );
    assert_eq!(rig.sent(other, fine), Ok(Some(vec![8])));
}

/// The receiver's probes get through again, so only a request for a count can show it.
#[test]
fn a_connection_that_its_sender_gave_up_in_an_outage_fails_at_the_receiver() {
    for is_forgotten in [false, true] {
        let (mut rig, pipe) = Rig::pair(1, calm(2));
        let ((_, request), source) = (rig.expect(pipe, 8, true), rig.lend(0, Vec::new(), true));
        rig.settle();
        rig.host(0).rails[0].outages.push(0..Micros::MAX);
        rig.host(1).stopped_until = Micros::MAX;
        let send = rig.send(pipe, source, 0).unwrap().unwrap();
        rig.until(|rig| rig.sent(pipe, send).err());
        rig.host(0).rails[0].outages.clear();
        rig.host(1).stopped_until = 0;
        if is_forgotten {
            rig.close_sender(pipe);
        }
        let (wait, failure) = rig.await_failure(pipe, request);
        assert!(
            failure == Failure::PeerAborted && wait <= PEER_TIMEOUT + 12 * SECOND,
            "{wait}: {failure}"
        );
    }
}

fn unattributed() -> Event<'static> {
    Event::Unattributed(NicError { text: "some peer".into(), fault: Fault::Peer })
}

#[test]
fn a_failure_that_names_no_peer_is_put_down_to_one_that_dies_or_aborts_around_then() {
    for (aborts, error_is_first) in [(false, false), (false, true), (true, false), (true, true)] {
        let (mut rig, doomed) = Rig::pair(1, calm(3));
        let (other, (target, request)) = (rig.connect(2, 1), rig.expect(doomed, 8, true));
        rig.settle();
        if error_is_first {
            rig.inject(1, unattributed());
        }
        match aborts {
            true => rig.on(0, |it, nic| it.abort(nic)),
            false => rig.host(0).gone = true,
        }
        assert_ne!(rig.await_failure(doomed, request).1.to_string(), "some peer");
        if !error_is_first {
            rig.inject(1, unattributed());
        }
        rig.pass(2 * PEER_TIMEOUT);
        assert!(rig.receive(other, target, 0).is_ok());
    }
}

/// A dead peer may be a coincidence, and nothing else would end the wait for the lost write.
#[test]
fn a_receive_that_such_a_failure_may_have_hit_fails_and_so_do_all_if_every_peer_lives() {
    for another_aborts in [false, true] {
        let (mut rig, pipe) = Rig::pair(1, calm(3));
        let ((target, request), idle, _) =
            (rig.expect(pipe, 8, true), rig.connect(0, 1), rig.connect(2, 1));
        if another_aborts {
            rig.on(2, |it, nic| it.abort(nic));
        }
        rig.inject(1, unattributed());
        let (wait, failure) = rig.await_failure(pipe, request);
        assert!((PEER_TIMEOUT..PEER_TIMEOUT + 3 * SECOND).contains(&wait), "{wait}");
        assert_eq!(failure.to_string(), "some peer");
        assert_eq!(rig.send(pipe, Buffer::EMPTY, 0), Err(Failure::PeerAborted));
        assert_eq!(rig.receive(idle, target, 0).is_ok(), another_aborts);
    }
}

#[test]
fn a_closed_connection_is_forgotten_if_the_peer_never_answers() {
    let (mut rig, pipe) = Rig::pair(1, calm(2));
    rig.host(1).stopped_until = Micros::MAX;
    rig.close_sender(pipe);
    rig.net().run_for(11 * SECOND);
    rig.until(|rig| (!rig.has_routes(0)).then_some(()));
    assert!(rig.nodes[0].is_drained());
}

#[test]
fn eager_messages_outlive_a_sender_that_exits_without_closing() {
    for on_host in [true, false] {
        let (mut rig, pipe) = Rig::pair(1, calm(2));
        (1..=3).for_each(|byte| rig.deliver(pipe, vec![byte; 8]));
        rig.settle();
        rig.host(0).gone = true;
        let mut receive = || {
            let (target, request) = rig.expect(pipe, 8, on_host);
            rig.settle();
            rig.received(pipe, request).map(|sizes| sizes.map(|_| rig.read(1, target)))
        };
        (1..=3).for_each(|byte| assert_eq!(receive(), Ok(Some(vec![byte; 8]))));
        assert!(matches!(receive(), Err(Failure::Nic(error)) if error.fault == Fault::Peer));
    }
}
