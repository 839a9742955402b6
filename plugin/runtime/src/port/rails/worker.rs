//! A rail that a thread of its own drives.
//!
//! On tcp the kernel copies each byte on the thread that posts or polls, and one core fills no fast
//! link. Such a rail carries writes only: they go to its thread through one queue, and completions
//! come back through another. The thread starts with the rail's first peer, and sleeps when idle.

mod wake;

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{self, AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard, RwLock};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use weft_fabric::{Completion, Error, Local, Rail, Refusal, Remote, Trouble, Write};
use weft_protocol::{ConnectionId, Op};

use self::wake::Sleeper;
use crate::housekeeping;

/// The most writes that are queued or in flight, and the most completions that wait to be read.
const DEPTH: usize = 512;
/// How long the thread keeps polling after its last work. Waking it costs some 50 µs.
const LINGER: Duration = Duration::from_millis(1);
/// Its longest sleep, should a provider not ring for something.
const SLEEP: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// Its sleep while it has work that cannot go on: a peer that does not connect, or a full queue.
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

/// Set when the process exits. The threads then end, since libfabric's destructor frees what a poll
/// needs. Other exit handlers may still communicate, so from then on callers drive these rails too.
static EXITING: AtomicBool = AtomicBool::new(false);
/// Each thread holds this for reading while it is awake.
static AWAKE: RwLock<()> = RwLock::new(());

/// The arguments of [`Rail::write`].
#[derive(Clone, Copy)]
pub(crate) struct Order {
    pub to: u64,
    pub from: Local,
    pub at: Remote,
    pub data: u32,
    pub op: Op,
}

pub(crate) struct Worker {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    /// The orders whose completions have not been read.
    unfinished: usize,
}

/// Only its holder takes orders or gives news.
struct Desk {
    rail: Rail<Op>,
    /// The orders that the provider would not take yet.
    refused: VecDeque<Order>,
}

