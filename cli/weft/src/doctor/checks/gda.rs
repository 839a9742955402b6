//! GPU-driven GIN. It is examined only if it is required or asked for.

use weft_tuner::protocols::integer;

use crate::doctor::case::{Case, Feature};
use crate::doctor::probe::{Outcome, Prober, Target};
use crate::doctor::report::{Check, Report};

pub(super) const TYPE: &str = "NCCL_GIN_TYPE";
/// The value of `NCCL_GIN_TYPE` that selects EFA-GDA.
pub(super) const GDA: i64 = 5;

pub fn gda(case: &Case<'_>, prober: &Prober<'_>, plugin: Option<&Target>, report: &mut Report) {
    let kind = case.environment.users(TYPE).map(|value| integer(&value));
    let (is_the_only_kind, is_required) = (kind == Some(GDA), case.requires(Feature::Gda));
    let is_offered = case.settings.gda.unwrap_or(is_the_only_kind);
    if !(is_required || is_offered || is_the_only_kind) {
        return;
    }
    let mut missing: Vec<(String, String)> = Vec::new();
    if !is_offered || !matches!(kind, None | Some(-1 | GDA)) {
        let fix = format!(
            "set {TYPE}=5 and leave WEFT_GDA unset; or, if the application chooses the type, set WEFT_GDA=on alone"
        );
        missing.push(("NCCL would not be offered EFA-GDA, or would not take it".into(), fix));
    }
    if let Some(release) = case.nccl.release().filter(|release| !release.has_gda()) {
        missing.push((
            format!("EFA-GDA needs NCCL 2.31.2 or later, and the job has {release}"),
            "use a newer NCCL".into(),
        ));
    }
    let serves = plugin.and_then(|plugin| {
        let Outcome { found, death } = prober.gda(plugin);
        let lacks = found
            .lacks
            .into_iter()
            .chain(death.map(|death| ("the plugin".into(), format!("it {death}"))));
        missing.extend(lacks.map(|(what, why)| {
            let (why, fix) =
                why.rsplit_once("; ").unwrap_or((&why, "see what EFA-GDA needs in docs/gin.md"));
            (format!("EFA-GDA is off, for want of {what}: {why}"), fix.to_owned())
        }));
        found.serves
    });
    if serves.is_none() && missing.is_empty() {
        missing.push((
            "EFA-GDA could not be tried, since Weft does not start".into(),
            "mend that first".into(),
        ));
    }
    if let Some(kernels) =
        serves.filter(|_| missing.is_empty() && !report.has_problem("gin-unavailable"))
    {
        return report.sum_up(Check::Gin, format!("driven by the GPU (EFA-GDA), for {kernels}"));
    }
    if is_the_only_kind && !missing.is_empty() {
        let what = format!(
            "{} asks for EFA-GDA alone, which cannot run here",
            case.environment.describe(TYPE)
        );
        report.sum_up(Check::Gin, "NCCL would not run it");
        report.add(
            case.lacking(Feature::Gin),
            (Check::Gin, "gin-unavailable"),
            what,
            format!("unset {TYPE}, for proxy mode"),
        );
    }
    for (what, fix) in missing {
        report.add(case.lacking(Feature::Gda), (Check::Gin, "gda-unavailable"), what, fix);
    }
}
