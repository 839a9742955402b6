//! Checked messages in guarded buffers.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use weft_host::{Comm, HostMemory, Memory, Pattern, RecvComm, Region, Registration, Request};
use weft_host::{Result, SendComm};

use crate::{KIB, MIB, Rig, finish, post, until};

/// The size of the guard on each side of a buffer. Guards are registered with their buffer, so that
/// a stray write lands and is found rather than being refused.
const GUARD_BYTES: usize = 4096;
/// The most receives that NCCL has in flight on a comm.
const MAX_RECEIVES: usize = 32;
/// The most sends that NCCL has in flight on a comm: one for each buffer of those receives.
const MAX_SENDS: usize = MAX_RECEIVES * weft_host::MAX_GROUP;

/// What both ranks know about a message. Its contents follow from its `id`.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// Distinguishes the message from the others of its test.
    pub id: usize,
    /// The bytes sent.
    pub size: usize,
    /// The bytes that the receiver offers.
    pub capacity: usize,
    /// How far past a page boundary the sender's and the receiver's buffers start.
    pub offsets: [usize; 2],
    /// The tag that the send and the receive carry.
    pub tag: i32,
    /// Whether the message is in host memory even on a rig with GPU buffers.
    pub is_on_host: bool,
}

impl Message {
    /// An aligned message with tag 0, which fills its receive.
    pub fn new(id: usize, size: usize) -> Self {
        Self { id, size, capacity: size, offsets: [0, 0], tag: 0, is_on_host: false }
    }

    /// One message for each size.
    pub fn series(sizes: impl IntoIterator<Item = usize>) -> Vec<Self> {
        let sizes = sizes.into_iter().enumerate();
        sizes.map(|(id, size)| Self::new(id, size)).collect()
    }

    /// A few messages that between them take every path: empty, eager, written and striped.
    pub fn assortment() -> Vec<Self> {
        Self::series([0, 8, 8 * KIB, 20 * KIB, MIB + 1])
    }

    /// This message, with another capacity.
    pub fn into_capacity(self, capacity: usize) -> Self {
        Self { capacity, ..self }
    }

    /// This message, with another tag.
    pub fn tagged(self, tag: i32) -> Self {
        Self { tag, ..self }
    }

    /// This message, in host memory.
    pub fn on_host(self) -> Self {
        Self { is_on_host: true, ..self }
    }

    /// The pattern that fills the message.
    pub fn pattern(&self) -> Pattern {
        Pattern::Seeded(self.id as u64)
    }
}

/// A registered buffer for one message, between guards.
pub struct Slot {
    /// The message.
    pub message: Message,
    /// All of the memory, guards too.
    pub memory: Arc<dyn Memory>,
    /// Where in the memory the buffer is.
    pub range: Range<usize>,
    /// The registration of all of the memory.
    pub registration: Registration,
}

impl Slot {
    /// A buffer that holds `message`.
    #[track_caller]
    pub fn outgoing(comm: &SendComm, message: Message) -> Self {
        let slot = Self::new(comm, message, message.offsets[0], message.size);
        message.pattern().fill(&*slot.memory, slot.range.clone());
        slot
    }

    /// A blank buffer for `message`.
    #[track_caller]
    pub fn incoming(comm: &RecvComm, message: Message) -> Self {
        Self::new(comm, message, message.offsets[1], message.capacity)
    }

    #[track_caller]
    fn new(comm: &Comm, message: Message, offset: usize, size: usize) -> Self {
        let range = GUARD_BYTES + offset..GUARD_BYTES + offset + size;
        let all = 0..range.end + GUARD_BYTES;
        let memory = match message.is_on_host {
            true => Arc::new(HostMemory::new(all.end).unwrap()),
            false => Rig::current().memory(all.end),
        };
        Pattern::Blank.fill(&*memory, all.clone());
        Self { message, registration: comm.register(&memory, all).unwrap(), memory, range }
    }

