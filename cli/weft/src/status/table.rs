//! The form for people.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use indicatif::{BinaryBytes, DecimalBytes};
use weft_status::{Awaited, GdaComm, Kind, Port, PortState, Snapshot, Traffic};

use super::findings::Finding;
use super::process::Process;
use super::summary::{self, RailKey, Text};

/// The most peers, stalls and findings that are listed.
const LISTED: usize = 8;
/// An older snapshot is said to be old.
const FRESH_MS: u64 = 1000;
/// A heading that starts with `>` is of a column of numbers.
const TRAFFIC: [&str; 6] = [">SENT", ">RECEIVED", ">MSGS OUT", ">MSGS IN", ">RETRIES", ">ERRORS"];

pub fn rate(bytes_per_second: u64) -> String {
    format!("{}/s", DecimalBytes(bytes_per_second))
}

pub fn seconds(milliseconds: u64) -> String {
    format!("{:.1} s", milliseconds as f64 / 1e3)
}

pub fn count(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

/// The last two different snapshots of each process, from which come its rates.
#[derive(Default)]
pub struct History(BTreeMap<u32, (Option<Snapshot>, Snapshot)>);

impl History {
    pub fn add(&mut self, processes: &[Process]) {
        let mut known = std::mem::take(&mut self.0);
        for Process { pid, snapshot, .. } in processes {
            let pair = match known.remove(pid) {
                Some(pair) if pair.1.taken_unix_us == snapshot.taken_unix_us => pair,
                pair => (pair.map(|(_, last)| last), snapshot.clone()),
            };
            self.0.insert(*pid, pair);
        }
    }

    /// The bytes a second that a rail has sent and received. A port that has closed does not count.
    fn rates(&self, pid: u32, (device, rail): RailKey) -> Option<[u64; 2]> {
        let (earlier, later) = self.0.get(&pid)?;
        let earlier = earlier.as_ref()?;
        let micros = later.taken_unix_us.checked_sub(earlier.taken_unix_us)?;
        let counts = |port: &Port| Some(port.rails.get(rail)?.traffic.counts());
        let mut moved = [0; 2];
        for port in later.ports.iter().filter(|port| port.device == device) {
            let before = earlier.ports.iter().find(|it| it.id == port.id);
            if let (Some(then), Some(now)) = (before.map_or(Some([0; 6]), counts), counts(port)) {
                moved = [0, 1].map(|way| moved[way] + now[way].saturating_sub(then[way]));
            }
        }
        Some(moved.map(|bytes| (bytes as f64 * 1e6 / micros as f64) as u64))
    }
}

pub struct Tables<'a> {
    pub processes: &'a [Process],
    pub findings: &'a [Finding],
    pub history: &'a History,
}

impl fmt::Display for Tables<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.processes.is_empty() {
            return writeln!(f, "Found no process with a communicator open on Weft.");
        }
        for process in self.processes {
            heading(f, process)?;
            self.rails(f, process)?;
            peers(f, &process.snapshot.ports)?;
            stalls(f, &process.snapshot.ports)?;
            gda(f, &process.snapshot.gda)?;
            writeln!(f)?;
        }
        if self.findings.is_empty() {
            return writeln!(f, "Found no slow or failed rail, and no stalled request.");
        }
        for finding in self.findings.iter().take(LISTED) {
            writeln!(f, "! {}", finding.text)?;
        }
        rest(f, self.findings.len())
    }
}

impl Tables<'_> {
    fn rails(&self, f: &mut fmt::Formatter<'_>, process: &Process) -> fmt::Result {
        let rails = summary::rails(&process.snapshot.ports);
        let mut headings =
            [&["DEVICE", ">RAIL", "NIC", "STATE"][..], &TRAFFIC, &[">SPEED"]].concat();
        if rails.keys().any(|&key| self.history.rates(process.pid, key).is_some()) {
            headings.extend([">SENDING", ">RECEIVING"]);
        }
        let rows = rails.iter().map(|(&key, rail)| {
            let (device, nic) = (Text(key.0).to_string(), Text(rail.nic).to_string());
            let mut row = vec![device, key.1.to_string(), nic, rail.state().to_string()];
            row.extend(cells(rail.traffic));
            row.push(rail.speed().map_or("-".to_owned(), rate));
            row.extend(self.history.rates(process.pid, key).into_iter().flatten().map(rate));
            row
        });
        table(f, &headings, rows)
    }
}

