//! `weft check`: finds the bad hosts, NICs and paths of a cluster.
//!
//! One process runs on each host, and does what rank 0 [orders](order). Each [surveys](survey) its
//! host with the doctor. Then hosts meet in pairs, for a few [rounds], and their [workers](worker)
//! move checked data from NIC to NIC. What the [evidence] leaves in doubt is [planned](plan) into
//! the next round, and at the end it becomes [findings].
//!
//! The NICs are driven through libfabric and not through the plugin, whose striping and failover
//! exist to hide the very faults that are looked for.

mod evidence;
mod findings;
mod heat_map;
mod host;
mod order;
mod plan;
mod report;
mod rounds;
mod survey;
#[cfg(test)]
mod tests;
mod worker;

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};

use self::host::Host;
use self::order::Order;
use self::report::Report;
pub use self::worker::{COMMAND as WORKER_COMMAND, run as run_worker};
use crate::cluster::{self, Cluster, LeaderLost, Place};
use crate::share::Share;

/// A host has this many times `--timeout` to answer one order. Its own steps have shorter limits,
/// and a host that dies is noticed at once, so this only ends the wait for a host that is frozen.
const TIMEOUTS_PER_ORDER: u32 = 20;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    meeting: cluster::Options,
    #[command(flatten)]
    survey: survey::Options,
    /// Call a NIC slow if it reaches less than this share of the typical rate in this cluster
    #[arg(long, value_name = "SHARE", default_value = "70%")]
    min_share: Share,
    /// Fail if the typical NIC reaches less than this share of its line rate
    #[arg(long, value_name = "SHARE", default_value = "0")]
    min_line_share: Share,
    /// How long to wait for a host to arrive, or for a library to make progress. A link gets a
    /// quarter of this
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// Draw the speed of each NIC of each host: in the terminal, or as SVG if a file is given
    #[arg(long, value_name = "FILE")]
    heat_map: Option<Option<PathBuf>>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let place = Place::find(&options.meeting)?;
    if !place.is_launched {
        eprintln!(
            "weft: start one `weft check` on each host, with srun, mpirun or torchrun, or with RANK \
             and WORLD_SIZE set; `weft doctor` checks one host alone"
        );
        return Ok(ExitCode::from(2));
    }
    let (rank, size) = (place.rank, place.size);
    let is_ok = match take_part(place, options) {
        // Rank 0 is lost, so rank 1 gives the verdict in its place.
        Err(error) if rank == 1 && error.is::<LeaderLost>() => {
            let cause = format!("{error:#}");
            present(&Report::without_leader(error.downcast()?, &cause, size), options)?;
            false
        }
        outcome => outcome?,
    };
    Ok(if is_ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns whether the cluster is free of faults.
fn take_part(place: Place, options: &Options) -> Result<bool> {
    let timeout = Duration::from_secs(options.timeout.into());
    let mut host = Host::new(&options.survey, place.rank, timeout);
    if place.rank == 0 && place.size > 1 {
        eprintln!("Waiting for {} hosts", place.size);
    }
    let mut cluster = Cluster::meet(place, &options.meeting, "check", timeout)?;
    cluster.patience = TIMEOUTS_PER_ORDER * timeout;
    if !cluster.is_leader() {
        loop {
            match cluster.scatter(None)? {
                Order::Finish { is_ok } => return Ok(is_ok),
                order => cluster.gather(host.obey(&order))?,
            };
        }
    }

    let (members, evidence) = rounds::lead(&mut cluster, &mut host, options.min_share)?;
    let findings = findings::all(&members, &evidence, options.min_line_share);
    let report = Report::new(&members, &evidence, findings);
    // A launcher may end all ranks when one fails, so the others may exit only after the verdict
    // has been printed.
    let presented = present(&report, options);
    cluster.broadcast(Some(Order::Finish { is_ok: report.ok }))?;
    presented.map(|()| report.ok)
}

fn present(report: &Report, options: &Options) -> Result<()> {
    let mut text = anstream::AutoStream::new(Vec::new(), anstream::stdout().current_choice());
    match (&options.heat_map, options.json) {
        (Some(None), true) => anstream::eprintln!("{}", heat_map::Terminal(report)),
        (Some(None), false) => writeln!(text, "{}", heat_map::Terminal(report))?,
        _ => {}
    }
    match options.json {
        true => writeln!(text, "{}", serde_json::to_string_pretty(report)?)?,
        false => write!(text, "{report}")?,
    }
    crate::output::print(&text.into_inner())?;
    if let Some(Some(path)) = &options.heat_map {
        let written = fs::write(path, heat_map::svg(report)?);
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
