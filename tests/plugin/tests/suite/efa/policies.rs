//! The choices that only EFA hardware can price, each of which has a setting.

use efa_sim_fi::Network;
use weft_host::MemoryKind::{Cuda, Host};
use weft_host::Pattern;
use weft_host::gin::{Signal, Transfer, Version};
use weft_tests::{KIB, MIB, Message, Slot, Test, finish, libfabric, post, receive_all};

use super::{Start, Variables, assert_delivers, pair, since, solo};
use crate::gin::for_gin;
use crate::gin::team::{Member, Team, assert_holds};

#[test]
fn a_remainder_gets_a_stripe_unless_that_is_off_or_a_least_size_is_set() {
    let (least, round) = ("WEFT_MIN_STRIPE_SIZE", "WEFT_ROUND_STRIPES_UP");
    let cases: [(Variables, _); 4] = [
        (&[], [1, 2, 2, 4]),
        (&[(round, "0")], [1, 1, 2, 3]),
        (&[(least, "131072")], [1, 1, 2, 3]),
        (&[(least, "131072"), (round, "1")], [1, 2, 2, 4]),
    ];
    for (variables, expected) in cases {
        solo("p5", Host, variables).run(|rank| {
            let (sender, receiver) = Start::quiet(rank).connect();
            let writes = || rank.counts::<4>(0, |it| it.writes);
            let stripes = [128 * KIB, 129 * KIB, 300 * KIB, 400 * KIB].map(|size| {
                let (before, message) = (writes(), Message::new(0, size));
                let (from, to) =
                    (Slot::outgoing(&sender, message), Slot::incoming(&receiver, message));
                super::transfer(&sender, from.region(), &receiver, to.region());
                since(before, writes()).iter().sum::<u64>()
            });
            assert_eq!(stripes, expected);
        });
    }
}

#[test]
fn where_the_nic_cannot_write_a_message_of_up_to_eight_packets_is_written_a_packet_at_a_time() {
    let cases: [(Variables, _); 3] = [
        (&[], [true, false]),
        (&[("WEFT_WRITE_IN_PACKETS", "0")], [false, false]),
        (&[("WEFT_MIN_STRIPE_SIZE", "131072")], [false, false]),
    ];
    for (variables, expected) in cases {
        solo("p4d", Host, variables).run(|rank| {
            let (sender, receiver) = Start::quiet(rank).connect();
            let posted = || rank.counts::<4>(0, |it| it.sends + it.writes).iter().sum::<u64>();
            let is_in_packets = [64 * KIB, 65 * KIB].map(|size| {
                let (before, message) = (posted(), Message::new(0, size));
                let (from, to) =
                    (Slot::outgoing(&sender, message), Slot::incoming(&receiver, message));
                super::transfer(&sender, from.region(), &receiver, to.region());
                to.assert_received(size);
                posted() - before >= 8
            });
            assert_eq!(is_in_packets, expected);
        });
    }
}

#[test]
fn a_message_in_gpu_memory_is_eager_where_the_provider_can_send_it() {
    let can = libfabric::version() >= (2, 6);
    let cases: [(_, Variables, _); 4] = [
        ("p5", &[], can),
        ("p5", &[("WEFT_EAGER_FROM_GPU", "0")], false),
        ("p5", &[("WEFT_CHECKSUM", "1")], false),
        ("p4d", &[], false),
    ];
    for (profile, variables, is_eager) in cases {
        solo(profile, Cuda, variables).run(|rank| {
            let (sender, receiver) = Start::new(rank).connect();
            let messages = [Message::new(0, 100)];
            let from = Slot::outgoing(&sender, messages[0]);
            let request = sender.isend(from.region()).unwrap();
            assert_eq!(request.is_some(), is_eager);
            if let Some(request) = request {
                receive_all(&receiver, &messages);
                finish(&sender, request);
            }
        });
    }
}

