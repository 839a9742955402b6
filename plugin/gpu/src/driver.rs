//! The loaded driver, and the one path that every call to it takes.

use std::ffi::{CStr, c_char};
use std::path::Path;
use std::sync::{Arc, Once};
use std::{fmt, ptr};

use cuda_sys::{Api, CUDA_SUCCESS, CUresult, Library};

use crate::{Error, Result, Version};

/// Calls an entry point, traces it, and turns its code into a [`Result`]. Needs an `unsafe` block.
///
/// The trace evaluates the arguments again after the call, so that `&mut out` shows the answer.
macro_rules! call {
    ($driver:expr, $name:ident($($arg:expr),*)) => {
        match $driver.api.$name {
            None => Err($crate::Error::MissingEntryPoint(stringify!($name))),
            Some(entry_point) => {
                let traced_context = $driver.trace.then(|| $driver.context_for_trace());
                let code = entry_point($($arg),*);
                if let Some(context) = traced_context {
                    let arguments = [$($crate::driver::argument(stringify!($arg), &$arg)),*];
                    $driver.log(stringify!($name), &arguments, context, code);
                }
                $driver.check(stringify!($name), code)
            }
        }
    };
}
pub(crate) use call;

/// The CUDA driver, loaded and initialised. Clones are cheap.
#[derive(Clone)]
pub struct Driver {
    pub(crate) api: Arc<Api>,
    pub(crate) trace: bool,
    version: Version,
    /// Keeps the log to one line about exports that got no PCIe mapping.
    pub(crate) no_pcie_mapping: Arc<Once>,
}

impl Driver {
    /// Loads the driver at `path`, or `libcuda.so.1` from the loader's path. Creates no context.
    ///
    /// With `trace`, each call is logged with its arguments, the current context and its result.
    pub fn load(path: Option<&Path>, trace: bool) -> Result<Self> {
        let path = path.unwrap_or(Path::new(Library::SONAME));
        // SAFETY: this is the system's driver, or the one that the user named in its place.
        let library = unsafe { Library::open(path.as_os_str()) }.map_err(|error| Error::Load {
            path: path.display().to_string(),
            reason: error.to_string(),
        })?;
        let api = Arc::new(Api::resolve(&library));
        let driver = Self::new(api, trace);

        let (flags, mut version) = (0, 0);
        // SAFETY: the call takes no pointer.
        unsafe { call!(driver, cuInit(flags)) }?;
        // SAFETY: the call writes one int.
        unsafe { call!(driver, cuDriverGetVersion(&mut version)) }?;
        let version = version.unsigned_abs();
        Ok(Self {
            version: Version { major: version / 1000, minor: version % 1000 / 10 },
            ..driver
        })
    }

    /// The system's driver, if the process has already loaded it. It may not be initialised yet.
    pub(crate) fn already_loaded() -> Option<Self> {
        let api = Arc::new(Api::resolve(&Library::loaded()?));
        Some(Self::new(api, false))
    }

    fn new(api: Arc<Api>, trace: bool) -> Self {
        Self { api, trace, version: Version::default(), no_pcie_mapping: Arc::new(Once::new()) }
    }

    /// The newest CUDA version that this driver supports.
    pub fn version(&self) -> Version {
        self.version
    }

    /// Whether both values refer to the same loaded copy of the driver.
    pub(crate) fn is_same_library(&self, other: &Self) -> bool {
        let identity = |driver: &Self| driver.api.cuInit.map(|entry_point| entry_point as usize);
        identity(self) == identity(other)
    }

    pub(crate) fn check(&self, call: &'static str, code: CUresult) -> Result<()> {
        if code == CUDA_SUCCESS {
            return Ok(());
        }
        let description = error_text(self.api.cuGetErrorString, code);
        let description = description.unwrap_or_else(|| "no description".into());
        Err(Error::Call { call, code, name: self.name_of(code), description })
    }

    fn name_of(&self, code: CUresult) -> String {
        error_text(self.api.cuGetErrorName, code).unwrap_or_else(|| format!("CUDA error {code}"))
    }

    /// The current context, or 0, by a call that is not itself traced.
    pub(crate) fn context_for_trace(&self) -> usize {
        let mut context = ptr::null_mut();
        if let Some(get_current) = self.api.cuCtxGetCurrent {
            // SAFETY: the call writes one pointer, or fails and writes nothing.
            unsafe { get_current(&mut context) };
        }
        context as usize
    }

    pub(crate) fn log(&self, call: &str, arguments: &[String], context: usize, code: CUresult) {
        let context = if context == 0 { "none".into() } else { format!("{context:#x}") };
        let (arguments, result) = (arguments.join(", "), self.name_of(code));
        log::info!("{call}({arguments}), context {context}: {result}");
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CUDA driver {}", self.version)
    }
}

/// Formats one argument of a traced call as `name=value`, on one line, with numbers in hex.
pub(crate) fn argument(source: &str, value: &dyn fmt::Debug) -> String {
    let name = source.trim_start_matches("&mut ").trim_start_matches('&');
    let value = format!("{value:#x?}");
    let words: Vec<_> = value.split_whitespace().collect();
    format!("{}={}", name.split('.').next().unwrap_or(name), words.join(" "))
}

type ErrorText = unsafe extern "C" fn(CUresult, *mut *const c_char) -> CUresult;

fn error_text(lookup: Option<ErrorText>, code: CUresult) -> Option<String> {
    let mut text = ptr::null();
    // SAFETY: the call writes one pointer.
    let found = unsafe { lookup?(code, &mut text) } == CUDA_SUCCESS && !text.is_null();
    // SAFETY: on success `text` points to a static C string.
    found.then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}
