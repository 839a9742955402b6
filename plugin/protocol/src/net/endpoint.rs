//! The calls that NCCL's net table comes down to.

use std::collections::BTreeMap;
use std::time::Instant;

use weft_buffer::Buffer;
use weft_status::{CommunicatorId, Party};

use super::comm::{CommId, Communicator, Options, Polled, RecvId, RequestId, SendId, Tested};
use super::comms::Comms;
use super::dispatch::Dispatch;
use super::handshake::ListenerId;
use crate::failure::{Failure, Result};
use crate::nic::{Host, Nic};
use crate::report::ReportSlice;
use crate::transport::{Config, Transport};
use crate::wire::Handle;

/// The listeners and comms of one port, which may serve several communicators.
///
/// Nothing here waits. A call that answers "not yet" has driven the network.
/// Hellos and grants leave with the next such call, so that they travel together; [`Self::tick`]
/// stands in when the application makes none.
#[derive(Debug)]
pub struct Endpoint {
    transport: Transport,
    dispatch: Dispatch,
    /// What NCCL calls each communicator, for reports.
    names: BTreeMap<Communicator, CommunicatorId>,
}

impl Endpoint {
    /// An endpoint with no comms.
    pub fn new(config: Config, options: Options, now: Instant) -> Self {
        let mut dispatch = Dispatch::default();
        dispatch.comms.options = options;
        Self {
            transport: Transport::new(config, options.bounces, now),
            dispatch,
            names: BTreeMap::new(),
        }
    }

    /// Sets the name that reports give a communicator, until it is evicted.
    pub fn name(&mut self, owner: Communicator, name: CommunicatorId) {
        self.names.insert(owner, name);
    }

    /// Opens a listener, which takes any number of connections.
    pub fn listen(
        &mut self,
        nic: &mut impl Host,
        owner: Communicator,
    ) -> Result<(ListenerId, Handle)> {
        self.check()?;
        let (id, listener) = self.dispatch.handshakes.listen(owner, nic.random() as u32)?;
        let Config { fabric, introduction, .. } = &self.transport.config;
        Ok((id, Handle { fabric: *fabric, contact: introduction.contact(), listener }))
    }

    /// Starts or continues the connect to `handle`.
    pub fn connect(
        &mut self,
        nic: &mut impl Nic,
        owner: Communicator,
        handle: &Handle,
        now: Instant,
    ) -> Polled<SendId> {
        self.transport.now = now;
        let finish = |Self { transport, dispatch, .. }: &mut Self| {
            dispatch.handshakes.finish_dial(transport, &mut dispatch.comms, (owner, handle))
        };
        if let Some(outcome) = finish(self) {
            return Ok(Some(outcome?));
        }
        self.check()?;
        let Dispatch { handshakes, comms, .. } = &mut self.dispatch;
        if !handshakes.dial(&mut self.transport.with(nic), comms, (owner, handle))? {
            self.transport.poll_all(nic, &mut self.dispatch);
        }
        Ok(finish(self).transpose()?)
    }

    /// Gives up the connect to `handle`, if one is under way.
    pub fn hang_up(&mut self, nic: &mut impl Nic, owner: Communicator, handle: &Handle) {
        let Dispatch { handshakes, comms, .. } = &mut self.dispatch;
        handshakes.hang_up(&mut self.transport, comms, (owner, handle));
        self.transport.transmit(nic);
    }

    /// The listener's next connection, once its welcome has been delivered.
    pub fn accept(&mut self, nic: &mut impl Nic, id: ListenerId, now: Instant) -> Polled<RecvId> {
        self.transport.now = now;
        let take = |Self { transport, dispatch, .. }: &mut Self| {
            dispatch.handshakes.accept(transport, &mut dispatch.comms, id)
        };
        let mut outcome = take(self);
        // The first call leaves the network alone, so that the hellos of all connects go together.
        if self.dispatch.handshakes.note_accept(id) && outcome.is_none() {
            self.transport.poll_all(nic, &mut self.dispatch);
            outcome = take(self);
        }
        Ok(outcome.map_or_else(|| self.check().map(|()| None), |outcome| outcome.map(Some))?)
    }

    /// Closes a listener, with the connections that have not been accepted.
    pub fn close_listener(&mut self, nic: &mut impl Nic, id: ListenerId) {
        self.dispatch.handshakes.close_listener(&mut self.transport, &mut self.dispatch.comms, id);
        self.transport.transmit(nic);
    }

