//! What the doctor has been asked, and what it knows of the host before any library is loaded.

use std::path::PathBuf;

use serde::Serialize;
use weft_settings::Settings;
use weft_topology::Host;
use weft_tuner::Nccl;

use crate::selection::{Environment, Release};
use crate::severity::Severity;

#[derive(clap::Args)]
pub struct Options {
    /// Fail if one of these features is lacking
    #[arg(long, value_name = "FEATURE", value_delimiter = ',', ignore_case = true)]
    pub require: Vec<Feature>,
    /// The job's NCCL library [default: a preloaded one, that of python3's PyTorch, or the one on
    /// the loader's path]
    #[arg(long, value_name = "LIB", conflicts_with = "nccl_version")]
    pub nccl: Option<PathBuf>,
    /// Take the job's NCCL to be this release, such as 2.20.5 [default: the one found, or the newest]
    #[arg(long, value_name = "VERSION")]
    pub nccl_version: Option<Release>,
    /// Give up on a library that makes no progress for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub timeout: u32,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Feature {
    /// Traffic goes over EFA
    Efa,
    /// NCCL lets the NICs read and write the memory of each GPU directly
    Gpudirect,
    /// GPU-initiated networking can run
    Gin,
    /// The GPU can drive the NICs itself (EFA-GDA)
    Gda,
}

/// What is known before any library is loaded.
pub struct Case<'a> {
    pub options: &'a Options,
    pub nccl: Nccl,
    /// The release of NCCL whose rules for finding a plugin are followed.
    pub release: Release,
    pub environment: Environment,
    pub settings: Settings,
    pub host: Host,
}

impl Case<'_> {
    pub fn has_efa(&self) -> bool {
        !self.host.efa_devices().is_empty()
    }

    pub fn requires(&self, feature: Feature) -> bool {
        let require = &self.options.require;
        require.contains(&feature) || (feature == Feature::Gin && require.contains(&Feature::Gda))
    }

    /// How bad it is to lack `feature`.
    pub fn lacking(&self, feature: Feature) -> Severity {
        if self.requires(feature) { Severity::Error } else { Severity::Warning }
    }
}
