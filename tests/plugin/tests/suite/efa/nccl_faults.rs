//! The remedies for NCCL's own faults, under a stand-in that has the version of each.

use std::env;
use std::ffi::c_void;
use std::path::PathBuf;
use std::sync::LazyLock;

use libloading::Library;
use nccl_sys::*;
use weft_host::MemoryKind::Host;
use weft_host::{Version, log};
use weft_tests::{MIB, Test, artifacts};

use super::tuner::{Answer, Costs, Tuner};
use super::{Start, Variables, assert_both_refuse};
use crate::assert_contains;

static NCCL: LazyLock<PathBuf> =
    LazyLock::new(|| artifacts::build(&["--package=weft-fake-nccl"], "libfake_nccl.so"));

/// PAT is the cheapest, and there is a ring.
const FAVOURS_PAT: Costs = {
    let mut costs = [[NCCL_ALGO_PROTO_IGNORE; 3]; 7];
    costs[NCCL_ALGO_RING as usize] = [2.0, 3.0, 4.0];
    costs[NCCL_ALGO_PAT as usize][NCCL_PROTO_SIMPLE as usize] = 1.0;
    costs
};

/// `test` on p5, in processes whose NCCL has that version `code`.
fn under(test: Test, code: u32, variables: Variables) -> Test {
    let table = match code / 100 % 100 {
        ..=18 => Version::V6,
        26 | 27 => Version::V10,
        28 | 29 => Version::V11,
        _ => Version::V12,
    };
    let test = with_nccl(test.on("p5", Host).tables(&[table]), code);
    variables.iter().fold(test, |test, (name, value)| test.env(name, value))
}

pub fn with_nccl(test: Test, code: u32) -> Test {
    let others = env::var("LD_PRELOAD").unwrap_or_default();
    test.env("FAKE_NCCL_VERSION", &code.to_string())
        .env("LD_PRELOAD", &format!("{}:{others}", NCCL.display()))
}

fn value(name: &str) -> Option<String> {
    env::var(name).ok()
}

fn algorithm(func: ncclFunc_t) -> i32 {
    Tuner::start(7, 4, 4).unwrap().ask(func, MIB, FAVOURS_PAT).choice()[0]
}

#[test]
fn reduce_scatter_alone_is_kept_off_pat_from_the_faulty_release_on_and_that_is_said_once() {
    for (code, is_faulty) in [(23007, false), (23207, true), (24100, true)] {
        under(Test::solo(), code, &[]).run(|rank| {
            rank.init().finalize().unwrap();
            let (_context, expected) =
                (rank.init(), if is_faulty { NCCL_ALGO_RING } else { NCCL_ALGO_PAT });
            assert_eq!(
                [ncclFuncReduceScatter, ncclFuncAllGather].map(algorithm),
                [expected, NCCL_ALGO_PAT]
            );
            assert_eq!(value("NCCL_PAT_ENABLE"), None);
            let said = log::take().into_iter().filter(|line| line.text.contains("off PAT"));
            assert_eq!(said.count(), usize::from(is_faulty));
        });
    }
}

#[test]
fn the_user_may_allow_pat_but_only_on_all_ranks() {
    let allowed = ("WEFT_DISABLE_GUARD", "pat-averages");
    under(Test::solo(), 23207, &[allowed, ("NCCL_TUNER_PLUGIN", "none")]).run(|rank| {
        let _start = Start::quiet(rank);
        assert_eq!(
            (algorithm(ncclFuncReduceScatter), value("NCCL_PAT_ENABLE")),
            (NCCL_ALGO_PAT, None)
        );
    });
    let pair = Test::pair().env_of(1, "EFA_SIM_HOST", "1").env_of(0, allowed.0, "1");
    assert_both_refuse(under(pair, 23207, &[]), &["WEFT_DISABLE_GUARD=pat-averages"]);
}

#[test]
fn pat_is_turned_off_where_nccl_takes_another_tuner_or_none() {
    let (other, ours) = (NCCL.to_str().unwrap(), artifacts::library().to_str().unwrap());
    // NCCL falls back to the network plugin's library if the name leads nowhere.
    for (tuner, published) in
        [(other, Some("0")), ("none", Some("0")), (ours, None), ("nonesuch", None)]
    {
        under(Test::solo(), 23207, &[("NCCL_TUNER_PLUGIN", tuner)]).run(|rank| {
            let _start = Start::quiet(rank);
            assert_eq!(value("NCCL_PAT_ENABLE").as_deref(), published);
        });
    }
}

