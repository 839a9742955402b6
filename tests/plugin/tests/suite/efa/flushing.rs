//! Getting bytes into GPU memory, where they stay hidden until the NIC that wrote them reads.

use std::time::Duration;

use weft_host::MemoryKind::Cuda;
use weft_host::{Code, Pattern, RecvComm, SendComm, log};
use weft_tests::{KIB, MIB, Message, Slot, finish, post, receive_all, send_all};

use super::{Start, pair, since, solo, transfer};
use crate::{assert_contains, assert_fails};

/// Longer than any test, so that only a flush shows a write.
const HIDDEN: (&str, &str) = ("EFA_SIM_HIDE_MS", "1000000");

/// Receives `message` and does not flush. The source is in host memory, since a NIC that reads a
/// source in GPU memory flushes as a side effect.
fn receive_hidden((sender, receiver): &(SendComm, RecvComm), message: Message) -> Slot {
    let (from, to) = (Slot::outgoing(sender, message.on_host()), Slot::incoming(receiver, message));
    transfer(sender, from.region(), receiver, to.region());
    to.assert_blank();
    to
}

#[test]
fn a_flush_reads_on_the_rails_that_carried_data_and_on_no_other() {
    solo("p5", Cuda, &[HIDDEN]).run(|rank| {
        let connection = Start::quiet(rank).connect();
        let writes = || rank.counts::<4>(0, |it| it.remote_writes);
        let flushes = || rank.counts::<4>(0, |it| it.flushes);
        let sizes = [(20 * KIB, 1), (MIB, 4), (8, 1), (256 * KIB, 2), (400 * KIB, 4), (KIB, 1)];
        for (id, (size, rails)) in sizes.into_iter().enumerate() {
            let (before, receiver) = ([writes(), flushes()], &connection.1);
            let slot = receive_hidden(&connection, Message::new(id, size));
            finish(receiver, receiver.iflush(&[slot.region()]).unwrap().unwrap());
            Pattern::Seeded(id as u64).check(&*slot.memory, slot.range.clone()).unwrap();
            assert!(receiver.iflush(&[slot.region()]).unwrap().is_none(), "nothing is left");

            let flushed = since(before[1], flushes());
            assert_eq!(flushed, since(before[0], writes()));
            assert_eq!(flushed.iter().sum::<u64>(), rails);
        }
    });
}

#[test]
fn the_flush_can_be_switched_off() {
    solo("p6e-gb200", Cuda, &[HIDDEN, ("WEFT_GDR_FLUSH_DISABLE", "1")]).run(|rank| {
        let connection = Start::quiet(rank).connect();
        let slot = receive_hidden(&connection, Message::new(0, MIB));
        assert!(connection.1.iflush(&[slot.region()]).unwrap().is_none());
        assert_eq!(rank.counts(0, |it| it.reads), [0; 2]);
        slot.assert_blank();
    });
}

/// NCCL's LL protocol sends from host memory, and may receive into the GPU's.
#[test]
fn eager_messages_from_host_memory_reach_gpu_buffers_that_are_posted_later() {
    let messages = Message::series([8 * KIB, 1, 0, 100]);
    let on_host: Vec<_> = messages.iter().map(|message| message.on_host()).collect();
    let roomy: Vec<_> = messages.iter().map(|message| message.into_capacity(MIB)).collect();
    for (profile, variables) in [("p4d", &[HIDDEN][..]), ("p6e-gb200", &[HIDDEN]), ("p5en", &[])] {
        pair(profile, Cuda, variables).connected(
            |rank, comm| {
                send_all(&comm, &on_host);
                rank.barrier();
            },
            |rank, comm| {
                rank.barrier();
                receive_all(&comm, &roomy);
            },
        );
    }
}

#[test]
fn any_mix_of_host_and_gpu_buffers_arrives_when_sends_and_receives_race() {
    let messages = Message::series([8, 8 * KIB, 0, 300 * KIB, 1000].repeat(40));
    let mixed = |bit: usize| -> Vec<_> {
        let place = |it: &Message| Message { is_on_host: it.id & bit != 0, ..*it };
        messages.iter().map(place).collect()
    };
    for profile in ["p4d", "p6e-gb200"] {
        pair(profile, Cuda, &[HIDDEN]).connected(
            |_, comm| send_all(&comm, &mixed(1)),
            |_, comm| receive_all(&comm, &mixed(2)),
        );
    }
}

/// The `efa` fabric moves a packet into GPU memory by a read, and discards that read's error.
#[test]
fn a_receive_fails_if_the_provider_drops_its_message_on_the_way_into_gpu_memory() {
    for is_eager in [false, true] {
        let test = solo("p4d", Cuda, &[("WEFT_PEER_TIMEOUT", "5s")]).only_on_device();
        test.allowing(Duration::from_secs(20)).run(|rank| {
            let (sender, receiver) = Start::new(rank).connect();
            let message = Message::new(0, if is_eager { 8 } else { 32 * KIB });
            let from = Slot::outgoing(&sender, message.on_host());
            let to = Slot::incoming(&receiver, message);
            transfer(&sender, from.region(), &receiver, to.region());
            rank.network().inject("nic 0 fails loopback reads").unwrap();

            let send = || finish(&sender, post(|| sender.isend(from.region())));
            let early = is_eager.then(send);
            let mut receiving = post(|| receiver.irecv(&[to.region()]));
            early.unwrap_or_else(send);
            let outcome = (0..300).find_map(|_| {
                std::thread::sleep(Duration::from_millis(100));
                receiver.test(&mut receiving).transpose()
            });
            let outcome = outcome.expect("the receive hangs");
            assert_contains(&assert_fails(Code::SystemError, outcome), "never reached its buffer");
            drop(to);
            log::take();
        });
    }
}
