//! When NCCL is offered devices, and what it is told of them.

use std::env;

use weft_host::MemoryKind::Host;
use weft_host::log;
use weft_tests::Test;

use super::{Table, solo};
use crate::assert_contains;
use crate::efa::nccl_faults::with_nccl;
use crate::efa::with;

#[test]
fn it_is_offered_when_asked_for_and_says_what_its_signals_cannot_do() {
    for variables in
        [&[][..], &[("NCCL_GIN_TYPE", " 05 ")], &[("NCCL_GIN_TYPE", ""), ("WEFT_GDA", "on")]]
    {
        solo("p5en", variables).run(|_| {
            let [v14, v15] = [14, 15].map(Table::init);
            assert_eq!([v14.devices(), v15.devices()], [8; 2]);
            assert_eq!([&v14, &v15].map(|table| table.properties(7).netDeviceType), [5; 2]);
            assert_eq!(v14.gin_properties(), [0, 0, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff]);
            let [strong, in_windows, _, _, barrier_options @ ..] = v15.gin_properties();
            assert_eq!((strong, in_windows, i32::from_ne_bytes(barrier_options)), (0, 0, 1));
            // NCCL's own kernels need strong signals, and with type 5 no backend has those.
            let is_the_only_backend = !env::var("NCCL_GIN_TYPE").unwrap().is_empty();
            assert_eq!(
                env::var("NCCL_SYM_GIN_KERNELS_ENABLE").ok().as_deref(),
                is_the_only_backend.then_some("0")
            );
        });
    }
}

/// NCCL 2.30.7 would drop the proxy for a table that has devices.
#[test]
fn nothing_is_offered_or_opened_unless_it_is_asked_for() {
    let declining =
        [&[][..], &[("NCCL_GIN_TYPE", "2")], &[("NCCL_GIN_TYPE", "5"), ("WEFT_GDA", "off")]];
    for variables in declining {
        with(Test::solo().on("p5en", Host), variables).run(|rank| {
            assert_eq!([14, 15].map(|version| Table::init(version).devices()), [0; 2]);
            assert_eq!(rank.counts(0, |counts| counts.peak_counters), [0; 2]);
            assert!(env::var_os("FI_EFA_USE_HW_CNTR").is_none());
        });
    }
}

/// The warnings must name exactly these prerequisites, once.
fn assert_lacks(test: Test, expected: &[&str]) {
    test.run(|rank| {
        // NCCL starts the net table first, and that is where the plugin learns its release.
        let _net = rank.init();
        let tables = [15, 14].map(Table::init);
        assert_eq!(tables.each_ref().map(Table::devices), [0; 2]);
        let warnings = log::take_warnings();
        let lacks = warnings
            .iter()
            .filter_map(|it| it.split_once("EFA-GDA is off, for want of ")?.1.split_once(':'));
        // The test cannot control what the system's rdma-core supports, so that lack is ignored.
        let lacks: Vec<_> =
            lacks.map(|(what, _)| what).filter(|what| *what != "rdma-core").collect();
        assert_eq!(lacks, expected, "{warnings:#?}");
        warnings.iter().for_each(|warning| assert_contains(warning, "EFA-GDA is off"));
    });
}

#[test]
fn a_host_that_cannot_do_it_offers_nothing_and_names_all_that_it_lacks() {
    let on = |profile, variables| solo(profile, variables).only_on_simulator();
    assert_lacks(with_nccl(solo("p5en", &[]), 23007), &["a newer NCCL"]);
    assert_lacks(on("p5en", &[("FAKE_CUDA_MAPS_IO", "0")]), &["NVIDIA's option"]);
    let two = &[("FAKE_CUDA_MAPS_IO", "0"), ("WEFT_MAX_QUEUE_PAIRS", "4")];
    assert_lacks(on("p5en", two), &["NVIDIA's option", "queue pairs"]);
}
