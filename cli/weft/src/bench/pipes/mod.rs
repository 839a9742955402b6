//! Connections whose two ends are in this process, for one thread to drive in a fixed order.

mod ranks;
pub mod threads;

use std::cell::Cell;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use weft_host::{HostMemory, Memory, Pattern, Plugin, RecvComm, Registration};
use weft_host::{Request, SendComm, Version};

use super::plan::{Place, STEP_BYTES};
use super::simulator;
use crate::cuda::{Gpu, GpuMemory};
use crate::size::Size;
use ranks::Rank;

/// Each message is a slice of one block of noise. Slices start at this many offsets, a page apart.
const STARTS: usize = 251;
const PAGE_BYTES: usize = 4096;
/// How much of each end of a message is checked by [`Check::Edges`].
const EDGE_BYTES: usize = 128;

/// How much of a message is compared with what was sent.
#[derive(Clone, Copy)]
pub enum Check {
    Whole,
    /// Only its first and last bytes, since a copy is slow under callgrind.
    Edges,
}

/// Messages of one kind.
#[derive(Clone, Copy)]
pub struct Load {
    pub place: Place,
    pub size: usize,
    pub check: Check,
}

/// A plugin, and the messages that it is to be ready for.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub plugin: PathBuf,
    pub device: u16,
    pub places: Vec<Place>,
    pub sizes: Vec<Size>,
}

/// A one-way connection with its buffers. Messages are named by their numbers on it.
pub struct Pipe {
    pub sender: SendComm,
    pub receiver: RecvComm,
    /// The sender's rank and the receiver's.
    pub ranks: [usize; 2],
    /// The sender's buffer and the receiver's, in each kind of memory.
    buffers: Vec<(Place, [Registration; 2])>,
    /// Where its receives go in the memory that all pipes share.
    room: Range<usize>,
    slot_bytes: usize,
    noise: &'static [u8],
    needs_flush: bool,
    /// The number of the next message. Each pipe starts at a different number.
    next: Cell<usize>,
}

impl Setup {
    /// Loads the plugin, and makes a pipe with room for `depth` receives for each pair of ranks in
    /// `pairs`. They last as long as the process. The plugin's own threads are [held](threads), and
    /// its clock is stopped.
    pub fn connect(&self, pairs: &[[usize; 2]], depth: usize) -> Result<&'static [Pipe]> {
        let (slot_bytes, room_bytes) = (self.slot_bytes(), self.slot_bytes() * depth);
        // As in NCCL, a CUDA context is current before the plugin starts.
        let (noise, memories) = self.allocate(depth * pairs.len())?;
        let noise_bytes = noise.len();
        // SAFETY: the user asked for this library to be run as a plugin.
        let plugin = unsafe { Plugin::load(&self.plugin, Version::V11) }?;
        let count = pairs.as_flattened().iter().max().map_or(0, |last| last + 1);
        let has_gpu = self.places.contains(&Place::Gpu);
        let ranks = Rank::start(&plugin, count, self.device.into(), has_gpu)?.leak();

        let pipes = Box::leak(Box::new(Vec::new()));
        for (index, &[from, to]) in pairs.iter().enumerate() {
            let (sender, receiver) = ranks[from].connect(&ranks[to])?;
            let start = noise_bytes + index * room_bytes;
            let room = start..start + room_bytes;
            let mut buffers = Vec::new();
            for (place, memory) in &memories {
                let outgoing = sender.register(memory, 0..noise_bytes)?;
                buffers.push((*place, [outgoing, receiver.register(memory, room.clone())?]));
            }
            pipes.push(Pipe {
                sender,
                receiver,
                ranks: [from, to],
                buffers,
                room,
                slot_bytes,
                noise,
                needs_flush: ranks[to].needs_flush()?,
                next: Cell::new(index * depth),
            });
        }
        simulator::stop_clock();
        Ok(pipes)
    }

    fn slot_bytes(&self) -> usize {
        self.sizes.iter().map(|size| size.0).fold(1, usize::max).next_multiple_of(STEP_BYTES)
    }

    /// Returns the noise, and a memory of each kind that starts with the noise and then has room
    /// for that many `messages`.
    pub fn allocate(&self, messages: usize) -> Result<(&'static [u8], Memories)> {
        let noise_bytes = (self.slot_bytes() + STARTS * PAGE_BYTES).next_multiple_of(STEP_BYTES);
        let (size, noise) =
            (noise_bytes + messages * self.slot_bytes(), vec![0; noise_bytes].leak());
        let mut memories = Memories::new();
        for &place in &self.places {
            let memory: Arc<dyn Memory> = match place {
                Place::Host => Arc::new(HostMemory::new(size)?),
                Place::Gpu => Arc::new(GpuMemory::new(Gpu::open(0)?, size)?),
            };
            Pattern::Seeded(1).fill(&*memory, 0..noise_bytes);
            memory.read(0, noise);
            memories.push((place, memory));
        }
        Ok((noise, memories))
    }
}

