//! GIN groups: joining, windows, and ranks that are late, dead or wrong.

use std::time::Duration;

use weft_protocol::gin::{Group, Options, Place, Record, Signal};
use weft_protocol::wire::{Action, Control};
use weft_status::Awaited;

use super::*;
use crate::gpu::{Delivery, Gpu};
use crate::scenario::PEER_TIMEOUT;

struct Rank {
    group: Group,
    gpu: Gpu,
    handle: Handle,
}

impl Node for Rank {
    fn drive(&mut self, nic: &mut SimNic) {
        self.gpu.work();
        self.group.tick(nic, &mut self.gpu, nic.now());
    }
}

impl Rig<Rank> {
    fn join(seed: u64, scenario: Scenario, direct: bool) -> Self {
        let pulls = scenario.keepalive;
        let mut rig = Self::build(seed, scenario, |nics| {
            let handles: Vec<_> = nics.iter_mut().map(SimNic::handle).collect();
            let rank = |nic: &mut SimNic| {
                let (options, rank) =
                    (Options { direct, flushes: true, reads: true, pulls }, nic.rank);
                let group = Group::new(nic, nic.config(), options, (&handles, rank), nic.now());
                Rank { group: group.unwrap(), gpu: Gpu::new(nic), handle: handles[rank].clone() }
            };
            nics.iter_mut().map(rank).collect()
        });
        rig.gather();
        rig
    }

    fn gather(&mut self) {
        self.until(|rig| {
            rig.nodes.iter().all(|it| !it.group.is_gathering().unwrap()).then_some(())
        });
    }

    fn add_window(&mut self, rank: usize, own: Option<Buffer>) -> u32 {
        self.on(rank, |it, nic| it.group.add_window(nic, own)).unwrap()
    }

    /// The start of a blank window of two ranks, and their parts of it.
    fn window(&mut self, len: usize, on_host: bool) -> (Place, [Buffer; 2]) {
        let parts = [0, 1].map(|rank| self.lend(rank, vec![0; len], on_host));
        let [window, _] = [0, 1].map(|rank| self.add_window(rank, Some(parts[rank])));
        self.gather();
        (Place { window, offset: 0 }, parts)
    }

    /// Rank 0 writes to rank 1, and signals. The GPU checks that the data is flushed when that shows.
    fn put_with_signal(&mut self, (at, parts): (Place, [Buffer; 2])) -> usize {
        const BYTES: &[u8] = &[7; 9000];
        let (data, len) = (Place { offset: 8, ..at }, BYTES.len() as u64);
        self.host(0).memory.fill(parts[0].address() + 8, BYTES);
        let delivery = Delivery { target: parts[1].slice(8, len), bytes: BYTES };
        self.nodes[1].gpu.promises[0].push_back((delivery, Some(1)));
        self.nodes[0].group.put(1, data, data, len, Some(Signal { at, value: 1 })).unwrap()
    }
}

#[test]
fn a_report_names_the_rank_that_does_not_answer() {
    let mut rig = Rig::join(1, calm(2), true);
    let (place, _) = rig.window(1000, true);
    rig.nodes[0].group.get(1, place, place, 700).unwrap();
    rig.add_window(0, None);
    let then = rig.nics[0].now() + Duration::from_secs(3);
    let report = rig.nics[0].collect(|nic, start| rig.nodes[0].group.report(nic, then, start));
    let peer = &report.peers[report.stalls[0].peer];
    assert_eq!((peer.gin_rank, &*peer.host), (Some(1), "høst1"));
    let stalls = report.stalls.iter().map(|it| (it.awaits, it.bytes));
    assert!(stalls.eq([(Awaited::Data, 700), (Awaited::Window, 0)]), "{report:?}");
}

