//! `weft tune`: times real NCCL on the job's own shape, and writes the rules that beat its choices.
//!
//! Every rank runs the same [`search`], on times that all have agreed on, so no rank tells another
//! what to do next. The [`job`] runs the collectives, and forces each choice through the plugin's
//! own tuner, as a file would.

mod data;
mod findings;
mod job;
mod options;
mod plan;
mod plugin;
mod proof;
mod report;
mod search;
mod start;
mod station;
#[cfg(test)]
mod tests;
mod timing;

use std::fs;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tempfile::NamedTempFile;
use weft_tuner::{Nccl, TunerFile};

use self::job::Job;
pub use self::options::Options;
use self::plan::Plan;
use self::report::Report;
use self::start::Start;

pub fn run(options: &Options) -> Result<()> {
    let began = Instant::now();
    let sizes = std::iter::successors(Some(options.min_size.0), |size| Some(2 * size));
    let sizes: Vec<_> = sizes.take_while(|&size| size <= options.max_size.0).collect();
    ensure!(
        sizes.len() >= 2,
        "--max-size must be at least twice --min-size, since a rule needs a win at two sizes"
    );
    let mut collectives = options.collectives.clone();
    collectives.sort_by(|a, b| b.cmp(a));
    collectives.dedup();
    let plan = Plan { sizes, collectives, budget: options.budget.into() };

    let start = Start::meet(options, &plan, || prepare(options))?;
    let patience = Duration::from_secs(options.timeout.into());
    let mut job = Job::join(&start, options.max_size.0, began, patience)?;
    let is_leader = start.rank == 0;
    let mut progress = |step: &str| {
        if is_leader {
            eprintln!("weft: [{:>4} s] {step}", began.elapsed().as_secs());
        }
    };

    let here = job.describe()?;
    let findings = match &start.to_verify {
        Some(text) => {
            let mut file = TunerFile::parse(text.as_bytes())?;
            let difference = file.conditions.difference(&here.conditions);
            if job.holds_anywhere(difference.is_some())? {
                job.leave()?;
                let why = difference.unwrap_or("another rank has other conditions".to_owned());
                bail!("a job here would pass the file over: {why}");
            }
            let nccl = start.version.parse().map_or(Nccl::Unknown, Nccl::Known);
            file.make_safe_for(nccl).into_iter().for_each(&mut progress);
            proof::verify(&mut job, &plan, &file.rules, &mut progress)?
        }
        None => search::tune(&mut job, &plan, &mut progress)?,
    };
    let report = Report { findings: &findings, nccl: &start.version, is_verbose: options.verbose };
    // All ranks have the same findings, and so the same verdict.
    let verdict = options.verify.as_deref().map(|path| report.verdict_on(path));
    let is_written = !is_leader || write(options, &report, here, verdict.as_ref());
    let has_failed = job.holds_anywhere(!is_written)?;
    job.leave()?;
    verdict.transpose()?;
    ensure!(!has_failed, "rank 0 could not write all of its results, and has said why");
    Ok(())
}

/// Prints and saves all that it can, and says whether that was everything. It prints its errors at
/// once, since a launcher may end this rank as soon as another has failed.
fn write(
    options: &Options,
    report: &Report<'_>,
    here: TunerFile,
    verdict: Option<&Result<String>>,
) -> bool {
    let print = |text: &str| crate::output::print(text.as_bytes());
    let results = [
        print(&report.to_string()),
        match verdict {
            Some(verdict) => verdict.iter().try_for_each(|text| print(text)),
            None => save(&options.output, &report.file(here))
                .and_then(|()| print(&report.advice(&options.output))),
        },
        options.svg.iter().try_for_each(|path| report.plot().save(path)),
    ];
    let errors: Vec<_> = results.into_iter().filter_map(Result::err).collect();
    errors.iter().for_each(|error| eprintln!("weft: {error:#}"));
    errors.is_empty()
}

/// Checks on rank 0, before any time is spent, that the files can be read or written. Gives the
/// text of the file to verify, if there is one.
fn prepare(options: &Options) -> Result<Option<String>> {
    options.svg.iter().try_for_each(|path| draft_of(path).map(drop))?;
    let Some(path) = &options.verify else {
        let output = &options.output;
        ensure!(!output.is_dir(), "{} is a folder", output.display());
        ensure!(
            options.force || !output.exists(),
            "{} exists; name another --output, or give --force",
            output.display()
        );
        return draft_of(output).map(|_| None);
    };
    ensure!(path.is_file(), "there is no file at {}", path.display());
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(Some(TunerFile::parse(&bytes).with_context(|| path.display().to_string())?.to_string()))
}

/// Makes a temporary file in the folder of `path`, which everyone may read as far as the umask
/// allows.
fn draft_of(path: &Path) -> Result<NamedTempFile> {
    use std::os::unix::fs::PermissionsExt;
    let folder = std::path::absolute(path)?.with_file_name("");
    let draft =
        tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder);
    draft.with_context(|| format!("cannot write {}", path.display()))
}

/// Replaces the file in one step, so that a job that starts meanwhile never reads a part of it.
fn save(path: &Path, text: &str) -> Result<()> {
    let saved = draft_of(path).and_then(|mut draft| {
        draft.write_all(text.as_bytes())?;
        Ok(draft.persist(path).map(drop)?)
    });
    saved.with_context(|| format!("these rules could not be saved:\n\n{text}\n"))
}
