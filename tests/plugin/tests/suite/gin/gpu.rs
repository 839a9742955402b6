//! GPU windows: whose context, which memory, and by which way data and signals get there.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use weft_host::gin::{Signal, Transfer, Version, Window};
use weft_host::{Code, Memory, MemoryKind, Pattern, log};
use weft_test_gpu::{Buffer, Place, SEGMENT, gdrcopy_stand_in};
use weft_tests::{GpuMemory, KIB, Test, for_a_while, gpu, until};

use super::team::{CUDA, Member, Team, WORD, assert_holds, during_setup};
use super::{Controls, solo};
use crate::{assert_contains, assert_fails};

fn team(ranks: usize) -> Team {
    Team::new(Version::Rma15, MemoryKind::Cuda, ranks)
}

#[test]
fn two_gpus_in_one_process_each_keep_their_context() {
    for test in [solo().only_on_tcp(), solo().on("p5", MemoryKind::Host)] {
        test.run(|_| {
            let contexts = [CUDA.primary(0), CUDA.primary(1), CUDA.create_context(1)];
            let gpus = contexts.map(|context| Some(context.unwrap())).into();
            Team { gpus, ..team(0) }.run(Member::assert_all_to_all);
        });
    }
}

#[test]
fn a_callers_own_context_is_neither_used_nor_changed() {
    solo().run(|_| {
        let foreign = CUDA.create_context(CUDA.device_count().unwrap() - 1).unwrap();
        team(2).run(|member| {
            let memories = [Pattern::Seeded(1), Pattern::Blank].map(|p| member.memory(20 * KIB, p));
            let (signals, peer) = (member.signals(1), member.next());
            during_setup(Some(&foreign), || {
                let [from, to] = memories.each_ref().map(|m| member.comm.register(m).unwrap());
                let (put, proxy) =
                    (Transfer::new(from.at(0), peer, to.at(0), 20 * KIB), &mut member.proxy);
                proxy.put_signal(0, put, Signal::inc(signals.at(0))).unwrap();
                until(|| {
                    proxy.turn().unwrap();
                    (proxy.outstanding() == 0 && signals.memory().word(0) == 1).then_some(())
                });
            });
            assert_holds(&memories[1], Pattern::Seeded(1));
        });
    });
}

#[test]
fn with_no_context_at_setup_gpu_windows_are_refused_and_host_windows_work() {
    solo().run(|_| {
        let memory: Arc<dyn Memory> = Arc::new(GpuMemory(gpu().alloc(KIB).unwrap()));
        Team::new(Version::Rma15, MemoryKind::Host, 2).run(|member| {
            let error = member.comm.register(&memory).err().unwrap();
            assert_eq!(error.code(), Some(Code::InvalidUsage));
            member.assert_all_to_all();
        });
        assert_contains(&log::take_warnings().join("\n"), "context");
    });
}

/// Moves data into and out of all but the last word of `window`, which is the signal.
fn assert_works_throughout(member: &mut Member, window: Window, start: usize, size: usize) {
    let (window, size, peer) = (member.keep(window), size - WORD, member.next());
    let [from, back] = [Pattern::Seeded(1), Pattern::Blank].map(|it| member.window(size, it));
    Pattern::Blank.fill(&**window.memory(), start..start + size);
    window.memory().write(start + size, &[0; WORD]);
    member.sync();
    let put = Transfer::new(from.at(0), peer, window.at(0), size);
    member.proxy.put_signal(0, put, Signal::inc(window.at(size))).unwrap();
    member.await_signal(&window, start + size, 1);
    Pattern::Seeded(1).check(&**window.memory(), start..start + size).unwrap();
    member.sync();
    if member.table().has_get() {
        member.proxy.get(0, Transfer::new(back.at(0), peer, window.at(0), size)).unwrap();
        member.drain();
        assert_holds(back.memory(), Pattern::Seeded(1));
        member.sync();
    }
    Pattern::Seeded(2).fill(&**window.memory(), start..start + size);
    let put = Transfer::new(window.at(0), peer, back.at(0), size);
    member.proxy.put_signal(0, put, Signal::inc(window.at(size))).unwrap();
    member.await_signal(&window, start + size, 2);
    assert_holds(back.memory(), Pattern::Seeded(2));
}