    /// Starts to send `buffer`, of at most 1 GiB, if the receiver is ready for it.
    #[inline]
    pub fn send(
        &mut self,
        nic: &mut impl Nic,
        id: SendId,
        buffer: Buffer,
        tag: i32,
    ) -> Polled<RequestId> {
        let Self { transport, dispatch, .. } = self;
        let comm = &dispatch.comms.sends[id.0];
        let (needs_grant, grant_rail) = (comm.needs_grant(buffer), comm.grant_rail);
        if needs_grant {
            transport.poll_more(nic, dispatch, grant_rail | transport.driven_rails);
        }
        let request = dispatch.comms.sends[id.0].send(&mut transport.with(nic), buffer, tag)?;
        match request {
            Some(_) => {}
            None if needs_grant => transport.on_idle(nic, dispatch),
            None => _ = transport.poll_all(nic, dispatch),
        }
        Ok(request)
    }

    /// Posts a group of buffers of at most 1 GiB, each with the tag of the message that it awaits.
    #[inline]
    pub fn receive(
        &mut self,
        nic: &mut impl Nic,
        id: RecvId,
        group: &[(Buffer, i32)],
    ) -> Polled<RequestId> {
        let comm = &mut self.dispatch.comms.receives[id.0];
        let request = comm.receive(&mut self.transport.with(nic), group)?;
        if request.is_none() {
            self.transport.poll_all(nic, &mut self.dispatch);
        }
        Ok(request)
    }

    /// Makes what has been received visible to the GPU, by reading `buffer` through each rail that
    /// carried some of it. `Ok(None)` means that there is nothing to wait for.
    pub fn flush(&mut self, nic: &mut impl Nic, id: RecvId, buffer: Buffer) -> Polled<RequestId> {
        self.dispatch.comms.receives[id.0].flush(&mut self.transport.with(nic), buffer)
    }

    /// Whether `request` is done. If so it is forgotten, and `report` is given the bytes that it has
    /// moved: one number for a send, one for each buffer of a receive, and none for a flush.
    #[inline]
    pub fn test(
        &mut self,
        nic: &mut impl Nic,
        id: CommId,
        request: RequestId,
        mut report: impl FnMut(&[u32]),
    ) -> Result<bool, Box<Failure>> {
        match id {
            CommId::Send(id) => self.wait(
                nic,
                #[inline(always)]
                |comms, transport| comms.sends[id.0].test(transport, request, &mut report),
            ),
            CommId::Recv(id) => self.wait(
                nic,
                #[inline(always)]
                |comms, transport| comms.receives[id.0].test(transport, request, &mut report),
            ),
        }
    }

    /// Polls the rails that `test` names, each at most once, for as long as that yields completions.
    #[inline]
    fn wait(
        &mut self,
        nic: &mut impl Nic,
        mut test: impl FnMut(&mut Comms, &Transport) -> Result<Tested, Box<Failure>>,
    ) -> Result<bool, Box<Failure>> {
        let Self { transport, dispatch, .. } = self;
        let Tested::Awaits(rails) = test(&mut dispatch.comms, transport)? else { return Ok(true) };
        // Most calls find nothing, so the first poll is outside the loop, where it is cheaper.
        let mut read = rails | transport.driven_rails;
        if transport.poll(nic, dispatch, read) {
            loop {
                let Tested::Awaits(rails) = test(&mut dispatch.comms, transport)? else {
                    return Ok(true);
                };
                if rails & !read == 0 || !transport.poll_more(nic, dispatch, rails & !read) {
                    break;
                }
                read |= rails;
            }
        }
        transport.on_idle(nic, dispatch);
        Ok(false)
    }

    /// Releases a comm and its requests, without waiting for the peer.
    pub fn close(&mut self, nic: &mut impl Nic, id: CommId) {
        self.dispatch.comms.release(&mut self.transport, id);
        self.transport.transmit(nic);
    }

    /// Fails every comm, and tells the peers. The rails are about to be closed.
    pub fn abort(&mut self, nic: &mut impl Nic) {
        self.dispatch.fail_all(&mut self.transport, Failure::Aborted);
        self.transport.transmit(nic);
    }

