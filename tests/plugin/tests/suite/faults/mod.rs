//! What `docs/reliability.md` promises. Each test sets up its own rig, so one run is enough. Many
//! of them mostly sleep, and gain from more test threads than there are cores.

/// Makes a module of two tests, which run `body` on each [`Fabric`].
macro_rules! on_both_fabrics {
    ($($name:ident: $body:expr;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn on_tcp() {
                ($body)(Fabric::Tcp);
            }

            #[test]
            fn on_efa() {
                ($body)(Fabric::Efa);
            }
        }
    )*};
}

#[macro_use]
mod sites;

mod aborting;
mod calls;
mod checksums;
mod deaths;
mod departures;
mod fencing;
mod first_contact;
pub mod holdings;
pub mod hosts;
mod keepalive;
mod limits;
mod load;
mod outages;
pub mod party;
mod queue_pairs;
mod queues;
mod rails;
mod scale;
pub mod shim;
mod silence;
mod strangers;
pub mod stream;

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};
use std::{fs, thread};

use weft_host::{MemoryKind, Result, Version, log};
use weft_profiles::Profile;
use weft_tests::{Rig, Test};

/// The machine of the tests that need several rails, whose first device has the NICs 0 to 3.
const PROFILE: &str = "p5";
const RAILS: usize = 4;
const KINDS: [MemoryKind; 2] = [MemoryKind::Host, MemoryKind::Cuda];
/// The least that `WEFT_PEER_TIMEOUT` takes, which every test here sets.
const PEER_TIMEOUT: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fabric {
    Tcp,
    /// The simulator's p5. Under `scripts/on-device`, the real provider on the run's own profile.
    Efa,
}

impl Fabric {
    /// Whether the provider is our own, and so can be told to refuse calls.
    fn is_simulated(self) -> bool {
        self == Self::Efa && !Rig::has_real_provider()
    }

    fn solo(self) -> Test {
        self.carry(Test::solo())
    }

    fn pair(self) -> Test {
        self.carry(two_hosts())
    }

    /// Puts `test` on this fabric, with host buffers.
    fn carry(self, test: Test) -> Test {
        match self {
            Self::Tcp => with_settings(test.only_on_tcp()),
            Self::Efa => on_machine(test, efa_profile(), MemoryKind::Host),
        }
    }
}

/// The machine of [`Fabric::Efa`].
fn efa_profile() -> &'static str {
    match Rig::current() {
        Rig::Efa { profile, .. } if Rig::has_real_provider() => profile.name,
        _ => PROFILE,
    }
}

/// The kinds of memory that the NICs of this process's machine can reach.
fn reachable_kinds() -> &'static [MemoryKind] {
    if Rig::current().has_gpudirect() { &KINDS } else { &KINDS[..1] }
}

/// GPU memory where the provider takes it on `profile`, and otherwise the host's.
fn best_kind(profile: &str) -> MemoryKind {
    KINDS[usize::from(Profile::named(profile).unwrap().gpudirect && Rig::provider_has_cuda())]
}

/// Two processes on two hosts.
fn on_p5(buffers: MemoryKind) -> Test {
    on_machine(two_hosts(), PROFILE, buffers)
}

fn alone_on_p5(buffers: MemoryKind) -> Test {
    on_machine(Test::solo(), PROFILE, buffers)
}

fn on_machine(test: Test, profile: &str, buffers: MemoryKind) -> Test {
    let test = with_settings(test.on(profile, buffers));
    // Beside a GPU that the NICs cannot reach, GIN would go in packets and never by RDMA.
    if Rig::provider_has_cuda() { test } else { test.env("WEFT_CUDA_DRIVER", "/nonexistent") }
}

fn two_hosts() -> Test {
    Test::pair().env_of(1, "EFA_SIM_HOST", "1")
}

fn with_settings(test: Test) -> Test {
    test.tables(&[Version::V12]).env("WEFT_PEER_TIMEOUT", &PEER_TIMEOUT.as_secs().to_string())
}

/// How the log starts to name a rail of the first simulated device.
fn rail_name(rail: usize) -> String {
    format!("rail {rail} ({}", Profile::named(PROFILE).unwrap().nics()[rail].ibdev)
}

/// The descriptors that this process has open. One may be closed by the time that it is used.
fn own_descriptors() -> impl Iterator<Item = BorrowedFd<'static>> {
    let names = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().file_name());
    let numbers = names.filter_map(|name| name.to_str()?.parse().ok());
    // SAFETY: callers first ask each what it is, which fails if it has been closed meanwhile.
    numbers.map(|number| unsafe { BorrowedFd::borrow_raw(number) })
}

/// Polls until it is done or has failed, and leaves the cores to other tests while it waits.
#[track_caller]
fn wait(mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_done()? {
        assert!(start.elapsed() < PATIENCE, "still waiting after {PATIENCE:?}");
        thread::sleep((start.elapsed() / 8).min(Duration::from_millis(10)));
    }
    Ok(())
}

/// Polls for all of `time`.
#[track_caller]
pub fn keep_polling(time: Duration, mut poll: impl FnMut()) {
    let start = Instant::now();
    let polled = wait(|| {
        poll();
        Ok(start.elapsed() >= time)
    });
    polled.unwrap();
}

/// The number before `what`, in each of the `lines` that a port wrote as it closed.
fn closing_counts(lines: &[log::Line], what: &str) -> Vec<u64> {
    let count = |line: &log::Line| {
        let (before, _) = line.text.split_once(what)?;
        before.split_whitespace().rev().find_map(|word| word.parse().ok())
    };
    let lines = lines.iter().filter(|line| line.text.contains("closing endpoints"));
    lines.map(|line| count(line).unwrap_or_else(|| panic!("no {what:?} in {line}"))).collect()
}