#[test]
fn a_dead_rank_ends_a_registration_on_all_others() {
    for (ranks, dead) in (2..=6).flat_map(|ranks| (0..ranks).map(move |dead| (ranks, dead))) {
        let mut rig = Rig::join(dead as u64, calm(ranks), false);
        rig.host(dead).gone = true;
        let mut living = (0..ranks).filter(|&rank| rank != dead);
        living.clone().for_each(|rank| _ = rig.add_window(rank, None));
        rig.pass(3 * SECOND);
        assert!(living.all(|rank| rig.nodes[rank].group.is_gathering().is_err()));
    }
}

/// A NIC has few address handles, and most ranks of a large group never talk.
#[test]
fn ranks_meet_in_logarithmically_many_packets_and_routes() {
    for ranks in [1usize, 2, 3, 5, 8, 33, 100] {
        let rig = Rig::join(1, Scenario { fails_over: true, ..calm(ranks) }, false);
        // A round takes a packet for each 8 KiB, which holds 25 ranks' records here, and has two partners on two rails.
        let rounds = ranks.next_power_of_two().ilog2() as usize;
        let packets = rounds + (ranks / 25).max(1);
        for host in &rig.net().hosts {
            let routes: usize = host.rails.iter().map(|rail| rail.routes.len()).sum();
            assert!(host.packets_sent <= packets && routes <= rounds * 4, "{ranks} ranks");
        }
    }
}

#[test]
fn a_rank_that_is_an_hour_late_is_waited_for_and_one_that_cannot_register_spoils_only_that_window()
{
    let mut rig = Rig::join(1, calm(2), false);
    rig.add_window(0, Some(Buffer::EMPTY));
    rig.pass(3600 * SECOND);
    assert_eq!(rig.nodes[0].group.is_gathering(), Ok(true));
    rig.add_window(1, None);
    rig.gather();
    let failure = Failure::Rank { rank: 1, host: "høst1".into(), cause: Failure::NoWindow.into() };
    assert_eq!(rig.nodes[0].group.window_outcome(), Err(failure));
    rig.window(8, true);
    assert_eq!(rig.nodes[0].group.window_outcome(), Ok(()));
}

#[test]
fn where_the_gpu_needs_a_flush_a_signal_waits_for_one() {
    let mut rig = Rig::join(1, Scenario { rails: vec![4; 2], ..calm(2) }, true);
    let window = rig.window(10_000, false);
    rig.put_with_signal(window);
    rig.until(|rig| (rig.nodes[1].gpu.submitted == 1).then_some(()));
    assert!(rig.host(1).memory.is_flushed(window.1[1]));
}

/// A flush reads the first GPU window, which here is one that is still being made.
#[test]
fn a_window_that_another_rank_could_not_register_is_not_removed_under_a_flush() {
    let mut rig = Rig::join(1, calm(2), true);
    let (window, own) = (rig.window(10_000, true), rig.lend(1, vec![0; 8], false));
    let spoilt = rig.add_window(1, Some(own));
    rig.settle();
    rig.host(1).stopped_until = Micros::MAX;
    let put = rig.put_with_signal(window);
    rig.until(|rig| rig.nodes[0].group.test(put).unwrap().then_some(()));
    rig.net().run_for(1000);
    rig.host(1).rails.iter_mut().for_each(|rail| rail.slow_until = Micros::MAX);
    (0..10).for_each(|_| rig.on(1, Node::drive));
    rig.host(1).rails.iter_mut().for_each(|rail| rail.slow_until = 0);
    rig.host(1).stopped_until = 0;

    rig.add_window(0, None);
    rig.gather();
    assert!(rig.nodes[1].group.window_outcome().is_err());
    assert!(!rig.nodes[1].group.try_remove_window(spoilt));
    rig.until(|rig| rig.nodes[1].group.try_remove_window(spoilt).then_some(()));
    rig.host(1).memory.take_back(own);
    rig.settle();
    assert!(rig.nodes[1].gpu.promises[0].is_empty(), "the signal never showed");
}

