//! How a NIC reaches registered memory: a process's own, or a GPU's.

use std::ops::Range;
use std::rc::Rc;
use std::sync::{LazyLock, Mutex};

use efa_model::cuda::stand_in::Run;
use efa_model::cuda::{Copier, Imported};
use efa_model::error::Result;
use efa_model::hidden::{HiddenWrites, overlay};
use efa_model::nic::NicId;
use efa_model::time::Time;

use crate::process::Process;

/// Does all copies into a real GPU. The copies use one pinned buffer, so all networks share it.
static COPIER: LazyLock<Mutex<Copier>> = LazyLock::new(Mutex::default);

/// The pinned bytes of a region. Dropping it unpins them.
pub struct Memory {
    process: Rc<Process>,
    nic: NicId,
    place: Place,
}

pub enum Place {
    Host(Run),
    /// The stand-in driver's GPU memory, which is really the process's own.
    StandIn(Vec<Run>),
    Gpu(Imported),
}

impl Memory {
    /// Fails if the process may not lock that much host memory.
    pub fn pin(process: Rc<Process>, nic: NicId, place: Place) -> Result<Rc<Self>> {
        process.lock(place.locked_bytes())?;
        Ok(Rc::new(Self { process, nic, place }))
    }

    pub fn is_on_gpu(&self) -> bool {
        !matches!(self.place, Place::Host(_))
    }

    /// Splits the `len` bytes at `offset` into runs of the process's addresses. Gives each run's
    /// address, and the part of the `len` bytes that it holds.
    fn spans(&self, offset: u64, len: usize) -> impl Iterator<Item = (u64, Range<usize>)> {
        let runs = match &self.place {
            Place::Host(run) => std::slice::from_ref(run),
            Place::StandIn(runs) => runs,
            Place::Gpu(_) => &[],
        };
        let mut end = 0;
        runs.iter().filter_map(move |run| {
            let start = end;
            end += run.len;
            let (from, to) = (start.max(offset), end.min(offset + len as u64));
            let range = || (from - offset) as usize..(to - offset) as usize;
            (from < to).then(|| (run.address + (from - start), range()))
        })
    }
}

impl Place {
    fn locked_bytes(&self) -> u64 {
        let Self::Host(Run { address, len }) = *self else { return 0 };
        let page = rustix::param::page_size() as u64;
        (address % page + len).next_multiple_of(page)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.process.unlock(self.place.locked_bytes());
        match &self.place {
            Place::Host(_) => {}
            Place::StandIn(runs) => self.process.unpin(runs),
            Place::Gpu(_) => COPIER.lock().unwrap().finish(),
        }
    }
}

/// A write to GPU memory that stays invisible until a flush.
struct Hidden {
    memory: Rc<Memory>,
    offset: u64,
    bytes: Vec<u8>,
}

/// The PCIe bus. A write to a real GPU has landed only after [`Self::finish`].
///
/// Reading and writing fail if the process has died, or has unmapped the memory. A real NIC would
/// still reach the old pages.
#[derive(Default)]
pub struct Bus {
    hidden: HiddenWrites<Hidden>,
    /// The hidden writes that are on their way into a real GPU. A small copy waits for a time slice of
    /// the GPU, so a read does not wait for these, and takes their bytes from here.
    revealed: Vec<Hidden>,
    is_copying: bool,
}

impl Bus {
    pub fn read(&mut self, memory: &Memory, offset: u64, out: &mut [u8]) -> Result<()> {
        if memory.is_on_gpu() && !out.is_empty() {
            self.hidden.flush(memory.nic).for_each(|write| self.reveal(write));
        }
        if let (Place::Gpu(imported), 1..) = (&memory.place, out.len()) {
            imported.memory.read_now(offset as usize, out);
            for write in &self.revealed {
                if let Place::Gpu(target) = &write.memory.place
                    && Rc::ptr_eq(&write.memory.process, &memory.process)
                {
                    overlay(
                        out,
                        imported.address + offset,
                        &write.bytes,
                        target.address + write.offset,
                    );
                }
            }
        }
        let mut spans = memory.spans(offset, out.len());
        spans.try_for_each(|(address, range)| memory.process.read(address, &mut out[range]))
    }

    pub fn write(&mut self, memory: &Rc<Memory>, offset: u64, bytes: &[u8]) -> Result<()> {
        let hide = memory.process.config.hide;
        if hide.is_zero() || !memory.is_on_gpu() {
            return self.place(memory, offset, bytes);
        }
        let write = Hidden { memory: memory.clone(), offset, bytes: bytes.to_vec() };
        self.hidden.hide(memory.nic, Time::now() + hide, write);
        Ok(())
    }

    /// Lands the hidden writes of `nic`.
    pub fn flush(&mut self, nic: NicId) {
        let mut writes = self.hidden.flush(nic).peekable();
        if writes.peek().is_some() {
            writes.for_each(|write| self.reveal(write));
            self.wait_for_copies();
        }
    }

    /// Lands the hidden writes that are due, and waits for the copies into a real GPU.
    pub fn finish(&mut self, now: Time) {
        while let Some(write) = self.hidden.take_due(now) {
            self.reveal(write);
        }
        self.wait_for_copies();
    }

    /// Whether [`Self::finish`] will have to wait for a real GPU.
    pub fn is_copying(&self) -> bool {
        self.is_copying
    }

    /// When a hidden write next lands by itself.
    pub fn due(&self) -> Time {
        self.hidden.due()
    }

    fn reveal(&mut self, write: Hidden) {
        // An error means that the process has died, and then nobody needs the write.
        let _ = self.place(&write.memory, write.offset, &write.bytes);
        self.revealed.push(write);
    }

    fn place(&mut self, memory: &Memory, offset: u64, bytes: &[u8]) -> Result<()> {
        if let (Place::Gpu(imported), 1..) = (&memory.place, bytes.len()) {
            // Imported memory outlives its owner's allocation, so it is never stale.
            let _ = COPIER.lock().unwrap().write(&imported.memory, offset as usize, bytes);
            self.is_copying = true;
        }
        let mut spans = memory.spans(offset, bytes.len());
        spans.try_for_each(|(address, range)| memory.process.write(address, &bytes[range]))
    }

    fn wait_for_copies(&mut self) {
        if std::mem::take(&mut self.is_copying) {
            COPIER.lock().unwrap().finish();
        }
        self.revealed.clear();
    }
}
