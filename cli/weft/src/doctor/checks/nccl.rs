//! Finds the NCCL that a job would load, and says which of its known faults Weft guards against.

use std::path::PathBuf;

use weft_topology::list;
use weft_tuner::{Circumstances, Guard, Release, Standing};

use crate::doctor::case::{Case, Options};
use crate::doctor::probe::Prober;
use crate::doctor::report::{Check, Report};
use crate::selection::nccl::{Candidate, candidates};
use crate::selection::{DEFAULT_GIN, search};
use crate::severity::Severity;

/// What came of looking for NCCL.
pub enum Found {
    Nothing,
    /// The user has given the release in `--nccl-version`.
    Named(Release),
    Library {
        path: PathBuf,
        source: &'static str,
        release: Result<Release, String>,
    },
}

impl Found {
    pub fn release(&self) -> Option<Release> {
        match self {
            Self::Named(release) | Self::Library { release: Ok(release), .. } => Some(*release),
            _ => None,
        }
    }
}

pub fn find(options: &Options, prober: &Prober<'_>) -> Found {
    if let Some(release) = options.nccl_version {
        return Found::Named(release);
    }
    let given = options.nccl.clone().map(|path| Candidate { path, source: "by --nccl" });
    let Some(Candidate { path, source }) = given.or_else(|| candidates().into_iter().next()) else {
        return Found::Nothing;
    };
    let outcome = prober.nccl(path.as_os_str());
    let release = match (outcome.found.text, outcome.death) {
        (Some(text), _) => text.parse().map_err(|why| format!("it is NCCL {text}: {why}")),
        (None, Some(death)) => Err(format!("it {death}")),
        (None, None) => Err(outcome.found.error),
    };
    Found::Library { path, source, release }
}

/// Reports NCCL's release and its faults. The check of the plugin must have run, since that tells
/// whether NCCL takes Weft's tuner.
pub fn nccl(case: &Case<'_>, found: &Found, report: &mut Report) {
    let what = match found {
        Found::Nothing => {
            let why = "none was found, so the newest is assumed; --nccl names the job's";
            return report.skip(Check::Nccl, why);
        }
        Found::Library { path, source, release: Err(why) } => {
            let severity =
                if case.options.nccl.is_some() { Severity::Error } else { Severity::Warning };
            let what = format!("cannot use {} ({source}): {why}", path.display());
            let fix = "name the job's NCCL in --nccl, or its release in --nccl-version";
            report.add(severity, (Check::Nccl, "nccl-unusable"), what, fix);
            return report.sum_up(Check::Nccl, "its release is unknown, so the newest is assumed");
        }
        Found::Named(release) => format!("{release}, by --nccl-version"),
        Found::Library { path, source, release: Ok(release) } => {
            report.nccl = Some(path.display().to_string());
            format!("{release} at {} ({source})", path.display())
        }
    };
    report.nccl_version = found.release().map(|release| release.to_string());

    let guard = Guard::new(&Circumstances {
        nccl: case.nccl,
        disabled: &case.settings.disable_guard,
        is_on_efa: case.has_efa(),
        has_wefts_tuner: !report.has_problem("tuner-other"),
        has_other_gin: &|| !search::copies(DEFAULT_GIN.as_ref()).is_empty(),
        plugin: report.plugin.as_deref(),
        user: &|name| case.environment.users(name),
    });
    let mut guarded = Vec::new();
    for (fault, standing) in &guard.standings {
        let (cause, fix) = match standing {
            Standing::Guarded(_) => {
                guarded.push(fault.name);
                continue;
            }
            Standing::Disabled => {
                (case.environment.describe("WEFT_DISABLE_GUARD"), "unset it, unless that is meant")
            }
            Standing::Open { cause, fix } => (cause.clone(), fix.as_str()),
        };
        let what = format!("{} {}, and nothing prevents that: {cause}", case.nccl, fault.effect);
        report.warn((Check::Nccl, "nccl-fault"), what, fix);
        report.explain(fault.effect);
    }
    let faults = match guarded[..] {
        [] if guard.standings.is_empty() => "; it needs no guard".to_owned(),
        [] => String::new(),
        _ => format!("; Weft guards against {}", list(guarded.iter())),
    };
    report.sum_up(Check::Nccl, what + &faults);
}
