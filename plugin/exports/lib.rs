//! The C tables that NCCL loads.
//!
//! Every entry point runs inside [`boundary::guard`], checks its pointers, calls the runtime and
//! writes its results. Out-parameters arrive holding stale values, so each is cleared first.
//!
//! # Safety
//! All entry points have one contract, which is NCCL's. Each pointer is null, which is refused, or
//! valid for the use that the table gives it. A comm that is passed has not been closed, and
//! neither has the comm of a request that is passed.

// The contract is stated once, above, and not on each entry point.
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
