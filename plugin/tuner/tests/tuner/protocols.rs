//! The rule for LL and LL128.

use weft_tuner::Costs;
use weft_tuner::protocols::{self, Defence, Order, allows_unsafe, defence};

const FORBIDDEN: f32 = Costs::FORBIDDEN;

fn veto(order: Order, entries: &mut [f32], columns: usize) {
    protocols::veto(order, &mut Costs::new(entries, columns));
}

fn unordered(variables: &[(&str, &str)]) -> Defence {
    defence(Order::None, |name| {
        variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
    })
}

#[test]
fn values_that_rule_out_ll_and_ll128_are_safe() {
    for value in [
        "simple",
        "SIMPLE",
        ",Simple,",
        "^LL,LL128",
        "^ll128,ll",
        "^LL,LL128;allreduce:simple",
        "LL;broadcast:simple;reduce:simple;allgather:simple;reducescatter:simple;ALLREDUCE:simple",
        "simple;allreduce:LL;allreduce:^LL,LL128",
        "simple,nonsense",
    ] {
        assert!(!allows_unsafe(Order::None, value), "{value:?}");
    }
}

#[test]
fn values_that_leave_either_to_any_collective_are_not() {
    for value in [
        "",
        "LL",
        "ll128",
        "Simple,LL",
        "^LL",
        "^LL128",
        "^simple",
        "^",
        "allreduce:simple",
        "simple;AllGather:LL128",
        "simple;reduce:^LL",
        "^LL, LL128",
        "LL,nonsense",
    ] {
        assert!(allows_unsafe(Order::None, value), "{value:?}");
    }
}

#[test]
fn an_ordered_network_needs_nothing() {
    assert_eq!(defence(Order::Lines, |_| None), Defence::default());
    assert_eq!(defence(Order::Lines, |_| Some("LL".to_owned())), Defence::default());
}

#[test]
fn an_unordered_network_gets_simple_unless_the_user_chose() {
    let simple = Defence { nccl_defaults: vec![("NCCL_PROTO", "simple")], warning: None };
    assert_eq!(unordered(&[]), simple);
    assert_eq!(unordered(&[("NCCL_PROTO", "Simple")]), Defence::default());
    let overridden = unordered(&[("NCCL_PROTO", "^LL")]);
    assert!(overridden.nccl_defaults.is_empty());
    assert!(overridden.warning.unwrap().contains("NCCL_PROTO=^LL"));
}

#[test]
fn send_and_receive_lose_ll_only_where_they_would_have_it() {
    for (name, value, has_ll) in [
        ("NCCL_ALLOC_P2P_NET_LL_BUFFERS", "1", true),
        ("NCCL_ALLOC_P2P_NET_LL_BUFFERS", " 0x1", true),
        ("NCCL_ALLOC_P2P_NET_LL_BUFFERS", "0", false),
        ("NCCL_NET_SHARED_BUFFERS", "0", true),
        ("NCCL_NET_SHARED_BUFFERS", "true", true),
        ("NCCL_NET_SHARED_BUFFERS", "1", false),
        ("NCCL_NET_SHARED_BUFFERS", "", false),
    ] {
        let defaults = unordered(&[(name, value)]).nccl_defaults;
        assert_eq!(defaults.contains(&("NCCL_P2P_LL_THRESHOLD", "0")), has_ll, "{name}={value}");
        let warns = |threshold| {
            unordered(&[(name, value), ("NCCL_P2P_LL_THRESHOLD", threshold)]).warning.is_some()
        };
        assert_eq!([warns("4096"), warns(""), warns("0")], [has_ll, has_ll, false]);
    }
}

#[test]
fn the_veto_strikes_ll_and_ll128_from_every_algorithm() {
    let mut costs = [[1.0, 2.0, -1.0], [3.0, -1.0, 0.0], [-1.0, 4.0, 9.0]];
    veto(Order::None, costs.as_flattened_mut(), 3);
    assert_eq!(
        costs,
        [[FORBIDDEN, FORBIDDEN, -1.0], [FORBIDDEN, -1.0, 0.0], [-1.0, FORBIDDEN, 9.0]]
    );
}

#[test]
fn the_veto_leaves_a_table_that_has_no_simple() {
    let only_ll = [1.0, -1.0, -1.0, 2.0, -1.0, -1.0];
    for protocols in [0, 1, 2, 3, 7] {
        let mut costs = only_ll;
        veto(Order::None, &mut costs, protocols);
        assert_eq!(costs, only_ll);
    }
}

#[test]
fn a_stream_keeps_ll_and_loses_ll128() {
    assert_eq!(defence(Order::Words, |_| None).nccl_defaults, [("NCCL_PROTO", "^LL128")]);
    assert!(!allows_unsafe(Order::Words, "LL,Simple") && allows_unsafe(Order::Words, "^LL"));
    let mut costs = [1.0, 2.0, -1.0];
    veto(Order::Words, &mut costs, 3);
    assert_eq!(costs, [1.0, FORBIDDEN, -1.0]);
}