#[test]
fn an_offset_outside_a_window_from_a_peer_is_an_error_and_writes_nothing() {
    for (offset, kind) in
        [57, 64, u64::MAX - 3].into_iter().flat_map(|it| [(it, 0), (it, 1), (it, 2)])
    {
        let mut rig = Rig::join(1, calm(2), false);
        let (start, parts) = rig.window(64, true);
        let (seq, at) = (rig.nodes[0].handle.listener.first_seq(), Place { offset, ..start });
        let (action, data) = match kind {
            0 => (Action::None, Some((at, 8))),
            1 => (Action::Signal { at, value: 1 }, None),
            _ => (Action::Get { request: 0, from: at, to: start, len: 8 }, None),
        };
        let mut packet = Vec::new();
        Control::Operation { seq, ack: seq, action, data }
            .encode(rig.nodes[1].handle.listener, &mut packet);
        packet.extend(data.iter().flat_map(|_| [1; 8]));
        rig.inject(1, Event::Packet(packet.into()));
        rig.until(|rig| rig.nodes[0].group.check().err());
        let Err(Failure::Rank { rank: 0, cause, .. }) = rig.nodes[1].group.check() else {
            panic!("rank 0 was not blamed");
        };
        assert!(matches!(*cause, Failure::OutsideWindow { .. }), "{cause}");
        assert!((0..2).all(|rank| rig.read(rank, parts[rank]) == [0; 64]));
    }
}

/// Rank 3 is no neighbour of rank 0, and would wait for its signal for ever.
#[test]
fn a_rank_that_leaves_with_a_signal_undelivered_is_taken_for_dead() {
    let mut rig = Rig::join(1, calm(8), true);
    let parts: Vec<_> = (0..8).map(|rank| rig.lend(rank, vec![0; 8], true)).collect();
    let window = (0..8).map(|rank| rig.add_window(rank, Some(parts[rank]))).max().unwrap();
    rig.gather();
    rig.settle();
    // Rank 3 has no receive for a packet until rank 0 has gone.
    rig.host(3).stopped_until = Micros::MAX;
    rig.host(3).unseen = vec![3; 1000];
    rig.net().scenario.receives = 1000;
    let at = Place { window, offset: 0 };
    rig.nodes[0].group.put(3, at, at, 0, Some(Signal { at, value: 1 })).unwrap();
    rig.nodes[0].group.leave();
    (0..1000).for_each(|_| rig.step());
    rig.host(0).gone = true;
    rig.host(3).stopped_until = 0;
    rig.host(3).unseen.clear();
    rig.pass(10 * SECOND);
    assert_eq!(rig.read(3, parts[3]), [0; 8]);
    assert!(matches!(rig.nodes[3].group.check(), Err(Failure::Rank { rank: 0, .. })));
}

/// Rank 0 waits only for a signal, so it has no cause to ask, and rank 1 keeps its rails open.
#[test]
fn a_rank_that_has_failed_says_so_again_where_its_close_can_vanish() {
    for (seed, has_lost_its_peer) in (0..20).flat_map(|seed| [(seed, false), (seed, true)]) {
        let mut rig = Rig::join(seed, Scenario { keepalive: true, ..calm(2) }, false);
        let (place, _) = rig.window(8, true);
        rig.pass(3 * SECOND);
        let end = rig.net().now + SECOND / 2;
        rig.host(1).lossy_until = end;
        if has_lost_its_peer {
            rig.host(0).gone = true;
            rig.nodes[1].group.put(0, place, place, 8, None).unwrap();
            rig.on(1, Node::drive);
            rig.net().run_for(1000);
            rig.host(0).gone = false;
        } else {
            rig.nodes[1].group.abort();
        }
        rig.settle();
        assert!(rig.nodes[1].group.check().is_err());
        rig.pass(3 * SECOND);
        assert!(rig.nodes[0].group.check().is_err(), "seed {seed}");
    }
}

