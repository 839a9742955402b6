//! The counts and the injected faults of one network: a file of atomics in `EFA_SIM_DIR`.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicUsize};

use rustix::fs::{FlockOperation, flock};

use crate::counts::{Counters, Counts};
use crate::mapping::Mapping;
use crate::nic::{MAX_HOSTS, MAX_NICS, NicId};

/// The layout of the file. It starts out as zeros.
#[repr(C)]
struct Shared {
    script_len: AtomicUsize,
    failed_calls: AtomicUsize,
    counters: [[Counters; MAX_NICS]; MAX_HOSTS],
    script: [AtomicU8; 1 << 20],
}

/// The ledger of one network. Any process may open it: before, during or after a run.
pub struct Ledger {
    path: PathBuf,
    mapping: Mapping,
}

impl Ledger {
    /// Opens the ledger in `dir`, and creates the folder and the file if they are missing.
    pub fn open(dir: &Path) -> io::Result<Self> {
        std::fs::create_dir_all(dir)?;
        let path = dir.canonicalize()?.join("ledger");
        Ok(Self { mapping: Mapping::create(&path, size_of::<Shared>())?, path })
    }

    /// What one NIC has done, over all processes of its host.
    pub fn counters(&self, nic: NicId) -> &Counters {
        &self.shared().counters[usize::from(nic.host)][usize::from(nic.index)]
    }

    /// The host, number and counts of every NIC that has been used.
    pub fn all_counts(&self) -> Vec<(usize, usize, Counts)> {
        let nics = (0..MAX_HOSTS).flat_map(|host| (0..MAX_NICS).map(move |nic| (host, nic)));
        nics.map(|(host, nic)| (host, nic, self.counters(NicId::new(host, nic)).read()))
            .filter(|(_, _, counts)| *counts != Counts::default())
            .collect()
    }

    /// Adds a fault script for every process, present and future.
    pub fn inject(&self, script: &str) -> io::Result<()> {
        crate::fault::parse(script).map_err(io::Error::other)?;
        let shared = self.shared();
        self.exclusively(|| {
            let start = shared.script_len.load(Relaxed);
            let end = start + script.len() + 1;
            let room = shared.script.get(start..end).ok_or(io::Error::other("too many faults"))?;
            for (cell, byte) in room.iter().zip(script.bytes().chain([b'\n'])) {
                cell.store(byte, Relaxed);
            }
            shared.script_len.store(end, Release);
            Ok(())
        })
    }

    /// How many calls a fault has failed, in all processes.
    pub fn failed_calls(&self) -> usize {
        self.shared().failed_calls.load(Relaxed)
    }

    /// Runs `work` under a lock of the whole network. The lock is released if the process dies.
    pub fn exclusively<T>(&self, work: impl FnOnce() -> T) -> T {
        // If the folder is gone, the run is over and nobody can join.
        let Ok(file) = File::open(&self.path) else { return work() };
        while flock(&file, FlockOperation::LockExclusive) == Err(rustix::io::Errno::INTR) {}
        let result = work();
        // Closing would not be enough if another thread has forked meanwhile.
        let _ = flock(&file, FlockOperation::Unlock);
        result
    }

    pub(crate) fn count_failed_call(&self) {
        self.shared().failed_calls.fetch_add(1, Relaxed);
    }

    pub(crate) fn script_len(&self) -> usize {
        self.shared().script_len.load(Acquire)
    }

    pub(crate) fn script(&self, range: Range<usize>) -> String {
        self.shared().script[range].iter().map(|byte| char::from(byte.load(Relaxed))).collect()
    }

    fn shared(&self) -> &Shared {
        // SAFETY: the mapping is page-aligned and of this size, and any bytes are valid atomics.
        unsafe { &*self.mapping.start().cast() }
    }
}
