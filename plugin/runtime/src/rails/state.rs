//! Opening the rails of a port, and all that goes with them.

use std::fmt::Display;
use std::sync::Arc;

use weft_fabric::{Access, Arena, Descriptor, Error, Memory, NicInfo, Rail, Source, Write};
use weft_gpu::Fence;
use weft_protocol::wire::{Address, Introduction};
use weft_protocol::{Buffer, Config, Fault, MAX_EAGER_BYTES, NicError, Op};

use super::checksum::Checksums;

use super::health::Health;
use super::keepalive::Keepalive;
use super::registry::{Region, Registry};
use super::set::RailSet;
use crate::network::Network;

/// Enough for 32 connections to have a full pipeline of eager messages.
const BOUNCE_BUFFERS: usize = 256;
/// The region number of the bounce buffers, which no registration has.
pub(super) const BOUNCE_REGION: u32 = u32::MAX;

/// What a port's rails are opened for.
pub(crate) struct Plan<'a> {
    /// A NIC for each rail.
    pub nics: &'a [Arc<NicInfo>],
    pub has_bounce_buffers: bool,
    pub cq_size: usize,
}

pub(crate) struct Rails {
    /// Declared first, so that the rails close before the memory that they use is freed.
    pub set: RailSet,
    pub registry: Registry,
    pub checksums: Option<Checksums>,
    pub health: Health,
    /// The transport's configuration for these rails.
    pub config: Config,
    bounces: (Arena, usize),
    /// One for each rail. Empty without GPUDirect.
    pub(super) loopback: Vec<Loopback>,
    pub(super) keepalive: Option<Keepalive>,
    pub(super) held: Held,
}

/// Writes that wait to share a doorbell, each with its rail. The protocol counts them as posted.
#[derive(Default)]
pub(super) struct Held {
    pub is_holding: bool,
    pub writes: Vec<(u8, Write, Op)>,
}

/// What one rail needs to reach our own GPU memory.
#[derive(Clone, Copy)]
pub(super) struct Loopback {
    pub route: u64,
    pub bounces: Descriptor,
}

impl Rails {
    pub fn open(network: &Network, plan: &Plan<'_>) -> Result<Self, Error> {
        let (first, settings) = (&plan.nics[0], &network.settings);
        let bounce_bytes = usize::from(plan.has_bounce_buffers) * BOUNCE_BUFFERS * MAX_EAGER_BYTES;
        let arena = Arena::new(bounce_bytes)?;
        let open = || RailSet::open(network, plan.nics, plan.cq_size);
        // NCCL may connect while another thread captures a graph, which an allocation would spoil.
        let driver = first.profile.domains_call_cuda.then(|| network.driver().ok()).flatten();
        let relaxed = driver.and_then(|driver| {
            driver.outside_capture(|| Ok(weft_gpu::keeping_current_context(open))).ok()
        });
        let mut set = relaxed.unwrap_or_else(open)?;

        let memory = Memory { address: arena.address(), len: arena.size(), source: Source::Host };
        let loopback = set.own.iter_mut().filter(|_| network.gpudirect.is_some()).map(|rail| {
            // SAFETY: the arena is declared before the rails here, and dropped after them in `Rails`.
            let bounces = unsafe { rail.register(&memory, Access::Source) }?;
            Ok(Loopback { route: rail.insert_itself()?, bounces: rail.descriptor(bounces) })
        });
        let loopback = loopback.collect::<Result<_, Error>>()?;

        let identity = weft_fabric::random();
        let keepalive = first.ip.filter(|_| first.profile.loses_silently);
        let keepalive = keepalive.map(|ip| Keepalive::open(ip, identity, settings.peer_timeout));
        let keepalive =
            keepalive.transpose().map_err(|error| Error::of_system("listen", &error))?;

        let address = |bytes: &[u8]| {
            Address::new(bytes)
                .ok_or_else(|| Error::invalid("fi_getname", "the address does not fit a handle"))
        };
        let inboxes = set.own.iter().take(if first.profile.fails_over { usize::MAX } else { 1 });
        let introduction = Introduction {
            endpoint: identity,
            inboxes: inboxes
                .map(|rail| address(rail.control_address()))
                .collect::<Result<_, _>>()?,
            rails: (0..set.len())
                .map(|rail| set.with(rail, |it| address(it.data_address())))
                .collect::<Result<_, _>>()?,
            keepalive: keepalive.as_ref().and_then(Keepalive::address),
            eager_bytes: settings.eager_max_size.unwrap_or(0) as u16,
            host: network.host.clone(),
            process: std::process::id(),
            rank: network.launch.rank,
            settings: network.required_settings.clone(),
        };
        let config = Config {
            introduction,
            fabric: first.wire_protocol() ^ u32::from(settings.checksum),
            fails_over: first.profile.fails_over,
            is_offloaded: first.profile.is_offloaded,
            striping: network.striping(&first.profile, set.has_workers(), set.writes_natively()),
            max_landings: set.own.iter().map(Rail::room_for_writes).fold(usize::MAX, usize::min),
            connect_timeout: settings.connect_timeout,
            peer_timeout: settings.peer_timeout,
        };
        Ok(Self {
            registry: Registry::new(!settings.mr_cache_disable),
            checksums: settings.checksum.then(Checksums::default),
            health: Health::default(),
            bounces: (arena, bounce_bytes),
            set,
            config,
            loopback,
            keepalive,
            held: Held::default(),
        })
    }

