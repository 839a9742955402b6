//! The table of NCCL's faults.

use weft_tuner::{Circumstances, Guard, Nccl, Standing, faults};

fn guard(nccl: Nccl, plugin: &str, user: &[(&str, &str)]) -> Guard {
    Guard::new(&Circumstances {
        nccl,
        disabled: &[],
        is_on_efa: true,
        has_wefts_tuner: false,
        has_other_gin: &|| false,
        plugin: Some(plugin),
        user: &|name| user.iter().find(|it| it.0 == name).map(|it| it.1.to_owned()),
    })
}

fn known(release: &str) -> Nccl {
    Nccl::Known(release.parse().unwrap())
}

fn names(nccl: Nccl) -> String {
    let names: Vec<_> = guard(nccl, "/weft.so", &[]).standings.iter().map(|it| it.0.name).collect();
    names.join(" ")
}

#[test]
fn each_release_has_its_faults() {
    for (release, expected) in [
        ("2.18.3", "nvls-over-efa"),
        ("2.18.5", ""),
        ("2.26.6", ""),
        ("2.27.7", "profiler-crash"),
        ("2.28.3", "forgets-plugin"),
        ("2.29.7", "forgets-plugin forgets-gin"),
        ("2.30.4", "forgets-gin"),
        ("2.30.7", ""),
        ("2.32.7", "pat-averages"),
        ("2.40.1", "pat-averages"),
    ] {
        assert_eq!(names(known(release)), expected, "{release}");
    }
}

#[test]
fn one_that_hides_its_version_is_presumed_to_have_the_grave_faults_of_its_table() {
    let by_table = [6, 9, 10, 11, 12].map(|net_table| names(Nccl::Hidden { net_table }));
    assert_eq!(by_table, ["nvls-over-efa", "", "profiler-crash", "", "pat-averages"]);
    assert_eq!(names(Nccl::Unknown), "");
}

#[test]
fn a_variable_of_the_users_stands_and_leaves_the_fault_open_only_if_it_undoes_the_remedy() {
    for (release, plugin, user, published, is_open) in [
        ("2.32.7", "/a.so", ("NCCL_PAT_ENABLE", "0x0"), 0, false),
        ("2.32.7", "/a.so", ("NCCL_PAT_ENABLE", "2"), 0, true),
        ("2.30.4", "/a.so", ("NCCL_GIN_PLUGIN", "2nd.so"), 1, false),
        ("2.30.4", "/a.so", ("NCCL_GIN_PLUGIN_REF_COUNT", "0"), 1, true),
        ("2.30.4", "/a,b.so", ("", ""), 0, true),
    ] {
        let guard = guard(known(release), plugin, &[user]);
        let found =
            (guard.nccl_defaults.len(), matches!(guard.standings[0].1, Standing::Open { .. }));
        assert_eq!(found, (published, is_open), "{user:?}");
    }
}

#[test]
fn the_setting_and_the_manual_know_every_fault() {
    assert_eq!(faults::ALL.map(|fault| fault.name), weft_settings::NCCL_FAULTS);
    let manual = include_str!("../../../../docs/tuning.md");
    faults::ALL.iter().for_each(|fault| assert!(manual.contains(&format!("| `{}` |", fault.name))));
}

#[test]
fn beside_another_tuner_pat_stays_where_a_collective_may_use_nothing_else() {
    for (algorithms, stays) in [
        ("PAT", true),
        ("Tree,PAT", true),
        ("^Ring", true),
        ("NVLS,CollNetDirect,PAT", true),
        ("ring;allgather:pat", true),
        ("ReduceScatter:^ring,tree", true),
        ("ring,pat", false),
        ("^pat", false),
        ("allreduce:tree", false),
        ("^ring;allgather:ring;reducescatter:ring,pat", false),
    ] {
        let guard = guard(known("2.32.7"), "/weft.so", &[("NCCL_ALGO", algorithms)]);
        let is_open = matches!(guard.standings[0].1, Standing::Open { .. });
        assert_eq!([is_open, guard.nccl_defaults.is_empty()], [stays; 2], "{algorithms}");
    }
}

#[test]
fn a_user_who_has_turned_pat_off_is_safe_whatever_the_algorithms() {
    let user = [("NCCL_ALGO", "PAT,NVLS"), ("NCCL_PAT_ENABLE", "0")];
    let guard = guard(known("2.32.7"), "/weft.so", &user);
    assert!(matches!(guard.standings[0].1, Standing::Guarded(_)));
}
