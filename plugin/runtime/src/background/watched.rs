//! All that the background thread looks after.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use weft_status::{Rail, Snapshot, Traffic};

/// A port, as the background thread sees it.
pub(crate) trait Pollable: Send + Sync {
    /// Drives the port, unless NCCL is doing so. Returns whether the port has work that nobody else
    /// attends to.
    fn poll(&self) -> bool;
    /// Tells the port's peers that the process is ending well. Other threads may still be using the
    /// port.
    fn on_exit(&self);
    /// What the port has carried, and what it waits for.
    fn status(&self) -> weft_status::Port;
    /// What the port's rails had carried at the last [`Self::status`], or when the port closed.
    fn carried(&self) -> Vec<Rail>;
}

/// What the ports that are gone have carried, by NIC.
static RETIRED: Mutex<BTreeMap<String, Traffic>> = Mutex::new(BTreeMap::new());

/// A function that adds to a snapshot what no port knows.
pub(super) type Report = Box<dyn Fn(&mut Snapshot) + Send>;

#[derive(Default)]
pub(super) struct Watched {
    pub ports: Vec<Arc<dyn Pollable>>,
    /// The reports by the numbers of their sources, and so oldest first.
    pub reports: BTreeMap<u64, Report>,
}

impl Watched {
    pub fn is_empty(&self) -> bool {
        self.ports.is_empty() && self.reports.is_empty()
    }

    /// Takes the `chosen` ports out, and keeps their counts.
    pub fn retire(&mut self, chosen: impl Fn(&dyn Pollable) -> bool) -> Vec<Arc<dyn Pollable>> {
        let gone: Vec<_> = self.ports.extract_if(.., |port| chosen(&**port)).collect();
        add_traffic(&mut RETIRED.lock(), &gone);
        gone
    }

    pub fn fill(&self, snapshot: &mut Snapshot) {
        snapshot.ports = self.ports.iter().map(|port| port.status()).collect();
        let mut nics = RETIRED.lock().clone();
        add_traffic(&mut nics, &self.ports);
        snapshot.nics = nics.into_iter().map(|(nic, traffic)| Rail { nic, traffic }).collect();
        self.reports.values().for_each(|report| report(snapshot));
    }
}

fn add_traffic(nics: &mut BTreeMap<String, Traffic>, ports: &[Arc<dyn Pollable>]) {
    for Rail { nic, traffic } in ports.iter().flat_map(|port| port.carried()) {
        *nics.entry(nic).or_default() += traffic;
    }
}
