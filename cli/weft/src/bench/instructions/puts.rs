//! One GIN put with a signal at a time, between two ranks in lock step.
//!
//! The signal is a word of host memory. The plugin would update a word on a GPU from a thread of
//! its own, whose count would differ from run to run.

use std::sync::Arc;
use std::{mem, thread};

use anyhow::{Result, anyhow, ensure};
use weft_host::gin::{Listener, Plugin, Proxy, Signal, Transfer, Version, Window};
use weft_host::{Handle, HostMemory, Memory};

use super::job::{Job, Tally};
use super::scene::{Length, Scene};
use super::single::{ROUND_EVENTS, WARM_UP_EVENTS};
use crate::bench::pipes::{Load, Memories, source, threads};
use crate::bench::plan::Place;
use crate::bench::simulator::{settle, stop_clock};
use crate::cuda::Gpu;

/// A put that takes more turns than this waits for something that will not come.
const MOST_TURNS: usize = 10_000;

pub struct Puts {
    origin: &'static mut Rank,
    target: &'static mut Rank,
    noise: &'static [u8],
    posted: usize,
}

struct Rank {
    proxy: Proxy,
    windows: Vec<(Place, Window)>,
    signal: Window,
}

impl Rank {
    /// Connects and registers. It waits for the other rank to do the same.
    fn join(
        listener: Listener,
        handles: &[[u8; Handle::BYTES]],
        index: usize,
        memories: &Memories,
    ) -> Result<&'static mut Self> {
        if memories.iter().any(|(place, _)| *place == Place::Gpu) {
            Gpu::open(0)?;
        }
        let comm = listener.connect(handles, index)?;
        let proxy = Proxy::new(&comm, 1)?;
        let windows = memories.iter().map(|(place, memory)| Ok((*place, comm.register(memory)?)));
        let windows = windows.collect::<Result<_>>()?;
        let word: Arc<dyn Memory> = Arc::new(HostMemory::new(size_of::<u64>())?);
        // It is never closed, since the plugin's threads will be held.
        Ok(Box::leak(Box::new(Self { proxy, windows, signal: comm.register_signals(&word)? })))
    }
}

fn window(windows: &[(Place, Window)], place: Place) -> &Window {
    let found = windows.iter().find(|(candidate, _)| *candidate == place);
    &found.expect("every place of the job is registered").1
}

impl Puts {
    pub fn connect(job: &Job) -> Result<Self> {
        let (setup, version) = (&job.setup, Version::Rma15);
        let [(noise, ours), (_, theirs)] = [setup.allocate(1)?, setup.allocate(1)?];
        // SAFETY: the user asked for this library to be run as a plugin.
        let gin = unsafe { Plugin::load(&setup.plugin, version) }?;
        // SAFETY: it is the same library.
        let net = unsafe { weft_host::Plugin::load(&setup.plugin, version.properties_layout()) }?;
        // As in NCCL, the net table is set up first.
        mem::forget(net.init(1)?);
        let listen = |index: i32| -> Result<_> {
            let context = gin.init(index as u64 + 1)?;
            let device = (i32::from(setup.device) + index) % context.devices()?.max(1);
            context.properties(device)?;
            Ok(context.listen(device)?)
        };
        let [(near, near_handle), (far, far_handle)] = [listen(0)?, listen(1)?];
        let handles = [near_handle, far_handle];
        let other = thread::spawn(move || Rank::join(far, &handles, 1, &theirs));
        let origin = Rank::join(near, &handles, 0, &ours)?;
        let target = other.join().map_err(|_| anyhow!("a rank's thread has panicked"))??;
        threads::hold_others()?;
        stop_clock();
        Ok(Self { origin, target, noise, posted: 0 })
    }

    /// In a turn, NCCL's proxy tests its requests, posts what is new, and calls progress. The test
    /// that finds this put done is the start of the turn that posts the next.
    fn put(&mut self, load: Load, tally: &mut Tally) -> Result<()> {
        let Rank { proxy, windows, signal } = self.origin;
        let (ours, from, to) = (window(windows, load.place), source(self.posted), self.noise.len());
        let put = Transfer::new(ours.at(from), 1, ours.at(to), load.size);
        proxy.put_signal(0, put, Signal::inc(signal.at(0)))?;
        tally.calls.iput_signal += 1.0;
        self.posted += 1;
        for turn in 0.. {
            ensure!(turn < MOST_TURNS, "a put does not end without the plugin's own threads");
            for proxy in [&*proxy, &self.target.proxy] {
                proxy.progress()?;
                tally.calls.progress += 1.0;
                settle();
            }
            if proxy.outstanding() > 0 {
                proxy.test()?;
                tally.count(|calls| &mut calls.test, proxy.outstanding() == 0);
            }
            if proxy.outstanding() == 0 && self.target.signal.memory().word(0) == self.posted as u64
            {
                break;
            }
        }
        load.compare(&**window(&self.target.windows, load.place).memory(), to, &self.noise[from..])
    }
}

impl Scene for Puts {
    fn run(&mut self, load: Load, length: Length) -> Result<Tally> {
        let events = match length {
            Length::Messages(messages) => messages,
            Length::WarmUp => WARM_UP_EVENTS,
            Length::LeadIn => 1,
            Length::Rounds(rounds) => rounds * ROUND_EVENTS,
        };
        let mut tally = Tally { events, ..Tally::default() };
        settle();
        (0..events).try_for_each(|_| self.put(load, &mut tally))?;
        Ok(tally)
    }
}
