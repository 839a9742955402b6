//! Numbers from the kernel's generator, which no peer can guess.

/// One random number, for the price of a system call.
///
/// It panics if the process has neither that call nor `/dev/urandom`, as Rust's hash maps do.
pub fn random() -> u64 {
    getrandom::u64().expect("the kernel gives no random numbers")
}
