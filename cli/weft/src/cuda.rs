//! The little of the CUDA driver that an application needs. Nothing is freed before the exit.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::Path;
use std::ptr::{self, null, null_mut};

use anyhow::{Context, Result, bail, ensure};
use weft_host::{Memory, MemoryKind};

use crate::library::{self, functions};

const LIBRARY: &str = "libcuda.so.1";
const ERROR_NOT_READY: c_int = 600;
const STREAM_NON_BLOCKING: c_uint = 1;
const HANDLE_TYPE_DMA_BUF: c_uint = 1;

functions!(Driver {
    cuInit(c_uint) -> c_int;
    cuGetErrorString(c_int, *mut *const c_char) -> c_int;
    cuDeviceGetCount(*mut c_int) -> c_int;
    cuDeviceGet(*mut c_int, c_int) -> c_int;
    cuDevicePrimaryCtxRetain(*mut *mut c_void, c_int) -> c_int;
    cuCtxSetCurrent(*mut c_void) -> c_int;
    cuStreamCreate(*mut *mut c_void, c_uint) -> c_int;
    cuStreamQuery(*mut c_void) -> c_int;
    cuStreamSynchronize(*mut c_void) -> c_int;
    cuMemAlloc_v2(*mut u64, usize) -> c_int;
    cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, *mut c_void) -> c_int;
    cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, *mut c_void) -> c_int;
});

// Apart, since drivers before CUDA 11.7 lack it.
functions!(Exporter {
    cuMemGetHandleForAddressRange(*mut c_int, u64, usize, c_uint, u64) -> c_int;
});

/// Calls the driver and checks the status.
macro_rules! call {
    ($driver:expr, $function:ident $arguments:tt) => {
        $driver.check(stringify!($function), ($driver.$function) $arguments)
    };
}

impl Driver {
    fn start() -> Result<Self> {
        let driver = Self::load(Path::new(LIBRARY)).context("no CUDA driver")?;
        // SAFETY: it takes no pointer.
        unsafe { call!(driver, cuInit(0)) }.context("no usable GPU")?;
        Ok(driver)
    }

    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = null();
        // SAFETY: the pointer is to a local.
        unsafe { (self.cuGetErrorString)(status, &mut text) };
        // SAFETY: the driver gives a static C string, or null for a status that it does not know.
        let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
        let text = text.unwrap_or(c"unknown").to_string_lossy();
        bail!("{call} failed with CUDA error {status} ({text})")
    }
}

/// How many GPUs there are. None is an error.
pub fn count_gpus() -> Result<usize> {
    let (driver, mut count) = (Driver::start()?, 0);
    // SAFETY: the pointer is to a local.
    unsafe { call!(driver, cuDeviceGetCount(&mut count)) }?;
    ensure!(count > 0, "no GPU");
    Ok(count as usize)
}

/// Whether the driver is the stand-in of Weft's tests, whose times say nothing about a GPU.
pub fn is_stand_in() -> bool {
    let driver = library::open(Path::new(LIBRARY));
    // SAFETY: only the symbol's presence is used.
    driver.is_ok_and(|driver| unsafe { driver.get::<*const c_void>(b"fakeCudaCount") }.is_ok())
}

/// A DMA-BUF of all of `memory`, if that is on a GPU whose driver gives one.
pub fn export_dma_buf(memory: &dyn Memory) -> Option<OwnedFd> {
    let is_on_gpu = memory.kind() == MemoryKind::Cuda;
    let exporter = is_on_gpu.then(|| Exporter::load(Path::new(LIBRARY)))?.ok()?;
    let (mut fd, address, size) = (-1, memory.address().addr() as u64, memory.size());
    // SAFETY: the pointer is to a local, and the driver checks the range.
    let status = unsafe {
        (exporter.cuMemGetHandleForAddressRange)(&mut fd, address, size, HANDLE_TYPE_DMA_BUF, 0)
    };
    // SAFETY: the driver has just opened it for the caller.
    (status == 0).then(|| unsafe { OwnedFd::from_raw_fd(fd) })
}

/// A GPU whose primary context is current on this thread, which is how NCCL learns the device.
pub struct Gpu {
    driver: Driver,
    stream: *mut c_void,
}

/// Room for `u32` elements on a GPU.
pub struct DeviceArray {
    address: u64,
    capacity: usize,
}

