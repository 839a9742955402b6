//! Finding and loading libfabric.

use std::ffi::{CStr, c_char};
use std::fmt;
use std::path::Path;

use libfabric_sys as sys;

use crate::Error;

/// Where libfabric is looked for: the loader's path, then the EFA installer's folders.
const PLACES: [&str; 3] = [
    "libfabric.so.1",
    "/opt/amazon/efa/lib64/libfabric.so.1",
    "/opt/amazon/efa/lib/libfabric.so.1",
];
const OLDEST: Version = Version(1, 17);
/// The API that the bindings describe. Newer libraries serve it too.
pub(crate) const NEWEST_API: Version = Version(1, 22);

/// A libfabric version: major and minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u16, pub u16);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// What was wrong with each library that was tried.
#[derive(Debug, thiserror::Error)]
#[error("no libfabric {OLDEST} or later could be loaded ({})", .0.join("; "))]
pub struct LoadError(Vec<String>);

/// A loaded libfabric. It is never unloaded.
#[derive(Clone, Copy)]
pub struct Libfabric {
    pub(crate) sys: sys::Library,
    version: Version,
}

impl Libfabric {
    /// Loads the library at `path`, which is a file or a folder that holds it. With no path, loads
    /// the first one that is found.
    pub fn load(path: Option<&Path>) -> Result<Self, LoadError> {
        let places = match path {
            Some(folder) if folder.is_dir() => vec![folder.join(PLACES[0])],
            Some(file) => vec![file.to_owned()],
            None => PLACES.map(Into::into).into(),
        };
        let mut problems = Vec::new();
        for place in places {
            match Self::open(&place) {
                Ok(library) => return Ok(library),
                Err(problem) => problems.push(problem),
            }
        }
        Err(LoadError(problems))
    }

    fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: the file has libfabric's name, or the user has said that it is libfabric.
        let sys =
            unsafe { sys::Library::open(path.as_os_str()) }.map_err(|error| error.to_string())?;
        // SAFETY: `fi_version` takes nothing and returns a number.
        let packed = unsafe { (sys.fi_version)() };
        let version = Version((packed >> 16) as u16, packed as u16);
        if version < OLDEST {
            return Err(format!("{} is version {version}", path.display()));
        }
        Ok(Self { sys, version })
    }

    /// The version of the library.
    pub fn version(&self) -> Version {
        self.version
    }

    /// What the EFA provider of this libfabric needs in order to offer GPU memory, in words for the
    /// user.
    pub fn needs_for_gpu_memory(&self) -> &'static str {
        // Weft does not set FI_EFA_USE_DEVICE_RDMA itself, since libfabric then aborts on a NIC
        // that has no RDMA read.
        if self.version < Version(1, 18) {
            "it must be built with CUDA, find libcudart.so on the loader's path, and in version 1.17 be given FI_EFA_USE_DEVICE_RDMA=1"
        } else {
            "it must be built with CUDA, and find libcudart.so on the loader's path"
        }
    }

    /// The API to ask for: the one that is `wanted`, unless the library is older.
    pub(crate) fn api_version(&self, wanted: Version) -> u32 {
        let Version(major, minor) = self.version.min(wanted);
        sys::fi_version(major, minor)
    }

    /// The error for `code`, which may have either sign.
    #[cold]
    pub(crate) fn error(&self, call: &'static str, code: isize) -> Error {
        let code = i32::try_from(code.unsigned_abs()).unwrap_or(sys::FI_EIO);
        // SAFETY: for any number, `fi_strerror` returns a string that lasts until this thread's
        // next call.
        let text = unsafe { text((self.sys.fi_strerror)(code)) };
        Error { call, code, text }
    }

    /// Turns the status of `call` into a result.
    pub(crate) fn check(&self, call: &'static str, status: isize) -> Result<(), Error> {
        if status < 0 { Err(self.error(call, status)) } else { Ok(()) }
    }
}

/// Copies a C string. Null gives an empty string.
///
/// # Safety
/// `pointer` is null or points to a C string.
pub(crate) unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the pointer is not null, so the caller promises a C string.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}
