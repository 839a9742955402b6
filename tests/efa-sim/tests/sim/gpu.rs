//! GPU memory, on the stand-in driver.

use std::ffi::{CStr, c_char};
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use weft_test_gpu::{Buffer, Context, Cuda};

use crate::fabric::*;
use crate::scenario::{device, efa, eventually, is_on_device, network, sim};

const SIZE: usize = 1 << 20;
const HMEM: Hints = Hints { caps: DIRECT.caps | FI_HMEM, ..DIRECT };

fn gpu() -> Context {
    Cuda::load(None).unwrap().primary(0).unwrap()
}

fn attributes(iface: fi_hmem_iface) -> fi_mr_attr {
    fi_mr_attr { access: ALL_ACCESS, iface, ..Default::default() }
}

fn by_address(port: Port, buffer: &Buffer, iface: fi_hmem_iface) -> Memory {
    port.domain.register(buffer.address(), buffer.size(), attributes(iface), 0).unwrap()
}

fn by_dmabuf(
    port: Port,
    fd: i32,
    base: u64,
    offset: u64,
    len: usize,
    iface: fi_hmem_iface,
) -> Result<Memory, i32> {
    let mut attr = attributes(iface);
    let dmabuf = fi_mr_dmabuf { fd, offset, len, base_addr: base as *mut _ };
    attr.__bindgen_anon_1.dmabuf = &dmabuf;
    port.domain.register(base + offset, len, attr, FI_MR_DMABUF)
}

#[test]
fn bytes_cross_gpu_memory_by_every_verb_and_leave_the_context_alone() {
    for mapped in [false, true] {
        efa("p5").peer_memory().run(|| {
            let ((a, b), gpu) = (HMEM.pair(), gpu());
            // The real provider has made a context current, to test GPU memory.
            Cuda::load(None).unwrap().clear_current().unwrap();
            let alloc = || if mapped { gpu.alloc_segments(2) } else { gpu.alloc(SIZE) }.unwrap();
            let (near, far) = (alloc(), alloc());
            let (here, there) =
                (by_address(a, &near, FI_HMEM_CUDA), by_address(b, &far, FI_HMEM_CUDA));
            let (host, back) = (a.memory(here.len).patterned(), a.memory(here.len));
            near.write(0, &host.bytes()).unwrap();
            a.write(work(here.part(3, here.len - 3)).at(there.part(3, 0))).done();
            b.recv(work(there.part(0, 3)));
            a.send(work(here.part(0, 3))).done();
            a.read(work(back).at(there)).done();
            assert!(back.bytes() == host.bytes() && far.read(0, here.len).unwrap() == host.bytes());
            assert_eq!(Cuda::load(None).unwrap().current().unwrap(), None);
            assert_eq!(network().counts(0, 1).gpu_address_registrations, 1);
        });
    }
}

/// One of the stand-in driver's counters.
fn driver_count(name: &CStr) -> u64 {
    // SAFETY: the library is the stand-in, and this is the function's signature.
    unsafe {
        let driver = libloading::Library::new("libcuda.so.1").unwrap();
        driver.get::<extern "C" fn(*const c_char) -> u64>(b"fakeCudaCount").unwrap()(name.as_ptr())
    }
}

#[test]
fn gpu_copies_are_batched_and_never_allocate_or_wait_for_the_device() {
    sim("p5").with("JITTER_US", 0).run(|| {
        let ((a, b), buffer) = (HMEM.pair(), gpu().alloc(SIZE).unwrap());
        let [from, to] = [a, b].map(|port| by_address(port, &buffer, FI_HMEM_CUDA));
        let forbidden =
            || [c"device_waits", c"cuMemHostAlloc", c"cuStreamCreate"].map(driver_count);
        assert_eq!(forbidden(), [0, 1, 1]);
        for index in 0..32 {
            let more = if index < 31 { FI_MORE } else { 0 };
            a.write(work(from.part(0, 4096)).at(to.part(4096, 4096)).flags(more));
        }
        (0..32).for_each(|_| _ = a.done());
        assert_eq!(forbidden(), [0, 1, 1]);
        assert_eq!(driver_count(c"cuStreamSynchronize"), 2);
    });
}

