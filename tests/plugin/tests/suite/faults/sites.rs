//! Tests that name the rigs that they run on, so that `scripts/test` runs each only once.

use weft_host::{MemoryKind, Result};
use weft_profiles::Profile;
use weft_tests::{Rank, Test};

use super::stream::Stream;
use super::{Fabric, on_machine, wait};

/// Makes a module with a test for each [`Site`] that is named, which runs `body` there.
macro_rules! on_sites {
    ($($name:ident: $body:expr => $($site:ident),+;)*) => {$(
        mod $name {
            use super::*;

            $(#[test]
            fn $site() {
                ($body)(Site::named(stringify!($site)));
            })+
        }
    )*};
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Site {
    /// `tcp`
    Tcp,
    /// `tcp_with_threads`, which has four rails.
    TcpWithThreads,
    /// `simulated_PROFILE`
    Simulated(&'static str),
    /// `emulated_PROFILE`: the real provider over the emulated device.
    Emulated(&'static str),
}

impl Site {
    pub fn named(name: &'static str) -> Self {
        match name.split_once('_') {
            None if name == "tcp" => Self::Tcp,
            Some(("tcp", "with_threads")) => Self::TcpWithThreads,
            Some(("simulated", profile)) => Self::Simulated(profile),
            Some(("emulated", profile)) => Self::Emulated(profile),
            _ => panic!("there is no site {name}"),
        }
    }

    /// That many processes, each on a host of its own, with host buffers.
    pub fn hosts(self, ranks: usize) -> Test {
        self.hosts_with(ranks, MemoryKind::Host)
    }

    pub fn hosts_with(self, ranks: usize, buffers: MemoryKind) -> Test {
        let apart = |test: Test, rank: usize| test.env_of(rank, "EFA_SIM_HOST", &rank.to_string());
        let test = (0..ranks).fold(Test::group(ranks), apart);
        match self {
            Self::Tcp => Fabric::Tcp.carry(test),
            Self::TcpWithThreads => {
                Fabric::Tcp.carry(test).with_rail_threads().env("WEFT_RAILS", "4")
            }
            Self::Simulated(profile) => on_machine(test.only_on_simulator(), profile, buffers),
            Self::Emulated(profile) => on_machine(test.only_on_device(), profile, buffers),
        }
    }

    pub fn profile(self) -> Option<&'static str> {
        match self {
            Self::Tcp | Self::TcpWithThreads => None,
            Self::Simulated(profile) | Self::Emulated(profile) => Some(profile),
        }
    }

    /// How many NICs the first device has, which are the first of their host.
    pub fn nics(self) -> usize {
        let profile = self.profile().and_then(Profile::named).expect("a site with EFA");
        (profile.nics().len() / profile.gpus().len()).max(1)
    }
}

/// Does `work` until the rank `from` has announced `topic`.
#[track_caller]
pub fn work_until(rank: &Rank, from: usize, topic: &str, mut work: impl FnMut()) {
    let announced = wait(|| {
        work();
        Ok(rank.announcement(from, topic).is_some())
    });
    announced.unwrap();
}

/// Announces `topic`, and does `work` until every rank has.
#[track_caller]
pub fn meet(rank: &Rank, topic: &str, mut work: impl FnMut()) {
    rank.announce(topic, &[]);
    (0..rank.ranks).for_each(|from| work_until(rank, from, topic, &mut work));
}

/// Goes on with all the streams in turn, until each is done.
#[track_caller]
pub fn finish_all(streams: &mut [Stream]) -> Result<()> {
    let is_busy = |stream: &Stream| stream.done < stream.slots.len();
    wait(|| {
        streams.iter_mut().filter(|it| is_busy(it)).try_for_each(Stream::step)?;
        Ok(!streams.iter().any(is_busy))
    })
}
