//! What each of the two processes does. Rank 0 does the timing.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use weft_host::gin::{CollComm, Context, Plugin};
use weft_host::{HostMemory, Memory, log};

use super::job::{Job, WORDS};
use super::link::{Flood, GinLink};
use crate::bench::burst::{Burst, micros};
use crate::bench::contestant::{Buffers, Contestant};
use crate::bench::link::PluginLink;
use crate::bench::plan::Test;
use crate::bench::statistics::Rounds;
use crate::cuda::{Gpu, GpuMemory};
use crate::ranks::Rank;

/// One GPU page, so that the signals have an allocation to themselves.
const SIGNAL_WINDOW_BYTES: usize = 2 << 20;
/// NCCL leaves this many requests outstanding on a context, times `maxRecvs`.
const REQUESTS: usize = 32;

/// What a rank has measured. Only rank 0 has times.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub device_name: String,
    pub log: Vec<String>,
    /// For each test, GIN's times and then the net table's.
    pub times: Vec<[Rounds; 2]>,
    /// For each of [`WORDS`], the time per signal.
    pub signals: [Rounds; WORDS.len()],
}

pub fn run(rank: &mut Rank, job: &Job) -> Result<Outcome> {
    log::echo();
    // As in NCCL, the GPU's context is current before the plugin is set up.
    let signals: Arc<dyn Memory> = match job.gpus {
        Some(gpus) => Arc::new(GpuMemory::new(Gpu::open(rank.index % gpus)?, SIGNAL_WINDOW_BYTES)?),
        None => Arc::new(HostMemory::new(SIGNAL_WINDOW_BYTES)?),
    };
    signals.write(0, &vec![0; SIGNAL_WINDOW_BYTES]);

    let version = job.table.to_string().parse().map_err(|e| anyhow!("{e}"))?;
    // SAFETY: the user asked for this library to be run as a plugin.
    let gin = unsafe { Plugin::load(&job.plugin, version) }?;
    // SAFETY: it is the same library.
    let net = unsafe { weft_host::Plugin::load(&job.plugin, version.properties_layout()) }?;
    let (net, gin) = (net.init(1)?, gin.init(1)?);
    net.devices().and(gin.devices())?;
    let properties = gin.properties(job.device.into())?;
    let comm = connect(rank, &gin, job.device.into())?;
    rank.parent.progress()?;

    let buffers = Buffers::new(&job.tests)?;
    let mut puts = GinLink::new(&comm, &buffers)?;
    let mut sends = PluginLink::connect(&net, job.device.into(), &rank.peer, &buffers)?;
    let times = race(rank, &job.tests, job.rounds, &buffers, [&mut puts, &mut sends])?;
    puts.close()?;
    sends.close()?;

    let depth = REQUESTS * usize::try_from(properties.max_recvs)?.max(1);
    let words = WORDS.into_iter().fold(0, usize::max);
    let mut flood = Flood::new(&comm, &signals, words, job.contexts, depth)?;
    let signals = time_floods(rank, job, &mut flood)?;
    flood.close()?;
    comm.close()?;
    gin.finalize().and(net.finalize())?;
    let log = log::take().into_iter().map(|line| line.text).collect();
    Ok(Outcome { device_name: properties.name.unwrap_or_default(), log, times, signals })
}

fn connect(rank: &Rank, context: &Context, device: i32) -> Result<CollComm> {
    let (listener, handle) = context.listen(device)?;
    rank.peer.send(&handle)?;
    let mut handles = [handle; 2];
    handles[1 - rank.index] = rank.peer.receive_array()?;
    Ok(listener.connect(&handles, rank.index)?)
}

/// Runs every round. The contestants take turns to go first.
fn race(
    rank: &mut Rank,
    tests: &[Test],
    rounds: u16,
    buffers: &Buffers,
    contestants: [&mut dyn Contestant; 2],
) -> Result<Vec<[Rounds; 2]>> {
    let mut times = vec![<[Rounds; 2]>::default(); tests.len()];
    let mut serial = 0;
    for round in 0..=usize::from(rounds) {
        for (test, times) in tests.iter().zip(&mut times) {
            for turn in [round % 2, 1 - round % 2] {
                serial += 1;
                let burst = Burst { test, buffers, serial };
                let samples = burst.run(rank, contestants[turn])?;
                if round > 0 {
                    times[turn].push(samples);
                }
                rank.parent.progress()?;
            }
        }
    }
    Ok(times)
}

/// The clock runs from before the first signal is posted until the last one shows.
fn time_floods(rank: &mut Rank, job: &Job, flood: &mut Flood) -> Result<[Rounds; WORDS.len()]> {
    let mut times = WORDS.map(|_| Rounds::new());
    for round in 0..=job.rounds {
        for (words, times) in WORDS.into_iter().zip(&mut times) {
            if rank.index == 0 {
                flood.expect(job.signals, words);
                rank.peer.receive(&mut [0])?;
                let start = Instant::now();
                rank.peer.send(&[0])?;
                flood.receive()?;
                let each = micros(start.elapsed()) / job.signals as f64;
                times.extend((round > 0).then(|| vec![each]));
            } else {
                rank.peer.barrier()?;
                flood.send(job.signals, words)?;
            }
            rank.peer.barrier()?;
            flood.check()?;
            rank.parent.progress()?;
        }
    }
    Ok(times)
}
