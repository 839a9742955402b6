//! `weft bench targets`: runs the other benchmarks on the test rigs of a checkout, and sets each
//! figure against its target. `scripts/bench` builds what it needs, and starts it.

mod counts;
mod line;
mod plot;
mod runner;
mod sections;
mod times;

use std::fmt::Write;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, value_parser};

use super::lineup::Lineup;
use line::Line;
use runner::Runner;
use sections::{Results, Section, Setup};

const NOTES: &str = "\
On the real provider, GPU buffers and the peers need a libfabric that is built with CUDA, named in
WEFT_LIBFABRIC. The command fails if a contestant that can run does not. A missed target is no failure.";

#[derive(clap::Args)]
#[command(args_override_self = true, after_help = NOTES)]
pub struct Options {
    /// The sections to run [default: all]
    #[arg(value_name = "SECTION")]
    sections: Vec<Section>,
    /// The plugin under test [default: the Weft that came with this program]
    #[arg(long, value_name = "PATH")]
    plugin: Option<PathBuf>,
    #[command(flatten)]
    lineup: Lineup,
    /// Timed rounds, in place of each section's own number
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    /// NCCL's library, for the nccl and footprint sections
    #[arg(long, value_name = "LIB")]
    nccl: Option<PathBuf>,
    /// The folder for the tables, the JSON, the plots and callgrind's profiles
    #[arg(long, value_name = "DIR", default_value = "target/bench")]
    out: PathBuf,
    /// The folder that holds the rigs' scripts: on-sim, on-device and with-peer
    #[arg(long, value_name = "DIR", default_value = "scripts")]
    scripts: PathBuf,
}

pub fn run(options: &Options) -> Result<()> {
    let setup = options.set_up()?;
    let mut results = Results::default();
    if setup.entrants.len() == 1 {
        results.skipped.push("the targets against another plugin: name one with PEER=PATH".into());
    }
    for section in Section::value_variants() {
        if options.sections.is_empty() || options.sections.contains(section) {
            section.run(&setup, &mut results)?;
        }
    }
    results.sheets.retain(|sheet| !sheet.lines.is_empty());

    let tables = summarise(&results)?;
    for (name, text) in [("targets.txt", &tables), ("targets.svg", &plot::draw(&results.sheets)?)] {
        let path = options.out.join(name);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
    }
    crate::print(tables.as_bytes())?;
    eprintln!("==> the tables, the JSON and the plots are in {}", options.out.display());
    ensure!(results.failed.is_empty(), "these failed: {}", results.failed.join(", "));
    Ok(())
}

impl Options {
    fn set_up(&self) -> Result<Setup> {
        let mut lineup = self.lineup.clone();
        let has_rxm = lineup.repeat_first_peer("rxm", "FI_PROVIDER", "tcp;ofi_rxm");
        let mut entrants = lineup.entrants_with(self.plugin.as_deref(), None)?;
        let rxm = entrants.pop_if(|_| has_rxm);
        let runner = Runner::new(&self.scripts, &self.out)?;
        let libfabric = runner.libfabric().context("cannot run with-peer")?;
        Ok(Setup { runner, entrants, rxm, rounds: self.rounds, nccl: self.nccl.clone(), libfabric })
    }
}

/// Every table, and then the count of the verdicts and what did not run.
fn summarise(Results { sheets, skipped, unable, .. }: &Results) -> Result<String> {
    let mut text = String::new();
    sheets.iter().try_for_each(|sheet| writeln!(text, "{sheet}"))?;
    let verdicts = || sheets.iter().flat_map(|sheet| &sheet.lines).filter_map(Line::is_met);
    let [met, missed] = [true, false].map(|verdict| verdicts().filter(|&it| it == verdict).count());
    writeln!(text, "Targets: {met} met, {missed} missed")?;
    unable.iter().try_for_each(|what| writeln!(text, "Could not run {what}"))?;
    skipped.iter().try_for_each(|what| writeln!(text, "Skipped {what}"))?;
    Ok(text)
}
