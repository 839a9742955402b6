//! The mover's two ways to copy to and from GPU memory: through a NIC if one reaches that memory,
//! and otherwise through the CUDA driver.
//!
//! The driver can delay a copy until the very kernel that waits for the copy has ended, which
//! deadlocks. A NIC's copy does not depend on any kernel.

use std::sync::Once;

use super::stream::{Direction, Stream, Transfer};
use crate::Result;

/// The most copies that a NIC is given at once.
const MAX_PENDING: usize = 64;

/// A NIC that copies between host memory and the GPU, with no call to CUDA.
pub trait Loopback: Send {
    /// Whether the NIC can copy to and from `len` bytes of GPU memory at `address`.
    fn reaches(&self, address: u64, len: usize) -> bool;
    /// Carries out up to 64 `transfers`, in any order. On success all of them are visible to the
    /// GPU. After a failure none is still in flight. After [`crate::Error::StoreTimedOut`] any of
    /// them may have landed, and later copies may work.
    fn copy(&mut self, transfers: &[Transfer]) -> Result<()>;
    /// Whether a kernel may reset the word at `address`, so that a store which timed out leaves no trace.
    fn may_be_reset(&self, _address: u64) -> bool {
        true
    }
}

/// A queue of copies. Copies that touch the same GPU bytes take effect in order. Other copies are
/// ordered only by a [`Self::barrier`] between them.
pub(super) struct Copies {
    pub stream: Stream,
    nic: Option<Box<dyn Loopback>>,
    /// Copies for the NIC that have not been handed to it yet.
    pending: Vec<Transfer>,
    pub warns_of_hangs: bool,
}

impl Copies {
    pub fn new(stream: Stream, nic: Option<Box<dyn Loopback>>) -> Self {
        Self { stream, nic, pending: Vec::with_capacity(MAX_PENDING), warns_of_hangs: false }
    }

    /// Whether copies may be merged into one of `len` bytes at `address`. They may not if the first
    /// would go through the NIC but the merged copy could not.
    pub fn can_span(&self, address: u64, len: usize) -> bool {
        self.nic.as_ref().is_none_or(|nic| nic.reaches(address, len) || !nic.reaches(address, 1))
    }

    /// See [`Loopback::may_be_reset`].
    pub fn may_be_reset(&self, address: u64) -> bool {
        self.nic.as_ref().is_none_or(|nic| nic.may_be_reset(address))
    }

    pub fn copy(&mut self, transfer: Transfer) -> Result<()> {
        let Transfer { device, len, .. } = transfer;
        if !self.choose_nic(device, len)? {
            return self.stream.copy(transfer);
        }
        let overlaps = |other: &Transfer| {
            other.device < device + len as u64 && device < other.device + other.len as u64
        };
        if self.pending.len() == MAX_PENDING || self.pending.iter().any(overlaps) {
            self.barrier()?;
        }
        self.pending.push(transfer);
        Ok(())
    }

    /// Stores a whole word. If that takes a copy, the value passes through the scratch word at
    /// `slot`.
    pub fn store(&mut self, address: u64, value: u64, slot: u64) -> Result<()> {
        let len = size_of::<u64>();
        if !self.choose_nic(address, len)? {
            return self.stream.store(address, value, slot);
        }
        // SAFETY: the slot is an aligned word of the scratch space that no queued copy uses.
        unsafe { (slot as *mut u64).write(value) };
        self.copy(Transfer { direction: Direction::Up, host: slot, device: address, len })
    }

    /// Makes later copies take effect after the earlier ones. A stream keeps that order by itself.
    pub fn barrier(&mut self) -> Result<()> {
        let Some(nic) = self.nic.as_mut().filter(|_| !self.pending.is_empty()) else {
            return Ok(());
        };
        let copied = nic.copy(&self.pending);
        self.pending.clear();
        copied
    }

    /// Returns when every copy has taken effect.
    pub fn wait(&mut self) -> Result<()> {
        self.barrier().and(self.stream.wait())
    }

    /// Whether the next copy goes through the NIC. Copies that went the other way are finished
    /// first, to keep the order.
    fn choose_nic(&mut self, address: u64, len: usize) -> Result<bool> {
        if self.nic.as_ref().is_some_and(|nic| nic.reaches(address, len)) {
            return self.stream.wait().map(|()| true);
        }
        if std::mem::take(&mut self.warns_of_hangs) {
            warn_of_hangs();
        }
        self.barrier().map(|()| false)
    }
}

#[cold]
fn warn_of_hangs() {
    static SAID: Once = Once::new();
    SAID.call_once(|| {
        log::warn!(
            "GIN: signals or data go through the CUDA driver, which can hold them behind the kernel that \
             waits for them. The job hangs if, during such a wait, it launches a kernel for the first time or \
             frees GPU memory, or if CUDA_DEVICE_MAX_CONNECTIONS=1. Use NICs with GPUDirect, or GDRCopy for \
             signals; or else set CUDA_MODULE_LOADING=EAGER, and synchronise before freeing"
        )
    });
}
