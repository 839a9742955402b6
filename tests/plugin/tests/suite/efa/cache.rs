//! The registration cache, seen by counting the regions that a NIC holds.

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use nccl_sys::NCCL_PTR_CUDA;
use weft_host::MemoryKind::{Cuda, Host};
use weft_host::{Comm, Memory, RecvComm, Registration, SendComm};
use weft_test_gpu::{Buffer, Place, SEGMENT};
use weft_tests::{GpuMemory, KIB, MIB, Rank, Rig, gpu};

use super::{Start, Variables, assert_copies, solo};

/// A connection, with a buffer to send from.
struct Fixture<'a> {
    rank: &'a Rank,
    start: Start,
    connection: (SendComm, RecvComm),
    source: Registration,
    regions_at_first: u64,
}

impl<'a> Fixture<'a> {
    fn new(rank: &'a Rank) -> Self {
        let start = Start::quiet(rank);
        let (connection, size) = (start.connect(), 2 * SEGMENT);
        let source = connection.0.register(&Rig::current().memory(size), 0..size).unwrap();
        let regions_at_first = rank.network().counts(0, 0).mrs;
        Self { rank, start, connection, source, regions_at_first }
    }

    /// Runs `body` with a buffer of host memory, and with one of GPU memory.
    fn with_each_kind(variables: Variables, body: impl Fn(&Fixture, &Arc<dyn Memory>) + Sync) {
        for buffers in [Host, Cuda] {
            solo("p6-b200", buffers, variables)
                .run(|rank| body(&Fixture::new(rank), &Rig::current().memory(MIB)));
        }
    }

    /// How many regions the test's own registrations hold open.
    fn regions(&self) -> u64 {
        self.rank.network().counts(0, 0).mrs - self.regions_at_first
    }

    /// Registers `range` for receiving, and checks that a message gets there.
    #[track_caller]
    fn register(&self, memory: &Arc<dyn Memory>, range: Range<usize>) -> Registration {
        let target = self.connection.1.register(memory, range.clone()).unwrap();
        assert_copies(&self.connection, [&self.source, &target], range);
        target
    }
}

#[test]
fn ranges_inside_a_live_handle_share_its_region_until_the_last_is_gone() {
    Fixture::with_each_kind(&[], |it, memory| {
        let whole = it.register(memory, 0..MIB);
        let again = it.register(memory, 0..MIB);
        let part = it.register(memory, 4097..70_000);
        let on_another_comm = it.start.connect().1.register(memory, KIB..MIB).unwrap();
        assert_eq!(it.regions(), 1);

        drop((whole, again, on_another_comm));
        assert_eq!(it.regions(), 1);
        assert_copies(&it.connection, [&it.source, &part], 4097..70_000);
        drop(part);
        assert_eq!(it.regions(), 0);
    });
}

#[test]
fn a_range_that_sticks_out_or_is_for_sending_gets_a_region_of_its_own() {
    Fixture::with_each_kind(&[], |it, memory| {
        let _live = [KIB..MIB - 1, KIB - 1..2 * KIB, 2 * KIB..MIB].map(|r| it.register(memory, r));
        assert_eq!(it.regions(), 3);
        let _for_sending = it.connection.0.register(memory, KIB..MIB - 1).unwrap();
        assert_eq!(it.regions(), 4);
    });
}

/// The rest of the region may have been freed and mapped anew, which a NIC would not notice.
#[test]
fn the_part_of_a_region_whose_handle_is_gone_is_not_shared() {
    Fixture::with_each_kind(&[], |it, memory| {
        let whole = it.register(memory, 0..MIB);
        let _head = it.register(memory, 0..128 * KIB);
        drop(whole);
        let _inside_the_head = it.register(memory, KIB..2 * KIB);
        assert_eq!(it.regions(), 1);
        let _tail = it.register(memory, 512 * KIB..MIB);
        assert_eq!(it.regions(), 2);
    });
}

#[test]
fn with_the_cache_off_nothing_is_shared() {
    Fixture::with_each_kind(&[("WEFT_MR_CACHE_DISABLE", "1")], |it, memory| {
        let live = [0..MIB, 0..MIB, KIB..2 * KIB].map(|range| it.register(memory, range));
        assert_eq!(it.regions(), 3);
        drop(live);
        assert_eq!(it.regions(), 0);
    });
}

/// Registers all of `buffer` with a handle that lasts as long as `comm`, and does not keep the
/// buffer alive.
fn leak_a_handle(comm: &Comm, buffer: &Buffer) {
    let (table, data, mut mhandle) = (comm.table(), buffer.as_ptr(), null_mut());
    // SAFETY: the memory is live, and no transfer will name the handle.
    unsafe { table.reg_mr(comm.raw(), data, buffer.size(), NCCL_PTR_CUDA, &mut mhandle) }.unwrap();
}

/// Has `replace` put other memory at the address of a buffer that is still registered, and checks
/// that the new memory gets a region of its own.
fn assert_sees_the_change(new: fn() -> Buffer, replace: fn(Buffer) -> Buffer) {
    for disables_dmabuf in ["0", "1"] {
        solo("p6-b200", Cuda, &[("WEFT_DISABLE_DMABUF", disables_dmabuf)]).run(|rank| {
            let (it, old) = (Fixture::new(rank), new());
            leak_a_handle(&it.connection.1, &old);
            let (address, size) = (old.address(), old.size());
            let fresh = replace(old);
            assert_eq!(fresh.address(), address);
            let _registration = it.register(&(Arc::new(GpuMemory(fresh)) as _), 0..size);
            assert_eq!(it.regions(), 2);
        });
    }
}

#[test]
fn a_gpu_address_that_is_freed_and_reused_under_a_live_handle_is_registered_anew() {
    let new = || gpu().alloc(MIB).unwrap();
    assert_sees_the_change(new, |old| {
        drop(old);
        gpu().alloc(MIB).unwrap()
    });
}

#[test]
fn a_later_vmm_segment_that_is_remapped_under_a_live_handle_is_registered_anew() {
    let new = || gpu().alloc_segments(2).unwrap();
    assert_sees_the_change(new, |mut buffer| {
        buffer.remap(1, Place::Gpu(0)).unwrap();
        buffer
    });
}

#[test]
fn dmabufs_from_nccl_share_a_region_with_each_other_but_not_with_ours() {
    solo("p6-b200", Cuda, &[]).run(|rank| {
        let (it, buffer) = (Fixture::new(rank), gpu().alloc(MIB).unwrap());
        let fds = [(); 2].map(|()| buffer.export(0, MIB).unwrap());
        let memory: Arc<dyn Memory> = Arc::new(GpuMemory(buffer));
        let _ours = it.register(&memory, 0..MIB);
        let theirs = fds.map(|fd| it.connection.1.register_dma_buf(&memory, 0..MIB, fd).unwrap());
        assert_eq!(it.regions(), 2);
        assert_copies(&it.connection, [&it.source, &theirs[1]], 0..MIB);
    });
}
