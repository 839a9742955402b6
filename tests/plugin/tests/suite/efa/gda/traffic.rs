//! What kernels do through the structs.

use std::sync::{Arc, Barrier};

use weft_host::{HostMemory, Memory, Pattern};
use weft_test_gpu::{Place, SEGMENT};
use weft_tests::{GpuMemory, KIB, gpu, until};

use super::{Action, Comm, Shape, Table, assert_all_to_all, gpu_memory, in_ranks, solo};
use crate::gin::team::assert_holds;

/// The tables and backend versions that meet: 2.31's library, and 2.32's with kernels of either.
const PAIRS: [(u8, i32); 3] = [(14, 1), (15, 1), (15, 2)];

fn assert_every_operation(comm: &Comm, barrier: &Barrier, shape: Shape) {
    const SIZE: usize = 70 * KIB + 5;
    let (me, next) = (comm.rank as u64, comm.next());
    let before = (comm.rank + comm.ranks - 1) as u64 % comm.ranks as u64;
    // A window may come before the contexts.
    let from = comm.register(&gpu_memory(SIZE, Pattern::Seeded(me))).unwrap();
    let contexts = comm.create(shape).unwrap();
    for kernel in (0..shape.contexts as usize).map(|context| contexts.kernel(context)) {
        let [plain, counted, back] =
            [(); 3].map(|()| comm.register(&gpu_memory(SIZE, Pattern::Blank)).unwrap());
        kernel.put(next, (&plain, 0), (&from, 0), SIZE, Action::NONE);
        kernel.flush();
        kernel.barrier(2, 0);
        assert_holds(&plain.memory, Pattern::Seeded(before));
        assert_eq!([0, 1].map(|index| kernel.read_signal(index)), [0; 2]);

        kernel.get(next, (&from, 0), (&back, 0), SIZE);
        kernel.flush();
        assert_holds(&back.memory, Pattern::Seeded(next as u64));
        assert_eq!(kernel.read_counter(0), 0);
        kernel.barrier(2, 1);

        kernel.put(
            next,
            (&counted, 0),
            (&from, 0),
            SIZE,
            Action { signal: Some(1), counter: Some(0) },
        );
        kernel.await_signal(1, 1);
        assert_holds(&counted.memory, Pattern::Seeded(before));
        until(|| (kernel.read_counter(0) == 1).then_some(()));

        kernel.put_value(next, (&plain, 8), 1000 + me, Some(0));
        kernel.await_signal(0, 1);
        assert_eq!(plain.memory.word(8), 1000 + before);
        kernel.reset_signal(0);
        kernel.flush();
        kernel.barrier(2, 2);
    }
    assert_all_to_all(comm, &contexts, barrier);
    assert!(!contexts.has_error());
}

#[test]
fn two_to_eight_ranks_do_every_operation_in_both_backend_versions() {
    solo("p5en", &[]).run(|rank| {
        for (version, backend) in PAIRS {
            let table = Table::init(version);
            for ranks in [2, 3, 5, 8].into_iter().filter(|ranks| version == 15 || *ranks == 2) {
                eprintln!("-- v{version}, backend version {backend}, {ranks} ranks");
                in_ranks(&table, ranks, |comm, barrier| {
                    assert_every_operation(comm, barrier, Shape { backend, ..Shape::SMALL })
                });
            }
        }
        let [first, second] = rank.counts(0, |counts| counts.counted_bytes);
        assert!(first > 0 && first == second, "the rails carried {first} and {second} bytes");
    });
}

#[test]
fn every_instance_type_that_has_it_does_every_operation() {
    for profile in ["p6-b200", "p6-b300"] {
        solo(profile, &[]).run(|_| {
            in_ranks(&Table::init(15), 2, |comm, barrier| {
                assert_every_operation(comm, barrier, Shape::SMALL)
            });
        });
    }
}

#[test]
fn short_queues_go_round_many_times() {
    const COUNT: usize = 150;
    solo("p5en", &[]).run(|_| {
        in_ranks(&Table::init(15), 2, |comm, _| {
            for backend in [1, 2] {
                let contexts = comm
                    .create(Shape { contexts: 1, queue_depth: 32, backend, ..Shape::SMALL })
                    .unwrap();
                let (to, kernel) = (
                    comm.register(&gpu_memory(8 * COUNT, Pattern::Blank)).unwrap(),
                    contexts.kernel(0),
                );
                for index in 0..COUNT {
                    kernel.put_value(comm.next(), (&to, 8 * index), index as u64, Some(0));
                    kernel.signal(comm.next(), 1);
                }
                (0..2).for_each(|index| kernel.await_signal(index, COUNT as u64));
                assert!((0..COUNT).all(|index| to.memory.word(8 * index) == index as u64));
                kernel.flush();
                kernel.barrier(2, 0);
                kernel.flush();
            }
        });
    });
}

#[test]
fn a_window_may_span_segments_or_lie_in_host_memory() {
    solo("p5en", &[]).run(|_| {
        in_ranks(&Table::init(15), 2, |comm, barrier| {
            let contexts = comm.create(Shape::SMALL).unwrap();
            let spanning: Arc<dyn Memory> =
                Arc::new(GpuMemory(gpu().alloc_vmm(&[Place::Gpu(0); 2]).unwrap()));
            let on_host: Arc<dyn Memory> = Arc::new(HostMemory::new(2 * SEGMENT).unwrap());
            let (from, range) = (
                comm.register(&gpu_memory(2 * KIB, Pattern::Seeded(1))).unwrap(),
                SEGMENT - KIB..SEGMENT + KIB,
            );
            for (context, memory) in [spanning, on_host].iter().enumerate() {
                let (to, kernel) = (comm.register(memory).unwrap(), contexts.kernel(context));
                kernel.put(
                    comm.next(),
                    (&to, range.start),
                    (&from, 0),
                    range.len(),
                    Action::signal(0),
                );
                kernel.await_signal(0, 1);
                Pattern::Seeded(1).check(&**memory, range.clone()).unwrap();
                kernel.flush();
                barrier.wait();
            }
        });
    });
}

#[test]
fn ranks_may_differ_in_their_signals_and_later_contexts_go_on_with_the_next_rail() {
    solo("p5en", &[]).run(|_| {
        in_ranks(&Table::init(15), 3, |comm, barrier| {
            let (signals, counters) = (1 + 2 * comm.rank as i32, 2 - comm.rank as i32);
            let shape = Shape { contexts: 1, signals, counters, ..Shape::SMALL };
            let all = [(); 3].map(|()| comm.create(shape).unwrap());
            assert_eq!(all.each_ref().map(|contexts| contexts.kernel(0).rail()), [0, 1, 0]);
            for contexts in &all {
                assert_all_to_all(comm, contexts, barrier);
                contexts.kernel(0).signal(2, 4);
                if comm.rank == 2 {
                    contexts.kernel(0).await_signal(4, 3);
                }
                contexts.kernel(0).flush();
                barrier.wait();
            }
        });
    });
}
