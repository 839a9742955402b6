//! What a program's preloaded library and the device say to each other.
//!
//! A process has one connection, on which each request gets one reply. The device reads and writes
//! the caller's memory itself, as a kernel does. For what can be done only inside the caller it
//! replies with a [`Question`], and the request then comes again with the [`Answer`].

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
    /// Moves the NICs on by one step, of which a packet's trip takes so many. They then move only
    /// by such steps, until the next [`Settle`](Self::Settle).
    Step(u32),
    /// Asks what has been rung since the last such request. Work that needs no trip is then done.
    Rung,
}

/// What the queues of all NICs have been given between two looks. A doorbell is a store that
/// overwrites the last, so a queue that was rung several times between them counts once.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[repr(C)]
pub struct Rung {
    /// The send queues that were rung.
    pub send_queues: u64,
    /// Their new entries.
    pub sends: u64,
    /// The receive queues that were rung.
    pub receive_queues: u64,
    /// Their new entries.
    pub receives: u64,
}

/// How the device replies to a [`Request`].
#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// The request is over.
    Done {
        /// Zero, or why it failed.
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
    /// Its first byte. For a DMA-BUF, the address by which transfers will name that, if they will.
    pub address: Option<u64>,
    /// How many bytes it has.
    pub len: u64,
    /// Whether the NIC may write to it.
    pub writable: bool,
    /// The descriptor of its DMA-BUF, and where it starts in that.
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

/// Waits for one message. It fails if the other end has gone.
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
