//! What runs under callgrind: one thread that drives both ends of a connection in lock step.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use weft_host::{Comm, Handle, HostMemory, Memory, Pattern, Plugin, RecvComm, Registration};
use weft_host::{Request, SendComm, Version, log};

use super::{Calls, Case, Job, Place, callgrind, child};
use crate::bench::simulator::settle;
use crate::cuda::{Gpu, GpuMemory};
use crate::ranks::spin;

/// NCCL receives into a whole pipeline step, however small the message.
const STEP_BYTES: usize = 512 << 10;
/// Enough for pools to have grown, and for every rail to have been used.
const WARM_UP_MESSAGES: usize = 64;
/// How much of each end of a counted message is checked. Under callgrind a copy is slow.
const EDGE_BYTES: usize = 128;

/// Is asked for each case twice: to warm up, and then to count it and reply with its [`Calls`].
pub fn run() -> Result<()> {
    let job: Job = child::request()?;
    log::echo();
    let has_gpu_case = job.cases.iter().any(|case| case.place == Place::Gpu);
    // Like NCCL, it has a context current before the plugin starts.
    let gpu = has_gpu_case.then(|| Gpu::open(0)).transpose()?;
    // SAFETY: the user asked for this library to be run as a plugin.
    let plugin = unsafe { Plugin::load(&job.plugin, Version::V11) }?;
    let mut link = Link::connect(&plugin, &job, gpu)?;
    link.learn_habits()?;
    child::reply(())?;
    for _ in &job.cases {
        link.exercise(child::request()?, WARM_UP_MESSAGES, usize::MAX, || ())?;
        child::reply(())?;
    }

    callgrind::Request::StartInstrumenting.send();
    loop {
        let case = child::request()?;
        link.exercise(case, job.window, EDGE_BYTES, || ())?;
        let calls = link.exercise(case, job.events, EDGE_BYTES, || {
            callgrind::Request::Dump.send();
        })?;
        child::reply(calls)?;
    }
}

struct Link {
    /// The sender's and the receiver's, in each place that is used.
    buffers: Vec<(Place, [Registration; 2])>,
    sender: SendComm,
    receiver: RecvComm,
    needs_flush: bool,
    /// Whether the sender hears of a receive only once that is tested, which NCCL does at once.
    /// Only a plugin that needs this test gets it, and pays for it.
    needs_early_test: bool,
    slot_bytes: usize,
    window: usize,
    /// How many messages there have been, which makes the contents of each its own.
    serial: u64,
}

/// The requests of one end.
#[derive(Default)]
struct Pipeline {
    requests: VecDeque<Request>,
    done: usize,
    /// How many had been posted at the last test.
    posted_at_test: usize,
}

impl Pipeline {
    fn posted(&self) -> usize {
        self.done + self.requests.len()
    }

    /// Like NCCL, it tests only the oldest. Says whether that is done.
    fn test(&mut self, comm: &Comm, size: usize, calls: &mut Calls) -> Result<bool> {
        self.posted_at_test = self.posted();
        let Some(oldest) = self.requests.front_mut() else { return Ok(false) };
        calls.test += 1.0;
        settle();
        let Some(sizes) = comm.test(oldest)? else { return Ok(false) };
        ensure!(sizes[0] == size, "the plugin reported {} bytes of {size}", sizes[0]);
        self.requests.pop_front();
        self.done += 1;
        Ok(true)
    }

    fn expect_nothing(&mut self, comm: &Comm, calls: &mut Calls) -> Result<()> {
        ensure!(!self.test(comm, 0, calls)?, "a receive was done though nothing was sent");
        Ok(())
    }
}

impl Link {
    fn connect(plugin: &Plugin, job: &Job, gpu: Option<Gpu>) -> Result<Self> {
        let (near, far) = (plugin.init(1)?, plugin.init(2)?);
        // Ends that shared a device could share a poll, which those on two hosts cannot.
        let device = i32::from(job.device);
        let other = (device + 1) % far.devices()?.max(1);
        near.properties(device)?;
        let needs_flush = far.properties(other)?.force_flush == Some(1);
        let (listener, handle) = far.listen(other)?;
        let mut handle = Handle::from(handle.bytes());
        let (mut sender, mut receiver) = (None, None);
        let (sender, receiver) = spin(|| {
            if sender.is_none() {
                sender = near.connect(device, &mut handle)?;
            }
            if receiver.is_none() {
                receiver = listener.accept()?;
            }
            let has_both = sender.is_some() && receiver.is_some();
            Ok(has_both.then(|| sender.take().zip(receiver.take())).flatten())
        })?;
        listener.close()?;

        let sizes = job.cases.iter().filter_map(|case| case.size).map(|size| size.0);
        let slot_bytes = sizes.fold(STEP_BYTES, usize::max).next_multiple_of(STEP_BYTES);
        let size = slot_bytes * job.window;
        let host: Arc<dyn Memory> = Arc::new(HostMemory::new(2 * size)?);
        let mut memories = vec![(Place::Host, host)];
        if let Some(gpu) = gpu {
            memories.push((Place::Gpu, Arc::new(GpuMemory::new(gpu, 2 * size)?)));
        }
        let mut buffers = Vec::new();
        for (place, memory) in memories {
            let outgoing = sender.register(&memory, 0..size)?;
            buffers.push((place, [outgoing, receiver.register(&memory, size..2 * size)?]));
        }
        Ok(Self {
            buffers,
            sender,
            receiver,
            needs_flush,
            needs_early_test: false,
            slot_bytes,
            window: job.window,
            serial: 0,
        })
    }

