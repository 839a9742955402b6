//! One rank's operations to us: which have arrived, and which have taken effect.

use weft_buffer::Buffer;

use crate::ring::Ring;
use crate::transport::Arrival;
use crate::wire::{Action, Place, Seq};

#[derive(Clone, Copy, Debug, Default)]
pub struct Operation {
    pub arrival: Arrival,
    pub action: Action,
    /// The ticket of the last GPU work for this operation.
    pub ticket: u64,
    /// While the data is being pulled: its destination, and the memory that it is read into.
    pub pulling: Option<(Place, Buffer)>,
}

impl Operation {
    fn has_its_data(&self) -> bool {
        self.arrival.is_whole() && self.pulling.is_none()
    }
}

#[derive(Debug)]
pub struct Inbound {
    /// The operations that have not taken effect. The actions of those before `applied` are under way.
    ring: Ring<Operation>,
    applied: Seq,
    /// The ticket of the last action that was applied.
    ticket: u64,
    /// How many operations the peer may have in flight. It is 0 until the group has joined.
    pub depth: usize,
    /// For how many watches the peer has been heard from while none of our pulls has ended.
    pub stalled_watches: u32,
}

impl Inbound {
    pub fn new(first: Seq) -> Self {
        Self { ring: Ring::new(first), applied: first, ticket: 0, depth: 0, stalled_watches: 0 }
    }

    /// The number of the first operation that has not taken effect.
    pub fn first(&self) -> Seq {
        self.ring.first()
    }

    /// The number of the first operation that has not arrived.
    pub fn arrived(&self) -> Seq {
        self.first().plus(self.ring.iter().take_while(|(_, it)| it.arrival.is_whole()).count())
    }

    /// Whether the oldest operation has arrived, so that it can go on without the peer.
    pub fn has_work(&self) -> bool {
        self.ring.get(self.first()).is_some_and(|it| it.arrival.is_whole())
    }

    pub fn is_pulling(&self) -> bool {
        self.ring.iter().any(|(_, it)| it.pulling.is_some())
    }

    /// Operation `seq`, if the peer may use that number and the operation has not arrived.
    pub fn expect(&mut self, seq: Seq) -> Option<&mut Operation> {
        self.ring.reach(seq, self.depth).filter(|operation| !operation.arrival.is_whole())
    }

    /// Operation `seq`, which has arrived and not taken effect.
    pub fn get_mut(&mut self, seq: Seq) -> Option<&mut Operation> {
        self.ring.get_mut(seq)
    }

    /// The next action in order, if it has arrived: its number, and the ticket that must come first.
    pub fn next_action(&self) -> Option<(Seq, Action, u64)> {
        let operation = self.ring.get(self.applied).filter(|it| it.has_its_data())?;
        Some((self.applied, operation.action, operation.ticket.max(self.ticket)))
    }

    /// The next action has been started, and takes effect when the GPU completes `ticket`.
    pub fn on_applied(&mut self, ticket: u64) {
        if let Some(operation) = self.ring.get_mut(self.applied) {
            (operation.ticket, self.ticket) = (ticket, ticket);
            self.applied.increment();
        }
    }

    /// Drops the operations that have taken effect, given the last ticket that the GPU has `completed`.
    pub fn retire(&mut self, completed: u64) {
        self.ring.retire(|seq, it| seq.is_before(self.applied) && it.ticket <= completed);
    }
}
