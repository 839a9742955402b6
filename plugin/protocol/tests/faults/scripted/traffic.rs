//! How messages are matched, packed and spread.

use weft_protocol::MAX_CONNECTIONS;

use super::*;

#[test]
fn grants_travel_together_and_ride_with_a_small_message() {
    let (mut rig, there) = Rig::pair(1, calm(2));
    let (back, reply) = (rig.connect(1, 0), rig.lend(1, vec![1; 8], true));
    let before = rig.host(1).packets_sent;
    (0..8).for_each(|_| _ = rig.expect(there, 8, true));
    assert_eq!(rig.host(1).packets_sent, before);
    rig.send(back, reply, 0).unwrap().unwrap();
    rig.settle();
    assert_eq!(rig.host(1).packets_sent, before + 1);
}

#[test]
fn a_send_waits_until_its_tag_is_in_the_oldest_group() {
    let (mut rig, pipe) = Rig::pair(2, calm(2));
    let [first, second, message] = [1, 1, 0].map(|rank| rig.lend(rank, vec![1; 8], true));
    rig.receive(pipe, first, 1).and(rig.receive(pipe, second, 2)).unwrap();
    rig.settle();
    let is_started = [2, 1, 2].map(|tag| rig.send(pipe, message, tag).unwrap().is_some());
    assert_eq!(is_started, [false, true, true]);
}

#[test]
fn large_messages_load_the_rails_evenly() {
    let (mut rig, pipe) = Rig::pair(3, Scenario { rails: vec![4; 2], ..calm(2) });
    rig.expect(pipe, 4096, true);
    rig.deliver(pipe, vec![1; 4096]);
    assert!(rig.report(0, 0).rails.iter().map(|rail| rail.traffic.sent_bytes).eq([1024; 4]));
}

/// The network panics if the completion queue is overrun.
#[test]
fn more_receives_than_the_completion_queue_holds_are_served_last_to_first() {
    let mut rig = Rig::new(4, calm(2));
    let pipes: Vec<_> = (0..300).map(|_| rig.connect(0, 1)).collect();
    let receives: Vec<_> = pipes.iter().map(|&pipe| rig.expect(pipe, 1000, true).1).collect();
    rig.settle();
    // Every write lands before the receiver looks.
    rig.host(1).stopped_until = Micros::MAX;
    pipes.iter().rev().for_each(|&pipe| rig.deliver(pipe, vec![1; 1000]));
    for (pipe, request) in pipes.into_iter().zip(receives) {
        assert_eq!(rig.until(|rig| rig.received(pipe, request).unwrap()), [1000]);
    }
    assert!(rig.nodes[1].has_overflowed());
}

#[test]
fn each_communicator_gets_its_own_comm_from_a_listener_until_the_backlog_is_full() {
    let mut rig = Rig::new(1, calm(2));
    let (_, handle) = rig.listen(1);
    let dial = |rig: &mut Rig, owner| {
        rig.on(0, |it, nic| it.connect(nic, Communicator(owner), &handle, nic.now())).transpose()
    };
    assert!((0..1024).all(|owner| dial(&mut rig, owner).is_none()));
    rig.settle();
    assert!((0..1024).all(|owner| matches!(dial(&mut rig, owner), Some(Ok(_)))));
    assert_eq!(rig.until(|rig| dial(rig, 0)), Err(Box::new(Failure::Refused)));
}

#[test]
fn a_message_is_eager_behind_an_unfinished_write_only_where_that_is_allowed() {
    for is_eager_behind_writes in [false, true] {
        let options = Options { is_eager_behind_writes, ..Options::default() };
        let endpoint = |nic: &mut SimNic| nic.endpoint(nic.config(), 32, options);
        let mut rig = Rig::build(5, calm(2), |nics| nics.iter_mut().map(endpoint).collect());
        let pipe = rig.connect(0, 1);
        let [large, small] = [4096, 8].map(|len| rig.lend(0, vec![1; len], true));
        rig.expect(pipe, 4096, true);
        rig.settle();
        rig.send(pipe, large, 0).unwrap().unwrap();
        assert_eq!(rig.send(pipe, small, 0).unwrap().is_some(), is_eager_behind_writes);
        rig.settle();
        assert!(rig.send(pipe, small, 0).unwrap().is_some(), "the write has ended");
    }
}

