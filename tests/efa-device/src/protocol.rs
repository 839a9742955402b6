//! What a program's preloaded library and the device say to each other.
//!
//! A process has one connection, on which each request gets one reply. The device reads and writes
//! the caller's memory itself, as a kernel does. If a step can be done only inside the caller, the
//! device replies with a [`Question`], and the caller repeats the request with the [`Answer`].

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use efa_model::config::Variables;
use efa_model::cuda::Shared;
use efa_model::cuda::stand_in::Run;
use rustix::io::retry_on_intr;
use rustix::net::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Names the device's socket.
pub const SOCKET_VARIABLE: &str = "EFA_DEVICE_SOCKET";

/// The most descriptors that Linux passes with one message.
const MAX_FILES: usize = 253;
const FILE_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_FILES));

/// The first message of a connection, which gets no reply: the caller's settings.
#[derive(Serialize, Deserialize)]
pub struct Hello(pub Variables);

/// What a program asks of the device.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Opens the device file of the NIC with this number. The file comes with the reply.
    Open(u8),
    /// Carries out a verbs command.
    Ioctl {
        /// The inode of the device file.
        file: u64,
        /// The address of the command in the caller's memory.
        argument: u64,
        /// Set when the command comes for the second time.
        answer: Option<Answer>,
    },
    /// Does all the work that has been rung. In the fast mode the NICs then stand still until the
    /// next such request, so that what a program's calls find does not depend on timing.
    Settle,
    /// Advances the NICs by one step. The value is the number of steps that a packet's trip takes.
    /// The NICs then advance only by such steps, until the next [`Settle`](Self::Settle).
    Step(u32),
    /// Asks what has been rung since the last such request. Work that needs no trip is then done.
    Rung,
}

/// The work that was posted to the queues of all NICs between two [`Request::Rung`]s. A doorbell is
/// a store that overwrites the previous one, so a queue that was rung several times counts once.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[repr(C)]
pub struct Rung {
    /// The send queues that were rung.
    pub send_queues: u64,
    /// The new entries in those send queues.
    pub sends: u64,
    /// The receive queues that were rung.
    pub receive_queues: u64,
    /// The new entries in those receive queues.
    pub receives: u64,
}

/// How the device replies to a [`Request`].
#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// The request is over.
    Done {
        /// Zero, or the error with which the request failed.
        errno: i32,
        /// Memory of the stand-in CUDA driver that no region needs any more.
        unpinned: Vec<Run>,
    },
    /// The device needs something of the caller.
    Ask(Question),
    /// The answer to [`Request::Rung`].
    Rung(Rung),
}

/// What can be done only inside the caller.
#[derive(Serialize, Deserialize)]
pub enum Question {
    /// Make a descriptor for asynchronous events.
    EventFile,
    /// Pin memory that is to be registered.
    Pin(Range),
}

/// Memory that is to be registered.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Range {
    /// The address of the first byte. For a DMA-BUF, it is the address by which transfers will name
    /// that byte, or `None` if they never will.
    pub address: Option<u64>,
    /// The length in bytes.
    pub len: u64,
    /// Whether the NIC may write to the range.
    pub writable: bool,
    /// The descriptor of the range's DMA-BUF, and the range's offset in it.
    pub dmabuf: Option<(i32, u64)>,
}

/// The outcome of a [`Question`].
#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// The number of the new descriptor.
    EventFile(i32),
    /// The range is host memory at this address.
    Host(u64),
    /// The range is the stand-in driver's GPU memory, whose bytes are here.
    StandIn(Vec<Run>),
    /// The range is a real GPU's memory. Descriptors may come with the request.
    Gpu(Shared),
}

/// A socket of the kind that both ends use.
pub fn socket() -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

/// Sends one message, and `files` with it.
pub fn send(socket: impl AsFd, message: &impl Serialize, files: &[BorrowedFd]) -> io::Result<()> {
    let bytes = serde_json::to_vec(message)?;
    let mut space = [MaybeUninit::uninit(); FILE_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(files)) {
        return Err(io::Error::other(format!("more than {MAX_FILES} descriptors in one message")));
    }
    retry_on_intr(|| sendmsg(&socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// Waits for one message. Fails if the other end has gone.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<(T, Vec<OwnedFd>)> {
    let peek = RecvFlags::PEEK | RecvFlags::TRUNC;
    let (_, len) = retry_on_intr(|| recv(&socket, &mut [0u8; 0], peek))?;
    let mut bytes = vec![0; len];
    let mut space = [MaybeUninit::uninit(); FILE_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(&socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let files = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(files) => Some(files),
        _ => None,
    });
    Ok((serde_json::from_slice(&bytes)?, files.flatten().collect()))
}
