//! EFA does not count the users of an address, and posting to a removed one is fatal.

use std::thread;
use std::time::Duration;

use weft_host::MemoryKind::Cuda;
use weft_host::{Context, log};
use weft_tests::{Message, Rank, Rig, assert_carries, connect_locally, libfabric};
use weft_tests::{receive_all, send_all, until};

use super::pair;
use crate::assert_contains;

/// One profile for each fabric. Both need the flush, which goes to a NIC's own address.
const PROFILES: [&str; 2] = ["p4d", "p6e-gb200"];

/// Connects the ranks. Calling the result checks the connection, and dropping it closes it.
fn connection(rank: &Rank, context: &Context) -> Box<dyn Fn()> {
    if rank.index == 0 {
        let comm = rank.connect(context);
        Box::new(move || send_all(&comm, &Message::assortment()))
    } else {
        let comm = rank.accept(context);
        Box::new(move || receive_all(&comm, &Message::assortment()))
    }
}

/// Waits until both ends' background threads have had time to finish with what was closed.
fn settle(rank: &Rank) {
    rank.barrier();
    thread::sleep(Duration::from_millis(200));
}

/// Removing an address is safe only on `efa-direct` from libfabric 2.6. Elsewhere the address must
/// stay.
#[test]
fn an_address_is_removed_no_sooner_than_the_last_connection_to_its_peer() {
    for profile in PROFILES {
        // On the simulator a removal is made to fail, and so shows as a warning. On the emulated
        // device the count of address handles shows it.
        let faults = if Rig::has_real_provider() { "" } else { "call fi_av_remove 1+" };
        pair(profile, Cuda, &[("EFA_SIM_FAULTS", faults)]).run(|rank| {
            let context = rank.init();
            let [first, second] = [(); 2].map(|()| connection(rank, &context));
            first();
            let handles = || rank.counts::<16>(rank.index, |it| it.ahs).iter().sum::<u64>();
            let at_first = handles();
            drop(first);
            settle(rank);
            second();
            assert_eq!(log::take_warnings(), [""; 0]);
            assert_eq!(handles(), at_first);

            rank.barrier();
            drop(second);
            settle(rank);
            if profile == "p4d" || libfabric::version() < (2, 6) {
                assert_eq!(log::take_warnings(), [""; 0]);
                assert_eq!(handles(), at_first);
            } else if Rig::has_real_provider() {
                until(|| (handles() < at_first).then_some(()));
            } else {
                assert_contains(&until(|| log::take_warnings().pop()), "fi_av_remove");
            }
            rank.barrier();
            context.finalize().unwrap();
            log::take();
        });
    }
}

#[test]
fn a_peer_can_be_reached_again_after_its_last_connection_has_closed() {
    for profile in PROFILES {
        pair(profile, Cuda, &[]).run(|rank| {
            let context = rank.init();
            // Most rounds reconnect while the `Close` frames are in flight. The last waits until
            // they have arrived.
            for round in 0..10 {
                connection(rank, &context)();
                if round == 8 {
                    settle(rank);
                }
            }
            rank.barrier();
        });
    }
}

#[test]
fn closing_a_connection_to_itself_leaves_a_nic_able_to_flush() {
    for profile in PROFILES {
        pair(profile, Cuda, &[]).run(|rank| {
            let context = rank.init();
            let remote = connection(rank, &context);
            let (sender, receiver) = connect_locally(&context, 0);
            assert_carries(&sender, &receiver);
            drop((sender, receiver));
            settle(rank);
            remote();
            rank.barrier();
        });
    }
}
