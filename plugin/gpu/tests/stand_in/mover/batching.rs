//! How few driver calls a batch takes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::iter;
use std::sync::atomic::{AtomicU64, Ordering};

use weft_gpu::{Job, MoverOptions};
use weft_test_gpu::SEGMENT;

use super::*;

const PIECE: usize = 8 << 10;

#[test]
fn a_batch_of_one_reads_and_stores_each_signal_by_itself() {
    let rig = Rig::new(&[]);
    let device = rig.gpu.alloc(8).unwrap();
    for batch in [0, 1] {
        let mover = rig.start(MoverOptions { batch, ..MoverOptions::default() });
        let calls = rig.run_together(&mover, [add(&device, 0, 1); 50]);
        assert_eq!(calls, Calls { uploads: 0, downloads: 50, stores: 50, waits: 100 });
    }
    assert_eq!(word(&device, 0), 100);
}

#[test]
fn adds_to_one_word_are_coalesced_up_to_the_size_of_a_batch() {
    let rig = Rig::new(&[]);
    let device = rig.gpu.alloc(8).unwrap();
    let calls = rig.run_together(&rig.mover(), iter::repeat_n(add(&device, 0, 3), 2049));
    assert_eq!(calls, Calls { uploads: 0, downloads: 3, stores: 3, waits: 6 });
    assert_eq!(word(&device, 0), 3 * 2049);
}

#[test]
fn neighbouring_words_are_read_together() {
    let rig = Rig::new(&[]);
    let device = rig.gpu.alloc(512).unwrap();
    let calls =
        rig.run_together(&rig.mover(), (0..640).map(|i| add_from(i % 64, &device, i % 64 * 8, 1)));
    assert_eq!(calls, Calls { uploads: 0, downloads: 2, stores: 64, waits: 2 });
    assert!((0..64).all(|i| word(&device, i * 8) == 10));
}

#[test]
fn a_huge_batch_of_scattered_words_is_applied_in_parts() {
    let rig = Rig::new(&[]);
    let device = rig.gpu.alloc(1500 * 256).unwrap();
    let offsets = || (0..1500).flat_map(|block| [block * 256, block * 256 + 248]);
    let mover = rig.start(MoverOptions { batch: usize::MAX, ..MoverOptions::default() });
    let calls = rig.run_together(&mover, offsets().map(|at| add(&device, at, at as u64 + 1)));
    assert_eq!(calls, Calls { uploads: 0, downloads: 1500, stores: 3000, waits: 6 });
    assert!(offsets().all(|at| word(&device, at) == at as u64 + 1));
}

#[test]
fn pieces_that_adjoin_on_both_sides_are_one_copy_even_across_segments() {
    let rig = Rig::new(&[]);
    let (mover, device) = (rig.mover(), rig.gpu.alloc_segments(3).unwrap());
    let (len, start) = (300 * PIECE, SEGMENT - 100);
    let (mut out, mut back) = (patterned(&mover, len), mover.pin(len).unwrap());
    let pieces = || (0..len).step_by(PIECE);
    let up = pieces().map(|at| upload(&out, at, &device, start + at, PIECE));
    let down = pieces().map(|at| download(&device, start + at, &back, at, PIECE));
    let calls = rig.run_together(&mover, up.chain(down));
    assert_eq!(calls, Calls { uploads: 1, downloads: 1, stores: 0, waits: 1 });
    assert!(device.read(start, len).unwrap() == bytes(&mut out)[..len]);
    assert!(bytes(&mut back)[..len] == bytes(&mut out)[..len]);
}

#[test]
fn pieces_that_adjoin_on_one_side_stay_apart_and_share_a_wait() {
    let rig = Rig::new(&[]);
    let (mover, device) = (rig.mover(), rig.gpu.alloc(8).unwrap());
    let host = patterned(&mover, 16);
    let jobs = [(0, 0), (2, 4), (8, 6)].map(|(from, to)| upload(&host, from, &device, to, 2));
    assert_eq!(rig.run_together(&mover, jobs), Calls { uploads: 3, waits: 1, ..Calls::default() });
    assert_eq!(device.read(0, 8).unwrap(), [1, 2, 0, 0, 3, 4, 9, 10]);
}

#[test]
fn pieces_in_two_allocations_that_touch_both_land() {
    let rig = Rig::new(&[]);
    let (first, second) = (rig.gpu.alloc(SEGMENT).unwrap(), rig.gpu.alloc(SEGMENT).unwrap());
    assert_eq!(second.address(), first.address() + SEGMENT as u64);
    let mover = rig.mover();
    let host = patterned(&mover, 4);
    let jobs = [upload(&host, 0, &first, SEGMENT - 2, 2), upload(&host, 2, &second, 0, 2)];
    rig.run_together(&mover, jobs);
    assert_eq!([first.read(SEGMENT - 2, 2), second.read(0, 2)], [Ok(vec![1, 2]), Ok(vec![3, 4])]);
}

#[test]
fn signals_between_the_pieces_cost_no_further_copies_or_waits() {
    let rig = Rig::new(&[]);
    let (mover, device) = (rig.mover(), rig.gpu.alloc(SEGMENT).unwrap());
    let host = patterned(&mover, 100 * 64);
    let put = |at| [upload(&host, at, &device, 8 + at, 64), add(&device, 0, 1)];
    let calls = rig.run_together(&mover, (0..100).flat_map(|i| put(i * 64)));
    assert_eq!(calls, Calls { uploads: 1, downloads: 1, stores: 1, waits: 2 });
}

#[test]
fn an_empty_copy_completes_without_a_call() {
    let rig = Rig::new(&[]);
    let jobs = [Job::Upload { from: 0, to: 0, len: 0 }, Job::Download { from: 0, to: 0, len: 0 }];
    assert_eq!(rig.run_together(&rig.mover(), jobs), Calls::default());
}

/// Counts the allocations of the threads that have a counter.
struct Counting;

thread_local!(static COUNTER: Cell<Option<&'static AtomicU64>> = const { Cell::new(None) });

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        COUNTER.get().inspect(|counter| _ = counter.fetch_add(1, Ordering::Relaxed));
        // SAFETY: the caller's duties are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's duties are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn only_the_queue_allocates_and_only_by_blocks() {
    static BY_THREAD: AtomicU64 = AtomicU64::new(0);
    static BY_CALLER: AtomicU64 = AtomicU64::new(0);
    // The thread logs once that it stores by copies, which is the chance to give it a counter.
    let rig = Rig::new(&[("FAKE_CUDA_MISSING", "cuStreamWriteValue64")]);
    let count_and_allocate = |line: String| {
        COUNTER.set(Some(&BY_THREAD));
        drop(std::hint::black_box(line.repeat(2)));
    };
    let mover = rig.mover();
    let (host, device) = (patterned(&mover, 8), rig.gpu.alloc(4096).unwrap());
    let put = |i: usize| [upload(&host, 0, &device, 0, 8), add(&device, 8 + i % 100 * 8, 1)];
    on_log(count_and_allocate, || run(&mover, put(0))).unwrap();
    assert!(BY_THREAD.swap(0, Ordering::Relaxed) > 0, "the thread is not being counted");

    COUNTER.set(Some(&BY_CALLER));
    run(&mover, (0..1550).flat_map(put)).unwrap();
    COUNTER.set(None);
    let [thread, caller] = [&BY_THREAD, &BY_CALLER].map(|count| count.load(Ordering::Relaxed));
    assert!(thread <= 4 && caller <= 104, "{thread} and {caller} allocations for 3100 jobs");
}
