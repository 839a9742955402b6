//! Which of EFA's fabrics is used, and how its endpoints are set up.

use weft_host::Code;
use weft_host::MemoryKind::{Cuda, Host};
use weft_profiles::Profile;
use weft_tests::{KIB, Message, Slot, Test, outcome, post};

use super::{Start, Variables, assert_both_refuse, assert_delivers, best_buffers, pair, solo};
use crate::settings::assert_stops_the_job;
use crate::{assert_contains, assert_fails};

const DISABLE: &str = "WEFT_DISABLE_UNSOLICITED_WRITE";

fn assert_picks(test: Test, fabric: &str) {
    test.run(|rank| {
        let start = Start::quiet(rank);
        assert_contains(&start.line, &format!("provider efa, fabric {fabric},"));
        start.assert_works();
    });
}

#[test]
fn efa_direct_is_picked_on_every_profile_but_p4d_and_g5() {
    for profile in Profile::ALL {
        let fabric = if ["p4d", "g5"].contains(&profile.name) { "efa" } else { "efa-direct" };
        assert_picks(solo(profile.name, best_buffers(profile), &[]), fabric);
    }
}

#[test]
fn efa_direct_is_picked_from_libfabric_2_1_on() {
    for (release, fabric) in [
        ("1.18", "efa"),
        ("1.22", "efa"),
        ("2.0", "efa"),
        ("2.1", "efa-direct"),
        ("2.3", "efa-direct"),
        ("2.4", "efa-direct"),
    ] {
        assert_picks(solo("p5", Cuda, &[("EFA_SIM_LIBFABRIC", release)]), fabric);
    }
}

#[test]
fn a_libfabric_without_cuda_gives_the_same_fabric() {
    let variables = [("EFA_SIM_CUDA", "0"), ("WEFT_DISABLE_GDR_REQUIRED_CHECK", "1")];
    assert_picks(solo("p5", Host, &variables), "efa-direct");
    assert_picks(solo("p4d", Host, &variables), "efa");
}

/// More writes than there are receives for them to use up, so that each must be posted again.
fn many_writes() -> Vec<Message> {
    Message::series([9 * KIB; 600])
}

#[test]
fn writes_arrive_whether_or_not_they_use_up_receives() {
    let modes: [Variables; 6] = [
        &[],
        &[(DISABLE, "1")],
        &[("EFA_SIM_UNSOLICITED", "0")],
        // These releases do not say which mode the NIC is in.
        &[("EFA_SIM_UNSOLICITED", "0"), ("EFA_SIM_LIBFABRIC", "1.22")],
        &[("EFA_SIM_UNSOLICITED", "0"), ("EFA_SIM_LIBFABRIC", "2.1")],
        &[("EFA_SIM_UNSOLICITED", "0"), ("EFA_SIM_LIBFABRIC", "2.3")],
    ];
    for mode in modes {
        assert_delivers(pair("p6-b200", Host, mode), &many_writes());
    }
}

#[test]
fn ends_that_disagree_on_unsolicited_writes_are_refused_with_the_remedy() {
    for rank in [0, 1] {
        for (name, value) in [("EFA_SIM_UNSOLICITED", "0"), (DISABLE, "1")] {
            assert_both_refuse(pair("p6-b200", Host, &[]).env_of(rank, name, value), &[DISABLE]);
        }
    }
}

#[test]
fn a_disagreement_that_libfabric_does_not_report_fails_the_first_write_with_the_remedy() {
    let message = Message::new(0, 20 * KIB);
    for rank in [0, 1] {
        let test = pair("p6-b200", Host, &[("EFA_SIM_LIBFABRIC", "2.3")]);
        test.env_of(rank, "FI_EFA_USE_UNSOLICITED_WRITE_RECV", "0").connected(
            |rank, comm| {
                let slot = Slot::outgoing(&comm, message);
                let sent = outcome(&comm, post(|| comm.isend(slot.region())));
                assert_contains(&assert_fails(Code::SystemError, sent), DISABLE);
                rank.barrier();
            },
            |rank, comm| {
                let slot = Slot::incoming(&comm, message);
                assert_fails(
                    Code::RemoteError,
                    outcome(&comm, post(|| comm.irecv(&[slot.region()]))),
                );
                rank.barrier();
            },
        );
    }
}

#[test]
fn the_remedy_lets_nics_with_and_without_unsolicited_writes_connect() {
    // Under 2.1 to 2.3 such NICs get different fabrics, and cannot connect. 1.22 has no remedy.
    for (rank, release) in [(0, "2.6"), (1, "2.6"), (0, "2.4"), (0, "2.0")] {
        let test = pair("p6-b200", Host, &[(DISABLE, "1"), ("EFA_SIM_LIBFABRIC", release)]);
        assert_delivers(test.env_of(rank, "EFA_SIM_UNSOLICITED", "0"), &many_writes());
    }
}

#[test]
fn an_endpoint_is_never_used_without_its_options_or_its_event_queue() {
    for (fault, cause) in [
        ("call fi_setopt 1+", "FI_OPT_SHARED_MEMORY_PERMITTED"),
        ("call fi_eq_open 1+", "fi_eq_open"),
        // `init` opens one endpoint here, and the event queue is the third thing bound to it.
        ("call fi_ep_bind 3", "fi_ep_bind"),
    ] {
        let test = solo("g5", Host, &[("EFA_SIM_FAULTS", fault), ("EFA_SIM_CUDA", "0")]);
        test.run(|rank| assert_stops_the_job(rank, &["cannot open rdmap", cause]));
    }
}
