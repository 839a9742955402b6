//! Runs the NICs of this process: one lock, one thread that sleeps when idle, and help from polls.
//!
//! The engine exists from the first `fi_domain` to the close of the last domain. The fast mode has
//! no thread, so there the NICs move only while some thread of the process reads a CQ.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, Once, Weak};
use std::thread::JoinHandle;

use efa_model::script::CallFaults;

use crate::config::config;
use crate::error::{ENOMEM, EOPBADSTATE, Result, say};
use crate::network::{Bell, ProcessId, network};
use crate::nic::{Nics, Time};

/// The most turns that one poll gives in the fast mode. That is enough for work between the NICs of
/// one process to complete, so that a count of instructions includes no waiting.
const FAST_TURNS: usize = 64;

/// The simulator's mutable globals. A forked child starts afresh, whatever locks were held.
pub struct Process {
    calls: CallFaults,
    engine: Mutex<Weak<Engine>>,
}

impl Process {
    /// Counts a call, and fails if a fault says so.
    pub fn check_call(&self, name: &str) -> Result<()> {
        self.calls.check(name, &network().ledger, config())
    }
}

static PROCESS: AtomicPtr<Process> = AtomicPtr::new(std::ptr::null_mut());

pub fn process() -> &'static Process {
    extern "C" fn renew() {
        let calls = CallFaults::new(std::process::id());
        PROCESS.store(Box::leak(Box::new(Process { calls, engine: Mutex::default() })), Release);
    }
    static START: Once = Once::new();
    START.call_once(|| {
        renew();
        // SAFETY: the handler only allocates, which glibc allows in a child.
        unsafe { libc::pthread_atfork(None, None, Some(renew)) };
    });
    // SAFETY: the pointer has been set, and what it points to is never freed.
    unsafe { &*PROCESS.load(Acquire) }
}

pub struct Engine {
    core: Arc<Core>,
    thread: Option<JoinHandle<()>>,
    owner: &'static Process,
    id: ProcessId,
}

struct Core {
    nics: Mutex<Nics>,
    bell: &'static Bell,
    /// How often the bell had been rung when the last turn began.
    heard: AtomicU32,
    /// When the NICs next have work, unless the bell rings first.
    due: AtomicU64,
    /// When the thread is due to wake.
    alarm: AtomicU64,
    /// How many calls wait for the lock. Turns give way to them, since the lock is not fair.
    callers: AtomicUsize,
    stop: AtomicBool,
}

impl Engine {
    /// The engine of this process, which is started if there is none.
    pub fn shared() -> Result<Arc<Self>> {
        let mut current = process().engine.lock().unwrap();
        if let Some(engine) = current.upgrade() {
            return Ok(engine);
        }
        let engine = Self::start().map(Arc::new).map_err(|why| {
            say(format_args!("cannot start: {why}"));
            ENOMEM
        })?;
        *current = Arc::downgrade(&engine);
        Ok(engine)
    }

    fn start() -> std::io::Result<Self> {
        let id = network().attach(config().host)?;
        let core = Arc::new(Core {
            nics: Mutex::new(Nics::new(id)),
            bell: network().bell(id),
            heard: 0.into(),
            due: 0.into(),
            alarm: 0.into(),
            callers: 0.into(),
            stop: false.into(),
        });
        let mut engine = Self { core: core.clone(), thread: None, owner: process(), id };
        if !config().fast {
            let builder = std::thread::Builder::new().name("efa-sim".into());
            engine.thread = Some(builder.spawn(move || core.run())?);
        }
        Ok(engine)
    }

    /// Calls `work` on the NICs, then sends what it has made ready.
    pub fn with<T>(&self, work: impl FnOnce(&mut Nics) -> Result<T>) -> Result<T> {
        if self.inherited() {
            return Err(EOPBADSTATE);
        }
        let core = &*self.core;
        let mut nics = core.lock();
        nics.catch_up();
        let result = work(&mut nics);
        nics.transmit();
        let due = nics.due().0;
        core.due.store(due, Relaxed);
        let wake = due < core.alarm.load(Relaxed);
        if wake {
            core.alarm.store(due, Relaxed);
        }
        drop(nics);
        if wake {
            core.bell.ring();
        }
        result
    }

    /// Closes an object, unless this is a forked child that inherited the object from its parent.
    pub fn close(&self, work: impl FnOnce(&mut Nics)) {
        let _ = self.with(|nics| {
            work(nics);
            Ok(())
        });
    }

    /// Gives the NICs a turn if they have work and no other thread holds or waits for their lock.
    pub fn poll(&self) {
        let core = &*self.core;
        if !core.has_work() || self.inherited() || core.callers.load(Relaxed) > 0 {
            return;
        }
        let Ok(mut nics) = core.nics.try_lock() else { return };
        for _ in 0..if config().fast { FAST_TURNS } else { 1 } {
            core.turn(&mut nics);
            if !core.has_work() {
                break;
            }
        }
        if core.due.load(Relaxed) < core.alarm.load(Relaxed) {
            core.alarm.store(0, Relaxed);
            drop(nics);
            core.bell.ring();
        }
    }

    /// Whether this is a forked child's copy of its parent's engine.
    fn inherited(&self) -> bool {
        !std::ptr::eq(self.owner, process())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.inherited() {
            // Leak the engine, since the fork may have caught the NICs halfway through a change.
            return std::mem::forget((thread, self.core.clone()));
        }
        self.core.stop.store(true, SeqCst);
        self.core.bell.ring();
        thread.map(JoinHandle::join);
        network().detach(self.id);
    }
}

impl Core {
    fn lock(&self) -> MutexGuard<'_, Nics> {
        self.nics.try_lock().unwrap_or_else(|_| {
            self.callers.fetch_add(1, Relaxed);
            let nics = self.nics.lock().unwrap();
            self.callers.fetch_sub(1, Relaxed);
            nics
        })
    }

    fn has_work(&self) -> bool {
        let due = Time(self.due.load(Relaxed));
        self.bell.rings() != self.heard.load(Relaxed) || due != Time::NEVER && due <= Time::now()
    }

    fn turn(&self, nics: &mut Nics) {
        self.heard.store(self.bell.rings(), Relaxed);
        nics.turn();
        self.due.store(nics.due().0, Relaxed);
    }

    fn run(&self) {
        loop {
            let heard = self.bell.rings();
            if self.stop.load(SeqCst) {
                return;
            }
            if self.callers.load(Relaxed) > 0 {
                std::thread::yield_now();
            }
            let mut nics = self.nics.lock().unwrap();
            self.turn(&mut nics);
            let due = nics.due();
            self.alarm.store(due.0, Relaxed);
            drop(nics);
            let pause = due.since(Time::now());
            if !pause.is_zero() {
                self.bell.wait(heard, pause);
            }
        }
    }
}
