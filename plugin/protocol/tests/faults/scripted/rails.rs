//! Orders of events on two rails that the seeded simulation meets only once in many thousand seeds.

use weft_protocol::wire::PROBE;

use super::*;

/// Enough for a stripe on each rail.
const LEN: usize = 600;

/// A connection that fails over, with a receive into GPU memory that the sender has heard of.
fn granted(seed: u64) -> (Rig, Pipe, Buffer, RequestId) {
    let (mut rig, pipe) = Rig::pair(seed, Scenario { fails_over: true, ..calm(2) });
    let (target, receive) = rig.expect(pipe, LEN, false);
    rig.settle();
    (rig, pipe, target, receive)
}

/// The stripe is written again by the other rail. The first write could still reach the GPU later,
/// after the buffer has been given back, unless the flush reads through its rail too.
#[test]
fn a_flush_covers_a_write_that_was_taken_for_lost() {
    for seed in 0..8 {
        let (mut rig, pipe, target, receive) = granted(seed);
        rig.host(0).rails[1].loses_next_write = true;
        rig.deliver(pipe, vec![7; LEN]);
        rig.until(|rig| rig.received(pipe, receive).unwrap());
        assert_eq!(rig.report(0, 0).traffic.retries, 1, "no stripe was written again");
        assert!(!rig.host(1).memory.is_flushed(target));

        let flush = rig.on(1, |it, nic| it.flush(nic, pipe.receiver, target)).unwrap().unwrap();
        rig.until(|rig| rig.received(pipe, flush).unwrap());
        assert!(rig.host(1).memory.is_flushed(target));
    }
}

/// The receiver learns on one rail that its sender has gone, before it has read the other.
#[test]
fn what_a_sender_wrote_before_it_left_is_received() {
    for seed in 0..8 {
        let (mut rig, pipe, target, receive) = granted(seed);
        rig.host(1).stopped_until = Micros::MAX;
        rig.deliver(pipe, vec![7; LEN]);
        rig.net().run_for(1000);
        rig.host(0).gone = true;
        rig.host(1).stopped_until = 0;
        // Each poll of rail 1 takes one of these, and leaves the stripe behind them.
        rig.host(1).rails[1].injected.extend((0..200).map(|_| Event::Packet(PROBE.into())));
        let before_the_probe = rig.host(1).packets_sent;
        rig.until(|rig| {
            assert_eq!(rig.received(pipe, receive), Ok(None));
            rig.net().run_for(SECOND);
            (rig.host(1).packets_sent > before_the_probe).then_some(())
        });
        let sizes = rig.until(|rig| rig.received(pipe, receive).unwrap());
        assert_eq!((sizes, rig.read(1, target)), (vec![LEN as u32], vec![7; LEN]));
        assert!(rig.report(1, 0).traffic.errors > 0, "the probe did not fail first");
    }
}

/// A rank's write to itself has no probe to tell it that a rail is back.
#[test]
fn an_eager_message_reaches_the_gpu_after_each_rail_has_failed_in_turn() {
    let (mut rig, pipe) = Rig::pair(1, Scenario { fails_over: true, ..calm(2) });
    rig.deliver(pipe, vec![7; 8]);
    rig.settle();
    let (target, receive) = rig.expect(pipe, 8, false);
    let timeouts = |rig: &Rig| rig.net().counters.get("operations timed out").copied();
    rig.host(1).rails.iter_mut().for_each(|rail| rail.outages.push(0..Micros::MAX));
    // Only the upload is under way, since the grant waits for a call that drives the network.
    rig.net().run_for(1000);
    rig.host(1).rails[0].outages.clear();
    let before = timeouts(&rig);
    assert_eq!(rig.until(|rig| rig.received(pipe, receive).unwrap()), [8]);
    assert!(before == Some(1) && timeouts(&rig) > before && rig.read(1, target) == [7; 8]);
}

#[test]
fn an_upload_fails_over_however_long_the_nic_takes_to_time_out() {
    let waits = (0..4).map(|seed| {
        let scenario = Scenario { fails_over: true, timeout: 60 * SECOND, ..calm(2) };
        let (mut rig, pipe) = Rig::pair(seed, scenario);
        rig.deliver(pipe, vec![7; 8]);
        rig.settle();
        let (_, receive) = rig.expect(pipe, 8, false);
        let now = rig.net().now;
        rig.host(1).rails.iter_mut().for_each(|rail| rail.outages.push(now..now + 1000));
        let is_done = |_: &u64| {
            rig.net().run_for(SECOND);
            (0..100).for_each(|_| rig.step());
            rig.received(pipe, receive).unwrap().is_some()
        };
        (0..70).find(is_done).expect("it hangs")
    });
    assert!(waits.max() > Some(20), "no timeout has outlasted the peer timeout");
}

/// By the time of a later insert the peer may have died, and its address may be another peer's.
#[test]
fn every_address_of_a_peer_is_inserted_as_it_connects() {
    let (rig, _) = Rig::pair(1, Scenario { fails_over: true, ..calm(2) });
    for rank in 0..2 {
        assert!(rig.host(rank).rails[..2].iter().all(|rail| rail.routes.len() == 2));
    }
}

/// The rail has room for one packet, and the probe of one peer holds that for the NIC's timeout.
#[test]
fn probes_of_a_dead_rail_hold_up_no_packet_on_another() {
    let mut rig = Rig::new(1, Scenario { fails_over: true, capacity: 1, ..calm(3) });
    let pipes = [1, 2].map(|to| rig.connect(0, to));
    rig.host(0).rails[1].outages.push(0..Micros::MAX);
    for pipe in pipes {
        rig.expect(pipe, LEN, true);
        rig.deliver(pipe, vec![7; LEN]);
    }
    rig.settle();
    rig.net().scenario.timeout = 5 * SECOND;
    rig.net().run_for(SECOND);
    for pipe in pipes {
        let (_, receive) = rig.expect(pipe, LEN, true);
        rig.step();
        rig.close_sender(pipe);
        assert_eq!(rig.until(|rig| rig.received(pipe, receive).err()), Failure::PeerClosed);
    }
}

/// A cookie counts four attempts, so the fifth would make a late completion of the first count again.
#[test]
fn the_numbers_of_attempts_come_round_only_when_no_late_completion_is_left() {
    let (mut rig, pipe, target, receive) = granted(1);
    let source = rig.lend(0, vec![7; 100], true);
    let mut retried_at = Vec::new();
    rig.host(0).rails.iter_mut().for_each(|rail| rail.loses_next_write = true);
    rig.send(pipe, source, 0).unwrap().unwrap();
    while retried_at.len() < 4 {
        rig.host(0).rails.iter_mut().for_each(|rail| rail.loses_next_write = true);
        rig.net().run_for(100);
        rig.step();
        retried_at.resize(rig.report(0, 0).traffic.retries as usize, rig.net().now);
    }
    assert!(retried_at[3] - retried_at[2] >= 2 * SECOND, "{retried_at:?}");
    rig.host(0).rails.iter_mut().for_each(|rail| rail.loses_next_write = false);
    rig.pass(2 * SECOND);
    assert_eq!(rig.received(pipe, receive), Ok(Some(vec![100])));
    assert_eq!(rig.read(1, target)[..100], [7; 100]);
}