fn heading(f: &mut fmt::Formatter<'_>, process: &Process) -> fmt::Result {
    let Process { pid, snapshot, .. } = process;
    write!(f, "{} process {pid} ({}", Text(&snapshot.host), Text(&process.command))?;
    process.rank.map_or(Ok(()), |rank| write!(f, ", rank {rank}"))?;
    if snapshot.own_pid != *pid {
        write!(f, ", process {} to its peers", snapshot.own_pid)?;
    }
    let ports = |is_it: fn(&Port) -> bool| snapshot.ports.iter().filter(|it| is_it(it)).count();
    write!(f, "): {}", count(snapshot.ports.len() as u64, "port", "ports"))?;
    for (what, number) in [
        ("for GIN", ports(|port| port.kind == Kind::Gin)),
        ("failed", ports(|port| port.state == PortState::Failed)),
        ("too busy to read", ports(|port| port.state == PortState::Busy)),
    ] {
        if number > 0 {
            write!(f, ", {number} {what}")?;
        }
    }
    if process.stopped {
        write!(f, "; stopped")?;
    }
    if process.stopped || process.age_ms > FRESH_MS {
        write!(f, "; as it was {} ago", seconds(process.age_ms))?;
    }
    writeln!(f)
}

/// Those with trouble come first, and then the busiest.
fn peers(f: &mut fmt::Formatter<'_>, ports: &[Port]) -> fmt::Result {
    let mut peers = Vec::from_iter(summary::peers(ports));
    peers.sort_by_key(|(_, it)| {
        Reverse((it.errors + it.retries, it.sent_bytes + it.received_bytes))
    });
    let rows = peers.iter().take(LISTED);
    let rows = rows.map(|(peer, traffic)| [&[peer.to_string()][..], &cells(*traffic)].concat());
    table(f, &[&["PEER"][..], &TRAFFIC].concat(), rows)?;
    rest(f, peers.len())
}

fn stalls(f: &mut fmt::Formatter<'_>, ports: &[Port]) -> fmt::Result {
    let mut stalls = Vec::from_iter(summary::stalls(ports));
    stalls.sort_by_key(|(_, sum)| Reverse(sum.age_ms));
    let rows = stalls.iter().take(LISTED).map(|((peer, direction, awaits), sum)| {
        vec![
            peer.to_string(),
            direction.to_string(),
            explain(*awaits).to_owned(),
            sum.requests.to_string(),
            BinaryBytes(sum.bytes).to_string(),
            seconds(sum.age_ms),
        ]
    });
    table(f, &["STALLED ON", "DIRECTION", "WAITING FOR", ">REQUESTS", ">SIZE", ">AGE"], rows)?;
    rest(f, stalls.len())
}

fn gda(f: &mut fmt::Formatter<'_>, comms: &[GdaComm]) -> fmt::Result {
    let rows = comms.iter().map(|comm| {
        let state = if comm.failure.is_some() { "failed" } else { "up" };
        let counts = [comm.rank, comm.ranks, comm.contexts, comm.queue_pairs].map(u64::from);
        let counts = counts.into_iter().chain([comm.errors]).map(|count| count.to_string());
        [Text(&comm.device).to_string(), state.to_owned()].into_iter().chain(counts).collect()
    });
    let headings =
        ["GPU-DRIVEN GIN ON", "STATE", ">RANK", ">RANKS", ">CONTEXTS", ">QUEUE PAIRS", ">ERRORS"];
    table(f, &headings, rows)
}

fn explain(awaits: Awaited) -> &'static str {
    match awaits {
        Awaited::Connect => "it to connect",
        Awaited::Grant => "it to post a receive",
        Awaited::Data => "it to send",
        Awaited::Acknowledgement => "it to acknowledge",
        Awaited::Window => "it to register a window",
        Awaited::Nic => "our NIC",
        Awaited::Flush => "our NIC to flush",
    }
}

fn cells(traffic: Traffic) -> [String; 6] {
    let mut cells = traffic.counts().map(|count| count.to_string());
    cells[0] = BinaryBytes(traffic.sent_bytes).to_string();
    cells[1] = BinaryBytes(traffic.received_bytes).to_string();
    cells
}

fn rest(f: &mut fmt::Formatter<'_>, all: usize) -> fmt::Result {
    match all.saturating_sub(LISTED) {
        0 => Ok(()),
        more => writeln!(f, "  and {more} more, which --json lists"),
    }
}

/// With no rows, it writes nothing.
fn table(
    f: &mut fmt::Formatter<'_>,
    headings: &[&str],
    rows: impl Iterator<Item = Vec<String>>,
) -> fmt::Result {
    let top = headings.iter().map(|heading| heading.trim_start_matches('>').to_owned()).collect();
    let rows: Vec<Vec<String>> = [top].into_iter().chain(rows).collect();
    for row in rows.iter().filter(|_| rows.len() > 1) {
        for (column, cell) in row.iter().enumerate() {
            let width = rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
            match headings[column].starts_with('>') {
                true => write!(f, "  {cell:>width$}")?,
                false => write!(f, "  {cell:width$}")?,
            }
        }
        writeln!(f)?;
    }
    Ok(())
}