#[test]
fn a_range_may_be_rounded_out_to_pages_and_no_further() {
    efa("p5").peer_memory().run(|| {
        let (port, page) = (HMEM.port(0), rustix::param::page_size());
        let register =
            |start, len| port.domain.register(start, len, attributes(FI_HMEM_CUDA), 0).err();
        for size in [100, 5 * page + 100] {
            let buffer = gpu().alloc(size).unwrap();
            let start = buffer.address() / page as u64 * page as u64;
            let len = (size + (buffer.address() - start) as usize).next_multiple_of(page);
            assert_eq!(register(start, len), None);
            // The device pins all that the driver has mapped, which may be more than was allocated.
            let beyond = if is_on_device() { 1 << 30 } else { 3 * page };
            assert_eq!(register(start, len + beyond), Some(FI_EFAULT));
        }
    });
}

#[test]
fn rule_07_nothing_is_injected_from_gpu_memory() {
    let source = || {
        let ((a, _), buffer) = (HMEM.pair(), gpu().alloc(SIZE).unwrap());
        (a, by_address(a, &buffer, FI_HMEM_CUDA).part(0, 8), buffer)
    };
    efa("p5").cuda().says("rule 7", || {
        let (a, from, _buffer) = source();
        assert_eq!(a.try_send(&work(from).flags(FI_INJECT)), FI_EOPNOTSUPP);
    });
    efa("p5").cuda().crashes("rule 7: the CPU would touch", || {
        let (a, from, _buffer) = source();
        a.send(work(Memory { descriptor: null_mut(), ..from }));
    });
}

#[test]
fn rule_10_a_dmabuf_needs_api_1_20() {
    efa("p5").cuda().says("rule 10", || {
        let (port, buffer) =
            (Hints { api: fi_version(1, 18), ..HMEM }.port(0), gpu().alloc(SIZE).unwrap());
        let fd = buffer.export(0, SIZE).unwrap();
        let refused = by_dmabuf(port, fd.as_raw_fd(), buffer.address(), 0, SIZE, FI_HMEM_CUDA);
        assert_eq!(refused.err(), Some(FI_EBADFLAGS as i32));
    });
}

#[test]
fn rule_10_a_dmabuf_serves_its_own_bytes_under_the_callers_address() {
    efa("p5").dmabuf().says("rule 10", || {
        let ((a, b), buffer) = (HMEM.pair(), gpu().alloc(SIZE).unwrap());
        let file = buffer.export(0, SIZE).unwrap();
        let (fd, base) = (file.as_raw_fd(), 0x7000_0000);
        let register = |fd, base, offset, len| by_dmabuf(b, fd, base, offset, len, FI_HMEM_CUDA);
        let to = register(fd, base, 1000, 64).unwrap();
        assert_eq!(register(fd, base, 1, SIZE).err(), Some(FI_EINVAL));
        assert_eq!(register(fd, base + 8, 0, 8).err(), Some(FI_EINVAL));
        let ordinary = std::fs::File::open("/dev/null").unwrap();
        assert_eq!(register(ordinary.as_raw_fd(), base, 0, 8).err(), Some(FI_EINVAL));
        drop(file);
        assert_eq!(register(fd, base, 0, 8).err(), Some(FI_EBADF));

        let from = a.memory(64).patterned();
        a.write(work(from).at(to)).done();
        assert_eq!(buffer.read(1000, 64).unwrap(), from.bytes());
        assert_eq!(a.write(work(from).at(Memory { address: base, ..to })).status(), 7);
        assert_eq!(network().counts(0, 1).dmabuf_registrations, 1);
    });
}

#[test]
fn rule_10_a_dmabuf_may_span_several_mappings() {
    efa("p5").dmabuf().run(|| {
        let ((a, b), buffer) = (HMEM.pair(), gpu().alloc_segments(3).unwrap());
        let file = buffer.export(0, buffer.size()).unwrap();
        let (fd, len) = (file.as_raw_fd(), buffer.size() - 2000);
        let there = by_dmabuf(b, fd, buffer.address(), 1000, len, FI_HMEM_CUDA).unwrap();
        let (from, back) = (a.memory(len).patterned(), a.memory(len));
        a.write(work(from).at(there)).done();
        a.read(work(back).at(there)).done();
        assert!(buffer.read(1000, len).unwrap() == from.bytes() && back.bytes() == from.bytes());
    });
}

/// Writes ones to a region whose memory has been freed. Gives what has taken its address.
fn write_to_freed_memory() -> Buffer {
    let ((a, b), buffer) = (HMEM.pair(), gpu().alloc(SIZE).unwrap());
    let (stale, _context) = (by_address(b, &buffer, FI_HMEM_CUDA), gpu());
    drop(buffer);
    let successor = gpu().alloc(SIZE).unwrap();
    assert_eq!(successor.address(), stale.address);
    successor.write(0, &[0; 8]).unwrap();
    a.write(work(a.memory(8).fill(1)).at(stale)).done();
    successor
}

