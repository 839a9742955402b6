//! A plugin's connections, driven as NCCL's proxy thread drives them.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::Arc;

use anyhow::{Result, ensure};
use nccl_sys::NCCL_PTR_DMABUF;
use weft_host::{Comm, Context, Handle, Memory, RecvComm, Registration, Request, SendComm};

use super::contestant::{Buffers, Contestant};
use super::plan::{Measure, Test};
use crate::cuda;
use crate::ranks::{Socket, spin};

/// The same number of connections in each direction. A ping-pong uses the first of each, and a
/// stream deals its messages to all of them in turn.
pub struct PluginLink {
    senders: Vec<Lane<SendComm>>,
    receivers: Vec<Lane<RecvComm>>,
    /// The receives of a ping-pong that are posted and not yet done, oldest first.
    receiving: VecDeque<Request>,
    /// Whether a receive is done only once it is flushed.
    pub flushes: bool,
}

/// One end of a connection, with its buffer.
struct Lane<C> {
    memory: Registration,
    comm: C,
}

impl PluginLink {
    /// Makes one connection each way with the rank behind `peer`, which does the same.
    pub fn connect(
        context: &Context,
        device: i32,
        peer: &Socket,
        buffers: &Buffers,
    ) -> Result<Self> {
        Self::connect_each(&[context], device, peer, buffers)
    }

    /// Like [`Self::connect`], with one pair for each of `contexts`. All are made at once, by
    /// retrying every unfinished call in turn.
    pub fn connect_each(
        contexts: &[&Context],
        device: i32,
        peer: &Socket,
        buffers: &Buffers,
    ) -> Result<Self> {
        let listens = contexts.iter().map(|context| context.listen(device));
        let (listeners, ours): (Vec<_>, Vec<_>) = listens.collect::<Result<_, _>>()?;
        let mut bytes: Vec<_> = ours.iter().map(Handle::bytes).collect();
        peer.send(bytes.as_flattened())?;
        peer.receive(bytes.as_flattened_mut())?;
        let mut handles: Vec<_> = bytes.into_iter().map(Handle::from).collect();
        let mut ends: Vec<_> = listeners.into_iter().map(|it| (Some(it), None, None)).collect();
        spin(|| {
            for (index, (listener, sender, receiver)) in ends.iter_mut().enumerate() {
                if sender.is_none() {
                    *sender = contexts[index].connect(device, &mut handles[index])?;
                }
                if let Some(open) = listener {
                    *receiver = open.accept()?;
                }
                if let Some(used) = listener.take_if(|_| receiver.is_some()) {
                    used.close()?;
                }
            }
            Ok(ends.iter().all(|(_, out, back)| out.is_some() && back.is_some()).then_some(()))
        })?;

        let takes_dma_buf = contexts[0].properties(device)?.ptr_support & NCCL_PTR_DMABUF != 0;
        let (senders, receivers, receiving) = Default::default();
        let mut link = Self { senders, receivers, receiving, flushes: false };
        for (sender, receiver) in ends.into_iter().filter_map(|(_, out, back)| out.zip(back)) {
            link.senders.push(Lane::new(sender, &buffers.outgoing, takes_dma_buf)?);
            link.receivers.push(Lane::new(receiver, &buffers.incoming, takes_dma_buf)?);
        }
        Ok(link)
    }

    pub fn close(self) -> Result<()> {
        for (sender, receiver) in self.senders.into_iter().zip(self.receivers) {
            sender.memory.deregister()?;
            receiver.memory.deregister()?;
            sender.comm.close()?;
            receiver.comm.close()?;
        }
        Ok(())
    }
}

impl<C: Deref<Target = Comm>> Lane<C> {
    fn new(comm: C, memory: &Arc<dyn Memory>, takes_dma_buf: bool) -> Result<Self> {
        let all = 0..memory.size();
        let memory = match takes_dma_buf.then(|| cuda::export_dma_buf(&**memory)).flatten() {
            Some(fd) => comm.register_dma_buf(memory, all, fd)?,
            None => comm.register(memory, all)?,
        };
        Ok(Self { memory, comm })
    }

    fn is_done(&self, request: &mut Request, test: &Test) -> Result<bool> {
        let Some(sizes) = self.comm.test(request)? else {
            return Ok(false);
        };
        let (reported, size) = (sizes[0], test.size.0);
        ensure!(reported == size, "the plugin reported {reported} bytes for a message of {size}");
        Ok(true)
    }

    fn flush(&self, test: &Test, index: usize) -> Result<Option<Request>> {
        Ok(self.comm.iflush(&[self.memory.region(test.slot(index))])?)
    }
}