    /// Sees whether a send is refused although its receive is posted, once all else has settled.
    fn learn_habits(&mut self) -> Result<()> {
        let mut send_one = || self.stream(Place::Host, STEP_BYTES, 1, 8, Pipeline::default());
        (0..8).try_for_each(|_| send_one().map(drop))?;
        self.needs_early_test = send_one()?.isend > 1.0;
        Ok(())
    }

    /// Zeroes the counts, does `case` so many times, and calls `stop`.
    fn exercise(&mut self, case: Case, events: usize, edge: usize, stop: fn()) -> Result<Calls> {
        let Some(size) = case.size else { return self.idle(events, stop) };
        callgrind::Request::Zero.send();
        let calls = self.stream(case.place, size.0, events, edge, Pipeline::default());
        stop();
        Ok(calls.with_context(|| format!("moving {case}"))?.per(events))
    }

    /// Tests a receive for which nothing is sent.
    fn idle(&mut self, tests: usize, stop: fn()) -> Result<Calls> {
        let region = self.buffers(Place::Host)[1].region(self.slots(0)[1].clone());
        let request = spin(|| Ok(self.receiver.irecv(&[region])?))?;
        let mut receives = Pipeline { requests: [request].into(), ..Pipeline::default() };
        let mut calls = Calls::default();
        // The first few see to what the receive has sent.
        for count in [WARM_UP_MESSAGES, tests] {
            callgrind::Request::Zero.send();
            calls = Calls::default();
            for _ in 0..count {
                receives.expect_nothing(&self.receiver, &mut calls)?;
            }
        }
        stop();
        self.stream(Place::Host, 8, 1, EDGE_BYTES, receives)?;
        Ok(calls.per(tests))
    }

    /// Each step posts a receive, posts a send, and tests each end once. With a window, a step
    /// works on different messages, as in NCCL's pipeline, where receives are posted well ahead.
    fn stream(
        &mut self,
        place: Place,
        size: usize,
        messages: usize,
        edge: usize,
        mut receives: Pipeline,
    ) -> Result<Calls> {
        let first = self.serial;
        self.serial += messages as u64;
        let [outgoing, incoming] = self.buffers(place);
        let pattern = |index: usize| Pattern::Seeded(first + index as u64);
        let (mut sends, mut filled, mut calls) = (Pipeline::default(), 0, Calls::default());
        spin(|| {
            while receives.posted() < messages && receives.requests.len() < self.window {
                let [_, slot] = self.slots(receives.posted());
                calls.irecv += 1.0;
                settle();
                let Some(request) = self.receiver.irecv(&[incoming.region(slot)])? else { break };
                receives.requests.push_back(request);
            }
            let index = sends.posted();
            let is_unheard = (receives.posted_at_test..receives.posted()).contains(&index);
            if self.needs_early_test && is_unheard && receives.done == index {
                receives.expect_nothing(&self.receiver, &mut calls)?;
            }
            if index < receives.posted() && sends.requests.len() < self.window {
                let start = self.slots(index)[0].start;
                if filled == index {
                    edges(start, size, edge)
                        .for_each(|range| pattern(index).fill(outgoing.memory(), range));
                    filled += 1;
                }
                calls.isend += 1.0;
                settle();
                sends.requests.extend(self.sender.isend(outgoing.region(start..start + size))?);
            }
            // Until its send has been tried, a test of the receive would be idle.
            let index = receives.done;
            if index < filled && receives.test(&self.receiver, size, &mut calls)? {
                let start = self.slots(index)[1].start;
                if place == Place::Gpu && self.needs_flush {
                    self.flush(incoming, start..start + size)?;
                }
                edges(start, size, edge)
                    .try_for_each(|range| pattern(index).check(incoming.memory(), range))
                    .with_context(|| format!("message {index} arrived wrong"))?;
            }
            sends.test(&self.sender, size, &mut calls)?;
            Ok((sends.done.min(receives.done) == messages).then_some(()))
        })?;
        Ok(calls)
    }

    fn flush(&self, incoming: &Registration, range: Range<usize>) -> Result<()> {
        if let Some(mut request) = self.receiver.iflush(&[incoming.region(range)])? {
            spin(|| {
                settle();
                Ok(self.receiver.test(&mut request)?)
            })?;
        }
        Ok(())
    }

    fn buffers(&self, place: Place) -> &[Registration; 2] {
        let found = self.buffers.iter().find(|(candidate, _)| *candidate == place);
        &found.expect("every place of the job is registered").1
    }

    /// The sender's and the receiver's room for message `index`.
    fn slots(&self, index: usize) -> [Range<usize>; 2] {
        [0, self.window].map(|first| {
            let start = (first + index % self.window) * self.slot_bytes;
            start..start + self.slot_bytes
        })
    }
}

/// The first and last `edge` bytes of a message, or all of it if those would meet.
fn edges(start: usize, size: usize, edge: usize) -> impl Iterator<Item = Range<usize>> {
    let end = start + size;
    let ranges = match size / 2 <= edge {
        true => [start..end, end..end],
        false => [start..start + edge, end - edge..end],
    };
    ranges.into_iter()
}
