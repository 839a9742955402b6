//! Our operations to one rank. They wait in order, so that none is lost when the NIC is full.

use std::collections::VecDeque;
use std::time::Instant;

use weft_buffer::Buffer;

use super::local::Local;
use super::memory::{BLOCK_BYTES, Memory};
use super::pulls::{self, Loans};
use super::requests::{Kind, Request};
use super::windows::NO_SUCH_WINDOW;
use crate::failure::{Failure, Result};
use crate::limits::{MAX_EAGER_BYTES, MAX_MESSAGE_BYTES};
use crate::nic::Nic;
use crate::transport::{Connection, Destination, Io, Mark, Transport};
use crate::wire::{Action, Control, Place, Pull, Seq};

/// How the bytes of a piece travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    Written,
    /// The CPU copies them into packets, or the target pulls them.
    Enclosed,
    /// The bytes are in GPU memory, and have yet to be downloaded into a block.
    Staged,
    /// The bytes are enclosed or pulled from this block, once the GPU has completed this ticket.
    Downloaded(u16, u64),
}

/// What is left of a request, or of one block of it. It takes one operation or more.
#[derive(Clone, Copy, Debug)]
struct Piece {
    way: Way,
    source: Buffer,
    to: Place,
    to_host: bool,
    action: Action,
    request: usize,
}

impl Piece {
    fn without_data(action: Action, request: usize) -> Self {
        let (source, to, to_host) = (Buffer::EMPTY, Place::default(), true);
        Self { way: Way::Enclosed, source, to, to_host, action, request }
    }

    fn skip(&mut self, len: u64) {
        self.source = self.source.slice(len, self.source.len() - len);
        self.to.offset += len;
    }
}

/// A put, a get, or the reply to a get.
#[derive(Clone, Copy, Debug)]
pub struct Move {
    pub from: Place,
    pub to: Place,
    pub len: u64,
    pub action: Action,
}

#[derive(Debug, Default)]
pub struct Outbound {
    queue: VecDeque<Piece>,
    /// Gets wait here for their turn, so that they never hold up our replies to the peer's.
    gets: VecDeque<Piece>,
    unanswered_gets: usize,
    /// The peer's gets whose replies are in the queue.
    replies: usize,
    /// Our writes that have not ended.
    pub writes: usize,
    /// Our reads that have not ended.
    pub reads: usize,
    pub loans: Loans,
    /// The last packet that carries an operation, or tells of one.
    pub last_packet: Mark,
    next: Seq,
    acked: Seq,
    /// The number after the last operation that a read must wait for, until that is acknowledged. A
    /// read waits for puts and signals, and for our first operation, by which the peer learns of us.
    barrier: Option<Seq>,
}

impl Outbound {
    pub fn new(first: Seq) -> Self {
        Self { next: first, acked: first, barrier: Some(first.plus(1)), ..Self::default() }
    }

    /// The number that the next operation gets.
    pub fn next(&self) -> Seq {
        self.next
    }

    pub fn on_ack(&mut self, ack: Seq) {
        if ack.since(self.acked).is_some_and(|steps| steps <= self.in_flight()) {
            self.acked = ack;
            self.barrier.take_if(|end| !ack.is_before(*end));
        }
    }

    pub fn is_acked(&self, seq: Seq) -> bool {
        seq.is_before(self.acked)
    }

    pub fn in_flight(&self) -> usize {
        self.next.since(self.acked).unwrap_or(0)
    }

    pub fn oldest_unacked(&self) -> Option<Seq> {
        (self.acked != self.next).then_some(self.acked)
    }

    /// Whether anything is queued, other than gets that wait for their turn.
    pub fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn has_unsent(&self) -> bool {
        !self.queue.is_empty() || !self.gets.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        !self.has_unsent() && self.unanswered_gets + self.reads == 0 && !self.is_lending()
    }

    /// Whether the peer has yet to pull something.
    pub fn is_lending(&self) -> bool {
        !self.loans.is_empty()
    }

    pub fn collect_loans(&mut self, local: &mut Local) {
        self.loans.collect(local, self.acked);
    }

    /// Completes the queued signals that have no data, without sending them.
    #[cold]
    pub fn drop_signals(&mut self, local: &mut Local) {
        self.queue.retain(|piece| {
            let is_dropped = local.requests.0[piece.request].is_signal_alone();
            if is_dropped {
                local.requests.end_part(piece.request);
            }
            !is_dropped
        });
    }

