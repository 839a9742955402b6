//! Deregistering and closing: over and over, early, and with operations in flight.

use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use weft_host::gin::{Signal, Transfer, Version, Window};
use weft_host::{MemoryKind, Pattern, log};
use weft_tests::{Footprint, KIB, MIB, Rank, Rig, for_a_while, until};

use super::team::{KINDS, Member, Team, assert_holds};
use super::{Controls, solo};

/// More than the kernel, the simulator or the plugin buffers, so that it stays in flight.
const LARGE: usize = 16 * MIB;

/// The live registrations with the simulator's NICs, and the live allocations of the driver.
fn holdings(rank: &Rank) -> impl Fn() -> (Option<[u64; 4]>, u64) + Sync + use<> {
    let network = matches!(Rig::current(), Rig::Efa { .. }).then(|| rank.network());
    move || {
        let registrations =
            network.as_ref().map(|it| [0, 1, 2, 3].map(|nic| it.counts(0, nic).mrs));
        (registrations, Controls::of_cuda().count(c"allocations"))
    }
}

#[test]
fn a_hundred_window_cycles_leave_nothing_behind() {
    for test in [solo().only_on_tcp(), solo().on("p5", MemoryKind::Host)] {
        test.run(|rank| {
            let holdings = holdings(rank);
            Team::new(Version::Rma15, MemoryKind::Cuda, 2).run(|member| {
                let cycles = |member: &mut Member, count| {
                    for kind in KINDS.into_iter().cycle().take(count) {
                        member.kind = kind;
                        member.assert_all_to_all();
                    }
                    member.sync();
                };
                cycles(member, 4);
                let before = (member.rank == 0).then(|| (Footprint::take(), holdings()));
                member.sync();
                cycles(member, 100);
                if let Some((footprint, held)) = before {
                    footprint.assert_nothing_left();
                    assert_eq!(holdings(), held);
                }
            });
        });
    }
}

#[test]
fn collcomm_cycles_leave_nothing_behind() {
    solo().run(|rank| {
        let (team, holdings) = (Team::new(Version::Rma15, MemoryKind::Cuda, 2), holdings(rank));
        team.run(Member::assert_all_to_all);
        let (footprint, held) = (Footprint::take(), holdings());
        (0..3).for_each(|_| team.run(Member::assert_all_to_all));
        // A listener that never connects goes too.
        drop(team.listen());
        footprint.assert_nothing_left();
        assert_eq!(holdings(), held);
    });
}

/// Runs `body` with each kind of window. Ranks may fail, and warn of it.
fn run_rough(rank: &Rank, body: impl Fn(Member) + Sync) {
    let _running = rank.init();
    for kind in KINDS {
        Team::new(Version::Rma15, kind, 2).run_and_leave(&body);
    }
    log::take();
}

/// Has both ranks put, get and signal over all of a new window. When it returns, some operations have
/// landed and others are in flight.
fn start_traffic(member: &mut Member) -> Window {
    const PIECE: usize = LARGE / 16;
    let window = member.register(&member.memory(LARGE, Pattern::Blank));
    let (peer, own) = (member.next(), member.window(PIECE, Pattern::Seeded(1)));
    let post = |member: &mut Member, part: Range<usize>| {
        for start in part.step_by(2 * PIECE) {
            let (first, second) = (window.at(start), window.at(start + PIECE));
            let put = Transfer::new(own.at(0), peer, first, PIECE);
            member.proxy.put_signal(0, put, Signal::inc(window.at(LARGE - 8))).unwrap();
            member.proxy.get(0, Transfer::new(second, peer, own.at(0), PIECE)).unwrap();
            member.proxy.put(0, Transfer::new(second, peer, first, KIB)).unwrap();
        }
    };
    post(member, 0..LARGE / 2);
    member.turn_until(|_| Pattern::Blank.check(&**window.memory(), 0..PIECE).is_err());
    let have_all_come = member.arrive();
    member.turn_until(|_| have_all_come());
    // The first half may have ended while this rank waited. Neither rank drives the second half.
    post(member, LARGE / 2..LARGE);
    member.meet();
    window
}

