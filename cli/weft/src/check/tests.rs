//! The plan and the findings, against a model of a cluster in which any link can be made bad.

use std::collections::BTreeSet;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::evidence::{End, Evidence, Trial};
use super::findings;
use super::heat_map;
use super::order::Outcome;
use super::plan::{self, MAX_ROUNDS};
use super::report::Report;
use super::rounds::{Dropout, Member};
use super::survey::{Nic, Survey};
use crate::severity::Severity;
use crate::share::Share;

const SOUND: Outcome = Outcome::Intact { mbps: 95e3, bytes: 1 };
const HALF: Outcome = Outcome::Intact { mbps: 48e3, bytes: 1 };

fn dead() -> Outcome {
    Outcome::Failed("no answer".into())
}

fn members(hosts: usize, nics: usize) -> Vec<Member> {
    let nic = |index| Nic { name: format!("nic{index}"), speed_mbps: 100_000, gpu: None };
    let survey = Survey { nics: (0..nics).map(nic).collect(), ..Survey::default() };
    let member = |rank| Member {
        name: Some(format!("n{rank}")),
        survey: Some(survey.clone()),
        dropout: None,
    };
    (0..hosts).map(member).collect()
}

struct Verdict {
    /// Each error as its id, ranks and NICs.
    errors: Vec<String>,
    exclude: Vec<usize>,
    rounds: usize,
    report: Report,
}

/// `fault` is given a link and the round, and says what comes of it unless it is sound.
fn check(members: &[Member], mut fault: impl FnMut([End; 2], usize) -> Option<Outcome>) -> Verdict {
    let nics = members.iter().map(|member| member.survey.as_ref().unwrap().nics.clone());
    let mut evidence = Evidence::new(nics.collect(), Share(0.7));
    while let pairings @ [_, ..] = &plan::next_round(&evidence)[..] {
        let hosts: BTreeSet<_> = pairings.iter().flat_map(|pairing| pairing.hosts).collect();
        assert_eq!(hosts.len(), 2 * pairings.len(), "a host has two partners");
        let mut trials = Vec::new();
        for pairing in pairings {
            let ends: BTreeSet<_> = pairing.links.iter().flat_map(|link| link.ends).collect();
            assert_eq!(ends.len(), 2 * pairing.links.len(), "a NIC has two partners");
            for &link in &pairing.links {
                assert_eq!(link.ends.map(|end| end.host), pairing.hosts);
                trials.push(Trial {
                    link,
                    outcome: fault(link.ends, evidence.rounds).unwrap_or(SOUND),
                });
            }
        }
        evidence.end_round(trials);
    }
    let findings = findings::all(members, &evidence, Share(0.0));
    let errors = findings.iter().filter(|finding| finding.severity == Severity::Error);
    let errors =
        errors.map(|it| format!("{} {:?} {}", it.id, it.ranks, it.nics.join(","))).collect();
    let exclude = BTreeSet::from_iter(findings.iter().flat_map(|it| it.exclude.clone()));
    let (exclude, rounds) = (exclude.into_iter().collect(), evidence.rounds);
    Verdict { errors, exclude, rounds, report: Report::new(members, &evidence, findings) }
}

fn has(ends: [End; 2], host: usize, nic: usize) -> bool {
    ends.contains(&End { host, nic })
}

fn touches(ends: [End; 2], host: usize) -> bool {
    ends.iter().any(|end| end.host == host)
}

#[test]
fn the_rounds_do_not_grow_with_the_hosts() {
    for hosts in [16, 160, 1600] {
        let healthy = check(&members(hosts, 4), |_, _| None);
        assert_eq!((healthy.errors.len(), healthy.rounds), (0, 2));
        let faulty = check(&members(hosts, 4), |ends, _| {
            ends.iter().any(|it| it.host % 16 == 5 && it.nic == 1).then(dead)
        });
        assert_eq!(faulty.exclude, Vec::from_iter((5..hosts).step_by(16)));
        assert!(faulty.rounds <= 5, "{} rounds", faulty.rounds);
    }
}

