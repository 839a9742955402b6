//! A rail that a thread of its own drives.
//!
//! On tcp the kernel copies each byte on the thread that posts or polls, and one core cannot fill a
//! fast link. Such a rail carries only writes and GIN's reads. They go to its thread through one
//! queue, and completions come back through another. The thread starts with the rail's first peer,
//! and sleeps when idle.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard, RwLock};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use weft_fabric::{Completion, Error, Rail, Refusal, Trouble, Write};
use weft_protocol::Op;

use super::wake::Sleeper;
use crate::fork;
use crate::network::THREADED_RAILS;

/// The most writes that are queued or in flight, and the most completions that wait to be read.
pub(super) const DEPTH: usize = 512;
/// How long the thread keeps trying a write that the provider refuses.
const REFUSAL: Duration = Duration::from_millis(100);
/// How long the thread keeps polling after its last work. Waking it costs some 50 µs.
const LINGER: Duration = Duration::from_millis(1);
/// The thread's longest sleep, in case the provider fails to wake it.
const SLEEP: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// The thread's sleep while its work is blocked, by a peer that does not connect or by a full queue.
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

/// Set when the process exits. The threads then end, since libfabric's destructor frees what a poll
/// needs. Other exit handlers may still communicate, so from then on callers drive these rails too.
static EXITING: AtomicBool = AtomicBool::new(false);
/// Each thread holds this for reading while it is awake.
static AWAKE: RwLock<()> = RwLock::new(());

/// A write, or a read from `at` into `from`.
#[derive(Clone, Copy)]
pub(crate) enum Transfer {
    Write(Write),
    Read(Write),
}

impl Transfer {
    /// # Safety
    /// As for [`Rail::write`].
    pub unsafe fn post(self, rail: &mut Rail<Op>, op: Op) -> Result<(), Refusal> {
        // SAFETY: by the caller's promise.
        unsafe {
            match self {
                Self::Write(write) => rail.write(write, op),
                Self::Read(Write { to, from, at, .. }) => rail.read(to, at, from, op),
            }
        }
    }
}

/// What the thread reports back.
pub(crate) enum Outcome {
    Completed(Completion<Op>),
    /// The provider has refused this write for a while, so the protocol gets it back.
    Returned(Op),
}

pub(crate) struct Worker {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    /// How many posted transfers have outcomes that have not been read.
    unfinished: usize,
}

/// Only the holder of this state's lock pops from `writes` and pushes to `outcomes`.
struct State {
    rail: Rail<Op>,
    /// The writes that the provider would not take yet, and when it first refused each.
    refused: VecDeque<(Transfer, Op, Instant)>,
}

struct Shared {
    state: Mutex<State>,
    writes: ArrayQueue<(Transfer, Op)>,
    outcomes: ArrayQueue<Outcome>,
    /// What wakes the thread: the provider's `doorbell`, and our `alarm`.
    doorbell: OwnedFd,
    alarm: OwnedFd,
    sleeper: Sleeper,
    dismissed: AtomicBool,
}

impl Worker {
    pub fn new(rail: Rail<Op>) -> Result<Self, Error> {
        let alarm = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let shared = Shared {
            alarm: alarm.map_err(|error| Error::of_system("eventfd", &error.into()))?,
            doorbell: rail.doorbell()?,
            state: Mutex::new(State { rail, refused: VecDeque::with_capacity(DEPTH) }),
            writes: ArrayQueue::new(DEPTH),
            outcomes: ArrayQueue::new(DEPTH),
            sleeper: Sleeper::default(),
            dismissed: AtomicBool::new(false),
        };
        THREADED_RAILS.fetch_add(1, Ordering::Relaxed);
        Ok(Self { shared: shared.into(), thread: None, unfinished: 0 })
    }

