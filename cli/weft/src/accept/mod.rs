//! `weft accept`: judges Weft on EFA instances, with NCCL under load.
//!
//! Each [run](runs) is one launch over all [hosts]: of nccl-tests, or of our own [trials] for what
//! nccl-tests cannot do. Its [output] is kept in files, and then [judged](judge).

mod hosts;
mod inherited;
mod judge;
mod options;
mod output;
mod patterns;
mod runs;
mod trials;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Access, access};

use self::hosts::Hosts;
pub use self::options::Options;
use self::runs::{Plugin, Run, Setup, Work};
pub use self::trials::{Arguments as RankArguments, COMMAND as RANK_COMMAND, run as run_rank};
use crate::locate;
use crate::text::printable;

/// The exit status if nothing could be run. clap uses the same one for a bad command line.
const COULD_NOT_START: u8 = 2;

pub fn run(options: &Options) -> ExitCode {
    match accept(options) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("weft: {}", printable(format!("{error:#}")));
            ExitCode::from(COULD_NOT_START)
        }
    }
}

/// Returns whether every run passed.
fn accept(options: &Options) -> Result<bool> {
    let hosts = Hosts::of(options)?;
    ensure!(options.min_bytes <= options.max_bytes, "--min-bytes is above --max-bytes");
    let plugin = options.plugin.clone().map_or_else(|| locate::plugin(None), Ok)?;
    let setup = Setup::new(options, hosts, plugin)?;
    let runs = setup.runs()?;
    if options.dry_run {
        for run in &runs {
            let has_baseline = matches!(run.work, Work::Sweep { .. }) && options.baseline.is_some();
            for plugin in [Plugin::Weft].into_iter().chain(has_baseline.then_some(Plugin::Baseline))
            {
                crate::output::print(&runs::shell_line(&run.command(plugin)?)?)?;
            }
        }
        return Ok(true);
    }

    check_files(&setup, &runs)?;
    let logs = make_logs(options.logs.as_deref())?;
    let say = |line: String| crate::output::print((printable(line) + "\n").as_bytes());
    let Hosts { names, ranks_per_host } = &setup.hosts;
    say(format!("Hosts: {}; ranks on each: {ranks_per_host}", names.join(", ")))?;
    say(format!("Logs: {}", logs.display()))?;
    let mut passed = 0;
    for run in &runs {
        let verdict = judge::judge(run, &logs);
        passed += usize::from(verdict.is_ok());
        say(match verdict {
            Ok(figures) => format!("PASS {}: {figures}", run.name()),
            Err(failure) => format!("FAIL {}: {failure:#}", run.name()),
        })?;
    }
    let note = " This was a rehearsal on one GPU: it shows nothing about EFA.";
    say(format!("{passed} of {} passed.{}", runs.len(), if options.one_gpu { note } else { "" }))?;
    Ok(passed == runs.len())
}

/// Checks that the programs and libraries exist, before anything is launched.
fn check_files(setup: &Setup<'_>, runs: &[Run<'_>]) -> Result<()> {
    for run in runs {
        if let Work::Sweep { program, .. } = &run.work {
            let (folder, name) = (program.parent(), program.file_name());
            let (folder, name) = (folder.unwrap_or(program), name.unwrap_or_default());
            ensure!(is_program(program), "{} has no program {}", folder.display(), name.display());
        }
    }
    let (plugin, launcher) = (&setup.plugin, &setup.launcher);
    ensure!(plugin.is_file(), "there is no {}; run make build, or give --plugin", plugin.display());
    for (what, path) in
        [("baseline plugin", &setup.options.baseline), ("NCCL", &setup.options.libnccl)]
    {
        if let Some(path) = path {
            ensure!(path.is_file(), "there is no {what} {}", path.display());
        }
    }
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_found = match launcher.components().count() {
        1 => std::env::split_paths(&path).any(|folder| is_program(&folder.join(launcher))),
        _ => is_program(launcher),
    };
    ensure!(is_found, "cannot find {}; give its path in --launcher", launcher.display());
    Ok(())
}

fn is_program(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}

fn make_logs(given: Option<&Path>) -> Result<PathBuf> {
    let Some(folder) = given else {
        let folder = tempfile::Builder::new().prefix("efa-acceptance-").tempdir();
        return Ok(folder.context("cannot make a folder for the logs; give --logs")?.keep());
    };
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    Ok(folder.into())
}
