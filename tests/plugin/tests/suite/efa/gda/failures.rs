//! A set-up that fails at any step, work that fails, and ranks that die.

use std::ffi::CString;
use std::os::unix::process::ExitStatusExt;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;
use std::{process, thread};

use rustix::process::{Signal, getpid, kill_process};
use weft_host::{Code, Pattern, log};
use weft_tests::{KIB, Test, until};

use super::{
    Action, Shape, Table, assert_all_to_all, fill_the_pool, for_gda, gpu_memory, in_ranks, solo,
};
use crate::faults::holdings::Holdings;
use crate::gin::Controls;
use crate::gin::team::in_threads;
use crate::status::{json, prepare};
use crate::{assert_contains, assert_fails};

/// Has two ranks make contexts and a window between `arm` and `disarm`. Both ranks must get the
/// same outcome, and their comm must work afterwards. Returns whether anything failed.
fn set_up_under(table: &Table, arm: impl Fn() + Sync, disarm: impl Fn() + Sync) -> bool {
    let shape = Shape { contexts: 2, signals: 1, counters: 0, queue_depth: 32, backend: 1 };
    let outcomes = Mutex::new(Vec::new());
    in_ranks(table, 2, |comm, barrier| {
        let together = |work: &dyn Fn()| {
            if barrier.wait().is_leader() {
                work();
            }
            barrier.wait();
        };
        let memory = gpu_memory(KIB, Pattern::Blank);
        together(&arm);
        let made = (comm.create(shape), comm.register(&memory));
        together(&disarm);
        outcomes.lock().unwrap().push([made.0.is_err(), made.1.is_err()]);
        assert_all_to_all(comm, &made.0.or_else(|_| comm.create(shape)).unwrap(), barrier);
    });
    let (outcomes, warnings) = (outcomes.into_inner().unwrap(), log::take_warnings());
    assert_eq!(outcomes[0], outcomes[1]);
    let failures = outcomes.as_flattened().iter().filter(|&&failed| failed).count();
    assert!(warnings.len() >= failures, "a failure has no warning: {warnings:#?}");
    failures > 0
}

#[test]
fn a_failure_at_any_step_of_the_set_up_fails_all_ranks_and_leaves_nothing() {
    const OF_LIBFABRIC: &str = "fi_av_open fi_cq_open fi_endpoint fi_ep_bind fi_enable fi_getname fi_av_insert \
        fi_mr_regattr query_addr query_qp_wqs cntr_open_ext";
    const OF_CUDA: &str = "cuMemCreate cuMemAddressReserve cuMemMap cuMemSetAccess cuMemGetHandleForAddressRange \
        cuMemHostRegister cuMemHostGetDevicePointer cuStreamCreateWithPriority";
    solo("p5en", &[("EFA_SIM_FAST", "1")]).only_on_simulator().run(|rank| {
        let (table, network, driver) = (Table::init(15), rank.network(), Controls::of_cuda());
        fill_the_pool(&table);
        assert!(!set_up_under(&table, || {}, || {}));
        let before = Holdings::take(rank);
        for call in OF_LIBFABRIC.split_whitespace() {
            let fails = |nth: &usize| {
                eprintln!("-- call {nth} of {call}");
                let arm = || network.inject(&format!("call {call} {nth}+")).unwrap();
                set_up_under(&table, arm, || network.inject("clear").unwrap())
            };
            assert!(
                (1..).take_while(fails).count() >= 4,
                "{call} is not called for each rank and rail"
            );
            before.assert_same(rank);
        }
        for call in OF_CUDA.split_whitespace() {
            eprintln!("-- {call}");
            let arm = || driver.set(c"FAKE_CUDA_FAIL", &CString::new(call).unwrap());
            assert!(set_up_under(&table, arm, || driver.set(c"FAKE_CUDA_FAIL", c"")));
            before.assert_same(rank);
        }
    });
}

#[test]
fn a_rank_that_cannot_open_its_nics_fails_connect_on_all_ranks() {
    solo("p5en", &[]).only_on_simulator().run(|rank| {
        let table = Table::init(15);
        in_ranks(&table, 2, |_, _| {});
        let before = Holdings::take(rank);
        let (listeners, handles): (Vec<_>, Vec<_>) =
            (0..3).map(|_| table.listen(0).unwrap()).unzip();
        rank.network().inject("call fi_open_ops 4").unwrap();
        in_threads(listeners, |index, listener| {
            weft_tests::gpu().make_current().unwrap();
            assert!(listener.connect(&handles, index).is_err());
        });
        assert_eq!(log::take_warnings().iter().filter(|it| it.contains("fi_open_ops")).count(), 3);
        before.assert_same(rank);
    });
}

#[test]
fn an_abort_ends_the_wait_for_a_rank_that_never_connects() {
    solo("p5en", &[]).run(|_| {
        let (table, mut abort) = (Table::init(15), 1);
        let [(listener, own), (_absent, other)] = [(); 2].map(|()| table.listen(0).unwrap());
        let result = listener.connect_unless(&[own, other], 0, &mut abort);
        assert_contains(&assert_fails(Code::InvalidUsage, result), "aborted");
    });
}

