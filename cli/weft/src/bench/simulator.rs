//! What the EFA simulator or the emulated device tells of a run on it.

use std::env;
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use libloading::os::unix::Library;

/// The counts of work that a NIC started.
const OPERATIONS: [&str; 3] = ["sends", "writes", "reads"];

/// The machine that is simulated, under `scripts/on-sim` or `scripts/on-device`.
pub fn profile() -> Option<String> {
    env::var_os("EFA_SIM_DIR").and(env::var("EFA_SIM_PROFILE").ok())
}

/// Which of the two rigs it is, in words.
pub fn rig() -> &'static str {
    match env::var_os("EFA_DEVICE_SOCKET") {
        Some(_) => "the emulated device",
        None => "the simulator",
    }
}

/// On the emulated device, waits until the NICs have done all that they were given. In its fast mode
/// they then stand still, so that what the next call finds does not depend on timing.
pub fn settle() {
    static SETTLE: LazyLock<Option<extern "C" fn()>> = LazyLock::new(|| {
        // SAFETY: the device's preloaded library declares it so, and is never unloaded.
        unsafe { Library::this().get(b"efa_device_settle").ok().map(|symbol| *symbol) }
    });
    SETTLE.inspect(|settle| settle());
}

/// How many operations all NICs have started so far.
pub fn nic_operations() -> Result<u64> {
    let output = Command::new("efa-sim").arg("counts").output();
    let output = output.context("cannot run efa-sim, which scripts/on-sim puts on the PATH")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    let text = String::from_utf8_lossy(&output.stdout);
    let fields = text.split_whitespace().filter_map(|field| field.split_once('='));
    let started = fields.filter(|(name, _)| OPERATIONS.contains(name));
    started.map(|(_, count)| Ok(count.parse::<u64>()?)).sum()
}
