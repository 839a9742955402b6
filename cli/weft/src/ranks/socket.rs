//! The connection between two ranks, and waiting without sleep.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::thread;

use anyhow::{Context, Result, bail};

/// Calls `poll` until it returns a value. It yields only after many tries. So on an idle machine it
/// is a pure busy loop, and on a full machine the other rank still gets to run.
pub fn spin<T>(mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    loop {
        for _ in 0..256 {
            if let Some(value) = poll()? {
                return Ok(value);
            }
        }
        thread::yield_now();
    }
}

/// A busy-polled, non-blocking TCP connection with `TCP_NODELAY`.
pub struct Socket(TcpStream);

impl Socket {
    pub(super) fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self(stream))
    }

    /// Another handle to the same connection.
    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self(self.0.try_clone()?))
    }

    pub fn send(&self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[spin(|| moved((&self.0).write(bytes)))?..];
        }
        Ok(())
    }

    pub fn receive(&self, mut bytes: &mut [u8]) -> Result<()> {
        while !bytes.is_empty() {
            let count = spin(|| moved((&self.0).read(bytes)))?;
            bytes = &mut bytes[count..];
        }
        Ok(())
    }

    pub fn receive_array<const N: usize>(&self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.receive(&mut bytes)?;
        Ok(bytes)
    }

    /// Returns once the other end has called it too.
    pub fn barrier(&self) -> Result<()> {
        self.send(&[0])?;
        self.receive(&mut [0])
    }
}

/// How many bytes a read or write moved, if any yet.
fn moved(result: io::Result<usize>) -> Result<Option<usize>> {
    match result {
        Ok(0) => bail!("the other rank is gone"),
        Ok(count) => Ok(Some(count)),
        Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(None),
        Err(error) => Err(error).context("the other rank is gone"),
    }
}
