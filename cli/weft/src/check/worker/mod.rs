//! The child process that holds a host's NICs, and carries out the orders of a round.
//!
//! Each round opens its rails anew, so that a failure in one round cannot affect the next.

mod buffers;
mod lane;
mod turns;

use std::env;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use weft_fabric::{Libfabric, NicInfo};
use weft_runtime::provider::{find_nics, prepare_environment};
use weft_settings::Settings;

use self::buffers::Buffers;
use self::lane::Lane;
use super::order::Order;
use super::survey::Nic;
use crate::child::Parent;
use crate::text::nic_name;

/// The hidden command that runs a worker.
pub const COMMAND: &str = "check-worker";

#[derive(Serialize, Deserialize)]
pub struct Job {
    /// How long a link may show no progress.
    pub patience: Duration,
}

/// This host's ends of the links of one round. An end that could not be opened is `None`.
type Lanes = Vec<Option<Lane>>;

pub fn run(parent: &mut Parent, job: &Job) -> Result<()> {
    let settings = Settings::read(env::vars_os()).settings;
    prepare_environment(&settings);
    let library = Libfabric::load(settings.libfabric.as_deref())?;
    let mut buffers = Buffers::default();
    let mut lanes = Lanes::new();
    while let Some(order) = parent.next_order()? {
        match order {
            Order::Open { nics, seed } => {
                let uses_gpus = nics.iter().any(|nic| nic.gpu.is_some());
                let offers = find_nics(&library, &settings, uses_gpus)?;
                let mut addresses = Vec::new();
                lanes.clear();
                for (nic, index) in nics.iter().zip(0..) {
                    parent.progress()?;
                    let lane = find(&offers, nic).and_then(|offer| {
                        let buffer = buffers.get(nic.gpu, &settings)?;
                        Lane::open(offer, buffer, seed.wrapping_add(index), job.patience, &settings)
                    });
                    addresses
                        .push(lane.as_ref().map(Lane::address).map_err(|it| format!("{it:#}")));
                    lanes.push(lane.ok());
                }
                parent.answer(&addresses)?;
            }
            Order::Connect(addresses) => {
                for (lane, address) in lanes.iter_mut().zip(addresses) {
                    match (lane.as_mut(), address) {
                        (Some(lane), Some(address)) => lane.connect(&address),
                        _ => *lane = None,
                    }
                }
                parent.answer(&())?;
            }
            Order::Drive(efforts) => {
                let outcomes = turns::drive(&mut lanes, &efforts, parent)?;
                parent.answer(&outcomes)?;
            }
            Order::Serve => {
                parent.answer(&())?;
                turns::serve(&mut lanes, parent)?;
            }
            Order::Close => {
                let failures = lanes.iter().map(|lane| lane.as_ref()?.failure.as_ref());
                parent.answer(&failures.collect::<Vec<_>>())?;
                lanes.clear();
            }
            Order::Survey | Order::Rest | Order::Finish { .. } => bail!("that is no worker's job"),
        }
    }
    Ok(())
}

fn find<'a>(offers: &'a [NicInfo], nic: &Nic) -> Result<&'a NicInfo> {
    let offer = offers.iter().find(|offer| nic_name(&offer.domain) == nic.name);
    offer.context("libfabric no longer offers it")
}
