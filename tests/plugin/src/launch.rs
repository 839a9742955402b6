//! Runs a test in processes of its own.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, panic, thread};

use rustix::process::{Signal, set_parent_process_death_signal};
use weft_host::{MemoryKind, RecvComm, SendComm, Version, log};
use weft_profiles::Profile;

use crate::machine::Machine;
use crate::{Rank, Rig, artifacts, libfabric};

/// Tells a process that it is a rank: "LAUNCH RANK SCRATCH".
const ROLE_VARIABLE: &str = "PLUGIN_TEST_ROLE";
const TABLE_VARIABLE: &str = "PLUGIN_TEST_TABLE";
const WRAPPER_VARIABLE: &str = "PLUGIN_TEST_WRAPPER";
/// A rank's exit code on success. It is not 0, which a binary that ran no test would give.
pub(crate) const PASSED: i32 = 42;
/// How long the ranks may run. This catches calls that block. A poll that never succeeds fails
/// sooner, and says where.
const DEADLINE: Duration = Duration::from_secs(120);
const SHOWN_LINES: usize = 40;

thread_local! {
    /// How many sets of ranks the test on this thread has reached. One test may launch several
    /// sets, and a rank skips the launches before its own.
    static LAUNCHES: Cell<usize> = const { Cell::new(0) };
}

/// How a test is to be run.
#[must_use]
pub struct Test {
    /// The variables of each rank.
    environments: Vec<Vec<(String, String)>>,
    tables: Vec<Version>,
    is_isolated: bool,
    /// Something that the test needs and this run lacks.
    unmet_need: Option<&'static str>,
    deadline: Duration,
    /// The machine that the test runs on, if it does not use the rig of the whole run.
    machine: Option<Machine>,
}

impl Test {
    /// A test in one process.
    pub fn solo() -> Self {
        Self {
            environments: vec![Vec::new()],
            // Tables that have `finalize` come first, since the others leave the plugin running.
            tables: Version::ALL.into_iter().rev().collect(),
            is_isolated: false,
            unmet_need: None,
            deadline: DEADLINE,
            machine: None,
        }
    }

    /// A test in two processes.
    pub fn pair() -> Self {
        Self::group(2)
    }

    /// A test in `ranks` processes. More than two ranks talk through [`Rank::channel_to`] and
    /// [`Rank::gather`].
    pub fn group(ranks: usize) -> Self {
        Self { environments: vec![Vec::new(); ranks], ..Self::solo() }
    }

    /// Sets a variable in every rank.
    pub fn env(self, name: &str, value: &str) -> Self {
        (0..self.environments.len()).fold(self, |test, rank| test.env_of(rank, name, value))
    }

    /// Sets a variable in one rank.
    pub fn env_of(mut self, rank: usize, name: &str, value: &str) -> Self {
        self.environments[rank].push((name.into(), value.into()));
        self
    }

    /// Runs only these tables.
    pub fn tables(mut self, tables: &[Version]) -> Self {
        self.tables.retain(|table| tables.contains(table));
        assert!(!self.tables.is_empty(), "no table is left, so the test would run nothing");
        self
    }

    /// Runs each table in new processes. That costs one start of libfabric for each table.
    pub fn isolated(mut self) -> Self {
        self.is_isolated = true;
        self
    }

    /// Lets the ranks run this much longer than usual.
    pub fn allowing(mut self, more: Duration) -> Self {
        self.deadline += more;
        self
    }

    /// Skips the test unless `is_met`. The notice of the skip says that the test needs `what`.
    pub fn needing(mut self, what: &'static str, is_met: bool) -> Self {
        self.unmet_need = self.unmet_need.or((!is_met).then_some(what));
        self
    }

    /// Skips the test on every rig but `tcp`.
    pub fn only_on_tcp(self) -> Self {
        self.needing("the tcp rig", matches!(Rig::current(), Rig::Tcp))
    }

    /// Skips the test unless it runs under `scripts/on-device`.
    pub fn only_on_device(self) -> Self {
        self.needing("the emulated device", Rig::has_real_provider())
    }

    /// Skips the test under `scripts/on-device`.
    pub fn only_on_simulator(self) -> Self {
        self.needing("the simulator", !Rig::has_real_provider())
    }

