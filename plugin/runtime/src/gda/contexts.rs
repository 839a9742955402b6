//! The contexts of one device communicator: their queue pairs and counters, and the kernels' view of them.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weft_fabric::gda::{self, CounterPlace, GdaRegion, QueuePairs, SendQueue};
use weft_gpu::{Access, Context, Driver, IoMapping};

use super::heap::{Block, Heap};
use super::image::{self, Described, LINE_BYTES, Name, Place, Row, SLOT_BYTES, Sender, Target};
use super::shape::{Backend, PUT_VALUE, Request, Room, Shape};
use super::team::{Team, out_of_step};
use super::window;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::MemoryKind;
use crate::queue_pairs;

/// The contexts that one call of `createContext` has made. The fields are in the order in which
/// they must be closed, also when the opening fails halfway.
pub struct Contexts {
    mappings: Vec<IoMapping>,
    /// The queue pairs of each rail, or `None` for a rail that has no context.
    rails: Vec<Option<Rail>>,
    /// For each rail, the region of the block that holds the scratch space and then the pools.
    regions: Vec<GdaRegion>,
    /// The block of the scratch space and the pools, and then the block of the kernels' structs.
    blocks: Vec<Arc<Block>>,
    counters: Counters,
    rows: Vec<Row>,
    pub shape: Shape,
}

struct Rail {
    queue_pairs: QueuePairs,
    sink: Name,
}

/// All the counts that the NICs keep, in one block of GPU memory with one DMA-BUF.
pub struct Counters {
    dmabuf: OwnedFd,
    block: Arc<Block>,
}

/// What the other ranks are told of one context.
#[derive(Serialize, Deserialize)]
struct Entrance {
    /// The address of a queue pair on the context's NIC. Only the first context of each rail gives
    /// one.
    address: Vec<u8>,
    scratch: Place,
    sink: Name,
    signals: Vec<Name>,
}

impl Contexts {
    /// Makes the contexts, which take the rails in rotation from `first_rail` on. It returns when
    /// all ranks have called it, and fails on all ranks if it fails on one.
    pub fn create(team: &Team, request: Result<Request>, first_rail: usize) -> Result<Self> {
        let rail_of = |context: usize| (first_rail + context) % team.rails.len();
        let shape =
            request.and_then(Shape::of).and_then(|shape| check_room(team, shape, first_rail));
        let (shape, shapes) = team.agree(shape, |&shape| Ok(shape))?;
        if let Some(rank) = shapes.iter().position(|other| other.contexts != shapes[0].contexts) {
            let [first, other] = [0, rank].map(|rank| shapes[rank].contexts);
            let text = format!("rank 0 asks for {first} contexts, and rank {rank} for {other}");
            return Err(Error::new(ErrorKind::Usage, text));
        }
        let opened = Self::open(team, shape, rail_of);
        let ((mut contexts, _), entrances) =
            team.agree(opened, |(it, signals)| it.entrances(signals))?;
        let described = contexts.describe(team, &entrances);
        // No rank may write before every other rank has an address handle for it.
        team.agree(described, |()| Ok(())).map(|_| contexts)
    }

    /// The address of the array that kernels are given, and its size.
    pub fn structs(&self) -> (u64, usize) {
        let block = self.blocks.last().expect("the structs have been placed");
        (block.address(), block.size())
    }

    pub fn queue_pairs(&self) -> usize {
        self.rows.len() * self.shape.row_len() + self.rails.iter().flatten().count()
    }

    /// How many writes and reads have failed since the last call. Kernels stop waiting for them.
    pub fn release_failed(&mut self) -> u64 {
        self.rails.iter_mut().flatten().map(|rail| rail.queue_pairs.release_failed()).sum()
    }

    /// Takes the GPU's mappings of the NICs' queues. Dropping those waits for running kernels.
    pub fn take_mappings(&mut self) -> Vec<IoMapping> {
        std::mem::take(&mut self.mappings)
    }

    /// Returns a function that says whether all the work that kernels have posted has ended. That
    /// function waits for the CUDA driver, so it borrows nothing and can be called outside a lock.
    pub fn drain(&self) -> impl Fn() -> Result<bool> + use<> {
        /// A NIC's counts wrap at this.
        const WRAP: u64 = 1 << 31;
        let structs = Arc::clone(self.blocks.last().expect("the structs have been placed"));
        let (counters, count) = (Arc::clone(&self.counters.block), self.rows.len());
        move || {
            let (senders, counts) =
                (image::senders(&structs.read()?, structs.address(), count), counters.read()?);
            Ok(senders.iter().all(|it| {
                counts
                    .at::<u64>(it.finished)
                    .is_some_and(|finished| it.submitted.wrapping_sub(finished) % WRAP == 0)
            }))
        }
    }

