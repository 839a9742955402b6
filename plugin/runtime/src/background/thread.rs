//! Starting the background thread, its loop, and stopping it.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Once};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use weft_settings::Settings;

use super::publisher::Publisher;
use super::watched::{Pollable, Watched};
use crate::error::{Error, ErrorKind, Result};
use crate::fork;

const REST: Duration = Duration::from_millis(50);
/// The rest while a peer keeps an unattended port busy.
const SHORT_REST: Duration = Duration::from_millis(1);

unsafe extern "C" {
    /// glibc's `atexit` with the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

#[derive(Default)]
struct Shared {
    watched: Mutex<Watched>,
    /// Signalled when nothing is left to watch.
    over: Condvar,
}

static CURRENT: Mutex<Option<(Arc<Shared>, JoinHandle<()>)>> = Mutex::new(None);

/// Has the thread poll `port`.
pub(crate) fn add(port: Arc<dyn Pollable>, settings: &Settings) -> Result<()> {
    extend(settings, |watched| watched.ports.push(port))
}

pub(crate) fn remove(port: &dyn Pollable) {
    release(|watched| watched.ports.retain(|other| !std::ptr::addr_eq(Arc::as_ptr(other), port)));
}

/// Lets `add` give the thread more to watch. If that starts the thread, it follows these `settings`.
pub(super) fn extend(settings: &Settings, add: impl FnOnce(&mut Watched)) -> Result<()> {
    if fork::is_child() {
        return Err(Error::new(
            ErrorKind::Usage,
            "the child of a fork cannot use the network while its parent did; start it with exec or spawn",
        ));
    }
    let mut current = CURRENT.lock();
    if let Some((shared, _)) = &*current {
        add(&mut shared.watched.lock());
        return Ok(());
    }
    static AT_EXIT: Once = Once::new();
    // SAFETY: the handler ignores its argument, and this library is never unmapped.
    AT_EXIT.call_once(|| _ = unsafe { on_exit(stop_at_exit, std::ptr::null_mut()) });
    let shared = Arc::new(Shared::default());
    add(&mut shared.watched.lock());
    let publisher = (!settings.disable_status).then(Publisher::open).flatten();
    let theirs = Arc::clone(&shared);
    let thread = thread::Builder::new()
        .name("weft-background".to_owned())
        .spawn(move || theirs.work(publisher));
    let thread = thread.map_err(|error| {
        Error::new(ErrorKind::System, format_args!("cannot start a thread: {error}"))
    })?;
    fork::set_has_ports(true);
    *current = Some((shared, thread));
    Ok(())
}

/// A job may exit without closing anything, and libfabric's destructor frees what a poll needs.
/// One that exits with success has not died, and ranks that are still at work must not think so.
extern "C" fn stop_at_exit(status: c_int, _: *mut c_void) {
    if !fork::is_child() {
        release(|watched| {
            if status == 0 {
                watched.ports.iter().for_each(|port| port.on_exit());
            }
            std::mem::take(watched)
        });
    }
}

/// Lets `take` remove what the thread watches, and stops the thread if nothing is left. What it
/// has taken is handed on, so that it is not dropped under a lock.
pub(super) fn release<T>(take: impl FnOnce(&mut Watched) -> T) -> Option<T> {
    let mut current = CURRENT.lock();
    let mut watched = current.as_ref()?.0.watched.lock();
    let (taken, is_over) = (take(&mut watched), watched.is_empty());
    drop(watched);
    if let Some((shared, thread)) = current.take_if(|_| is_over) {
        shared.over.notify_one();
        let _ = thread.join();
        fork::set_has_ports(false);
    }
    Some(taken)
}

impl Shared {
    fn work(&self, mut publisher: Option<Publisher>) {
        let mut watched = self.watched.lock();
        let mut rest = REST;
        while !watched.is_empty() {
            self.over.wait_for(&mut watched, rest);
            let busy = watched.ports.iter().filter(|port| port.poll()).count() > 0;
            rest = if busy { SHORT_REST } else { REST };
            if let Some(publisher) = publisher.as_mut().filter(|_| !watched.is_empty()) {
                publisher.attend(|snapshot| watched.fill(snapshot));
            }
        }
    }
}
