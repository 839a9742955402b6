//! `WEFT_CHECKSUM`, and a simulated NIC that changes a bit.

use weft_host::MemoryKind::{Cuda, Host};
use weft_host::{Code, MemoryKind, Result, log};
use weft_tests::{KIB, Message, Rank, Test};

use super::party::Party;
use super::stream::Stream;
use super::{Fabric, KINDS, RAILS, on_p5, rail_name};
use crate::{assert_contains, assert_fails};

fn checked(test: Test) -> Test {
    test.env("WEFT_CHECKSUM", "1")
}

#[test]
fn sound_traffic_passes() {
    let rigs = [(Fabric::Tcp.pair(), Host), (on_p5(Host), Host), (on_p5(Cuda), Cuda)];
    for (test, kind) in rigs {
        checked(test).run(|rank| {
            let mut stream = Stream::open(rank, &rank.init(), rank.index == 0);
            stream.carry(&Message::assortment());
            let mut party = Party::join(rank, kind);
            party.run(1).unwrap();
            rank.barrier();
        });
    }
}

/// Rank 1's NIC of `rail` starts to damage all of 1 KiB or more. `traffic`, which checks
/// each byte that it is given, must then fail there.
fn assert_caught(rank: &Rank, rail: usize, traffic: impl FnOnce() -> Result<()>) {
    if rank.index == 1 {
        rank.network().inject(&format!("host 1 nic {rail} corrupt {KIB}")).unwrap();
    }
    rank.barrier();
    let outcome = traffic();
    if rank.index == 1 {
        let warning = assert_fails(Code::RemoteError, outcome);
        assert_contains(&warning, "checksum");
        assert_contains(&warning, &rail_name(rail));
    }
    rank.barrier();
}

/// The rail that takes most packets of `traffic`, which differs from one pair of ports to the next.
fn home_rail(rank: &Rank, traffic: impl FnOnce()) -> usize {
    let sends = || rank.counts::<RAILS>(rank.index, |it| it.sends);
    let before = sends();
    traffic();
    let after = sends();
    (0..RAILS).max_by_key(|&rail| after[rail] - before[rail]).unwrap()
}

/// With no `rail`, it damages the one that packets take.
fn damage_messages(buffers: MemoryKind, rail: Option<usize>, message: Message) {
    checked(on_p5(buffers)).run(|rank| {
        let mut stream = Stream::open(rank, &rank.init(), rank.index == 0);
        let home = home_rail(rank, || stream.carry(&Message::series([8, 20 * KIB])));
        stream.add(&[message; 2]);
        assert_caught(rank, rail.unwrap_or(home), || stream.finish());
        drop(stream);
        log::take();
    });
}

#[test]
fn a_damaged_stripe_fails_its_comm_and_names_its_rail() {
    for rail in 0..RAILS {
        damage_messages(KINDS[rail % 2], Some(rail), Message::new(0, 512 * KIB));
    }
}

#[test]
fn a_damaged_packet_fails_its_comm_and_names_its_rail() {
    damage_messages(Host, None, Message::new(0, 4 * KIB));
}

#[test]
fn a_damaged_put_fails_before_its_signal_and_names_its_rail() {
    // With checksums, all of GIN goes in packets.
    for kind in KINDS {
        checked(on_p5(kind)).run(|rank| {
            let mut party = Party::join(rank, kind);
            let home = home_rail(rank, || party.run(1).unwrap());
            assert_caught(rank, home, || party.run(1));
            drop(party);
            log::take();
        });
    }
}
