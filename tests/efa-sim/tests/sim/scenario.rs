//! Runs part of a test in a process of its own, since the rigs read their variables once.
//!
//! Under `scripts/on-device` that process gets libfabric's real provider, and otherwise the simulator.

use std::cell::Cell;
use std::ffi::OsString;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, thread};

use efa_sim_fi::Network;
use weft_profiles::Profile;

use crate::library;

/// Tells a new process which of its test's scenarios to play.
const CHOSEN: &str = "SIM_TEST_SCENARIO";
const PLAYED: &str = "the scenario was played to its end";

pub fn is_on_device() -> bool {
    env::var_os("EFA_DEVICE_SOCKET").is_some()
}

pub struct Scenario {
    profile: &'static Profile,
    variables: Vec<(String, OsString)>,
    /// What it needs and does not have.
    lacks: Option<String>,
    may_crash: bool,
}

/// A scenario of what EFA does, which runs on either rig. It sees five NICs at most unless it asks
/// for more, since the real provider opens each one that it sees.
pub fn efa(profile: &str) -> Scenario {
    let machine = Profile::named(profile).unwrap();
    let scenario =
        Scenario { profile: machine, variables: Vec::new(), lacks: None, may_crash: false };
    let scenario = scenario.with("PROFILE", profile).with("NICS", "0-4");
    // The rules describe this release, unless a scenario names another.
    if is_on_device() && !library::is_at_least(2, 6) { scenario.release("2.6") } else { scenario }
}

/// A scenario of what only the simulator does.
pub fn sim(profile: &str) -> Scenario {
    efa(profile).needs("the simulator", !is_on_device())
}

/// A scenario of what only the emulated device, or the real provider above it, does.
pub fn device(profile: &str) -> Scenario {
    efa(profile).needs("the emulated device", is_on_device())
}

impl Scenario {
    /// Sets `EFA_SIM_` + `name`.
    pub fn with(self, name: &str, value: impl ToString) -> Self {
        self.env(&format!("EFA_SIM_{name}"), value.to_string())
    }

    pub fn env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// The simulator plays this release of libfabric, and the device runs the real one.
    pub fn release(self, release: &str) -> Self {
        if !is_on_device() {
            return self.with("LIBFABRIC", release);
        }
        let path = library::installed(release);
        self.needs(&format!("libfabric {release}"), path.exists()).env("WEFT_LIBFABRIC", path)
    }

    /// The simulator reaches GPU memory under any libfabric, and the real provider only with CUDA.
    pub fn cuda(self) -> Self {
        self.needs("a libfabric built with CUDA", !is_on_device() || library::has_cuda())
    }

    pub fn dmabuf(self) -> Self {
        self.cuda().needs("libfabric 1.20", library::is_at_least(1, 20))
    }

    /// Has the real provider pin GPU memory that is given by address, and not make a DMA-BUF of it.
    pub fn peer_memory(self) -> Self {
        self.cuda().env("FI_HMEM_CUDA_USE_DMABUF", "0")
    }

    /// The real provider follows a pointer that it has not set. If that ends the process, which
    /// depends on how libfabric was compiled, nothing more is checked.
    pub fn may_crash(self) -> Self {
        Self { may_crash: is_on_device(), ..self }
    }

    fn needs(mut self, what: &str, is_there: bool) -> Self {
        if !is_there {
            self.lacks.get_or_insert(what.into());
        }
        self
    }

    pub fn run(self, body: impl FnOnce()) {
        self.log(body);
    }

    /// The body has to finish. Gives what it printed, unless it is skipped or this is the process
    /// of another scenario.
    pub fn log(self, body: impl FnOnce()) -> Option<String> {
        let (output, log) = self.play(body)?;
        assert!(output.status.success() && log.contains(PLAYED), "{}\n{log}", output.status);
        Some(log)
    }

    /// The body has to finish. On the simulator, `words` have to be printed too.
    pub fn says(self, words: &str, body: impl FnOnce()) {
        if let Some(log) = self.log(body) {
            assert!(is_on_device() || log.contains(words), "no '{words}' in:\n{log}");
        }
    }

    /// The process has to print `words` and abort.
    pub fn aborts(self, words: &str, body: impl FnOnce()) {
        let Some((output, log)) = self.play(body) else { return };
        assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{log}");
        assert!(log.contains(words), "no '{words}' in:\n{log}");
    }

