//! Closing one thing must not harm another.

use std::env;
use std::path::PathBuf;

use weft_fabric::{Access, Arena, Completion, Libfabric, Local, Memory, Rail, RailOptions};
use weft_fabric::{Hints, Remote, Source, Write};
use weft_tests::{MIB, Message, for_a_while, libfabric, until};

use super::{pair, solo};
use crate::faults::stream::Stream;

/// Before libfabric 2.2, the two communicators' address handles are one.
#[test]
fn finalizing_a_communicator_spares_the_transfers_of_another_to_the_same_host() {
    for profile in ["p4d", "p5"] {
        pair(profile).run(|rank| {
            let contexts = [rank.init(), rank.init()];
            let [mut idle, mut busy] =
                contexts.each_ref().map(|context| Stream::open(rank, context, rank.index == 0));
            idle.carry(&Message::assortment());
            busy.carry(&Message::assortment());
            busy.add(&Message::series([2 * MIB; 4]));
            idle.retire();
            idle.end.close().unwrap();
            rank.barrier();
            let network = rank.network();
            network.inject(&format!("host {} nic 0 slow 2", rank.index)).unwrap();
            let moved = || {
                let counts = [0, 1].map(|host| network.counts(host, 0));
                counts.iter().map(|it| it.send_bytes + it.write_bytes + it.read_bytes).sum::<u64>()
            };
            let before = moved();
            rank.barrier();
            until(|| {
                busy.step().unwrap();
                (moved() > before + MIB as u64 / 8).then_some(())
            });
            let [first, second] = contexts;
            first.finalize().unwrap();
            rank.barrier();
            network.inject("clear").unwrap();
            busy.finish().unwrap();
            rank.barrier();
            drop(busy);
            second.finalize().unwrap();
            let left = network.counts(rank.index, 0);
            assert_eq!([left.ahs, left.qps], [0, 0], "the last port takes all with it");
        });
    }
}

/// From libfabric 2.3 the provider leaves its poll open when it meets the error. Without data path
/// direct, closing the endpoint would wait for ever for the lock that the poll holds.
#[test]
fn a_rail_closes_with_an_error_waiting_behind_the_last_completion() {
    for data_path_direct in ["0", "1"] {
        let test = solo("p5").needing("efa-direct", libfabric::version() >= (2, 1));
        test.env("FI_EFA_USE_DATA_PATH_DIRECT", data_path_direct).run(|rank| {
            let path = env::var_os("WEFT_LIBFABRIC").map(PathBuf::from);
            let offers = Libfabric::load(path.as_deref()).unwrap().discover(&Hints::default());
            let offer = offers.unwrap().swap_remove(0);
            assert_eq!(offer.fabric, "efa-direct");
            let arena = Arena::new(1).unwrap();
            let options = RailOptions { packets: None, cq_size: 4096, batch: 16, waitable: false };
            let mut rail = Rail::<()>::open(&offer, options).unwrap();
            let memory =
                Memory { address: arena.address(), len: arena.size(), source: Source::Host };
            // SAFETY: the arena outlives the rail.
            let region = unsafe { rail.register(&memory, Access::Window) }.unwrap();
            let from =
                Local { descriptor: rail.descriptor(region), address: memory.address, len: 8 };
            let (itself, good) = (rail.insert_itself().unwrap(), rail.remote(region));
            let total = |count| rank.counts::<32>(0, count).iter().sum::<u64>();

            // SAFETY: the route and the region stay.
            unsafe { rail.write(Write { to: itself, from, at: good, data: None }, ()) }.unwrap();
            until(|| (total(|it| it.remote_writes) == 1).then_some(()));
            for_a_while(|| {});
            let bad = Remote { key: good.key ^ 0x5555, ..good };
            // SAFETY: the route and the region stay. The NIC refuses the bad key.
            unsafe { rail.write(Write { to: itself, from, at: bad, data: None }, ()) }.unwrap();
            until(|| (total(|it| it.errors) == 1).then_some(()));
            for_a_while(|| {});
            assert!(
                rail.poll() && matches!(rail.next_completion(), Some(Completion::Finished(())))
            );
            drop(rail);
            assert_eq!([total(|it| it.qps), total(|it| it.cqs)], [0, 0]);
        });
    }
}
