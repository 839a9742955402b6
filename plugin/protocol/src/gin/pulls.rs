//! Large puts where the NICs do not write: the target reads their data from the sender.
//!
//! A software write that is under way keeps landing after its window has been deregistered. A read is
//! the target's own operation, so the target can wait for its end. The sender keeps the source until
//! it is told of that end.

use std::collections::VecDeque;

use weft_buffer::Buffer;

use super::inbound::{Inbound, Operation};
use super::local::Local;
use super::memory::Memory;
use crate::failure::{Failure, Result};
use crate::limits::MAX_EAGER_BYTES;
use crate::nic::{Nic, Target};
use crate::transport::{Arrival, Connection, Destination, Io, Transport, watches_in};
use crate::wire::{Action, Control, Place, Pull, Seq};

/// The smallest pull. Fewer bytes are not worth its two extra trips.
const LEAST_BYTES: u64 = 4 * MAX_EAGER_BYTES as u64;
/// The largest pull. It ends well within the time after which it would be taken for lost.
const MOST_BYTES: u64 = 4 << 20;
/// What an error calls a range of ours that a peer has named.
pub const NAMED: &str = "range that it named";

/// A source that a rank may be pulling. The last loan from a staging block frees that `block`.
#[derive(Debug)]
struct Loan {
    seq: Seq,
    request: usize,
    block: Option<u16>,
    is_read: bool,
}

/// The sources that we have lent to one rank, oldest first.
#[derive(Debug, Default)]
pub struct Loans {
    queue: VecDeque<Loan>,
    pub blocks: usize,
}

impl Loans {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn add(&mut self, local: &mut Local, seq: Seq, request: usize) {
        local.requests.0[request].parts += 1;
        self.queue.push_back(Loan { seq, request, block: None, is_read: false });
    }

    /// Frees a block whose bytes have all been sent or lent, or leaves that to its last loan.
    pub fn free_block(&mut self, local: &mut Local, block: u16) {
        match self.queue.back_mut().filter(|last| last.block.is_none()) {
            Some(last) => (last.block, self.blocks) = (Some(block), self.blocks + 1),
            None => local.free_blocks.push(block),
        }
    }

    /// Returns false if there is no such loan.
    pub fn on_pulled(&mut self, seq: Seq) -> bool {
        self.queue.iter_mut().find(|loan| loan.seq == seq).map(|loan| loan.is_read = true).is_some()
    }

    /// Ends the loans that have been read. A `Pulled` can be lost, so those before `acked` count too.
    pub fn collect(&mut self, local: &mut Local, acked: Seq) {
        while self.queue.front().is_some_and(|it| it.is_read || it.seq.is_before(acked))
            && let Some(loan) = self.queue.pop_front()
        {
            self.blocks -= usize::from(loan.block.is_some());
            local.free_blocks.extend(loan.block);
            local.requests.end_part(loan.request);
        }
    }
}

/// Builds the pull for the start of `source` as operation `seq`, or returns `None` if it is too small.
/// If the pull needs more operations than there is `room` for, its `len` is 0, and the caller waits.
pub fn offer(
    nic: &impl Nic,
    local: &Local,
    (source, to, to_host): (Buffer, Place, bool),
    (seq, room): (Seq, usize),
) -> Option<Pull> {
    let slots = local.mode.slots_from(seq).min(local.mode.depth / 4);
    let most = if to_host { MOST_BYTES as usize } else { slots * MAX_EAGER_BYTES };
    let len = Some(source.len().min(most as u64)).filter(|&len| len >= LEAST_BYTES)?;
    let operations = if to_host { 1 } else { len.div_ceil(MAX_EAGER_BYTES as u64) as u8 };
    let (Target { address, keys: ours, .. }, mut keys) = (nic.target(source), [0; _]);
    keys.iter_mut().zip(ours).for_each(|(key, &ours)| *key = ours);
    let len = if usize::from(operations) <= room { len as u32 } else { 0 };
    Some(Pull { to, len, operations, address, keys })
}

/// Starts to read the data of the operations from `seq` on. Returns false if the pull was ignored.
pub fn start(
    io: &mut Io<impl Nic>,
    memory: &mut impl Memory,
    (local, connection, inbound): (&Local, &mut Connection, &mut Inbound),
    (seq, action): (Seq, Action),
    Pull { to, len, operations, address, keys }: Pull,
) -> Result<bool> {
    let (count, len) = (usize::from(operations), u64::from(len));
    if count == 0 || !(0..count).all(|step| inbound.expect(seq.plus(step)).is_some()) {
        return Ok(false);
    }
    // A window that is being removed takes a pull only while a request of ours still uses the window.
    let is_wanted = !local.windows.is_retiring(to.window) || local.requests.is_using(to.window);
    let own = local.windows.own(to, len, NAMED)?.filter(|_| is_wanted);
    let has_slots = count <= local.mode.slots_from(seq) && len <= (count * MAX_EAGER_BYTES) as u64;
    let is_sound = local.mode.pulls && (1..=MOST_BYTES).contains(&len);
    let buffer = match own {
        None => None,
        Some(own) if is_sound && own.on_host() => Some(own),
        Some(_) if is_sound && has_slots => {
            Some(memory.slots(local.mode.slot(connection.peer, seq), len))
        }
        Some(_) => return Err(Failure::Violation("it offered data that cannot be read")),
    };
    for step in 0..count {
        let pulling = buffer.filter(|_| step == 0).map(|buffer| (to, buffer));
        let action = if step + 1 == count { action } else { Action::None };
        let operation = Operation { arrival: Arrival::whole(0), action, ticket: 0, pulling };
        inbound.get_mut(seq.plus(step)).into_iter().for_each(|it| *it = operation);
    }
    connection.count_received(io.transport);
    match buffer {
        Some(buffer) => {
            let from = Destination { address, keys: &keys, takes_cookies: false };
            connection.read(io, (0, seq), buffer, from);
        }
        None => io.transport.reply(connection.peer, connection.remote(), &Control::Pulled(seq)),
    }
    Ok(buffer.is_some())
}

/// The data of operation `seq` has been read. If it was staged, it goes on to the GPU.
pub fn finish(
    transport: &mut Transport,
    memory: &mut impl Memory,
    (local, connection, inbound): (&Local, &mut Connection, &mut Inbound),
    seq: Seq,
) -> Result {
    transport.reply(connection.peer, connection.remote(), &Control::Pulled(seq));
    inbound.stalled_watches = 0;
    if let Some(operation) = inbound.get_mut(seq)
        && let Some((to, buffer)) = operation.pulling.take()
        && let Some(own) = local.windows.own(to, buffer.len(), NAMED)?
        && !own.on_host()
    {
        operation.ticket = memory.upload(buffer, own);
    }
    Ok(())
}

/// Called each second. If only the sender's end of a TCP connection has broken, a read on it never
/// ends. So pulls are lost if none has ended while the sender was heard from for the peer timeout.
pub fn watch(transport: &Transport, connection: &Connection, inbound: &mut Inbound) -> Result {
    inbound.stalled_watches += u32::from(connection.is_heard() && inbound.is_pulling());
    let is_lost = inbound.stalled_watches > watches_in(transport.config.peer_timeout);
    if is_lost { Err(Failure::Lost) } else { Ok(()) }
}