#[test]
fn a_window_is_not_touched_after_it_is_deregistered_with_operations_in_flight() {
    solo().run(|rank| {
        for leavers in [0..1, 0..2] {
            run_rough(rank, |mut member| {
                let window = start_traffic(&mut member);
                let (memory, leaves) =
                    (Arc::clone(window.memory()), leavers.contains(&member.rank));
                if leaves {
                    window.deregister().unwrap();
                    Pattern::Blank.fill(&*memory, 0..LARGE);
                }
                // Every request ends, one way or the other.
                until(|| {
                    (member.proxy.test().is_err() || member.proxy.outstanding() == 0).then_some(())
                });
                let have_all_come = member.arrive();
                until(|| {
                    let _ = member.proxy.turn();
                    have_all_come().then_some(())
                });
                if leaves {
                    assert_holds(&memory, Pattern::Blank);
                }
            });
        }
    });
}

/// With a put, the window is still in use when the GPU stalls, so its deregistration aborts the comm.
#[test]
fn a_deregistration_that_waits_for_the_gpu_holds_up_no_other_call() {
    const STALL: Duration = Duration::from_millis(1500);
    for with_a_put in [false, true] {
        solo().only_on_tcp().run(|_| {
            Team::new(Version::Rma15, MemoryKind::Cuda, 1).run_and_leave(|mut member| {
                let (driver, signals) = (Controls::of_cuda(), member.signals(1));
                let window = member.register(&member.memory(2 * KIB, Pattern::Blank));
                let waits = driver.count(c"cuStreamSynchronize");
                driver.set(c"FAKE_CUDA_STALLED", c"1");
                match with_a_put {
                    true => {
                        member.proxy.put(0, Transfer::new(window.at(0), 0, window.at(KIB), KIB))
                    }
                    false => member.proxy.signal(0, 0, Signal::inc(signals.at(0))),
                }
                .unwrap();
                member.turn_until(|_| driver.count(c"cuStreamSynchronize") > waits);

                let (_memory, start) = (Arc::clone(window.memory()), Instant::now());
                thread::scope(|scope| {
                    let leaver = scope.spawn(|| window.deregister().unwrap());
                    let proxy = &mut member.proxy;
                    let caller = scope.spawn(move || {
                        while start.elapsed() < STALL {
                            let _ = proxy.progress();
                            thread::sleep(Duration::from_millis(5));
                        }
                    });
                    while !caller.is_finished() && start.elapsed() < 6 * STALL {
                        thread::sleep(Duration::from_millis(10));
                    }
                    let finished = (caller.is_finished(), leaver.is_finished());
                    driver.set(c"FAKE_CUDA_STALLED", c"0");
                    assert_eq!(finished, (true, false), "the other calls, and the deregistration");
                });
            });
            log::take();
        });
    }
}

#[test]
fn closing_and_freeing_with_operations_in_flight_is_safe() {
    solo().run(|rank| {
        run_rough(rank, |mut member| {
            let window = start_traffic(&mut member);
            if member.rank == 1 {
                // Rank 1 goes on for a moment against a rank that is gone.
                (0..5).for_each(|_| for_a_while(|| drop(member.proxy.turn())));
            }
            // This frees the memory too, so that a late access faults.
            window.deregister().unwrap();
            member.close();
        });
        Team::new(Version::Rma15, MemoryKind::Cuda, 2).run(Member::assert_all_to_all);
    });
}

/// NCCL's ranks do not wait for each other before they destroy a communicator.
#[test]
fn a_rank_may_close_as_soon_as_its_requests_are_done() {
    solo().run(|rank| {
        let _running = rank.init();
        for kind in KINDS {
            Team::new(Version::Rma15, kind, 2).run_and_leave(|mut member| {
                let contents = [Pattern::Seeded(1), Pattern::Blank][member.rank];
                let (window, signals) = (member.window(MIB, contents), member.signals(1));
                if member.rank == 0 {
                    let put = Transfer::new(window.at(0), 1, window.at(0), MIB);
                    member.proxy.put_signal(0, put, Signal::inc(signals.at(0))).unwrap();
                    member.drain();
                } else {
                    member.await_signal(&signals, 0, 1);
                    assert_holds(window.memory(), Pattern::Seeded(1));
                    (0..5).for_each(|_| for_a_while(|| member.proxy.turn().unwrap()));
                    assert_eq!(member.proxy.has_error(), Ok(Some(false)));
                }
                drop((window, signals));
                member.close();
            });
        }
    });
}
