//! What libfabric's real efa provider does, in each of its versions. These run under
//! `scripts/on-device`, and each sets up the machine that it needs.

mod closing;
mod domains;
mod failures;
mod setup;
mod traffic;

use weft_host::{MemoryKind, Version};
use weft_tests::Test;

/// The least that `WEFT_PEER_TIMEOUT` takes, in seconds.
const PEER_TIMEOUT: u64 = 5;

/// One process on `profile`.
fn solo(profile: &str) -> Test {
    on_device(Test::solo(), profile)
}

/// Two processes, each on the host of its rank's number.
fn pair(profile: &str) -> Test {
    on_device(Test::pair(), profile)
}

/// These tests do not depend on whether libfabric has CUDA, so the warning about GPUDirect is
/// turned off.
fn on_device(test: Test, profile: &str) -> Test {
    let test = test.only_on_device().on(profile, MemoryKind::Host).tables(&[Version::V12]);
    test.env("WEFT_DISABLE_GDR_REQUIRED_CHECK", "1")
        .env("WEFT_PEER_TIMEOUT", &PEER_TIMEOUT.to_string())
        .env("EFA_SIM_TIMEOUT_MS", "300")
}
