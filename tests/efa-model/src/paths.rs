//! What the fault script has done to the NICs and to the paths between them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use crate::config::Config;
use crate::fault::{Fault, NicFault, Peer, Stray};
use crate::ledger::Ledger;
use crate::nic::NicId;
use crate::scramble::Scrambler;
use crate::script::Script;
use crate::time::Time;

/// How many sends back a replayed stray may reach.
const HISTORY: usize = 1024;

#[derive(Default)]
struct Impairment {
    down: bool,
    down_after: Option<u64>,
    delay: Duration,
    megabytes_per_second: Option<u64>,
    busy_until: Time,
    corrupts_from: Option<usize>,
    strays: Option<Stray>,
    reports_refusals: bool,
    fails_loopback_reads: bool,
}

/// The state of the network as one process sees it. Each process may have faults of its own.
#[derive(Default)]
pub struct Paths {
    script: Script,
    nics: BTreeMap<NicId, Impairment>,
    unreachable: BTreeSet<Peer>,
}

impl Paths {
    /// Applies the faults that have been injected since the last call, and returns whether there
    /// were any.
    pub fn refresh(&mut self, ledger: &Ledger, config: &Config) -> bool {
        let changed = self.script.has_unread(ledger);
        if changed {
            self.script.read(ledger, config).into_iter().for_each(|fault| self.apply(fault));
        }
        changed
    }

    fn apply(&mut self, fault: Fault) {
        match fault {
            Fault::Nic(nic, fault) => {
                let nic = self.nics.entry(nic).or_default();
                match fault {
                    NicFault::Down(None) => nic.down = true,
                    NicFault::Down(count) => nic.down_after = count,
                    NicFault::Up => *nic = Impairment::default(),
                    NicFault::Delay(delay) => nic.delay = delay,
                    NicFault::MegabytesPerSecond(rate) => nic.megabytes_per_second = Some(rate),
                    NicFault::Corrupt(least) => nic.corrupts_from = Some(least),
                    NicFault::Strays(kind) => nic.strays = Some(kind),
                    NicFault::ReportsRefusals => nic.reports_refusals = true,
                    NicFault::FailsLoopbackReads => nic.fails_loopback_reads = true,
                }
            }
            Fault::Peer { peer, reachable: true } => _ = self.unreachable.remove(&peer),
            Fault::Peer { peer, reachable: false } => _ = self.unreachable.insert(peer),
            Fault::Clear => (self.nics, self.unreachable) = Default::default(),
            Fault::Call(_) => {}
        }
    }

    /// Whether no fault is in force.
    pub fn is_intact(&self) -> bool {
        self.nics.is_empty() && self.unreachable.is_empty()
    }

    /// Whether packets pass between two NICs, for the processes `pids` that use them.
    pub fn is_open(&self, ledger: &Ledger, nics: [NicId; 2], pids: [u32; 2]) -> bool {
        let cut_off = |ends: [Peer; 2]| {
            ends[0] != ends[1] && ends.iter().any(|end| self.unreachable.contains(end))
        };
        let is_down = |nic: NicId| {
            let spent = |count| ledger.counters(nic).started() > count;
            self.nics.get(&nic).is_some_and(|it| it.down || it.down_after.is_some_and(spent))
        };
        !(nics.into_iter().any(is_down)
            || cut_off(nics.map(|nic| Peer::Host(nic.host.into())))
            || cut_off(pids.map(Peer::Pid)))
    }

    /// How long slow NICs hold up an operation of `len` bytes that starts now.
    pub fn slowness(&mut self, nics: [NicId; 2], len: usize) -> Duration {
        let ends = self.nics.iter_mut().filter(|(nic, _)| nics.contains(nic));
        let hold = |(_, nic): (_, &mut Impairment)| {
            let Some(rate) = nic.megabytes_per_second else { return nic.delay };
            let now = Time::now();
            let sending = Duration::from_nanos(len as u64 * 1000 / rate);
            nic.busy_until = nic.busy_until.max(now) + sending;
            nic.delay + nic.busy_until.since(now)
        };
        ends.map(hold).max().unwrap_or_default()
    }

    /// Whether `nic` tells a write's target that the write had a bad key.
    pub fn reports_refusals(&self, nic: NicId) -> bool {
        self.nics.get(&nic).is_some_and(|nic| nic.reports_refusals)
    }

    /// Whether `nic` fails the reads that a queue pair makes of itself.
    pub fn fails_loopback_reads(&self, nic: NicId) -> bool {
        self.nics.get(&nic).is_some_and(|nic| nic.fails_loopback_reads)
    }

    /// Which byte of `piece`, if any, `nic` damages. The damaged byte is the middle one of an
    /// operation of `len` bytes, in which the piece starts at `offset`.
    pub fn damaged_byte(
        &self,
        nic: NicId,
        len: usize,
        offset: usize,
        piece: &[u8],
    ) -> Option<usize> {
        self.nics.get(&nic)?.corrupts_from.filter(|&least| len >= least)?;
        (len / 2).checked_sub(offset).filter(|&at| at < piece.len())
    }
}

/// The stray messages that a faulty NIC makes up. `H` is the header of a send.
pub struct Strays<H> {
    /// The latest sends, which the NIC may receive again.
    heard: VecDeque<(H, Vec<u8>)>,
}

impl<H> Default for Strays<H> {
    fn default() -> Self {
        Self { heard: VecDeque::new() }
    }
}

impl<H: Copy> Strays<H> {
    /// The message that `nic` receives along with this send, if a fault gives it one.
    pub fn beside(
        &mut self,
        (header, payload): (H, &[u8]),
        nic: NicId,
        paths: &Paths,
        scrambler: &mut Scrambler,
    ) -> Option<(H, Vec<u8>)> {
        let kind = paths.nics.get(&nic)?.strays.filter(|_| !payload.is_empty())?;
        let choice = scrambler.bits() as usize;
        Some(match kind {
            Stray::Junk => {
                // The first byte is small, as that of a real message is likely to be.
                let noise = (0..choice % 200).map(|_| scrambler.bits() as u8);
                (header, [(choice >> 16) as u8 % 32].into_iter().chain(noise).collect())
            }
            Stray::Truncated => (header, payload[..choice % payload.len()].to_vec()),
            Stray::Replayed => {
                self.heard.truncate(HISTORY - 1);
                self.heard.push_front((header, payload.to_vec()));
                self.heard[choice % self.heard.len()].clone()
            }
        })
    }
}
