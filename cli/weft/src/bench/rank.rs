//! What each of a contestant's two processes does. It connects, and then sleeps between its turns.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use nccl_sys::NCCL_PTR_CUDA;
use serde::{Deserialize, Serialize};
use weft_host::{Context, Plugin, Properties, log};

use super::burst::{Burst, micros};
use super::contestant::{BareSocket, Buffers, Contestant};
use super::crowd::Crowd;
use super::link::PluginLink;
use super::plan::{Measure, Place, Test};
use super::process::{self, Core};
use crate::ranks::Rank;

/// The hidden command that runs a rank.
pub const COMMAND: &str = "bench-rank";

/// What a pair of ranks is to do.
#[derive(Serialize, Deserialize)]
pub struct Job {
    /// The plugin's path, or `None` for the bare socket.
    pub plugin: Option<PathBuf>,
    pub table: u8,
    pub device: u16,
    pub buffers: Place,
    pub flush: bool,
    pub verbose: bool,
    /// Tests that all need the same connections. If there are none, the ranks time set-up.
    pub tests: Vec<Test>,
}

/// A rank's first answer.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Identity {
    /// The name in the plugin's table.
    pub network: Option<String>,
    pub device: Option<String>,
    /// What the plugin logged during `init`.
    pub init_log: Vec<String>,
}

/// The order for a burst.
#[derive(Serialize, Deserialize)]
pub struct Turn {
    pub test: Test,
    pub serial: u64,
}

/// The answer to a [`Turn`].
#[derive(Serialize, Deserialize)]
pub struct Times {
    /// The times of the burst. Only rank 0 has any.
    pub samples_us: Vec<f64>,
    /// How long the rank slept before this turn, and how much CPU time its other threads used
    /// meanwhile.
    pub rest_us: f64,
    pub rest_cpu_us: f64,
}

/// The time and memory of a step of set-up. It answers each order for more pairs, and the cost of
/// starting comes with the [`Identity`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Cost {
    pub time_us: f64,
    pub memory_kib: f64,
}

pub fn run(rank: &mut Rank, job: &Job) -> Result<()> {
    log::echo();
    // As in NCCL, the GPU's context is current before the plugin is set up.
    let buffers = &match job.buffers {
        Place::Host => Buffers::new(&job.tests)?,
        Place::Gpu => Buffers::on_gpu(&job.tests)?,
    };
    match (&job.plugin, job.tests.first()) {
        (Some(path), Some(test)) => race_plugin(rank, job, path, test, buffers),
        (Some(path), None) => time_setup(rank, job, path),
        (None, _) => {
            let socket = rank.peer.try_clone()?;
            rank.parent.answer(&Identity::default())?;
            take_turns(rank, buffers, &mut BareSocket { socket, buffers })
        }
    }
}

fn race_plugin(
    rank: &mut Rank,
    job: &Job,
    path: &Path,
    test: &Test,
    buffers: &Buffers,
) -> Result<()> {
    let Started { plugin, context, properties, identity } = start(job, path)?;
    let (device, is_on_gpu) = (job.device.into(), job.buffers == Place::Gpu);
    ensure!(
        !is_on_gpu || properties.ptr_support & NCCL_PTR_CUDA != 0,
        "device {device} takes no GPU memory, so it needs --buffers host"
    );
    let (lanes, idle) = match test.measure {
        Measure::Idle => (1, test.connections),
        _ => (test.connections, 0),
    };
    // Rank 0 sees each communicator of rank 1 as a separate peer.
    let peers = if test.measure == Measure::Peers && rank.index == 1 { lanes } else { 1 };
    let mut contexts = vec![context];
    for id in 2..=peers as u64 {
        contexts.push(plugin.init(id)?);
    }
    let owners: Vec<_> = contexts.iter().cycle().take(lanes).collect();
    let mut link = PluginLink::connect_each(&owners, device, &rank.peer, buffers)?;
    link.flushes = is_on_gpu && (job.flush || properties.force_flush == Some(1));
    let mut crowd = Crowd::new()?;
    rank.parent.progress()?;
    crowd.add(idle, rank, &contexts[0], device)?;
    rank.parent.answer(&identity)?;

    take_turns(rank, buffers, &mut link)?;
    crowd.close()?;
    link.close()?;
    Ok(contexts.into_iter().try_for_each(Context::finalize)?)
}

fn take_turns(rank: &mut Rank, buffers: &Buffers, contestant: &mut dyn Contestant) -> Result<()> {
    let core = Core::of_rank(rank.index);
    loop {
        let (asleep, cpu) = (Instant::now(), process::cpu_time());
        let Some(Turn { test, serial }) = rank.parent.next_order()? else {
            return rank.peer.barrier();
        };
        let (rest_us, rest_cpu_us) = (micros(asleep.elapsed()), micros(process::cpu_time() - cpu));
        core.iter().for_each(Core::enter);
        let samples_us = Burst { test: &test, buffers, serial }.run(rank, contestant)?;
        rank.parent.answer(&Times { samples_us, rest_us, rest_cpu_us })?;
    }
}

/// Times the start, from loading the library to the first pair's messages, and then each order for
/// more pairs.
fn time_setup(rank: &mut Rank, job: &Job, path: &Path) -> Result<()> {
    let (device, mut crowd) = (job.device.into(), Crowd::new()?);
    let ((context, identity), cost) = cost_of(rank, |rank| {
        let Started { context, identity, .. } = start(job, path)?;
        crowd.add(1, rank, &context, device)?;
        Ok((context, identity))
    })?;
    rank.parent.answer(&(identity, cost))?;
    while let Some(pairs) = rank.parent.next_order()? {
        let ((), cost) = cost_of(rank, |rank| crowd.add(pairs, rank, &context, device))?;
        rank.parent.answer(&cost)?;
    }
    crowd.close()?;
    Ok(context.finalize()?)
}

fn cost_of<T>(rank: &mut Rank, work: impl FnOnce(&mut Rank) -> Result<T>) -> Result<(T, Cost)> {
    Core::of_rank(rank.index).iter().for_each(Core::enter);
    let before_kib = process::resident_kib()?;
    rank.peer.barrier()?;
    let start = Instant::now();
    let value = work(rank)?;
    let time_us = micros(start.elapsed());
    Ok((value, Cost { time_us, memory_kib: process::resident_kib()? - before_kib }))
}

struct Started {
    plugin: Plugin,
    context: Context,
    properties: Properties,
    identity: Identity,
}

fn start(job: &Job, path: &Path) -> Result<Started> {
    let version = job.table.to_string().parse().map_err(|e| anyhow!("{e}"))?;
    // SAFETY: the user asked for this library to be run as a plugin.
    let plugin = unsafe { Plugin::load(path, version) }?;
    let context = plugin.init(1)?;
    let init_log = log::take().into_iter().map(|line| line.text).collect();
    if !job.verbose {
        log::keep_only_warnings();
    }
    // NCCL asks for the count before any properties.
    let (devices, device) = (context.devices()?, job.device.into());
    ensure!(device < devices, "there is no device {device}: the plugin has {devices}");
    let properties = context.properties(device)?;
    let identity =
        Identity { network: plugin.table().name(), device: properties.name.clone(), init_log };
    Ok(Started { plugin, context, properties, identity })
}
