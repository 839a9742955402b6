//! From sysfs to NCCL devices and rails, and the table of EC2 platforms.
//!
//! [`Host::scan`] reads the machine once. [`Host::platform`] says what its instance type needs,
//! and [`Host::layout`] groups the NICs that libfabric offers into NCCL devices.
//!
//! Nothing here fails or logs. Missing information gives a simpler layout, and a warning that is
//! returned to the caller.

#![forbid(unsafe_code)]

mod cpu;
mod grouping;
mod host;
mod layout;
mod pci;
mod platform;
mod rdma;
mod sysfs;
mod xml;

pub use host::{EfaDevice, Host, Interface, Position};
pub use layout::{Device, Fault, Layout, Nic, list};
pub use pci::PciAddress;
pub use platform::Platform;
pub use rdma::DEVICE_FILES;
pub use weft_protocol::MAX_RAILS;
