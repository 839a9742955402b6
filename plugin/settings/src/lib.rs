//! Weft's run-time settings: one table, and how it is read from the environment.
//!
//! ```
//! use weft_settings::Settings;
//!
//! let reading = Settings::read([("WEFT_MIN_STRIPE_SIZE".into(), "64K".into())]);
//! assert_eq!(reading.settings.min_stripe_size, Some(64 << 10));
//! assert!(reading.errors.is_empty() && reading.warnings.is_empty());
//! ```

#![forbid(unsafe_code)]

mod forms;
mod quantity;
mod reader;
mod table;

use std::ffi::OsString;

pub use table::{Description, Settings};

/// The variable in which the plugin lists the defaults that it published. It is not a setting.
pub const PUBLISHED_MARKER: &str = "WEFT_PUBLISHED";

/// The name in the net tables.
pub const NET_NAME: &str = "Weft";
/// aws-ofi-nccl's names, to which Weft answers too when `NCCL_NET` asks for one.
pub const NET_ALIASES: [&str; 3] = ["Libfabric", "AWS Libfabric", "OFI"];

/// The faults in NCCL that Weft guards against, by the names that `WEFT_DISABLE_GUARD` takes.
pub const NCCL_FAULTS: [&str; 5] =
    ["nvls-over-efa", "profiler-crash", "forgets-plugin", "forgets-gin", "pat-averages"];

/// Reads a number of bytes as a setting would be read: `65536`, `64K` or `0x10000`.
pub fn parse_bytes(text: &str) -> Option<i128> {
    quantity::parse(text, quantity::BYTES)
}

/// Writes a number of bytes in the largest unit that divides it, so that [`parse_bytes`] reads it.
pub fn show_bytes(bytes: usize) -> String {
    quantity::show(bytes as i128, quantity::BYTES)
}

/// The variables, with their values, that a [`PUBLISHED_MARKER`] lists. A variable whose value has
/// changed since then counts as set by the user.
pub fn listed_in(marker: &str) -> impl Iterator<Item = (&str, &str)> {
    marker.split(' ').filter_map(|entry| entry.split_once('=')).filter(|(name, _)| !name.is_empty())
}

/// The result of reading the settings from an environment.
#[derive(Clone, Debug)]
pub struct Reading {
    /// The settings, with the default wherever a value was bad.
    pub settings: Settings,
    /// The bad values. Any one of them must stop the job.
    pub errors: Vec<SettingError>,
    /// What was ignored, overruled or adjusted, one line each.
    pub warnings: Vec<String>,
}

/// A value that its variable does not allow.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{variable}=\"{value}\" is not valid: expected {allowed}")]
pub struct SettingError {
    /// The name that the user set, which may be an alias.
    pub variable: String,
    /// The value, escaped and shortened to fit in a log line.
    pub value: String,
    /// What the variable takes, in words.
    pub allowed: String,
}

impl Settings {
    /// Reads the settings from an environment such as [`std::env::vars_os`].
    pub fn read(vars: impl IntoIterator<Item = (OsString, OsString)>) -> Reading {
        let mut reader = reader::Reader::new(vars);
        let settings = Self::take_from(&mut reader);
        let spellings = Vec::from_iter(Self::describe().into_iter().map(|it| (it.name, it.alias)));
        let (errors, warnings) = reader.finish(&spellings);
        Reading { settings, errors, warnings }
    }
}