    /// Closes one communicator's comms and listeners, whose ids become invalid. Others are left alone.
    ///
    /// The caller must close that communicator's receive regions before the next call, on a network
    /// where that stops peers' writes. Its send buffers stay in use while [`Self::is_transferring`].
    pub fn evict(&mut self, nic: &mut impl Nic, owner: Communicator) {
        let Self { transport, dispatch: Dispatch { comms, handshakes, .. }, names } = self;
        names.remove(&owner);
        handshakes.evict(transport, comms, owner);
        let theirs = comms.iter().filter(|(_, comm)| comm.base().communicator == owner);
        for id in theirs.map(|(id, _)| id).collect::<Vec<_>>() {
            if let CommId::Recv(id) = id {
                comms.receives[id.0].on_fenced();
            }
            match comms.get_mut(id).base().released_at {
                None => comms.discard(transport, id),
                Some(_) => comms.forget_if_ended(transport, id),
            }
        }
        transport.transmit(nic);
    }

    /// Drives every rail, and does a slice of what is due at `now`. Returns whether anything happened.
    pub fn tick(&mut self, nic: &mut impl Nic, now: Instant) -> bool {
        let has_events = self.transport.tick(nic, &mut self.dispatch, now);
        self.transport.transmit(nic);
        has_events
    }

    /// Whether more is due than the last [`Self::tick`] has done.
    pub fn is_watching(&self) -> bool {
        self.transport.is_watching()
    }

    /// Whether comm `id`, or with `None` any comm, may still touch the registration `region`.
    pub fn is_using(&self, id: Option<CommId>, region: u32) -> bool {
        match id {
            Some(id) => self.dispatch.comms.get(id).is_some_and(|comm| comm.is_using(Some(region))),
            None => self.dispatch.comms.iter().any(|(_, comm)| comm.is_using(Some(region))),
        }
    }

    /// Whether an operation that we posted may still touch `region`. Such an operation ends by itself.
    pub fn is_transferring(&self, region: u32) -> bool {
        self.transport.is_using(region)
    }

    /// Whether every packet has been delivered, or never will be.
    pub fn is_silent(&self) -> bool {
        self.transport.is_silent()
    }

    /// Whether the rails can be closed without losing anything that a peer needs. On tcp, only the
    /// peer's `Close` shows that our kernel no longer holds any of its data.
    pub fn is_drained(&self) -> bool {
        let mut bases = self.dispatch.comms.iter().map(|(_, comm)| comm.base());
        self.is_silent() && bases.all(|base| base.failure.is_some() || base.connection.has_ended())
    }

    /// Fails if the whole endpoint has failed, as it does when a rail breaks.
    pub fn check(&self) -> Result {
        self.dispatch.broken.clone().map_or(Ok(()), Err)
    }

    /// Whether a comm has failed, so that its own operations are being given up.
    pub fn has_failed(&self, id: CommId) -> bool {
        self.dispatch.comms.get(id).is_some_and(|comm| comm.base().failure.is_some())
    }

    /// Whether a buffer has ever been granted for which the completion queues had no room.
    pub fn has_overflowed(&self) -> bool {
        self.transport.budget.has_overflowed
    }

    /// Whether the application waits for the peer of a comm, or for a transfer.
    pub fn is_waiting(&self, id: CommId) -> bool {
        self.dispatch.comms.get(id).is_some_and(|comm| comm.is_waiting())
    }

    /// The process at the other end.
    pub fn peer(&self, nic: &impl Host, id: CommId) -> Option<Party> {
        Some(self.transport.peers()[self.dispatch.comms.get(id)?.base().connection.peer].party(nic))
    }

    /// How many frames and writes were ignored: malformed, repeated, late, or from a stranger.
    pub fn dropped(&self) -> u64 {
        self.transport.dropped
    }

    /// One slice of the endpoint's traffic and stalls at `now`, for [`crate::collect_report`].
    pub fn report(&self, nic: &impl Host, now: Instant, start: usize) -> ReportSlice {
        let (peers, comms) = (self.transport.peers(), &self.dispatch.comms);
        let indices = start..peers.id_limit().max(comms.index_limit());
        self.transport.report(now, indices, &mut |slice, index| {
            slice.peers.extend(peers.get(index).map(|peer| (index, peer.report(nic))));
            let Some((_, comm)) = comms.at(index) else { return };
            let base = comm.base();
            slice.communicator = self.names.get(&base.communicator).copied();
            match &base.failure {
                None => comm.report(&self.transport, slice),
                Some(_) if base.released_at.is_some() => {}
                Some(failure) => slice.add_failure(base.connection.peer, failure),
            }
        })
    }
}