#[test]
fn one_bad_nic_is_named_wherever_it_is_in_a_cluster_of_any_size() {
    for hosts in 2..10 {
        for host in 0..hosts {
            for (id, outcome) in [("down", dead()), ("slow", HALF), ("corrupts", Outcome::Corrupt)]
            {
                let verdict = check(&members(hosts, 4), |ends, _| {
                    has(ends, host, 2).then(|| outcome.clone())
                });
                assert_eq!(verdict.errors, [format!("nic-{id} [{host}] nic2")], "{hosts} hosts");
            }
        }
    }
}

#[test]
fn a_bad_host_is_told_from_its_partners() {
    for hosts in 3..10 {
        for host in 0..hosts {
            for (id, outcome) in
                [("cut-off", dead()), ("slow", HALF), ("corrupts", Outcome::Corrupt)]
            {
                let verdict = check(&members(hosts, 2), |ends, _| {
                    touches(ends, host).then(|| outcome.clone())
                });
                assert_eq!(
                    verdict.errors,
                    [format!("host-{id} [{host}] nic0,nic1")],
                    "{hosts} hosts"
                );
            }
        }
    }
}

#[test]
fn any_three_faults_at_once_are_found_among_noise() {
    for seed in 0..300 {
        let mut generator = SmallRng::seed_from_u64(seed);
        let mut random = |below: usize| generator.random_range(0..below);
        let faults = [(); 3].map(|()| (random(16), random(5), random(3)));
        let verdict = check(&members(16, 4), |ends, round| {
            let hits = faults
                .iter()
                .filter(|&&(host, nic, _)| has(ends, host, nic) || nic == 4 && touches(ends, host));
            let outcome = hits
                .map(|fault| fault.2)
                .max()
                .map(|kind| [HALF, Outcome::Corrupt, dead()][kind].clone());
            outcome.or((round < 2 && random(3) == 0).then_some(HALF))
        });
        let hosts = BTreeSet::from_iter(faults.map(|fault| fault.0));
        assert_eq!(verdict.exclude, Vec::from_iter(hosts), "seed {seed}: {:?}", verdict.errors);
        assert!(
            verdict.errors.iter().all(|it| it.starts_with("nic-") || it.starts_with("host-")),
            "seed {seed}: {:?}",
            verdict.errors
        );
    }
}

#[test]
fn a_nic_that_dies_during_the_check_or_corrupts_now_and_then_is_named() {
    let verdict = check(&members(8, 4), |ends, round| (has(ends, 3, 1) && round > 0).then(dead));
    assert_eq!(verdict.errors, ["nic-down [3] nic1"]);
    let corrupts_in = |rounds: &'static [usize]| {
        check(&members(8, 4), move |ends, round| {
            (has(ends, 3, 1) && rounds.contains(&round)).then_some(Outcome::Corrupt)
        })
    };
    assert_eq!(corrupts_in(&[0, 1]).errors, ["nic-corrupts [3] nic1"]);
    assert_eq!(corrupts_in(&[0]).errors, ["path-corrupts [2, 3] nic1"]);
    assert_eq!(corrupts_in(&[0]).exclude, [2, 3]);
}

#[test]
fn a_bad_path_blames_neither_host_and_two_are_no_split() {
    let between = |ends, one, other| touches(ends, one) && touches(ends, other);
    for (id, outcome) in [("down", dead()), ("slow", HALF)] {
        let verdict = check(&members(16, 2), |ends, _| {
            (between(ends, 0, 1) || between(ends, 8, 9)).then(|| outcome.clone())
        });
        assert_eq!(
            verdict.errors,
            ["[0, 1]", "[8, 9]"].map(|it| format!("path-{id} {it} nic0,nic1"))
        );
        assert_eq!(verdict.exclude, [1, 9]);
    }
    let once = check(&members(16, 2), |ends, round| (between(ends, 0, 1) && round == 0).then(dead));
    assert!(once.errors.is_empty() && once.report.to_string().contains("[path-flaky]"));
}

