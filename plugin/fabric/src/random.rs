//! Numbers from the kernel's generator, which no peer can guess.

use std::hash::{BuildHasher, RandomState};

/// One number, for the price of a system call.
pub fn random() -> u64 {
    // A sandbox may forbid the call. The standard library has other sources for its keys.
    getrandom::u64().unwrap_or_else(|_| RandomState::new().hash_one(0))
}
