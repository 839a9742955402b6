//! Starting the background thread, its loop, and stopping it.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Once};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use weft_status::{Occasion, THREAD_NAME};

use super::aftermath::Aftermath;
use super::publisher::{ERRORS, Publisher};
use super::recorder::{Pending, Recorder};
use super::watched::{Pollable, Watched};
use crate::error::{Error, ErrorKind, Result};
use crate::fork;
use crate::network::Network;

const REST: Duration = Duration::from_millis(50);
/// The pause between rounds while a peer keeps a port busy that NCCL is not driving.
const SHORT_REST: Duration = Duration::from_millis(1);
/// How long a thread that has met trouble waits for its turn to take a snapshot.
const PATIENCE: Duration = Duration::from_secs(1);

unsafe extern "C" {
    /// glibc's `atexit` with the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

struct Shared {
    state: Mutex<State>,
    /// Signalled when nothing is left to watch.
    over: Condvar,
}

struct State {
    watched: Watched,
    publisher: Option<Publisher>,
    recorder: Option<Recorder>,
    aftermath: Aftermath,
}

static CURRENT: Mutex<Option<(Arc<Shared>, JoinHandle<()>)>> = Mutex::new(None);

/// Has the background thread poll `port`.
pub(crate) fn add(port: Arc<dyn Pollable>, network: &Network) -> Result<()> {
    extend(network, |watched| watched.ports.push(port))
}

pub(crate) fn remove(port: &dyn Pollable) {
    release(|watched| watched.retire(|other| std::ptr::addr_eq(other, port)));
}

/// Lets `add` give the background thread more to watch. If that starts the thread, the thread takes
/// its settings from `network`.
pub(super) fn extend(network: &Network, add: impl FnOnce(&mut Watched)) -> Result<()> {
    if fork::is_child() {
        return Err(Error::new(
            ErrorKind::Usage,
            "the child of a fork cannot use the network while its parent did; start it with exec or spawn",
        ));
    }
    let mut current = CURRENT.lock();
    if let Some((shared, _)) = &*current {
        add(&mut shared.state.lock().watched);
        return Ok(());
    }
    static AT_EXIT: Once = Once::new();
    // SAFETY: the handler ignores its argument, and this library is never unmapped.
    AT_EXIT.call_once(|| _ = unsafe { on_exit(stop_at_exit, std::ptr::null_mut()) });
    let mut state = State::new(network);
    add(&mut state.watched);
    let shared = Arc::new(Shared { state: Mutex::new(state), over: Condvar::new() });
    let theirs = Arc::clone(&shared);
    let thread = thread::Builder::new().name(THREAD_NAME.to_owned()).spawn(move || theirs.work());
    let thread = thread.map_err(|error| {
        Error::new(ErrorKind::System, format_args!("cannot start a thread: {error}"))
    })?;
    fork::set_has_ports(true);
    *current = Some((shared, thread));
    Ok(())
}

/// Lets `take` remove something that the thread watches, and stops the thread if nothing is left.
/// Whatever `take` has removed is returned, so that it is not dropped under a lock.
pub(super) fn release<T>(take: impl FnOnce(&mut Watched) -> T) -> Option<T> {
    let mut current = CURRENT.lock();
    let mut state = current.as_ref()?.0.state.lock();
    let (taken, is_over) = (take(&mut state.watched), state.watched.is_empty());
    drop(state);
    if let Some((shared, thread)) = current.take_if(|_| is_over) {
        shared.over.notify_one();
        let _ = thread.join();
        fork::set_has_ports(false);
    }
    Some(taken)
}

/// Counts an error that is going back to NCCL, and takes a snapshot, since the process may not live
/// much longer.
pub fn on_error() {
    ERRORS.fetch_add(1, Ordering::Relaxed);
    look(|state| state.on_trouble(Occasion::Error));
}

/// Saves a snapshot when NCCL gives up something that still waits. It must be called before that is
/// torn down.
pub(crate) fn on_abort() {
    look(|state| state.recorder.is_some().then(|| state.on_trouble(Occasion::Abort))?);
}

/// Lets `record` take a snapshot on the calling thread, and waits for the file that `record` may
/// have begun.
fn look(record: impl FnOnce(&mut State) -> Option<Pending>) {
    let pending = || {
        let shared = Arc::clone(&CURRENT.try_lock_for(PATIENCE)?.as_ref()?.0);
        record(&mut *shared.state.try_lock_for(PATIENCE)?)
    };
    if let Some(pending) = (!fork::is_child()).then(pending).flatten() {
        pending.wait();
    }
}

/// Stops the thread as the process exits. A job may exit without closing anything, and libfabric's
/// destructor frees what a poll needs. A process that exits with success also tells its peers, so
/// that ranks which are still at work do not take it for dead.
extern "C" fn stop_at_exit(status: c_int, _: *mut c_void) {
    if fork::is_child() {
        return;
    }
    look(|state| if status == 0 { state.publish() } else { state.on_trouble(Occasion::Exit) });
    release(|watched| {
        if status == 0 {
            watched.ports.iter().for_each(|port| port.on_exit());
        }
        (watched.retire(|_| true), std::mem::take(&mut watched.reports))
    });
}

impl State {
    fn new(Network { settings, launch, .. }: &Network) -> Self {
        let publisher =
            (!settings.disable_status).then(|| Publisher::open(launch.clone())).flatten();
        let folder = settings.status_dir.clone().filter(|_| publisher.is_some());
        let recorder = folder.and_then(Recorder::start);
        Self { watched: Watched::default(), publisher, recorder, aftermath: Aftermath::default() }
    }

    fn publish(&mut self) -> Option<Pending> {
        let snapshot = self.publisher.as_mut()?.publish(&self.watched)?;
        let is_aftermath = self.aftermath.includes(Instant::now());
        self.recorder.as_mut().filter(|_| !is_aftermath)?.follow(snapshot)
    }

    fn on_trouble(&mut self, occasion: Occasion) -> Option<Pending> {
        if !self.aftermath.admits_trouble(Instant::now()) {
            return None;
        }
        let snapshot = self.publisher.as_mut()?.publish(&self.watched)?;
        self.recorder.as_mut()?.save(snapshot, occasion)
    }
}

impl Shared {
    fn work(&self) {
        let mut state = self.state.lock();
        let mut rest = REST;
        while !state.watched.is_empty() {
            self.over.wait_for(&mut state, rest);
            let busy = state.watched.ports.iter().filter(|port| port.poll()).count() > 0;
            rest = if busy { SHORT_REST } else { REST };
            if !state.watched.is_empty() && state.publisher.as_mut().is_some_and(Publisher::is_due)
            {
                state.publish();
            }
        }
        // A reader that has the board open gets the final counts, even after the process has gone.
        state.publish().into_iter().for_each(Pending::wait);
    }
}