    /// Opens the queue pairs and counters. Also returns, for each context, the names of the queue
    /// pairs that count its signals.
    fn open(
        team: &Team,
        shape: Shape,
        rail_of: impl Fn(usize) -> usize,
    ) -> Result<(Self, Vec<Vec<Name>>)> {
        let counters =
            Counters::new(&team.heap, &team.gpu.driver, shape.contexts * shape.nic_counters())?;
        let (mappings, regions, blocks, rows) = Default::default();
        let rails = team.rails.iter().map(|_| None).collect();
        let mut contexts = Self { mappings, rails, regions, blocks, counters, rows, shape };
        let signals = (0..shape.contexts).map(|context| contexts.open_row(team, rail_of(context)));
        let signals = signals.collect::<Result<_>>()?;
        contexts.open_sources(team)?;
        Ok((contexts, signals))
    }

    fn open_row(&mut self, team: &Team, rail: usize) -> Result<Vec<Name>> {
        let (nic, shape, counters) = (&team.rails[rail], self.shape, &self.counters);
        let explain = |error| queue_pairs::explain_open_failure(nic.info(), &error);
        let Rail { queue_pairs, .. } = match &mut self.rails[rail] {
            Some(rail) => rail,
            unused => {
                let mut queue_pairs = QueuePairs::new(nic).map_err(explain)?;
                // SAFETY: this queue pair has no counters, so there is no place that must stay
                // valid.
                let sink = unsafe { queue_pairs.open(None, None) }.map_err(explain)?;
                unused.insert(Rail { queue_pairs, sink: (sink.number, sink.key) })
            }
        };
        let first_signal = self.rows.len() * shape.nic_counters();
        let (signal, finished) = (|at| first_signal + at, |at| first_signal + shape.signals + at);
        let (mut senders, mut names) = (Vec::new(), Vec::new());
        for at in 0..shape.row_len() {
            let sender = (at < shape.senders()).then(|| gda::Sender {
                finished: counters.place(finished(at)),
                is_wide: at == PUT_VALUE && shape.backend == Backend::V2,
                depth: shape.queue_depth,
            });
            let arrivals = (at < shape.signals).then(|| counters.place(signal(at)));
            // SAFETY: each counter has a word of its own, and `self` drops those words after its
            // rails.
            let opened = unsafe { queue_pairs.open(sender, arrivals) }.map_err(explain)?;
            names.extend(arrivals.map(|_| (opened.number, opened.key)));
            if let Some(queue) = opened.send_queue {
                // SAFETY: `self` drops its mappings before its rails.
                let queue = unsafe { map(&team.heap.context, queue, &mut self.mappings) }?;
                senders.push(Sender { queue, finished: counters.address(finished(at)) });
            }
        }
        let signals = (0..shape.signals).map(|at| counters.address(signal(at))).collect();
        self.rows.push(Row { rail, senders, signals, pool: 0 });
        Ok(names)
    }

    /// Registers the memory from which empty writes and put-values leave.
    fn open_sources(&mut self, team: &Team) -> Result<()> {
        let slot_bytes = if self.shape.backend == Backend::V1 { SLOT_BYTES } else { 0 };
        let pool_bytes = |row: &Row| (row.senders[PUT_VALUE].queue.entries * slot_bytes) as usize;
        let block = team.heap.take(LINE_BYTES + self.rows.iter().map(pool_bytes).sum::<usize>())?;
        let (range, mut next) =
            ((block.address(), block.size()), block.address() + LINE_BYTES as u64);
        self.blocks.push(block.into());
        for row in &mut self.rows {
            (row.pool, next) = (next, next + pool_bytes(row) as u64);
        }
        // SAFETY: `self` drops its regions before its blocks.
        self.regions = unsafe { window::on_all_rails(team, range, MemoryKind::Gpu, None) }?;
        Ok(())
    }

    fn entrances(&self, signals: &[Vec<Name>]) -> Result<Vec<Entrance>> {
        let entrance = |(index, (row, signals)): (usize, (&Row, &Vec<Name>))| {
            let rail = self.rails[row.rail].as_ref().expect("a row's rail is open");
            let address =
                if index < self.rails.len() { rail.queue_pairs.address()? } else { Vec::new() };
            let scratch =
                Place { address: self.blocks[0].address(), key: self.regions[row.rail].remote_key };
            Ok(Entrance { address, scratch, sink: rail.sink, signals: signals.clone() })
        };
        self.rows.iter().zip(signals).enumerate().map(entrance).collect()
    }

