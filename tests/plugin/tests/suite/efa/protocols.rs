//! Keeping NCCL off LL and LL128 where they would corrupt data: by `NCCL_PROTO`, and by the tuner.

use std::env;
use std::ffi::c_int;

use nccl_sys::*;
use weft_host::MemoryKind::Host;
use weft_host::{Code, log};
use weft_profiles::Profile;
use weft_tests::{MIB, Test};

use super::tuner::{Answer, COSTS, Costs, Tuner};
use super::{Start, Variables, solo, with};
use crate::{assert_contains, assert_fails};

const BOTH: &[c_int] = &[NCCL_PROTO_LL, NCCL_PROTO_LL128];

fn ask(version: u32, costs: Costs) -> Answer {
    Tuner::start(version, 2, 16).unwrap().ask(ncclFuncAllReduce, MIB, costs)
}

/// Checks that each tuner that sees costs rules out the `struck` protocols, and changes no more.
#[track_caller]
fn assert_tuners_strike(struck: &[c_int]) {
    let mut expected = Answer::untouched(COSTS);
    for &protocol in struck {
        // Not NCCL's own mark of -1, which 2.32 takes from a tuner as the lowest cost.
        let costs = expected.costs.iter_mut().map(|row| &mut row[protocol as usize]);
        costs.filter(|cost| **cost != NCCL_ALGO_PROTO_IGNORE).for_each(|cost| *cost = 1e30);
    }
    (3..=7).for_each(|version| assert_eq!(ask(version, COSTS), expected, "v{version}"));
}

fn assert_rules_out(test: Test, struck: &[c_int], published: Option<&str>) {
    test.run(|rank| {
        let _context = rank.init();
        assert_eq!(env::var("NCCL_PROTO").ok().as_deref(), published);
        assert_tuners_strike(struck);
        // Whatever v2 names takes the place of NCCL's own choice, and of NCCL_ALGO.
        assert_eq!(ask(2, COSTS), Answer::untouched(COSTS));
    });
}

fn on_tcp(variables: Variables) -> Test {
    with(Test::solo().only_on_tcp(), variables)
}

/// That includes p5en, whose NIC keeps the order but refuses to promise it.
#[test]
fn ll_and_ll128_are_allowed_on_every_profile_but_p4d_and_g5() {
    for profile in Profile::ALL {
        let test = solo(profile.name, Host, &[]);
        match profile.name {
            "p4d" | "g5" => assert_rules_out(test, BOTH, Some("simple")),
            _ => assert_rules_out(test, &[], None),
        }
    }
}

#[test]
fn they_are_ruled_out_when_the_nic_refuses_the_order_or_writes_are_emulated() {
    let emulated = [("EFA_SIM_LIBFABRIC", "1.22"), ("FI_EFA_USE_DEVICE_RDMA", "0")];
    let emulated = [&emulated[..], &[("WEFT_DISABLE_GDR_REQUIRED_CHECK", "1")]].concat();
    for (profile, variables) in [("p6-b200", &[("EFA_SIM_IN_ORDER", "0")][..]), ("p5en", &emulated)]
    {
        assert_rules_out(solo(profile, Host, variables), BOTH, Some("simple"));
    }
}

#[test]
fn tcp_keeps_ll_and_rules_out_ll128() {
    assert_rules_out(on_tcp(&[]), &[NCCL_PROTO_LL128], Some("^LL128"));
}

#[test]
fn a_users_choice_that_is_safe_stands_without_a_warning() {
    let protocols = |value| [("NCCL_PROTO", value)];
    assert_rules_out(solo("p4d", Host, &protocols("^LL,LL128")), BOTH, Some("^LL,LL128"));
    assert_rules_out(solo("p5en", Host, &protocols("LL128")), &[], Some("LL128"));
    assert_rules_out(on_tcp(&protocols("LL")), &[NCCL_PROTO_LL128], Some("LL"));
}

