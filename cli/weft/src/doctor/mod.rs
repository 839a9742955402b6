//! `weft doctor`: whether NCCL would use Weft here, and all that stands in the way.
//!
//! This process loads no library. Each [`probe`] does that in a child, which may crash or hang. The
//! [`checks`] turn what the probes found into a [`Report`]. The plugin's `init` stops at its first
//! obstacle, so libfabric and the GPUs are also probed apart from it.

mod case;
mod checks;
mod probe;
mod report;
mod tree;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use weft_topology::Host;
use weft_tuner::Nccl;

use self::case::Case;
pub use self::case::Options;
use self::probe::Prober;
pub use self::probe::{Arguments as ProbeArguments, COMMAND as PROBE_COMMAND, serve};
use self::report::Report;
use crate::selection::{Environment, Release};

pub fn run(options: &Options) -> Result<ExitCode> {
    let patience = Duration::from_secs(options.timeout.into());
    let prober = Prober { environment: &Environment::default(), unset: Vec::new(), patience };
    let found = checks::find_nccl(options, &prober);
    let nccl = found.release().map_or(Nccl::Unknown, Nccl::Known);
    let release = nccl.release().unwrap_or(Release::NEWEST);
    let environment = Environment::read(release);
    let settings = environment.settings().settings;
    let host = Host::scan(&settings.sysfs_root);
    let report =
        examine(&Case { options, nccl, release, environment, settings, host }, &found, patience);

    let mut text = anstream::AutoStream::new(Vec::new(), anstream::stdout().current_choice());
    if options.json {
        writeln!(text, "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        write!(text, "{report}")?;
    }
    crate::output::print(&text.into_inner())?;
    Ok(if report.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn examine(case: &Case<'_>, nccl: &checks::FoundNccl, patience: Duration) -> Report {
    let mut report = Report::new(case);
    let fatal = checks::variables(case, &mut report);
    let mut prober = Prober { environment: &case.environment, unset: fatal, patience };

    // The probes run one at a time, since each may make a CUDA context, and a GPU may allow only
    // one process.
    let plugin = checks::plugin(case, &prober, &mut report);
    checks::nccl(case, nccl, &mut report);
    let (fabric, gpus) = (checks::probe_fabric(case, &mut prober, &mut report), prober.gpus());
    let network = plugin.as_ref().map(|plugin| prober.network(plugin));

    checks::gpus(case, &gpus, &mut report);
    let layout = checks::fabric(case, &fabric, &gpus.found, &mut report);
    checks::memlock(case, &fabric.found, &mut report);
    checks::network(case, network.as_ref(), &mut report);
    let working = network.map(|network| network.found).filter(probe::Network::works);
    checks::gin(case, working.as_ref(), &gpus.found, &mut report);
    checks::gda(case, &prober, plugin.as_ref(), &mut report);
    report.set_tree(tree::devices(case, working.as_ref(), layout.as_ref(), &fabric.found));
    report.gpus = tree::gpus(case, &gpus.found);
    checks::gpudirect(case, layout.as_ref(), &gpus.found, &mut report);
    checks::loopback(case, &prober, plugin.as_ref().filter(|_| working.is_some()), &mut report);
    report.conclude(working.is_some());
    report
}
