//! NICs that run out of queue pairs, and queues that are nearly always full.

use std::thread;

use weft_host::Code;
use weft_host::MemoryKind::{Cuda, Host};
use weft_tests::{KIB, Message, Test, assert_carries, connect_locally};

use super::{Start, Variables, assert_delivers, pair, solo};
use crate::{NEW_AND_OLD, assert_contains, assert_fails};

/// A NIC's 256 queue pairs and 512 completion queues serve a process for each of 8 GPUs.
const SHARE: [u64; 2] = [256 / 8, 512 / 8];

#[test]
fn a_hundred_communicators_keep_to_their_processs_share_of_a_nic() {
    Test::solo().on("p5", Host).tables(&NEW_AND_OLD).run(|rank| {
        let plugin = rank.load();
        // Before v11 the plugin tells communicators apart by their threads.
        let start = |comm_id| {
            let context = plugin.init(comm_id).unwrap();
            thread::spawn(move || connect_locally(&context, 0)).join().unwrap()
        };
        let mut connections: Vec<_> = (0..100).map(start).collect();
        // The communicators that opened the endpoints close first, and the others must keep
        // working.
        connections.drain(..20);
        connections.iter().for_each(|(sender, receiver)| assert_carries(sender, receiver));
        drop(connections);

        for counts in (0..4).map(|nic| rank.network().counts(0, nic)) {
            assert!((8..=SHARE[0]).contains(&counts.peak_qps), "{counts:?}");
            assert!(counts.peak_cqs <= SHARE[1], "{counts:?}");
            assert_eq!([counts.qps, counts.cqs, counts.mrs], [0; 3]);
        }
    });
}

#[test]
fn communicators_share_endpoints_when_the_nic_has_no_more() {
    // The endpoints run out on the first rail, or when some rails are open already.
    for fault in ["call fi_enable 1+ ENOMEM", "call fi_enable 5+ ENOMEM"] {
        solo("p5", Cuda, &[]).only_on_simulator().run(|rank| {
            let first = Start::quiet(rank);
            first.assert_works();
            let open = || [rank.counts::<4>(0, |it| it.qps), rank.counts(0, |it| it.cqs)];
            let before = open();

            rank.network().inject(fault).unwrap();
            let (sender, receiver) = connect_locally(&rank.init(), 0);
            assert_eq!(open(), before);
            first.context.finalize().unwrap();
            assert_carries(&sender, &receiver);
        });
    }
}

#[test]
fn with_no_endpoint_to_share_the_error_says_what_to_check() {
    solo("p6-b200", Host, &[]).only_on_simulator().run(|rank| {
        let start = Start::quiet(rank);
        rank.network().inject("call fi_enable 1 ENOMEM").unwrap();
        assert_contains(&assert_fails(Code::SystemError, start.context.listen(0)), "queue pairs");
        start.assert_works();
    });
}

#[test]
fn a_nic_whose_queue_pairs_another_process_holds_is_reported_and_then_shared() {
    // Rank 1's share is all that rank 0 finds on the NIC, and rank 0's own would be two ports.
    let test = pair("p6-b200", Host, &[]).env("EFA_SIM_HOST", "0");
    let test = test.env_of(0, "EFA_SIM_MAX_QPS", &SHARE[0].to_string());
    test.run(|rank| {
        let (plugin, qps) = (rank.load(), || rank.network().counts(0, 0).qps);
        let first = plugin.init(0).unwrap();
        rank.barrier();
        if rank.index == 1 {
            let hold = |comm_id| {
                let context = plugin.init(comm_id).unwrap();
                (context.listen(0).unwrap().0, context)
            };
            let mut held: Vec<_> = (1..=SHARE[0] / 2).map(hold).collect();
            (0..2).for_each(|_| rank.barrier());
            held.pop();
            return (0..2).for_each(|_| rank.barrier());
        }
        rank.barrier();
        assert_eq!(qps(), SHARE[0]);
        assert_contains(&assert_fails(Code::SystemError, first.listen(0)), "queue pairs");

        (0..2).for_each(|_| rank.barrier());
        assert_eq!(qps(), SHARE[0] - 2);
        let second = plugin.init(1).unwrap();
        for (sender, receiver) in [&first, &second].map(|context| connect_locally(context, 0)) {
            assert_carries(&sender, &receiver);
            assert_eq!(qps(), SHARE[0]);
        }
        rank.barrier();
    });
}

#[test]
fn everything_arrives_through_tiny_queues() {
    let messages = Message::series([8, 600 * KIB, 0, 8 * KIB, 9 * KIB].repeat(20));
    let solicited = ("EFA_SIM_UNSOLICITED", "0");
    let machines: [(_, _, Variables); 5] = [
        ("p5", Host, &[]),
        ("p5en", Host, &[solicited]),
        // Here packets and writes share one endpoint, and its receives.
        ("p6-b300", Host, &[solicited, ("EFA_SIM_LIBFABRIC", "2.1")]),
        ("p6e-gb200", Cuda, &[]),
        ("p4d", Cuda, &[]),
    ];
    for (profile, buffers, variables) in machines {
        for depth in ["1", "3"] {
            let test = pair(profile, buffers, variables).env("EFA_SIM_TX_DEPTH", depth);
            assert_delivers(test.env("EFA_SIM_RX_DEPTH", depth), &messages);
        }
    }
}