#[test]
fn a_get_needs_nothing_of_its_target_unless_it_could_overtake_a_put() {
    let mut rig = Rig::join(1, calm(2), true);
    let (place, parts) = rig.window(200, true);
    let behind = Place { offset: 100, ..place };
    let get = |rig: &mut Rig<Rank>| rig.nodes[0].group.get(1, place, behind, 100).unwrap();
    let is_done = |rig: &mut Rig<Rank>, request| rig.nodes[0].group.test(request).unwrap();
    let first = get(&mut rig);
    rig.until(|rig| is_done(rig, first).then_some(()));
    for round in 1..=2 {
        rig.host(1).memory.fill(parts[1].address(), &[round; 100]);
        rig.host(1).stopped_until = Micros::MAX;
        let read = get(&mut rig);
        rig.until(|rig| is_done(rig, read).then_some(()));
        assert_eq!(rig.read(0, parts[0])[100..], [round; 100]);

        rig.host(0).memory.fill(parts[0].address(), &[9; 100]);
        let put = rig.nodes[0].group.put(1, place, place, 100, None).unwrap();
        rig.until(|rig| is_done(rig, put).then_some(()));
        let asked = get(&mut rig);
        (0..100).for_each(|_| rig.step());
        assert!(!is_done(&mut rig, asked));
        rig.host(1).stopped_until = 0;
        rig.until(|rig| is_done(rig, asked).then_some(()));
        assert_eq!(rig.read(0, parts[0])[100..], [9; 100]);
    }
}

#[test]
fn a_pull_from_a_stopped_rank_is_waited_for_and_holds_its_window_but_later_ones_are_dropped() {
    const LEN: usize = 100_000;
    let scenario = Scenario { keepalive: true, writes_need_target: true, ..calm(2) };
    let mut rig = Rig::join(1, scenario, false);
    let (place, parts) = rig.window(2 * LEN, true);
    rig.host(0).memory.fill(parts[0].address(), &[7; 2 * LEN]);
    let put = |rig: &mut Rig<Rank>, offset| {
        let at = Place { offset, ..place };
        let request = rig.nodes[0].group.put(1, at, at, LEN as u64, None).unwrap();
        rig.on(0, Node::drive);
        request
    };
    let first = put(&mut rig, 0);
    rig.host(0).stopped_until = Micros::MAX;
    for _ in 0..300 {
        rig.net().run_for(SECOND);
        rig.step();
    }
    assert!(!rig.nodes[1].group.try_remove_window(place.window));
    rig.host(0).stopped_until = 0;
    for request in [first, put(&mut rig, LEN as u64)] {
        rig.net().run_for(SECOND);
        rig.until(|rig| rig.nodes[0].group.test(request).unwrap().then_some(()));
    }
    assert!(rig.nodes[1].group.try_remove_window(place.window));
    assert!(rig.read(1, parts[1]) == [[7; LEN], [0; LEN]].concat());
}

/// NCCL's reduce-scatter returns credits that nobody awaits, to ranks that may have finished.
#[test]
fn a_signal_alone_to_a_rank_that_has_left_is_dropped_and_a_put_is_an_error() {
    for (keepalive, steps, has_gone) in [false, true]
        .into_iter()
        .flat_map(|tcp| [(tcp, 0, false), (tcp, 2, false), (tcp, 1000, false), (tcp, 1000, true)])
    {
        let mut rig = Rig::join(1, Scenario { keepalive, ..calm(2) }, !keepalive);
        let (at, _) = rig.window(64, true);
        rig.settle();
        rig.nodes[1].group.leave();
        (0..steps).for_each(|_| rig.step());
        rig.host(1).gone = has_gone;
        rig.nodes[1].gpu.promises[0].extend([(Delivery::NOTHING, Some(1)); 3]);
        let mut signal = || rig.nodes[0].group.put(1, at, at, 0, Some(Signal { at, value: 1 }));
        let signals = [(); 3].map(|()| signal().unwrap());
        rig.settle();
        rig.host(1).gone = true;
        rig.pass(2 * PEER_TIMEOUT);
        assert_eq!(signals.map(|signal| rig.nodes[0].group.test(signal)), [const { Ok(true) }; 3]);

        rig.nodes[0].group.put(1, at, at, 8, None).unwrap();
        rig.pass(SECOND);
        assert!(matches!(rig.nodes[0].group.check(), Err(Failure::Rank { rank: 1, .. })));
    }
}

