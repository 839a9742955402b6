//! Prints a survey as tables, for people to read.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};
use indicatif::{BinaryBytes, HumanDuration};
use weft_status::{Awaited, GdaComm, Kind, Port, PortState, Snapshot, Traffic, unix_us};

use super::findings::{self, Finding};
use super::summary::{self, RailKey};
use super::survey::{Scope, Survey};
use super::text::{NAMED, name, rate, seconds};
use crate::text::{counted, excerpt, nic_name};

/// The most peers, stalls, findings of one kind and processes of many hosts that are listed.
const LISTED: usize = 8;
/// A snapshot that is older than this is shown with its age.
const FRESH_MS: u64 = 1000;
/// The headings of the traffic columns. A heading that starts with `>` marks a column that is
/// aligned to the right.
const TRAFFIC: [&str; 6] = [">SENT", ">RECEIVED", ">MSGS OUT", ">MSGS IN", ">RETRIES", ">ERRORS"];

/// The last two different snapshots of each process, from which come its rates.
#[derive(Default)]
pub struct History(BTreeMap<u32, (Option<Snapshot>, Snapshot)>);

impl History {
    pub fn add(&mut self, processes: &[Snapshot]) {
        let mut known = std::mem::take(&mut self.0);
        for snapshot in processes {
            let pair = match known.remove(&snapshot.pid) {
                Some(pair) if pair.1.taken_unix_us == snapshot.taken_unix_us => pair,
                pair => (pair.map(|(_, last)| last), snapshot.clone()),
            };
            self.0.insert(snapshot.pid, pair);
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
    pub survey: &'a Survey,
    pub scope: Scope,
    pub findings: &'a [Finding],
    pub history: &'a History,
}

impl fmt::Display for Tables<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let processes = &self.survey.processes;
        for process in self.shown() {
            heading(f, process)?;
            self.rails(f, process)?;
            peers(f, &process.ports)?;
            stalls(f, &process.ports)?;
            gda(f, &process.gda)?;
            writeln!(f)?;
        }
        if processes.is_empty() {
            writeln!(f, "Found no process with a communicator open on Weft that could be read.")?;
        } else if self.scope == Scope::Job {
            let hosts = BTreeSet::from_iter(processes.iter().map(|process| &process.host)).len();
            let read = counted(processes.len(), "process");
            writeln!(f, "Read {read} on {}.", counted(hosts, "host"))?;
        }
        for alike in self.findings.chunk_by(|a, b| a.kind == b.kind) {
            let listed = if alike[0].is_effect { NAMED } else { LISTED };
            alike.iter().take(listed).try_for_each(|it| writeln!(f, "! {}", it.text))?;
            rest(f, alike.len(), listed)?;
        }
        if processes.is_empty() || !self.findings.is_empty() {
            return Ok(());
        }
        match findings::unseen_ranks(self.survey) {
            None => writeln!(
                f,
                "Found no slow or failed rail, and no stalled request. Waits over NVLink or in NCCL's bootstrap, as in a split, cannot be seen."
            ),
            Some(unseen) => writeln!(
                f,
                "Found nothing wrong here, but did not see {unseen} of the job; --all-hosts reads all."
            ),
        }
    }
}

impl Tables<'_> {
    /// The processes that get tables. In a large job, those are only the ones that the first
    /// findings name.
    fn shown(&self) -> impl Iterator<Item = &Snapshot> {
        let shows_all = self.scope == Scope::Host || self.survey.processes.len() <= LISTED;
        self.survey.processes.iter().filter(move |process| {
            let is_about = |it: &Finding| {
                it.host.as_ref() == Some(&process.host) && it.pid == Some(process.own_pid)
            };
            shows_all || self.findings.iter().take(NAMED).any(is_about)
        })
    }

    fn rails(&self, f: &mut fmt::Formatter<'_>, process: &Snapshot) -> fmt::Result {
        let rails = summary::rails(&process.ports);
        let mut headings =
            [&["DEVICE", ">RAIL", "NIC", "STATE"][..], &TRAFFIC, &[">SPEED"]].concat();
        if rails.keys().any(|&key| self.history.rates(process.pid, key).is_some()) {
            headings.extend([">SENDING", ">RECEIVING"]);
        }
        let rows = rails.iter().map(|(&key, rail)| {
            let (device, nic) = (excerpt(key.0), excerpt(nic_name(rail.nic)));
            let mut row = vec![device, key.1.to_string(), nic, rail.state().to_string()];
            row.extend(cells(rail.traffic));
            row.push(rail.speed().map_or("-".to_owned(), rate));
            row.extend(self.history.rates(process.pid, key).into_iter().flatten().map(rate));
            row
        });
        table(f, &headings, rows)
    }
}

