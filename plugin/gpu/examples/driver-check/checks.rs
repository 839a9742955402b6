//! The checks. Each returns a remark on what it saw.

use std::os::fd::AsRawFd;

use anyhow::{Context as _, Result, bail, ensure};
use rustix::fs::{SeekFrom, seek};
use weft_gpu::{Access, DmaBuf, Error, Identity, Memory};
use weft_test_gpu::{DmaBufRecord, Place, SEGMENT};

use crate::Rig;

pub fn capabilities(rig: &Rig) -> Result<String> {
    let found = rig.driver.capabilities(0)?;
    ensure!(found.gpudirect_rdma && found.dmabuf.is_ok(), "{found:?}");
    Ok(format!("CUDA {}, {found:?}", rig.driver.version()))
}

pub fn host_memory(rig: &Rig) -> Result<String> {
    let (pageable, pinned) = (vec![0u8; SEGMENT], rig.gpu.alloc_pinned(SEGMENT)?);
    for (address, pinned) in [(pageable.as_ptr() as u64, false), (pinned.address(), true)] {
        let memory = rig.driver.classify(address, SEGMENT)?;
        ensure!(
            memory == Memory::Host { pinned },
            "pinned: {pinned}, but classified as {memory:?}"
        );
    }
    // NCCL's staging buffers are of this kind. Some containers cannot allocate it.
    let Ok(vmm) = rig.gpu.alloc_vmm(&[Place::Host; 2]) else {
        return Ok("pageable and pinned; host VMM memory skipped, as there is none here".into());
    };
    let memory = rig.driver.classify(vmm.address(), vmm.size())?;
    ensure!(memory == Memory::Host { pinned: true }, "host VMM memory classified as {memory:?}");
    Ok("pageable, pinned and VMM".into())
}

pub fn whole_allocation(rig: &Rig) -> Result<String> {
    let buffer = rig.gpu.alloc(4 * SEGMENT)?;
    export(rig, buffer.address(), buffer.size())
}

pub fn unaligned_range(rig: &Rig) -> Result<String> {
    let buffer = rig.gpu.alloc(4 * SEGMENT)?;
    export(rig, buffer.address() + 70_001, 100_003)
}

pub fn several_segments(rig: &Rig) -> Result<String> {
    let buffer = rig.gpu.alloc_segments(4)?;
    let (address, len) = (buffer.address() + SEGMENT as u64 + 70_001, 2 * SEGMENT);
    let whole = identity(rig, address, len)?;
    for offset in [0, SEGMENT, len - 1] {
        let part = identity(rig, address + offset as u64, 1)?;
        ensure!(whole.contains(&part), "{whole:x?} lacks the segment of {part:x?}");
    }
    export(rig, address, len)
}

pub fn managed_memory(rig: &Rig) -> Result<String> {
    let buffer = rig.gpu.alloc_managed(SEGMENT)?;
    match rig.driver.prepare(buffer.address(), buffer.size(), true) {
        Err(error @ Error::Managed { .. }) => Ok(error.to_string()),
        other => bail!("{other:?}"),
    }
}

pub fn bad_ranges(rig: &Rig) -> Result<String> {
    // Small allocations share a block of physical memory, and so may well touch.
    let (small, _neighbour) = (rig.gpu.alloc(1024)?, rig.gpu.alloc(1024)?);
    let holed = rig.gpu.alloc_vmm(&[Place::Gpu(0), Place::Hole, Place::Gpu(0)])?;
    for (buffer, good, bad) in [(&small, 1024, 1025), (&holed, SEGMENT, 3 * SEGMENT)] {
        identity(rig, buffer.address(), good)?;
        let found = rig.driver.classify(buffer.address(), bad);
        ensure!(matches!(found, Err(Error::PastAllocation { .. })), "{bad} bytes: {found:?}");
    }
    Ok("past an allocation, and across a hole".into())
}

pub fn address_reuse(rig: &Rig) -> Result<String> {
    let allocate_and_free = || identity(rig, rig.gpu.alloc(SEGMENT)?.address(), SEGMENT);
    let mut old = allocate_and_free()?;
    for _ in 0..10 {
        let new = allocate_and_free()?;
        ensure!(new != old && !old.contains(&new), "{old:x?} did not change");
        if new.range() == old.range() {
            return Ok(format!("{old:x?} became {new:x?}"));
        }
        old = new;
    }
    bail!("the driver never reused an address")
}

pub fn remap(rig: &Rig) -> Result<String> {
    let mut buffer = rig.gpu.alloc_segments(3)?;
    let (address, size) = (buffer.address(), buffer.size());
    let old = identity(rig, address, size)?;
    ensure!(identity(rig, address, size)? == old, "{old:x?} changed for no reason");
    buffer.remap(1, Place::Gpu(0))?;
    let new = identity(rig, address, size)?;
    ensure!(new != old, "{old:x?} did not change");
    for (index, intact) in [(0, true), (1, false), (2, true)] {
        let part = identity(rig, address + index * SEGMENT as u64, SEGMENT)?;
        ensure!(old.contains(&part) == intact, "segment {index} is {part:x?}, of {old:x?}");
    }
    Ok(format!("{old:x?} became {new:x?}"))
}

fn identity(rig: &Rig, address: u64, len: usize) -> Result<Identity> {
    match rig.driver.classify(address, len)? {
        Memory::Device(memory) => Ok(memory.identity),
        other => bail!("GPU memory was classified as {other:?}"),
    }
}

/// Exports a range, and checks that the descriptor covers exactly the pages that it touches.
pub fn export(rig: &Rig, address: u64, len: usize) -> Result<String> {
    let dmabuf = match rig.driver.prepare(address, len, true)?.access {
        Access::DmaBuf(dmabuf) => dmabuf,
        Access::Address(reason) => bail!("no DMA-BUF: {reason}"),
    };
    let page = rustix::param::page_size() as u64;
    let expected = (address - address % page, address % page, len);
    ensure!((dmabuf.base, dmabuf.offset, dmabuf.len) == expected, "{dmabuf:x?} for {address:#x}");
    let (size, pages) = (size_of(rig, &dmabuf)?, (dmabuf.offset + len as u64).div_ceil(page));
    ensure!(size == pages * page, "the descriptor has {size} bytes, not {pages} pages");
    Ok(format!("{size} bytes, offset {}", dmabuf.offset))
}

/// The size of the exported buffer, from the kernel's side of it.
fn size_of(rig: &Rig, dmabuf: &DmaBuf) -> Result<u64> {
    if rig.stand_in {
        return Ok(DmaBufRecord::read(&dmabuf.fd).context("not the stand-in's record")?.len);
    }
    let target = std::fs::read_link(format!("/proc/self/fd/{}", dmabuf.fd.as_raw_fd()))?;
    let target = target.to_string_lossy();
    let real = target.starts_with("/dmabuf:") || target == "anon_inode:dmabuf";
    ensure!(real, "the descriptor is {target}, not a DMA-BUF");
    seek(&dmabuf.fd, SeekFrom::End(0)).context("asking the DMA-BUF for its size")
}
