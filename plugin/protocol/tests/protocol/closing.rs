//! Handshakes that fail, connections that end, and peers that misbehave.

use std::time::Duration;

use proptest::prelude::*;
use weft_protocol::{Cookie, Event, Failure, Fault, NicError, Route};

use crate::network::{CONNECT_TIMEOUT, Shape, World};

proptest! {
    #![proptest_config(crate::seeded(64))]

    #[test]
    fn an_oversized_send_fails_both_ends_and_writes_nothing(seed: u64, len in 11..600u32, send_first: bool) {
        let (mut world, pipe) = World::pair(seed);
        let (source, target) = (world.register(0, vec![1; len as usize], true), world.register(1, vec![0; 10], true));
        let oversized = Failure::Oversized { len, capacity: 10 };
        if send_first {
            world.send(pipe, source, 0).unwrap();
            world.settle();
        }
        let request = world.receive(pipe, &[(target, 0)]).unwrap().unwrap();
        let failure = world.until(|world| {
            world.tick();
            world.send(pipe, source, 0).err()
        });
        prop_assert_eq!(&failure, &oversized);
        world.settle();
        prop_assert_eq!(world.test(1, pipe.receiver, request), Err(oversized.clone()));
        prop_assert_eq!(world.receive(pipe, &[(target, 0)]), Err(oversized));
        prop_assert_eq!(world.read(1, target), [0; 10]);
        prop_assert!(!world.nodes[1].endpoint.is_using(target.region));
    }

    #[test]
    fn what_was_sent_before_a_close_arrives_and_then_receives_fail(seed: u64, lens in prop::collection::vec(0..600usize, 0..6)) {
        let (mut world, pipe) = World::pair(seed);
        let targets: Vec<_> = (0..=lens.len()).map(|_| world.register(1, vec![0; 600], true)).collect();
        let receives: Vec<_> = targets.iter().map(|&target| world.receive(pipe, &[(target, 0)]).unwrap().unwrap()).collect();
        world.on(1, |endpoint, nic| endpoint.tick(nic, std::time::Instant::now()));
        for &len in &lens {
            let source = world.register(0, vec![7; len], true);
            let request = world.until(|world| world.send(pipe, source, 0).unwrap());
            world.until(|world| world.test(0, pipe.sender, request).unwrap());
        }
        world.on(0, |endpoint, nic| endpoint.close(nic, pipe.sender));
        prop_assert!(!world.nodes[0].endpoint.is_drained(), "the receiver has confirmed nothing");
        world.settle();
        prop_assert!(world.nodes[0].endpoint.is_drained());
        for (&request, &len) in receives.iter().zip(&lens) {
            prop_assert_eq!(world.test(1, pipe.receiver, request), Ok(Some(vec![len as u32])));
        }
        prop_assert_eq!(world.test(1, pipe.receiver, receives[lens.len()]), Err(Failure::PeerClosed));
        prop_assert!(targets.iter().all(|target| !world.nodes[1].endpoint.is_using(target.region)));
    }

    /// The network panics if it touches a region that `is_using` has let go.
    #[test]
    fn memory_is_in_use_for_as_long_as_a_write_can_land(seed: u64, delay in 0..40usize, sender_aborts: bool) {
        let (mut world, pipe) = World::pair(seed);
        let (source, target) = (world.register(0, vec![1; 1000], true), world.register(1, vec![0; 1000], true));
        let request = world.receive(pipe, &[(target, 0)]).unwrap().unwrap();
        let mut sent = false;
        for round in 0..400 {
            if round == delay {
                world.on(usize::from(!sender_aborts), |endpoint, nic| endpoint.abort(nic));
            }
            sent = sent || world.send(pipe, source, 0).map_or(true, |request| request.is_some());
            world.wires.borrow_mut().step();
            world.tick();
            for (node, region) in [(0, source.region), (1, target.region)] {
                if sent && !world.nodes[node].endpoint.is_using(region) {
                    world.host(node, |host| host.regions[region as usize].registered = false);
                }
            }
        }
        match world.test(1, pipe.receiver, request) {
            Ok(sizes) => prop_assert_eq!((sizes, world.host(1, |host| host.regions[0].bytes.clone())), (Some(vec![1000]), vec![1; 1000])),
            Err(failure) => prop_assert_eq!(failure, if sender_aborts { Failure::PeerAborted } else { Failure::Aborted }),
        }
    }

    #[test]
    fn ends_that_disagree_both_name_the_difference(seed: u64) {
        let shape = |terms| Shape { terms, ..Shape::default() };
        let mut world = World::new(seed, 0.2, &[shape("A=1\nB=2\n"), shape("A=1\nB=3\n")]);
        let disagreement = |ours: &str, theirs: &str| Err(Failure::Disagreement { ours: ours.into(), theirs: theirs.into() });
        prop_assert_eq!(world.try_connect(0, 1), [disagreement("B=2", "B=3"), disagreement("B=3", "B=2")]);
        world.settle();
        prop_assert!((0..2).all(|node| world.host(node, |host| host.routes.is_empty())));
    }

    #[test]
    fn junk_is_dropped_and_counted(seed: u64, packets in prop::collection::vec((1..12u8, prop::collection::vec(any::<u8>(), 0..80)), 1..20), cookie: u32) {
        let (mut world, pipe) = World::pair(seed);
        let (source, target) = (world.register(0, vec![1; 500], true), world.register(1, vec![0; 500], true));
        let request = world.receive(pipe, &[(target, 0)]).unwrap().unwrap();
        for (kind, rest) in &packets {
            world.wires.borrow_mut().inject(1, Event::Packet([&[*kind], &rest[..]].concat().into()));
        }
        // Among these is the cookie of a whole message for the posted buffer, whatever its generation.
        for cookie in (0..64).map(|generation| generation << 6).chain([cookie]) {
            world.wires.borrow_mut().inject(1, Event::Landed { from: Some(Route(0x900)), cookie: Cookie(cookie), len: 1 });
        }
        world.settle();
        prop_assert!(world.nodes[1].endpoint.dropped() >= packets.len() as u64 + 65);
        prop_assert_eq!(world.test(1, pipe.receiver, request), Ok(None));
        world.send(pipe, source, 0).unwrap().unwrap();
        world.settle();
        prop_assert_eq!(world.test(1, pipe.receiver, request), Ok(Some(vec![500])));
    }
}

