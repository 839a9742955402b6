//! A libfabric provider for `FI_PROVIDER_PATH` that lists one Slingshot NIC, and can open nothing.

use std::ffi::{c_char, c_int};

use libfabric_sys::*;

/// libfabric's `struct fi_provider`.
#[repr(C)]
struct Provider {
    version: u32,
    fi_version: u32,
    context: [usize; 4],
    name: *const c_char,
    getinfo: Getinfo,
    fabric: extern "C" fn() -> c_int,
    cleanup: Option<extern "C" fn()>,
}

type Getinfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const fi_info,
    *mut *mut fi_info,
) -> c_int;

/// A zeroed struct for libfabric to free, with room for the fields of any later version.
fn zeroed<T>() -> *mut T {
    // SAFETY: it takes no pointer.
    unsafe { libc::calloc(1, 1024).cast() }
}

/// It meets no hints, so Weft cannot use it.
unsafe extern "C" fn getinfo(
    _: u32,
    _: *const c_char,
    _: *const c_char,
    _: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    if !hints.is_null() {
        return -FI_ENODATA;
    }
    // SAFETY: each struct is new and large enough, and `out` is libfabric's place for the answer.
    unsafe {
        let info = &mut *zeroed::<fi_info>();
        (info.tx_attr, info.rx_attr, info.ep_attr) = (zeroed(), zeroed(), zeroed());
        (info.domain_attr, info.fabric_attr) = (zeroed(), zeroed());
        (*info.ep_attr).type_ = FI_EP_RDM;
        (*info.domain_attr).name = libc::strdup(c"cxi0".as_ptr());
        (*info.fabric_attr).name = libc::strdup(c"cxi".as_ptr());
        *out = info;
    }
    0
}

extern "C" fn fabric() -> c_int {
    -FI_ENOSYS
}

#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut Provider {
    let (name, fi_version) = (c"cxi".as_ptr(), fi_version(1, 22));
    Box::leak(Box::new(Provider {
        version: 1,
        fi_version,
        context: [0; 4],
        name,
        getinfo,
        fabric,
        cleanup: None,
    }))
}
