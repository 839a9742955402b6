//! What a rank held on each network, as a table or as JSON.

use std::fmt;

use anyhow::Result;
use rustix::thread::sched_getaffinity;
use serde::{Deserialize, Serialize};

use crate::bench::table::Table;

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub groups: u16,
    /// How many cores the ranks could use. Weft's number of threads depends on it.
    cores: u32,
    /// With all groups, and then with only the default group.
    pub stages: [Stage; 2],
}

#[derive(Serialize, Deserialize)]
pub struct Stage {
    /// How many groups were alive.
    pub groups: u16,
    /// Weft comes first.
    pub results: [Named; 2],
}

#[derive(Serialize, Deserialize)]
pub struct Named {
    pub name: String,
    #[serde(flatten)]
    pub usage: Usage,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Usage {
    pub resident_kib: u32,
    pub descriptors: u32,
    pub threads: u32,
}

impl Report {
    /// `networks` has the name of each network, and its usage at each stage.
    pub fn new(groups: u16, networks: [(&str, [Usage; 2]); 2]) -> Result<Self> {
        let stages = [(0, groups), (1, 1)].map(|(stage, groups)| Stage {
            groups,
            results: networks
                .map(|(name, usages)| Named { name: name.into(), usage: usages[stage] }),
        });
        Ok(Self { groups, cores: sched_getaffinity(None)?.count(), stages })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new(2, ["groups", "", "resident MiB", "descriptors", "threads"]);
        for Stage { groups, results } in &self.stages {
            for Named { name, usage } in results {
                let figures = [usage.resident_kib / 1024, usage.descriptors, usage.threads];
                let labels = [groups.to_string(), name.clone()];
                table.row(labels.into_iter().chain(figures.map(|it| it.to_string())));
            }
        }
        write!(f, "One rank of PyTorch, over tcp, on {} cores\n\n{table}", self.cores)
    }
}
