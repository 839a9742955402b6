//! The application's CUDA contexts, and guards that restore a thread's current context.

use std::marker::PhantomData;
use std::ptr;

use cuda_sys::{CU_STREAM_CAPTURE_MODE_RELAXED, CUcontext, CUdevice};

use crate::driver::call;
use crate::{Capabilities, Driver, Result};

/// A context that the application owns. Any thread can enter it, until the application destroys it.
///
/// CUDA cannot say whether a handle is stale, and does not let a library keep a context alive
/// unless the context is primary. So Weft relies on what NCCL itself needs: the application keeps a
/// context for as long as it uses the communicators and buffers of that context. Weft may close an
/// object later than that, so closing first checks that the context's pinned memory still exists.
#[derive(Clone, Debug)]
pub struct Context {
    pub(crate) driver: Driver,
    handle: usize,
}

/// Runs `work`, in which another library may call the CUDA runtime, and leaves the thread's current
/// context as it was. It neither loads nor initialises the driver.
///
/// The CUDA runtime uses the current context if there is one. Otherwise the runtime makes a primary
/// context current and does not undo that. Popping that context does not destroy it, since the
/// runtime holds a reference.
pub fn keeping_current_context<T>(work: impl FnOnce() -> T) -> T {
    let with_a_context =
        || Driver::already_loaded().filter(|it| matches!(it.current_context(), Ok(Some(_))));
    let had_one = with_a_context().is_some();
    let result = work();
    if !had_one && let Some(driver) = with_a_context() {
        drop(Guard { driver, _primary: None, _this_thread: PhantomData });
    }
    result
}

impl Driver {
    /// The calling thread's current context, if it has one.
    pub fn current_context(&self) -> Result<Option<Context>> {
        let mut context = ptr::null_mut();
        // SAFETY: the call writes one pointer.
        unsafe { call!(self, cuCtxGetCurrent(&mut context)) }?;
        Ok(self.context(context as usize))
    }

    pub(crate) fn context(&self, handle: usize) -> Option<Context> {
        (handle != 0).then(|| Context { driver: self.clone(), handle })
    }

    /// Enters an existing context on GPU `ordinal`: the current context, or else the primary one.
    /// Returns `None` if neither exists.
    pub(crate) fn enter_existing(&self, ordinal: u32) -> Result<Option<Guard>> {
        if let Some(current) = self.current_context()?
            && current.ordinal()? == ordinal
        {
            return current.enter().map(Some);
        }
        let device = self.device(ordinal)?;
        let (mut flags, mut active) = (0, 0);
        // SAFETY: the call writes two ints.
        unsafe { call!(self, cuDevicePrimaryCtxGetState(device, &mut flags, &mut active)) }?;
        if active == 0 {
            // Retaining the primary context would create it, and take hundreds of MiB from the GPU.
            return Ok(None);
        }
        let mut context = ptr::null_mut();
        // SAFETY: the call writes one pointer.
        unsafe { call!(self, cuDevicePrimaryCtxRetain(&mut context, device)) }?;
        let retained = Retained { driver: self.clone(), device };
        let mut guard = Context { driver: self.clone(), handle: context as usize }.enter()?;
        guard._primary = Some(retained);
        Ok(Some(guard))
    }

    /// Runs `work` in relaxed stream-capture mode, so that it cannot spoil a graph being captured.
    pub fn outside_capture<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the call swaps one int.
        let mut exchange = || unsafe { call!(self, cuThreadExchangeStreamCaptureMode(&mut mode)) };
        exchange()?;
        let result = work();
        exchange().and(result)
    }
}

impl Context {
    /// Makes this context current on the calling thread until the guard is dropped.
    pub fn enter(&self) -> Result<Guard> {
        let context = self.handle as CUcontext;
        // SAFETY: the handle came from this driver, and the application keeps it alive while in use.
        unsafe { call!(self.driver, cuCtxPushCurrent(context)) }?;
        Ok(Guard { driver: self.driver.clone(), _primary: None, _this_thread: PhantomData })
    }

    /// Runs `work` in this context and in relaxed capture mode, and then restores both. For use on
    /// the application's threads.
    pub(crate) fn within<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _guard = self.enter()?;
        self.driver.outside_capture(work)
    }

    /// Puts one of Weft's own threads in this context and in relaxed capture mode, for the rest of
    /// the thread's life.
    pub(crate) fn adopt_thread(&self) -> Result<()> {
        let (context, mut mode) = (self.handle as CUcontext, CU_STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: the handle came from this driver, and the application keeps it alive while in use.
        unsafe { call!(self.driver, cuCtxPushCurrent(context)) }?;
        // SAFETY: the call swaps one int.
        unsafe { call!(self.driver, cuThreadExchangeStreamCaptureMode(&mut mode)) }
    }

    /// The number of this context's GPU among those that the process sees.
    pub fn ordinal(&self) -> Result<u32> {
        let _guard = self.enter()?;
        let mut device: CUdevice = 0;
        // SAFETY: the call writes one int.
        unsafe { call!(self.driver, cuCtxGetDevice(&mut device)) }?;
        Ok(device.unsigned_abs())
    }

    /// What this context's GPU can do.
    pub fn capabilities(&self) -> Result<Capabilities> {
        self.driver.capabilities(self.ordinal()?)
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        self.handle == other.handle
    }
}

impl Eq for Context {}

/// Keeps a context current. Dropping the guard restores the previous context, or leaves none
/// current if there was none.
#[must_use = "the context is left when the guard is dropped"]
#[derive(Debug)]
pub struct Guard {
    driver: Driver,
    _primary: Option<Retained>,
    _this_thread: PhantomData<*const ()>,
}

impl Drop for Guard {
    fn drop(&mut self) {
        let mut popped = ptr::null_mut();
        // SAFETY: the call writes one pointer.
        if let Err(error) = unsafe { call!(self.driver, cuCtxPopCurrent(&mut popped)) } {
            log::warn!("cannot restore the thread's CUDA context: {error}");
        }
    }
}

/// One reference to a primary context.
#[derive(Debug)]
struct Retained {
    driver: Driver,
    device: CUdevice,
}

impl Drop for Retained {
    fn drop(&mut self) {
        let device = self.device;
        // SAFETY: this gives back the reference that `enter_existing` took.
        if let Err(error) = unsafe { call!(self.driver, cuDevicePrimaryCtxRelease(device)) } {
            log::warn!("cannot release a CUDA context: {error}");
        }
    }
}
