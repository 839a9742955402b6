//! Turns what the probes have found into the lines and problems of a report.

mod crashes;
mod fabric;
mod gda;
mod gpudirect;
mod gpus;
mod nccl;
mod network;
mod plugin;
mod variables;
mod wording;

pub(super) use self::crashes::probe_fabric;
pub(super) use self::fabric::{fabric, memlock};
pub(super) use self::gda::gda;
pub(super) use self::gpudirect::gpudirect;
pub(super) use self::gpus::{gin, gpus};
pub(super) use self::nccl::{Found as FoundNccl, find as find_nccl, nccl};
pub(super) use self::network::{loopback, network};
pub(super) use self::plugin::plugin;
pub(super) use self::variables::variables;
