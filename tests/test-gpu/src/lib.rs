//! Lets a test act as a CUDA application, over the real driver or the stand-in.
//!
//! ```text
//! command.env("LD_LIBRARY_PATH", weft_test_gpu::stand_in_dir());    // in the parent
//!
//! let gpu = Cuda::load(None)?.primary(0)?;                          // in the child
//! gpu.make_current()?;
//! let buffer = gpu.alloc(1 << 20)?;
//! buffer.write(0, b"gradient")?;
//! let fd = buffer.export(0, buffer.size())?;
//! ```
//!
//! Only [`Context::make_current`] and [`Cuda::clear_current`] change which context is current. All
//! else enters the one that it needs and leaves it again, and so works on any thread.

mod buffer;
mod context;
mod logger;
mod stand_in;

use std::ffi::{c_int, c_uint, c_void};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use cuda_sys::{Api, CUDA_SUCCESS, CUcontext, CUdevice, CUdeviceptr, CUresult, Library};

pub use buffer::{Buffer, Place, SEGMENT};
pub use context::Context;
pub use logger::{on_log, with_log};
pub use stand_in::{DmaBufRecord, StandIn, gdrcopy_stand_in, stand_in_dir};

/// The result of anything that calls the driver.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the driver could not be used.
#[derive(Debug, PartialEq, Eq)]
pub enum Error {
    /// It did not load, or lacks an entry point.
    Missing(String),
    /// This call returned this code.
    Call(&'static str, CUresult),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing(what) => write!(f, "no usable CUDA driver: {what}"),
            Self::Call(call, code) => write!(f, "{call} failed with CUDA error {code}"),
        }
    }
}

impl std::error::Error for Error {}

cuda_sys::entry_points! {
    /// What an application calls and the plugin does not.
    struct ApplicationApi {
        3020 => cuCtxCreate(*mut CUcontext, c_uint, CUdevice);
        4000 => cuCtxDestroy(CUcontext);
        4000 => cuCtxSetCurrent(CUcontext);
        2000 => cuCtxSynchronize();
        6000 => cuMemAllocManaged(*mut CUdeviceptr, usize, c_uint);
        3020 => cuMemFree(CUdeviceptr);
        3020 => cuMemAllocHost(*mut *mut c_void, usize);
        2000 => cuMemFreeHost(*mut c_void);
        4000 => cuMemcpy(CUdeviceptr, CUdeviceptr, usize);
    }
}

/// Calls an entry point of one of the two tables. Needs an `unsafe` block.
macro_rules! call {
    ($table:expr, $name:ident($($arg:expr),*)) => {
        match $table.$name {
            Some(entry_point) => $crate::check(stringify!($name), entry_point($($arg),*)),
            None => Err($crate::Error::Missing(stringify!($name).into())),
        }
    };
}
pub(crate) use call;

fn check(call: &'static str, code: CUresult) -> Result<()> {
    if code == CUDA_SUCCESS { Ok(()) } else { Err(Error::Call(call, code)) }
}

/// A loaded and initialised driver. Clones are cheap.
#[derive(Clone)]
pub struct Cuda {
    library: Library,
    api: Arc<Api>,
    application: Arc<ApplicationApi>,
}

impl Cuda {
    /// Loads the driver at `path`, or `libcuda.so.1` from the loader's path.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let path = path.unwrap_or(Path::new(Library::SONAME));
        // SAFETY: the test names a CUDA driver.
        let library = unsafe { Library::open(path.as_os_str()) };
        let library = library.map_err(|error| Error::Missing(error.to_string()))?;
        let (api, application) = (Api::resolve(&library), ApplicationApi::resolve(&library));
        // SAFETY: the call takes no pointer.
        unsafe { call!(api, cuInit(0)) }?;
        Ok(Self { library, api: api.into(), application: application.into() })
    }

    /// The driver itself, for entry points that this crate does not wrap.
    pub fn library(&self) -> &Library {
        &self.library
    }

    /// How many GPUs the process sees.
    pub fn device_count(&self) -> Result<u32> {
        let mut count: c_int = 0;
        // SAFETY: the call writes one int.
        unsafe { call!(self.api, cuDeviceGetCount(&mut count)) }?;
        Ok(count.unsigned_abs())
    }
}