#[test]
fn eager_messages_that_are_sent_in_place_move_on_to_other_rails() {
    let options = Options { copied_bytes: Some(0), ..Options::default() };
    let endpoint = |nic: &mut SimNic| nic.endpoint(nic.config(), 128, options);
    let scenario = Scenario { capacity: 256, fails_over: true, ..calm(2) };
    let mut rig = Rig::build(6, scenario, |nics| nics.iter_mut().map(endpoint).collect());
    let (pipes, message) = ([(); 4].map(|()| rig.connect(0, 1)), rig.lend(0, vec![1; 8], true));
    for pipe in pipes.repeat(8) {
        rig.send(pipe, message, 0).unwrap().unwrap();
    }
    assert_eq!(
        Vec::from_iter(rig.report(0, 0).rails.iter().map(|it| it.traffic.sent_messages)),
        [16; 2]
    );
}

/// NCCL's LL protocol sends from host memory into the GPU's, where an eager message needs an upload.
#[test]
fn a_send_to_gpu_memory_looks_for_its_grant_before_it_is_eager() {
    let (mut rig, pipe) = Rig::pair(7, Scenario { fails_over: true, ..calm(2) });
    rig.expect(pipe, 8, false);
    rig.deliver(pipe, vec![1; 8]);
    rig.settle();
    let (message, before) = (rig.lend(0, vec![1; 8], true), rig.host(0).packets_sent);
    rig.expect(pipe, 8, false);
    rig.host(0).stopped_until = Micros::MAX;
    (0..20).for_each(|_| rig.step());
    rig.host(0).stopped_until = 0;
    rig.send(pipe, message, 0).unwrap().unwrap();
    assert_eq!(rig.host(0).packets_sent, before);
}

#[test]
fn a_receive_fails_if_its_write_or_its_upload_is_dropped_at_the_target() {
    for (len, sender_closes) in [(4096, false), (4096, true), (8, false), (8, true)] {
        let (mut rig, pipe) = Rig::pair(8, calm(2));
        rig.host(1).drops_until = Micros::MAX;
        // The small message is eager.
        let early = (len > 8).then(|| rig.expect(pipe, len, false));
        rig.deliver(pipe, vec![1; len]);
        let (_, request) = early.unwrap_or_else(|| rig.expect(pipe, len, false));
        if sender_closes {
            rig.close_sender(pipe);
        }
        let (waited, failure) = rig.await_failure(pipe, request);
        assert_eq!(failure, Failure::Dropped);
        assert!((12 * SECOND..=26 * SECOND).contains(&waited), "{waited}");
    }
}

#[test]
fn an_upload_that_waits_for_room_is_not_taken_for_dropped() {
    let (mut rig, pipe) = Rig::pair(9, calm(2));
    rig.deliver(pipe, vec![1; 8]);
    rig.settle();
    rig.net().scenario.refusals = 1.0;
    let (_, request) = rig.expect(pipe, 8, false);
    rig.pass(30 * SECOND);
    assert_eq!(rig.received(pipe, request), Ok(None));
    rig.net().scenario.refusals = 0.0;
    assert_eq!(rig.until(|rig| rig.received(pipe, request).unwrap()), [8]);
}

#[test]
fn a_listener_past_the_limit_is_refused_until_another_closes() {
    let mut rig = Rig::new(1, calm(2));
    let (first, _) = rig.listen(0);
    rig.on(0, |it, nic| {
        assert!((1..MAX_CONNECTIONS).all(|_| it.listen(nic, OWNER).is_ok()));
        assert_eq!(it.listen(nic, OWNER).err(), Some(Failure::TooManyConnections(MAX_CONNECTIONS)));
        it.close_listener(nic, first);
        assert!(it.listen(nic, OWNER).is_ok());
    });
}
