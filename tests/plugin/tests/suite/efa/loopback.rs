//! Signals and staged copies that must not wait in the CUDA driver, and the warning that is given
//! where they have to.

use std::process;
use std::time::Duration;

use nccl_sys::NCCL_NET_MR_FLAG_SIGNAL_NEVER_RESET;
use weft_host::gin::{Signal, Version};
use weft_host::{MemoryKind, Pattern, log};
use weft_tests::{Test, until};

use crate::assert_contains;
use crate::gin::team::{Member, Team};
use crate::gin::{Controls, solo};
use crate::status::{json, prepare};

fn team(ranks: usize) -> Team {
    Team::new(Version::Rma15, MemoryKind::Cuda, ranks)
}

fn on(profile: &str) -> Test {
    solo().on(profile, MemoryKind::Host).with_gpudirect().env("WEFT_DISABLE_GIN_HANG_WARNING", "0")
}

/// Only the GPU thread has streams of the highest priority.
fn calls_of_the_gpu_thread() -> u64 {
    Controls::of_cuda().count(c"urgent_work")
}

#[test]
fn where_a_nic_reaches_the_gpu_no_signal_or_copy_is_a_cuda_call() {
    for profile in ["p4d", "p5", "p5en"] {
        on(profile).run(|_| {
            team(3).run(|member| {
                // The first GPU window starts the thread.
                member.signals(1);
                member.sync();
                let before = calls_of_the_gpu_thread();
                member.sync();
                member.assert_all_to_all();
                member.sync();
                assert_eq!(calls_of_the_gpu_thread(), before);
            });
            let log = log::take();
            assert!(
                log.iter().any(|line| line.text.ends_with("signals go through a NIC")),
                "{log:#?}"
            );
            assert!(log.iter().all(|line| line.level == log::Level::Info), "{log:#?}");
        });
    }
}

#[test]
fn signals_go_through_another_nic_when_the_first_is_down() {
    on("p5").env("EFA_SIM_TIMEOUT_MS", "50").run(|rank| {
        let network = rank.network();
        team(1).run(|member| {
            let signals = member.signals(1);
            // A later signal in host memory shows that the store has ended, so that no fault leaves it in doubt.
            member.kind = MemoryKind::Host;
            let (ended, before) = (member.signals(1), calls_of_the_gpu_thread());
            for (count, fault) in (1..).zip(["clear", "nic 0 down", "nic 0 up; nic 1 down"]) {
                network.inject(fault).unwrap();
                member.proxy.signal(0, 0, Signal::inc(signals.at(0))).unwrap();
                member.proxy.signal(0, 0, Signal::inc(ended.at(0))).unwrap();
                member.await_signal(&ended, 0, count);
                assert_eq!(signals.memory().word(0), count);
            }
            network.inject("clear").unwrap();
            assert_eq!(calls_of_the_gpu_thread(), before);
        });
        // Rails that went down are reported.
        log::take();
    });
}

#[test]
fn a_signal_outlives_a_nic_that_fails_between_its_read_and_its_store() {
    on("p5").only_on_simulator().env("EFA_SIM_TIMEOUT_MS", "50").run(|rank| {
        let network = rank.network();
        // A word that is 0 must be one that is never reset, or nobody could tell a lost store from a reset.
        for (flags, first) in [(0, 1), (NCCL_NET_MR_FLAG_SIGNAL_NEVER_RESET, 0)] {
            team(1).run(|member| {
                let memory = member.memory(8, Pattern::Blank);
                memory.write(0, &u64::to_le_bytes(first));
                let signals = member.setup(|comm| comm.register_with(&memory, 0..8, flags, None));
                let signals = member.keep(signals.unwrap());
                // A signal to this rank takes the NIC only a read of the word, and then the store.
                let before = network.counts(0, 0);
                let started = before.sends + before.writes + before.reads;
                network.inject(&format!("nic 0 down after {}", started + 1)).unwrap();
                member.proxy.signal(0, 0, Signal::inc(signals.at(0))).unwrap();
                member.await_signal(&signals, 0, first + 1);
                assert!(network.counts(0, 0).errors > before.errors, "no store has failed");
                network.inject("clear").unwrap();
            });
        }
        log::take();
    });
}

#[test]
fn a_signal_whose_store_is_in_doubt_fails_the_comm_and_is_not_stored_again() {
    on("p5").only_on_simulator().run(|rank| {
        let network = rank.network();
        team(1).run_and_leave(|mut member| {
            let signals = member.signals(1);
            // The first read fetches the word, and the second stores it.
            network.inject("call fi_read 2").unwrap();
            member.proxy.signal(0, 0, Signal::inc(signals.at(0))).unwrap();
            until(|| member.proxy.turn().err());
            assert_eq!(signals.memory().word(0), 0);
        });
        assert_contains(&log::take_warnings().join("\n"), "not known whether a signal was stored");
    });
}

#[test]
fn where_only_the_driver_reaches_the_gpu_one_warning_says_what_hangs_and_collectives_stay_off_gin()
{
    let on_tcp = solo().only_on_tcp().env("WEFT_DISABLE_GIN_HANG_WARNING", "0");
    for test in [on_tcp, on("p5").env("WEFT_GIN_LOOPBACK", "0")] {
        test.run(|_| {
            let (team, before) = (team(2), calls_of_the_gpu_thread());
            team.run(Member::assert_all_to_all);
            assert!(calls_of_the_gpu_thread() > before);
            let warnings = log::take_warnings();
            assert_eq!(warnings.len(), 1, "{warnings:#?}");
            for part in [
                "for the first time",
                "frees GPU memory",
                "CUDA_DEVICE_MAX_CONNECTIONS=1",
                "GDRCopy",
            ] {
                assert_contains(&warnings[0], part);
            }
            assert_eq!(std::env::var("NCCL_SYM_GIN_KERNELS_ENABLE").as_deref(), Ok("0"));
        });
    }
}

#[test]
fn a_batch_that_is_stuck_shows_in_the_log_and_the_status() {
    prepare(solo().only_on_tcp()).run(|_| {
        let driver = Controls::of_cuda();
        team(1).run(|member| {
            let signals = member.signals(1);
            driver.set(c"FAKE_CUDA_STALLED", c"1");
            member.proxy.signal(0, 0, Signal::inc(signals.at(0))).unwrap();
            let warning = until(|| {
                member.proxy.turn().unwrap();
                std::thread::sleep(Duration::from_millis(10));
                log::take_warnings().pop()
            });
            assert_contains(&warning, "has been stuck for 3s");
            assert_contains(&json(process::id())["findings"].to_string(), "signals_stuck");
            driver.set(c"FAKE_CUDA_STALLED", c"0");
            member.await_signal(&signals, 0, 1);
        });
    });
}