    /// Makes the other ranks' NICs known, and writes the structs. `entrances` has a list for each rank.
    fn describe(&mut self, team: &Team, entrances: &[Vec<Entrance>]) -> Result<()> {
        if let Some(rank) = entrances.iter().position(|list| list.len() != self.rows.len()) {
            return Err(out_of_step(rank));
        }
        let mut handles = vec![Vec::new(); self.rails.len()];
        for (index, row) in self.rows.iter().enumerate().take(self.rails.len()) {
            let rail = self.rails[row.rail].as_mut().expect("a row's rail is open");
            let reach = |(rank, list): (usize, &Vec<Entrance>)| {
                let reached = rail.queue_pairs.reach(&list[index].address);
                reached.map_err(|error| {
                    Error::from(error).at(format_args!("cannot reach rank {rank}"))
                })
            };
            handles[row.rail] = entrances.iter().enumerate().map(reach).collect::<Result<_>>()?;
        }
        let described = self.rows.iter().enumerate().map(|(index, row)| {
            let targets =
                entrances.iter().zip(&handles[row.rail]).map(|(list, &address_handle)| {
                    let Entrance { scratch, sink, ref signals, .. } = list[index];
                    Target { address_handle, scratch, sink, signals }
                });
            Described {
                row,
                local_key: self.regions[row.rail].local_key,
                rank: team.rank,
                targets: targets.collect(),
            }
        });
        let described: Vec<_> = described.collect();
        let structs =
            team.heap.place(|base| image::contexts(base, self.shape.backend, &described))?;
        self.blocks.push(structs.into());
        Ok(())
    }
}

impl Counters {
    /// Makes room for `count` counters, each in a cache line of its own.
    pub fn new(heap: &Heap, driver: &Driver, count: usize) -> Result<Self> {
        let block = heap.take(count * LINE_BYTES)?;
        block.write(&vec![0; block.size()])?;
        let _entered = heap.context.enter()?;
        match driver.prepare(block.address(), block.size(), true)?.access {
            Access::DmaBuf(exported) => Ok(Self { dmabuf: exported.fd, block: block.into() }),
            Access::Address(why) => Err(Error::new(
                ErrorKind::System,
                format_args!("the NIC's counters need a DMA-BUF, but {why}"),
            )),
        }
    }

    pub fn place(&self, index: usize) -> CounterPlace<'_> {
        CounterPlace { dmabuf: self.dmabuf.as_fd(), offset: (index * LINE_BYTES) as u64 }
    }

    fn address(&self, index: usize) -> u64 {
        self.block.address() + self.place(index).offset
    }
}

/// Gives `shape` back if every rail has room for its share of the contexts.
fn check_room(team: &Team, shape: Shape, first_rail: usize) -> Result<Shape> {
    let rails = team.rails.len();
    for turn in 0..rails.min(shape.contexts) {
        let nic = &team.rails[(first_rail + turn) % rails];
        let room = Room {
            nic: nic.info().domain.clone(),
            queue_pairs: queue_pairs::room(&team.network, nic.info()),
            counters: nic.max_counters(),
            has_wide_entries: nic.has_wide_entries(),
        };
        shape.check((shape.contexts - turn).div_ceil(rails), &room)?;
    }
    Ok(shape)
}

/// Maps a `queue` for the GPU, and returns the same queue with the GPU's addresses.
///
/// # Safety
/// The queue's queue pair stays open until the `mappings` have been dropped.
pub unsafe fn map(
    context: &Context,
    queue: SendQueue,
    mappings: &mut Vec<IoMapping>,
) -> Result<SendQueue> {
    let mut map = |start, len| {
        // SAFETY: the pages are the queue pair's, which the caller keeps open.
        let mapping = unsafe { IoMapping::new(context, start, len) }.map_err(|error| {
            let remedy = if error.is_not_permitted() {
                format!("; {MAPPING_REMEDY}")
            } else {
                String::new()
            };
            Error::new(
                ErrorKind::System,
                format_args!("the GPU cannot map the NIC's queue: {error}{remedy}"),
            )
        })?;
        mappings.push(mapping);
        Ok::<_, Error>(mappings[mappings.len() - 1].address())
    };
    let ring = map(queue.ring, (queue.entries * queue.entry_bytes) as usize)?;
    Ok(SendQueue { ring, doorbell: map(queue.doorbell, size_of::<u32>())?, ..queue })
}

pub const MAPPING_REMEDY: &str =
    "load NVIDIA's kernel module with NVreg_RegistryDwords=\"PeerMappingOverride=1;\"";
