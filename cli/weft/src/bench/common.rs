//! The options that the benchmarks share, and how they show their results.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::value_parser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use crate::child::Child;
use crate::ranks::Finished;

#[derive(clap::Args)]
pub struct Common {
    /// Any NCCL net plugin [default: the Weft that came with this program]
    #[arg(long, value_name = "PATH")]
    pub plugin: Option<PathBuf>,
    /// The plugin's device
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub device: u16,
    /// Weft's rails per device; sets WEFT_RAILS
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=8))]
    pub rails: Option<u8>,
    /// Timed rounds; one more comes first, to warm up
    #[arg(long, value_name = "N", default_value_t = 15, value_parser = value_parser!(u16).range(1..))]
    pub rounds: u16,
    /// Give up after this many seconds without progress
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = value_parser!(u32).range(1..))]
    pub timeout: u32,
    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,
    /// Show the plugin's whole log, not only its warnings
    #[arg(long, short)]
    pub verbose: bool,
}

impl Common {
    /// The lines of a rank's output that the user is to see.
    pub fn log_of<T>(&self, rank: &Finished<T>) -> impl Iterator<Item = String> {
        let shown = rank.output.iter().filter(|line| self.shows(line));
        shown.map(|line| format!("[{}] {line}", rank.index))
    }

    /// Prints the lines of a child's log that the user is to see.
    pub fn show_log(&self, name: &str, child: &Child) {
        for line in child.log().iter().filter(|line| self.shows(line)) {
            eprintln!("[{name}] {line}");
        }
    }

    fn shows(&self, line: &str) -> bool {
        self.verbose || !line.starts_with("INFO ")
    }

    pub fn patience(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }
}

/// Prints `report` as JSON, or else as a table.
pub fn print(report: &(impl Serialize + Display), as_json: bool) -> Result<()> {
    let text =
        if as_json { serde_json::to_string_pretty(report)? + "\n" } else { report.to_string() };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

/// A progress bar on stderr, which shows only on a terminal. It starts no thread.
pub fn progress_bar(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {percent:>3}%  {wide_msg}");
    let bar = ProgressBar::new(steps as u64).with_finish(ProgressFinish::AndClear);
    bar.with_style(style.expect("the template is valid"))
}
