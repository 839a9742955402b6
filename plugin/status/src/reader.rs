//! Finds and reads the board of another process.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use zerocopy::IntoBytes;

use crate::board::{self, HEADER_AT, Header, REQUEST_AT};
use crate::{LAYOUT, Snapshot, THREAD_NAME};

/// How many times a read is tried if writes keep overlapping it, and the pause between tries.
const ATTEMPTS: usize = 50;
const PAUSE: Duration = Duration::from_millis(2);
/// The largest snapshot that is read. A port with 16,384 peers takes only a few MiB.
const MAX_BYTES: u64 = 256 << 20;

/// Why a process cannot be read. Each message completes a sentence that starts with "process 1234".
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("does not exist")]
    Gone,
    #[error("cannot be read by this user; run this as the job's user")]
    Forbidden,
    #[error("has no communicator open on Weft")]
    Absent,
    #[error("runs Weft and posts no status, as with WEFT_DISABLE_STATUS=1")]
    Hidden,
    #[error(
        "runs another release of Weft (layout {0}, not {LAYOUT}); use the `weft` that came with it"
    )]
    Layout(u32),
    #[error("has posted no status yet; with NCCL_DEBUG=INFO its log says if it cannot")]
    Silent,
    #[error("has posted a status that is damaged")]
    Damaged,
    #[error("cannot be read: {0}")]
    Io(io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::NotFound => Self::Gone,
            ErrorKind::PermissionDenied => Self::Forbidden,
            _ if error.raw_os_error() == Some(rustix::io::Errno::SRCH.raw_os_error()) => Self::Gone,
            _ => Self::Io(error),
        }
    }
}

/// The board of another process.
pub struct Reader {
    file: File,
    /// Whether a signal or a debugger had stopped the process when it was found.
    pub is_stopped: bool,
}

impl Reader {
    /// Finds the board of the process `pid`.
    pub fn open(pid: u32) -> Result<Self, Error> {
        Self::open_in(Path::new("/proc"), pid)
    }

    /// Whether the process `pid` runs Weft, even if it cannot be read.
    pub fn runs_weft(procfs: &Path, pid: u32) -> bool {
        let threads = fs::read_dir(procfs.join(format!("{pid}/task"))).into_iter().flatten();
        let mut names = threads.filter_map(|it| fs::read(it.ok()?.path().join("comm")).ok());
        names.any(|name| name.trim_ascii_end() == THREAD_NAME.as_bytes())
    }

    /// Like [`Self::open`], where `/proc` is mounted at `procfs`.
    pub fn open_in(procfs: &Path, pid: u32) -> Result<Self, Error> {
        match Self::find(procfs, pid) {
            // The second look is for a process that has only just begun to post.
            Err(Error::Absent) if Self::runs_weft(procfs, pid) => match Self::find(procfs, pid) {
                Err(Error::Absent) if ProcessState::read(procfs, pid)?.is_killed => {
                    Err(Error::Gone)
                }
                Err(Error::Absent) if Self::runs_weft(procfs, pid) => Err(Error::Hidden),
                found => found,
            },
            found => found,
        }
    }

    fn find(procfs: &Path, pid: u32) -> Result<Self, Error> {
        let ProcessState { own_pid, is_stopped, .. } = ProcessState::read(procfs, pid)?;
        let wanted = format!("/memfd:{} (deleted)", board::name(own_pid));
        let is_board = |link: &Path| fs::read_link(link).map(|it| it.as_os_str() == &*wanted);
        for entry in fs::read_dir(procfs.join(format!("{pid}/fd")))? {
            let link = entry?.path();
            match is_board(&link) {
                Ok(true) => {}
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    return Err(error.into());
                }
                _ => continue,
            }
            // The job may have reused the descriptor's number by now, for a file that we must not
            // write to. So the file is first held by its path alone, and checked again.
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            let Ok(held) = rustix::fs::open(&link, flags, Mode::empty()) else { continue };
            let ours = format!("/proc/self/fd/{}", held.as_raw_fd());
            if is_board(ours.as_ref())? && fs::metadata(&ours)?.is_file() {
                let file = File::options().read(true).write(true).open(ours)?;
                // Only a file in memory has seals. A file on disk may merely have been given the
                // board's name.
                if rustix::fs::fcntl_get_seals(&file).is_ok() {
                    return Ok(Self { file, is_stopped });
                }
            }
        }
        Err(Error::Absent)
    }

    /// Asks for a new snapshot.
    pub fn ask(&self) -> Result<(), Error> {
        Ok(self.file.write_all_at(&[1], REQUEST_AT)?)
    }

    /// The latest snapshot, if there has been one.
    pub fn read(&self) -> Result<Option<Snapshot>, Error> {
        for _ in 1..ATTEMPTS {
            match self.read_once() {
                Err(Error::Damaged) => std::thread::sleep(PAUSE),
                outcome => return outcome,
            }
        }
        self.read_once()
    }

    fn read_once(&self) -> Result<Option<Snapshot>, Error> {
        let mut header = Header::default();
        if self.file.read_at(header.as_mut_bytes(), HEADER_AT)? == 0 {
            return Ok(None);
        }
        let body_at = HEADER_AT + size_of::<Header>() as u64;
        if header.len > self.file.metadata()?.len().saturating_sub(body_at).min(MAX_BYTES) {
            return Err(Error::Damaged);
        }
        let mut body = vec![0; header.len as usize];
        self.file.read_exact_at(&mut body, body_at)?;
        if crc32fast::hash(&body) != header.checksum {
            return Err(Error::Damaged);
        }
        if header.layout != LAYOUT {
            return Err(Error::Layout(header.layout));
        }
        let snapshot = postcard::from_bytes::<Snapshot>(&body).ok();
        snapshot.filter(Snapshot::is_sound).map(Some).ok_or(Error::Damaged)
    }
}

/// What `/proc/PID/status` says of a process.
struct ProcessState {
    /// The process's id in its own namespace.
    own_pid: u32,
    is_stopped: bool,
    /// Whether it has been sent SIGKILL. Its descriptors may close before its last thread ends.
    is_killed: bool,
}

impl ProcessState {
    fn read(procfs: &Path, pid: u32) -> io::Result<Self> {
        const SIGKILL_BIT: u64 = 1 << 8;
        let status = fs::read(procfs.join(format!("{pid}/status")))?;
        let status = String::from_utf8_lossy(&status);
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let own_pid = field("NStgid:").and_then(|ids| ids.split_whitespace().last()?.parse().ok());
        let pending = field("ShdPnd:").and_then(|mask| u64::from_str_radix(mask, 16).ok());
        Ok(Self {
            own_pid: own_pid.unwrap_or(pid),
            is_stopped: field("State:").is_some_and(|state| state.starts_with(['T', 't'])),
            is_killed: pending.is_some_and(|mask| mask & SIGKILL_BIT != 0),
        })
    }
}

#[cfg(test)]
mod tests;
