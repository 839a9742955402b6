//! The host's counters. They keep what a process has added to them after that process has ended.

use std::collections::BTreeMap;

use weft_status::{Snapshot, Traffic};

use crate::status::metrics::{Labels, Metrics};
use crate::text::nic_name;

/// The most NICs that get their own label. The names come from the jobs, so they need a limit. No
/// instance type has more than half as many NICs.
const MOST_NICS: usize = 64;
/// The label that all further NICs share.
const OTHER: &str = "other";

/// The name and the help text of each counter, in the order of [`counts`].
const COUNTERS: [(&str, &str); 4] = [
    ("nic_sent_bytes_total", "Bytes of the applications' that Weft has sent through the NIC"),
    (
        "nic_received_bytes_total",
        "Bytes of the applications' that Weft has received through the NIC",
    ),
    ("nic_retries_total", "Packets and stripes that Weft has sent again"),
    ("nic_errors_total", "Packets, stripes and probes of Weft's that have failed"),
];

type Counts = [u64; COUNTERS.len()];

fn counts(traffic: &Traffic) -> Counts {
    [traffic.sent_bytes, traffic.received_bytes, traffic.retries, traffic.errors]
}

#[derive(Default)]
struct Sums {
    nics: BTreeMap<String, Counts>,
    errors: u64,
}

pub struct Totals {
    started_unix_us: u64,
    host: Sums,
    /// For each process id: when that process started, and how much of its traffic has been
    /// counted.
    counted: BTreeMap<u32, (u64, Sums)>,
}

/// Raises what has been `counted` to `now`, and adds the difference to `total`.
fn advance(total: &mut u64, counted: &mut u64, now: u64) {
    *total = total.saturating_add(now.saturating_sub(*counted));
    *counted = now.max(*counted);
}

impl Totals {
    pub fn since(started_unix_us: u64) -> Self {
        Self { started_unix_us, host: Sums::default(), counted: BTreeMap::new() }
    }

    /// Gives `nic` series of its own, if there is room. Returns its label.
    pub fn admit<'a>(&mut self, nic: &'a str) -> &'a str {
        let has_room = self.host.nics.len() < MOST_NICS;
        let label = if has_room { nic_name(nic) } else { self.label(nic) };
        self.host.nics.entry(label.to_owned()).or_default();
        label
    }

    pub fn label<'a>(&self, nic: &'a str) -> &'a str {
        if self.host.nics.contains_key(nic_name(nic)) { nic_name(nic) } else { OTHER }
    }

    pub fn labels(&self) -> impl Iterator<Item = &str> {
        self.host.nics.keys().map(String::as_str)
    }

    /// Counts what the process `pid` has done since its last snapshot.
    pub fn add(&mut self, pid: u32, process: &Snapshot) {
        let mut now = Sums { errors: process.errors, ..Sums::default() };
        for rail in &process.nics {
            let sums = now.nics.entry(self.admit(&rail.nic).to_owned()).or_default();
            sums.iter_mut()
                .zip(counts(&rail.traffic))
                .for_each(|(it, more)| *it = it.saturating_add(more));
        }
        let started = process.started_unix_us;
        let mut counted = match self.counted.remove(&pid).filter(|known| known.0 == started) {
            Some((_, counted)) => counted,
            // Counting starts now for a process that is older than the exporter. Its earlier
            // traffic would look like a burst, and its earlier errors like new ones.
            None if started < self.started_unix_us => {
                self.counted.insert(pid, (started, now));
                return;
            }
            None => Sums::default(),
        };
        advance(&mut self.host.errors, &mut counted.errors, now.errors);
        for (nic, now) in now.nics {
            let totals = self.host.nics.entry(nic.clone()).or_default();
            let pairs = totals.iter_mut().zip(counted.nics.entry(nic).or_default());
            pairs.zip(now).for_each(|((total, counted), now)| advance(total, counted, now));
        }
        self.counted.insert(pid, (started, counted));
    }

    /// Forgets the processes that have ended. One that has only closed its communicators must be
    /// kept, since it may open new ones and report its old counts again.
    pub fn forget(&mut self, is_gone: impl Fn(u32) -> bool) {
        self.counted.retain(|&pid, _| !is_gone(pid));
    }

    pub fn export(&self, metrics: &mut Metrics) {
        let help = "Errors that Weft has returned to NCCL";
        metrics.add("host_errors_total", help, &Labels::default(), self.host.errors as f64);
        for (nic, counts) in &self.host.nics {
            for ((name, help), &count) in COUNTERS.iter().zip(counts) {
                metrics.add(name, help, &Labels::of("nic", nic), count as f64);
            }
        }
    }
}