#[test]
fn a_closed_listener_refuses_and_forgets_the_caller() {
    let mut world = World::new(1, 0.0, &[Shape::default(), Shape::default()]);
    let (listener, handle) = world.on(1, |endpoint, nic| endpoint.listen(nic)).unwrap();
    world.on(1, |endpoint, nic| endpoint.close_listener(nic, listener));
    let now = world.now;
    let failure = world.until(|world| {
        world.tick();
        world.on(0, |endpoint, nic| endpoint.connect(nic, &handle, now)).err()
    });
    assert_eq!(failure, Failure::Refused);
    world.settle();
    assert!((0..2).all(|node| world.host(node, |host| host.routes.is_empty())));
}

#[test]
fn a_connect_that_gets_no_answer_fails_at_its_deadline() {
    let mut world = World::new(1, 0.0, &[Shape::default(), Shape::default()]);
    let (_, handle) = world.on(1, |endpoint, nic| endpoint.listen(nic)).unwrap();
    world.host(1, |host| host.paused = true);
    let start = world.now;
    let mut at = |time| world.on(0, |endpoint, nic| endpoint.connect(nic, &handle, start + time));
    assert_eq!(at(Duration::ZERO), Ok(None));
    assert_eq!(at(CONNECT_TIMEOUT - Duration::from_millis(1)), Ok(None));
    assert_eq!(at(CONNECT_TIMEOUT), Err(Failure::TimedOut(CONNECT_TIMEOUT)));
}

#[test]
fn a_peer_that_has_gone_fails_its_own_connections_alone() {
    let mut world = World::new(1, 0.0, &[Shape::default(), Shape::default(), Shape::default()]);
    let (doomed, other) = (world.connect(0, 1), world.connect(0, 2));
    world.host(1, |host| host.dead = true);
    let source = world.register(0, vec![1; 8], true);
    let [lost, fine] = [doomed, other].map(|pipe| world.send(pipe, source, 0).unwrap().unwrap());
    world.settle();
    assert!(
        matches!(world.test(0, doomed.sender, lost), Err(Failure::Nic(error)) if error.fault == Fault::Peer)
    );
    assert_eq!(world.test(0, other.sender, fine), Ok(Some(vec![8])));
}

fn unattributed() -> Event<'static> {
    Event::Unattributed(NicError { text: "some peer".into(), fault: Fault::Peer })
}

/// Lets `time` pass a second at a time. The peer timeout here equals [`CONNECT_TIMEOUT`].
fn pass(world: &mut World, time: Duration) {
    for _ in 0..time.as_secs() {
        world.now += Duration::from_secs(1);
        world.settle();
    }
}

