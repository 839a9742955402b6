//! GPUs, streams and GPU memory, for the commands that act as an application.
//!
//! Nothing is freed before the process exits.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::Path;
use std::ptr::{self, null, null_mut};

use anyhow::{Context, Result, bail, ensure};
use cuda_sys::{
    Api, ApplicationApi, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, CU_STREAM_NON_BLOCKING,
    CUDA_ERROR_NOT_READY, CUDA_SUCCESS, CUcontext, CUresult, CUstream, Library,
};
use weft_host::{Memory, MemoryKind};
use weft_settings::Settings;

use crate::library;

/// Calls an entry point in one of the driver's tables, and checks the status that it returns.
macro_rules! call {
    ($driver:expr, $table:ident.$function:ident $arguments:tt) => {
        match $driver.$table.$function {
            Some(function) => $driver.check(stringify!($function), function $arguments),
            None => Err(anyhow::anyhow!("the CUDA driver has no {}", stringify!($function))),
        }
    };
}

struct Driver {
    api: Api,
    application: ApplicationApi,
}

impl Driver {
    fn start() -> Result<Self> {
        // SAFETY: the library of that name is a CUDA driver.
        let library =
            unsafe { Library::open(Library::SONAME.as_ref()) }.context("no CUDA driver")?;
        let driver =
            Self { api: Api::resolve(&library), application: ApplicationApi::resolve(&library) };
        // SAFETY: the call takes no pointer.
        unsafe { call!(driver, api.cuInit(0)) }.context("no usable GPU")?;
        Ok(driver)
    }

    fn check(&self, call: &str, status: CUresult) -> Result<()> {
        if status == CUDA_SUCCESS {
            return Ok(());
        }
        let mut text = null();
        if let Some(describe) = self.api.cuGetErrorString {
            // SAFETY: the pointer is to a local.
            unsafe { describe(status, &mut text) };
        }
        // SAFETY: the driver gives a static C string, or null for a status that it does not know.
        let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
        let text = text.unwrap_or(c"unknown").to_string_lossy();
        bail!("{call} failed with CUDA error {status} ({text})")
    }
}

/// Counts the GPUs that this process sees. It is an error if there are none.
pub fn count_gpus() -> Result<usize> {
    let (driver, mut count) = (Driver::start()?, 0);
    // SAFETY: the pointer is to a local.
    unsafe { call!(driver, api.cuDeviceGetCount(&mut count)) }?;
    ensure!(count > 0, "no GPU");
    Ok(count as usize)
}

/// Reads one of the `CU_DEVICE_ATTRIBUTE_*` values of a GPU, without making a context on it.
pub fn attribute(ordinal: u32, attribute: c_uint) -> Result<c_int> {
    let (driver, mut device, mut value) = (Driver::start()?, 0, 0);
    // SAFETY: the pointers are to locals.
    unsafe {
        call!(driver, api.cuDeviceGet(&mut device, ordinal.cast_signed()))?;
        call!(driver, api.cuDeviceGetAttribute(&mut value, attribute, device))?;
    }
    Ok(value)
}

/// Whether the driver is the stand-in of Weft's tests, whose times say nothing about a GPU.
pub fn is_stand_in() -> bool {
    let driver = library::open(Path::new(Library::SONAME));
    // SAFETY: only the symbol's presence is used.
    driver.is_ok_and(|driver| unsafe { driver.get::<*const c_void>(b"fakeCudaCount") }.is_ok())
}

/// Exports all of `memory` as a DMA-BUF, if it is on a GPU whose driver can do that.
pub fn export_dma_buf(memory: &dyn Memory) -> Option<OwnedFd> {
    let driver = (memory.kind() == MemoryKind::Cuda).then(Driver::start)?.ok()?;
    let (address, size) = (memory.address().addr() as u64, memory.size());
    let (mut fd, kind): (c_int, _) = (-1, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
    let out = (&raw mut fd).cast();
    // SAFETY: the pointer is to a local, and the driver checks the range.
    unsafe { call!(driver, api.cuMemGetHandleForAddressRange(out, address, size, kind, 0)) }
        .ok()?;
    // SAFETY: the driver has just opened the descriptor for the caller.
    Some(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// A GPU and a stream on it. Opening a GPU makes its primary context current on this thread, which
/// is how NCCL learns which GPU to use.
pub struct Gpu {
    driver: Box<Driver>,
    context: CUcontext,
    stream: CUstream,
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

    /// The part of the array that follows its first `count` elements. Panics if there are fewer.
    pub fn skip(&self, count: usize) -> Self {
        let address = self.first(count) + (count * size_of::<u32>()) as u64;
        Self { address, capacity: self.capacity - count }
    }
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Self> {
        let driver = Box::new(Driver::start()?);
        let (mut device, mut context, mut stream) = (0, null_mut(), null_mut());
        // SAFETY: the pointers are to locals, and each handle comes from the call before.
        unsafe {
            call!(driver, api.cuDeviceGet(&mut device, ordinal as c_int))?;
            call!(driver, api.cuDevicePrimaryCtxRetain(&mut context, device))?;
            call!(driver, application.cuCtxSetCurrent(context))?;
            call!(driver, application.cuStreamCreate(&mut stream, CU_STREAM_NON_BLOCKING))?;
        }
        Ok(Self { driver, context, stream })
    }

    /// Opens a GPU with the driver that `WEFT_CUDA_DRIVER` names, as the plugin would.
    pub fn open_as_configured(ordinal: u32, settings: &Settings) -> Result<Self> {
        // Once that driver has been loaded, the name `libcuda.so.1` refers to it.
        weft_gpu::Driver::load(settings.cuda_driver.as_deref(), false)?;
        Self::open(ordinal as usize)
    }

    /// The stream on which all work is ordered.
    pub fn stream(&self) -> *mut c_void {
        self.stream
    }

    pub fn is_idle(&self) -> Result<bool> {
        let query = self.driver.application.cuStreamQuery;
        let query = query.context("the CUDA driver has no cuStreamQuery")?;
        // SAFETY: the stream is live.
        match unsafe { query(self.stream) } {
            CUDA_ERROR_NOT_READY => Ok(false),
            status => self.driver.check("cuStreamQuery", status).map(|()| true),
        }
    }

    /// Waits until the stream is idle.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(self.driver, api.cuStreamSynchronize(self.stream)) }
    }

    pub fn allocate(&self, capacity: usize) -> Result<DeviceArray> {
        let (mut address, size) = (0, capacity * size_of::<u32>());
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.driver, api.cuMemAlloc(&mut address, size)) }?;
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
        // SAFETY: `values` holds `size` bytes, and stays borrowed until the copy has finished.
        unsafe { call!(self.driver, api.cuMemcpyHtoDAsync(to, from, size, self.stream)) }?;
        self.synchronize()
    }

    fn copy_out(&self, from: u64, values: &mut [impl Integer]) -> Result<()> {
        let (to, size) = (values.as_mut_ptr().cast(), size_of_val(values));
        // SAFETY: `values` holds `size` bytes and stays borrowed until the copy has finished, and
        // any bits are a valid integer.
        unsafe { call!(self.driver, api.cuMemcpyDtoHAsync(to, from, size, self.stream)) }?;
        self.synchronize()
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

    /// Makes its GPU's context current on this thread again, after another GPU has been used.
    pub fn make_current(&self) -> Result<()> {
        // SAFETY: the context is retained until the process exits.
        unsafe { call!(self.gpu.driver, application.cuCtxSetCurrent(self.gpu.context)) }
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
