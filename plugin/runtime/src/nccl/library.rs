//! The dynamic loader's view of this process.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::{self, NonNull};

/// A handle on a loaded library. Two handles are equal if they refer to the same library.
#[derive(PartialEq)]
pub(super) struct Library(NonNull<c_void>);

impl Library {
    /// Loads `name` as NCCL loads a plugin.
    pub fn open(name: &OsStr) -> Option<Self> {
        Self::with(name, libc::RTLD_NOW)
    }

    /// The library that `name` leads to, if that is loaded already.
    pub fn loaded(name: &OsStr) -> Option<Self> {
        Self::with(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD)
    }

    /// The program, with all that is in its global scope.
    pub fn program() -> Option<Self> {
        // SAFETY: a null name loads nothing.
        NonNull::new(unsafe { libc::dlopen(ptr::null(), libc::RTLD_LAZY) }).map(Self)
    }

    fn with(name: &OsStr, flags: c_int) -> Option<Self> {
        let name = CString::new(name.as_bytes()).ok()?;
        // SAFETY: `name` is a C string. It names a library that NCCL has loaded or is about to, or
        // one that has no code, so no unexpected constructor runs.
        NonNull::new(unsafe { libc::dlopen(name.as_ptr(), flags | libc::RTLD_LOCAL) }).map(Self)
    }

    /// Looks `name` up in the library and its dependencies.
    pub fn symbol(&self, name: &CStr) -> Option<*mut c_void> {
        // SAFETY: the handle is open, and the name is a C string.
        Some(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) }).filter(|it| !it.is_null())
    }

    /// Whether it is the library that holds this code.
    pub fn is_this_one(&self) -> bool {
        own().and_then(|(path, _)| Self::loaded(path.as_os_str())).as_ref() == Some(self)
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and is not used again.
        unsafe { libc::dlclose(self.0.as_ptr()) };
    }
}

/// The path of the library that holds `address`, and where its file starts in memory.
pub(super) fn containing(address: *const c_void) -> Option<(PathBuf, *const u8)> {
    // SAFETY: null pointers are valid in the struct.
    let mut info: libc::Dl_info = unsafe { std::mem::zeroed() };
    // SAFETY: the address is only compared, and the pointer is to a local.
    if unsafe { libc::dladdr(address, &mut info) } == 0 || info.dli_fname.is_null() {
        return None;
    }
    // SAFETY: the name is a C string that lives as long as the library, whose code is running.
    let path = OsStr::from_bytes(unsafe { CStr::from_ptr(info.dli_fname) }.to_bytes());
    Some((path.into(), info.dli_fbase.cast_const().cast()))
}

/// The path and the start address of this library.
pub(super) fn own() -> Option<(PathBuf, *const u8)> {
    containing(own as *const c_void)
}