    /// The region to pass to `isend` or `irecv`.
    pub fn region(&self) -> Region<'_> {
        let region = self.registration.region(self.range.clone());
        region.tagged(self.message.tag)
    }

    /// Checks that `size` is the message's size, that the buffer holds the message, and that no
    /// other byte has changed.
    #[track_caller]
    pub fn assert_received(&self, size: usize) {
        let (message, memory) = (self.message, &*self.memory);
        assert_eq!(size, message.size, "the size reported for {message:?}");
        let (start, end) = (self.range.start, self.range.start + size);
        flush(&self.registration, start..end);
        for (part, pattern, range) in [
            ("in", message.pattern(), start..end),
            ("before", Pattern::Blank, 0..start),
            ("after", Pattern::Blank, end..memory.size()),
        ] {
            if let Err(mismatch) = pattern.check(memory, range) {
                panic!("{part} {message:?}: {mismatch}");
            }
        }
    }

    /// Checks that nothing has arrived.
    #[track_caller]
    pub fn assert_blank(&self) {
        let all = 0..self.memory.size();
        Pattern::Blank.check(&*self.memory, all).unwrap();
    }
}

/// Makes a received `range` visible, on the rigs where NCCL would have to.
#[track_caller]
pub fn flush(registration: &Registration, range: Range<usize>) {
    let comm = registration.comm();
    if Rig::current().needs_flush()
        && !range.is_empty()
        && let Some(request) = comm.iflush(&[registration.region(range)]).unwrap()
    {
        finish(comm, request);
    }
}

/// Sends the messages in order, with as many in flight as the plugin takes.
#[track_caller]
pub fn send_all(comm: &SendComm, messages: &[Message]) {
    let slots = messages.iter().map(|m| Slot::outgoing(comm, *m));
    let post = |slot: &Slot| comm.isend(slot.region());
    pipeline(comm, MAX_SENDS, slots, post, |slot, sizes| {
        assert_eq!(sizes, [slot.message.size], "{:?}", slot.message);
        // NCCL overwrites a buffer as soon as its send is done.
        Pattern::Blank.fill(&*slot.memory, slot.range.clone());
        slot.registration.deregister().unwrap();
    });
}

/// Receives and checks the messages, each in a receive of its own.
#[track_caller]
pub fn receive_all(comm: &RecvComm, messages: &[Message]) {
    receive_groups(comm, messages.chunks(1));
}

/// Receives and checks the messages, with one receive per group.
#[track_caller]
pub fn receive_groups<'a>(comm: &RecvComm, groups: impl Iterator<Item = &'a [Message]>) {
    let slots = |group: &[Message]| group.iter().map(|m| Slot::incoming(comm, *m)).collect();
    let post = |slots: &Vec<Slot>| comm.irecv(&slots.iter().map(Slot::region).collect::<Vec<_>>());
    pipeline(comm, MAX_RECEIVES, groups.map(slots), post, |slots, sizes| {
        for (slot, &size) in slots.into_iter().zip(sizes) {
            slot.assert_received(size);
            slot.registration.deregister().unwrap();
        }
    });
}

/// Keeps up to `window` items posted and, like NCCL, tests only the oldest.
#[track_caller]
fn pipeline<T>(
    comm: &Comm,
    window: usize,
    items: impl Iterator<Item = T>,
    post: impl Fn(&T) -> Result<Option<Request>>,
    done: impl Fn(T, &[usize]),
) {
    let mut items = items.peekable();
    let mut in_flight = VecDeque::new();
    while items.peek().is_some() || !in_flight.is_empty() {
        let sizes = until(|| {
            while in_flight.len() < window
                && let Some(request) = items.peek().and_then(|item| post(item).unwrap())
            {
                in_flight.push_back((items.next()?, request));
            }
            comm.test(&mut in_flight.front_mut()?.1).unwrap()
        });
        done(in_flight.pop_front().unwrap().0, &sizes);
    }
}

/// Checks that an assortment of messages gets across, with both ends on this thread.
#[track_caller]
pub fn assert_carries(sender: &SendComm, receiver: &RecvComm) {
    for message in Message::assortment() {
        let (from, to) = (Slot::outgoing(sender, message), Slot::incoming(receiver, message));
        let mut receiving = post(|| receiver.irecv(&[to.region()]));
        let (mut sending, mut sent) = (None, None);
        let received = post(|| {
            match &mut sending {
                None => sending = sender.isend(from.region())?,
                Some(request) if sent.is_none() => sent = sender.test(request)?,
                Some(_) => {}
            }
            receiver.test(&mut receiving)
        });
        to.assert_received(received[0]);
        let sending = sending.expect("a receive finished before its send was posted");
        let sent = sent.map_or_else(|| finish(sender, sending), |sizes| sizes.to_vec());
        assert_eq!(sent, [message.size]);
    }
}
