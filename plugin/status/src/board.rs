//! The job's side of the board, and the layout of the board's file.
//!
//! A reader sets byte 0 to ask for a snapshot. A [`Header`] follows, and then the snapshot. Both
//! are written by one system call, so a signal that stops the job cannot leave half of them. A read
//! that overlaps that write fails the checksum.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, Mode, fchmod, memfd_create};
use rustix::process::{Resource, getrlimit};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{LAYOUT, Snapshot};

/// The name of the thread that posts snapshots. Any user can see that name, and so can tell that a
/// process runs Weft.
pub const THREAD_NAME: &str = "weft-background";

pub(crate) const REQUEST_AT: u64 = 0;
pub(crate) const HEADER_AT: u64 = 8;

/// What precedes a snapshot on the board. The header is the same in every layout.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub(crate) struct Header {
    pub layout: u32,
    pub checksum: u32,
    pub len: u64,
}

/// The name of a board's file. It includes the owner's process id, since a reader or a child may
/// hold the same file for a moment.
pub(crate) fn name(own_pid: u32) -> String {
    format!("weft-status-{own_pid}")
}

/// Where this process posts its snapshots.
pub struct Board(File);

impl Board {
    /// Makes an empty board, which only this user can open and which `exec` closes.
    pub fn open() -> io::Result<Self> {
        let file = memfd_create(name(std::process::id()), MemfdFlags::CLOEXEC)?;
        fchmod(&file, Mode::RUSR | Mode::WUSR)?;
        Ok(Self(file.into()))
    }

    /// Whether a reader has asked since the last call.
    pub fn take_request(&self) -> bool {
        let mut request = [0];
        let is_asked = self.0.read_at(&mut request, REQUEST_AT).is_ok() && request != [0];
        is_asked && self.write(&[0], REQUEST_AT).is_ok()
    }

    /// Replaces the snapshot.
    pub fn post(&self, snapshot: &Snapshot) -> io::Result<()> {
        let bytes = postcard::to_extend(snapshot, vec![0; size_of::<Header>()]);
        let mut bytes = bytes.map_err(io::Error::other)?;
        let (head, body) = bytes.split_at_mut(size_of::<Header>());
        let header =
            Header { layout: LAYOUT, checksum: crc32fast::hash(body), len: body.len() as u64 };
        head.copy_from_slice(header.as_bytes());
        self.write(&bytes, HEADER_AT)
    }

    fn write(&self, bytes: &[u8], at: u64) -> io::Result<()> {
        check_file_size(at + bytes.len() as u64)?;
        self.0.write_all_at(bytes, at)
    }
}

/// Fails if `ulimit -f` forbids a file of `len` bytes, since writing one would kill the job with
/// SIGXFSZ.
pub fn check_file_size(len: u64) -> io::Result<()> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if len > limit => Err(io::Error::other("it is larger than `ulimit -f` allows")),
        _ => Ok(()),
    }
}

impl AsRawFd for Board {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