#[test]
fn rule_10_a_registration_does_not_follow_a_reused_address() {
    device("p5").cuda().run(|| assert_eq!(write_to_freed_memory().read(0, 8).unwrap(), [0; 8]));
}

#[test]
fn rule_10_using_the_registration_of_freed_memory_aborts() {
    sim("p5").aborts("rule 10: the GPU memory", || _ = write_to_freed_memory());
}

#[test]
fn rule_11_an_inline_send_crashes_on_gpu_memory_marked_as_host_memory() {
    let send_both = |a: Port, b: Port, from: Memory| {
        b.recv(work(b.memory(33)));
        a.send(work(from.part(0, 33))).done();
        a.send(work(from.part(0, 32)));
    };
    efa("p5").cuda().crashes("rule 11", || {
        let ((a, b), buffer) = (DIRECT.pair(), gpu().alloc(SIZE).unwrap());
        send_both(a, b, by_address(a, &buffer, FI_HMEM_CUDA));
    });
    efa("p5").dmabuf().crashes("rule 11", || {
        let ((a, b), buffer) = (HMEM.pair(), gpu().alloc(SIZE).unwrap());
        let fd = buffer.export(0, SIZE).unwrap();
        let from = by_dmabuf(a, fd.as_raw_fd(), buffer.address(), 0, SIZE, FI_HMEM_SYSTEM);
        send_both(a, b, from.unwrap());
    });
}

/// Reads a port's own memory through its NIC.
fn loop_back(port: Port, source: Memory) {
    let read = Work {
        peer: port.insert(port.name()),
        ..work(port.memory(8).part(0, source.len)).at(source)
    };
    port.read(read).done();
}

#[test]
fn rule_29_a_gpu_write_is_hidden_until_the_same_nic_reads_from_the_gpu() {
    efa("p6e-gb200").cuda().with("HIDE_MS", 600_000).run(|| {
        let ((a, b), buffer) = (HMEM.pair(), gpu().alloc(SIZE).unwrap());
        buffer.write(0, &[0]).unwrap();
        let to = by_address(b, &buffer, FI_HMEM_CUDA);
        a.write(work(a.memory(8).fill(1)).at(to).data(0)).done();
        b.done();
        loop_back(a, by_address(a, &buffer, FI_HMEM_CUDA).part(0, 1));
        loop_back(b, b.memory(1));
        loop_back(b, to.part(0, 0));
        assert_eq!(buffer.read(0, 1).unwrap(), [0]);
        loop_back(b, to.part(100, 1));
        assert_eq!(buffer.read(0, 1).unwrap(), [1]);
        assert_eq!(network().counts(0, 1).flushes, 1);
    });
    efa("p6e-gb200").cuda().run(|| {
        let ((a, b), buffer) = (HMEM.pair(), gpu().alloc(SIZE).unwrap());
        a.write(work(a.memory(8).fill(1)).at(by_address(b, &buffer, FI_HMEM_CUDA))).done();
        eventually(|| (buffer.read(0, 1).unwrap() == [1]).then_some(()));
    });
}

#[test]
fn a_registration_can_be_made_to_fail_by_its_kind() {
    efa("p5").dmabuf().peer_memory().run(|| {
        let (port, buffer) = (HMEM.port(0), gpu().alloc(SIZE).unwrap());
        let (file, address) = (buffer.export(0, SIZE).unwrap(), buffer.address());
        let errors = || {
            port.memory(8);
            let dmabuf = by_dmabuf(port, file.as_raw_fd(), address, 0, SIZE, FI_HMEM_CUDA);
            (port.domain.register(address, SIZE, attributes(FI_HMEM_CUDA), 0).err(), dmabuf.err())
        };
        network().inject("call register_gpu_address 1+ EFAULT").unwrap();
        assert_eq!(errors(), (Some(FI_EFAULT), None));
        network().inject("clear; call register_dmabuf 1 ENOMEM").unwrap();
        assert_eq!([errors(), errors()], [(None, Some(FI_ENOMEM)), (None, None)]);
    });
}

/// The device does this on a real GPU alone, where a flushed write lands only at the end of a turn.
#[test]
fn a_read_sees_the_part_of_a_flushed_write_that_it_overlaps() {
    for written_at in 0..12 {
        let (mut memory, mut read) = ([0; 16], [0; 4]);
        memory[written_at..][..3].copy_from_slice(&[1, 2, 3]);
        efa_model::hidden::overlay(&mut read, 5, &[1, 2, 3], written_at as u64);
        assert_eq!(read, memory[5..9]);
    }
}
