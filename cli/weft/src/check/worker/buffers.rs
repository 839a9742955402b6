//! The memory that bursts leave from and land in: one buffer on the host, and one on each GPU.
//!
//! Only one link of a host is busy at a time, and in one direction, so its NICs can share them.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::rc::Rc;

use anyhow::{Context, Result};
use weft_fabric::{Access, Rail, RegionId, Source};
use weft_host::{HostMemory, Memory};
use weft_settings::Settings;

use crate::cuda::{self, Gpu, GpuMemory};

/// The largest burst. It takes 340 µs at 400 Gb/s, so the delay of its last completion adds little
/// to its time.
pub const BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Buffers(BTreeMap<Option<u32>, Rc<Buffer>>);

pub enum Buffer {
    Host(HostMemory),
    Gpu { ordinal: u32, memory: GpuMemory },
}

impl Buffers {
    /// Gives the buffer on `gpu`, or with `None` the one on the host. It is allocated on first use.
    pub fn get(&mut self, gpu: Option<u32>, settings: &Settings) -> Result<Rc<Buffer>> {
        if let Some(buffer) = self.0.get(&gpu) {
            return Ok(buffer.clone());
        }
        let buffer = match gpu {
            Some(ordinal) => {
                let memory = Gpu::open_as_configured(ordinal, settings)
                    .and_then(|gpu| GpuMemory::new(gpu, BYTES))
                    .with_context(|| format!("cannot use GPU {ordinal}"))?;
                Buffer::Gpu { ordinal, memory }
            }
            None => Buffer::Host(HostMemory::new(BYTES)?),
        };
        Ok(self.0.entry(gpu).or_insert(Rc::new(buffer)).clone())
    }
}

impl Buffer {
    pub fn gpu(&self) -> Option<u32> {
        match self {
            Self::Host(_) => None,
            Self::Gpu { ordinal, .. } => Some(*ordinal),
        }
    }

    pub fn address(&self) -> u64 {
        match self {
            Self::Host(memory) => memory.address().addr() as u64,
            Self::Gpu { memory, .. } => memory.address().addr() as u64,
        }
    }

    /// Gives the memory, and makes its GPU's context current so that it can be read and written.
    pub fn memory(&self) -> Result<&dyn Memory> {
        match self {
            Self::Host(memory) => Ok(memory),
            Self::Gpu { memory, .. } => memory.make_current().map(|()| memory as _),
        }
    }

    /// Registers the buffer as the plugin would. GPU memory is registered as a DMA-BUF, or by its
    /// address if that fails.
    ///
    /// # Safety
    /// The buffer must outlive `rail`.
    pub unsafe fn register(&self, rail: &mut Rail<()>, may_use_dmabuf: bool) -> Result<RegionId> {
        let (memory, ordinal) = (self.memory()?, self.gpu());
        let mut register = |source| {
            let memory = weft_fabric::Memory { address: self.address(), len: BYTES, source };
            // SAFETY: the range is this buffer, which by the caller's promise outlives the rail.
            unsafe { rail.register(&memory, Access::Window) }
        };
        let dmabuf = may_use_dmabuf.then(|| cuda::export_dma_buf(memory)).flatten();
        if let Some(fd) = &dmabuf
            && let Ok(region) = register(Source::DmaBuf { ordinal, fd: fd.as_fd(), offset: 0 })
        {
            return Ok(region);
        }
        let region = register(ordinal.map_or(Source::Host, |ordinal| Source::Gpu { ordinal }));
        region.context("cannot register memory")
    }
}
