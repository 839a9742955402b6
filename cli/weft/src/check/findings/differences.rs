//! Finds the hosts whose versions, settings or NICs differ from those of the rest.

use std::collections::{BTreeMap, BTreeSet};

use weft_settings::Settings;
use weft_topology::list;

use super::finding::Finding;
use crate::check::rounds::Member;
use crate::check::survey::Survey;
use crate::text::counted;

pub fn all(members: &[Member], usual_nics: &[String]) -> Vec<Finding> {
    let surveys = members.iter().enumerate();
    let surveys: Vec<_> =
        surveys.filter_map(|(rank, it)| Some((rank, it.survey.as_ref()?))).collect();
    let mut findings = compare(&surveys, |survey| &survey.essentials);
    findings.extend(compare(&surveys, |it| &it.details).into_iter().map(Finding::into_warning));
    findings.extend(surveys.iter().filter_map(|&(rank, it)| other_nics(rank, it, usual_nics)));
    findings
}

fn compare(
    surveys: &[(usize, &Survey)],
    facts: fn(&Survey) -> &BTreeMap<String, String>,
) -> Vec<Finding> {
    let names: BTreeSet<_> = surveys.iter().flat_map(|(_, survey)| facts(survey).keys()).collect();
    let mut findings = Vec::new();
    for name in names {
        let mut by_text = BTreeMap::<_, Vec<usize>>::new();
        for (rank, survey) in surveys {
            by_text.entry(facts(survey).get(name)).or_default().push(*rank);
        }
        let mut groups: Vec<(Option<&String>, Option<Settings>, Vec<usize>)> = Vec::new();
        for (value, ranks) in by_text {
            let meaning = meaning(name, value);
            match groups.iter_mut().find(|group| meaning.is_some() && group.1 == meaning) {
                Some(group) => group.2.extend(ranks),
                None => groups.push((value, meaning, ranks)),
            }
        }
        groups.sort_by_key(|(_, _, ranks)| (usize::MAX - ranks.len(), ranks[0]));

        let is_variable = name.contains('_');
        let show = |value: Option<&String>| match value {
            Some(value) => value.clone(),
            None => if is_variable { "not set" } else { "unknown" }.into(),
        };
        let (usual, _, most) = &groups[0];
        for (value, _, ranks) in &groups[1..] {
            let (value, usual, others) = (show(*value), show(*usual), counted(most.len(), "host"));
            let message = format!("{name} is {value}, but {usual} on {others}");
            let (id, fix) = match is_variable {
                true => (
                    "setting-differs",
                    "give all hosts the same; /etc/nccl.conf and ~/.nccl.conf count too",
                ),
                false => ("host-differs", "bring it into line with the others"),
            };
            let finding = Finding::error(id, ranks.clone(), message, fix);
            // In a tie, nothing says which side is right, so no host is left out.
            findings.push(if ranks.len() < most.len() {
                finding
            } else {
                finding.excluding(Vec::new())
            });
        }
    }
    findings
}

/// Gives the settings that a value of one of Weft's own variables stands for. They are compared in
/// place of the text, since `64K` is `65536`, and a default may be spelt out.
fn meaning(name: &str, value: Option<&String>) -> Option<Settings> {
    let reading = Settings::read(value.map(|value| (name.into(), value.into())));
    let is_setting =
        Settings::describe().iter().any(|it| it.name == name || it.alias == Some(name));
    (is_setting && reading.errors.is_empty()).then_some(reading.settings)
}

fn other_nics(rank: usize, survey: &Survey, usual: &[String]) -> Option<Finding> {
    let names: Vec<_> = survey.nics.iter().map(|nic| &nic.name).collect();
    let mut message =
        format!("it has {}, and most hosts have {}", counted(names.len(), "NIC"), usual.len());
    if names.len() >= usual.len() {
        let finding = Finding::error("nic-extra", vec![rank], message, "see whether that is meant");
        return (names.len() > usual.len()).then(|| finding.into_warning());
    }
    // The missing NICs can be named only if this host names its NICs as the others do.
    let mut missing: Vec<_> = usual.iter().filter(|name| !names.contains(name)).cloned().collect();
    if names.len() + missing.len() == usual.len() {
        message += &format!("; it lacks {}", list(missing.iter()));
    } else {
        missing.clear();
    }
    let fix = "attach all EFA interfaces, give a container all of /dev/infiniband, and see what `dmesg` says of efa";
    Some(Finding::error("nic-missing", vec![rank], message, fix).about(missing))
}
