//! What a child and its libraries print.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{ioctl_fionread, retry_on_intr};

/// Nothing here waits for the pipe to be closed, since a process that the child has started may
/// hold it open.
pub struct Log {
    pipe: PipeReader,
    bytes: Mutex<Vec<u8>>,
}

impl Log {
    /// Returns the log and the pipe that feeds it. A thread empties the pipe, so that the child
    /// never waits to print.
    pub fn start() -> io::Result<(Arc<Self>, PipeWriter)> {
        let (pipe, writer) = io::pipe()?;
        let log = Arc::new(Self { pipe, bytes: Mutex::default() });
        let followed = Arc::clone(&log);
        thread::Builder::new().spawn(move || followed.follow())?;
        Ok((log, writer))
    }

    /// Every line that the child has printed so far, without the blank ones.
    pub fn lines(&self) -> Vec<String> {
        let bytes = self.catch_up();
        let text = String::from_utf8_lossy(&bytes);
        text.lines().filter(|line| !line.trim().is_empty()).map(String::from).collect()
    }

    /// Adds a line that did not come through the pipe. It goes before a line that has come only in part.
    pub fn add(&self, line: &[u8]) {
        let mut bytes = self.catch_up();
        let at = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        bytes.splice(at..at, line.trim_ascii_end().iter().copied().chain([b'\n']));
    }

    fn follow(&self) {
        let mut pipe = [PollFd::new(&self.pipe, PollFlags::IN)];
        // A pipe that is closed and empty wakes the poll without being readable.
        while retry_on_intr(|| poll(&mut pipe, None)).is_ok()
            && pipe[0].revents().contains(PollFlags::IN)
        {
            drop(self.catch_up());
        }
    }

    /// Takes what is in the pipe now. It never blocks, since only the lock's holder reads.
    fn catch_up(&self) -> MutexGuard<'_, Vec<u8>> {
        let mut bytes = self.bytes.lock().unwrap_or_else(PoisonError::into_inner);
        let waiting = ioctl_fionread(&self.pipe).unwrap_or(0);
        let _ = (&self.pipe).take(waiting).read_to_end(&mut bytes);
        bytes
    }
}
