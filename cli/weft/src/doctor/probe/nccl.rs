//! Loads an NCCL, and asks for its version.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Probe;
use crate::nccl_check::nccl;

#[derive(Default, Serialize, Deserialize)]
pub struct Version {
    /// The version, such as `2.28.9`.
    pub text: Option<String>,
    /// Why the version could not be read, if it could not.
    pub error: String,
}

pub(super) fn run(probe: &mut Probe<Version>, library: &Path) -> Result<()> {
    probe.step("it was loaded")?;
    match nccl::named(library) {
        Ok((_, version)) => probe.found.text = Some(version),
        Err(error) => probe.found.error = format!("{error:#}"),
    }
    Ok(())
}
