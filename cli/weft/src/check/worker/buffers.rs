//! The memory that bursts leave from and land in: one buffer on the host, and one on each GPU.
//!
//! Only one link of a host is busy at a time, and in one direction, so its NICs can share them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result};
use weft_fabric::{Access, Rail, RegionId, Source};
use weft_host::{HostMemory, Memory};
use weft_settings::Settings;

use crate::cuda::{self, Gpu, GpuMemory};

/// At 400 Gb/s this takes 340 µs, of which the trip of the last completion is a small part.
pub const BYTES: usize = 16 << 20;

pub struct Buffers {
    by_gpu: BTreeMap<Option<u32>, Rc<Buffer>>,
    current_gpu: Rc<Cell<Option<u32>>>,
    cuda_driver: Option<PathBuf>,
}

pub struct Buffer {
    memory: Box<dyn Memory>,
    pub gpu: Option<u32>,
    /// The GPU whose context is current.
    current_gpu: Rc<Cell<Option<u32>>>,
}

impl Buffers {
    pub fn new(settings: &Settings) -> Self {
        let cuda_driver = settings.cuda_driver.clone();
        Self { by_gpu: BTreeMap::new(), current_gpu: Rc::default(), cuda_driver }
    }

    pub fn get(&mut self, gpu: Option<u32>) -> Result<Rc<Buffer>> {
        if let Some(buffer) = self.by_gpu.get(&gpu) {
            return Ok(buffer.clone());
        }
        let memory: Box<dyn Memory> = match gpu {
            Some(gpu) => {
                Box::new(self.on_gpu(gpu).with_context(|| format!("cannot use GPU {gpu}"))?)
            }
            None => Box::new(HostMemory::new(BYTES)?),
        };
        let buffer = Buffer { memory, gpu, current_gpu: self.current_gpu.clone() };
        Ok(self.by_gpu.entry(gpu).or_insert(Rc::new(buffer)).clone())
    }

    fn on_gpu(&self, gpu: u32) -> Result<GpuMemory> {
        // Once the driver that the user named is loaded, it is what `libcuda.so.1` stands for.
        weft_gpu::Driver::load(self.cuda_driver.as_deref(), false)?;
        self.current_gpu.set(None);
        GpuMemory::new(Gpu::open(gpu as usize)?, BYTES)
    }
}

impl Buffer {
    pub fn address(&self) -> u64 {
        self.memory.address().addr() as u64
    }

    /// The bytes, ready to be copied to and from.
    pub fn memory(&self) -> Result<&dyn Memory> {
        if let Some(gpu) = self.gpu.filter(|_| self.gpu != self.current_gpu.get()) {
            Gpu::open(gpu as usize)?;
            self.current_gpu.set(self.gpu);
        }
        Ok(&*self.memory)
    }

    /// Registers it as the plugin would: GPU memory as a DMA-BUF, or failing that by its address.
    ///
    /// # Safety
    /// It outlives `rail`.
    pub unsafe fn register(&self, rail: &mut Rail<()>, may_use_dmabuf: bool) -> Result<RegionId> {
        let (memory, ordinal) = (self.memory()?, self.gpu);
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