    /// Queues a put to `rank`, and gives its request.
    pub fn put(
        &mut self,
        local: &mut Local,
        rank: usize,
        put: Move,
        now: Instant,
    ) -> Result<usize> {
        let Move { from, to, len, action } = put;
        let kind = if matches!(action, Action::Got { .. }) { Kind::Reply } else { Kind::Put };
        let (mut piece, mut windows) = (Piece::without_data(action, 0), [0; 2]);
        if len > 0 {
            let Some(source) = local.windows.own(from, len, "source")? else {
                return Err(NO_SUCH_WINDOW);
            };
            let to_host = local.windows.part(rank, to, len, "destination")?.on_host != 0;
            // A small put between hosts is one packet with its signal, instead of a write and a packet.
            let is_small = source.on_host() && to_host && len <= MAX_EAGER_BYTES as u64;
            let way = match (local.mode.is_direct && !is_small, source.on_host()) {
                (true, _) => Way::Written,
                (false, true) => Way::Enclosed,
                (false, false) => Way::Staged,
            };
            (piece, windows) =
                (Piece { way, source, to, to_host, ..piece }, [from.window, to.window]);
        }
        self.replies += usize::from(kind == Kind::Reply);
        if self.replies > local.mode.depth {
            return Err(Failure::Violation("it has too many gets in flight"));
        }
        piece.request = local.requests.0.insert(Request::new(kind, rank, len, windows, now));
        if len == 0 && action == Action::None {
            local.requests.end_part(piece.request);
        } else {
            self.queue.push_back(piece);
        }
        Ok(piece.request)
    }

    /// Queues a get of at least one byte from `rank`, and gives its request.
    pub fn get(
        &mut self,
        local: &mut Local,
        rank: usize,
        get: Move,
        now: Instant,
    ) -> Result<usize> {
        let Move { from, to, len, .. } = get;
        local.windows.part(rank, from, len, "source")?;
        local.windows.part(local.rank, to, len, "destination")?;
        let request =
            local.requests.0.insert(Request::new(Kind::Get, rank, len, [to.window, 0], now));
        let action = Action::Get { request: request as u32, from, to, len };
        self.gets.push_back(Piece::without_data(action, request));
        Ok(request)
    }

    /// The reply from `rank` to the request `get` has taken effect.
    pub fn on_got(&mut self, local: &mut Local, rank: usize, get: usize) -> Result {
        let asked = local.requests.0.get(get).filter(|it| it.kind == Kind::Get && it.parts > 0);
        if self.unanswered_gets == 0 || asked.is_none_or(|it| it.rank != rank) {
            return Err(Failure::Violation("it answered a get that was not made"));
        }
        self.unanswered_gets -= 1;
        local.requests.end_part(get);
        Ok(())
    }

    /// Starts as many operations as the peer's acknowledgements and the NIC allow. Each `Operation`
    /// frame carries `ack`. Returns whether any such frame was sent.
    pub fn issue(
        &mut self,
        io: &mut Io<impl Nic>,
        connection: &mut Connection,
        memory: &mut impl Memory,
        local: &mut Local,
        ack: Seq,
    ) -> Result<bool> {
        while self.unanswered_gets < local.mode.depth
            && let Some(get) = self.gets.pop_front()
        {
            if !self.try_read(io, connection, local, get)? {
                self.unanswered_gets += 1;
                self.queue.push_back(get);
            }
        }
        let mut has_acked = false;
        while let Some(piece) = self.next_piece(memory, local) {
            let (ends, room) =
                ((piece.source, piece.to, piece.to_host), local.mode.depth - self.in_flight());
            match local
                .mode
                .pulls
                .then(|| pulls::offer(io.nic, local, ends, (self.next, room)))
                .flatten()
            {
                None => {}
                Some(Pull { len: 0, .. }) => break,
                Some(pull) => {
                    self.lend(io.transport, connection, local, piece, pull);
                    continue;
                }
            }
            let is_written = piece.way == Way::Written && !piece.source.is_empty();
            let most = if is_written { MAX_MESSAGE_BYTES.into() } else { MAX_EAGER_BYTES as u64 };
            let len = piece.source.len().min(most);
            // A write carries no action, which then needs an operation of its own.
            let is_last =
                len == piece.source.len() && !(is_written && piece.action != Action::None);
            let (source, seq) = (piece.source.slice(0, len), self.next);
            let request = &mut local.requests.0[piece.request];
            if is_written {
                let part = local.windows.part(request.rank, piece.to, len, "destination")?;
                let ((address, keys), takes_cookies) =
                    (part.locate(piece.to), local.mode.takes_cookies);
                let destination = Destination { address, keys: &keys, takes_cookies };
                connection.write(io, (piece.request as u32, seq), source, destination);
                (request.parts, self.writes) = (request.parts + 1, self.writes + 1);
            } else {
                let action = if is_last { piece.action } else { Action::None };
                let data = (len > 0).then_some((piece.to, len as u16));
                let frame = Control::Operation { seq, ack, action, data };
                let encode = |out: &mut _| frame.encode(connection.remote(), out);
                let mark = match data {
                    None => {
                        connection.count_sent(io.transport);
                        Some(connection.queue(io.transport, &frame))
                    }
                    Some(_) => io.transport.send_now(io.nic, connection.peer, encode, source),
                };
                let Some(mark) = mark else { break };
                (request.last_packet, self.last_packet, has_acked) = (mark, mark, true);
            }
            request.last_seq = seq;
            self.next.increment();
            if request.kind == Kind::Put {
                self.barrier = Some(self.next);
            }
            if is_last { self.pop(local, piece) } else { self.queue[0].skip(len) }
        }
        Ok(has_acked)
    }

