//! How two ends first meet: past a rail that is down, through one listener, or not at all.

use weft_host::MemoryKind::Host;
use weft_host::{Code, Handle, RecvComm, log};
use weft_tests::{KIB, Message, Rank, Slot, assert_carries, finish, post, send_all, until};

use super::party::{self, Party};
use super::rail_name;
use super::sites::{Site, meet};
use super::stream::Stream;
use crate::{assert_contains, assert_fails};

/// Where a handle has its wire version.
const VERSION_BYTE: usize = 4;

/// Rail 0 is down at each end in turn, from before the two have heard of each other.
fn meet_without_rail_0(site: Site, traffic: fn(&Rank)) {
    for host in 0..2 {
        site.hosts(2).env("EFA_SIM_TIMEOUT_MS", "50").run(|rank| {
            // `init` tries the NICs, so it comes first.
            let _started = rank.init();
            if rank.index == host {
                rank.network().inject(&format!("host {host} nic 0 down")).unwrap();
            }
            rank.barrier();
            traffic(rank);
            let warnings = log::take_warnings();
            assert!(warnings.iter().all(|it| it.contains(&rail_name(0))), "{warnings:#?}");
        });
    }
}

fn connect_and_send(rank: &Rank) {
    let mut stream = Stream::open(rank, &rank.init(), rank.index == 0);
    stream.carry(&Message::assortment());
    rank.barrier();
}

fn join_and_put(rank: &Rank) {
    let mut party = Party::join(rank, Host);
    party.run(1).unwrap();
    rank.barrier();
}

/// The first connection stays open, and the second has closed when the third is made.
fn accept_in_turn(site: Site) {
    site.hosts(1).run(|rank| {
        let context = rank.init();
        let (listener, handle) = context.listen(0).unwrap();
        let connect = || {
            let (mut handle, mut sender) = (Handle::from(handle.bytes()), None);
            let receiver = post(|| {
                if sender.is_none() {
                    sender = context.connect(0, &mut handle)?;
                }
                listener.accept()
            });
            let sender = sender.unwrap_or_else(|| post(|| context.connect(0, &mut handle)));
            assert_carries(&sender, &receiver);
            (sender, receiver)
        };
        let first = connect();
        drop(connect());
        let third = connect();
        assert!(listener.accept().unwrap().is_none(), "it accepted a connection that nobody made");
        listener.close().unwrap();
        [first, third].iter().for_each(|(sender, receiver)| assert_carries(sender, receiver));
    });
}

/// Every other rank dials rank 0's listener twice, and all have begun before it accepts any. A
/// connection's message tells by its size whose it is.
fn accept_from_many(site: Site) {
    let each = 2;
    let message = |number| Message::new(number, 9 * KIB + number).into_capacity(10 * KIB);
    site.hosts(4).run(|rank| {
        let context = rank.init();
        let (listener, handle) = context.listen(0).unwrap();
        let handle: [u8; Handle::BYTES] =
            rank.gather("handle", &handle.bytes())[0][..].try_into().unwrap();
        if rank.index > 0 {
            let mut dials: Vec<_> = (0..each).map(|_| (Handle::from(handle), None)).collect();
            let mut dial = || {
                for (handle, comm) in dials.iter_mut().filter(|(_, comm)| comm.is_none()) {
                    *comm = context.connect(0, handle).unwrap();
                }
                dials.iter().all(|(_, comm)| comm.is_some()).then_some(())
            };
            meet(rank, "dialled", || _ = dial());
            until(dial);
            for (number, (_, comm)) in (each * (rank.index - 1)..).zip(&dials) {
                send_all(comm.as_ref().unwrap(), &[message(number)]);
            }
            return meet(rank, "done", || {});
        }
        meet(rank, "dialled", || {});
        let count = each * (rank.ranks - 1);
        let comms: Vec<_> = (0..count).map(|_| post(|| listener.accept())).collect();
        let slots = comms.iter().map(|comm| Slot::incoming(comm, message(0)));
        let start = |(comm, slot): (&RecvComm, Slot)| (post(|| comm.irecv(&[slot.region()])), slot);
        let receives: Vec<_> = comms.iter().zip(slots).map(start).collect();
        let mut numbers = Vec::new();
        for (comm, (request, mut slot)) in comms.iter().zip(receives) {
            let size = finish(comm, request)[0];
            slot.message = message(size - 9 * KIB);
            slot.assert_received(size);
            numbers.push(slot.message.id);
        }
        numbers.sort_unstable();
        assert_eq!(numbers, Vec::from_iter(0..count));
        meet(rank, "done", || {});
    });
}

/// `handle` as the last release would have marked it.
#[track_caller]
fn of_version_1(mut handle: [u8; Handle::BYTES]) -> [u8; Handle::BYTES] {
    assert_eq!(handle[VERSION_BYTE], 2, "the wire version of this library");
    handle[VERSION_BYTE] = 1;
    handle
}

fn refuse_version_1(site: Site) {
    site.hosts(1).run(|rank| {
        let context = rank.init();
        let (_listener, handle) = context.listen(0).unwrap();
        let mut old = Handle::from(of_version_1(handle.bytes()));
        let net = assert_fails(Code::InvalidArgument, context.connect(0, &mut old));

        let gin = party::init().unwrap();
        let [(listener, ours), (_other, theirs)] = [(); 2].map(|()| gin.listen(0).unwrap());
        let gin =
            assert_fails(Code::InvalidArgument, listener.connect(&[ours, of_version_1(theirs)], 0));
        for warning in [net, gin] {
            assert_contains(&warning, "version 1");
            assert_contains(&warning, "version 2");
        }
    });
}

on_sites! {
    a_connect_does_not_need_rail_0: |site| meet_without_rail_0(site, connect_and_send)
        => simulated_p5, emulated_p5;
    a_gin_join_does_not_need_rail_0: |site| meet_without_rail_0(site, join_and_put)
        => simulated_p5, emulated_p5;
    a_listener_accepts_connections_in_turn: accept_in_turn => tcp, simulated_p5;
    a_listener_accepts_from_several_processes_at_once: accept_from_many => tcp, emulated_p5;
    a_handle_of_the_last_wire_version_is_refused_by_name: refuse_version_1 => tcp;
}
