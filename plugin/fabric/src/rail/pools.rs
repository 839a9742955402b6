//! How many operations of each kind a rail can have posted, and how that grows with its peers.

use std::iter::repeat_n;

use super::contexts::Role;
use super::region::Region;
use super::{Access, Memory, Rail, Source};
use crate::{Arena, Error, Profile, WriteStyle};

/// The most writes and reads in flight.
const TRANSFERS: usize = 1024;
/// How many packets can be in flight at first, and how many receives are posted for them.
const FIRST_PACKETS: usize = 128;
const MOST_PACKETS: usize = 1024;
const PACKETS_PER_PEER: usize = 2;
/// The receives posted on tcp, where a packet can wait in its socket. They are used in turn, so
/// there must be few for their buffers to stay in the CPU's cache.
const SOCKET_RECEIVES: usize = 16;
/// How many receives are posted for peers' writes to consume.
const WRITE_RECEIVES: usize = 256;
/// A NIC's completion queue has this many entries beyond those asked for, so that growth takes no
/// room from peers' writes.
pub(super) const CQ_ENTRIES_FOR_GROWTH: usize = 2 * (MOST_PACKETS - FIRST_PACKETS);

/// How many contexts there are for receiving packets, and for sending them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Packets {
    pub receives: usize,
    pub sends: usize,
}

/// The sizes of a rail's pools.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pools {
    pub packets: Packets,
    most: Packets,
    pub packet_bytes: usize,
    pub write_receives: usize,
    pub transfers: usize,
    /// The entries of a NIC's completion queue that are kept for the rail's own operations.
    cq_reserve: usize,
    /// The pool size that growth last aimed at, whether or not it succeeded.
    aim: usize,
}

impl Pools {
    /// `packet_bytes` is `None` if the rail carries no packets. `short_cq` is the size of a
    /// completion queue that is smaller than was asked for.
    pub fn new(
        profile: &Profile,
        packet_bytes: Option<usize>,
        has_control: bool,
        short_cq: Option<usize>,
    ) -> Self {
        let ceiling = match (packet_bytes, short_cq) {
            (None, _) => 0,
            (_, None) => MOST_PACKETS,
            // Packets may take an eighth of a short queue.
            (_, Some(entries)) => (entries / 16).clamp(FIRST_PACKETS, MOST_PACKETS),
        };
        // If one endpoint takes both packets and writes, the writes consume the packets' receives.
        let shares_endpoint = packet_bytes.is_some() && !has_control;
        let write_receives = match profile.writes_name_receives && !shares_endpoint {
            true => WRITE_RECEIVES.min(profile.rx_depth),
            // In one tcp domain, all packets that wait for a receive form one queue. A stray packet at
            // the data endpoint would block that queue for ever, so that endpoint gets one receive.
            false => usize::from(profile.copies_in_kernel && has_control),
        };
        let depth = profile.tx_depth.unwrap_or(usize::MAX);
        let sends = ceiling.min(if shares_endpoint { depth.div_ceil(2) } else { depth });
        let left = if shares_endpoint { depth - sends } else { depth };
        let posts_per_write = if profile.write_style == WriteStyle::DataFollows { 2 } else { 1 };
        let receives = if profile.copies_in_kernel { SOCKET_RECEIVES } else { MOST_PACKETS };
        let most = Packets { receives: receives.min(ceiling).min(profile.rx_depth), sends };
        Self {
            packets: most.at_most(FIRST_PACKETS),
            most,
            packet_bytes: packet_bytes.unwrap_or(0),
            write_receives,
            transfers: (left / posts_per_write).clamp(1, TRANSFERS),
            cq_reserve: TRANSFERS + 2 * ceiling.max(FIRST_PACKETS) + WRITE_RECEIVES,
            aim: FIRST_PACKETS,
        }
    }

    /// How many contexts there are once the pools have grown to their limits.
    pub fn most_contexts(&self) -> usize {
        self.most.total() + self.write_receives + self.transfers
    }
}

impl Packets {
    pub fn total(self) -> usize {
        self.receives + self.sends
    }

