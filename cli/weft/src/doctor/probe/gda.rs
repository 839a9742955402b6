//! Asks the plugin for its devices of GPU-driven GIN. That makes the plugin try a NIC, and log what
//! the host lacks.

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
    /// Which of NCCL's kernels can use GPU-driven GIN, if the host can run it.
    pub serves: Option<String>,
    /// Each prerequisite that is missing, with what is wrong.
    pub lacks: Vec<(String, String)>,
}

/// The probe is started with `WEFT_GDA=on`.
pub(super) fn run(probe: &mut Probe<Gda>, target: &Target, settings: &Settings) -> Result<()> {
    probe.step("a CUDA context was made for it")?;
    // If there is no GPU, the plugin reports that among the missing prerequisites.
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
    // SAFETY: NCCL would load this library too, and a crash ends only this probe. The symbol is a
    // table of that type, and the pointers are to locals.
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
