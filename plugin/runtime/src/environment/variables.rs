//! Publishing defaults in the environment, for NCCL and libfabric to read.
//!
//! `setenv` may free the array that another thread's `getenv` is walking, so a new array is swapped
//! in and the old one is left as it is. A marker variable lists what Weft has published, so that a
//! child process does not take an inherited default for its user's choice.

use std::ffi::{CStr, CString, c_char};
use std::sync::atomic::{AtomicPtr, Ordering};

use parking_lot::Mutex;
use weft_settings::{PUBLISHED_MARKER, listed_in};
use weft_tuner::protocols::integer;

/// Names and values. Neither may hold a space, since spaces separate the entries of the marker.
pub(crate) type Defaults = Vec<(String, String)>;

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

fn value(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

/// The defaults that this process or an ancestor published, and that nobody has changed since.
pub(crate) fn published() -> Defaults {
    let marker = value(PUBLISHED_MARKER).unwrap_or_default();
    listed_in(&marker)
        .filter(|&(name, ours)| value(name).as_deref() == Some(ours))
        .map(|(name, ours)| (name.into(), ours.into()))
        .collect()
}

/// The value of `name`, if the user set it and Weft did not. An empty value counts as unset, as it
/// does for NCCL.
pub(crate) fn user_value(name: &str) -> Option<String> {
    value(name)
        .filter(|value| !value.is_empty() && published().iter().all(|(ours, _)| ours != name))
}

/// Publishes `defaults`, and withdraws every other variable that Weft had published.
///
/// Neither glibc's lock on the environment nor Rust's can be taken for this. Like `getenv`, it
/// relies on the rule that a program calls `setenv`, or the unsafe `set_var`, only while no other
/// thread uses the environment.
pub(crate) fn publish(defaults: &Defaults) {
    static KEPT: Mutex<Kept> = Mutex::new(Kept::new());
    // The lock is held throughout, so that two of our own threads do not undo each other's change.
    let mut kept = KEPT.lock();
    let before = published();
    if before == *defaults {
        return;
    }
    let mut added: Vec<_> =
        defaults.iter().map(|(name, value)| format!("{name}={value}")).collect();
    if !added.is_empty() {
        added.push(format!("{PUBLISHED_MARKER}={}", added.join(" ")));
    }
    let replaced: Vec<_> = before
        .iter()
        .chain(defaults)
        .map(|(name, _)| name.as_str())
        .chain([PUBLISHED_MARKER])
        .collect();
    let is_replaced = |entry: &CStr| {
        let name = entry.to_bytes().split(|&byte| byte == b'=').next();
        replaced.iter().any(|replaced| name == Some(replaced.as_bytes()))
    };

    // SAFETY: `environ` is an aligned pointer that lives for ever.
    let array = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let (mut entries, mut next) = (Vec::new(), array.load(Ordering::Acquire));
    // SAFETY: `environ` is null, or an array of C strings that ends with null. Like every reader of
    // the environment, we rely on no thread calling `setenv` meanwhile.
    unsafe {
        while !next.is_null() && !(*next).is_null() {
            if !is_replaced(CStr::from_ptr(*next)) {
                entries.push(*next);
            }
            next = next.add(1);
        }
    }
    let added = added.into_iter().filter_map(|entry| CString::new(entry).ok());
    entries.extend(added.map(|entry| kept.string(entry)));
    entries.push(std::ptr::null_mut());
    array.store(kept.array(&entries), Ordering::Release);
}

/// Every string and array that was ever published. A reader may still be using any of them, so none
/// is freed. An equal one is reused, so that cycles of `init` and `finalize` leak no more.
struct Kept {
    strings: Vec<&'static CStr>,
    /// The entries are atomic because `setenv` and `unsetenv` change the current array in place.
    arrays: Vec<&'static [AtomicPtr<c_char>]>,
}

impl Kept {
    const fn new() -> Self {
        Self { strings: Vec::new(), arrays: Vec::new() }
    }

    fn string(&mut self, wanted: CString) -> *mut c_char {
        let found = self.strings.iter().copied().find(|&string| *string == *wanted);
        let string = found.unwrap_or_else(|| {
            let string = &*Box::leak(wanted.into_boxed_c_str());
            self.strings.push(string);
            string
        });
        string.as_ptr().cast_mut()
    }

    fn array(&mut self, wanted: &[*mut c_char]) -> *mut *mut c_char {
        let is_equal = |array: &&[AtomicPtr<c_char>]| {
            array.iter().map(|entry| entry.load(Ordering::Relaxed)).eq(wanted.iter().copied())
        };
        let array = self.arrays.iter().copied().rfind(is_equal).unwrap_or_else(|| {
            let array = &*Vec::from_iter(wanted.iter().copied().map(AtomicPtr::new)).leak();
            self.arrays.push(array);
            array
        });
        array.as_ptr().cast_mut().cast()
    }
}

/// Whether the user has told NCCL to use EFA-GDA and no other backend of GIN.
pub(crate) fn selects_gda() -> bool {
    user_value("NCCL_GIN_TYPE").is_some_and(|value| integer(&value) == 5)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_array_that_was_changed_in_place_is_not_published_again() {
        let mut kept = Kept::new();
        let entries = [kept.string(c"A=1".into()), std::ptr::null_mut()];
        let first = kept.array(&entries);
        assert_eq!(kept.array(&entries), first);
        // SAFETY: the array has two entries, and `unsetenv` would do the same.
        unsafe { first.write(std::ptr::null_mut()) };
        assert_ne!(kept.array(&entries), first);
    }
}
