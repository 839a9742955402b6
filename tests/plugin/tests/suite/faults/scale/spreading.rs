//! Control packets are not left to one NIC.

use weft_tests::{KIB, Message, Rank};

use crate::faults::RAILS;
use crate::faults::sites::{Site, finish_all};
use crate::faults::stream::Stream;

/// Moves `messages` on each stream, and checks that more than one NIC of rank 0 sent a real part of
/// its packets. A few probes on another NIC are not that.
#[track_caller]
fn assert_spread(rank: &Rank, streams: &mut [Stream], messages: &[Message]) {
    let sends = || rank.counts::<RAILS>(0, |it| it.sends);
    streams.iter_mut().for_each(|stream| stream.add(messages));
    let before = sends();
    rank.barrier();
    finish_all(streams).unwrap();
    rank.barrier();
    let sent: Vec<_> = sends().iter().zip(before).map(|(now, then)| now - then).collect();
    let total: u64 = sent.iter().sum();
    let busy = sent.iter().filter(|&&count| count * 32 > total).count();
    assert!(busy > 1, "the packets of each NIC: {sent:?}");
}

/// Each of rank 1's communicators has endpoints of its own, and so is a peer to rank 0's one.
fn grant_to_many_peers(site: Site) {
    site.hosts(2).run(|rank| {
        let (plugin, context) = (rank.load(), rank.init());
        let open = |id| match rank.index {
            0 => Stream::open(rank, &context, false),
            _ => Stream::open(rank, &plugin.init(id).unwrap(), true),
        };
        let mut streams: Vec<_> = (10..18).map(open).collect();
        assert_spread(rank, &mut streams, &Message::series([9 * KIB; 32]));
    });
}

/// The messages are eager, and each fills a packet. The delay keeps them in flight together.
fn send_many_packets(site: Site) {
    site.hosts(2).run(|rank| {
        let context = rank.init();
        let mut streams: Vec<_> =
            (0..32).map(|_| Stream::open(rank, &context, rank.index == 0)).collect();
        for nic in 0..RAILS {
            rank.network().inject(&format!("nic {nic} delay 50000")).unwrap();
        }
        assert_spread(rank, &mut streams, &Message::series([8 * KIB; 8]));
    });
}

on_sites! {
    packets_to_eight_peers_take_several_nics: grant_to_many_peers => simulated_p5;
    many_packets_to_one_peer_take_several_nics: send_many_packets => simulated_p5;
}
