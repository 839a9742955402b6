//! The stand-in driver's GPU memory, at addresses that the CPU can reach.

use serde::{Deserialize, Serialize};

use super::driver::entry_points;

entry_points! {
    /// The entry points that only the stand-in has.
    StandIn, stand_in {
        fakeCudaMapRest(u64, &mut u64, &mut u64);
        fakeCudaUnmapPage(u64);
    }
}

/// A contiguous run of bytes at addresses that the CPU can reach.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Run {
    /// The first address.
    pub address: u64,
    /// How many bytes there are.
    pub len: u64,
}

/// Whether the CUDA driver is the stand-in.
pub fn is_loaded() -> bool {
    stand_in().is_some()
}

/// Pins a range of GPU memory, and returns where its bytes really are. They stay valid until
/// [`unpin`], even if the memory is freed. Returns `None` if a NIC could not reach the whole range.
pub fn pin(start: u64, len: u64) -> Option<Vec<Run>> {
    let (driver, mut runs, mut done) = (stand_in()?, Vec::new(), 0);
    while done < len {
        let (mut address, mut rest) = (0, 0);
        // SAFETY: the call writes two numbers.
        if unsafe { (driver.fakeCudaMapRest)(start + done, &mut address, &mut rest) } != 0 {
            unpin(&runs);
            return None;
        }
        runs.push(Run { address, len: rest.min(len - done) });
        done += rest;
    }
    Some(runs)
}

/// Undoes [`pin`].
pub fn unpin(runs: &[Run]) {
    for run in runs {
        let driver = stand_in().expect("the driver that gave the runs");
        // SAFETY: the call only looks the number up.
        unsafe { (driver.fakeCudaUnmapPage)(run.address) };
    }
}
