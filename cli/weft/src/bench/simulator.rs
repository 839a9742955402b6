//! Asks the EFA simulator or the emulated device about a run on it, and controls the device.

use std::env;
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use libloading::os::unix::Library;

/// The simulator's counters of the operations that a NIC has started.
const OPERATIONS: [&str; 3] = ["sends", "writes", "reads"];

/// The machine that is simulated, under `scripts/on-sim` or `scripts/on-device`.
pub fn profile() -> Option<String> {
    env::var_os("EFA_SIM_DIR").and(env::var("EFA_SIM_PROFILE").ok())
}

/// Whether the rig is the emulated device, on which libfabric's real provider runs.
pub fn is_device() -> bool {
    // An `on-sim` inside `on-device` replaces the real provider, by setting FI_PROVIDER_PATH.
    env::var_os("EFA_DEVICE_SOCKET").is_some() && env::var_os("FI_PROVIDER_PATH").is_none()
}

/// Which of the two rigs it is, in words.
pub fn rig() -> &'static str {
    if is_device() { "the emulated device" } else { "the simulator" }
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

/// On the emulated device, stops this process's monotonic clock for good.
pub fn stop_clock() {
    call_if_present(b"efa_device_stop_clock");
}

/// On the emulated device, gives this process the same random numbers in every run.
pub fn seed_random() {
    call_if_present(b"efa_device_seed_random");
}

fn call_if_present(name: &[u8]) {
    // SAFETY: as in `settle`.
    if let Ok(function) = unsafe { Library::this().get::<extern "C" fn()>(name) } {
        function();
    }
}

/// The emulated device's NICs, for a program that moves them by steps of its own.
#[derive(Clone, Copy)]
pub struct Stepper {
    step: extern "C" fn(u32),
    rung: extern "C" fn() -> Rung,
}

/// What has been posted to the queues of all NICs between two calls of [`Stepper::look`]. A queue
/// whose doorbell was rung several times counts once. The layout is that of the device's own
/// struct.
#[repr(C)]
pub struct Rung {
    pub send_queues: u64,
    pub sends: u64,
    pub receive_queues: u64,
    pub receives: u64,
}

impl Stepper {
    pub fn find() -> Result<Self> {
        const MISSING: &str = "this needs `scripts/on-device`, with a rig as new as this program";
        let process = Library::this();
        // SAFETY: the device's preloaded library declares it so, and is never unloaded.
        let step = *unsafe { process.get(b"efa_device_step") }.context(MISSING)?;
        // SAFETY: as above.
        let rung = *unsafe { process.get(b"efa_device_rung") }.context(MISSING)?;
        Ok(Self { step, rung })
    }

    /// Returns what has been posted since the last call.
    pub fn look(self) -> Rung {
        (self.rung)()
    }

    /// Advances the NICs by one step. A packet's trip takes `trip_steps` steps. Nothing then moves
    /// until the next step, or until [`settle`].
    pub fn step(self, trip_steps: u8) {
        (self.step)(trip_steps.into());
    }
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
