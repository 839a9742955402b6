//! Opening rails for a group, and joining it.

use std::sync::{Arc, Once};
use std::time::Instant;

use parking_lot::Mutex;
use weft_fabric::Profile;
use weft_protocol::gin::{Group, Options};
use weft_protocol::wire::{Handle, Link};

use super::comm::Comm;
use super::rank::Rank;
use crate::error::{Error, Result};
use crate::network::{HandleBytes, Network};
use crate::port::PortOwner;
use crate::queue_pairs;
use crate::rails::{Plan, Rails};

/// Room for a write on 4 rails from each of 32,000 ranks. A NIC may have less.
const LARGE_CQ_SIZE: usize = 1 << 17;

/// Rails that wait to join a group. Nothing polls them yet, so early packets wait in the network.
pub struct Listener {
    network: Arc<Network>,
    device: usize,
    /// Whether the group carries data. That of GPU-driven GIN only does all-gathers and watches its
    /// ranks.
    has_data: bool,
    unused: Mutex<Option<Rails>>,
}

impl Listener {
    /// Opens rails on `device`, and gives the handle by which the other ranks reach them.
    pub fn open(network: Arc<Network>, device: i32) -> Result<(Self, HandleBytes)> {
        Self::open_for(network, device, true)
    }

    /// Like [`Self::open`], for a [`gda::Comm`](crate::gda::Comm), whose group carries no data.
    pub fn open_for_gda(network: Arc<Network>, device: i32) -> Result<(Self, HandleBytes)> {
        Self::open_for(network, device, false)
    }

    fn open_for(network: Arc<Network>, device: i32, has_data: bool) -> Result<(Self, HandleBytes)> {
        let index = network.index(device)?;
        network.check()?;
        let (device, usual) = (&network.devices[index], network.settings.cq_size);
        let profile = device.rails[0].profile;
        let opening = device.opening.lock();
        // Packets use the first rail alone, unless another can stand in for it.
        let has_packets_only = !has_data
            || (network.stages_gin() && !profile.fails_over && !pulls(&network, &profile));
        let count = if has_packets_only { 1 } else { network.rails_for_new_port(device) };
        // Any rank may write at any time, so a large group needs the largest queues that the NIC has.
        let cq_size = if has_data && profile.writes_complete_on_nic {
            usual.max(LARGE_CQ_SIZE)
        } else {
            usual
        };
        let plan = Plan { nics: &device.rails[..count], has_bounce_buffers: false, cq_size };
        let rails = queue_pairs::open(&network, &plan).map_err(|refusal| refusal.error)?;
        drop(opening);

        let given = rails.set.own[0].cq_size();
        if given < cq_size {
            static SAID: Once = Once::new();
            SAID.call_once(|| {
                log::info!(
                    "GIN: the NIC has no completion queue of {cq_size} entries, so with {given} a large \
                     group has fewer operations in flight"
                )
            });
        }
        let handle = Handle {
            fabric: rails.config.fabric,
            contact: rails.config.introduction.contact(),
            listener: Link::new(0, weft_fabric::random() as u32),
        };
        Ok((
            Self { network, device: index, has_data, unused: Mutex::new(Some(rails)) },
            handle.encode(),
        ))
    }

    /// Joins the group whose ranks have these `handles`. It returns once all ranks have called it.
    pub fn connect(&self, handles: &[&HandleBytes], rank: usize) -> Result<Comm> {
        self.connect_unless(handles, rank, || false)
    }

    pub(crate) fn place(&self) -> (&Arc<Network>, usize) {
        (&self.network, self.device)
    }

    /// Like [`Self::connect`], but gives up once `is_aborted` holds.
    pub(crate) fn connect_unless(
        &self,
        handles: &[&HandleBytes],
        rank: usize,
        is_aborted: impl Fn() -> bool,
    ) -> Result<Comm> {
        let handles: Result<Vec<_>, _> =
            handles.iter().map(|bytes| Handle::decode(bytes)).collect();
        let (handles, network) = (handles.map_err(Error::argument)?, &self.network);
        let mut unused = self.unused.lock();
        let used = || Error::argument("the listener has already joined a group");
        let rails = unused.as_mut().ok_or_else(used)?;
        let (device, settings) = (&network.devices[self.device], &network.settings);
        let is_offloaded = device.rails[0].profile.is_offloaded;
        let options = Options {
            // `init` tried only the first NIC, so these rails must confirm that they write.
            direct: self.has_data && !network.stages_gin() && rails.writes_natively(),
            flushes: network.flushes_gin(),
            reads: is_offloaded && settings.gin_get_by_read,
            pulls: pulls(network, &device.rails[0].profile),
        };
        let config = rails.config.clone();
        let group = Group::new(rails, config, options, (&handles, rank), Instant::now())?;
        let batch = if is_offloaded { settings.gin_doorbell_batch } else { 1 };
        let rails = unused.take().ok_or_else(used)?;
        let owner = PortOwner::new(network, device, Rank::new(group, batch), rails)?;
        Comm::join(network, self.device, owner, is_aborted)
    }
}

/// Whether large puts are pulled. They are not with checksums on, since only packets get those.
fn pulls(network: &Network, profile: &Profile) -> bool {
    profile.pulls && !network.settings.checksum
}
