//! What the communicators of a process have in common on a NIC.

use std::sync::Barrier;
use std::thread;

use weft_host::log;
use weft_tests::{KIB, Message, assert_carries, connect_locally, libfabric};

use super::{pair, solo};
use crate::assert_contains;
use crate::fabric::{End, nics};
use crate::faults::stream::Stream;

/// Each communicator has a thread, so they open, insert, register, carry and close at the same
/// time.
#[test]
fn many_communicators_use_as_many_address_handles_as_one() {
    const MORE: usize = 4;
    let efa_fabric_shares = !((2, 2)..(2, 5)).contains(&libfabric::version());
    for (profile, shares) in [("p5", true), ("p4d", efa_fabric_shares)] {
        pair(profile).needing("libfabric 2.5 on the efa fabric", shares).run(|rank| {
            let messages = Message::series([8, 600 * KIB, 20 * KIB, 0]);
            let held = || {
                [rank.counts::<4>(rank.index, |it| it.ahs), rank.counts(rank.index, |it| it.pds)]
            };
            let first = rank.init();
            let mut stream = Stream::open(rank, &first, rank.index == 0);
            stream.carry(&messages);
            let most_handles = || rank.counts::<4>(rank.index, |it| it.peak_ahs);
            let with_one = most_handles();

            let all_open = Barrier::new(MORE);
            thread::scope(|scope| {
                for index in 0..MORE {
                    let (channel, context) = (rank.channel(&index.to_string()), rank.init());
                    let (all_open, messages, sends) =
                        (&all_open, &messages, rank.index == index % 2);
                    scope.spawn(move || {
                        let mut stream = Stream::open(&channel, &context, sends);
                        stream.carry(messages);
                        all_open.wait();
                        // The later ones carry on while the earlier ones close.
                        (0..index).for_each(|_| stream.carry(messages));
                        channel.barrier();
                        drop(stream);
                        context.finalize().unwrap();
                    });
                }
            });
            assert_eq!(most_handles(), with_one);
            stream.carry(&messages);
            rank.barrier();
            drop(stream);
            first.finalize().unwrap();
            // Before 2.2 a NIC has one protection domain, which lasts as long as the process.
            let lasting = u64::from(libfabric::version() < (2, 2));
            assert_eq!(held(), [[0; 4], [lasting; 4]]);
        });
    }
}

#[test]
fn a_refused_address_names_both_likely_causes() {
    solo("p5").env("EFA_SIM_MAX_AHS", "2").run(|_| {
        let [mut near, second, third] = [0, 1, 2].map(|index| End::open(&nics()[index]));
        near.rail.insert_itself().unwrap();
        near.rail.insert(second.rail.data_address()).unwrap();
        near.rail.insert(second.rail.control_address()).unwrap();
        let error = near.rail.insert(third.rail.data_address()).unwrap_err().to_string();
        assert_contains(&error, "address handles are used up (this process holds 2 ");
        assert_contains(&error, "another availability zone");
    });
}

#[test]
fn rails_without_a_control_endpoint_say_so_once() {
    solo("p4d").run(|rank| {
        let (sender, receiver) = connect_locally(&rank.init(), 0);
        assert_carries(&sender, &receiver);
        let lines = log::take();
        let said = lines.iter().filter(|line| line.text.contains("no endpoint of their own"));
        let [line] = said.collect::<Vec<_>>()[..] else { panic!("{lines:#?}") };
        assert_contains(&line.text, "the efa fabric sizes");
    });
}
