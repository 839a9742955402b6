//! What the processes of one simulated network share: a file of atomics in `EFA_SIM_DIR`.
//!
//! It lists the processes and the owner of each queue pair. The counts and faults are in a [`Ledger`].
//! Packets travel in [`Ring`]s, one file for each ordered pair of processes.

mod process;
mod ring;
mod window;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use efa_model::config::MAX_QPS;
pub use efa_model::counts::Resource;
use efa_model::counts::{Counters, Counts};
use efa_model::ledger::Ledger;
use efa_model::mapping::Mapping;
pub use efa_model::nic::NicId;
use efa_model::nic::{MAX_HOSTS, MAX_NICS};
pub use process::{Bell, Health, ProcessId};
use process::{MAX_PROCESSES, Process};
pub use ring::Ring;

use crate::config::config;
use crate::error::fatal;

/// The layout of the file. It starts out as zeros.
#[repr(C)]
struct Shared {
    attachments: AtomicU32,
    processes: [Process; MAX_PROCESSES],
    /// The process that owns each QP number of each NIC, or zero.
    owners: [[[AtomicU32; MAX_QPS]; MAX_NICS]; MAX_HOSTS],
}

/// A simulated network, as any process may open it: before, during or after a run.
pub struct Network {
    dir: PathBuf,
    mapping: Mapping,
    pub(crate) ledger: Ledger,
}

/// The network of this process's provider.
pub fn network() -> &'static Network {
    static NETWORK: LazyLock<Network> = LazyLock::new(|| {
        let dir = &config().dir;
        Network::open(dir).unwrap_or_else(|why| fatal(format!("{}: {why}", dir.display())))
    });
    &NETWORK
}

impl Network {
    /// Opens the network whose `EFA_SIM_DIR` is `dir`, creating it if this is its first user.
    pub fn open(dir: &Path) -> io::Result<Self> {
        let ledger = Ledger::open(dir)?;
        let dir = dir.canonicalize()?;
        let mapping = Mapping::create(&dir.join("network"), size_of::<Shared>())?;
        Ok(Self { dir, mapping, ledger })
    }

    /// The counts of one NIC, numbered as in the profile, over all processes of `host`.
    ///
    /// # Panics
    /// If `host` is above 255 or `nic` is above 31.
    pub fn counts(&self, host: usize, nic: usize) -> Counts {
        self.reap();
        self.counters(NicId::new(host, nic)).read()
    }

    /// The host, number and counts of every NIC that has been used.
    pub fn all_counts(&self) -> Vec<(usize, usize, Counts)> {
        self.reap();
        self.ledger.all_counts()
    }

    /// Applies a fault script to every process, present and future.
    pub fn inject(&self, script: &str) -> io::Result<()> {
        self.ledger.inject(script)?;
        self.attached().for_each(|id| self.bell(id).ring());
        Ok(())
    }

    /// How many calls a fault has failed, in all processes.
    pub fn failed_calls(&self) -> usize {
        self.ledger.failed_calls()
    }

    pub(crate) fn counters(&self, nic: NicId) -> &Counters {
        self.ledger.counters(nic)
    }

    /// Takes one of a NIC's limited objects, if one is free once dead processes have been cleared
    /// away.
    pub(crate) fn acquire(&self, id: ProcessId, nic: NicId, resource: Resource) -> bool {
        let (counters, limit) = (self.counters(nic), config().limit(resource));
        let acquired = counters.acquire(resource, limit) || {
            self.reap();
            counters.acquire(resource, limit)
        };
        self.process(id).held(nic, resource).fetch_add(acquired.into(), Relaxed);
        acquired
    }

    pub(crate) fn release(&self, id: ProcessId, nic: NicId, resource: Resource) {
        self.process(id).held(nic, resource).fetch_sub(1, Relaxed);
        self.counters(nic).release(resource, 1);
    }

    /// Takes the lowest free QP number, so that numbers are soon reused.
    pub(crate) fn claim_qp(&self, id: ProcessId, nic: NicId) -> Option<u16> {
        let claim = |owner: &AtomicU32| owner.compare_exchange(0, id.0, SeqCst, SeqCst).is_ok();
        let lowest = || self.owners(nic).iter().position(claim);
        self.acquire(id, nic, Resource::Qp)
            .then(|| std::iter::repeat_with(lowest).flatten().next())?
            .map(|qpn| qpn as u16)
    }

    pub(crate) fn release_qp(&self, id: ProcessId, nic: NicId, qpn: u16) {
        self.owners(nic)[usize::from(qpn)].store(0, SeqCst);
        self.release(id, nic, Resource::Qp);
    }

    pub(crate) fn owner(&self, nic: NicId, qpn: u16) -> Option<ProcessId> {
        ProcessId::from_raw(self.owners(nic).get(usize::from(qpn))?.load(SeqCst))
    }

    fn owners(&self, nic: NicId) -> &[AtomicU32] {
        &self.shared().owners[usize::from(nic.host)][usize::from(nic.index)]
    }

    fn shared(&self) -> &Shared {
        // SAFETY: the mapping is page-aligned and of this size, and any bytes are valid atomics.
        unsafe { &*self.mapping.start().cast() }
    }
}