fn shared(buffer: Buffer) -> Arc<dyn Memory> {
    Arc::new(GpuMemory(buffer))
}

fn assert_segments_work(test: Test, places: [Place; 3]) {
    test.run(|_| {
        team(2).run(|member| {
            let window = member.register(&shared(gpu().alloc_vmm(&places).unwrap()));
            assert_works_throughout(member, window, 0, 3 * SEGMENT);
        });
    });
}

#[test]
fn a_window_spans_several_vmm_segments() {
    assert_segments_work(solo(), [Place::Gpu(0); 3]);
}

/// NCCL registers such segments one by one, since no DMA-BUF can cover them.
#[test]
fn a_window_over_gpu_and_host_segments_works_where_staged_and_is_refused_elsewhere() {
    const MIXED: [Place; 3] = [Place::Gpu(0), Place::Host, Place::Gpu(0)];
    assert_segments_work(solo().on("p4d", MemoryKind::Host), MIXED);
    solo().on("p5", MemoryKind::Host).with_gpudirect().run(|_| {
        team(1).run(|member| {
            let memory = shared(gpu().alloc_vmm(&MIXED).unwrap());
            let result = member.setup(|comm| comm.register(&memory));
            assert_contains(&assert_fails(Code::InvalidArgument, result), "each part by itself");
        });
    });
}

#[test]
fn a_window_comes_as_a_dma_buf_whose_descriptor_is_closed_at_once() {
    solo().run(|_| {
        let teams = Version::ALL.map(|table| Team::new(table, MemoryKind::Cuda, 2));
        for team in &teams {
            team.run(|member| {
                let (buffer, start, size) =
                    (gpu().alloc_segments(2).unwrap(), SEGMENT - 64 * KIB, 100 * KIB);
                let (fd, memory) = (buffer.export(start, size).unwrap(), shared(buffer));
                let range = start..start + size;
                let window = member.setup(|comm| comm.register_with(&memory, range, 0, Some(fd)));
                assert_works_throughout(member, window.unwrap(), start, size);
            });
        }
    });
}

/// Runs some traffic, and returns the line in which each of the two ranks logged how data and
/// signals reach its GPU.
fn logged_ways() -> String {
    team(2).run(|member| (0..2).for_each(|_| member.assert_all_to_all()));
    let (lines, warnings): (Vec<_>, _) =
        log::take().into_iter().partition(|l| l.level == log::Level::Info);
    assert_eq!(warnings, []);
    let is_it = |line: &log::Line| line.text.starts_with("NET/Weft GIN: GPU windows are ");
    let lines: Vec<_> = lines.into_iter().filter(is_it).collect();
    assert!(lines.len() == 2 && lines[0] == lines[1], "{lines:#?}");
    lines[0].text.clone()
}

#[test]
fn gpu_windows_are_written_by_the_nics_that_can() {
    solo().on("p5", MemoryKind::Host).with_gpudirect().run(|rank| {
        assert_contains(&logged_ways(), "written by the NICs");
        assert_ne!(rank.counts(0, |counts| counts.dmabuf_registrations), [0; 4]);
        assert_ne!(rank.counts(0, |counts| counts.remote_write_bytes), [0; 4]);
    });
}

#[test]
fn gpu_windows_are_staged_elsewhere() {
    let on = |profile| solo().on(profile, MemoryKind::Host);
    for test in [solo().only_on_tcp(), on("p4d"), on("g5")] {
        test.run(|_| assert_contains(&logged_ways(), "staged through host memory"));
    }
}

fn with_gdrcopy() -> Test {
    let path = gdrcopy_stand_in().to_str().unwrap();
    let test = solo().env("TEST_FAKE_GDRCOPY", path).env("WEFT_GDRCOPY", path);
    test.env("WEFT_DISABLE_GDRCOPY", "0")
}

#[test]
fn signals_go_through_gdrcopy_where_it_is_present() {
    with_gdrcopy().run(|_| {
        let gdrcopy = Controls::of(gdrcopy_stand_in(), "fakeGdrcopy");
        // The second windows have the addresses of the first, so a stale mapping would miss them.
        assert_contains(&logged_ways(), "signals go through GDRCopy");
        assert!(gdrcopy.count(c"gdr_map") >= 4);
        let left = [c"misuses", c"mappings", c"pins", c"connections"].map(|it| gdrcopy.count(it));
        assert_eq!(left, [0; 4]);
    });
}

