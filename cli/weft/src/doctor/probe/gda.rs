//! Asks the plugin for devices of GPU-driven GIN, which has it try a NIC and say what the host lacks.

use std::ptr::null_mut;

use anyhow::{Context as _, Result};
use libloading::Library;
use nccl_sys::ncclGin_v15_t;
use serde::{Deserialize, Serialize};
use weft_host::{Code, log};
use weft_settings::Settings;

use super::Probe;
use super::network::{Target, take_log};
use crate::cuda::Gpu;

#[derive(Default, Serialize, Deserialize)]
pub struct Gda {
    /// If the host can do it, which kernels it serves.
    pub serves: Option<String>,
    /// Each prerequisite that is missing, with what is wrong.
    pub lacks: Vec<(String, String)>,
}

/// The probe is started with `WEFT_GDA=on`.
pub(super) fn run(probe: &mut Probe<Gda>, target: &Target, settings: &Settings) -> Result<()> {
    probe.step("a CUDA context was made for it")?;
    // The plugin names what follows from the lack of a GPU.
    let _ = Gpu::open_as_configured(0, settings);
    probe.step("trying GPU-driven GIN")?;
    let asked = ask(target);
    let (warnings, notes) = take_log();
    let lack = |line: &String| {
        let (what, why) = line.strip_prefix("EFA-GDA is off, for want of ")?.split_once(": ")?;
        Some((what.to_owned(), why.to_owned()))
    };
    probe.found.lacks = warnings.iter().filter_map(lack).collect();
    probe.found.lacks.extend(asked.err().map(|error| ("the plugin".into(), format!("{error:#}"))));
    probe.found.serves =
        notes.iter().find_map(|line| Some(line.strip_prefix("EFA-GDA is on, for ")?.into()));
    Ok(())
}

fn ask(target: &Target) -> Result<()> {
    let (mut ctx, mut count) = (null_mut(), 0);
    // SAFETY: NCCL would load it too, and this process is there to be lost. The table is what its name
    // says, and the pointers are to locals.
    unsafe {
        let library = Library::new(&target.path)?;
        let table = library.get::<*const ncclGin_v15_t>(b"ncclGinPlugin_v15");
        let table = &**table.context("it has no table for GPU-driven GIN; install a newer Weft")?;
        let lacking = || anyhow::anyhow!("its table lacks a member; reinstall Weft");
        Code::check("init", table.init.ok_or_else(lacking)?(&mut ctx, 0, Some(log::logger())))?;
        Code::check("devices", table.devices.ok_or_else(lacking)?(&mut count))?;
        Ok(Code::check("finalize", table.finalize.ok_or_else(lacking)?(ctx))?)
    }
}
