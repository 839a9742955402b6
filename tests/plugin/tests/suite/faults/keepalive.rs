//! On tcp, a process that takes a dead peer's address is not that peer, and an outage is not a death.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::ops::RangeInclusive;
use std::os::unix::process::ExitStatusExt;
use std::thread;
use std::time::{Duration, Instant};

use weft_host::{Code, log};
use weft_tests::{KIB, Message, Rank, say_skipped};

use super::hosts::{self, run_in_a_namespace, run_in_namespaces};
use super::stream::Stream;
use super::{Fabric, PEER_TIMEOUT, wait};
use crate::{assert_contains, assert_fails};

/// As many as one communicator listens on, so that a newcomer takes all of the victim's.
const PORTS: RangeInclusive<u16> = 20_000..=20_002;

/// Kills rank 1 while rank 0 makes no call, and starts `newcomer` before rank 0 waits for it.
fn replace_the_peer<T>(newcomer: impl Fn(&Rank) -> T + Sync) {
    let test = Fabric::Tcp.pair().env("WEFT_PEER_TIMEOUT", "60");
    let test = test.env_of(1, "FI_TCP_PORT_LOW_RANGE", &PORTS.start().to_string());
    let test = test.env_of(1, "FI_TCP_PORT_HIGH_RANGE", &PORTS.end().to_string());
    run_in_a_namespace(test, |rank| {
        let restart = rank.channel("restart");
        if rank.index == 1 && !rank.is_child() {
            assert_eq!(rank.spawn_child(&[]).unwrap_err().signal(), Some(libc::SIGKILL));
            let _newcomer = newcomer(rank);
            restart.barrier();
            restart.barrier();
            return drop(log::take());
        }
        let context = rank.init();
        rank.barrier();
        let mut stream = Stream::open(rank, &context, rank.index == 1);
        stream.carry(&[Message::new(0, 20 * KIB)]);
        // Its grant is sent while the peer lives, so that no send of ours can find the peer gone.
        stream.add(&[Message::new(1, 20 * KIB)]);
        if rank.index == 1 {
            rank.barrier();
            return hosts::die();
        }
        (0..10).for_each(|_| stream.step().unwrap());
        rank.barrier();
        restart.barrier();
        let start = Instant::now();
        let warning = assert_fails(Code::RemoteError, stream.finish());
        assert!(start.elapsed() < Duration::from_secs(10), "told after {:?}", start.elapsed());
        assert_contains(&warning, "process has probably ended");
        restart.barrier();
    });
}

/// The kernel keeps a port for a while if the victim was being probed on it.
fn skip_unless_bound(is_bound: bool) {
    if !is_bound {
        say_skipped("a newcomer on a killed peer's ports", "the kernel to have freed them");
    }
}

#[test]
fn a_killed_peer_is_noticed_though_another_rank_has_its_ports() {
    replace_the_peer(|rank| {
        let context = rank.init();
        let listener = context.listen(0).ok();
        skip_unless_bound(listener.is_some());
        (listener, context)
    });
}

#[test]
fn a_killed_peer_is_noticed_though_a_server_that_speaks_second_has_its_ports() {
    replace_the_peer(|_| {
        let listeners =
            Vec::from_iter(PORTS.filter_map(|port| TcpListener::bind(("127.0.0.1", port)).ok()));
        skip_unless_bound(!listeners.is_empty());
        for listener in listeners {
            thread::spawn(move || {
                let mut clients = Vec::new();
                for mut client in listener.incoming().flatten() {
                    let _ = client.read(&mut [0; 1024]).and_then(|_| client.write(b"what?\n"));
                    clients.push(client);
                }
            });
        }
    });
}

/// Rank 0 has waited for `delay` when rank 1's host falls silent for nearly the whole timeout.
fn outlast_an_outage(delay: Duration) {
    run_in_namespaces(Fabric::Tcp.pair(), |rank| {
        let mut stream = Stream::open(rank, &rank.init(), rank.index == 1);
        stream.carry(&[Message::new(0, 20 * KIB)]);
        stream.add(&[Message::new(1, 20 * KIB)]);
        rank.barrier();
        if rank.index == 1 {
            thread::sleep(delay);
            let start = Instant::now();
            hosts::unplug();
            thread::sleep(PEER_TIMEOUT - Duration::from_millis(300));
            hosts::replug();
            // A busy machine can make the outage longer than was meant.
            rank.tell(&[u8::from(start.elapsed() < PEER_TIMEOUT)]);
            // Only probes show that the host is back, until a verdict would have been given.
            thread::sleep(Duration::from_secs(3));
            let _ = wait(|| stream.step().map(|()| stream.done == 2));
        } else {
            let outcome = stream.finish();
            match rank.hear()[..] {
                [0] => say_skipped("an outage just short of the timeout", "a less busy machine"),
                _ => assert!(outcome.is_ok(), "{:#?}", log::take_warnings()),
            }
        }
        rank.barrier();
        drop(stream);
        log::take();
    });
}

#[test]
fn an_outage_that_begins_before_the_first_probe_is_survived() {
    outlast_an_outage(Duration::from_millis(500));
}

#[test]
fn an_outage_that_begins_between_probes_is_survived() {
    outlast_an_outage(Duration::from_millis(2900));
}
