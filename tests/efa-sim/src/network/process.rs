//! The table of processes: who is there, how to wake them, and what they leave behind.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

use super::window::Windows;
use super::{MAX_NICS, Network, NicId, Resource, Ring};

pub const MAX_PROCESSES: usize = 256;

/// Identifies one attachment of a process to the network. The low bits are its slot in the table,
/// and the high bits a serial number. It is never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProcessId(pub u32);

impl ProcessId {
    pub(super) fn from_raw(raw: u32) -> Option<Self> {
        (raw != 0).then_some(Self(raw))
    }

    fn slot(self) -> usize {
        self.0 as usize % MAX_PROCESSES
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Health {
    Running,
    /// Stopped by a signal or a debugger.
    Stopped,
    Gone,
}

#[repr(C)]
pub struct Process {
    bell: Bell,
    id: AtomicU32,
    pid: AtomicU32,
    /// Distinguishes the process from a later one with the same pid.
    start_time: AtomicU64,
    host: AtomicU32,
    has_offers: AtomicBool,
    /// By slot, the processes that have made a ring for this one to read.
    offers: [AtomicU32; MAX_PROCESSES],
    held: [[AtomicU64; Resource::ALL.len()]; MAX_NICS],
    windows: Windows,
}

impl Process {
    pub(super) fn held(&self, nic: NicId, resource: Resource) -> &AtomicU64 {
        &self.held[usize::from(nic.index)][resource as usize]
    }
}

/// Tells a process that there is work. Ringing costs a system call only if its thread sleeps.
#[repr(C, align(64))]
pub struct Bell {
    rings: AtomicU32,
    asleep: AtomicBool,
}

impl Bell {
    pub fn rings(&self) -> u32 {
        self.rings.load(SeqCst)
    }

    pub fn ring(&self) {
        self.rings.fetch_add(1, SeqCst);
        if self.asleep.swap(false, SeqCst) {
            let _ = futex::wake(&self.rings, Flags::empty(), 1);
        }
    }

    /// Sleeps until the count of rings is no longer `heard`, or for `limit`.
    pub fn wait(&self, heard: u32, limit: Duration) {
        let limit = Timespec::try_from(limit).ok();
        self.asleep.store(true, SeqCst);
        let _ = futex::wait(&self.rings, Flags::empty(), heard, limit.as_ref());
        self.asleep.store(false, SeqCst);
    }
}

impl Network {
    /// Enters the calling process in the table.
    pub(crate) fn attach(&self, host: usize) -> io::Result<ProcessId> {
        let pid = std::process::id();
        let (_, start_time) = read_stat(pid)?;
        self.reap();
        self.ledger.exclusively(|| {
            let shared = self.shared();
            let slot = shared.processes.iter().position(|process| process.id.load(SeqCst) == 0);
            let slot = slot.ok_or(io::Error::other("the simulated network is full"))?;
            let serial = shared.attachments.fetch_add(1, Relaxed) + 1;
            let id = ProcessId(serial * MAX_PROCESSES as u32 + slot as u32);
            let process = self.process(id);
            process.pid.store(pid, Relaxed);
            process.start_time.store(start_time, Relaxed);
            process.host.store(host as u32, Relaxed);
            process.id.store(id.0, SeqCst);
            Ok(id)
        })
    }

    /// Takes a process out of the table, and frees all that it held.
    pub(crate) fn detach(&self, id: ProcessId) {
        self.ledger.exclusively(|| {
            let process = self.process(id);
            if process.id.load(SeqCst) != id.0 {
                return;
            }
            for index in 0..MAX_NICS {
                let nic = NicId::new(process.host.load(Relaxed) as usize, index);
                for owner in self.owners(nic).iter().filter(|it| it.load(SeqCst) == id.0) {
                    owner.store(0, SeqCst);
                }
                for resource in Resource::ALL {
                    let held = process.held(nic, resource).swap(0, Relaxed);
                    self.counters(nic).release(resource, held);
                }
            }
            process.windows.close_all();
            drop(self.accept_rings::<u8>(id));
            process.id.store(0, SeqCst);
        });
    }

    /// Frees what the dead process `gone` held, and the ring from `me` to it.
    pub(crate) fn retire(&self, me: ProcessId, gone: ProcessId) {
        self.detach(gone);
        let _ = std::fs::remove_file(self.ring_path(me, gone));
    }

    /// Detaches the processes that ended without doing so.
    pub(super) fn reap(&self) {
        self.attached()
            .filter(|&id| self.health(id) == Health::Gone)
            .for_each(|id| self.detach(id));
    }

    pub(crate) fn health(&self, id: ProcessId) -> Health {
        let process = self.process(id);
        let stat = read_stat(process.pid.load(Relaxed));
        let start_time = process.start_time.load(Relaxed);
        match stat {
            _ if process.id.load(SeqCst) != id.0 => Health::Gone,
            Ok((state, time)) if time != start_time || matches!(state, 'Z' | 'X') => Health::Gone,
            Ok(('T' | 't', _)) => Health::Stopped,
            Err(why) if why.kind() == io::ErrorKind::NotFound => Health::Gone,
            // Running out of descriptors here says nothing about the other process.
            _ => Health::Running,
        }
    }

    pub(crate) fn pid(&self, id: ProcessId) -> u32 {
        self.process(id).pid.load(Relaxed)
    }

    pub(crate) fn windows(&self, id: ProcessId) -> &Windows {
        &self.process(id).windows
    }

    pub(crate) fn bell(&self, id: ProcessId) -> &Bell {
        &self.process(id).bell
    }

    /// Makes the ring in which `from` writes to `to`.
    pub(crate) fn offer_ring<H: Copy>(
        &self,
        from: ProcessId,
        to: ProcessId,
    ) -> io::Result<Ring<H>> {
        let ring = Ring::create(&self.ring_path(from, to))?;
        let reader = self.process(to);
        if reader.id.load(SeqCst) == to.0 {
            reader.offers[from.slot()].store(from.0, SeqCst);
            reader.has_offers.store(true, SeqCst);
        }
        Ok(ring)
    }

    /// Opens the rings that have been offered to `to` since it last asked.
    pub(crate) fn accept_rings<H: Copy>(
        &self,
        to: ProcessId,
    ) -> Vec<(ProcessId, io::Result<Ring<H>>)> {
        let reader = self.process(to);
        if !reader.has_offers.load(SeqCst) {
            return Vec::new();
        }
        reader.has_offers.store(false, SeqCst);
        let offers = reader.offers.iter().filter_map(|it| ProcessId::from_raw(it.swap(0, SeqCst)));
        offers.map(|from| (from, Ring::adopt(&self.ring_path(from, to)))).collect()
    }

    pub(super) fn attached(&self) -> impl Iterator<Item = ProcessId> {
        self.shared().processes.iter().filter_map(|it| ProcessId::from_raw(it.id.load(SeqCst)))
    }

    pub(super) fn process(&self, id: ProcessId) -> &Process {
        &self.shared().processes[id.slot()]
    }

    fn ring_path(&self, from: ProcessId, to: ProcessId) -> PathBuf {
        self.dir.join(format!("ring-{}-{}", from.0, to.0))
    }
}

/// The state letter and start time of a process.
fn read_stat(pid: u32) -> io::Result<(char, u64)> {
    let stat = std::fs::read(format!("/proc/{pid}/stat"))?;
    let stat = String::from_utf8_lossy(&stat);
    let parse = || {
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        Some((fields.next()?.chars().next()?, fields.nth(18)?.parse().ok()?))
    };
    parse().ok_or_else(|| io::Error::other(format!("cannot read /proc/{pid}/stat")))
}