    /// The role of each of these contexts.
    pub fn roles(self) -> impl Iterator<Item = Role> {
        repeat_n(Role::Receive, self.receives).chain(repeat_n(Role::Send, self.sends))
    }

    fn at_most(self, limit: usize) -> Self {
        Self { receives: self.receives.min(limit), sends: self.sends.min(limit) }
    }
}

impl<T: Copy + Default> Rail<T> {
    /// How many packets can be in flight now. It changes only when [`Self::expect_peers`] raises it.
    pub fn packet_capacity(&self) -> usize {
        self.pools.packets.sends
    }

    /// How many writes and reads can be in flight. It never changes.
    pub fn transfer_capacity(&self) -> usize {
        self.pools.transfers
    }

    /// How many completion entries are left for peers' writes, whatever we post and however far the
    /// pools grow.
    pub fn room_for_writes(&self) -> usize {
        match self.profile.cq_on_nic {
            true => self.cq_entries.saturating_sub(self.pools.cq_reserve),
            false => usize::MAX,
        }
    }

    /// Grows the pools of packets to suit this many peers. The next poll posts the new receives.
    ///
    /// The pools double, so at most three calls in a rail's life map and register memory. If that
    /// fails, the rail goes on with what it has.
    #[inline]
    pub fn expect_peers(&mut self, peers: usize) {
        let wanted = peers.saturating_mul(PACKETS_PER_PEER).min(MOST_PACKETS);
        if wanted > self.pools.aim {
            self.pools.aim = wanted.next_power_of_two();
            if let Err(error) = self.grow() {
                let (name, Packets { receives, sends }) = (&self.name, self.pools.packets);
                log::warn!(
                    "{name} keeps {receives} receives and {sends} sends for the packets of {peers} peers, which may delay them: {error}; check `ulimit -l`"
                );
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) -> Result<(), Error> {
        let Pools { packets: old, most, aim, packet_bytes, .. } = self.pools;
        let new = most.at_most(aim);
        let more = Packets { receives: new.receives - old.receives, sends: new.sends - old.sends };
        if more.total() == 0 {
            return Ok(());
        }
        let mut arena = Arena::new(more.total() * packet_bytes)?;
        let memory = Memory { address: arena.address(), len: arena.size(), source: Source::Host };
        // SAFETY: the arena lives as long as its chunks, which the rail drops after its regions.
        let region = unsafe { Region::open(&self.domain, &memory, Access::Own) }?;
        let descriptor = region.descriptor();
        self.regions.insert(region);
        self.contexts.add(more.roles().map(|role| (role, arena.take(packet_bytes))), descriptor);
        self.pools.packets = new;
        self.batch.pending = true;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Version;
    use crate::profile::Advertised;

    fn pools(provider: &str, fabric: &str, tx_depth: usize, short_cq: Option<usize>) -> Pools {
        let info = Advertised { provider, fabric, tx_depth, rx_depth: 8192, ..Default::default() };
        let profile = Profile::new(&info, Version(2, 6));
        Pools::new(&profile, Some(64), profile.endpoints_per_rail == 2, short_cq)
    }

    #[test]
    fn capacities_stay_within_a_queue_that_all_peers_share() {
        let most = |pools: Pools| (pools.most.sends, pools.transfers);
        assert_eq!(most(pools("efa", "efa-direct", 4096, None)), (1024, 1024));
        assert_eq!(most(pools("efa", "efa-direct", 16, None)), (16, 16));
        assert_eq!(most(pools("efa", "efa", 1024, None)), (512, 512));
        assert_eq!(most(pools("efa", "efa", 1, None)), (1, 1));
        assert_eq!(most(pools("tcp;ofi_rxm", "", 1024, None)), (1024, 512));
        assert_eq!(most(pools("tcp", "", 256, None)), (1024, 1024));
    }

    #[test]
    fn the_completion_queue_has_a_reserve_for_every_context() {
        for short_cq in [None, Some(4096), Some(32768)] {
            let pools = pools("efa", "efa-direct", 4096, short_cq);
            assert!(pools.most_contexts() <= pools.cq_reserve, "{pools:?}");
            assert!(short_cq.is_none_or(|entries| pools.cq_reserve < entries / 2), "{pools:?}");
        }
    }
}
