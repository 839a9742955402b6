//! Takes connections, and hands each to the thread of its network.
//!
//! A network consists of the processes that name the same `EFA_SIM_DIR`. Its thread ends with the
//! last of those processes.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use efa_model::config::Config;
use efa_model::error::{fatal, say};
use rustix::event::{EventfdFlags, eventfd};
use rustix::net::{SocketAddrUnix, SocketFlags, accept_with, bind, listen, sockopt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::network::{Arrival, Network};
use crate::protocol::{self, Hello};

/// The connections that a network's thread has yet to take.
struct Inbox {
    arrivals: Vec<Arrival>,
    /// An eventfd that is readable while there are arrivals.
    bell: Arc<OwnedFd>,
}

/// The networks that have a thread.
static INBOXES: Mutex<BTreeMap<PathBuf, Inbox>> = Mutex::new(BTreeMap::new());

/// Starts to serve at the socket `path`, on threads that last as long as the process.
pub fn serve(path: &Path) -> io::Result<()> {
    let listener = protocol::socket()?;
    bind(&listener, &SocketAddrUnix::new(path)?)?;
    listen(&listener, 1024)?;
    thread::spawn(move || {
        loop {
            let socket =
                accept_with(&listener, SocketFlags::CLOEXEC).unwrap_or_else(|why| fatal(why));
            raise_file_limit();
            // A process may be stopped before it has said hello, and must hold up no other.
            thread::spawn(|| admit(socket).unwrap_or_else(say));
        }
    });
    Ok(())
}

/// Gives the networks a moment to notice that their processes have gone, so that the counts which
/// outlive the device show nothing as open. A process that lingers is not waited for.
pub fn wind_down() {
    let deadline = Instant::now() + Duration::from_millis(500);
    while !INBOXES.lock().unwrap().is_empty() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
}

/// Raises the device's limit on open files, since each process opens a file for every NIC. It is
/// called only once a process connects, so that the command inherits the limit that its user set.
fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

fn admit(socket: OwnedFd) -> io::Result<()> {
    // A process that has died by now needs nothing.
    let Ok((Hello(mut variables), _)) = protocol::receive(&socket) else { return Ok(()) };
    let config = Config::take_from(&mut variables).map_err(io::Error::other)?;
    let pid = sockopt::socket_peercred(&socket)?.pid.as_raw_nonzero().get() as u32;
    std::fs::create_dir_all(&config.dir)?;
    let dir = config.dir.canonicalize()?;

    let mut inboxes = INBOXES.lock().unwrap();
    if !inboxes.contains_key(&dir) {
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        inboxes.insert(dir.clone(), Inbox { arrivals: Vec::new(), bell: bell.clone() });
        let dir = dir.clone();
        thread::spawn(move || run(&dir, &bell));
    }
    let inbox = inboxes.get_mut(&dir).expect("it was just made");
    inbox.arrivals.push(Arrival { socket, pid, config });
    rustix::io::write(&inbox.bell, &1u64.to_ne_bytes())?;
    Ok(())
}

fn run(dir: &Path, bell: &OwnedFd) {
    let opened = Network::open(dir);
    let mut network = opened.unwrap_or_else(|why| fatal(format!("{}: {why}", dir.display())));
    loop {
        let mut inboxes = INBOXES.lock().unwrap();
        let _ = rustix::io::read(bell, &mut [0u8; 8]);
        let inbox = inboxes.get_mut(dir).expect("only this thread removes it");
        inbox.arrivals.drain(..).for_each(|arrival| network.join(arrival));
        if network.is_empty() {
            inboxes.remove(dir);
            return;
        }
        drop(inboxes);
        network.run_until(bell);
    }
}
