//! Polling with a bound. Every loop yields, since the ranks may have to share a core.

use std::thread;
use std::time::{Duration, Instant};

use weft_host::{Comm, Request, Result, Sizes};

const PATIENCE: Duration = Duration::from_secs(15);

/// Polls until there is a value.
#[track_caller]
pub fn until<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "still waiting after {PATIENCE:?}");
        thread::yield_now();
    }
}

/// Repeats `check` for about 20 ms, to show that something does not happen.
pub fn for_a_while(mut check: impl FnMut()) {
    for _ in 0..20 {
        check();
        thread::sleep(Duration::from_millis(1));
    }
}

/// Retries a call that may say "not yet", such as `isend` or `connect`. It must not fail.
#[track_caller]
pub fn post<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> T {
    until(|| attempt().transpose()).unwrap()
}

/// Tests a request until it is done or has failed.
#[track_caller]
pub fn outcome(comm: &Comm, mut request: Request) -> Result<Sizes> {
    until(|| comm.test(&mut request).transpose())
}

/// Tests a request until it is done, and returns its sizes. It must not fail.
#[track_caller]
pub fn finish(comm: &Comm, request: Request) -> Vec<usize> {
    outcome(comm, request).unwrap().to_vec()
}
