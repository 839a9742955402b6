//! A seeded simulation of many ranks under random faults, in one thread and on a virtual clock.
//!
//! A seed decides everything: the machines, the traffic, the faults and each delay. Its ranks either
//! send and receive (`streams`) or form a GIN group (`team`). A broken invariant is a panic.
//!
//! | Invariant | Checked in |
//! |---|---|
//! | A request is done only with the right bytes, and once | `streams`, `team` |
//! | Memory that was given back, or that `is_using` let go, is not touched | `memory`, `team` |
//! | No completion queue is overrun | `network` |
//! | A signal never shows before its data, and no add is lost or repeated | `gpu` |
//! | The bytes that are reported are the application's, whatever went twice | `streams`, `team` |
//! | No wait is longer than `docs/reliability.md` allows, whatever happens to a third rank | `world` |
//! | Only a kill, an abort, a broken connection, dropped data or the loss of the last rail gives an error; a stop never does | `streams`, `team` |
//! | The abort of a communicator harms no other | `streams` |
//! | On a calm network nothing is dropped, and no route or memory is held at the end | `streams`, `team`, `world` |
//!
//! `PROTOCOL_SIM_SEEDS` is a range such as `0..1000000`, or one seed, which is then traced. The
//! tests in `scripted` use the same network.

/// Prints a line of the trace, if there is one.
macro_rules! trace {
    ($network:expr, $($line:tt)*) => {
        if let crate::network::Network { traced: true, now, .. } = *(&$network as &crate::network::Network) {
            println!("{:>12.6} {}", now as f64 / 1e6, format_args!($($line)*));
        }
    };
}

mod gpu;
mod memory;
mod network;
mod nic;
mod scenario;
mod scripted;
mod streams;
mod team;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{panic, thread};

const SEEDS: &str = "PROTOCOL_SIM_SEEDS";

/// What any thousand seeds must bring about, for the invariants to mean much.
const KINDS: [&str; 15] = [
    "communicators evicted beside others",
    "first rails failed before first contact",
    "operations completed, and lost",
    "operations dropped at their targets",
    "operations held up by their targets",
    "operations on closed regions",
    "operations timed out, and landed",
    "ranks cut off",
    "ranks restarted",
    "ranks that left before another was killed",
    "ranks that took no data connection",
    "ranks whose rails failed in turn",
    "senders that waited for their turn",
    "writes handed back",
    "writes with no cookie",
];

/// How often each thing happened.
type Counters = BTreeMap<&'static str, u64>;

fn merge(total: &mut Counters, more: Counters) {
    more.into_iter().for_each(|(what, count)| *total.entry(what).or_default() += count);
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var(SEEDS) else { return 0..1000 };
    let number = |text: &str| -> u64 {
        text.parse().unwrap_or_else(|_| panic!("{SEEDS} is a seed, or a range such as 0..1000"))
    };
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

/// Runs the seeds on all cores, up to the first that fails.
fn run(seeds: Range<u64>) -> Result<Counters, u64> {
    let (next, end) = (AtomicU64::new(seeds.start), AtomicU64::new(seeds.end));
    let work = || {
        let mut counters = Counters::default();
        while let seed = next.fetch_add(1, Relaxed)
            && seed < end.load(Relaxed)
        {
            match panic::catch_unwind(|| world::simulate(seed, seeds.end - seeds.start == 1)) {
                Ok(more) => merge(&mut counters, more),
                Err(_) => _ = end.fetch_min(seed, Relaxed),
            }
        }
        counters
    };
    let mut total = Counters::default();
    thread::scope(|scope| {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        workers.into_iter().for_each(|worker| merge(&mut total, worker.join().unwrap()));
    });
    Some(end.into_inner()).filter(|&end| end < seeds.end).map_or(Ok(total), Err)
}

#[test]
fn the_invariants_hold_under_random_faults() {
    let seeds = seeds();
    assert!(!seeds.is_empty(), "{SEEDS} names no seed");
    let counters = run(seeds.clone()).unwrap_or_else(|seed| {
        panic!(
            "seed {seed} fails; replay it with\n  \
             {SEEDS}={seed} cargo test -p weft-protocol --test faults invariants"
        )
    });
    println!("seeds {seeds:?} pass");
    counters.iter().for_each(|(what, count)| println!("{count:>12} {what}"));
    if seeds.end - seeds.start >= 1000 {
        KINDS.iter().for_each(|kind| assert!(counters.contains_key(kind), "there were no {kind}"));
    }
}

#[test]
fn a_seed_runs_the_same_way_each_time() {
    for seed in 0..10 {
        assert_eq!(world::simulate(seed, false), world::simulate(seed, false));
    }
}
