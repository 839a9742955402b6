//! What a rank uses of the machine.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

/// The resident memory of this process. `smaps_rollup` is exact, but the /proc of a sandbox may
/// lack it. The figure in `status` may lag.
pub fn resident_kib() -> Result<f64> {
    let field = |path, name| {
        let text = fs::read_to_string(path).ok()?;
        let value = text.lines().find_map(|line| line.strip_prefix(name))?;
        value.trim_end_matches("kB").trim().parse().ok()
    };
    let exact = field("/proc/self/smaps_rollup", "Rss:");
    exact.or_else(|| field("/proc/self/status", "VmRSS:")).context("/proc gives no resident size")
}

/// The CPU time of all threads so far.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// The core on which a rank starts each burst. So every contestant starts on the same two cores,
/// and its ranks never wake on the same one. The rank is not bound to the core, since the plugin's
/// threads would inherit that.
pub struct Core {
    allowed: CpuSet,
    own: CpuSet,
}

impl Core {
    /// Chooses among the last of the allowed cores, since the first ones take most interrupts.
    pub fn of_rank(index: usize) -> Option<Self> {
        let allowed = sched_getaffinity(None).ok()?;
        let siblings = |cpu| {
            let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings");
            fs::read_to_string(path).ok()
        };
        let mut cpus = (0..CpuSet::MAX_CPU).rev().filter(|&cpu| allowed.is_set(cpu));
        let last = cpus.next()?;
        let is_apart = |&cpu: &usize| siblings(cpu).is_none() || siblings(cpu) != siblings(last);
        let other = cpus.clone().find(is_apart).or(cpus.next())?;
        let mut own = CpuSet::new();
        own.set([last, other][index]);
        Some(Self { allowed, own })
    }

    /// Moves this thread to the core, if the system allows it.
    pub fn enter(&self) {
        let _ = sched_setaffinity(None, &self.own);
        let _ = sched_setaffinity(None, &self.allowed);
    }
}
