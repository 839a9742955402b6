//! What a burst needs of a contestant, the buffers that it uses, and the bare socket.

use std::slice;
use std::sync::Arc;

use anyhow::Result;
use weft_host::{HostMemory, Memory};

use super::plan::Test;
use crate::cuda::{Gpu, GpuMemory};
use crate::ranks::Socket;

const GPU_PAGE_BYTES: usize = 2 << 20;

/// A rank's memory, large enough for any burst.
pub struct Buffers {
    pub outgoing: Arc<dyn Memory>,
    pub incoming: Arc<dyn Memory>,
}

impl Buffers {
    pub fn new(tests: &[Test]) -> Result<Self> {
        Self::allocate(tests, |size| Ok(Arc::new(HostMemory::new(size)?)))
    }

    /// Allocates on the first GPU, and leaves that GPU's context current.
    pub fn on_gpu(tests: &[Test]) -> Result<Self> {
        Self::allocate(tests, |size| {
            Ok(Arc::new(GpuMemory::new(Gpu::open(0)?, size.next_multiple_of(GPU_PAGE_BYTES))?))
        })
    }

    fn allocate(tests: &[Test], make: fn(usize) -> Result<Arc<dyn Memory>>) -> Result<Self> {
        let ends = tests.iter().map(|t| t.capacity(t.messages - 1).end);
        let size = ends.max().unwrap_or(1);
        Ok(Self { outgoing: make(size)?, incoming: make(size)? })
    }
}

/// A way to move the messages of a burst, each named by its index.
pub trait Contestant {
    /// The contestant's name in an error.
    fn name(&self) -> &'static str;
    /// Gets ready to receive one message, sends another, and waits for both.
    fn exchange(&mut self, test: &Test, send: Option<usize>, receive: Option<usize>) -> Result<()>;
    /// Sends the whole burst.
    fn send_all(&mut self, test: &Test) -> Result<()>;
    /// Receives the whole burst.
    fn receive_all(&mut self, test: &Test) -> Result<()>;
}

/// The least that any transport over TCP can cost. It has no header and no handshake, and makes one
/// system call for each try.
pub struct BareSocket<'a> {
    pub socket: Socket,
    pub buffers: &'a Buffers,
}

impl Contestant for BareSocket<'_> {
    fn name(&self) -> &'static str {
        "socket"
    }

    fn exchange(&mut self, test: &Test, send: Option<usize>, receive: Option<usize>) -> Result<()> {
        let Buffers { outgoing, incoming } = self.buffers;
        if let Some(index) = send {
            // SAFETY: it is host memory, and no plugin knows of it.
            let bytes = unsafe { slice::from_raw_parts(outgoing.address(), outgoing.size()) };
            self.socket.send(&bytes[test.slot(index)])?;
        }
        if let Some(index) = receive {
            // SAFETY: as above.
            let bytes = unsafe { slice::from_raw_parts_mut(incoming.address(), incoming.size()) };
            self.socket.receive(&mut bytes[test.slot(index)])?;
        }
        Ok(())
    }

    fn send_all(&mut self, test: &Test) -> Result<()> {
        (0..test.messages).try_for_each(|index| self.exchange(test, Some(index), None))
    }

    fn receive_all(&mut self, test: &Test) -> Result<()> {
        (0..test.messages).try_for_each(|index| self.exchange(test, None, Some(index)))
    }
}