/// A port that is connected to itself has the grant of a later receive waiting as it sends.
#[test]
fn a_message_joins_the_grants_in_the_low_latency_class_only_up_to_the_size_that_is_set() {
    const ROUNDS: usize = 16;
    for (most, shares) in [(None, false), (Some("99"), false), (Some("100"), true)] {
        let variables = Vec::from_iter(most.map(|it| ("WEFT_LOW_LATENCY_MAX_SIZE", it)));
        solo("p5", Host, &variables).run(|rank| {
            let (sender, receiver) = Start::quiet(rank).connect();
            let messages = Message::series([vec![20 * KIB], vec![100; 2 * ROUNDS]].concat());
            let from = Vec::from_iter(messages.iter().map(|&it| Slot::outgoing(&sender, it)));
            let to = Vec::from_iter(messages.iter().map(|&it| Slot::incoming(&receiver, it)));
            let receive = |index: usize| post(|| receiver.irecv(&[to[index].region()]));
            let send = |index: usize| finish(&sender, post(|| sender.isend(from[index].region())));
            // The first message is too large to be eager, so the grants have come once it has gone.
            let mut receives = Vec::from_iter((0..=ROUNDS).map(receive));
            send(0);
            let writes = || rank.counts::<4>(0, |it| it.writes).iter().sum::<u64>();
            let before = writes();
            for index in 1..=ROUNDS {
                let size = finish(&receiver, receives.remove(0))[0];
                to[index - 1].assert_received(size);
                receives.push(receive(ROUNDS + index));
                send(index);
            }
            assert_eq!(writes() - before < ROUNDS as u64, shares);
        });
    }
}

/// Each of these messages needs a grant, and there are more grants than the receives that a rail
/// posts for packets.
#[test]
fn receives_are_posted_again_in_batches_of_any_size() {
    let messages = Message::series([8, 9 * KIB].repeat(400));
    for batch in ["1", "7", "64"] {
        let test = pair("p5", Host, &[("WEFT_RECEIVE_BATCH", batch), ("WEFT_RAILS", "1")]);
        assert_delivers(test, &messages);
    }
}

/// Two ranks of a GIN group on p5, with host windows.
fn gin_pair(variables: Variables, body: impl Fn(&Network, &mut Member) + Sync) {
    let test = for_gin(Test::solo()).on("p5", Host).with_gpudirect();
    let test = variables.iter().fold(test, |test, (name, value)| test.env(name, value));
    test.run(|rank| {
        let network = rank.network();
        Team::new(Version::Rma15, Host, 2).run(|member| body(&network, member))
    });
}

#[test]
fn a_gin_get_is_an_rdma_read_unless_that_is_off() {
    for (variables, read_bytes) in [(&[][..], 2 * MIB), (&[("WEFT_GIN_GET_BY_READ", "0")], 0)] {
        gin_pair(variables, |network, member| {
            let from = member.window(MIB, Pattern::Seeded(member.rank as u64));
            let (to, peer) = (member.window(MIB, Pattern::Blank), member.next());
            let read = || (0..4).map(|nic| network.counts(0, nic).read_bytes).sum::<u64>();
            // The first get from a rank is never a read: the other rank is asked to write the data.
            member.proxy.get(0, Transfer::new(to.at(0), peer, from.at(0), 8)).unwrap();
            member.drain();
            let before = read();
            member.sync();
            member.proxy.get(0, Transfer::new(to.at(0), peer, from.at(0), MIB)).unwrap();
            member.drain();
            assert_holds(to.memory(), Pattern::Seeded(peer as u64));
            member.sync();
            assert_eq!(read() - before, read_bytes as u64);
        });
    }
}

/// A write that is posted with `FI_MORE` never starts unless a later one rings its rail's doorbell.
#[test]
fn every_run_of_gin_puts_that_share_doorbells_lands() {
    const SIZE: usize = 9 * KIB;
    for batch in ["1", "6", "128"] {
        gin_pair(&[("WEFT_GIN_DOORBELL_BATCH", batch)], |_, member| {
            let (signals, peer) = (member.signals(1), member.next());
            for (round, run) in (1..).zip([2, 5, 9, 200]) {
                let from = member.window(run * SIZE, Pattern::Seeded(round));
                let to = member.window(run * SIZE, Pattern::Blank);
                for at in (0..run).map(|index| index * SIZE) {
                    let put = Transfer::new(from.at(at), peer, to.at(at), SIZE);
                    member.proxy.put(0, Transfer { aggregates: true, ..put }).unwrap();
                }
                member.proxy.signal(0, peer, Signal::inc(signals.at(0))).unwrap();
                member.await_signal(&signals, 0, round);
                assert_holds(to.memory(), Pattern::Seeded(round));
            }
        });
    }
}