#[test]
fn where_the_user_leaves_no_way_around_pat_stderr_is_told() {
    under(Test::solo(), 23207, &[("NCCL_TUNER_PLUGIN", "none"), ("NCCL_PAT_ENABLE", "1")]).run(
        |rank| {
            let _start = Start::warning_of(
                rank,
                &["NCCL 2.32.7 gives wrong averages", "unset NCCL_PAT_ENABLE"],
            );
            assert_contains(&rank.stderr(), "Weft: NCCL 2.32.7 gives wrong averages");
        },
    );
    under(Test::solo(), 23207, &[]).run(|rank| {
        let (_start, mut only_pat) = (Start::quiet(rank), FAVOURS_PAT);
        only_pat[NCCL_ALGO_RING as usize] = [NCCL_ALGO_PROTO_IGNORE; 3];
        let answer = Tuner::start(6, 4, 4).unwrap().ask(ncclFuncReduceScatter, MIB, only_pat);
        assert_eq!(answer, Answer::untouched(only_pat));
        assert_eq!(log::take_warnings().len(), 1);
        assert_contains(&rank.stderr(), "leaves it no other algorithm");
    });
}

#[test]
fn the_tuner_guards_a_job_whose_network_is_not_weft() {
    under(Test::solo(), 23207, &[])
        .run(|_| assert_eq!(algorithm(ncclFuncReduceScatter), NCCL_ALGO_RING));
}

#[test]
fn the_tuner_makes_way_for_the_policy_that_saves_ctas_and_the_guard_still_holds() {
    for policy in ["1", "ZERO|efficiency"] {
        under(Test::solo(), 23207, &[("NCCL_CTA_POLICY", policy)]).run(|rank| {
            let _start = Start::quiet(rank);
            assert_eq!(
                ["NCCL_TUNER_PLUGIN", "NCCL_PAT_ENABLE"].map(value),
                ["none", "0"].map(|it| Some(it.into()))
            );
        });
    }
    under(Test::solo(), 23207, &[("NCCL_CTA_POLICY", "1"), ("NCCL_PAT_ENABLE", "2")]).run(|rank| {
        let _start = Start::warning_of(rank, &["ignores NCCL_CTA_POLICY=1", "off PAT"]);
        assert_eq!(value("NCCL_TUNER_PLUGIN"), None);
    });
    under(Test::solo(), 22707, &[("NCCL_CTA_POLICY", "1")]).run(|rank| {
        let _start = Start::warning_of(rank, &["ignores NCCL_CTA_POLICY=1", "2.27.7"]);
        assert_eq!(value("NCCL_TUNER_PLUGIN"), None);
    });
}

/// The table that NCCL gets by the name that it falls back on.
fn default_table() -> Option<*const c_void> {
    // SAFETY: the name leads to the library under test, or to none.
    unsafe { Some(*Library::new("libnccl-net.so").ok()?.get(b"ncclNetPlugin_v11").ok()?) }
}

#[test]
fn an_nccl_that_forgets_the_plugins_name_finds_it_by_the_default_one() {
    let kept = [("NCCL_NET_PLUGIN_REF_COUNT", "1")];
    for (code, variables, is_needed) in
        [(22809, &[][..], true), (22809, &kept, false), (23007, &[], false)]
    {
        under(Test::solo(), code, variables).run(|rank| {
            let (first, second) = (rank.init(), rank.init());
            first.finalize().unwrap();
            assert_eq!(default_table(), None);
            second.finalize().unwrap();
            // SAFETY: the library is the plugin under test, which stays loaded.
            let ours = unsafe {
                *Library::new(artifacts::library()).unwrap().get(b"ncclNetPlugin_v11").unwrap()
            };
            for _ in 0..2 {
                assert_eq!(default_table(), is_needed.then_some(ours));
                rank.init().finalize().unwrap();
            }
            assert_eq!(log::take_warnings(), [""; 0]);
            assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains(" rwx"));
        });
    }
}

#[test]
fn where_another_library_has_the_default_name_the_last_communicator_warns() {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(&*NCCL, folder.path().join("libnccl-net.so")).unwrap();
    let path =
        format!("{}:{}", folder.path().display(), env::var("LD_LIBRARY_PATH").unwrap_or_default());
    let test = Test::solo().only_on_tcp().tables(&[Version::V11]).env("LD_LIBRARY_PATH", &path);
    test.env("LD_PRELOAD", NCCL.to_str().unwrap()).run(|rank| {
        let context = rank.init();
        assert_eq!(log::take_warnings(), [""; 0]);
        context.finalize().unwrap();
        assert_contains(&log::take_warnings().concat(), "NCCL_NET_PLUGIN_REF_COUNT=1");
    });
}

#[test]
fn gin_is_named_for_the_releases_that_would_lose_it() {
    for (code, is_named) in [(22903, false), (22907, true), (23004, true), (23007, false)] {
        under(Test::solo(), code, &[]).run(|rank| {
            let _start = Start::quiet(rank);
            let expected =
                [artifacts::library().to_str().unwrap(), "1"].map(|it| is_named.then(|| it.into()));
            assert_eq!(["NCCL_GIN_PLUGIN", "NCCL_GIN_PLUGIN_REF_COUNT"].map(value), expected);
        });
    }
}

#[test]
fn nvls_is_turned_off_only_before_its_fault_was_mended() {
    for (code, nvls) in [(21803, Some("0")), (21805, None)] {
        under(Test::solo(), code, &[]).run(|rank| {
            let _start = Start::quiet(rank);
            assert_eq!(value("NCCL_NVLS_ENABLE").as_deref(), nvls);
        });
    }
}