    /// Locks the rail. The thread releases it between two steps.
    pub fn rail(&self) -> MappedMutexGuard<'_, Rail<Op>> {
        MutexGuard::map(self.shared.state.lock(), |state| &mut state.rail)
    }

    /// Starts the thread, unless it runs.
    pub fn start(&mut self) -> Result<(), Error> {
        if self.thread.is_none() {
            static AT_EXIT: Once = Once::new();
            // SAFETY: the handler stays valid until exit, since this library is never unmapped.
            AT_EXIT.call_once(|| _ = unsafe { libc::atexit(stop_at_exit) });
            let shared = Arc::clone(&self.shared);
            let thread =
                thread::Builder::new().name("weft-rail".into()).spawn(move || shared.run());
            self.thread = Some(thread.map_err(|error| Error::of_system("pthread_create", &error))?);
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Rail::write`], until its outcome has been read.
    #[inline(never)]
    pub unsafe fn post(&mut self, write: Transfer, op: Op) -> Result<(), Refusal> {
        if self.unfinished == DEPTH || self.shared.writes.push((write, op)).is_err() {
            return Err(Refusal::Full);
        }
        self.unfinished += 1;
        self.shared.wake();
        Ok(())
    }

    pub fn next_outcome(&mut self) -> Option<Outcome> {
        // Looking first is cheaper than taking from an empty queue, which costs a fence.
        if self.shared.outcomes.is_empty()
            && !(EXITING.load(Ordering::Relaxed) && self.shared.stand_in())
        {
            return None;
        }
        let outcome = self.shared.outcomes.pop()?;
        self.unfinished -= usize::from(match &outcome {
            Outcome::Completed(Completion::Trouble(trouble)) => {
                matches!(**trouble, Trouble::Failed(..))
            }
            Outcome::Completed(other) => matches!(other, Completion::Finished(_)),
            Outcome::Returned(_) => true,
        });
        Some(outcome)
    }
}

/// The rail is closed when this returns, so nothing touches its memory afterwards.
impl Drop for Worker {
    fn drop(&mut self) {
        THREADED_RAILS.fetch_sub(1, Ordering::Relaxed);
        self.shared.dismissed.store(true, Ordering::Relaxed);
        self.shared.wake();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

extern "C" fn stop_at_exit() {
    EXITING.store(true, Ordering::Relaxed);
    if !fork::is_child() {
        drop(AWAKE.try_write_for(Duration::from_secs(1)));
    }
}

impl Shared {
    /// Either the thread sees what was stored before this call, or we see it asleep.
    fn wake(&self) {
        self.sleeper.wake(|| _ = rustix::io::write(&self.alarm, &1u64.to_ne_bytes()));
    }

    fn is_over(&self) -> bool {
        self.dismissed.load(Ordering::Relaxed) || EXITING.load(Ordering::Relaxed)
    }

    fn run(&self) {
        let serve = || {
            let mut rung = false;
            while let Some(sleep) = self.work(rung) {
                rung = self.sleep(sleep);
            }
        };
        if let Err(payload) = catch_unwind(AssertUnwindSafe(serve)) {
            let error = crate::error::Error::from_panic(&*payload).to_string();
            let broken = Trouble::Broken(Error::invalid("its thread", error));
            self.outcomes.force_push(Outcome::Completed(Completion::Trouble(broken.into())));
        }
    }

    /// Drives the rail until it is idle. Returns how long to sleep then, or `None` if the thread
    /// must end.
    fn work(&self, rung: bool) -> Option<&'static Timespec> {
        let _awake = AWAKE.read();
        let mut until = Instant::now() + if rung { LINGER } else { Duration::ZERO };
        while !self.is_over() {
            let mut state = self.state.lock();
            if self.step(&mut state) {
                until = Instant::now() + LINGER;
            } else if Instant::now() >= until {
                if !state.refused.is_empty() || self.outcomes.is_full() {
                    return Some(&NAP);
                }
                if state.rail.may_sleep() {
                    return Some(&SLEEP);
                }
            }
            MutexGuard::unlock_fair(state);
            thread::yield_now();
        }
        None
    }

    /// Takes a step in place of the thread. Returns whether there is an outcome to read.
    #[cold]
    fn stand_in(&self) -> bool {
        self.step(&mut self.state.lock());
        !self.outcomes.is_empty()
    }

    /// Posts one write and polls, so that the two directions take turns. Returns whether either moved.
    fn step(&self, State { rail, refused }: &mut State) -> bool {
        let mut moved = false;
        while !self.outcomes.is_full()
            && let Some(&(_, op, since)) = refused.front()
            && since.elapsed() >= REFUSAL
        {
            refused.pop_front();
            self.tell(Outcome::Returned(op));
        }
        // A refused write and a new one take turns, so that neither peer's writes starve the other's.
        let retried = refused.pop_front().map(|(write, op, since)| (write, op, Some(since)));
        for (write, op, since) in
            retried.into_iter().chain(self.writes.pop().map(|(write, op)| (write, op, None)))
        {
            // SAFETY: by the promise of whoever queued the write.
            let posted = (!self.outcomes.is_full()).then(|| unsafe { write.post(rail, op) });
            match posted {
                Some(Ok(())) => moved = true,
                Some(Err(Refusal::Failed(error))) => self.tell(Outcome::Completed(
                    Completion::Trouble(Trouble::Failed(op, *error).into()),
                )),
                Some(Err(Refusal::Busy | Refusal::Full)) | None => {
                    refused.push_back((write, op, since.unwrap_or_else(Instant::now)))
                }
            }
        }
        if !rail.has_unread() {
            rail.poll();
        }
        while !self.outcomes.is_full()
            && let Some(completion) = rail.next_completion()
        {
            self.tell(Outcome::Completed(completion));
            moved = true;
        }
        moved
    }

    /// Queues an outcome. The caller holds the state's lock, and has checked that there is room.
    fn tell(&self, outcome: Outcome) {
        assert!(self.outcomes.push(outcome).is_ok(), "an outcome found no room");
    }

    /// Sleeps for at most `limit`. Returns whether it was woken early.
    fn sleep(&self, limit: &Timespec) -> bool {
        let mut bells = [&self.alarm, &self.doorbell].map(|fd| PollFd::new(fd, PollFlags::IN));
        // A nap skips `may_sleep`, so the provider's doorbell may be readable throughout, and is
        // ignored.
        let bells = &mut bells[..if *limit == NAP { 1 } else { 2 }];
        let rung = self.sleeper.sleep(|| {
            !self.writes.is_empty() || self.is_over() || poll(bells, Some(limit)) != Ok(0)
        });
        let _ = rustix::io::read(&self.alarm, &mut [0; 8]);
        rung
    }
}
