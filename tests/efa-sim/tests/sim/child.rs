//! Further processes of a scenario.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

/// One end of a line to another process.
pub struct Line(UnixStream);

impl Line {
    /// Sends plain data, and gives what the other end sent.
    pub fn swap<const N: usize>(&mut self, mut bytes: [u8; N]) -> [u8; N] {
        self.0.write_all(&bytes).unwrap();
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    pub fn swap_number(&mut self, number: u64) -> u64 {
        u64::from_ne_bytes(self.swap(number.to_ne_bytes()))
    }

    /// Waits for the other end to come here too.
    pub fn meet(&mut self) {
        self.swap([0]);
    }
}

/// A forked copy of the scenario's process, which dies with it.
pub struct Child {
    pub pid: i32,
    pub line: Line,
}

impl Child {
    pub fn fork(body: impl FnOnce(&mut Line)) -> Self {
        let (here, there) = UnixStream::pair().unwrap();
        // SAFETY: the other threads of a scenario hold no lock that the child needs.
        unsafe {
            let pid = libc::fork();
            if pid == 0 {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                let body = std::panic::AssertUnwindSafe(|| body(&mut Line(there)));
                libc::_exit(std::panic::catch_unwind(body).is_err().into());
            }
            assert!(pid > 0);
            Self { pid, line: Line(here) }
        }
    }

    /// A child on another host. The scenario's own process must not have used libfabric yet.
    pub fn on_host(host: usize, body: impl FnOnce(&mut Line)) -> Self {
        Self::fork(|line| {
            // SAFETY: a forked child has one thread.
            unsafe { std::env::set_var("EFA_SIM_HOST", host.to_string()) };
            body(line)
        })
    }

    /// Sends a signal, and waits until the child has stopped, gone on or died.
    pub fn signal(&self, signal: i32) {
        // SAFETY: the process is our own child.
        unsafe { libc::kill(self.pid, signal) };
        self.wait(libc::WUNTRACED | libc::WCONTINUED);
    }

    pub fn join(self) {
        assert_eq!(self.wait(0), 0, "the child failed");
    }

    fn wait(&self, options: i32) -> i32 {
        let mut status = 0;
        // SAFETY: the call writes one int.
        assert_eq!(unsafe { libc::waitpid(self.pid, &mut status, options) }, self.pid);
        status
    }
}
