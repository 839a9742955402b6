//! Whose fault an error is taken to be.

use std::time::Duration;

use weft_host::{Code, Context, RecvComm, SendComm, log};
use weft_tests::{MIB, Message, Rank, Slot, assert_carries, libfabric, outcome, post, until};

use super::{PEER_TIMEOUT, pair};
use crate::faults::hosts::{die, run_with_a_victim};
use crate::faults::keep_polling;
use crate::faults::stream::Stream;
use crate::{assert_contains, assert_fails};

/// Weft's own hint. The text of some versions of libfabric speaks of security groups too.
const SECURITY_GROUP: &str = "the security group must allow";

/// Before libfabric 1.22 only the NIC's status shows that the error is remote.
#[test]
fn a_killed_peer_is_a_remote_error() {
    for profile in ["p4d", "p5"] {
        run_with_a_victim(pair(profile), |rank| {
            let mut stream = Stream::open(rank, &rank.init(), rank.index == 0);
            stream.carry(&Message::assortment());
            rank.barrier();
            if rank.index == 1 {
                die();
            }
            stream.add(&[Message::new(0, MIB)]);
            let warnings = assert_fails(Code::RemoteError, stream.finish());
            assert_contains(&warnings, "process has probably ended");
            drop(stream);
            log::take();
        });
    }
}

#[test]
fn a_host_that_has_never_answered_draws_the_hint_about_security_groups() {
    pair("p4d").run(|rank| {
        let context = rank.init();
        if rank.index == 1 {
            let (_listener, handle) = context.listen(0).unwrap();
            rank.network().inject("host 1 unreachable").unwrap();
            rank.tell(&handle.bytes());
            return rank.barrier();
        }
        let mut handle = rank.hear_handle();
        let result = until(|| context.connect(0, &mut handle).transpose());
        assert_contains(&assert_fails(Code::RemoteError, result), SECURITY_GROUP);
        rank.barrier();
    });
}

/// A connection each way between two communicators of this process.
fn connect_both_ways(ends: [&Context; 2]) -> [(SendComm, RecvComm); 2] {
    [[0, 1], [1, 0]].map(|[from, to]| {
        let (listener, mut handle) = ends[to].listen(0).unwrap();
        let (mut sender, mut receiver) = (None, None);
        post(|| {
            sender = sender
                .take()
                .map_or_else(|| ends[from].connect(0, &mut handle), |it| Ok(Some(it)))?;
            receiver = receiver.take().map_or_else(|| listener.accept(), |it| Ok(Some(it)))?;
            Ok((sender.is_some() && receiver.is_some()).then_some(()))
        });
        (sender.unwrap(), receiver.unwrap())
    })
}

/// Cuts rank 1 off with large messages under way, and checks what becomes of rank 0's other peer.
fn cut_off_one_of_two_peers(rank: &Rank, survivor_sends: bool) {
    let (context, neighbour) = (rank.init(), rank.init());
    let mut stream = Stream::open(rank, &context, survivor_sends == (rank.index == 0));
    stream.carry(&Message::assortment());
    stream.add(&Message::series([4 * MIB; 8]));
    let others = (rank.index == 0).then(|| connect_both_ways([&context, &neighbour]));
    rank.barrier();
    let Some(others) = others else {
        rank.barrier_while(|| _ = stream.step());
        drop(stream);
        log::take();
        return;
    };
    let moved = || rank.counts::<1>(0, |it| it.send_bytes + it.receive_bytes + it.read_bytes)[0];
    let network = rank.network();
    // What has started then stays on the way for long enough to be cut off.
    network.inject("host 0 nic 0 slow 20; host 1 nic 0 slow 20").unwrap();
    let before = moved();
    until(|| {
        stream.step().unwrap();
        (moved() > before + MIB as u64).then_some(())
    });
    network.inject("clear; host 1 unreachable").unwrap();

    let warnings = assert_fails(Code::RemoteError, stream.finish());
    assert!(!warnings.contains(SECURITY_GROUP) && !warnings.contains("which peer"), "{warnings}");
    if survivor_sends && libfabric::version() < (2, 3) {
        // The provider has damaged its own list of transfers, and a later one could wait for ever.
        let slot = Slot::incoming(&others[1].1, Message::new(0, MIB));
        let received = until(|| others[1].1.irecv(&[slot.region()]).transpose())
            .and_then(|request| outcome(&others[1].1, request));
        assert_contains(&assert_fails(Code::RemoteError, received), "before 2.3.1");
    } else {
        keep_polling(Duration::from_secs(PEER_TIMEOUT + 2), || {
            others.iter().for_each(|(sender, receiver)| assert_carries(sender, receiver));
        });
    }
    assert!(network.counts(0, 0).errors > 1, "no transfer was under way");
    rank.barrier();
    drop((others, stream));
    log::take();
}

/// On g5 a write is many packets. Before libfabric 2.3.1 each packet reports its own failure.
#[test]
fn a_failed_write_to_one_peer_never_leaves_the_others_waiting() {
    pair("g5").run(|rank| cut_off_one_of_two_peers(rank, true));
}

/// On p4d the target reads a large write, and libfabric does not say whose has failed.
#[test]
fn a_failed_write_from_one_peer_spares_the_others() {
    // libfabric 1.17 does not read unless it is told to.
    let test = pair("p4d").env("FI_EFA_USE_DEVICE_RDMA", "1");
    test.run(|rank| cut_off_one_of_two_peers(rank, false));
}

/// The writer waits for an acknowledgement that never comes, and both NICs answer probes again.
#[test]
fn a_write_that_is_lost_between_living_peers_fails_both() {
    pair("p4d").env("FI_EFA_USE_DEVICE_RDMA", "1").run(|rank| {
        let mut stream = Stream::open(rank, &rank.init(), rank.index == 1);
        stream.carry(&Message::assortment());
        stream.add(&[Message::new(0, 4 * MIB)]);
        rank.barrier();
        if rank.index == 0 {
            let network = rank.network();
            let before = network.counts(0, 0);
            network.inject("host 0 nic 0 slow 4; host 1 nic 0 slow 4").unwrap();
            until(|| {
                stream.step().unwrap();
                (network.counts(0, 0).reads > before.reads).then_some(())
            });
            network.inject("host 1 unreachable").unwrap();
            until(|| (network.counts(0, 0).errors > before.errors).then_some(()));
            network.inject("clear").unwrap();
        }
        let warnings = assert_fails(Code::RemoteError, stream.finish());
        // The writer learns of the cut by itself if a probe of its own was on the way just then.
        let writer = ["the peer aborted", "a send failed"];
        match rank.index {
            0 => assert_contains(&warnings, "does not say which peer"),
            _ => assert!(writer.iter().any(|cause| warnings.contains(cause)), "{warnings}"),
        }
        rank.barrier();
        drop(stream);
        log::take();
    });
}
