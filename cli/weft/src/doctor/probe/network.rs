//! Initialises a plugin as NCCL does, and keeps what it reports.

use std::ffi::OsString;

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};
use weft_host::log::{self, Level};
use weft_host::{Context, MemoryKind, Plugin, gin};
use weft_settings::Settings;

use super::Probe;
use crate::cuda::Gpu;

/// The name of the one device that Weft reports when the job must stop.
const PLACEHOLDER: &str = "unusable";
const LOG_PREFIX: &str = "NET/Weft ";

/// A plugin, and the table to drive it by.
#[derive(Clone, Serialize, Deserialize)]
pub struct Target {
    pub path: OsString,
    pub table: u8,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Network {
    /// The error of the call that failed, if one did.
    pub error: Option<String>,
    /// The name of each device, and its speed in Mb/s.
    pub devices: Vec<(String, u32)>,
    pub takes_gpu_memory: bool,
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
    /// Whether the plugin's GIN tables give a device, or why not.
    pub gin: Option<Result<(), String>>,
}

impl Network {
    pub fn works(&self) -> bool {
        self.error.is_none() && self.devices.first().is_some_and(|(name, _)| name != PLACEHOLDER)
    }

    /// The line that sums up `init`: Weft's version, then what it found.
    pub fn summary(&self) -> Option<(&str, &str)> {
        let mut halves = self.notes.iter().filter_map(|line| line.split_once(": "));
        halves.find(|(_, found)| found.starts_with("provider "))
    }
}

impl Target {
    pub(super) fn load(&self) -> Result<Plugin> {
        let version = self.table.to_string().parse().map_err(anyhow::Error::msg)?;
        // SAFETY: NCCL would load this library too, and a crash ends only this probe.
        Ok(unsafe { Plugin::load(self.path.as_ref(), version) }?)
    }
}

/// The warnings and the other lines that the plugin has logged since the last call.
pub(super) fn take_log() -> (Vec<String>, Vec<String>) {
    let (warnings, notes) = log::take().into_iter().partition(|line| line.level == Level::Warn);
    let text = |line: log::Line| line.text.trim_start_matches(LOG_PREFIX).to_owned();
    [warnings, notes].map(|lines: Vec<_>| lines.into_iter().map(text).collect()).into()
}

pub(super) fn run(probe: &mut Probe<Network>, target: &Target, settings: &Settings) -> Result<()> {
    probe.step("a CUDA context was made for it")?;
    // Without a GPU there is still a network to examine.
    let _ = Gpu::open_as_configured(0, settings);
    let started = start(probe, target);
    (probe.found.warnings, probe.found.notes) = take_log();
    probe.found.error = started.as_ref().err().map(|error| format!("{error:#}"));
    if let Ok(context) = started {
        probe.step("starting GIN")?;
        probe.found.gin = Some(start_gin(target).map_err(|error| format!("{error:#}")));
        probe.step("closing")?;
        context.finalize()?;
    }
    Ok(())
}

fn start(probe: &mut Probe<Network>, target: &Target) -> Result<Context> {
    probe.step("it was loaded")?;
    let plugin = target.load()?;
    probe.step("in its init")?;
    let context = plugin.init(0)?;
    probe.step("listing its devices")?;
    for device in 0..context.devices()? {
        let properties = context.properties(device)?;
        let speed_mbps = properties.speed_mbps.try_into().unwrap_or(0);
        probe.found.devices.push((properties.name.unwrap_or_default(), speed_mbps));
        probe.found.takes_gpu_memory = properties.ptr_support & MemoryKind::Cuda.raw() != 0;
    }
    Ok(context)
}

fn start_gin(target: &Target) -> Result<()> {
    // SAFETY: the library is already loaded.
    let load = |version| unsafe { gin::Plugin::load(target.path.as_ref(), version) }.ok();
    let plugin = gin::Version::ALL.into_iter().rev().find_map(load);
    let context = plugin.context("the plugin has no table for it")?.init(0)?;
    anyhow::ensure!(context.devices()? > 0, "the plugin has no device for it");
    Ok(context.finalize()?)
}