    /// Asks the peer to `pull` the start of the front `piece`.
    fn lend(
        &mut self,
        transport: &mut Transport,
        connection: &Connection,
        local: &mut Local,
        piece: Piece,
        pull: Pull,
    ) {
        let (seq, is_last) = (self.next, u64::from(pull.len) == piece.source.len());
        let action = if is_last { piece.action } else { Action::None };
        self.last_packet =
            connection.queue(transport, &Control::Pull { seq, action, pull: pull.into() });
        connection.count_lent(transport, pull.len);
        self.loans.add(local, seq, piece.request);
        self.next = seq.plus(pull.operations.into());
        if is_last { self.pop(local, piece) } else { self.queue[0].skip(pull.len.into()) }
    }

    /// Starts a `get` as a read, which spares the peer's CPU. Returns false if the peer must be asked
    /// instead: the read could overtake a put or a signal of ours, or GPU memory would need a flush.
    fn try_read(
        &mut self,
        io: &mut Io<impl Nic>,
        connection: &mut Connection,
        local: &mut Local,
        get: Piece,
    ) -> Result<bool> {
        let Action::Get { from, to, len, .. } = get.action else { return Ok(false) };
        let is_in_order = self.queue.is_empty() && self.barrier.is_none();
        if !(local.mode.is_direct && local.options.reads && is_in_order) {
            return Ok(false);
        }
        let request = &mut local.requests.0[get.request];
        let part = local.windows.part(request.rank, from, len, "source")?;
        let Some(buffer) = local.windows.own(to, len, "destination")? else {
            return Err(NO_SUCH_WINDOW);
        };
        let needs_flush = local.options.flushes && !(buffer.on_host() && part.on_host != 0);
        if needs_flush || len > MAX_MESSAGE_BYTES.into() {
            return Ok(false);
        }
        let (address, keys) = part.locate(from);
        let from = Destination { address, keys: &keys, takes_cookies: false };
        connection.read(io, (get.request as u32, self.next), buffer, from);
        connection.count_sent(io.transport);
        (request.kind, self.reads) = (Kind::Read, self.reads + 1);
        Ok(true)
    }

    /// The piece at the front, if it can go now.
    fn next_piece(&mut self, memory: &mut impl Memory, local: &mut Local) -> Option<Piece> {
        if !local.mode.is_direct {
            self.download(memory, local);
        }
        let piece = self.queue.front().filter(|_| self.in_flight() < local.mode.depth)?;
        let is_ready = match piece.way {
            Way::Written | Way::Enclosed => true,
            Way::Staged => false,
            Way::Downloaded(_, ticket) => ticket <= local.completed,
        };
        is_ready.then_some(*piece)
    }

    fn pop(&mut self, local: &mut Local, piece: Piece) {
        self.queue.pop_front();
        self.replies -= usize::from(matches!(piece.action, Action::Got { .. }));
        if let Way::Downloaded(block, _) = piece.way {
            self.loans.free_block(local, block);
        }
        if !matches!(piece.action, Action::Get { .. }) {
            local.requests.end_part(piece.request);
        }
    }

    /// Starts the downloads that will be needed soon, a block at a time and in order.
    fn download(&mut self, memory: &mut impl Memory, local: &mut Local) {
        for place in 0..local.block_share.saturating_sub(self.loans.blocks) {
            let Some(piece) = self.queue.get_mut(place) else { break };
            if piece.way != Way::Staged {
                continue;
            }
            let Some(block) = local.free_blocks.pop() else { break };
            let len = piece.source.len().min(BLOCK_BYTES as u64);
            let way = Way::Downloaded(block, memory.download(piece.source.slice(0, len), block));
            let head = Piece { way, source: memory.block(block).slice(0, len), ..*piece };
            if len == piece.source.len() {
                *piece = head;
            } else {
                piece.skip(len);
                local.requests.0[head.request].parts += 1;
                self.queue.insert(place, Piece { action: Action::None, ..head });
            }
        }
    }
}
