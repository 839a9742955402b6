//! Checks of the GIN progress thread. It uses GDRCopy where that is installed.

use std::time::{Duration, Instant};
use std::{slice, thread};

use anyhow::{Context as _, Result, ensure};
use weft_gpu::{Job, Memory, Mover, MoverOptions, Pinned};
use weft_test_gpu::{Buffer, Context};

use crate::Rig;
use crate::kernel::Kernel;

const ROUNDS: usize = 2000;
/// The bytes of each round's put. It does not divide a segment, so that some puts span two.
const PUT: usize = 24_000;
const PIECE: usize = 8 << 10;
/// The signal and the kernel's verdict come first, in place of the first words of the first put.
const HEADER: usize = 16;
const SIZE: usize = 8 + ROUNDS * PUT;

pub fn feeds_allocation(rig: &Rig) -> Result<String> {
    feed(rig, &rig.gpu.alloc(SIZE)?)
}

pub fn feeds_segments(rig: &Rig) -> Result<String> {
    feed(rig, &rig.gpu.alloc_segments(SIZE.div_ceil(weft_test_gpu::SEGMENT))?)
}

/// Lives a mover's whole life while the kernel spins. A second mover sends the last signal.
fn feed(rig: &Rig, device: &Buffer) -> Result<String> {
    let kernel = Kernel::launch(rig, device, ROUNDS, PUT)?;
    let (address, signal) =
        (device.address(), Job::Add { address: device.address(), value: 1, sender: 0 });
    let mover = start(rig, &rig.gpu, 1024)?;
    let (mut out, mut back) = (mover.pin(SIZE)?, mover.pin(SIZE)?);
    for (index, word) in bytes(&mut out)[8..SIZE].as_chunks_mut().0.iter_mut().enumerate() {
        *word = (1 + (index * 8 / PUT) as u64).to_ne_bytes();
    }
    bytes(&mut back).fill(0);

    let began = Instant::now();
    for round in 1..=ROUNDS {
        let end = 8 + round * PUT;
        let pieces = ((end - PUT).max(HEADER)..end).step_by(PIECE).map(|at| {
            let (from, to) = (out.address() + at as u64, address + at as u64);
            Job::Upload { from, to, len: PIECE.min(end - at) as u32 }
        });
        run(&mover, pieces.chain((round < ROUNDS).then_some(signal)))?;
    }
    let each = began.elapsed() / ROUNDS as u32;
    run(&mover, [Job::Download { from: address, to: back.address(), len: SIZE as u32 }])?;
    ensure!(bytes(&mut back)[HEADER..SIZE] == bytes(&mut out)[HEADER..SIZE], "wrong data");
    let by_gdrcopy = mover.signals_by_gdrcopy();
    mover.forget(address..address + SIZE as u64).wait();
    drop((mover, out, back));

    let second = start(rig, &rig.gpu, 1)?;
    kernel.still_running().context("the kernel had to give up first")?;
    run(&second, [signal])?;
    kernel.join()?;
    let [signals, right] = [word(device, 0)?, word(device, 8)?];
    ensure!([signals, right] == [ROUNDS as u64; 2], "{signals} signals, {right} with their data");
    Ok(format!("{ROUNDS} puts of {PUT} bytes with a signal, {each:.1?} each, GDRCopy {by_gdrcopy}"))
}

/// Shows that the driver tells whether a block is still pinned, which the pool relies on.
pub fn pool(rig: &Rig) -> Result<String> {
    const LEN: usize = 5 << 20;
    let pin = |context: &Context| anyhow::Ok(start(rig, context, 1)?.pin(LEN)?);
    let pinned = |address| rig.driver.classify(address, LEN) == Ok(Memory::Host { pinned: true });
    let first = pin(&rig.gpu)?.address();
    let held = pin(&rig.gpu)?;
    ensure!(held.address() == first && pinned(first), "a spare block was not reused");

    let short_lived = rig.cuda.create_context(0)?;
    let mover = start(rig, &short_lived, 1)?;
    let mut orphan = mover.pin(LEN)?;
    ensure!(pinned(orphan.address()), "another context's block does not show as pinned");
    drop(short_lived);
    ensure!(!pinned(orphan.address()), "a block still shows as pinned after its context");
    bytes(&mut orphan).fill(1);
    drop((mover, orphan));
    ensure!(pinned(pin(&rig.gpu)?.address()), "a block was not pinned again");
    Ok("and a mover is dropped after its context".into())
}

/// A benchmark: it fails only if an add is lost.
pub fn signal_rate(rig: &Rig) -> Result<String> {
    let mut results = Vec::new();
    for words in [1, 64] {
        let (single, batched) = (rate(rig, 1, words, 1 << 10)?, rate(rig, 1024, words, 1 << 16)?);
        let ratio = batched / single;
        results.push(format!(
            "{words} word(s): {single:.0}/s singly, {batched:.0}/s batched, {ratio:.0}x"
        ));
    }
    Ok(results.join("; "))
}

fn rate(rig: &Rig, batch: usize, words: u64, signals: u64) -> Result<f64> {
    let device = rig.gpu.alloc(words as usize * 8)?;
    device.write(0, &vec![0; device.size()])?;
    let (mover, began) = (start(rig, &rig.gpu, batch)?, Instant::now());
    let add =
        |index| Job::Add { address: device.address() + index % words * 8, value: 1, sender: 0 };
    run(&mover, (0..signals).map(add))?;
    let rate = signals as f64 / began.elapsed().as_secs_f64();
    for offset in (0..device.size()).step_by(8) {
        let sum = word(&device, offset)?;
        ensure!(sum == signals / words, "{} adds made {sum}", signals / words);
    }
    Ok(rate)
}

/// Captures `context` as the plugin would, and starts a mover with the thread's own current again.
fn start(rig: &Rig, context: &Context, batch: usize) -> Result<Mover> {
    let had_context = rig.driver.current_context()?.is_some();
    context.make_current()?;
    let captured = rig.quiet.current_context()?.context("no current context")?;
    if had_context { rig.gpu.make_current() } else { rig.cuda.clear_current() }?;
    let gdrcopy = (!rig.stand_in).then(|| gdrcopy_sys::Api::SONAME.into());
    Ok(Mover::start(&captured, MoverOptions { batch, gdrcopy, warns_of_hangs: false })?)
}

fn run(mover: &Mover, jobs: impl IntoIterator<Item = Job>) -> Result<()> {
    // SAFETY: the caller's memory outlives this function, which returns only when the jobs are over.
    let last = jobs.into_iter().map(|job| unsafe { mover.submit(job) }).last().unwrap_or(0);
    let began = Instant::now();
    while mover.completed()? < last && began.elapsed() < Duration::from_secs(20) {
        thread::yield_now();
    }
    let completed = mover.completed()?;
    if completed < last {
        mover.forget(0..u64::MAX).wait();
    }
    ensure!(completed == last, "job {} of {last} was still not done after 20 s", completed + 1);
    Ok(())
}

fn word(device: &Buffer, offset: usize) -> Result<u64> {
    Ok(u64::from_ne_bytes(device.read(offset, 8)?.as_slice().try_into()?))
}

fn bytes(host: &mut Pinned) -> &mut [u8] {
    // SAFETY: the memory is that long, and is looked at only between jobs.
    unsafe { slice::from_raw_parts_mut(host.address() as *mut u8, host.size()) }
}