#[test]
fn a_security_group_is_told_from_bad_hosts() {
    for hosts in [2, 3, 16] {
        let verdict = check(&members(hosts, 2), |_, _| Some(dead()));
        assert!(matches!(&verdict.errors[..], [only] if only.starts_with("security-group")));
        assert!(verdict.exclude.is_empty() && verdict.rounds < MAX_ROUNDS);
    }
    for (first, hosts) in [(8, 16), (10, 16), (14, 16), (100, 200)] {
        let verdict = check(&members(hosts, 2), |[one, other], _| {
            ((one.host < first) != (other.host < first)).then(dead)
        });
        assert_eq!(verdict.errors, [format!("split {:?} ", Vec::from_iter(first..hosts))]);
    }
    let column = check(&members(8, 4), |ends, _| ends.iter().any(|end| end.nic == 3).then(dead));
    assert_eq!(column.errors, ["nic-down [0, 1, 2, 3, 4, 5, 6, 7] nic3"]);
    assert!(column.exclude.is_empty());
}

#[test]
fn hosts_that_differ_are_named_but_not_for_how_a_value_is_spelt() {
    let mut members = members(6, 4);
    fn survey(member: &mut Member) -> &mut Survey {
        member.survey.as_mut().unwrap()
    }
    for (rank, member) in members.iter_mut().enumerate() {
        let size = ["64K", "65536", "64 KiB", "64K", "1M", "64K"][rank];
        survey(member).essentials.insert("WEFT_MIN_STRIPE_SIZE".into(), size.into());
    }
    survey(&mut members[0]).essentials.insert("WEFT_STRICT".into(), "0".into());
    survey(&mut members[0]).details.insert("the kernel".into(), "6.8".into());
    survey(&mut members[1]).nics.remove(1);
    survey(&mut members[2]).nics.iter_mut().for_each(|nic| nic.name.push('b'));
    survey(&mut members[5]).essentials.insert("NCCL_PROTO".into(), "Simple".into());
    let verdict = check(&members, |_, _| None);
    assert_eq!(
        verdict.errors,
        ["nic-missing [1] nic1", "setting-differs [4] ", "setting-differs [5] "]
    );
    let text = verdict.report.to_string();
    assert!(text.contains("n5: NCCL_PROTO is Simple, but not set on 5 hosts"), "{text}");
    assert!(text.contains("warning") && text.ends_with("\n--exclude=n1,n4,n5\n"), "{text}");
    assert!(!text.contains("[untested]"), "{text}");
}

#[test]
fn the_rest_is_not_ok_if_no_host_is_left() {
    for broken in [2, 3] {
        let mut members = members(3, 1);
        for (rank, member) in members.iter_mut().enumerate().take(broken) {
            member.dropout = Some(Dropout::Broken(format!("error {rank}")));
        }
        let report = check(&members, |_, _| None).report;
        assert_eq!(serde_json::to_value(&report).unwrap()["rest_ok"], broken < 3);
        assert_eq!(report.to_string().contains("no host is left"), broken == 3, "{report}");
    }
}

#[test]
fn names_from_a_job_stay_text() {
    let mut members = members(8, 2);
    let names = ["$(reboot);'x", "a,b", "n[0-9]", "<svg>&]]>\u{1b}[2J\n\u{ffff}"];
    for (member, name) in members.iter_mut().zip(names) {
        member.name = Some(name.into());
        member.survey.as_mut().unwrap().essentials.insert(format!("NCCL_{name}"), name.into());
    }
    members.iter_mut().for_each(|it| it.survey.as_mut().unwrap().nics[0].name = names[3].into());
    let report =
        check(&members, |ends, _| has(ends, 3, 0).then(|| Outcome::Failed(names[3].into()))).report;

    assert_eq!(serde_json::to_value(&report).unwrap()["exclude"], serde_json::json!(names));
    let text = format!("{}{report}", heat_map::Terminal(&report));
    assert!(!text.contains("\u{1b}[2J"), "{text}");
    let words = shlex::split(text.lines().last().unwrap()).unwrap();
    assert_eq!(words, [format!("--exclude={}", names[0])]);
    assert!(text.contains("Leave out a,b, n[0-9], <svg>"), "{text}");
    let svg = heat_map::svg(&report).unwrap();
    assert!(svg.contains(r"&lt;svg&gt;&amp;]]&gt;\u{1b}[2J\n\u{ffff}"), "{svg}");
    assert!(svg.is_ascii() && !svg.contains(['\u{1b}']) && svg.matches("<svg").count() == 1);
}
