//! Tests that each set up the machine that they need, so that one run of them is enough.

mod addresses;
mod alarms;
mod cache;
mod defaults;
mod devices;
mod fabrics;
mod flushing;
mod gda;
mod gpu_memory;
mod limits;
mod loopback;
mod nccl_faults;
mod policies;
mod probing;
mod protocols;
mod rails;
mod tuner;
mod tuner_file;

use weft_host::MemoryKind::{self, Cuda, Host};
use weft_host::{Code, Context, Pattern, RecvComm, Region, Registration, SendComm, Version, log};
use weft_profiles::Profile;
use weft_tests::{Message, Rank, Test, assert_carries, connect_locally, finish, gpu, post};
use weft_tests::{Rig, libfabric, receive_all, send_all, until};

use crate::{assert_contains, assert_fails, init_line};

/// Variables for a test's ranks.
type Variables<'a> = &'a [(&'a str, &'a str)];

/// The plugin's default, which the rig changes where libfabric has no CUDA.
const CHECKING_GPUDIRECT: (&str, &str) = ("WEFT_DISABLE_GDR_REQUIRED_CHECK", "0");

/// One process on `profile`. Nothing here depends on the table, so there is only one.
fn solo(profile: &str, buffers: MemoryKind, variables: Variables) -> Test {
    with(Test::solo().on(profile, buffers), variables)
}

/// Two processes, each on the simulated host of its rank's number.
fn pair(profile: &str, buffers: MemoryKind, variables: Variables) -> Test {
    with(Test::pair().on(profile, buffers).env_of(1, "EFA_SIM_HOST", "1"), variables)
}

fn with(test: Test, variables: Variables) -> Test {
    let test = variables.iter().fold(test, |test, (name, value)| set(test, name, value));
    test.tables(&[Version::V11])
}

/// Sets a variable. The emulated device runs the real libfabric, so there a variable that makes the
/// simulator imitate libfabric is replaced by the real equivalent, or skips the test.
fn set(test: Test, name: &str, value: &str) -> Test {
    let (major, minor) = libfabric::version();
    match name {
        _ if !Rig::has_real_provider() => test.env(name, value),
        "EFA_SIM_LIBFABRIC" => {
            test.needing("the simulator, or another libfabric", value == format!("{major}.{minor}"))
        }
        "EFA_SIM_CUDA" if value == "0" => test.env("FI_HMEM", "system"),
        // The real libfabric gives up CUDA altogether if the driver is too old to know of DMA-BUF.
        "FAKE_CUDA_VERSION" => test.only_on_simulator(),
        "EFA_SIM_FAULTS" if value.contains("call fi_") => test.only_on_simulator(),
        _ => test.env(name, value),
    }
}

/// GPU buffers where `profile` takes them.
fn best_buffers(profile: &Profile) -> MemoryKind {
    if profile.gpudirect { Cuda } else { Host }
}

/// What `init` gave and said.
struct Start {
    context: Context,
    line: String,
    warnings: Vec<String>,
}

impl Start {
    /// Calls `init` as NCCL does, in a CUDA context.
    #[track_caller]
    fn new(rank: &Rank) -> Self {
        gpu().make_current().unwrap();
        let (context, log) = (rank.init(), log::take());
        let warnings = log.iter().filter(|line| line.level == log::Level::Warn);
        let warnings = warnings.map(|line| line.text.clone()).collect();
        Self { context, line: init_line(&log).to_owned(), warnings }
    }

    /// Like [`Self::new`], and checks that there is no warning.
    #[track_caller]
    fn quiet(rank: &Rank) -> Self {
        let start = Self::new(rank);
        assert_eq!(start.warnings, [""; 0]);
        start
    }

    /// Like [`Self::new`], and checks that there is one warning, which has all of `parts`.
    #[track_caller]
    fn warning_of(rank: &Rank, parts: &[&str]) -> Self {
        let start = Self::new(rank);
        assert_eq!(start.warnings.len(), 1, "{:#?}", start.warnings);
        parts.iter().for_each(|part| assert_contains(&start.warnings[0], part));
        start
    }

    #[track_caller]
    fn connect(&self) -> (SendComm, RecvComm) {
        connect_locally(&self.context, 0)
    }

    #[track_caller]
    fn assert_works(&self) {
        let (sender, receiver) = self.connect();
        assert_carries(&sender, &receiver);
    }
}

/// Moves one message over a connection that has both ends on this thread. It does not flush.
#[track_caller]
fn transfer(sender: &SendComm, from: Region, receiver: &RecvComm, to: Region) {
    let receiving = post(|| receiver.irecv(&[to]));
    let sending = post(|| sender.isend(from));
    assert_eq!(finish(sender, sending), finish(receiver, receiving));
}

/// Checks that `range` gets from one registration to the other, and that nothing else changes.
#[track_caller]
fn assert_copies(
    (sender, receiver): &(SendComm, RecvComm),
    [from, to]: [&Registration; 2],
    range: std::ops::Range<usize>,
) {
    let (pattern, target) = (Pattern::Seeded(range.start as u64), to.memory());
    pattern.fill(from.memory(), range.clone());
    Pattern::Blank.fill(target, 0..target.size());
    transfer(sender, from.region(range.clone()), receiver, to.region(range.clone()));
    Pattern::Blank.check(target, 0..range.start).unwrap();
    Pattern::Blank.check(target, range.end..target.size()).unwrap();
    pattern.check(target, range).unwrap();
}

/// Checks that `messages` get from rank 0 to rank 1.
fn assert_delivers(test: Test, messages: &[Message]) {
    test.connected(|_, comm| send_all(&comm, messages), |_, comm| receive_all(&comm, messages));
}

/// Checks that both ends refuse the connection, each with a warning that has all of `parts`.
fn assert_both_refuse(test: Test, parts: &[&str]) {
    test.run(|rank| {
        let context = rank.init();
        let warning = if rank.index == 0 {
            let mut handle = rank.hear_handle();
            assert_fails(Code::InvalidUsage, until(|| context.connect(0, &mut handle).transpose()))
        } else {
            let (listener, handle) = context.listen(0).unwrap();
            rank.tell(&handle.bytes());
            assert_fails(Code::InvalidUsage, until(|| listener.accept().transpose()))
        };
        parts.iter().for_each(|part| assert_contains(&warning, part));
        rank.barrier();
    });
}

/// How much each count has grown.
fn since<const N: usize>(before: [u64; N], now: [u64; N]) -> [u64; N] {
    std::array::from_fn(|nic| now[nic] - before[nic])
}