fn heading(f: &mut fmt::Formatter<'_>, process: &Snapshot) -> fmt::Result {
    let pid = process.pid;
    write!(f, "{} process {pid} ({}", excerpt(&process.host), excerpt(&process.command))?;
    process.rank.map_or(Ok(()), |rank| write!(f, ", rank {rank}"))?;
    if process.own_pid != pid {
        write!(f, ", process {} to its peers", process.own_pid)?;
    }
    let ports = |is_it: fn(&Port) -> bool| process.ports.iter().filter(|it| is_it(it)).count();
    write!(f, "): {}", counted(process.ports.len(), "port"))?;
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
    if let Some(occasion) = process.saved_on {
        let age = Duration::from_micros(unix_us().saturating_sub(process.taken_unix_us));
        write!(f, "; saved on {occasion}, {} ago", HumanDuration(age))?;
    } else if process.stopped || process.age_ms > FRESH_MS {
        write!(f, "; as it was {} ago", seconds(process.age_ms))?;
    }
    writeln!(f)
}

/// Lists the peers. Those with errors or retries come first, and then the busiest.
fn peers(f: &mut fmt::Formatter<'_>, ports: &[Port]) -> fmt::Result {
    let mut peers = Vec::from_iter(summary::peers(ports));
    peers.sort_by_key(|(_, it)| {
        Reverse((
            it.errors.saturating_add(it.retries),
            it.sent_bytes.saturating_add(it.received_bytes),
        ))
    });
    let rows = peers.iter().take(LISTED);
    let rows = rows.map(|(peer, traffic)| [&[name(peer)][..], &cells(*traffic)].concat());
    table(f, &[&["PEER"][..], &TRAFFIC].concat(), rows)?;
    rest(f, peers.len(), LISTED)
}

fn stalls(f: &mut fmt::Formatter<'_>, ports: &[Port]) -> fmt::Result {
    let mut stalls =
        Vec::from_iter(summary::stalls(ports, |it| (it.communicator, it.direction, it.awaits)));
    stalls.sort_by_key(|(_, sum)| Reverse(sum.age_ms));
    let rows =
        stalls.iter().take(LISTED).map(|((peer, (communicator, direction, awaits)), sum)| {
            vec![
                name(peer),
                communicator.map_or("-".to_owned(), |id| id.to_string()),
                direction.to_string(),
                explain(*awaits).to_owned(),
                sum.requests.to_string(),
                BinaryBytes(sum.bytes).to_string(),
                seconds(sum.age_ms),
            ]
        });
    table(
        f,
        &["STALLED ON", "COMMUNICATOR", "DIRECTION", "WAITING FOR", ">REQUESTS", ">SIZE", ">AGE"],
        rows,
    )?;
    rest(f, stalls.len(), LISTED)
}

fn gda(f: &mut fmt::Formatter<'_>, comms: &[GdaComm]) -> fmt::Result {
    let rows = comms.iter().map(|comm| {
        let state = if comm.failure.is_some() { "failed" } else { "up" };
        let counts = [comm.rank, comm.ranks, comm.contexts, comm.queue_pairs].map(u64::from);
        let counts = counts.into_iter().chain([comm.errors]).map(|count| count.to_string());
        [excerpt(&comm.device), state.to_owned()].into_iter().chain(counts).collect()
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

fn rest(f: &mut fmt::Formatter<'_>, all: usize, listed: usize) -> fmt::Result {
    match all.saturating_sub(listed) {
        0 => Ok(()),
        more => writeln!(f, "  and {more} more, which --json lists"),
    }
}

/// Writes a table, or nothing if there are no rows.
fn table(
    f: &mut fmt::Formatter<'_>,
    headings: &[&str],
    rows: impl Iterator<Item = Vec<String>>,
) -> fmt::Result {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    if table.is_empty() {
        return Ok(());
    }
    table.set_header(headings.iter().map(|heading| heading.trim_start_matches('>')));
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((2, 0));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    writeln!(f, "{}", table.trim_fmt())
}
