//! Registering GPU memory, with a DMA-BUF from NCCL and without.

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::Arc;

use libloading::Library;
use nccl_sys::{NCCL_PTR_CUDA, ncclNet_v11_t};
use rustix::param::page_size;
use weft_host::MemoryKind::Cuda;
use weft_host::raw::Opaque;
use weft_host::{Code, Comm, Memory, Pattern, RecvComm, SendComm, log};
use weft_test_gpu::{Buffer, Place, SEGMENT};
use weft_tests::{Footprint, GpuMemory, KIB, MIB, Rank, artifacts, gpu, post, until};

use super::{Start, Variables, assert_copies, since, solo};
use crate::{assert_contains, assert_fails};

type Connection = (SendComm, RecvComm);

/// Runs `body` on p5, with a connection whose device has four rails.
fn connected(variables: Variables, body: impl Fn(&Rank, &Connection) + Sync) {
    solo("p5", Cuda, variables).run(|rank| body(rank, &Start::quiet(rank).connect()));
}

fn memory(buffer: weft_test_gpu::Result<Buffer>) -> Arc<dyn Memory> {
    Arc::new(GpuMemory(buffer.unwrap()))
}

/// Registers `range` of two new buffers by plain `regMr`, and moves it from one to the other.
#[track_caller]
fn assert_usable(connection: &Connection, new: impl Fn() -> Arc<dyn Memory>, range: Range<usize>) {
    let from = connection.0.register(&new(), range.clone()).unwrap();
    let to = connection.1.register(&new(), range.clone()).unwrap();
    assert_copies(connection, [&from, &to], range);
}

/// The registrations that `work` makes on each rail, by DMA-BUF and by GPU address.
fn registrations(rank: &Rank, work: impl FnOnce()) -> [[u64; 4]; 2] {
    let by_dmabuf = || rank.counts(0, |it| it.dmabuf_registrations);
    let by_address = || rank.counts(0, |it| it.gpu_address_registrations);
    let before = [by_dmabuf(), by_address()];
    work();
    [since(before[0], by_dmabuf()), since(before[1], by_address())]
}

#[test]
fn a_dmabuf_from_nccl_is_registered_on_every_rail_and_may_be_closed_at_once() {
    connected(&[], |rank, connection| {
        let range = page_size()..MIB - 3;
        let register = |comm: &Comm| {
            let buffer = gpu().alloc(MIB).unwrap();
            let fd = buffer.export(range.start, range.len()).unwrap();
            comm.register_dma_buf(&memory(Ok(buffer)), range.clone(), fd).unwrap()
        };
        let made = registrations(rank, || {
            let (from, to) = (register(&connection.0), register(&connection.1));
            assert_copies(connection, [&from, &to], range.clone());
            assert_copies(connection, [&from, &to], 300 * KIB + 1..320 * KIB);
        });
        assert_eq!(made, [[2; 4], [0; 4]]);
    });
}

/// Registers `range` of `buffer` through a DMA-BUF that starts at `base`, and closes that.
fn register_at_offset(comm: &Comm, buffer: &Buffer, base: usize, range: &Range<usize>) -> Opaque {
    let (fd, mut mhandle) = (buffer.export(base, range.end - base).unwrap(), null_mut());
    let (data, offset) = (buffer.as_ptr().wrapping_byte_add(range.start), range.start - base);
    // SAFETY: the library is loaded already, the symbol is that table, and the memory is live.
    let result = unsafe {
        let library = Library::new(artifacts::library()).unwrap();
        let table = **library.get::<*const ncclNet_v11_t>(b"ncclNetPlugin_v11\0").unwrap();
        let (register, fd) = (table.regMrDmaBuf.unwrap(), fd.as_raw_fd());
        register(comm.raw(), data, range.len(), NCCL_PTR_CUDA, offset as u64, fd, &mut mhandle)
    };
    Code::check("regMrDmaBuf", result).unwrap();
    mhandle
}

#[test]
fn the_memory_may_start_at_any_offset_into_its_dmabuf() {
    connected(&[], |_, (sender, receiver)| {
        let page = page_size();
        for (base, start) in [(0, 2 * page), (page, page + 5), (page, 3 * page + 129)] {
            let (range, table) = (start..start + 600 * KIB, sender.table());
            let [from, to] = [(); 2].map(|()| GpuMemory(gpu().alloc(MIB).unwrap()));
            Pattern::Seeded(1).fill(&from, range.clone());
            Pattern::Blank.fill(&to, 0..MIB);
            let from_handle = register_at_offset(sender, &from.0, base, &range);
            let mut to_handle = register_at_offset(receiver, &to.0, base, &range);
            let [source, mut target] =
                [&from, &to].map(|it| it.0.as_ptr().wrapping_byte_add(start));
            let (mut size, mut requests) = (range.len(), [null_mut(); 2]);

            // SAFETY: the comms, buffers and handles are live, and each request until it is done.
            unsafe {
                let (comm, request) = (receiver.raw(), &mut requests[0]);
                table
                    .irecv(comm, 1, &mut target, &mut size, &mut 0, &mut to_handle, request)
                    .unwrap();
                post(|| {
                    table.isend(sender.raw(), source, size, 0, from_handle, &mut requests[1])?;
                    Ok((!requests[1].is_null()).then_some(()))
                });
                for request in requests {
                    let mut done = 0;
                    until(|| {
                        table.test(request, &mut done, null_mut()).unwrap();
                        (done == 1).then_some(())
                    });
                }
                table.dereg_mr(sender.raw(), from_handle).unwrap();
                table.dereg_mr(receiver.raw(), to_handle).unwrap();
            }
            Pattern::Blank.check(&to, 0..range.start).unwrap();
            Pattern::Blank.check(&to, range.end..MIB).unwrap();
            Pattern::Seeded(1).check(&to, range).unwrap();
        }
    });
}

