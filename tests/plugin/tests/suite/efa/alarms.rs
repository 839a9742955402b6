//! A machine that could do better draws a warning, or stops the job if the user wants that.

use std::os::unix::process::ExitStatusExt;

use rustix::process::{Resource, Rlimit, setrlimit};
use weft_host::Code;
use weft_host::MemoryKind::{Cuda, Host};
use weft_profiles::Profile;
use weft_tests::{KIB, Message, Rank, Rig, Slot, outcome, post, until};

use super::{CHECKING_GPUDIRECT, Start, Variables, solo};
use crate::settings::assert_stops_the_job;
use crate::{assert_contains, assert_fails};

const STRICT: (&str, &str) = ("WEFT_STRICT", "1");
const NO_CUDA: (&str, &str) = ("EFA_SIM_CUDA", "0");

/// Ways to be left with tcp on a host that has EFA, each with the fix to be named.
const EFA_UNUSED: [(Variables, &str); 2] = [
    (&[("EFA_SIM_NICS", "none"), ("FI_PROVIDER", "efa,tcp")], "/dev/infiniband"),
    (&[("FI_PROVIDER", "tcp")], "unset FI_PROVIDER=tcp"),
];

#[test]
fn efa_that_is_not_used_draws_a_warning_with_the_devices_and_the_fix() {
    for (variables, fix) in EFA_UNUSED {
        solo("p6-b200", Host, variables).run(|rank| {
            let start = Start::warning_of(rank, &["far slower than EFA", "rdmap79s0", fix]);
            assert_contains(&start.line, "provider tcp,");
            start.assert_works();
        });
    }
}

#[test]
fn with_no_provider_at_all_the_warning_still_names_the_efa_devices() {
    solo("p6-b200", Host, &[("EFA_SIM_NICS", "none"), ("FI_PROVIDER", "efa")]).run(|rank| {
        assert_contains(&assert_fails(Code::SystemError, rank.load().init(1)), "rdmap79s0");
    });
}

#[test]
fn strict_mode_stops_the_job_when_efa_is_not_used() {
    for (variables, fix) in EFA_UNUSED {
        solo("p6-b200", Host, &[variables, &[STRICT]].concat())
            .run(|rank| assert_stops_the_job(rank, &["rdmap79s0", fix, "WEFT_STRICT"]));
    }
}

#[test]
fn strict_mode_stops_the_job_when_gpudirect_is_off_unless_that_is_accepted() {
    solo("p6-b200", Host, &[STRICT, NO_CUDA, CHECKING_GPUDIRECT])
        .run(|rank| assert_stops_the_job(rank, &["GPUDirect is off", "rdmap79s0", "WEFT_STRICT"]));
    solo("p6-b200", Host, &[STRICT, NO_CUDA, ("WEFT_DISABLE_GDR_REQUIRED_CHECK", "1")])
        .run(|rank| Start::quiet(rank).assert_works());
}

#[test]
fn strict_mode_lets_every_sound_machine_run() {
    for profile in Profile::ALL {
        solo(profile.name, Host, &[STRICT]).run(|rank| Start::quiet(rank).assert_works());
    }
}

/// Takes the NIC down under a send, which must then fail.
fn lose_the_nic(rank: &Rank) {
    let ((sender, receiver), message) = (Start::quiet(rank).connect(), Message::new(0, 20 * KIB));
    let (from, to) = (Slot::outgoing(&sender, message), Slot::incoming(&receiver, message));
    rank.network().inject("nic 0 down").unwrap();
    post(|| receiver.irecv(&[to.region()]));
    let sent = until(|| sender.isend(from.region()).transpose());
    assert_fails(Code::RemoteError, sent.and_then(|request| outcome(&sender, request)));
}

#[test]
fn a_network_error_is_returned_by_default() {
    solo("p6-b200", Cuda, &[]).run(lose_the_nic);
}

#[test]
fn a_network_error_aborts_the_process_when_the_user_asks_for_that() {
    solo("p6-b200", Cuda, &[]).run(|rank| {
        if rank.is_child() {
            return lose_the_nic(rank);
        }
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
        let status = rank.spawn_child(&[("WEFT_ABORT_ON_ERROR", "1")]).unwrap_err();
        assert_eq!(status.signal(), Some(libc::SIGABRT));
        assert_contains(&rank.stderr(), "(fatal, by WEFT_ABORT_ON_ERROR)");
    });
}

/// NCCL recovers from a refused registration by staging the buffer.
#[test]
fn a_registration_that_is_refused_does_not_abort_the_process() {
    solo("g5", Host, &[("WEFT_ABORT_ON_ERROR", "1")]).run(|rank| {
        let (sender, receiver) = Start::quiet(rank).connect();
        let on_gpu = Rig::Efa { profile: Profile::named("g5").unwrap(), buffers: Cuda }.memory(KIB);
        assert_contains(
            &assert_fails(Code::InvalidArgument, sender.register(&on_gpu, 0..KIB)),
            "takes no GPU memory",
        );
        weft_tests::assert_carries(&sender, &receiver);
    });
}
