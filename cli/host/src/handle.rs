//! The handle that `listen` fills and `connect` reads.

use std::ffi::c_void;

use nccl_sys::NCCL_NET_HANDLE_MAXSIZE;

use crate::error::{Result, require};

/// The bytes that lead a sender to a listener. They lie at an odd address that never changes,
/// between guard bytes that show a write outside them.
pub struct Handle(Box<Guarded>);

#[repr(C, align(8))]
struct Guarded {
    before: [u8; 33],
    bytes: [u8; Handle::BYTES],
    after: [u8; 95],
}

impl Handle {
    /// The size of every handle.
    pub const BYTES: usize = NCCL_NET_HANDLE_MAXSIZE;
    const POISON: u8 = 0xCD;

    /// A copy to pass to the sender.
    pub fn bytes(&self) -> [u8; Self::BYTES] {
        self.0.bytes
    }

    /// The address for a [raw](crate::raw) call.
    pub fn as_mut_ptr(&mut self) -> *mut c_void {
        (&raw mut self.0.bytes).cast()
    }

    pub(crate) fn poisoned() -> Self {
        Self::from([Self::POISON; Self::BYTES])
    }

    pub(crate) fn check_bounds(&self, call: &'static str) -> Result<()> {
        let mut guards = self.0.before.iter().chain(&self.0.after);
        let intact = guards.all(|&byte| byte == Self::POISON);
        require(intact, call, "wrote outside the handle")
    }
}

impl From<[u8; Handle::BYTES]> for Handle {
    fn from(bytes: [u8; Handle::BYTES]) -> Self {
        Self(Box::new(Guarded { before: [Self::POISON; 33], bytes, after: [Self::POISON; 95] }))
    }
}
