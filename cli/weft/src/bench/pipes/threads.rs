//! Holds a plugin's own threads still, so that its timers stay out of what is counted.
//!
//! Timers follow the clock, and callgrind slows a program about fiftyfold. Each thread is held
//! while it sleeps, by a signal handler that never returns. A thread that sleeps between its rounds
//! of work holds no lock. If the data path did need such a thread or its lock, the run would stall
//! and fail.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_long, c_void};
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io, mem, process, ptr, thread};

use anyhow::{Result, ensure};

const PATIENCE: Duration = Duration::from_secs(20);

/// The threads that are held, and those of the benchmark itself.
static KNOWN: Mutex<BTreeSet<c_long>> = Mutex::new(BTreeSet::new());

/// What the handler found in the thread that was signalled last.
static ANSWER: AtomicU8 = AtomicU8::new(NONE);
const NONE: u8 = 0;
const BUSY: u8 = 1;
const HELD: u8 = 2;

/// Marks the calling thread as the benchmark's own, so that it is never held.
pub fn spare_this() {
    learn(rustix::thread::gettid().as_raw_nonzero().get().into());
}

/// Records a thread, and returns whether it was unknown.
fn learn(id: c_long) -> bool {
    KNOWN.lock().unwrap_or_else(PoisonError::into_inner).insert(id)
}

/// Holds every other thread for good, unless it has been spared. No call into the plugin may be
/// under way. The plugin can never be finalized afterwards, since it would wait for those threads.
pub fn hold_others() -> Result<()> {
    spare_this();
    // SAFETY: zeros are a valid `sigaction`.
    let mut action: libc::sigaction = unsafe { mem::zeroed() };
    action.sa_sigaction = on_signal as *const () as usize;
    action.sa_flags = libc::SA_SIGINFO;
    // SAFETY: the handler has the form that the flag names, and is safe in a signal.
    let status = unsafe { libc::sigaction(libc::SIGUSR2, &action, ptr::null_mut()) };
    ensure!(status == 0, "cannot set a signal handler: {}", io::Error::last_os_error());
    for task in fs::read_dir("/proc/self/task")? {
        let id = task?.file_name().to_string_lossy().parse()?;
        if learn(id) {
            hold(id)?;
        }
    }
    Ok(())
}

fn hold(id: c_long) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    ANSWER.store(BUSY, SeqCst);
    // A thread that has ended has no name.
    while let Ok(name) = fs::read_to_string(format!("/proc/self/task/{id}/comm")) {
        match ANSWER.swap(NONE, SeqCst) {
            HELD => break,
            // SAFETY: the call takes no pointer, and the signal has its handler.
            BUSY => drop(unsafe {
                libc::syscall(libc::SYS_tgkill, c_long::from(process::id()), id, libc::SIGUSR2)
            }),
            _ => {}
        }
        ensure!(Instant::now() < deadline, "the thread {} never rests", name.trim());
        thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

extern "C" fn on_signal(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes the context of the interrupted thread.
    let registers = unsafe { &(*context.cast::<libc::ucontext_t>()).uc_mcontext };
    #[cfg(target_arch = "x86_64")]
    let result = registers.gregs[libc::REG_RAX as usize];
    #[cfg(target_arch = "aarch64")]
    let result = registers.regs[0] as i64;
    // Only a system call that was asleep returns EINTR.
    if result != -i64::from(libc::EINTR) {
        return ANSWER.store(BUSY, SeqCst);
    }
    ANSWER.store(HELD, SeqCst);
    loop {
        // SAFETY: it takes no pointer, and is safe in a signal.
        unsafe { libc::pause() };
    }
}
