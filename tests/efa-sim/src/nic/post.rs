//! Checks each posted operation as the provider and the NIC would, and queues it.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;

use arrayvec::ArrayVec;
use libfabric_sys::{
    FI_ADDR_UNSPEC, FI_COMPLETION, FI_DELIVERY_COMPLETE, FI_INJECT, FI_MORE, FI_REMOTE_CQ_DATA,
    fi_addr_t, iovec,
};

use super::cq::Context;
use super::endpoint::Receive;
use super::initiator::Op;
use super::memory::{Segment, is_readable};
use super::{Address, Buffer, Header, Id, Kind, Nics, Region, Route, Setup, Tag, Time, Verb};
use crate::config::{MTU, config};
use crate::error::{EAGAIN, EINVAL, ENOSYS, EOPNOTSUPP, Result, Rule, Status};
use crate::network::network;

/// The most that the `efa` fabric fits in one packet, after its own headers.
const EAGER_LIMIT: usize = MTU - 136;
/// With this many retries, a NIC waits for a receive without limit.
const RNR_FOR_EVER: usize = 7;
/// The high bits of every descriptor. They make it a pointer that faults if it is dereferenced.
const DESCRIPTOR_MARK: usize = 0x00de_5c00 << 32;

pub fn descriptor(key: u32) -> *mut c_void {
    (DESCRIPTOR_MARK | key as usize) as *mut c_void
}

/// The arguments of any call that posts.
pub struct Post<'a> {
    pub iov: &'a [iovec],
    /// As long as `iov`, or empty.
    pub descriptors: &'a [*mut c_void],
    pub peer: fi_addr_t,
    pub context: usize,
    pub flags: u64,
    pub data: u64,
    pub tag: Option<Tag>,
    pub address: u64,
    pub key: u64,
}

impl Post<'_> {
    fn len(&self) -> usize {
        self.iov.iter().fold(0, |len, iov| len.saturating_add(iov.iov_len))
    }

    fn has(&self, flag: u64) -> bool {
        self.flags & flag != 0
    }

    fn context(&self, setup: &Setup) -> Context {
        let reported = self.has(FI_COMPLETION) && (self.context != 0 || !setup.direct);
        let pointer = if reported || !setup.direct { self.context } else { 0 };
        Context { pointer, reported, borrowed: reported && setup.direct }
    }

    /// Aborts if the post exceeds the endpoint's limits. The real provider only asserts them, so
    /// its release build hands the NIC bad work.
    fn check_size(&self, setup: &Setup, verb: Verb) {
        let limits = setup.options.limits;
        let (max_len, max_iovs) =
            if verb == Verb::Send { (limits.message, 2) } else { (limits.rma, 1) };
        if self.len() > max_len {
            Rule(5).abort(format_args!("a {verb:?} of {} bytes exceeds {max_len}", self.len()));
        }
        self.check_iovs(setup, max_iovs);
    }

    fn check_iovs(&self, setup: &Setup, direct_limit: usize) {
        let limit = if setup.direct { direct_limit } else { 4 };
        if self.iov.len() > limit {
            Rule(6).abort(format_args!("{} iovs exceed the limit of {limit}", self.iov.len()));
        }
    }
}

impl Nics {
    /// Whether to refuse a post as if the queue were full, as `EFA_SIM_EAGAIN` asks.
    fn refuses(&mut self) -> bool {
        config().eagain > 0 && self.scrambler.one_in(config().eagain)
    }

    pub fn post_transmit(&mut self, id: Id, verb: Verb, post: &Post) -> Result<()> {
        let serial = self.new_id();
        let setup = &self.endpoints[&id].setup;
        post.check_size(setup, verb);
        let target = self.peer(setup, post.peer);
        let context = post.context(setup);
        self.contexts.stamp(context, serial);
        let buffer = match self.copies_at_once(setup, verb, post)? {
            true => Ok(self.copy_inline(post)),
            false => self.gather(setup, post, verb == Verb::Read)?,
        };
        let header = self.header(id, serial, verb, target, post);

        let refused = self.refuses();
        let endpoint = self.endpoint(id);
        if refused || endpoint.tx_used == endpoint.setup.tx_depth {
            network().counters(endpoint.setup.nic).queue_full.fetch_add(1, Relaxed);
            self.ring_doorbell(id);
            return Err(EAGAIN);
        }
        endpoint.tx_used += 1;
        endpoint.held_ops.push(serial);
        self.contexts.hold(context, id, serial);
        self.ops.insert(serial, Op::new(id, header, context, buffer));
        if !post.has(FI_MORE) {
            self.ring_doorbell(id);
        }
        Ok(())
    }

