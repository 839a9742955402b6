//! The plugin's objects, which the host knows only as pointers.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null_mut, without_provenance_mut};

use crate::error::{Result, require};

/// An opaque pointer of the plugin's: a context, comm, memory handle or request.
pub type Opaque = *mut c_void;

/// What out-parameters hold before a call. It is no valid address.
pub const STALE: Opaque = without_provenance_mut(0xDEAD_5A1E_DEAD_5A1E);
/// What `test`'s integers hold before the call.
pub(crate) const STALE_INT: c_int = -0x5A1E;

/// An opaque pointer that may cross threads, as it does in NCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token(pub Opaque);

// SAFETY: the host never follows the pointer, and plugins must take it from any thread.
unsafe impl Send for Token {}
// SAFETY: as for `Send`.
unsafe impl Sync for Token {}

/// An object of the plugin's that is released at most once.
pub(crate) struct Owned(Option<Token>);

impl Owned {
    pub fn new(raw: Opaque) -> Self {
        Self(Some(Token(raw)))
    }

    /// Takes the object that `create` stores, and reports `fault` of `call` if it stores none.
    pub fn create(
        call: &'static str,
        fault: &'static str,
        create: impl FnOnce(&mut Opaque) -> Result<()>,
    ) -> Result<Self> {
        let mut raw = null_mut();
        create(&mut raw)?;
        require(!raw.is_null(), call, fault).map(|()| Self::new(raw))
    }

    /// The pointer, or null once the object has been released.
    pub fn raw(&self) -> Opaque {
        self.0.map_or(null_mut(), |token| token.0)
    }

    /// Calls `release` with the pointer, unless the object has been released already.
    pub fn release(&mut self, release: impl FnOnce(Opaque) -> Result<()>) -> Result<()> {
        self.0.take().map_or(Ok(()), |token| release(token.0))
    }

    /// Gives the object up without releasing it.
    pub fn abandon(&mut self) {
        self.0 = None;
    }
}

/// Copies a string of the plugin's.
///
/// # Safety
/// `text` is null or a C string.
pub(crate) unsafe fn string(text: *const c_char) -> Option<String> {
    // SAFETY: the caller vouches for it once it is not null.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })?;
    Some(text.to_string_lossy().into_owned())
}
