//! The one thread that drives ports while NCCL makes no calls, and that tells `weft status` of them.
//! It runs while a port is open.

mod publisher;

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Once};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use self::publisher::Publisher;
use crate::error::{Error, ErrorKind, Result};
use crate::fork;

const REST: Duration = Duration::from_millis(50);
/// The rest while a peer keeps an unattended port busy.
const SHORT_REST: Duration = Duration::from_millis(1);

unsafe extern "C" {
    /// glibc's `atexit` with the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// A port, as this thread sees it.
pub(crate) trait Pollable: Send + Sync {
    /// Drives it unless NCCL is doing so. Returns whether it is busy with nobody attending.
    fn poll(&self) -> bool;
    /// Tells its peers that the process is ending well. Other threads may still be using it.
    fn on_exit(&self);
    /// What it has carried, and what it waits for.
    fn status(&self) -> weft_status::Port;
}

struct Shared {
    ports: Mutex<Vec<Arc<dyn Pollable>>>,
    /// Signalled when the last port has gone.
    over: Condvar,
}

static CURRENT: Mutex<Option<(Arc<Shared>, JoinHandle<()>)>> = Mutex::new(None);
/// Has the thread poll `port`. If this starts it, it `publishes` snapshots or does not.
pub(crate) fn add(port: Arc<dyn Pollable>, publishes: bool) -> Result<()> {
    if fork::is_child() {
        return Err(Error::new(
            ErrorKind::Usage,
            "the child of a fork cannot use the network while its parent did; start it with exec or spawn",
        ));
    }
    let mut current = CURRENT.lock();
    if let Some((shared, _)) = &*current {
        shared.ports.lock().push(port);
        return Ok(());
    }
    static AT_EXIT: Once = Once::new();
    // SAFETY: the handler ignores its argument, and this library is never unmapped.
    AT_EXIT.call_once(|| _ = unsafe { on_exit(stop_at_exit, std::ptr::null_mut()) });
    let shared = Arc::new(Shared { ports: Mutex::new(vec![port]), over: Condvar::new() });
    let (theirs, publisher) = (Arc::clone(&shared), publishes.then(Publisher::open).flatten());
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

pub(crate) fn remove(port: &dyn Pollable) {
    release(|other| std::ptr::addr_eq(Arc::as_ptr(other), port));
}

/// A job may exit without closing anything, and libfabric's destructor frees what a poll needs.
/// One that exits with success has not died, and ranks that are still at work must not think so.
extern "C" fn stop_at_exit(status: c_int, _: *mut c_void) {
    if !fork::is_child() {
        release(|port| {
            if status == 0 {
                port.on_exit();
            }
            true
        });
    }
}

/// Lets go of the `chosen` ports, and of the thread if they were the last.
fn release(chosen: impl Fn(&Arc<dyn Pollable>) -> bool) {
    let mut current = CURRENT.lock();
    let finished = current.take_if(|(shared, _)| {
        let mut ports = shared.ports.lock();
        ports.retain(|port| !chosen(port));
        ports.is_empty()
    });
    if let Some((shared, thread)) = finished {
        shared.over.notify_one();
        let _ = thread.join();
        fork::set_has_ports(false);
    }
}

impl Shared {
    fn work(&self, mut publisher: Option<Publisher>) {
        let mut ports = self.ports.lock();
        let mut rest = REST;
        while !ports.is_empty() {
            self.over.wait_for(&mut ports, rest);
            let busy = ports.iter().filter(|port| port.poll()).count() > 0;
            rest = if busy { SHORT_REST } else { REST };
            if let Some(publisher) = publisher.as_mut().filter(|_| !ports.is_empty()) {
                publisher.attend(|| ports.iter().map(|port| port.status()).collect());
            }
        }
    }
}
