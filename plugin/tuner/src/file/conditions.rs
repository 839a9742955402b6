//! The conditions under which a file's rules were measured. The rules hold only under those
//! conditions.

use std::collections::BTreeMap;
use std::fmt;

use weft_settings::show_bytes;

use super::fields;
use crate::names::quoted;
use crate::release::Release;

/// Something that moves the sizes at which one algorithm overtakes another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    /// The EC2 instance type, or `unknown`.
    Instance,
    /// libfabric's provider.
    Provider,
    /// How many rails a device has.
    Rails,
    /// NCCL's series, such as 2.28.
    Nccl,
    /// `NCCL_BUFFSIZE`.
    BufferSize,
}

impl Condition {
    const ALL: [Self; 5] =
        [Self::Instance, Self::Provider, Self::Rails, Self::Nccl, Self::BufferSize];

    fn name(self) -> &'static str {
        match self {
            Self::Instance => "instance",
            Self::Provider => "provider",
            Self::Rails => "rails",
            Self::Nccl => "nccl",
            Self::BufferSize => "buffsize",
        }
    }

    pub(super) fn named(word: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(word))
    }

    /// Normalises `value`, so that values that mean the same compare equal.
    fn canonical(self, value: &str) -> Result<String, String> {
        Ok(match self {
            Self::Instance | Self::Provider => {
                value.to_lowercase().replace(|c: char| c.is_whitespace() || c == '#', "_")
            }
            Self::Rails => fields::count("rails", value)?.to_string(),
            Self::Nccl => Release::series(value.parse::<Release>()?.minor).to_string(),
            Self::BufferSize => show_bytes(fields::size("buffsize", value)?),
        })
    }
}

/// The conditions of a file, or of a process.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Conditions(BTreeMap<Condition, String>);

impl Conditions {
    /// Sets one condition. A condition may be set again, as happens when files are joined, but only
    /// to the same value.
    pub fn set(&mut self, condition: Condition, value: &str) -> Result<(), String> {
        let value = condition.canonical(value)?;
        match self.0.entry(condition).or_insert_with(|| value.clone()) {
            earlier if *earlier == value => Ok(()),
            earlier => Err(format!("an earlier line has {} {}", condition.name(), quoted(earlier))),
        }
    }

    /// Leaves `condition` out of later comparisons.
    pub fn remove(&mut self, condition: Condition) {
        self.0.remove(&condition);
    }

    /// Says how a file's conditions differ from those of a process. A condition that either side
    /// lacks does not count as a difference.
    pub fn difference(&self, process: &Self) -> Option<String> {
        let differences = self.0.iter().filter_map(|(condition, ours)| {
            let theirs = process.0.get(condition).filter(|theirs| *theirs != ours)?;
            Some(format!("{} {}, and this job has {theirs}", condition.name(), quoted(ours)))
        });
        let differences: Vec<_> = differences.collect();
        (!differences.is_empty()).then(|| format!("it is for {}", differences.join("; for ")))
    }
}

/// As lines of a tuner file.
impl fmt::Display for Conditions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(condition, value)| writeln!(f, "{} {value}", condition.name()))
    }
}
