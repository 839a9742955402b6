//! The layouts that Linux and EFA's hardware prescribe. Fields that the device has no use for are
//! gathered into padding.

pub use efa_model::queues;
pub mod verbs;