impl DeviceArray {
    /// The address of the first `count` elements. Panics if there are fewer.
    pub fn first(&self, count: usize) -> u64 {
        assert!(count <= self.capacity);
        self.address
    }

    /// What follows the first `count` elements. Panics if there are fewer.
    pub fn skip(&self, count: usize) -> Self {
        let address = self.first(count) + (count * size_of::<u32>()) as u64;
        Self { address, capacity: self.capacity - count }
    }
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Self> {
        let driver = Driver::start()?;
        let (mut device, mut context, mut stream) = (0, null_mut(), null_mut());
        // SAFETY: the pointers are to locals, and each handle comes from the call before.
        unsafe {
            call!(driver, cuDeviceGet(&mut device, ordinal as c_int))?;
            call!(driver, cuDevicePrimaryCtxRetain(&mut context, device))?;
            call!(driver, cuCtxSetCurrent(context))?;
            call!(driver, cuStreamCreate(&mut stream, STREAM_NON_BLOCKING))?;
        }
        Ok(Self { driver, stream })
    }

    /// The stream on which all work is ordered.
    pub fn stream(&self) -> *mut c_void {
        self.stream
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        match unsafe { (self.driver.cuStreamQuery)(self.stream) } {
            ERROR_NOT_READY => Ok(false),
            status => self.driver.check("cuStreamQuery", status).map(|()| true),
        }
    }

    pub fn allocate(&self, capacity: usize) -> Result<DeviceArray> {
        let (mut address, size) = (0, capacity * size_of::<u32>());
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.driver, cuMemAlloc_v2(&mut address, size)) }?;
        Ok(DeviceArray { address, capacity })
    }

    pub fn upload(&self, array: &DeviceArray, values: &[u32]) -> Result<()> {
        self.copy_in(array.first(values.len()), values)
    }

    pub fn download(&self, array: &DeviceArray, values: &mut [u32]) -> Result<()> {
        self.copy_out(array.first(values.len()), values)
    }

    fn copy_in(&self, to: u64, values: &[impl Integer]) -> Result<()> {
        let (from, size) = (values.as_ptr().cast(), size_of_val(values));
        // SAFETY: `values` holds `size` bytes, and the copy ends before it can.
        unsafe {
            call!(self.driver, cuMemcpyHtoDAsync_v2(to, from, size, self.stream))?;
            call!(self.driver, cuStreamSynchronize(self.stream))
        }
    }

    fn copy_out(&self, from: u64, values: &mut [impl Integer]) -> Result<()> {
        let (to, size) = (values.as_mut_ptr().cast(), size_of_val(values));
        // SAFETY: as in `copy_in`, and any bits are a valid integer.
        unsafe {
            call!(self.driver, cuMemcpyDtoHAsync_v2(to, from, size, self.stream))?;
            call!(self.driver, cuStreamSynchronize(self.stream))
        }
    }
}

trait Integer {}
impl Integer for u8 {}
impl Integer for u32 {}

/// GPU memory to register with a plugin. Only the thread that made it can copy to and from it.
pub struct GpuMemory {
    gpu: Gpu,
    array: DeviceArray,
}

impl GpuMemory {
    pub fn new(gpu: Gpu, size: usize) -> Result<Self> {
        Ok(Self { array: gpu.allocate(size.div_ceil(size_of::<u32>()))?, gpu })
    }

    fn span(&self, offset: usize, size: usize) -> u64 {
        self.array.first((offset + size).div_ceil(size_of::<u32>())) + offset as u64
    }
}

// SAFETY: the driver takes a stream from any thread, and fails the call if the context is wrong.
unsafe impl Send for GpuMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for GpuMemory {}

// SAFETY: the allocation is never freed.
unsafe impl Memory for GpuMemory {
    fn kind(&self) -> MemoryKind {
        MemoryKind::Cuda
    }

    fn address(&self) -> *mut u8 {
        ptr::without_provenance_mut(self.array.address as usize)
    }

    fn size(&self) -> usize {
        self.array.capacity * size_of::<u32>()
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        self.gpu.copy_in(self.span(offset, bytes.len()), bytes).expect("a copy to the GPU");
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) {
        self.gpu.copy_out(self.span(offset, bytes.len()), bytes).expect("a copy from the GPU");
    }
}
