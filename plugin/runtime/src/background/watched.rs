//! All that the background thread looks after.

use std::collections::BTreeMap;
use std::sync::Arc;

use weft_status::Snapshot;

/// A port, as that thread sees it.
pub(crate) trait Pollable: Send + Sync {
    /// Drives it unless NCCL is doing so. Returns whether it is busy with nobody attending.
    fn poll(&self) -> bool;
    /// Tells its peers that the process is ending well. Other threads may still be using it.
    fn on_exit(&self);
    /// What it has carried, and what it waits for.
    fn status(&self) -> weft_status::Port;
}

/// Adds to a snapshot what no port knows.
pub(super) type Report = Box<dyn Fn(&mut Snapshot) + Send>;

#[derive(Default)]
pub(super) struct Watched {
    pub ports: Vec<Arc<dyn Pollable>>,
    /// By the numbers of their sources, and so oldest first.
    pub reports: BTreeMap<u64, Report>,
}

impl Watched {
    pub fn is_empty(&self) -> bool {
        self.ports.is_empty() && self.reports.is_empty()
    }

    pub fn fill(&self, snapshot: &mut Snapshot) {
        snapshot.ports = self.ports.iter().map(|port| port.status()).collect();
        self.reports.values().for_each(|report| report(snapshot));
    }
}
