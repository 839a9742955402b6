//! What no live connection has sent is dropped and counted, and harms nothing.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use rustix::net::{getsockname, sockopt};
use weft_host::MemoryKind::Host;
use weft_host::{Code, Handle, log};
use weft_protocol::wire::{self, Link};
use weft_tests::{KIB, Message, Rank, connect_locally, post};

use super::party::{self, Party};
use super::stream::{End, Stream};
use super::{
    Fabric, RAILS, alone_on_p5, closing_counts, keep_polling, on_p5, own_descriptors,
    reachable_kinds, wait,
};
use crate::assert_fails;

/// Enough messages that fit a packet for slots and counters to be used again, and a few others.
fn messages() -> Vec<Message> {
    Message::series([8, 100, KIB, 0, 8 * KIB, 24, 20 * KIB, 16].repeat(100))
}

/// Every packet comes with a stray one. The second `life` may be sent those of the first.
fn with_strays(kind: &str, life: fn(&Rank)) {
    let on_both = |nic| format!("host 0 nic {nic} strays {kind}; host 1 nic {nic} strays {kind}");
    let faults = (0..RAILS).map(on_both).collect::<Vec<_>>().join(";");
    on_p5(Host).env("EFA_SIM_FAULTS", &faults).run(|rank| {
        // The simulator remembers only while a port is open.
        let _open = rank.init().listen(0).unwrap();
        for _ in 0..2 {
            life(rank);
            let lines = log::take();
            assert!(lines.iter().all(|line| line.level != log::Level::Warn), "{lines:#?}");
            let dropped = closing_counts(&lines, "dropped");
            assert!(dropped.iter().sum::<u64>() >= 10, "{dropped:?} were dropped");
        }
    });
}

fn carry_messages(rank: &Rank) {
    let mut stream = Stream::open(rank, &rank.init(), rank.index == 0);
    stream.carry(&messages());
    rank.barrier();
    stream.retire();
}

fn carry_gin(rank: &Rank) {
    let mut party = Party::join(rank, Host);
    party.run(30).unwrap();
    rank.barrier();
}

macro_rules! for_each_stray {
    ($($kind:ident)*) => {$(
        mod $kind {
            #[test]
            fn packets_are_dropped_among_messages() {
                super::with_strays(stringify!($kind), super::carry_messages);
            }

            #[test]
            fn packets_are_dropped_among_gin() {
                super::with_strays(stringify!($kind), super::carry_gin);
            }
        }
    )*};
}

for_each_stray!(junk truncated replayed);

/// Rank 0 first comes as another job would, with the right address and a secret that `spoil` makes wrong.
fn refuse_another_job(fabric: Fabric, spoil: fn(&mut wire::Handle)) {
    fabric.pair().env("WEFT_CONNECT_TIMEOUT", "2s").run(|rank| {
        let context = rank.init();
        let mut stream = if rank.index == 0 {
            let mut handle = rank.hear_handle();
            let mut wrong = wire::Handle::decode(&handle.bytes()).unwrap();
            spoil(&mut wrong);
            let (stranger, mut wrong) = (rank.init(), Handle::from(wrong.encode()));
            assert_fails(
                Code::RemoteError,
                wait(|| Ok(stranger.connect(0, &mut wrong)?.is_some())),
            );
            rank.barrier();
            Stream::new(End::Sender(post(|| context.connect(0, &mut handle))))
        } else {
            let (listener, handle) = context.listen(0).unwrap();
            rank.tell(&handle.bytes());
            rank.barrier_while(|| assert!(listener.accept().unwrap().is_none()));
            Stream::new(End::Receiver(post(|| listener.accept())))
        };
        stream.carry(&Message::assortment());
        rank.barrier();
        drop((stream, context));
        let dropped: u64 = closing_counts(&log::take(), "dropped").iter().sum();
        assert!(rank.index == 0 || dropped > 0, "the stranger was not counted");
    });
}

on_both_fabrics! {
    a_handle_of_another_endpoint_connects_to_nothing: |fabric| refuse_another_job(fabric, |it| it.contact.endpoint ^= 0x55);
    a_handle_with_another_token_connects_to_nothing: |fabric| refuse_another_job(fabric, |it| {
        it.listener = Link::new(it.listener.index(), !it.listener.first_seq().0);
    });
}

#[test]
fn no_peer_can_write_to_a_send_buffer() {
    alone_on_p5(Host).run(|rank| {
        let memories: Vec<_> =
            reachable_kinds().iter().map(|&kind| party::memory(kind, KIB)).collect();
        let (sender, receiver) = connect_locally(&rank.init(), 0);
        let writable = || rank.counts::<RAILS>(0, |it| it.writable_registrations);
        for memory in &memories {
            let before = writable();
            let _source = sender.register(memory, 0..KIB).unwrap();
            assert_eq!(writable(), before);
            let _target = receiver.register(memory, 0..KIB).unwrap();
            assert_eq!(writable(), before.map(|count| count + 1));
        }
    });
}

/// Where this process itself listens on loopback.
fn own_listeners() -> Vec<SocketAddr> {
    let address = |fd| {
        let address = SocketAddr::try_from(getsockname(fd).ok()?).ok()?;
        (sockopt::socket_acceptconn(fd).ok()? && address.ip().is_loopback()).then_some(address)
    };
    own_descriptors().filter_map(address).collect()
}

#[test]
fn junk_on_the_plugins_own_sockets_harms_nothing() {
    Fabric::Tcp.pair().run(|rank| {
        let mut stream = Stream::open(rank, &rank.init(), rank.index == 0);
        let (mut party, listeners) = (Party::join(rank, Host), own_listeners());
        assert!(listeners.len() >= 2, "{listeners:?}");
        let junk: [&[u8]; 5] = [b"", b"\x03", b"GET / HTTP/1.1\r\n\r\n", &[0; 300], &[0xff; 9000]];
        let mut held = Vec::new();
        for (address, junk) in listeners.iter().flat_map(|it| junk.map(|junk| (it, junk))) {
            // One of each is closed at once, and one stays open.
            for _ in 0..2 {
                let mut socket = TcpStream::connect(address).unwrap();
                let _ = socket.write_all(junk);
                held.push(socket);
            }
            held.pop();
        }
        keep_polling(Duration::from_millis(200), || party.proxy.turn().unwrap());
        stream.carry(&Message::assortment());
        party.run(2).unwrap();
        rank.barrier();
    });
}