    /// The real provider has to touch a bad address, and the simulator to abort with `words` first.
    pub fn crashes(self, words: &str, body: impl FnOnce()) {
        if !is_on_device() {
            return self.aborts(words, body);
        }
        let Some((output, log)) = self.play(body) else { return };
        assert_eq!(output.status.signal(), Some(libc::SIGSEGV), "{log}");
    }

    fn play(self, body: impl FnOnce()) -> Option<(Output, String)> {
        thread_local!(static COUNT: Cell<u32> = const { Cell::new(0) });
        let index = COUNT.replace(COUNT.get() + 1).to_string();
        match (env::var(CHOSEN), &self.lacks) {
            (Ok(chosen), _) if chosen == index => {
                // SAFETY: neither call takes a pointer.
                unsafe { (libc::alarm(120), libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL)) };
                body();
                eprintln!("{PLAYED}");
                std::process::exit(0)
            }
            (Ok(_), _) => None,
            (Err(_), Some(need)) => {
                say_skipped(need);
                None
            }
            (Err(_), None) => {
                let (may_crash, output) = (self.may_crash, self.spawn(&index));
                if may_crash && output.status.signal() == Some(libc::SIGSEGV) {
                    return None;
                }
                let log = String::from_utf8_lossy(&output.stderr).into_owned();
                Some((output, log))
            }
        }
    }

    fn spawn(self, index: &str) -> Output {
        let dir = tempfile::tempdir().unwrap();
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
        let inherited = env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
        for name in inherited.filter(|name| name.starts_with("EFA_SIM_") && name != "EFA_SIM_SEED")
        {
            command.env_remove(name);
        }
        self.set_up_rig(&mut command, dir.path());
        command.current_dir(&dir).env(CHOSEN, index).env("FI_PROVIDER", "efa");
        // Debian's libfabric links a library that would turn an abort into an exit.
        command.env("IPATH_NO_BACKTRACE", "1");
        // The `efa` fabric would keep traffic within a host away from the NICs.
        command.env("FI_EFA_ENABLE_SHM_TRANSFER", "0");
        command.env("EFA_SIM_DIR", dir.path().join("network")).envs(self.variables);
        command.output().unwrap()
    }

    fn set_up_rig(&self, command: &mut Command, dir: &Path) {
        let mut libraries = OsString::from(weft_test_gpu::stand_in_dir());
        if is_on_device() {
            command.env("SYSFS_PATH", sysfs_of(self.profile));
            // A libfabric that was built with CUDA opens the runtime as well as the driver.
            let built = PathBuf::from(env::var_os("EFA_SIM_PREBUILT").unwrap());
            symlink(built.join("libpeer_shim.so"), dir.join("libcudart.so")).unwrap();
            libraries.extend([":".as_ref(), dir.as_os_str()]);
        } else {
            let provider = env::current_exe().unwrap().with_file_name("libefa_sim_fi.so");
            symlink(provider, dir.join("libefa-sim-fi.so")).unwrap();
            command.env("FI_PROVIDER_PATH", dir);
        }
        command.env("LD_LIBRARY_PATH", libraries);
    }
}

/// A machine's sysfs. It takes long to write, so it is kept in the folder that `on-device` removes.
fn sysfs_of(profile: &Profile) -> PathBuf {
    static WRITING: Mutex<()> = Mutex::new(());
    let name = format!("sys-{}-{}", profile.name, std::process::id());
    let root = PathBuf::from(env::var_os("WEFT_SYSFS_ROOT").unwrap()).with_file_name(name);
    let _alone = WRITING.lock().unwrap();
    if !root.exists() {
        profile.write_sysfs(&root).unwrap();
    }
    root
}

/// Says so once for each test.
fn say_skipped(need: &str) {
    thread_local!(static HAS_SAID: Cell<bool> = const { Cell::new(false) });
    if !HAS_SAID.replace(true) {
        let line = format!("skipped: {}, which needs {need}\n", thread::current().name().unwrap());
        // The test harness would capture `eprintln!`.
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}

/// The scenario's machine.
pub fn profile() -> &'static Profile {
    Profile::named(&env::var("EFA_SIM_PROFILE").unwrap()).unwrap()
}

/// The scenario's network, as seen from outside.
pub fn network() -> Network {
    Network::open(env::var("EFA_SIM_DIR").unwrap().as_ref()).unwrap()
}

/// Long enough for anything that is on its way to arrive.
pub const A_WHILE: Duration = Duration::from_millis(100);

/// Waits for `attempt` to give something.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        thread::yield_now();
    }
}
