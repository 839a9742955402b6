//! Moves checked messages between two communicators of one process, on each device.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use serde::{Deserialize, Serialize};
use weft_host::{
    Comm, Context, Handle, HostMemory, Memory, MemoryKind, Pattern, RecvComm, Registration,
    Request, SendComm,
};
use weft_settings::Settings;

use super::Probe;
use super::network::{Target, take_log};
use crate::cuda::{Gpu, GpuMemory};
use crate::ranks::spin;

/// The first size travels in a packet. The second is by default striped over up to eight rails.
const SIZES: [usize; 2] = [8, 1 << 20];

/// The sizes that each end sends in one round of the exchange. Small and large ones are mixed,
/// since some faults show only when packets and writes use a rail's receives at the same time.
const ROUND: [usize; 12] =
    [8, 64, 512, 4096, 16 << 10, 16 << 10, 16 << 10, 64 << 10, 1024, 128, 16, 8];
/// This many rounds use each of a rail's receives several times.
const ROUNDS: usize = 64;

#[derive(Default, Serialize, Deserialize)]
pub struct Loopback {
    /// How many devices carried host memory intact, and how many GPU memory too.
    pub on_host: usize,
    pub on_gpu: usize,
    pub bytes: usize,
    /// Each failure and its device. A failure has no device if it came before the first was tried.
    pub failures: Vec<(Option<String>, String)>,
    /// The plugin's warnings about devices that passed nevertheless.
    pub warnings: Vec<String>,
}

pub(super) fn run(
    probe: &mut Probe<Loopback>,
    target: &Target,
    gpus: &[Option<u32>],
    patience: Duration,
    settings: &Settings,
) -> Result<()> {
    probe.step("in its init")?;
    let _ = Gpu::open_as_configured(0, settings);
    let start = || {
        let plugin = target.load()?;
        let ends = [plugin.init(1)?, plugin.init(2)?];
        anyhow::Ok((ends[0].devices()?, ends))
    };
    let (devices, ends) = match start() {
        Ok(started) => started,
        Err(error) => {
            probe.found.failures.push((None, with_cause(&error)));
            return Ok(());
        }
    };
    // The network probe has already reported what `init` logs.
    take_log();

    for device in 0..devices {
        let name = ends[0].properties(device)?.name.unwrap_or_default();
        let gpu = gpus.get(device as usize).copied().flatten();
        match try_device(probe, &ends, (device, &name), gpu, patience, settings) {
            Ok(()) => probe.found.warnings.extend(take_log().0),
            Err(error) => probe.found.failures.push((Some(name), with_cause(&error))),
        }
    }
    probe.step("closing")
}

/// Gives the reason for `error` from the plugin's log, since a failed call returns only a code.
fn with_cause(error: &anyhow::Error) -> String {
    let cause = take_log().0.into_iter().next();
    cause.unwrap_or_else(|| format!("{error:#}"))
}

fn try_device(
    probe: &mut Probe<Loopback>,
    ends: &[Context; 2],
    (device, name): (c_int, &str),
    gpu: Option<u32>,
    patience: Duration,
    settings: &Settings,
) -> Result<()> {
    let size = SIZES[SIZES.len() - 1];
    probe.step(format!("allocating memory for {name}"))?;
    let on_host = || anyhow::Ok(Arc::new(HostMemory::new(size)?) as Arc<dyn Memory>);
    let mut buffers = vec![[on_host()?, on_host()?]];
    if let Some(gpu) = gpu {
        let on_gpu = || {
            anyhow::Ok(Arc::new(GpuMemory::new(Gpu::open_as_configured(gpu, settings)?, size)?) as _)
        };
        let on_gpu = || on_gpu().with_context(|| format!("cannot use GPU {gpu}"));
        buffers.push([on_gpu()?, on_gpu()?]);
    }

    probe.step(format!("connecting on {name}"))?;
    let comms = connect([&ends[0], &ends[1]], device, patience).context("connecting")?;
    let back = connect([&ends[1], &ends[0]], device, patience).context("connecting")?;
    for memory in buffers {
        let (kind, count): (_, fn(&mut Loopback) -> &mut usize) = match memory[0].kind() {
            MemoryKind::Host => ("host", |found| &mut found.on_host),
            MemoryKind::Cuda => ("GPU", |found| &mut found.on_gpu),
        };
        for size in SIZES {
            let step = format!("moving {size} bytes of {kind} memory");
            probe.step(format!("{step} on {name}"))?;
            transfer(&comms, &memory, size, patience).context(step)?;
            probe.found.bytes += size;
        }
        if memory[0].kind() == MemoryKind::Host {
            let step = "exchanging messages both ways at once";
            let streams = [Stream::new(&comms)?, Stream::new(&back)?];
            for round in 0..ROUNDS {
                probe.step(format!("{step} on {name}"))?;
                probe.found.bytes += exchange(&streams, round, patience).context(step)?;
            }
        }
        *count(&mut probe.found) += 1;
    }
    Ok(())
}

/// Polls until there is a value, for at most `patience`.
fn until<T>(patience: Duration, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    spin(|| {
        let value = poll()?;
        ensure!(value.is_some() || start.elapsed() < patience, "no progress for {patience:?}");
        Ok(value)
    })
}

/// Calls `attempt` unless `slot` is filled, and says whether it now is.
fn fill<T>(
    slot: &mut Option<T>,
    attempt: impl FnOnce() -> weft_host::Result<Option<T>>,
) -> Result<bool> {
    if slot.is_none() {
        *slot = attempt()?;
    }
    Ok(slot.is_some())
}

