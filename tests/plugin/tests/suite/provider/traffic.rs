//! Messages that must simply arrive.

use std::collections::VecDeque;
use std::time::Duration;

use weft_host::{Pattern, Request};
use weft_tests::{KIB, MIB, Message, Slot, assert_carries, connect_locally, until};
use weft_tests::{receive_all, send_all};

use super::{pair, solo};
use crate::faults::stream::End;

/// How many messages NCCL has in flight on a connection.
const WINDOW: usize = 8;
const LARGEST: usize = 512 * KIB;

/// One end of a long run of messages, which take turns with a few buffers as NCCL's do.
struct Ring {
    end: End,
    /// Tells the two directions' contents apart.
    way: usize,
    slots: Vec<Slot>,
    requests: VecDeque<Request>,
    done: usize,
}

impl Ring {
    fn new(end: End, way: usize) -> Self {
        let slot = |id| match &end {
            End::Sender(comm) => Slot::outgoing(comm, Message::new(id, LARGEST)),
            End::Receiver(comm) => Slot::incoming(comm, Message::new(id, LARGEST)),
        };
        let slots = (0..WINDOW).map(slot).collect();
        Self { end, way, slots, requests: VecDeque::new(), done: 0 }
    }

    /// The buffer of message `number`, its bytes there and their contents. The `efa` fabric sends
    /// the smaller sizes in packets, and has the target read the larger.
    fn message(&self, number: usize) -> (&Slot, std::ops::Range<usize>, Pattern) {
        let size = match number % 101 {
            0 => LARGEST,
            turn if turn % 10 == 0 => 128 * KIB,
            _ => 16 * KIB,
        };
        let slot = &self.slots[number % WINDOW];
        let pattern = Pattern::Seeded((2 * number + self.way) as u64);
        (slot, slot.range.start..slot.range.start + size, pattern)
    }

    /// Posts a message if there is room, tests the oldest, and says whether that is done.
    fn step(&mut self, count: usize) -> bool {
        let next = self.done + self.requests.len();
        if self.requests.len() < WINDOW && next < count {
            let (slot, range, _) = self.message(next);
            let request = match &self.end {
                End::Sender(comm) => comm.isend(slot.registration.region(range)),
                End::Receiver(comm) => comm.irecv(&[slot.region()]),
            };
            self.requests.extend(request.unwrap());
        }
        let Some(oldest) = self.requests.front_mut() else { return false };
        let Some(sizes) = self.end.test(oldest).unwrap() else { return false };
        let (slot, range, pattern) = self.message(self.done);
        assert_eq!(sizes[0], range.len(), "the size of message {}", self.done);
        match self.end {
            End::Sender(_) => self.fill(self.done + WINDOW),
            End::Receiver(_) => pattern.check(&*slot.memory, range).unwrap(),
        }
        self.requests.pop_front();
        self.done += 1;
        true
    }

    fn fill(&self, number: usize) {
        let (slot, range, pattern) = self.message(number);
        pattern.fill(&*slot.memory, range);
    }
}

/// The `efa` fabric gives a write the context of some earlier receive. Posting that receive again
/// would lose a grant sooner or later, when grants and writes arrive together.
#[test]
fn a_hundred_thousand_messages_go_both_ways_at_once_on_p4d() {
    const EACH_WAY: usize = 100_000;
    pair("p4d").allowing(Duration::from_secs(180)).run(|rank| {
        let context = rank.init();
        let mut rings = [0, 1].map(|way| match way == rank.index {
            true => Ring::new(End::Sender(rank.connect(&context)), way),
            false => Ring::new(End::Receiver(rank.accept(&context)), way),
        });
        (0..WINDOW).for_each(|number| rings[rank.index].fill(number));
        while rings.iter().any(|ring| ring.done < EACH_WAY) {
            until(|| (rings[0].step(EACH_WAY) | rings[1].step(EACH_WAY)).then_some(()));
        }
        rank.barrier();
    });
}

/// No packet goes by the later rails of p5, so such a write is the first that their ends exchange.
/// Before libfabric 1.19 it would make the target crash.
#[test]
fn a_large_write_can_be_the_first_thing_on_a_rail() {
    let messages = Message::series([4 * MIB; 3]);
    pair("p5").connected(
        |rank, comm| {
            send_all(&comm, &messages);
            let bytes = rank.counts::<4>(0, |it| it.send_bytes + it.write_bytes);
            let read = rank.counts::<4>(1, |it| it.read_bytes);
            assert!((0..4).all(|nic| bytes[nic] + read[nic] > MIB as u64), "{bytes:?} {read:?}");
        },
        |_, comm| receive_all(&comm, &messages),
    );
}

/// Through shared memory, a flush would never cross PCIe.
#[test]
fn traffic_within_a_host_goes_through_the_nic() {
    solo("p4d").run(|rank| {
        let context = rank.init();
        let (sender, receiver) = connect_locally(&context, 0);
        assert_carries(&sender, &receiver);
        let [bytes] = rank.counts(0, |it| it.send_bytes + it.write_bytes + it.read_bytes);
        assert!(bytes > MIB as u64, "the NIC moved {bytes} bytes");
    });
}