    pub fn post_receive(&mut self, id: Id, post: &Post) -> Result<()> {
        let serial = self.new_id();
        let setup = &self.endpoints[&id].setup;
        post.check_iovs(setup, 2);
        let directed = setup.directs_receives && post.peer != FI_ADDR_UNSPEC;
        let source = directed.then(|| self.peer(setup, post.peer));
        let context = post.context(setup);
        self.contexts.stamp(context, serial);
        let buffer = self.gather(setup, post, true)?;

        let refused = self.refuses();
        let endpoint = self.endpoint(id);
        if refused || endpoint.rx_used == endpoint.setup.rx_depth {
            network().counters(endpoint.setup.nic).queue_full.fetch_add(1, Relaxed);
            self.offer_receives(id);
            return Err(EAGAIN);
        }
        endpoint.rx_used += 1;
        let holds = post.has(FI_MORE) && endpoint.setup.direct;
        self.contexts.hold(context, id, serial);
        let receive = |buffer| Receive { buffer, context, tag: post.tag, source };
        match buffer {
            Ok(buffer) => self.endpoint(id).held_receives.push(receive(buffer)),
            Err(status) => self.complete(receive(Buffer::EMPTY).into_entry(id, status)),
        }
        if !holds {
            self.offer_receives(id);
        }
        Ok(())
    }

    fn ring_doorbell(&mut self, id: Id) {
        let mut held = std::mem::take(&mut self.endpoint(id).held_ops);
        held.drain(..).for_each(|op| self.start(op));
        self.endpoint(id).held_ops = held;
    }

    fn peer(&self, setup: &Setup, peer: fi_addr_t) -> Address {
        let absent = || Rule(23).abort(format_args!("address {peer} is not in the AV"));
        self.avs[&setup.av].get(peer).unwrap_or_else(absent)
    }

    fn region(&self, post: &Post, index: usize) -> Option<&std::sync::Arc<Region>> {
        let descriptor = post.descriptors.get(index).filter(|it| !it.is_null())?.addr();
        let key = u32::try_from(descriptor ^ DESCRIPTOR_MARK).ok();
        key.and_then(|key| self.regions.get(&key)).or_else(|| {
            Rule(8)
                .abort(format_args!("the descriptor {descriptor:#x} is closed, or never was one"))
        })
    }

    /// Whether the CPU copies the bytes during the call. Refuses an inject that it cannot copy.
    fn copies_at_once(&self, setup: &Setup, verb: Verb, post: &Post) -> Result<bool> {
        // From 2.5 the provider gives an empty RMA a buffer of its own, and ignores the descriptor.
        if setup.direct && verb != Verb::Send && post.len() == 0 && config().since(2, 5) {
            return Ok(true);
        }
        if setup.direct && verb == Verb::Write && post.has(FI_INJECT) {
            return Err(Rule(7).refuse(ENOSYS, "efa-direct cannot inject a write"));
        }
        let limits = setup.options.limits;
        let limit = match verb {
            Verb::Send => Some(limits.inject_message),
            Verb::Write if !setup.direct => Some(limits.inject_rma),
            _ => None,
        };
        let fits = limit.is_some_and(|limit| post.len() <= limit);
        let mut regions = (0..post.iov.len()).filter_map(|index| self.region(post, index));
        let hmem = regions.any(|region| region.hmem);
        match (post.has(FI_INJECT), fits, hmem) {
            (false, ..) => Ok(fits && !hmem && setup.direct),
            (true, true, false) => Ok(true),
            (true, _, true) => Err(Rule(7).refuse(EOPNOTSUPP, "an inject from GPU memory")),
            (true, false, _) => {
                let errno = if verb == Verb::Send { EOPNOTSUPP } else { EINVAL };
                Err(Rule(7)
                    .refuse(errno, format_args!("an injected {verb:?} of {} bytes", post.len())))
            }
        }
    }