fn connect(ends: [&Context; 2], device: c_int, patience: Duration) -> Result<(SendComm, RecvComm)> {
    let (listener, handle) = ends[1].listen(device)?;
    let (mut handle, mut sender, mut receiver) = (Handle::from(handle.bytes()), None, None);
    until(patience, || {
        let both = fill(&mut sender, || ends[0].connect(device, &mut handle))?
            & fill(&mut receiver, || listener.accept())?;
        Ok(if both { sender.take().zip(receiver.take()) } else { None })
    })
}

fn transfer(
    (sender, receiver): &(SendComm, RecvComm),
    [from, to]: &[Arc<dyn Memory>; 2],
    size: usize,
    patience: Duration,
) -> Result<()> {
    let pattern = Pattern::Seeded(size as u64);
    pattern.fill(&**from, 0..size);
    Pattern::Blank.fill(&**to, 0..size);
    let (source, sink) =
        (sender.register(from, 0..from.size())?, receiver.register(to, 0..to.size())?);

    let (mut send, mut receive, mut sent, mut received) = (None, None, None, None);
    let sizes = until(patience, || {
        fill(&mut receive, || receiver.irecv(&[sink.region(0..size)]))?;
        fill(&mut send, || sender.isend(source.region(0..size)))?;
        let both = fill(&mut sent, || send.as_mut().map_or(Ok(None), |it| sender.test(it)))?
            & fill(&mut received, || receive.as_mut().map_or(Ok(None), |it| receiver.test(it)))?;
        Ok(if both { received.take() } else { None })
    })?;
    ensure!(sizes[0] == size, "the plugin reported {} bytes", sizes[0]);
    if to.kind() == MemoryKind::Cuda
        && let Some(mut flush) = receiver.iflush(&[sink.region(0..size)])?
    {
        until(patience, || Ok(receiver.test(&mut flush)?))?;
    }
    pattern.check(&**to, 0..size).context("they arrived wrong")
}

/// One direction of the exchange, with host memory for a round at each end.
struct Stream<'a> {
    comms: &'a (SendComm, RecvComm),
    source: Registration,
    sink: Registration,
}

impl<'a> Stream<'a> {
    fn new(comms: &'a (SendComm, RecvComm)) -> Result<Self> {
        let size = ROUND.iter().sum();
        let memory = || anyhow::Ok(Arc::new(HostMemory::new(size)?) as Arc<dyn Memory>);
        let source = comms.0.register(&memory()?, 0..size)?;
        Ok(Self { comms, source, sink: comms.1.register(&memory()?, 0..size)? })
    }
}

/// Where message `index` of a round lies.
fn place(index: usize) -> Range<usize> {
    let start = ROUND[..index].iter().sum();
    start..start + ROUND[index]
}

/// The requests of one comm in a round, which are posted and finished in order.
#[derive(Default)]
struct Requests {
    posted: Vec<Request>,
    finished: usize,
}

impl Requests {
    /// Tries to post the next request, and says whether there was one and it was taken.
    fn post(
        &mut self,
        post: impl FnOnce(Range<usize>) -> weft_host::Result<Option<Request>>,
    ) -> Result<bool> {
        let next = self.posted.len();
        if next < ROUND.len() {
            self.posted.extend(post(place(next))?);
        }
        Ok(self.posted.len() > next)
    }

    /// Says whether the whole round has finished.
    fn test(&mut self, comm: &Comm) -> Result<bool> {
        while let Some(request) = self.posted.get_mut(self.finished)
            && let Some(sizes) = comm.test(request)?
        {
            ensure!(sizes[0] == ROUND[self.finished], "the plugin reported {} bytes", sizes[0]);
            self.finished += 1;
        }
        Ok(self.finished == ROUND.len())
    }
}

/// Moves a round each way at once, and gives the bytes that it has checked.
fn exchange(streams: &[Stream<'_>; 2], round: usize, patience: Duration) -> Result<usize> {
    let all = 0..ROUND.iter().sum();
    let pattern = |way| Pattern::Seeded((2 * round + way) as u64);
    for (way, stream) in streams.iter().enumerate() {
        pattern(way).fill(stream.source.memory(), all.clone());
        Pattern::Blank.fill(stream.sink.memory(), all.clone());
    }
    let mut requests: [[Requests; 2]; 2] = Default::default();
    until(patience, || {
        // Sends are posted first, so that the small ones, which need no grant, leave as packets.
        for (Stream { comms, source, .. }, [sends, _]) in streams.iter().zip(&mut requests) {
            while sends.post(|range| comms.0.isend(source.region(range)))? {}
        }
        let mut is_done = true;
        for (Stream { comms, sink, .. }, [sends, receives]) in streams.iter().zip(&mut requests) {
            // Testing after each receive makes its grant leave in a packet of its own.
            while receives.post(|range| comms.1.irecv(&[sink.region(range)]))? {
                receives.test(&comms.1)?;
            }
            is_done &= sends.test(&comms.0)? & receives.test(&comms.1)?;
        }
        Ok(is_done.then_some(()))
    })?;
    for (way, stream) in streams.iter().enumerate() {
        pattern(way).check(stream.sink.memory(), all.clone()).context("they arrived wrong")?;
    }
    Ok(streams.len() * all.len())
}
