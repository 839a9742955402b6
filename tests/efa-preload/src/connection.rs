//! This process's connection to the device. When the connection closes, the device knows that the
//! process has gone.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{LazyLock, Mutex};
use std::{env, io, process, ptr};

use efa_device::protocol::{self, Answer, Hello, Question, Reply, Request, SOCKET_VARIABLE};
use efa_model::config::{Config, variables};
use efa_model::cuda::stand_in;
use efa_model::error::say;
use rustix::event::{EventfdFlags, eventfd};
use rustix::net::{SocketAddrUnix, connect};

use crate::pin::pin;

/// The settings of this process, unless it has not been told where the device is.
pub fn config() -> Option<&'static Config> {
    static CONFIG: LazyLock<Option<Config>> =
        LazyLock::new(|| env::var_os(SOCKET_VARIABLE).map(|_| Config::from_environment()));
    CONFIG.as_ref()
}

struct Connection {
    pid: u32,
    socket: Mutex<Option<OwnedFd>>,
}

/// This process's connection. A forked child gets a new one, whatever state its parent's was in.
fn connection() -> &'static Connection {
    static CURRENT: AtomicPtr<Connection> = AtomicPtr::new(ptr::null_mut());
    loop {
        let current = CURRENT.load(Acquire);
        // SAFETY: the pointer is null, or came from `Box::leak` below.
        if let Some(ours) = unsafe { current.as_ref() }.filter(|it| it.pid == process::id()) {
            return ours;
        }
        let new = Box::leak(Box::new(Connection { pid: process::id(), socket: Mutex::new(None) }));
        let _ = CURRENT.compare_exchange(current, new, AcqRel, Acquire);
    }
}

fn open_socket() -> io::Result<OwnedFd> {
    let path = env::var_os(SOCKET_VARIABLE).ok_or(io::ErrorKind::NotFound)?;
    let socket = protocol::socket()?;
    connect(&socket, &SocketAddrUnix::new(path)?)?;
    // The path is made absolute, since the device has another working folder.
    let mut variables = variables();
    if let Some(dir) = variables.get_mut("DIR") {
        *dir = std::path::absolute(&*dir)?.to_string_lossy().into_owned();
    }
    protocol::send(&socket, &Hello(variables), &[])?;
    Ok(socket)
}

/// Makes one request, and gives its reply.
pub fn exchange(request: &Request, files: &[BorrowedFd]) -> io::Result<(Reply, Vec<OwnedFd>)> {
    let mut socket = connection().socket.lock().unwrap();
    let socket = match &mut *socket {
        Some(socket) => socket,
        none => none.insert(open_socket()?),
    };
    let exchange =
        protocol::send(&socket, request, files).and_then(|()| protocol::receive(&socket));
    exchange.inspect_err(|why| say(format_args!("cannot reach the device: {why}")))
}

/// Makes one request. Gives the question that the device has asked, or the files that it has sent.
pub fn call(
    request: &Request,
    files: &[BorrowedFd],
) -> io::Result<(Option<Question>, Vec<OwnedFd>)> {
    match exchange(request, files)? {
        (Reply::Rung(_), _) => Err(io::ErrorKind::InvalidData.into()),
        (Reply::Ask(question), files) => Ok((Some(question), files)),
        (Reply::Done { errno, unpinned }, files) => {
            stand_in::unpin(&unpinned);
            if errno == 0 { Ok((None, files)) } else { Err(io::Error::from_raw_os_error(errno)) }
        }
    }
}

/// Opens the device file of a NIC.
pub fn open(nic: u8) -> io::Result<OwnedFd> {
    let (_, mut files) = call(&Request::Open(nic), &[])?;
    // The kernel drops a descriptor for which the process has no room.
    files.pop().ok_or(io::Error::from_raw_os_error(libc::EMFILE))
}

/// Has the device carry out the verbs command at `argument`, on the device file with that inode.
pub fn ioctl(file: u64, argument: u64) -> io::Result<()> {
    let send = |answer, files: &[BorrowedFd]| {
        call(&Request::Ioctl { file, argument, answer }, files).map(|(question, _)| question)
    };
    match send(None, &[])? {
        None => {}
        Some(Question::EventFile) => {
            let events = eventfd(0, EventfdFlags::CLOEXEC)?;
            send(Some(Answer::EventFile(events.as_raw_fd())), &[])?;
            // rdma-core now owns the descriptor, and will close it.
            let _ = events.into_raw_fd();
        }
        Some(Question::Pin(range)) => {
            let (answer, files) = pin(range)?;
            send(Some(answer), &files.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
        }
    }
    Ok(())
}
