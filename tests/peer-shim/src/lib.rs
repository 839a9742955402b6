//! What another plugin, such as aws-ofi-nccl, needs to run unmodified where Weft's tests do.
//!
//! `scripts/with-peer` offers this library as `libcudart.so`, and preloads it. `scripts/on-device`
//! offers it to a libfabric that was built with CUDA, where the driver is the stand-in.
//! Nothing in it runs while messages move.

mod loopback;
mod runtime;
mod sysfs;
