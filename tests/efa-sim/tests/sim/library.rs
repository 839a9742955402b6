//! The libfabric under test: the one in `WEFT_LIBFABRIC`, or the system's.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use libfabric_sys::{Library, fi_version};

pub static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    // SAFETY: the file is a libfabric.
    unsafe { Library::open(path().as_os_str()) }.unwrap()
});

fn path() -> PathBuf {
    std::env::var_os("WEFT_LIBFABRIC").unwrap_or("libfabric.so.1".into()).into()
}

pub fn version() -> u32 {
    // SAFETY: the call takes nothing.
    unsafe { (LIBRARY.fi_version)() }
}

pub fn is_at_least(major: u16, minor: u16) -> bool {
    version() >= fi_version(major, minor)
}

/// Whether it was built with CUDA. This asks the file and not `fi_getinfo`, so that a rig which has
/// lost its GPU memory fails the tests of that rather than skips them.
pub fn has_cuda() -> bool {
    const NAME: &[u8] = b"cudaGetErrorString";
    let file = std::fs::read(path()).unwrap_or_default();
    // SAFETY: each pointer is followed by the length of its slice.
    !unsafe { libc::memmem(file.as_ptr().cast(), file.len(), NAME.as_ptr().cast(), NAME.len()) }
        .is_null()
}

/// Where `scripts/conda-prefix libfabric=RELEASE` puts that release.
pub fn installed(release: &str) -> PathBuf {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    target.join(format!("tools/libfabric-{release}/lib/libfabric.so.1"))
}