impl Lane<SendComm> {
    fn send(&self, test: &Test, index: usize) -> Result<Option<Request>> {
        Ok(self.comm.isend(self.memory.region(test.slot(index)))?)
    }
}

impl Lane<RecvComm> {
    fn receive(&self, test: &Test, index: usize) -> Result<Option<Request>> {
        Ok(self.comm.irecv(&[self.memory.region(test.capacity(index))])?)
    }
}

impl Contestant for PluginLink {
    fn name(&self) -> &'static str {
        "plugin"
    }

    fn exchange(&mut self, test: &Test, send: Option<usize>, receive: Option<usize>) -> Result<()> {
        let (sender, receiver) = (&self.senders[0], &self.receivers[0]);
        let receiving = &mut self.receiving;
        let fill_window = |receiving: &mut VecDeque<Request>| -> Result<()> {
            let Some(oldest) = receive else { return Ok(()) };
            for index in oldest + receiving.len()..test.messages.min(oldest + test.window) {
                receiving.push_back(spin(|| receiver.receive(test, index))?);
            }
            Ok(())
        };
        if test.measure != Measure::Ahead || receiving.is_empty() {
            fill_window(receiving)?;
        }
        let (mut unsent, mut sending, mut is_waiting) = (send, None, receive.is_some());
        spin(|| {
            if let Some(index) = unsent {
                sending = sender.send(test, index)?;
                unsent = unsent.filter(|_| sending.is_none());
                if is_waiting {
                    fill_window(receiving)?;
                }
            }
            if let Some(request) = &mut sending
                && sender.is_done(request, test)?
            {
                sending = None;
            }
            if is_waiting && receiver.is_done(&mut receiving[0], test)? {
                receiving.pop_front();
                is_waiting = false;
            }
            Ok((unsent.is_none() && sending.is_none() && !is_waiting).then_some(()))
        })?;
        if let Some(index) = receive.filter(|_| self.flushes)
            && let Some(mut flush) = receiver.flush(test, index)?
        {
            spin(|| Ok(receiver.comm.test(&mut flush)?))?;
        }
        Ok(())
    }

    fn send_all(&mut self, test: &Test) -> Result<()> {
        pipeline(&self.senders, test, false, Lane::send)
    }

    fn receive_all(&mut self, test: &Test) -> Result<()> {
        pipeline(&self.receivers, test, self.flushes, Lane::receive)
    }
}

/// What one connection has in flight, oldest first.
struct Flight {
    /// The message to post next.
    next: usize,
    posted: VecDeque<(usize, Request)>,
    flushing: VecDeque<Request>,
}

/// Runs NCCL's loop until the burst is done. In each pass, a connection posts one message if its
/// window has room and the plugin accepts it. Otherwise it tests only its oldest request.
fn pipeline<C: Deref<Target = Comm>>(
    lanes: &[Lane<C>],
    test: &Test,
    flushes: bool,
    post: impl Fn(&Lane<C>, &Test, usize) -> Result<Option<Request>>,
) -> Result<()> {
    let flights = (0..lanes.len()).map(|next| Flight {
        next,
        posted: VecDeque::with_capacity(test.window),
        flushing: VecDeque::new(),
    });
    let mut flights: Vec<_> = flights.collect();
    let step = |lane: &Lane<C>, flight: &mut Flight| -> Result<bool> {
        if flight.next < test.messages
            && flight.posted.len() + flight.flushing.len() < test.window
            && let Some(request) = post(lane, test, flight.next)?
        {
            flight.posted.push_back((flight.next, request));
            flight.next += lanes.len();
        } else if let Some((index, request)) = flight.posted.front_mut()
            && lane.is_done(request, test)?
        {
            if flushes {
                flight.flushing.extend(lane.flush(test, *index)?);
            }
            flight.posted.pop_front();
        } else if let Some(flush) = flight.flushing.front_mut()
            && lane.comm.test(flush)?.is_some()
        {
            flight.flushing.pop_front();
        } else {
            return Ok(false);
        }
        Ok(true)
    };
    let is_over =
        |it: &Flight| it.next >= test.messages && it.posted.len() + it.flushing.len() == 0;
    while !flights.iter().all(is_over) {
        spin(|| {
            let mut has_moved = false;
            for (lane, flight) in lanes.iter().zip(&mut flights) {
                has_moved |= step(lane, flight)?;
            }
            Ok(has_moved.then_some(()))
        })?;
    }
    Ok(())
}
