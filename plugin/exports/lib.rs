//! The C tables that NCCL loads.
//!
//! Every entry point runs inside [`boundary::guard`], checks its pointers, calls the runtime and
//! writes its results. Out-parameters arrive holding stale values, so each is cleared first.
//!
//! # Safety
//! The entry points share one contract, NCCL's. A pointer is null, which is caught, or valid for
//! what the table says of it. A comm has not been closed, and a request's comm has not either.

// That contract stands once, above, and not on each of the entry points.
#![allow(clippy::missing_safety_doc)]

mod boundary;
mod gda;
mod gin;
mod handles;
mod logger;
mod name;
mod net;
mod profiler;
mod properties;
mod session;
mod tuner;
