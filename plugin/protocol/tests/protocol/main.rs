//! The protocol on a network that is as unkind as EFA, in one thread and on a virtual clock.

mod closing;
mod groups;
mod network;
mod rails;
mod reports;
mod traffic;
mod wire;

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run. `PROPTEST_CASES` asks for more.
fn seeded(cases: u32) -> Config {
    let cases =
        if std::env::var_os("PROPTEST_CASES").is_some() { Config::default().cases } else { cases };
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0x7765_6674),
        failure_persistence: None,
        max_shrink_time: 10_000,
        ..Config::default()
    }
}