    /// Skips the test where the `efa` provider cannot take GPU memory.
    pub fn with_gpudirect(self) -> Self {
        self.needing("a libfabric that was built with CUDA", Rig::provider_has_cuda())
    }

    /// Gives the rails threads, and skips the test where rails cannot have threads.
    pub fn with_rail_threads(self) -> Self {
        self.only_on_tcp()
            .needing("libfabric 1.19", libfabric::version() >= (1, 19))
            .env("WEFT_RAIL_THREADS", "on")
    }

    /// Runs the test on the machine `profile`, with the stand-in CUDA driver. That uses the
    /// emulated device under `scripts/on-device`, and otherwise the simulator. In the ranks,
    /// [`Rig::current`] returns that machine.
    pub fn on(mut self, profile: &str, buffers: MemoryKind) -> Self {
        let profile = Profile::named(profile).expect("the name of a profile");
        self.machine = Some(Machine { profile, buffers });
        // Before libfabric 2.0, `init` warns in every test that a provider with CUDA calls
        // `cudaFree`.
        let is_new_enough = !Rig::provider_has_cuda() || libfabric::version() >= (2, 0);
        let test = self.needing("libfabric 2.0", is_new_enough);
        if buffers == MemoryKind::Cuda { test.with_gpudirect() } else { test }
    }

    /// Connects rank 0 to rank 1, gives each its end, and finalizes when both have returned.
    pub fn connected(
        self,
        sender: impl Fn(&Rank, SendComm) + Sync,
        receiver: impl Fn(&Rank, RecvComm) + Sync,
    ) {
        self.run(|rank| {
            let context = rank.init();
            match rank.index {
                0 => sender(rank, rank.connect(&context)),
                _ => receiver(rank, rank.accept(&context)),
            }
            rank.barrier();
            context.finalize().unwrap();
        });
    }

    /// Runs `body` in every rank, for every table.
    pub fn run(mut self, body: impl Fn(&Rank) + Sync) {
        let name = thread::current().name().expect("a test's thread").to_owned();
        self.keep_chosen_tables();
        let role = Role::of_this_process();
        let per_launch = if self.is_isolated { 1 } else { usize::MAX };
        for tables in self.tables.chunks(per_launch) {
            let launch = LAUNCHES.replace(LAUNCHES.get() + 1);
            match &role {
                None => match self.unmet_need {
                    None => self.launch(&name, launch),
                    Some(need) => say_skipped(&name, need),
                },
                Some(role) if role.launch == launch => {
                    role.play(tables, self.environments.len(), &body)
                }
                Some(_) => {}
            }
        }
    }

    /// Keeps only the tables that `PLUGIN_TEST_TABLE` chooses. A test that has none of those keeps
    /// one of its own, so that it still runs.
    fn keep_chosen_tables(&mut self) {
        let Ok(list) = env::var(TABLE_VARIABLE) else { return };
        let chosen: Vec<Version> =
            list.split(',').map(|table| table.parse().expect(TABLE_VARIABLE)).collect();
        if self.tables.iter().any(|table| chosen.contains(table)) {
            self.tables.retain(|table| chosen.contains(table));
        } else {
            self.tables.truncate(1);
        }
    }

    fn launch(&self, name: &str, launch: usize) {
        let scratch = tempfile::tempdir().unwrap();
        let machine = self.machine.as_ref().map(|machine| machine.set_up(scratch.path()));
        let ranks = self.environments.iter().enumerate();
        let ranks = ranks.map(|(index, environment)| {
            let role = format!("{launch} {index} {}", scratch.path().display());
            let output = File::create(output_path(scratch.path(), index)).unwrap();
            let mut command = this_binary();
            match &machine {
                Some(configure) => configure(&mut command),
                None => Rig::current().configure(&mut command, scratch.path()),
            }
            if Rig::has_real_provider() {
                // Each rank gets a host of its own. On one host, all traffic would be a NIC's
                // loopback or go by shared memory.
                command.env("EFA_SIM_HOST", index.to_string());
            }
            command
                .args([name, "--exact", "--nocapture", "--include-ignored"])
                .env(ROLE_VARIABLE, role)
                // A backtrace would push the cause out of the report, and panics name their line.
                .env("RUST_BACKTRACE", "0")
                .env(artifacts::LIBRARY_VARIABLE, artifacts::library())
                .envs(environment.iter().cloned())
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(output);
            Running(command.spawn().unwrap())
        });
        let outcome = supervise(ranks.collect(), self.deadline);
        let output = |index| fs::read(output_path(scratch.path(), index)).unwrap();
        let Err(mut report) = outcome else {
            return (0..self.environments.len()).for_each(|index| pass_on_skips(&output(index)));
        };
        for (index, environment) in self.environments.iter().enumerate() {
            let output = output(index);
            let output = String::from_utf8_lossy(&output);
            let lines: Vec<_> = output.lines().collect();
            let tail = lines[lines.len().saturating_sub(SHOWN_LINES)..].join("\n");
            report += &format!("\n--- rank {index}, with {environment:?}\n{tail}");
        }
        panic!("{report}");
    }
}