#[test]
fn plain_registration_exports_unaligned_memory_and_keeps_no_descriptor() {
    connected(&[], |rank, connection| {
        let (page, new) = (page_size(), || memory(gpu().alloc(MIB)));
        for range in [1..MIB - 1, page - 1..page + 1, page + 7..page + 8, 0..MIB] {
            let made = registrations(rank, || assert_usable(connection, new, range));
            assert_eq!(made, [[2; 4], [0; 4]]);
        }
        let before = Footprint::take();
        let _registration = connection.0.register(&new(), 0..MIB).unwrap();
        before.assert_nothing_left();
    });
}

#[test]
fn plain_registration_spans_several_vmm_segments() {
    connected(&[], |rank, connection| {
        let (new, range) = (|| memory(gpu().alloc_segments(3)), SEGMENT - 100..2 * SEGMENT + 100);
        let made = registrations(rank, || assert_usable(connection, new, range));
        assert_eq!(made, [[2; 4], [0; 4]]);
    });
}

#[test]
fn plain_registration_falls_back_to_the_address_when_a_dmabuf_is_refused() {
    connected(&[], |rank, connection| {
        let new = || memory(gpu().alloc(MIB));
        rank.network().inject("call register_dmabuf 1+").unwrap();
        let made = registrations(rank, || assert_usable(connection, new, 1..MIB));
        assert_eq!(made, [[0; 4], [2; 4]]);

        rank.network().inject("call register_gpu_address 1+").unwrap();
        let warning = assert_fails(Code::SystemError, connection.0.register(&new(), 0..MIB));
        assert_contains(&warning, "nor by address");
    });
}

#[test]
fn a_registration_that_fails_on_one_rail_is_undone_on_the_others() {
    connected(&[("WEFT_DISABLE_DMABUF", "1")], |rank, connection| {
        let (new, open) = (|| memory(gpu().alloc(MIB)), || rank.counts::<4>(0, |it| it.mrs));
        let before = open();
        rank.network().inject("call register_gpu_address 3+").unwrap();
        assert_fails(Code::SystemError, connection.1.register(&new(), 0..MIB));
        assert_eq!(open(), before);
        rank.network().inject("clear").unwrap();
        assert_usable(connection, new, 0..MIB);
    });
}

#[test]
fn memory_that_a_nic_cannot_use_is_refused_with_the_reason() {
    connected(&[], |rank, connection| {
        for (buffer, why) in [
            (gpu().alloc_managed(MIB), "managed memory (cudaMallocManaged)"),
            (gpu().alloc_pinned(MIB), "is not GPU memory"),
            (gpu().alloc_vmm(&[Place::GpuWithoutRdma(0)]), "not capable of GPUDirect RDMA"),
            (gpu().alloc_vmm(&[Place::Gpu(0), Place::Hole]), "run past their allocation"),
            (gpu().alloc_vmm(&[Place::Gpu(0), Place::Host]), "register each part"),
        ] {
            let memory = memory(buffer);
            let made = registrations(rank, || {
                let result = connection.1.register(&memory, 0..memory.size());
                assert_contains(&assert_fails(Code::InvalidArgument, result), why);
            });
            assert_eq!(made, [[0; 4]; 2]);
        }
        assert_usable(connection, || memory(gpu().alloc(MIB)), 0..MIB);
    });
}

#[test]
fn registering_leaves_the_threads_cuda_context_as_it_was() {
    connected(&[], |_, connection| {
        let cuda = weft_test_gpu::Cuda::load(None).unwrap();
        let other = cuda.primary(1).unwrap();
        for current in [Some(&other), None] {
            current.map_or_else(|| cuda.clear_current(), |it| it.make_current()).unwrap();
            assert_usable(connection, || memory(gpu().alloc(MIB)), 0..MIB);
            assert_usable(connection, || memory(gpu().alloc_segments(1)), 0..MIB);
            assert_eq!(cuda.current().unwrap(), current.map(|it| it.handle()));
        }
    });
}

/// Registers a new buffer, and gives its address and the lines logged about exporting it.
fn traced_exports(connection: &Connection) -> (usize, Vec<String>) {
    let memory = memory(gpu().alloc(MIB));
    log::take();
    connection.0.register(&memory, 0..MIB).unwrap();
    let lines = log::take().into_iter().map(|line| line.text);
    let exports = lines.filter(|text| text.contains("cuMemGetHandleForAddressRange("));
    (memory.address().addr(), exports.collect())
}

#[test]
fn the_cuda_trace_shows_an_export_with_its_retry_when_a_pcie_mapping_is_refused() {
    let retried = [["flags=0x1)", ": CUDA_ERROR_"], ["flags=0x0)", ": CUDA_SUCCESS"]];
    for (maps, calls) in [("0", &retried[..]), ("1", &[["flags=0x1)", ": CUDA_SUCCESS"]])] {
        connected(
            &[("WEFT_CUDA_TRACE", "1"), ("FAKE_CUDA_PCIE_MAPPING", maps)],
            |_, connection| {
                let (address, lines) = traced_exports(connection);
                assert_eq!(lines.len(), calls.len(), "{lines:#?}");
                for (line, [flags, result]) in lines.iter().zip(calls) {
                    assert_contains(line, &format!("address={address:#x}, size={MIB:#x}"));
                    assert_contains(
                        line,
                        &format!("{flags}, context {:#x}{result}", gpu().handle()),
                    );
                }
            },
        );
    }
}

#[test]
fn there_is_no_cuda_trace_unless_it_is_asked_for() {
    connected(&[], |_, connection| assert_eq!(traced_exports(connection).1, [""; 0]));
}
