//! A peer that is only quiet is not dead, and watching it costs little.

use std::thread;
use std::time::Duration;

use weft_host::MemoryKind::Host;
use weft_tests::{KIB, MIB, Message, Rank, post};

use super::hosts::{Process, stop};
use super::party::Party;
use super::stream::{End, Stream};
use super::{Fabric, PEER_TIMEOUT, RAILS, keep_polling, on_p5};

const PAUSE: Duration = PEER_TIMEOUT.saturating_add(Duration::from_secs(2));

/// Rank 1 makes no call for longer than the timeout, while rank 0 waits for it in every way.
fn outwait(fabric: Fabric, is_stopped: bool) {
    fabric.pair().run(|rank| {
        let (context, peer, waits) = (rank.init(), Process::of_the_peer(rank), rank.index == 0);
        let mut party = Party::join(rank, Host);
        // Rank 0 waits for data, for a grant, and for room: more is granted than a socket holds.
        let mut streams = [(false, MIB), (true, MIB), (true, 8 * MIB)].map(|(sends, size)| {
            let mut stream = Stream::open(rank, &context, sends == waits);
            stream.add(&Message::series([size; 2]));
            stream
        });
        let (listener, handle) = context.listen(0).unwrap();
        rank.tell(&handle.bytes());
        let mut handle = rank.hear_handle();

        let late = if waits {
            rank.barrier();
            is_stopped.then(|| peer.await_stop());
            party.start_round().unwrap();
            let mut comm = None;
            keep_polling(PAUSE, || {
                streams.iter_mut().for_each(|stream| stream.step().unwrap());
                party.proxy.turn().unwrap();
                comm = comm.take().or_else(|| context.connect(0, &mut handle).unwrap());
            });
            peer.resume();
            End::Sender(comm.unwrap_or_else(|| post(|| context.connect(0, &mut handle))))
        } else {
            streams[2].step().unwrap();
            rank.barrier();
            if is_stopped {
                stop()
            } else {
                thread::sleep(PAUSE)
            }
            party.start_round().unwrap();
            End::Receiver(post(|| listener.accept()))
        };
        let mut late = Stream::new(late);
        late.carry(&Message::assortment());
        streams.iter_mut().for_each(|stream| stream.finish().unwrap());
        party.finish_round().unwrap();
        rank.barrier();
    });
}

on_both_fabrics! {
    a_stopped_peer_is_not_dead: |fabric| outwait(fabric, true);
    a_peer_that_is_idle_and_late_to_accept_is_not_dead: |fabric| outwait(fabric, false);
}

/// How many operations the NICs of `host` have started.
fn operations(rank: &Rank, host: usize) -> u64 {
    rank.counts::<RAILS>(host, |it| it.sends + it.writes + it.reads).iter().sum()
}

#[test]
fn no_probe_is_sent_while_traffic_flows() {
    const MESSAGES: usize = 60;
    on_p5(Host).run(|rank| {
        let (context, sends) = (rank.init(), rank.index == 0);
        let [mut busy, mut waiting] = [(); 2].map(|()| Stream::open(rank, &context, sends));
        let message = [Message::new(0, 20 * KIB)];
        waiting.add(&message);
        (!sends).then(|| waiting.step().unwrap());
        busy.carry(&message);
        rank.barrier();
        let before = operations(rank, rank.index);
        for _ in 0..MESSAGES {
            busy.carry(&message);
            keep_polling(Duration::from_millis(50), || {
                _ = (!sends).then(|| waiting.step().unwrap())
            });
        }
        // A write for each from the one, and a grant from the other.
        assert_eq!(operations(rank, rank.index) - before, MESSAGES as u64);
        waiting.finish().unwrap();
        rank.barrier();
    });
}

#[test]
fn probes_go_to_the_peer_and_not_to_each_connection() {
    const SECONDS: u64 = 4;
    on_p5(Host).run(|rank| {
        let (context, sends) = (rank.init(), rank.index == 0);
        let mut streams = [(); 32].map(|()| Stream::open(rank, &context, sends));
        streams.iter_mut().for_each(|stream| stream.add(&[Message::new(0, 20 * KIB)]));
        if !sends {
            let mut poll = || streams.iter_mut().for_each(|stream| stream.step().unwrap());
            keep_polling(Duration::from_millis(300), &mut poll);
            let before = operations(rank, 1);
            keep_polling(Duration::from_secs(SECONDS), poll);
            let probes = operations(rank, 1) - before;
            assert!((1..=SECONDS + 1).contains(&probes), "{probes} probes");
        }
        rank.barrier();
        streams.iter_mut().for_each(|stream| stream.finish().unwrap());
        rank.barrier();
    });
}
