//! The ports for sends and receives, and when a communicator shares one.

use std::sync::{Arc, Once, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use weft_fabric::Profile;
use weft_protocol::Buffer;
use weft_protocol::net::{Endpoint, Options};
use weft_settings::Settings;

use super::machine::Net;
use crate::error::Result;
use crate::network::Network;
use crate::port::PortOwner;
use crate::queue_pairs::{self, Refusal};
use crate::rails::Plan;

static PORTS: Mutex<Vec<Weak<SharedPort>>> = Mutex::new(Vec::new());

/// A port, which stays open for as long as a communicator holds it.
pub(super) struct SharedPort {
    pub owner: PortOwner<Net>,
    /// How many communicators use the port. None can join while this is locked.
    pub tenants: Mutex<usize>,
    /// Whether one tenant can be aborted with no harm to the others.
    pub can_evict: bool,
    network: Arc<Network>,
    device: usize,
}

impl SharedPort {
    /// Adds a tenant, unless the port has failed or has been closed.
    fn join(&self) -> bool {
        let mut tenants = self.tenants.lock();
        let is_usable = self.is_usable();
        *tenants += usize::from(is_usable);
        is_usable
    }

    fn is_usable(&self) -> bool {
        self.owner.port.with(|net, _| Ok(net.endpoint.check()?)).is_ok()
    }
}

/// Adds a tenant on device `index`, to a new port or else to the port with the fewest tenants.
pub(super) fn join(network: &Arc<Network>, index: usize) -> Result<Arc<SharedPort>> {
    network.check()?;
    let (device, settings) = (&network.devices[index], &network.settings);
    let has_bounce_buffers = settings.eager_max_size.is_some();

    // Declared before the guard, so that if this holds a port last, the port closes after the unlock.
    let mut ports: Vec<_>;
    let _opening = device.opening.lock();
    let nics = &device.rails[..network.rails_for_new_port(device)];
    let plan = Plan { nics, has_bounce_buffers, cq_size: settings.cq_size };
    ports = {
        let mut all = PORTS.lock();
        all.retain(|port| port.strong_count() > 0);
        all.iter().filter_map(Weak::upgrade).collect()
    };
    ports.retain(|port| {
        Arc::ptr_eq(&port.network, network) && port.device == index && port.is_usable()
    });
    ports.sort_by_cached_key(|port| *port.tenants.lock());
    let share = || ports.iter().find(|port| port.join()).cloned();

    if ports.len() >= queue_pairs::most_ports(network, &plan)
        && let Some(port) = share()
    {
        log::debug!(
            "{}: past {} communicators, they share queue pairs",
            device.properties.name,
            ports.len()
        );
        return Ok(port);
    }
    let rails = match queue_pairs::open(network, &plan) {
        Ok(rails) => rails,
        Err(Refusal { error, is_exhaustion }) => {
            let Some(port) = is_exhaustion.then(share).flatten() else { return Err(error) };
            static SAID: Once = Once::new();
            SAID.call_once(|| match port.can_evict {
                true => log::info!("communicators now share queue pairs, since Weft {error}"),
                false => log::warn!(
                    "communicators now share endpoints, so that an abort of one fails another, since Weft {error}"
                ),
            });
            return Ok(port);
        }
    };
    let profile = device.rails[0].profile;
    let options = options(&profile, settings, rails.bounces());
    let net = Net::new(Endpoint::new(rails.config.clone(), options, Instant::now()));
    let port = Arc::new(SharedPort {
        owner: PortOwner::new(network, device, net, rails)?,
        tenants: Mutex::new(1),
        can_evict: profile.keys_fence_writes,
        network: Arc::clone(network),
        device: index,
    });
    PORTS.lock().push(Arc::downgrade(&port));
    Ok(port)
}

/// How the comms of a port behave. On EFA the defaults follow what aws-ofi-nccl has measured there.
fn options(profile: &Profile, settings: &Settings, bounces: Buffer) -> Options {
    // A checksum needs the whole packet to be put together by the CPU.
    let sends_in_place = profile.sends_in_place && !settings.checksum;
    let has_class = sends_in_place && settings.use_low_latency_tc;
    let copied_bytes = has_class.then_some(settings.low_latency_max_size as u32);
    Options {
        small_bytes: profile.small_bytes.min(copied_bytes.unwrap_or(u32::MAX)),
        copied_bytes,
        is_eager_from_gpu: sends_in_place && profile.sends_from_gpu && settings.eager_from_gpu,
        is_eager_behind_writes: settings.eager_behind_writes.unwrap_or(!profile.uses_platform_nics),
        bounces,
        checksums: settings.checksum,
    }
}
