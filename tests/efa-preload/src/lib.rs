//! The library that `efa-device` preloads: it stands where the kernel would, between rdma-core and
//! the emulated device. See `docs/contributing/device.md`.
//!
//! The library starts no thread, and none of its code runs while messages move.

mod clock;
mod connection;
mod pin;
mod random;
mod system_calls;

use std::ffi::c_int;

use efa_device::protocol::{Reply, Request, Rung};

/// libfabric asks whether the kernel keeps pinned pages safe across `fork`, as Linux does from 5.13.
/// libibverbs would learn that by netlink, which is refused here.
#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> c_int {
    const UNNEEDED: c_int = 2;
    UNNEEDED
}

/// Returns once the NICs have done all the work that has been rung. A benchmark finds this by name.
#[unsafe(no_mangle)]
extern "C" fn efa_device_settle() {
    // If the device has gone, the next transfer shows it.
    let _ = connection::call(&Request::Settle, &[]);
}

/// Advances the NICs by one step. A packet's trip takes `trip_steps` steps.
#[unsafe(no_mangle)]
extern "C" fn efa_device_step(trip_steps: u32) {
    // If the device has gone, the next transfer shows it.
    let _ = connection::call(&Request::Step(trip_steps), &[]);
}

/// The work that has been rung since the last call, or zeros if the device has gone.
#[unsafe(no_mangle)]
extern "C" fn efa_device_rung() -> Rung {
    match connection::exchange(&Request::Rung, &[]) {
        Ok((Reply::Rung(rung), _)) => rung,
        _ => Rung::default(),
    }
}
