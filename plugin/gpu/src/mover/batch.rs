//! Turns a run of jobs into few driver calls: first the copies, merged, and then the adds.

use std::ops::Range;

use cuda_sys::CUDA_ERROR_INVALID_VALUE;

use super::adds::Adds;
use super::copies::{Copies, Loopback};
use super::stream::{Direction, Stream, Transfer};
use super::{Job, MoverOptions};
use crate::{Context, Error, Result};

pub(super) struct Batch {
    copies: Copies,
    /// Copies that are not queued yet. Each starts where the previous one ends, in both host and
    /// GPU memory, so they can be merged.
    run: Vec<Transfer>,
    adds: Adds,
}

impl Batch {
    pub fn new(
        context: &Context,
        options: &MoverOptions,
        nic: Option<Box<dyn Loopback>>,
    ) -> Result<Self> {
        let mut copies = Copies::new(Stream::new(context, Adds::SCRATCH_LEN)?, nic);
        copies.warns_of_hangs = options.warns_of_hangs;
        let adds = Adds::new(&context.driver, context.ordinal()?, options.gdrcopy.as_deref());
        Ok(Self { copies, run: Vec::new(), adds })
    }

    pub fn scratch(&self) -> Range<u64> {
        let scratch = self.copies.stream.scratch();
        scratch.address()..scratch.address() + scratch.size() as u64
    }

    pub fn by_gdrcopy(&self) -> bool {
        self.adds.by_gdrcopy()
    }

    pub fn push(&mut self, job: Job) -> Result<()> {
        match job {
            Job::Upload { from, to, len } => self.copy(Direction::Up, from, to, len),
            Job::Download { from, to, len } => self.copy(Direction::Down, to, from, len),
            Job::Add { address, value, sender } => {
                if self.adds.is_full() {
                    self.finish()?;
                }
                self.adds.push(address, value, sender)
            }
        }
    }

    /// Returns when every job pushed so far has taken effect.
    pub fn finish(&mut self) -> Result<()> {
        self.queue_run()?;
        self.adds.apply(&mut self.copies)?;
        self.copies.wait()
    }

    pub fn forget(&mut self, range: &Range<u64>) {
        self.adds.forget(range);
    }

    fn copy(&mut self, direction: Direction, host: u64, device: u64, len: u32) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let (address, len) = (host.max(device), len as usize);
        address.checked_add(len as u64).ok_or(Error::Overflow { address, len })?;
        // A copy may overtake earlier adds, unless it covers a word that one of them changes.
        if self.adds.touches(device..device + len as u64) {
            self.finish()?;
        }
        let continues = self.run.last().is_some_and(|last| {
            let end = |start| start + last.len as u64;
            (last.direction, end(last.host), end(last.device)) == (direction, host, device)
                && self
                    .copies
                    .can_span(self.run[0].device, (device - self.run[0].device) as usize + len)
        });
        if !continues {
            self.queue_run()?;
        }
        self.run.push(Transfer { direction, host, device, len });
        Ok(())
    }

    fn queue_run(&mut self) -> Result<()> {
        let Some(&first) = self.run.first() else { return Ok(()) };
        let len = self.run.iter().map(|piece| piece.len).sum();
        let queued = match self.copies.copy(Transfer { len, ..first }) {
            // Two allocations may touch, and the driver refuses a copy that runs across both.
            Err(Error::Call { code: CUDA_ERROR_INVALID_VALUE, .. }) if self.run.len() > 1 => {
                self.run.iter().try_for_each(|&piece| self.copies.copy(piece))
            }
            merged => merged,
        };
        self.run.clear();
        queued
    }
}
