//! NCCL before 2.18.5 has a fault in NVLS over EFA, for which aws-ofi-nccl turns NVLS off too.

use std::ffi::{c_int, c_void};

use crate::network::Nccl;

const MENDED_IN: c_int = 21805;

/// The default that keeps `nccl` from the fault, if it may have it.
pub(super) fn default_for(nccl: Nccl) -> Option<(&'static str, &'static str)> {
    let is_faulty = nccl == Nccl::V2_18 && nccl_version().is_none_or(|it| it < MENDED_IN);
    is_faulty.then_some(("NCCL_NVLS_ENABLE", "0"))
}

/// `None` if NCCL is linked into a program or a library that hides its functions.
fn nccl_version() -> Option<c_int> {
    let mut version = 0;
    // SAFETY: this loads nothing, a null handle stands for the global scope, and that is the
    // signature of NCCL's function. NCCL is calling us, so it stays loaded.
    unsafe {
        let library = libc::dlopen(c"libnccl.so.2".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let function = libc::dlsym(library, c"ncclGetVersion".as_ptr());
        if !library.is_null() {
            libc::dlclose(library);
        }
        type GetVersion = Option<unsafe extern "C" fn(*mut c_int) -> c_int>;
        let function = std::mem::transmute::<*mut c_void, GetVersion>(function)?;
        (function(&raw mut version) == 0).then_some(version)
    }
}