/// The command that runs this binary again, behind the wrapper if there is one.
fn this_binary() -> Command {
    let wrapper = env::var(WRAPPER_VARIABLE).unwrap_or_default();
    let mut words = wrapper.split_whitespace();
    // Unlike the binary's path, `/proc` still leads to it after a rebuild has replaced the file.
    let Some(program) = words.next() else { return Command::new("/proc/self/exe") };
    let mut command = Command::new(program);
    command.args(words).arg(format!("/proc/{}/exe", process::id()));
    command
}

/// Says that `name` is skipped, in the line that `scripts/test` collects.
pub fn say_skipped(name: &str, need: &str) {
    // The test harness captures `eprintln!`, but not a direct write to stderr.
    let notice = format!("\nskipped: {name}, which needs {need}\n");
    io::stderr().write_all(notice.as_bytes()).unwrap();
}

/// Repeats the lines of [`say_skipped`] that are in another process's `output`.
pub fn pass_on_skips(output: &[u8]) {
    for line in output.split(|&byte| byte == b'\n').filter(|line| line.starts_with(b"skipped: ")) {
        io::stderr().write_all(&[b"\n", line, b"\n"].concat()).unwrap();
    }
}

/// Where a rank's stderr goes.
pub(crate) fn output_path(scratch: &Path, rank: usize) -> PathBuf {
    scratch.join(format!("stderr-{rank}"))
}

/// A rank's process, which ends when this is dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Waits until all ranks have passed, one has failed, or the deadline has come.
fn supervise(mut ranks: Vec<Running>, deadline: Duration) -> Result<(), String> {
    let start = Instant::now();
    while start.elapsed() < deadline {
        let mut passed = 0;
        for (index, rank) in ranks.iter_mut().enumerate() {
            match rank.0.try_wait().unwrap() {
                Some(status) if status.code() == Some(PASSED) => passed += 1,
                Some(status) => return Err(format!("rank {index} failed ({status})")),
                None => {}
            }
        }
        if passed == ranks.len() {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(5));
    }
    Err(format!("still running after {deadline:?}"))
}

/// The part that this process plays in a test.
struct Role {
    launch: usize,
    index: usize,
    scratch: PathBuf,
}

impl Role {
    fn of_this_process() -> Option<Self> {
        let role = env::var(ROLE_VARIABLE).ok()?;
        let mut words = role.splitn(3, ' ');
        Some(Self {
            launch: words.next()?.parse().ok()?,
            index: words.next()?.parse().ok()?,
            scratch: words.next()?.into(),
        })
    }

    fn play(&self, tables: &[Version], ranks: usize, body: &(impl Fn(&Rank) + Sync)) -> ! {
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        // A panic exits at once. Unwinding would call into a plugin that has just misbehaved, and
        // might hang there.
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            report(info);
            // SAFETY: `_exit` takes no pointer, and runs no library's exit handler.
            unsafe { libc::_exit(101) }
        }));
        log::echo();
        for (turn, &table) in tables.iter().enumerate() {
            eprintln!("-- table {table}");
            let run = || {
                let rank = Rank::new(self.index, ranks, table, &self.scratch);
                if turn > 0 && ranks > 1 {
                    rank.gather("start", &[]);
                }
                body(&rank);
                assert_eq!(log::take_warnings(), [""; 0], "unexpected warnings");
            };
            // Each table gets a new thread, since before v11 the plugin tells communicators apart
            // by their threads.
            let thread = thread::Builder::new().name(table.to_string());
            thread::scope(|scope| thread.spawn_scoped(scope, run).unwrap().join().unwrap());
        }
        process::exit(PASSED)
    }
}
