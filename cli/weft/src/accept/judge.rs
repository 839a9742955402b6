//! Judges a run. It passes if its values were right, its traffic went over EFA, and its speed was
//! high enough and yet possible.

use std::iter;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::output::{Devices, Output};
use super::runs::{Ended, Plugin, Run, Work};
use crate::selection::NET_NAME;
use crate::share::Share;
use crate::size::Size;

/// One size in dozens is apt to be slow by chance, so a run that falls short of the baseline is
/// repeated along with it, up to this many times in all. The best time at each size counts.
const ATTEMPTS: usize = 3;
/// The factor by which rounding and inexact clocks may raise a figure above line rate.
const SLACK: f64 = 1.05;

/// Carries out `run`. Gives its figures if it passes, and otherwise the reason why it fails.
pub fn judge(run: &Run<'_>, logs: &Path) -> Result<String> {
    let (output, devices) = with_weft(run, logs, 1)?;
    let is_split = match &run.work {
        Work::Sweep { is_split, .. } => *is_split,
        Work::Trial(trial) => return Ok(trial.achievement()),
    };
    let (options, ranks) = (run.setup.options, run.setup.hosts.ranks_per_host);
    let largest = output.figures.last_key_value().context("there is no result")?.1[0];
    let mut figures = vec![format!("bus bandwidth {:.2} GB/s", largest.bus_gbps / 8.0)];

    // Bus bandwidth is what each rank puts on the wire only if a communicator has one rank on each
    // host.
    if is_split || ranks == 1 {
        let in_use = Devices { count: devices.count.min(ranks), ..devices };
        let line_gbps = options.line_rate.map_or(in_use.gbps(), f64::from);
        let (share, least) =
            (Share(largest.bus_gbps * f64::from(ranks) / line_gbps), options.min_line_share);
        let figure = format!("{share} of line rate ({line_gbps} Gb/s a host)");
        ensure!(share >= least, "too slow: {figure}, under {least}");
        figures.push(figure);
    }
    if options.baseline.is_some() {
        figures.push(compare(run, logs, output)?);
    }
    Ok(figures.join(", "))
}

fn compare(run: &Run<'_>, logs: &Path, mut ours: Output) -> Result<String> {
    let (mut theirs, least) = (Output::default(), run.setup.options.min_baseline_share);
    let mut attempt = 1;
    loop {
        let baseline = with_baseline(run, logs, attempt);
        let baseline = baseline.context("the baseline gave nothing to compare with")?;
        baseline.figures.into_iter().for_each(|(size, figures)| theirs.keep_best(size, figures));
        let (share, place) = worst_share(&ours, &theirs)?;
        if share >= least {
            return Ok(format!("at least {share} of the baseline ({place})"));
        }
        ensure!(attempt < ATTEMPTS, "too slow: {share} of the baseline ({place}), under {least}");
        attempt += 1;
        let (again, _) = with_weft(run, logs, attempt)?;
        again.figures.into_iter().for_each(|(size, figures)| ours.keep_best(size, figures));
    }
}

/// Gives Weft's lowest share of the baseline's speed, and the size at which that was measured.
fn worst_share(ours: &Output, theirs: &Output) -> Result<(Share, String)> {
    let are_alike = ours.figures.keys().eq(theirs.figures.keys());
    ensure!(are_alike, "the baseline gave nothing to compare with: its sizes are not the same");
    let mut shares = Vec::new();
    for ((&size, ours), theirs) in ours.figures.iter().zip(theirs.figures.values()).rev() {
        for ((ours, theirs), placement) in ours.iter().zip(theirs).zip(["", ", in place"]) {
            shares.push((theirs.time_us / ours.time_us, size, placement));
        }
    }
    let worst = shares.into_iter().min_by(|one, other| one.0.total_cmp(&other.0));
    let (share, size, placement) = worst.context("there is no result")?;
    Ok((Share(share), format!("at {}{placement}", Size(size as usize))))
}

fn with_weft(run: &Run<'_>, logs: &Path, attempt: usize) -> Result<(Output, Devices)> {
    let output = complete(run, Plugin::Weft, logs, attempt)?;
    let others: Vec<_> = output.networks.iter().filter(|it| *it != NET_NAME).cloned().collect();
    ensure!(others.is_empty(), "not EFA: NCCL used {} in place of Weft", others.join(", "));
    if let Some(provider) = output.providers.iter().find(|provider| *provider != "efa") {
        bail!("not EFA: Weft used the provider {provider}");
    }
    let devices = output.devices.context("not EFA: Weft did not log its provider and devices")?;
    ensure!(devices.gbps() > 0.0, "not EFA: Weft logged no bandwidth");
    if let Some(warning) = &output.failed_rail {
        bail!("a rail failed: {warning}");
    }
    check_possible(run, &output, devices)?;
    Ok((output, devices))
}

