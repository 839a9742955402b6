//! A rail's thread, which sleeps when it has no work. Loom reports a lost wake-up as a deadlock.

use std::rc::Rc;

use loom::sync::{Condvar, Mutex};
use loom::thread;

use crate::atomic::{AtomicUsize, Ordering};
use crate::wake::Sleeper;

#[derive(Default)]
struct EventFd {
    is_set: Mutex<bool>,
    changed: Condvar,
}

impl EventFd {
    fn write(&self) {
        *self.is_set.lock().unwrap() = true;
        self.changed.notify_one();
    }

    fn poll(&self) {
        let mut is_set = self.is_set.lock().unwrap();
        while !*is_set {
            is_set = self.changed.wait(is_set).unwrap();
        }
    }

    fn read(&self) {
        *self.is_set.lock().unwrap() = false;
    }
}

#[derive(Default)]
struct Shared {
    sleeper: Sleeper,
    alarm: EventFd,
    /// Stands for the queue of writes and the flags that end the thread, with the weakest ordering.
    given: AtomicUsize,
}

/// Gives the thread `count` pieces of work, one by one. It ends once it has seen them all.
fn check(count: usize, preemption_bound: Option<usize>) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = model.preemption_bound.or(preemption_bound);
    model.check(move || {
        // Loom's threads all run on one real thread, and `Rc` adds no ordering of its own.
        let shared = Rc::new(Shared::default());
        let theirs = Rc::clone(&shared);
        let giver = thread::spawn(move || {
            for given in 1..=count {
                theirs.given.store(given, Ordering::Relaxed);
                theirs.sleeper.wake(|| theirs.alarm.write());
            }
        });
        let mut seen = 0;
        while seen < count {
            shared.sleeper.sleep(|| {
                if shared.given.load(Ordering::Relaxed) == seen {
                    shared.alarm.poll();
                }
            });
            shared.alarm.read();
            seen = shared.given.load(Ordering::Relaxed);
        }
        giver.join().unwrap();
    });
}

#[test]
fn work_that_comes_as_the_thread_falls_asleep_is_seen() {
    check(1, None);
}

#[test]
fn work_that_comes_as_the_thread_wakes_is_seen() {
    // All orders take half a minute, and pass. `LOOM_MAX_PREEMPTIONS` raises the bound.
    check(2, Some(4));
}