    /// The memory of the bounce buffers, for the one endpoint that runs on these rails.
    pub fn bounces(&self) -> Buffer {
        // SAFETY: the arena is host memory with no other use. It lives as long as these rails, and
        // the protocol reaches a buffer only through them.
        unsafe { Buffer::new(BOUNCE_REGION, self.bounces.0.address(), self.bounces.1 as u64, true) }
    }

    /// Whether the NICs themselves write, so that closing a region stops the writes into it.
    pub fn writes_natively(&self) -> bool {
        self.set.writes_natively()
    }

    /// Looks for errors and keepalive connections, which come with no completion. Returns whether
    /// work is left, so that it should be called again soon.
    pub fn check_events(&mut self) -> bool {
        self.set.own.iter_mut().for_each(Rail::check_events);
        self.keepalive.as_mut().is_some_and(Keepalive::tidy)
    }

    /// What a deregistration must wait for outside the port's lock, if a checksum's copy is stuck.
    pub fn checksum_fence(&self) -> Option<Fence> {
        self.checksums.as_ref()?.fence()
    }

    /// Forgets the handle with this number, and closes its region if no other handle shares it.
    ///
    /// # Safety
    /// No operation of ours reads through that handle, and the protocol has none of its buffers left.
    /// Peers' writes to it have ended, or the provider's keys fence them.
    pub unsafe fn release(&mut self, number: u32) {
        if let Some(region) = self.registry.remove(number) {
            // SAFETY: this was the region's last handle, and the caller's promise held for each of
            // them.
            unsafe { self.close_region(&region) };
        }
    }

    /// # Safety
    /// As for [`Self::release`], for every handle on the region.
    pub unsafe fn close_region(&mut self, region: &Region) {
        for (index, &id) in region.on_rail.iter().enumerate() {
            // SAFETY: by the caller's promise.
            self.set.with(index, |rail| unsafe { rail.deregister(id) });
        }
    }

    /// Converts an `error` of `rail` for the protocol, and decides whose fault it is.
    #[cold]
    #[inline(never)]
    pub(super) fn blame(&self, rail: usize, error: Error) -> NicError {
        let fault = match (error.is_timeout(), error.is_remote()) {
            (true, _) => Fault::Path,
            (false, true) => Fault::Peer,
            (false, false) => Fault::Local,
        };
        let cause = error.likely_cause().map(|cause| format!("; {cause}")).unwrap_or_default();
        self.on_rail(rail, fault, format_args!("{error}{cause}"))
    }

    #[cold]
    pub(super) fn on_rail(&self, rail: usize, fault: Fault, what: impl Display) -> NicError {
        NicError { text: format!("rail {rail} ({}): {what}", self.set.name(rail)).into(), fault }
    }
}