/// A figure above what the NICs can carry shows that something else has carried the data.
fn check_possible(run: &Run<'_>, output: &Output, devices: Devices) -> Result<()> {
    let Work::Sweep { is_split, .. } = run.work else { return Ok(()) };
    let (options, ranks) = (run.setup.options, run.setup.hosts.ranks_per_host);
    // A rank may use more devices than the one beside it.
    let line_gbps = options.line_rate.map_or(devices.gbps(), f64::from);
    // In a whole run, NVLink carries a part of the data. But a host's NICs must still take in at
    // least half of a collective's bytes.
    let load = if is_split || ranks == 1 { f64::from(ranks) } else { 0.5 };
    for (&size, figures) in &output.figures {
        let share = Share(figures[0].bus_gbps.max(figures[1].bus_gbps) * load / line_gbps);
        ensure!(
            share.0 <= SLACK,
            "impossible: {} would take {share} of line rate ({line_gbps} Gb/s a host); {}",
            Size(size as usize),
            match is_split {
                true => "check --line-rate, and that this nccl-tests knows NCCL_TESTS_SPLIT_MASK",
                false => "check --line-rate, and that the ranks are on different hosts",
            }
        );
    }
    Ok(())
}

/// Carries out `run` with the baseline plugin. If that plugin does not load, NCCL uses its own
/// networks, which any plugin would beat, so such a run is refused. So is a run with Weft, which
/// can be installed under another plugin's file names.
fn with_baseline(run: &Run<'_>, logs: &Path, attempt: usize) -> Result<Output> {
    let output = complete(run, Plugin::Baseline, logs, attempt)?;
    let is_weft = output.has_weft || output.networks.contains(NET_NAME);
    if let (true, Some(path)) = (is_weft, &run.setup.options.baseline) {
        bail!("{} is Weft itself, or a link to it", path.display());
    }
    let networks = output.networks.iter().filter(|name| ["Socket", "IB"].contains(&name.as_str()));
    let others: Vec<_> =
        networks.chain(output.providers.iter().filter(|it| *it != "efa")).cloned().collect();
    ensure!(others.is_empty(), "not EFA: it used {}", others.join(", "));
    Ok(output)
}

/// Launches the run, and checks that it finished over some network with no wrong value.
fn complete(run: &Run<'_>, plugin: Plugin, logs: &Path, attempt: usize) -> Result<Output> {
    let mut stem = run.name() + if plugin == Plugin::Baseline { "-baseline" } else { "" };
    if attempt > 1 {
        stem += &format!("-{attempt}");
    }
    let Ended { status, stdout, stderr } = run.launch(plugin, &logs.join(stem))?;
    let output = Output::read([&stdout, &stderr])?;

    if let Some(size) = output.wrong_at {
        bail!("wrong values at {size} bytes");
    }
    ensure!(output.has_wrong_values != Some(true), "wrong values");
    if !status.success() {
        let cause = output.error.or(output.first_warning);
        let cause = cause.unwrap_or_else(|| format!("see {}", stderr.display()));
        let how = status.code().map_or(status.to_string(), |code| format!("status {code}"));
        bail!("the launcher ended with {how}: {cause}");
    }
    let has_rows = matches!(run.work, Work::Trial(_)) || !output.figures.is_empty();
    let is_complete = output.has_wrong_values.is_some() && has_rows && !output.has_gaps;
    ensure!(is_complete, "it printed no complete, checked results; see {}", stdout.display());
    if let Some(size) = missing_size(run, &output) {
        bail!("it printed no result for {size}; see {}", stdout.display());
    }
    let is_timed = output.figures.values().flatten().all(|figure| figure.time_us > 0.0);
    ensure!(is_timed, "nccl-tests timed nothing; see {}", stdout.display());
    ensure!(
        !output.networks.is_empty(),
        "not EFA: no channel crossed a network; was nccl-tests built with MPI=1?"
    );
    Ok(output)
}

/// Gives a size of the sweep that has no row. Of output that lacks nccl-tests' heading, only the
/// largest size is asked, by which the speed is judged.
fn missing_size(run: &Run<'_>, output: &Output) -> Option<Size> {
    let Work::Sweep { collective, .. } = run.work else { return None };
    let (options, hosts) = (run.setup.options, &run.setup.hosts);
    let ranks = hosts.names.len() as u64 * u64::from(hosts.ranks_per_host);
    // nccl-tests rounds a size down to whole floats, or to as much as 16 bytes for each rank. So a
    // size below that unit may become 0, and any other keeps more than half of its bytes.
    let unit = if collective == "all_reduce" { 4 } else { 16 * ranks };
    let most = output.lowered_max_bytes.unwrap_or(options.max_bytes as u64);
    let sizes = iter::successors(Some(most.min(options.min_bytes as u64)), |size| {
        size.checked_mul(2).filter(|next| (1..=most).contains(next))
    });
    let mut due = sizes.filter(|&size| size >= unit && (output.has_heading || size > most / 2));
    let missing = due.find(|&size| output.figures.range(size / 2 + 1..=size).next().is_none());
    missing.map(|size| Size(size as usize))
}