#[test]
fn records_are_gathered_between_windows() {
    for ranks in [1, 2, 5, 8] {
        let mut rig = Rig::join(1, calm(ranks), false);
        for round in 0..3 {
            let records: Vec<Record> =
                (0..ranks).map(|rank| [round * 16 + rank as u8; _]).collect();
            rig.nodes.iter_mut().zip(&records).for_each(|(it, own)| it.group.gather(own).unwrap());
            rig.gather();
            assert!(rig.nodes.iter_mut().all(|it| it.group.take_records() == records));
            (0..ranks).for_each(|rank| _ = rig.add_window(rank, Some(Buffer::EMPTY)));
            rig.gather();
            assert!(rig.nodes.iter().all(|it| it.group.window_outcome().is_ok()));
        }
    }
}

/// A rank that leaves tells only those that it knows of, and a read tells it nothing.
#[test]
fn a_rank_that_was_only_read_from_leaves_in_good_order() {
    let mut rig = Rig::join(1, calm(8), true);
    let parts: Vec<_> = (0..8).map(|rank| rig.lend(rank, vec![0; 8], true)).collect();
    let window = (0..8).map(|rank| rig.add_window(rank, Some(parts[rank]))).max().unwrap();
    rig.gather();
    let place = Place { window, offset: 0 };
    for _ in 0..2 {
        let get = rig.nodes[0].group.get(3, place, place, 8).unwrap();
        rig.until(|rig| rig.nodes[0].group.test(get).unwrap().then_some(()));
    }
    (1..=3).for_each(|rank| rig.nodes[rank].group.leave());
    rig.settle();
    (1..=3).for_each(|rank| rig.host(rank).gone = true);
    rig.pass(10 * SECOND);
    assert_eq!(rig.nodes[0].group.check(), Ok(()));
}

#[test]
fn a_pulled_get_fills_a_window_that_is_being_removed() {
    const LEN: usize = 100_000;
    let mut rig = Rig::join(1, Scenario { keepalive: true, ..calm(2) }, false);
    let (place, parts) = rig.window(LEN, true);
    rig.host(1).memory.fill(parts[1].address(), &[7; LEN]);
    rig.nodes[0].group.get(1, place, place, LEN as u64).unwrap();
    rig.until(|rig| rig.nodes[0].group.try_remove_window(place.window).then_some(()));
    assert!(rig.read(0, parts[0]) == [7; LEN]);
}

/// The target of a pull has nothing on its way, so its kernel never learns of the break.
#[test]
fn a_pull_that_never_ends_from_a_rank_that_answers_is_an_error_on_both() {
    let mut rig = Rig::join(1, Scenario { keepalive: true, ..calm(2) }, false);
    let (place, _) = rig.window(100_000, true);
    rig.host(0).ignores_reads = true;
    rig.nodes[0].group.put(1, place, place, 100_000, None).unwrap();
    for _ in 0..2 * PEER_TIMEOUT / SECOND + 4 {
        rig.net().run_for(SECOND);
        (0..20).for_each(|_| rig.step());
    }
    let lost = Failure::Rank { rank: 0, host: "høst0".into(), cause: Failure::Lost.into() };
    assert_eq!(rig.nodes[1].group.check(), Err(lost));
    assert!(rig.nodes[0].group.check().is_err());
}

#[test]
fn the_signals_of_puts_that_start_together_share_a_packet() {
    let mut rig = Rig::join(1, calm(2), true);
    let (at, _) = rig.window(10_000, false);
    let (data, before) = (Place { offset: 8, ..at }, rig.host(0).packets_sent);
    for _ in 0..4 {
        rig.nodes[0].group.put(1, data, data, 100, Some(Signal { at, value: 1 })).unwrap();
    }
    rig.on(0, Node::drive);
    assert_eq!(rig.host(0).packets_sent, before + 1);
}