#[test]
fn a_failure_that_names_no_peer_is_put_down_to_one_that_dies_or_aborts_around_then() {
    for (aborts, error_comes_first) in [(false, false), (false, true), (true, false), (true, true)]
    {
        let mut world = World::new(1, 0.0, &[Shape::default(), Shape::default(), Shape::default()]);
        let (doomed, other) = (world.connect(1, 0), world.connect(2, 0));
        let target = world.register(0, vec![0; 8], true);
        let request = world.receive(doomed, &[(target, 0)]).unwrap().unwrap();
        world.settle();
        if error_comes_first {
            world.wires.borrow_mut().inject(0, unattributed());
        }
        match aborts {
            true => world.on(1, |endpoint, nic| endpoint.abort(nic)),
            false => world.host(1, |host| host.dead = true),
        }
        let failure = world.until(|world| {
            pass(world, Duration::from_secs(1));
            world.test(0, doomed.receiver, request).err()
        });
        assert!(!failure.to_string().contains("some peer"), "{failure}");
        if !error_comes_first {
            world.wires.borrow_mut().inject(0, unattributed());
        }
        pass(&mut world, 2 * CONNECT_TIMEOUT);
        assert!(world.receive(other, &[(target, 0)]).is_ok());
    }
}

/// The dead peer may be a coincidence, and nothing else would end the wait for the lost write.
#[test]
fn a_receive_that_such_a_failure_may_have_hit_does_not_wait_for_ever() {
    let mut world = World::new(1, 0.0, &[Shape::default(), Shape::default(), Shape::default()]);
    let (_doomed, other) = (world.connect(1, 0), world.connect(2, 0));
    let target = world.register(0, vec![0; 8], true);
    let request = world.receive(other, &[(target, 0)]).unwrap().unwrap();
    world.settle();
    world.on(1, |endpoint, nic| endpoint.abort(nic));
    world.wires.borrow_mut().inject(0, unattributed());
    pass(&mut world, CONNECT_TIMEOUT + Duration::from_secs(2));
    assert_eq!(world.test(0, other.receiver, request).unwrap_err().to_string(), "some peer");
}

#[test]
fn a_failure_that_names_no_peer_fails_all_connections_if_every_peer_lives() {
    let (mut world, pipe) = World::pair(1);
    let target = world.register(1, vec![0; 8], true);
    let request = world.receive(pipe, &[(target, 0)]).unwrap().unwrap();
    world.wires.borrow_mut().inject(1, unattributed());
    pass(&mut world, CONNECT_TIMEOUT - Duration::from_secs(1));
    assert_eq!(world.test(1, pipe.receiver, request), Ok(None));
    pass(&mut world, Duration::from_secs(3));
    assert_eq!(world.test(1, pipe.receiver, request).unwrap_err().to_string(), "some peer");
    assert_eq!(world.send(pipe, weft_protocol::Buffer::EMPTY, 0), Err(Failure::PeerAborted));
}

#[test]
fn a_closed_connection_is_forgotten_if_the_peer_never_answers() {
    let (mut world, pipe) = World::pair(1);
    world.on(0, |endpoint, nic| endpoint.close(nic, pipe.sender));
    let later = world.now + Duration::from_secs(11);
    world.until(|world| {
        world.on(0, |endpoint, nic| endpoint.tick(nic, later));
        world.host(0, |host| host.routes.is_empty()).then_some(())
    });
    assert!(world.nodes[0].endpoint.is_drained());
}

#[test]
fn eager_messages_outlive_a_sender_that_exits_without_closing() {
    for on_host in [true, false] {
        let (mut world, pipe) = World::pair(1);
        for byte in 1..=3 {
            let source = world.register(0, vec![byte; 8], true);
            let request = world.send(pipe, source, 0).unwrap().unwrap();
            world.until(|world| world.test(0, pipe.sender, request).unwrap());
        }
        world.settle();
        world.host(0, |host| host.dead = true);
        let mut receive = || {
            let target = world.register(1, vec![0; 8], on_host);
            let request = world.receive(pipe, &[(target, 0)])?.unwrap();
            world.settle();
            world.test(1, pipe.receiver, request).map(|sizes| sizes.map(|_| world.read(1, target)))
        };
        for byte in 1..=3 {
            assert_eq!(receive(), Ok(Some(vec![byte; 8])));
        }
        assert!(matches!(receive(), Err(Failure::Nic(error)) if error.fault == Fault::Peer));
    }
}
