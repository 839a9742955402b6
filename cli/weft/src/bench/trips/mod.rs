//! `weft bench trips`: what a message asks of the NICs and of the wire, on the emulated device.

mod case;
mod drive;
pub mod report;

use anyhow::{Context, Result, anyhow};

use super::common::{Common, print};
use super::lineup::{Entrant, Lineup};
use super::pipes::Setup;
use super::plan::Place;
use super::simulator;
use crate::child::{self, Child};
use crate::size::Size;
use case::Case;
pub use case::{Costs, Figures};
use report::Report;

// Plugins post receives and return credits in batches, which too few messages would hit or miss.
#[derive(clap::Args)]
#[command(mut_arg("rounds", |arg| arg.default_value("64").help("Messages to count in each case")))]
pub struct Options {
    /// Sizes of message [default: each power of two from 8 to 8M]
    #[arg(long, value_delimiter = ',', num_args = 1..)]
    sizes: Vec<Size>,
    /// Where the buffers are
    #[arg(long, value_delimiter = ',', num_args = 1.., default_value = "host,gpu")]
    buffers: Vec<Place>,
    #[command(flatten)]
    lineup: Lineup,
    #[command(flatten)]
    common: Common,
    /// Be the process that loads a plugin
    #[arg(long, hide = true)]
    child: bool,
}

pub fn run(options: &Options) -> Result<()> {
    if options.child {
        return child::serve(drive::run);
    }
    let profile = simulator::profile().filter(|_| simulator::is_device());
    let profile =
        profile.context("this needs the emulated device: run it under `scripts/on-device`")?;
    let sizes = match options.sizes.is_empty() {
        true => (3..=23).map(|power| Size(1 << power)).collect(),
        false => options.sizes.clone(),
    };
    let cases = options
        .buffers
        .iter()
        .flat_map(|&place| sizes.iter().map(move |&size| Case { place, size }));
    let (cases, entrants): (Vec<_>, _) =
        (cases.collect(), options.lineup.entrants(&options.common)?);
    let mut columns = Vec::new();
    for entrant in &entrants {
        columns.push(options.count(entrant, &sizes, &cases).with_context(|| entrant.name.clone())?);
    }
    let report = Report::new(profile, options.common.rounds, entrants, &cases, columns);
    print(&report, options.common.json)
}

impl Options {
    fn count(&self, entrant: &Entrant, sizes: &[Size], cases: &[Case]) -> Result<Vec<Figures>> {
        let (common, patience) = (&self.common, self.common.patience());
        let setup = Setup {
            plugin: entrant.path.clone(),
            device: common.device,
            places: self.buffers.clone(),
            sizes: sizes.into(),
        };
        let mut command = child::command(["bench", "trips", "--child"])?;
        command.env("EFA_SIM_FAST", "1").envs(&entrant.env);
        let mut child = Child::spawn(command)?;
        let figures = (child.ask(&(setup, common.rounds), patience))
            .and_then(|()| cases.iter().map(|case| child.ask(case, patience)).collect())
            .map_err(|error| anyhow!(child.explain(&error)))?;
        common.show_log(&entrant.name, &child);
        Ok(figures)
    }
}
