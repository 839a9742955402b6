//! Variables that make libfabric end the process.

use crate::doctor::case::Case;
use crate::doctor::probe::{Fabric, Outcome, Prober};
use crate::doctor::report::{Check, Report};

/// The prefixes of the variables that tune the EFA provider and the libraries beneath it.
const PREFIXES: [&str; 4] = ["FI_EFA_", "FI_HMEM", "IBV_", "RDMAV_"];

/// Probes libfabric. If the probe dies, and survives once some variable is unset, that variable is
/// reported and libfabric is not blamed. Later probes then run without the variable.
pub fn probe_fabric(
    case: &Case<'_>,
    prober: &mut Prober<'_>,
    report: &mut Report,
) -> Outcome<Fabric> {
    let outcome = prober.fabric();
    if !outcome.death.as_ref().is_some_and(|death| death.starts_with("ended")) {
        return outcome;
    }
    let names = case.environment.iter().filter_map(|(name, _)| name.to_str());
    let suspects =
        Vec::from_iter(names.filter(|name| PREFIXES.iter().any(|it| name.starts_with(it))));
    let mut survives_without = |names: &[&str]| {
        let known = prober.unset.len();
        prober.unset.extend(names.iter().map(|&name| name.to_owned()));
        let survives = prober.fabric().death.is_none();
        prober.unset.truncate(known);
        survives
    };
    if suspects.is_empty() || !survives_without(&suspects) {
        return outcome;
    }
    // If unsetting any one of several variables helps, they are fatal only together. If unsetting
    // no single one helps, more than one must go.
    let cures = Vec::from_iter(suspects.iter().copied().filter(|&name| survives_without(&[name])));
    let describe =
        |names: &[&str]| Vec::from_iter(names.iter().map(|it| case.environment.describe(it)));
    let (unset, what, fix) = match &cures[..] {
        [] => (
            &suspects[..],
            format!("some of {}", describe(&suspects).join(", ")),
            "unset them".to_owned(),
        ),
        all => (&all[..1], describe(all).join(" with "), format!("unset {}", all.join(" or "))),
    };
    report.error(
        (Check::Variables, "variable-harmful"),
        format!("libfabric aborts here on {what}"),
        fix,
    );
    prober.unset.extend(unset.iter().map(|&name| name.to_owned()));
    prober.fabric()
}
