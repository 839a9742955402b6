//! What GPU-driven GIN takes of the NICs, the GPU and the process, and that it gives all of that
//! back.

use std::time::Duration;
use std::{env, mem};

use weft_host::{Code, Pattern, log};
use weft_tests::{Footprint, KIB, MIB, Test, assert_carries, connect_locally};

use super::{Shape, Table, assert_all_to_all, fill_the_pool, for_gda, gpu_memory, in_ranks, solo};
use crate::assert_contains;
use crate::efa::since;
use crate::faults::holdings::Holdings;
use crate::gin::Controls;

const DEEP_EP: Shape = Shape { contexts: 11, signals: 21, counters: 0, ..Shape::SMALL };

/// Each cycle makes contexts and windows, uses them and closes them. Every tenth has a new comm too.
#[test]
fn a_thousand_cycles_leave_nothing() {
    const IN_A_COMM: u32 = 10;
    let cycles = env::var("PLUGIN_TEST_CYCLES").map_or(1000, |it| it.parse().unwrap());
    let test = solo("p6-b200", &[("EFA_SIM_FAST", "1")]);
    test.allowing(Duration::from_millis(200) * cycles).run(|rank| {
        let table = Table::init(15);
        let live = |_| {
            in_ranks(&table, 2, |comm, barrier| {
                for turn in 0..IN_A_COMM {
                    let backend = 1 + turn as i32 % 2;
                    let contexts = comm
                        .create(Shape {
                            contexts: 1,
                            signals: 1,
                            counters: 0,
                            queue_depth: 32,
                            backend,
                        })
                        .unwrap();
                    assert_all_to_all(comm, &contexts, barrier);
                    // NCCL leaves these to `closeColl` unless the application destroys its device communicator.
                    if turn == 0 {
                        mem::forget(contexts);
                    }
                }
            });
            assert_eq!(log::take_warnings(), [""; 0]);
            log::take();
        };
        fill_the_pool(&table);
        (0..2).for_each(live);
        let before = Holdings::take(rank);
        (0..cycles.div_ceil(IN_A_COMM)).for_each(live);
        before.assert_same(rank);
        assert!(before.heap_growth() < 128 * KIB, "the heap grew by {}", before.heap_growth());
    });
}

/// Each rank is a host, so that it has its NICs to itself as a GPU of p5en does.
#[test]
fn the_shape_of_deep_ep_fits_beside_communicators_in_little_memory_and_few_descriptors() {
    for_gda(Test::pair(), "p5en", &[]).env_of(1, "EFA_SIM_HOST", "1").run(|rank| {
        let (table, driver) = (Table::init(15), Controls::of_cuda());
        let communicators = [(); 8].map(|()| connect_locally(&rank.init(), 0));
        let (listener, handle) = table.listen(0).unwrap();
        let handles: Vec<_> =
            rank.gather("handles", &handle).into_iter().map(|it| it.try_into().unwrap()).collect();
        let comm = listener.connect(&handles, rank.index).unwrap();
        let queue_pairs = || rank.counts::<2>(rank.index, |counts| counts.qps);
        let (footprint, bytes, before) =
            (Footprint::take(), driver.count(c"gpu_bytes"), queue_pairs());

        let contexts = comm.create(DEEP_EP).unwrap();
        let (bytes, descriptors) = (driver.count(c"gpu_bytes") - bytes, footprint.additions());
        eprintln!(
            "-- {bytes} bytes of GPU memory, {descriptors:?}, {:?} queue pairs",
            queue_pairs()
        );
        assert_eq!(since(before, queue_pairs()), [6 * 21 + 1, 5 * 21 + 1]);
        assert_eq!((bytes, descriptors.len()), (2 * MIB as u64, 1));

        let window = comm.register(&gpu_memory(8 * KIB, Pattern::Blank)).unwrap();
        for (context, index) in
            (0..11).flat_map(|context| (0..21).map(move |index| (context, index)))
        {
            contexts.kernel(context).put_value(
                comm.next(),
                (&window, 8 * (21 * context + index)),
                index as u64,
                Some(index as u64),
            );
        }
        for kernel in (0..11).map(|context| contexts.kernel(context)) {
            (0..21).for_each(|index| kernel.await_signal(index, 1));
            kernel.flush();
        }
        assert!((0..11 * 21).all(|at| window.memory.word(8 * at) == at as u64 % 21));
        communicators.iter().for_each(|(sender, receiver)| assert_carries(sender, receiver));
        rank.barrier();
    });
}

/// Rank 1 asks for `shape`, and its error must have all of `parts`. The others ask for a small one.
fn assert_refused_on_all(test: Test, shape: Shape, code: Code, parts: &[&str]) {
    test.run(|rank| {
        let network = rank.network();
        in_ranks(&Table::init(15), 3, |comm, barrier| {
            let peaks = || [0, 1].map(|nic| network.counts(0, nic).peak_qps);
            let (before, small) = (
                peaks(),
                Shape { contexts: shape.contexts.max(1), signals: 1, backend: 1, ..Shape::SMALL },
            );
            let error = comm.create(if comm.rank == 1 { shape } else { small }).err().unwrap();
            assert_eq!(error.code(), Some(if comm.rank == 1 { code } else { Code::RemoteError }));
            assert_eq!(peaks(), before, "it failed late");
            barrier.wait();
            assert_all_to_all(comm, &comm.create(Shape { contexts: 1, ..small }).unwrap(), barrier);
        });
        let warnings = log::take_warnings();
        assert_eq!(warnings.len(), 3, "{warnings:#?}");
        assert_eq!(warnings.iter().filter(|it| it.contains("rank 1 has failed on ")).count(), 2);
        warnings
            .iter()
            .for_each(|warning| parts.iter().for_each(|part| assert_contains(warning, part)));
    });
}

#[test]
fn a_shape_that_does_not_fit_fails_at_once_on_all_ranks_with_the_arithmetic() {
    let (p5en, usage) = (|variables| solo("p5en", variables), Code::InvalidUsage);
    let large = Shape { signals: 64, ..DEEP_EP };
    assert_refused_on_all(
        p5en(&[]),
        large,
        usage,
        &["6 x max(64, 2 + 0) + 1 = 385 queue pairs", "256"],
    );
    assert_refused_on_all(
        p5en(&[("WEFT_MAX_QUEUE_PAIRS", "100")]),
        DEEP_EP,
        usage,
        &["= 127 queue pairs", "WEFT_MAX_QUEUE_PAIRS"],
    );
    assert_refused_on_all(
        p5en(&[("EFA_SIM_MAX_COUNTERS", "100")]),
        DEEP_EP,
        usage,
        &["6 x (21 + 2 + 0) = 138 counters", "has 100"],
    );
}

#[test]
fn a_request_that_cannot_be_served_fails_on_all_ranks() {
    for backend in [0, 3] {
        assert_refused_on_all(
            solo("p5en", &[]),
            Shape { backend, ..Shape::SMALL },
            Code::InvalidUsage,
            &["NCCL_GIN_TYPE=2"],
        );
    }
    for shape in [Shape { contexts: 0, ..Shape::SMALL }, Shape { signals: -1, ..Shape::SMALL }] {
        assert_refused_on_all(
            solo("p5en", &[]),
            shape,
            Code::InvalidArgument,
            &["there can be no"],
        );
    }
    let old = solo("p5en", &[("EFA_SIM_LIBFABRIC", "2.6")]).only_on_simulator();
    assert_refused_on_all(old, Shape::SMALL, Code::InvalidUsage, &["wide work requests"]);
}
