//! A contestant's process: two ranks as threads on one GPU, where their kernels overlap.
//!
//! Each rank has its own copy of NCCL, which takes itself for a separate host, so that all their
//! data crosses the network. One rank's kernel spins until the other's runs, and many CUDA calls
//! wait for the whole GPU. So while a collective runs, barriers keep out every call but its launch
//! and its wait.

use std::sync::{Arc, Barrier, Mutex, OnceLock, mpsc};
use std::time::Instant;
use std::{env, iter, thread};

use anyhow::{Context, Result, anyhow, ensure};

use super::job::{Burst, Job};
use crate::child::Parent;
use crate::cuda::{DeviceArray, Gpu};
use crate::nccl_check::input;
use crate::nccl_check::nccl::{Communicator, Nccl, UniqueId};

/// Every buffer starts at a multiple of this many elements, which is NCCL's fastest case.
const ALIGNMENT: usize = 128;
/// Bursts read their input from this many offsets in turn, so that a result left from an earlier
/// burst is found wrong.
const SHIFTS: usize = 1021;
/// NCCL's search of the topology recurses deeper than Rust's default stack allows.
const STACK_BYTES: usize = 16 << 20;

struct Shared {
    job: Job,
    /// Held by the rank that is loading its NCCL.
    turn: Mutex<()>,
    id: OnceLock<UniqueId>,
    barrier: Barrier,
}

/// Replies once the ranks have connected, then with the microseconds of each burst's collectives.
pub fn run(parent: &mut Parent) -> Result<()> {
    let job = parent.order()?;
    let [answers, failures] = [parent.try_clone()?, parent.try_clone()?];
    let (turn, id, barrier) = (Mutex::new(()), OnceLock::new(), Barrier::new(2));
    let shared = Arc::new(Shared { job, turn, id, barrier });
    let (forward, forwarded) = mpsc::channel();
    let other = Arc::clone(&shared);
    thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
        let result = rank(1, &other, forwarded.iter(), |_| Ok(()));
        result.context("rank 1").or_else(|error| failures.conclude(Err::<(), _>(error)))
    })?;
    let bursts = iter::from_fn(|| parent.order().ok().filter(|&b| forward.send(b).is_ok()));
    rank(0, &shared, bursts, |times| answers.answer(&times)).context("rank 0")
}

fn rank(
    index: usize,
    shared: &Shared,
    bursts: impl Iterator<Item = Burst>,
    reply: impl Fn(Vec<f64>) -> Result<()>,
) -> Result<()> {
    let turn = shared.turn.lock().map_err(|_| anyhow!("the other rank panicked"))?;
    let gpu = Gpu::open(0)?;
    // SAFETY: the variable is already set, so the C library only swaps one pointer.
    unsafe { env::set_var("NCCL_HOSTID", format!("weft-bench-{index}")) };
    let nccl = Nccl::load_apart(&shared.job.nccl[index])?;
    // The copy reads NCCL_HOSTID once, for its first communicator. That communicator is kept,
    // because NCCL unloads a plugin with its last communicator.
    nccl.join(&gpu, nccl.unique_id()?, 0, 1).context("a communicator of one rank")?;
    if index == 0 {
        let id = nccl.unique_id()?;
        shared.id.get_or_init(|| id);
    }
    drop(turn);

    let capacity = shared.job.bursts.iter().map(Burst::elements).max().unwrap_or(1);
    let values: Vec<_> = (0..capacity + SHIFTS * ALIGNMENT).map(|i| input(index, 0, i)).collect();
    let (from, to) = (gpu.allocate(values.len())?, gpu.allocate(capacity)?);
    gpu.upload(&from, &values)?;
    shared.barrier.wait();
    let communicator = nccl.join(&gpu, *shared.id.wait(), index, 2)?;
    let mut rank = Rank { gpu: &gpu, communicator, from, to, values };
    shared.barrier.wait();
    reply(Vec::new())?;

    for (serial, burst) in bursts.enumerate() {
        let shift = serial % SHIFTS * ALIGNMENT;
        shared.barrier.wait();
        let times = rank.time(burst, shift)?;
        shared.barrier.wait();
        rank.check(burst, shift)?;
        shared.barrier.wait();
        reply(times)?;
    }
    Ok(())
}

struct Rank<'a> {
    gpu: &'a Gpu,
    communicator: Communicator<'a>,
    from: DeviceArray,
    to: DeviceArray,
    /// Room for the results on the host.
    values: Vec<u32>,
}

impl Burst {
    fn count(&self) -> usize {
        self.size.0 / size_of::<u32>()
    }

    /// The offset of each collective. Each has its own input and output, so that all can be
    /// checked.
    fn starts(&self) -> impl Iterator<Item = usize> {
        (0..self.elements()).step_by(self.count().next_multiple_of(ALIGNMENT))
    }

    fn elements(&self) -> usize {
        self.collectives * self.count().next_multiple_of(ALIGNMENT)
    }
}

impl Rank<'_> {
    /// Times each collective on the host, from its launch to the end of the wait for it.
    fn time(&self, burst: Burst, shift: usize) -> Result<Vec<f64>> {
        let from = self.from.first(shift + burst.elements());
        let to = self.to.first(burst.elements());
        let at = |base: u64, index: usize| base + (index * size_of::<u32>()) as u64;
        let time_one = |start| {
            let (from, to, clock) = (at(from, shift + start), at(to, start), Instant::now());
            // SAFETY: `first` has checked both arrays, which are never freed.
            unsafe { self.communicator.start_all_reduce(from, to, burst.count()) }?;
            // Polling would contend for the driver with the other rank's launch. After a network
            // error this never returns, and the parent ends the process.
            self.gpu.synchronize()?;
            Ok(clock.elapsed().as_nanos() as f64 / 1e3)
        };
        burst.starts().map(time_one).collect()
    }

    fn check(&mut self, burst: Burst, shift: usize) -> Result<()> {
        let values = &mut self.values[..burst.elements()];
        self.gpu.download(&self.to, values)?;
        let sum = |index: usize| input(0, 0, index).wrapping_add(input(1, 0, index));
        for start in burst.starts() {
            let results = values[start..][..burst.count()].iter().enumerate();
            let wrong = results.filter(|&(i, &value)| value != sum(shift + start + i)).count();
            let (size, count) = (burst.size, burst.count());
            ensure!(wrong == 0, "an all-reduce of {size} gave {wrong} wrong values of {count}");
        }
        Ok(())
    }
}