pub type Memories = Vec<(Place, Arc<dyn Memory>)>;

impl Pipe {
    /// Reserves the numbers of that many more messages.
    pub fn take(&self, messages: usize) -> Range<usize> {
        let first = self.next.replace(self.next.get() + messages);
        first..first + messages
    }

    /// Like NCCL, it tags a message with its sender's rank, and passes a profiler's handle.
    pub fn isend(&self, load: Load, message: usize) -> Result<Option<Request>> {
        let start = source(message);
        let region = self.buffers(load.place)[0].region(start..start + load.size);
        Ok(self.sender.isend(region.tagged(self.ranks[0] as i32))?)
    }

    pub fn irecv(&self, load: Load, message: usize) -> Result<Option<Request>> {
        let start = self.slot(message);
        let offered = load.size.max(1).next_multiple_of(STEP_BYTES);
        let region = self.buffers(load.place)[1].region(start..start + offered);
        Ok(self.receiver.irecv(&[region.tagged(self.ranks[0] as i32)])?)
    }

    /// Flushes a message that has arrived, if the plugin asks for that.
    pub fn iflush(&self, load: Load, message: usize) -> Result<Option<Request>> {
        if load.place == Place::Host || !self.needs_flush {
            return Ok(None);
        }
        let start = self.slot(message);
        let region = self.buffers(load.place)[1].region(start..start + load.size);
        Ok(self.receiver.iflush(&[region])?)
    }

    pub fn check(&self, load: Load, message: usize) -> Result<()> {
        let sent = &self.noise[source(message)..];
        load.compare(self.buffers(load.place)[1].memory(), self.slot(message), sent)
    }

    fn buffers(&self, place: Place) -> &[Registration; 2] {
        let found = self.buffers.iter().find(|(candidate, _)| *candidate == place);
        &found.expect("every place of the job is registered").1
    }

    fn slot(&self, message: usize) -> usize {
        self.room.start + message * self.slot_bytes % self.room.len()
    }
}

/// Where in the noise a message starts.
pub fn source(message: usize) -> usize {
    message % STARTS * PAGE_BYTES
}

impl Load {
    /// Whether the `test` that returned these `sizes` found the message done. A wrong size is an
    /// error.
    pub fn is_done(self, sizes: Option<weft_host::Sizes>) -> Result<bool> {
        let (Some(sizes), size) = (sizes, self.size) else { return Ok(false) };
        ensure!(sizes[0] == size, "the plugin reported {} bytes of {size}", sizes[0]);
        Ok(true)
    }

    /// Fails unless the message at `start` of `memory` equals the start of `sent`.
    pub fn compare(self, memory: &dyn Memory, start: usize, sent: &[u8]) -> Result<()> {
        let size = self.size;
        let parts = match self.check {
            Check::Edges if size > 2 * EDGE_BYTES => [0..EDGE_BYTES, size - EDGE_BYTES..size],
            _ => [0..size, size..size],
        };
        for part in parts.into_iter().filter(|part| !part.is_empty()) {
            let mut found = vec![0; part.len()];
            memory.read(start + part.start, &mut found);
            ensure!(found == sent[part], "a message of {} arrived wrong", Size(size));
        }
        Ok(())
    }
}
