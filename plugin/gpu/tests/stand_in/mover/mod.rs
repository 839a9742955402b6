//! The GIN progress thread.

mod batching;
mod failure;
mod gdrcopy;
mod lifetime;
mod loopback;
mod order;
mod pinning;

use std::time::{Duration, Instant};
use std::{slice, thread};

use weft_gpu::{Driver, Job, Mover, MoverOptions, Pinned};
use weft_test_gpu::{Buffer, Context, StandIn, on_log};

use crate::Rig;

impl Rig {
    /// One whose driver logs every call.
    fn traced() -> Self {
        let rig = Self::new(&[]);
        Self { driver: Driver::load(Some(rig.stand_in.path()), true).unwrap(), ..rig }
    }

    fn mover(&self) -> Mover {
        self.start(MoverOptions::default())
    }

    fn start(&self, options: MoverOptions) -> Mover {
        Mover::start(&self.capture(&self.gpu), options).unwrap()
    }

    fn mover_with(&self, gdrcopy: Option<&StandIn>) -> Mover {
        let path = gdrcopy.map(|gdrcopy| gdrcopy.path().into());
        self.start(MoverOptions { gdrcopy: path, ..Default::default() })
    }

    /// Runs `work` while the mover is stuck in a wait for the GPU, on a job of this function's.
    fn while_stalled<T>(&self, mover: &Mover, work: impl FnOnce() -> T) -> (T, (Pinned, Buffer)) {
        let (host, device) = (mover.pin(1).unwrap(), self.gpu.alloc(1).unwrap());
        let waits = self.stand_in.count("cuStreamSynchronize");
        self.stand_in.set("FAKE_CUDA_STALLED", "1");
        submit(mover, [upload(&host, 0, &device, 0, 1)]);
        until(|| self.stand_in.count("cuStreamSynchronize") > waits);
        let release = Release(&self.stand_in);
        let result = work();
        drop(release);
        (result, (host, device))
    }

    /// Runs jobs that are all queued before the mover looks. Returns the calls that they took.
    fn run_together(&self, mover: &Mover, jobs: impl IntoIterator<Item = Job>) -> Calls {
        let ((before, last), _in_use) =
            self.while_stalled(mover, || (self.calls(), submit(mover, jobs)));
        finish(mover, last).unwrap();
        let after = self.calls();
        let [uploads, downloads, stores, waits] = std::array::from_fn(|i| after[i] - before[i]);
        Calls { uploads, downloads, stores, waits }
    }

    fn calls(&self) -> [u64; 4] {
        ["cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuStreamWriteValue64", "cuStreamSynchronize"]
            .map(|call| self.stand_in.count(call))
    }
}

/// Ends a stall, also when a test fails, so that its mover can be joined.
struct Release<'a>(&'a StandIn);

impl Drop for Release<'_> {
    fn drop(&mut self) {
        self.0.set("FAKE_CUDA_STALLED", "0");
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
struct Calls {
    uploads: u64,
    downloads: u64,
    stores: u64,
    waits: u64,
}

fn upload(host: &Pinned, from: usize, device: &Buffer, to: usize, len: usize) -> Job {
    let (from, to) = (host.address() + from as u64, device.address() + to as u64);
    Job::Upload { from, to, len: len as u32 }
}

fn download(device: &Buffer, from: usize, host: &Pinned, to: usize, len: usize) -> Job {
    let (from, to) = (device.address() + from as u64, host.address() + to as u64);
    Job::Download { from, to, len: len as u32 }
}

fn add(device: &Buffer, offset: usize, value: u64) -> Job {
    add_from(0, device, offset, value)
}

fn add_from(sender: usize, device: &Buffer, offset: usize, value: u64) -> Job {
    Job::Add { address: device.address() + offset as u64, value, sender: sender as u32 }
}

/// Returns the last ticket.
fn submit(mover: &Mover, jobs: impl IntoIterator<Item = Job>) -> u64 {
    // SAFETY: each test keeps its memory until the jobs are over, and the stand-in's copies keep
    // GPU memory alive by themselves.
    jobs.into_iter().map(|job| unsafe { mover.submit(job) }).last().unwrap()
}

fn finish(mover: &Mover, ticket: u64) -> weft_gpu::Result<()> {
    until(|| !mover.completed().is_ok_and(|completed| completed < ticket));
    mover.completed().map(drop)
}

fn run(mover: &Mover, jobs: impl IntoIterator<Item = Job>) -> weft_gpu::Result<()> {
    finish(mover, submit(mover, jobs))
}

fn until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting");
        thread::yield_now();
    }
}

fn word(device: &Buffer, offset: usize) -> u64 {
    u64::from_ne_bytes(device.read(offset, 8).unwrap().try_into().unwrap())
}

fn bytes(host: &mut Pinned) -> &mut [u8] {
    // SAFETY: the memory is that long, and the tests look at it only between jobs.
    unsafe { slice::from_raw_parts_mut(host.address() as *mut u8, host.size()) }
}

/// Pinned memory, full of a pattern whose period is no power of two.
fn patterned(mover: &Mover, len: usize) -> Pinned {
    let mut host = mover.pin(len).unwrap();
    bytes(&mut host).iter_mut().zip((1..=251).cycle()).for_each(|(byte, value)| *byte = value);
    host
}
