//! The table by which `weft tune` steers the tuner. `weft_tuner::trials` describes it.

use std::ffi::{CStr, c_char};

use nccl_sys::ncclResult_t;
use weft_runtime::Error;
use weft_runtime::tuning::trials;
use weft_tuner::trials::{Seen, Table};

use crate::boundary::{guard, null, out};
use crate::session;

#[unsafe(no_mangle)]
static ncclWeftTrialsPlugin_v1: Table = Table { use_rules, observe, describe };

unsafe extern "C" fn use_rules(text: *const c_char) -> ncclResult_t {
    guard("use_rules", || {
        if text.is_null() {
            return Err(null("text"));
        }
        // SAFETY: `text` is not null, and the caller passes a C string.
        trials::use_rules(unsafe { CStr::from_ptr(text) }.to_bytes())
    })
}

unsafe extern "C" fn observe(seen: *mut Seen) -> ncclResult_t {
    // SAFETY: the caller passes null or a valid out-parameter.
    guard("observe", || unsafe { out("seen", seen, trials::observe()) }.map(drop))
}

unsafe extern "C" fn describe(text: *mut c_char, capacity: usize) -> ncclResult_t {
    guard("describe", || {
        let description = trials::describe(session::network()?.tuning()) + "\0";
        if text.is_null() || description.len() > capacity {
            return Err(Error::argument("`text` has no room for the description"));
        }
        // SAFETY: the caller's buffer has `capacity` bytes, and the description fits in those.
        unsafe { text.copy_from_nonoverlapping(description.as_ptr().cast(), description.len()) };
        Ok(())
    })
}