    fn copy_inline(&self, post: &Post) -> Buffer {
        let mut bytes = Vec::with_capacity(post.len());
        for (index, iov) in post.iov.iter().enumerate().filter(|(_, iov)| iov.iov_len > 0) {
            self.check_cpu_access(post, index);
            // SAFETY: the caller posted these bytes as host memory.
            bytes.extend(unsafe {
                std::slice::from_raw_parts(iov.iov_base.cast::<u8>(), iov.iov_len)
            });
        }
        Buffer::Inline(bytes)
    }

    /// Ends the process where the real provider would fault on a GPU address.
    fn check_cpu_access(&self, post: &Post, index: usize) {
        let iovec { iov_base: address, iov_len: len } = post.iov[index];
        match self.region(post, index) {
            Some(region) if region.is_device() && !region.hmem => Rule(11).abort(format_args!(
                "the CPU would touch the GPU memory at {address:?}, registered as host memory"
            )),
            None if len > 0 && !config().fast && !is_readable(address as u64) => Rule(7).abort(
                format_args!("the CPU would touch {address:?}, which is GPU memory or unmapped"),
            ),
            _ => {}
        }
    }

    /// The posted buffer. The outer error is one that the call returns, and the inner one is a
    /// status with which the NIC fails the work later.
    pub(super) fn gather(
        &self,
        setup: &Setup,
        post: &Post,
        written: bool,
    ) -> Result<std::result::Result<Buffer, Status>> {
        if post.iov.is_empty() && setup.direct {
            return Err(Rule(8).refuse(EINVAL, "an RMA has no local buffer"));
        }
        let mut segments = ArrayVec::new();
        for (index, iov) in post.iov.iter().enumerate() {
            let (address, len) = (iov.iov_base as u64, iov.iov_len);
            if !setup.direct && len == 0 {
                continue;
            }
            if !setup.direct {
                self.check_cpu_access(post, index);
            }
            let region = self.region(post, index);
            let fault = match region {
                None if setup.needs_descriptors => {
                    return Err(Rule(8).refuse(EINVAL, "a buffer has no descriptor"));
                }
                Some(region) if region.domain != setup.domain => "belongs to another domain",
                Some(region) if !region.contains(address, len) => "does not cover it",
                Some(region) if written && !region.locally_writable() => "is not writable",
                _ => {
                    segments.push(Segment::local(region.cloned(), address, len));
                    continue;
                }
            };
            Rule(8).note(format_args!("the descriptor of {len} bytes at {address:#x} {fault}"));
            return Ok(Err(Status::BadLocalKey));
        }
        Ok(Ok(Buffer::Segments(segments)))
    }

    pub(super) fn header(
        &self,
        id: Id,
        op: u64,
        verb: Verb,
        target: Address,
        post: &Post,
    ) -> Header {
        let endpoint = &self.endpoints[&id];
        let (direct, options) = (endpoint.setup.direct, endpoint.setup.options);
        let route = match verb {
            _ if direct => Route::Direct,
            Verb::Read if options.device_rdma => Route::Device,
            Verb::Write if options.device_rdma && config().nic_writes() => Route::Device,
            _ if verb == Verb::Read || post.len() <= EAGER_LIMIT => Route::Eager,
            _ => Route::Long,
        };
        let uses_shm = !direct && options.shared_memory && options.cuda_api;
        Header {
            kind: Kind::Work,
            verb,
            route,
            op,
            initiator: endpoint.address,
            target,
            // A work request holds only 32 bits of the key and of the data.
            key: (post.key as u32).into(),
            data: (post.has(FI_REMOTE_CQ_DATA) && verb != Verb::Read).then_some(post.data as u32),
            address: post.address,
            len: post.len(),
            offset: 0,
            tag: post.tag.map(|tag| tag.bits),
            completes: true,
            last: true,
            unsolicited: options.unsolicited,
            impatient: direct && options.rnr_retries < RNR_FOR_EVER,
            delivery: post.has(FI_DELIVERY_COMPLETE),
            arrives: Time(0),
            bypasses_nic: uses_shm && target == endpoint.address,
        }
    }
}
