//! The libfabric that the ranks will load.

use std::ffi::{CStr, OsStr};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;
use std::{env, fs};

use libloading::Library;

static FI_VERSION: LazyLock<unsafe extern "C" fn() -> u32> = LazyLock::new(|| {
    // A rank whose calls are made to fail gives the plugin a shim in `WEFT_LIBFABRIC`. The first
    // variable then names the real library.
    let named =
        env::var("FAILING_LIBFABRIC_REAL").or(env::var("WEFT_LIBFABRIC")).unwrap_or_default();
    let usual = ["libfabric.so.1", "/opt/amazon/efa/lib/libfabric.so.1"];
    let mut paths = [&named[..]].into_iter().filter(|path| !path.is_empty()).chain(usual);
    // SAFETY: the library is libfabric, the static has the signature of `fi_version`, and the
    // library is never unloaded.
    unsafe {
        let library = paths.find_map(|path| Library::new(path).ok()).expect("a libfabric");
        *ManuallyDrop::new(library).get(b"fi_version\0").unwrap()
    }
});

/// The major and minor version of libfabric.
pub fn version() -> (u32, u32) {
    // SAFETY: `fi_version` takes no argument, and its library stays loaded.
    let version = unsafe { FI_VERSION() };
    (version >> 16, version & 0xffff)
}

/// Whether libfabric was built with CUDA, judging by whether its file names a driver function.
pub fn has_cuda() -> bool {
    static HAS_CUDA: LazyLock<bool> = LazyLock::new(|| names("cuPointerGetAttribute"));
    *HAS_CUDA
}

/// Whether libfabric was built with support for the NIC's counters, which GPU-driven GIN needs.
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
