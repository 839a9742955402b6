//! The name in the net tables.
//!
//! NCCL compares the name with `NCCL_NET` before it calls anything. So that jobs written for
//! aws-ofi-nccl run unchanged, the library takes on the name that such a job asks for, as it is
//! loaded.

use std::ffi::c_char;
use std::sync::atomic::{AtomicU8, Ordering};

use weft_runtime::{NET_ALIASES, NET_NAME};

static BYTES: [AtomicU8; 16] = [const { AtomicU8::new(0) }; 16];

pub const fn name() -> *const c_char {
    (&raw const BYTES).cast()
}

extern "C" fn choose() {
    let wanted = std::env::var_os("NCCL_NET").unwrap_or_default();
    let alias = NET_ALIASES.into_iter().find(|alias| wanted.eq_ignore_ascii_case(alias));
    for (place, &byte) in BYTES.iter().zip(alias.unwrap_or(NET_NAME).as_bytes()) {
        place.store(byte, Ordering::Relaxed);
    }
}

#[used]
// SAFETY: the loader calls each function in this section once, before `dlopen` returns.
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = choose;