#[test]
fn a_failed_write_frees_its_kernel_and_shows_on_every_rank_and_in_the_status() {
    prepare(solo("p5en", &[])).run(|_| {
        in_ranks(&Table::init(15), 3, |comm, barrier| {
            let (contexts, window) = (
                comm.create(Shape::SMALL).unwrap(),
                comm.register(&gpu_memory(KIB, Pattern::Blank)).unwrap(),
            );
            let shown = || json(process::id());
            if comm.rank == 0 {
                let status = shown();
                let first = &status["processes"][0]["gda"][0];
                assert_eq!(
                    ["ranks", "contexts", "queue_pairs", "errors"]
                        .map(|it| first[it].as_u64().unwrap()),
                    [3, 2, 10, 0]
                );
                assert_eq!(status["findings"].as_array().unwrap().len(), 0, "{status:#}");
                contexts.kernel(1).put(1, (&window, 1 << 30), (&window, 0), 8, Action::signal(0));
                // Nothing here calls the plugin, so only its background thread can end this wait.
                contexts.kernel(1).flush();
                assert!(contexts.has_error());
            }
            barrier.wait();
            while_waiting(|| contexts.has_error());
            assert_eq!(contexts.kernel(1).read_signal(0), 0);
            if barrier.wait().is_leader() {
                let status = shown();
                let errors = status["processes"][0]["gda"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|it| it["errors"].as_u64().unwrap());
                assert_eq!(errors.sum::<u64>(), 1);
                assert_contains(&status["findings"].to_string(), "gda_failed");
            }
            barrier.wait();
        });
        let warnings = log::take_warnings().join("\n");
        assert_contains(&warnings, "a kernel's write or read has failed");
        assert_contains(&warnings, "rank 0");
    });
}

/// NCCL's barrier does not wait for the end of its own signals.
#[test]
fn work_that_is_under_way_at_teardown_arrives_or_its_target_gets_an_error() {
    for (fault, arrives) in [("nic 1 delay 300000", true), ("nic 1 delay 30000000", false)] {
        solo("p5en", &[("EFA_SIM_TIMEOUT_MS", "60000")]).run(|rank| {
            let network = rank.network();
            in_ranks(&Table::init(15), 2, |comm, _| {
                let contexts = comm.create(Shape::SMALL).unwrap();
                if comm.rank == 0 {
                    network.inject(fault).unwrap();
                    return contexts.kernel(1).signal(1, 0);
                }
                while_waiting(|| contexts.has_error() || contexts.kernel(1).read_signal(0) == 1);
                assert_eq!(contexts.has_error(), !arrives);
            });
            assert_eq!(log::take_warnings().is_empty(), arrives);
        });
    }
}

/// Polls `is_done` as seldom as an application does.
#[track_caller]
fn while_waiting(mut is_done: impl FnMut() -> bool) {
    until(|| {
        thread::sleep(Duration::from_millis(20));
        is_done().then_some(())
    });
}

/// Ranks 0 and 1 are threads of the first process. Rank 0 writes to the dead rank, and rank 1 only
/// waits.
#[test]
fn a_killed_rank_is_named_on_every_rank_within_seconds() {
    for_gda(Test::pair(), "p5en", &[]).run(|rank| {
        if rank.index == 1 && !rank.is_child() {
            assert_eq!(rank.spawn_child(&[]).unwrap_err().signal(), Some(libc::SIGKILL));
            return rank.announce("dead", &[]);
        }
        let table = Table::init(15);
        let (listeners, ours): (Vec<_>, Vec<_>) =
            (0..2 - rank.index).map(|_| table.listen(0).unwrap()).unzip();
        let handles = rank.gather("handles", ours.as_flattened()).concat().as_chunks().0.to_vec();
        let [first, second, dead] =
            ["ready-0", "ready-1", "dead"].map(|it| Mutex::new(rank.channel(it)));
        let (ready, is_victim, died) = ([first, second], rank.index == 1, OnceLock::new());
        let warnings = Mutex::new(Vec::new());
        in_threads(listeners, |index, listener| {
            weft_tests::gpu().make_current().unwrap();
            let comm = listener.connect(&handles, if is_victim { 2 } else { index }).unwrap();
            let (contexts, window) = (
                comm.create(Shape::SMALL).unwrap(),
                comm.register(&gpu_memory(KIB, Pattern::Blank)).unwrap(),
            );
            contexts.kernel(0).barrier(2, 0);
            contexts.kernel(0).flush();
            if is_victim {
                ready.iter().for_each(|channel| drop(channel.lock().unwrap().hear()));
                kill_process(getpid(), Signal::KILL).unwrap();
            }
            assert!(!contexts.has_error());
            ready[index].lock().unwrap().tell(&[]);
            died.get_or_init(|| dead.lock().unwrap().hear());
            if index == 0 {
                contexts.kernel(0).put(2, (&window, 0), (&window, 0), 8, Action::NONE);
                contexts.kernel(0).flush();
            }
            while_waiting(|| {
                let (has_error, mut warnings) = (contexts.has_error(), warnings.lock().unwrap());
                warnings.extend(log::take_warnings());
                has_error
                    && warnings
                        .iter()
                        .filter(|it| it.contains("EFA-GDA on") && it.contains("rank 2"))
                        .count()
                        >= 2
            });
        });
        log::take();
    });
}
