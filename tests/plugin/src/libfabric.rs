//! The libfabric that the ranks will load.

use std::ffi::{CStr, OsStr};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;
use std::{env, fs};

use libloading::Library;

static FI_VERSION: LazyLock<unsafe extern "C" fn() -> u32> = LazyLock::new(|| {
    // In a rank whose calls are made to fail, the plugin is given a shim of that library.
    let named =
        env::var("FAILING_LIBFABRIC_REAL").or(env::var("WEFT_LIBFABRIC")).unwrap_or_default();
    let usual = ["libfabric.so.1", "/opt/amazon/efa/lib/libfabric.so.1"];
    let mut paths = [&named[..]].into_iter().filter(|path| !path.is_empty()).chain(usual);
    // SAFETY: it is libfabric, that is the function's signature, and it is never unloaded.
    unsafe {
        let library = paths.find_map(|path| Library::new(path).ok()).expect("a libfabric");
        *ManuallyDrop::new(library).get(b"fi_version\0").unwrap()
    }
});

/// Its major and minor version.
pub fn version() -> (u32, u32) {
    // SAFETY: the function takes nothing.
    let version = unsafe { FI_VERSION() };
    (version >> 16, version & 0xffff)
}

/// Whether it was built with CUDA, which shows in the names of the driver's functions in its file.
pub fn has_cuda() -> bool {
    static HAS_CUDA: LazyLock<bool> = LazyLock::new(|| names("cuPointerGetAttribute"));
    *HAS_CUDA
}

/// Whether it was built with the NIC's counters, which GPU-driven GIN needs.
pub fn has_gda() -> bool {
    names("ibv_qp_attach_comp_cntr")
}

fn names(function: &str) -> bool {
    // SAFETY: zeros are a valid `Dl_info`. The address is in a library, whose name is a C string.
    let path = unsafe {
        let mut found = std::mem::zeroed::<libc::Dl_info>();
        assert_ne!(libc::dladdr(*FI_VERSION as *const _, &mut found), 0);
        OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes())
    };
    String::from_utf8_lossy(&fs::read(path).unwrap()).contains(function)
}