#[test]
fn a_users_choice_that_is_unsafe_draws_a_warning_and_the_tuner_still_strikes() {
    for value in ["LL,Simple", "^LL", "Simple;allreduce:LL128"] {
        solo("p4d", Host, &[("NCCL_PROTO", value)]).run(|rank| {
            let _start = Start::warning_of(rank, &["corrupt", &format!("NCCL_PROTO={value}")]);
            assert_eq!(env::var("NCCL_PROTO").unwrap(), value);
            assert_tuners_strike(BOTH);
            assert_eq!(ask(2, COSTS).named, [NCCL_ALGO_RING, NCCL_PROTO_SIMPLE]);
        });
    }
    on_tcp(&[("NCCL_PROTO", "LL128,Simple")]).run(|rank| {
        let _context = rank.init();
        assert_contains(&log::take_warnings().concat(), "NCCL_PROTO=LL128,Simple");
    });
}

#[test]
fn send_and_receive_are_kept_off_ll_when_the_user_gives_them_buffers_for_it() {
    let (buffers, threshold) = (("NCCL_ALLOC_P2P_NET_LL_BUFFERS", "1"), "NCCL_P2P_LL_THRESHOLD");
    solo("p4d", Host, &[buffers]).run(|rank| {
        let _start = Start::quiet(rank);
        assert_eq!(env::var(threshold).unwrap(), "0");
    });
    solo("p4d", Host, &[buffers, (threshold, "4096")])
        .run(|rank| drop(Start::warning_of(rank, &["corrupt", threshold])));
}

/// NCCL would fail a collective that has no choice left.
#[test]
fn the_tuner_never_strikes_the_last_choice() {
    solo("p4d", Host, &[]).run(|rank| {
        let (_context, only_ll) = (rank.init(), [[1.0, -1.0, -1.0]; 7]);
        (3..=7).for_each(|version| assert_eq!(ask(version, only_ll).costs, only_ll));
    });
}

#[test]
fn the_tuner_abstains_when_the_network_is_not_wefts() {
    solo("p4d", Host, &[]).run(|_| assert_tuners_strike(&[]));
}

/// The host's ranks may share only NVLink with those of other hosts, and so never compare their
/// settings.
#[test]
fn a_host_of_an_nvlink_domain_that_has_lost_efa_keeps_the_others_buffers_and_protocols() {
    solo("p6e-gb200", Host, &[("FI_PROVIDER", "tcp")]).run(|rank| {
        let _start = Start::warning_of(rank, &["far slower than EFA"]);
        assert_eq!(env::var("NCCL_BUFFSIZE").unwrap(), "8388608");
        assert_eq!(env::var("NCCL_PROTO").ok(), None);
        let within = Tuner::start(6, 1, 16).unwrap().ask(ncclFuncAllReduce, MIB, COSTS);
        assert_eq!(within, Answer::untouched(COSTS));
        assert_tuners_strike(&[NCCL_PROTO_LL128]);
    });
    solo("p6e-gb200", Host, &[("FI_PROVIDER", "nonesuch")]).run(|rank| {
        assert_fails(Code::SystemError, rank.load().init(1));
        assert_eq!(env::var("NCCL_BUFFSIZE").unwrap(), "8388608");
    });
    for stopping in [&[("FI_PROVIDER", "tcp"), ("WEFT_STRICT", "1")][..], &[("WEFT_RAILS", "many")]]
    {
        solo("p6e-gb200", Host, stopping).run(|rank| {
            let _context = rank.init();
            assert!(!weft_host::log::take_warnings().is_empty());
            assert_eq!(
                ["NCCL_BUFFSIZE", "NCCL_PROTO"].map(|it| env::var(it).ok()),
                [Some("8388608".into()), None]
            );
        });
    }
}

/// The host's peer may be of an instance type that has other defaults, or none.
#[test]
fn any_other_host_on_tcp_leaves_the_buffers_to_nccl() {
    solo("p5", Host, &[("FI_PROVIDER", "tcp")]).run(|rank| {
        let _start = Start::warning_of(rank, &["far slower than EFA"]);
        assert_eq!(env::var("NCCL_BUFFSIZE").ok(), None);
    });
}