#[test]
fn signals_go_through_the_driver_where_gdrcopy_is_disabled_or_has_no_driver() {
    for (name, value) in [("WEFT_DISABLE_GDRCOPY", "1"), ("FAKE_GDRCOPY_FAIL", "gdr_open")] {
        with_gdrcopy().env(name, value).env("WEFT_GIN_LOOPBACK", "0").run(|_| {
            let gdrcopy = Controls::of(gdrcopy_stand_in(), "fakeGdrcopy");
            assert_contains(&logged_ways(), "signals go through the CUDA driver");
            assert_eq!(gdrcopy.count(c"gdr_map"), 0);
        });
    }
}

/// How often the driver waits for a stream while a rank is sent 200 signals at once.
fn waits_for_200_signals() -> u64 {
    let (driver, waits) = (Controls::of_cuda(), std::sync::OnceLock::new());
    team(1).run(|member| {
        let (signals, before) = (member.signals(1), driver.count(c"cuStreamSynchronize"));
        (0..200).for_each(|_| member.proxy.signal(0, 0, Signal::inc(signals.at(0))).unwrap());
        member.await_signal(&signals, 0, 200);
        waits.set(driver.count(c"cuStreamSynchronize") - before).unwrap();
    });
    waits.into_inner().unwrap()
}

#[test]
fn signals_are_applied_in_batches_unless_that_is_turned_off() {
    // While one batch waits, the other signals gather.
    let by_driver = || solo().env("WEFT_GIN_LOOPBACK", "0");
    by_driver().env("FAKE_CUDA_WAIT_US", "20000").run(|_| assert!(waits_for_200_signals() < 100));
    by_driver().env("WEFT_GIN_SIGNAL_BATCH", "1").run(|_| assert!(waits_for_200_signals() >= 200));
}

/// Such a call would wait for the kernel that waits for the signal.
#[test]
fn operations_make_no_call_that_waits_for_the_whole_device() {
    solo().run(|_| {
        let driver = Controls::of_cuda();
        team(2).run(|member| {
            let [from, to] =
                [Pattern::Seeded(1), Pattern::Blank].map(|it| member.window(SEGMENT, it));
            let signals = member.signals(1);
            // The test's own looks at GPU memory would count, so it waits for a host signal.
            member.kind = MemoryKind::Host;
            let (done, peer) = (member.signals(1), member.next());
            member.sync();
            let before = driver.count(c"device_waits");
            let put = Transfer::new(from.at(0), peer, to.at(0), SEGMENT);
            member.proxy.put_signal(0, put, Signal::inc(signals.at(0))).unwrap();
            member.proxy.signal(0, peer, Signal::inc(done.at(0))).unwrap();
            member.await_signal(&done, 0, 1);
            member.sync();
            assert_eq!(driver.count(c"device_waits"), before);
            member.sync();
            assert_holds(to.memory(), Pattern::Seeded(1));
        });
    });
}

/// The folders in `/proc` of the threads named `weft-gin`.
fn gin_threads() -> Vec<PathBuf> {
    let threads = fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().path());
    let name = |thread: &PathBuf| fs::read_to_string(thread.join("comm")).unwrap_or_default();
    threads.filter(|thread| name(thread) == "weft-gin\n").collect()
}

#[test]
fn the_gin_thread_sleeps_when_idle_and_is_gone_after_close() {
    solo().run(|_| {
        let team = team(1);
        team.run(|member| {
            member.assert_all_to_all();
            let [thread] = &gin_threads()[..] else { panic!("threads: {:?}", gin_threads()) };
            let activity = || {
                let status = fs::read_to_string(thread.join("status")).unwrap();
                let lines = status.lines().filter(|l| l.starts_with("State") || l.contains("ctxt"));
                lines.collect::<Vec<_>>().join("\n")
            };
            // The thread must stay asleep, without one context switch, while the proxy goes on
            // polling.
            until(|| {
                let before = activity();
                (0..10).for_each(|_| for_a_while(|| member.proxy.turn().unwrap()));
                (before.contains("sleeping") && activity() == before).then_some(())
            });
        });
        until(|| gin_threads().is_empty().then_some(()));
        assert_eq!(Controls::of_cuda().count(c"stale_streams"), 0);
    });
}