struct Shared {
    desk: Mutex<Desk>,
    orders: ArrayQueue<Order>,
    news: ArrayQueue<Completion<Op>>,
    /// Rung by the provider, and by us.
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
            desk: Mutex::new(Desk { rail, refused: VecDeque::with_capacity(DEPTH) }),
            orders: ArrayQueue::new(DEPTH),
            news: ArrayQueue::new(DEPTH),
            sleeper: Sleeper::default(),
            dismissed: AtomicBool::new(false),
        };
        Ok(Self { shared: shared.into(), thread: None, unfinished: 0 })
    }

    /// Takes the rail from the thread, which lets go of it between two copies.
    pub fn rail(&self) -> MappedMutexGuard<'_, Rail<Op>> {
        MutexGuard::map(self.shared.desk.lock(), |desk| &mut desk.rail)
    }

    /// Starts the thread, unless it runs.
    pub fn start(&mut self) -> Result<(), Error> {
        if self.thread.is_none() {
            static AT_EXIT: Once = Once::new();
            // SAFETY: this library is never unmapped.
            AT_EXIT.call_once(|| _ = unsafe { libc::atexit(stop_at_exit) });
            let shared = Arc::clone(&self.shared);
            let thread =
                thread::Builder::new().name("weft-rail".into()).spawn(move || shared.run());
            self.thread = Some(thread.map_err(|error| Error::of_system("pthread_create", &error))?);
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Rail::write`], until the order's completion has been read.
    #[inline(never)]
    pub unsafe fn write(&mut self, order: Order) -> Result<(), Refusal> {
        if self.unfinished == DEPTH || self.shared.orders.push(order).is_err() {
            return Err(Refusal::Full);
        }
        self.unfinished += 1;
        self.shared.wake();
        Ok(())
    }

    /// Takes back the orders of `connection` that the provider does not have.
    pub fn recall(&mut self, connection: ConnectionId) -> Vec<Op> {
        let mut recalled = Vec::new();
        if self.unfinished == 0 {
            return recalled;
        }
        let (orders, refused) = (&self.shared.orders, &mut self.shared.desk.lock().refused);
        refused.extend(std::iter::from_fn(|| orders.pop()));
        for order in refused.drain(..) {
            if order.op.is_job_of(connection) {
                recalled.push(order.op);
            } else {
                assert!(orders.push(order).is_ok(), "an order found no room");
            }
        }
        self.unfinished -= recalled.len();
        self.shared.wake();
        recalled
    }

    /// Cheaper than taking from an empty queue, which costs a fence.
    pub fn has_news(&self) -> bool {
        !self.shared.news.is_empty() || (EXITING.load(Ordering::Relaxed) && self.shared.stand_in())
    }

    pub fn next_completion(&mut self) -> Option<Completion<Op>> {
        let completion = self.shared.news.pop()?;
        self.unfinished -= usize::from(match &completion {
            Completion::Trouble(trouble) => matches!(**trouble, Trouble::Failed(..)),
            other => matches!(other, Completion::Finished(_)),
        });
        Some(completion)
    }
}

/// The rail is closed when this returns, so nothing touches its memory afterwards.
impl Drop for Worker {
    fn drop(&mut self) {
        self.shared.dismissed.store(true, Ordering::Relaxed);
        self.shared.wake();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

extern "C" fn stop_at_exit() {
    EXITING.store(true, Ordering::Relaxed);
    if !housekeeping::is_forked_child() {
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
            let error = crate::Error::from_panic(&*payload).to_string();
            let broken = Trouble::Broken(Error::invalid("its thread", error));
            self.news.force_push(Completion::Trouble(broken.into()));
        }
    }

    /// Drives the rail until it is idle. Gives how long to sleep then, or `None` at the end.
    fn work(&self, rung: bool) -> Option<&'static Timespec> {
        let _awake = AWAKE.read();
        let mut until = Instant::now() + if rung { LINGER } else { Duration::ZERO };
        while !self.is_over() {
            let mut desk = self.desk.lock();
            if self.step(&mut desk) {
                until = Instant::now() + LINGER;
            } else if Instant::now() >= until {
                if !desk.refused.is_empty() || self.news.is_full() {
                    return Some(&NAP);
                }
                if desk.rail.may_sleep() {
                    return Some(&SLEEP);
                }
            }
            MutexGuard::unlock_fair(desk);
            thread::yield_now();
        }
        None
    }

    /// Takes a step in place of the thread. Returns whether there is news.
    #[cold]
    fn stand_in(&self) -> bool {
        self.step(&mut self.desk.lock());
        !self.news.is_empty()
    }

    /// Posts one write and polls, so that the two directions take turns. Returns whether either moved.
    fn step(&self, Desk { rail, refused }: &mut Desk) -> bool {
        let mut moved = false;
        // One that was refused must neither hold up other peers' nor starve behind them.
        for order in [refused.pop_front(), self.orders.pop()].into_iter().flatten() {
            let Order { to, from, at, data, op } = order;
            let write = Write { to, from, at, data: Some(data) };
            // SAFETY: by the promise of whoever gave the order.
            match (!self.news.is_full()).then(|| unsafe { rail.write(write, op) }) {
                Some(Ok(())) => moved = true,
                Some(Err(Refusal::Failed(error))) => {
                    self.tell(Completion::Trouble(Trouble::Failed(op, *error).into()))
                }
                Some(Err(Refusal::Busy | Refusal::Full)) | None => refused.push_back(order),
            }
        }
        if !rail.has_unread() {
            rail.poll();
        }
        while !self.news.is_full()
            && let Some(completion) = rail.next_completion()
        {
            self.tell(completion);
            moved = true;
        }
        moved
    }

    /// The caller holds the desk, and has seen that there is room.
    fn tell(&self, completion: Completion<Op>) {
        assert!(self.news.push(completion).is_ok(), "a completion found no room");
    }

    /// Returns whether it was woken before its time.
    fn sleep(&self, limit: &Timespec) -> bool {
        let mut bells = [&self.alarm, &self.doorbell].map(|fd| PollFd::new(fd, PollFlags::IN));
        // Before a nap the provider has not been asked, so its doorbell may ring all the time.
        let bells = &mut bells[..if *limit == NAP { 1 } else { 2 }];
        let rung = self.sleeper.sleep(|| {
            !self.orders.is_empty() || self.is_over() || poll(bells, Some(limit)) != Ok(0)
        });
        let _ = rustix::io::read(&self.alarm, &mut [0; 8]);
        rung
    }
}
