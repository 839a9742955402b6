//! All that was seen of one host or of many, and what could not be seen.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};
use weft_status::{Format, Launch, Party, Snapshot};

/// The snapshots of one host or of many. `--json` prints this with the findings, and a saved
/// snapshot has the same form.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    #[serde(default, skip_serializing, rename = "format")]
    _format: Format,
    pub processes: Vec<Snapshot>,
    #[serde(default)]
    pub idle: Vec<Idle>,
    #[serde(default)]
    pub unread: Vec<Unread>,
}

/// A rank that has loaded NCCL or CUDA, and has no communicator on Weft.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Idle {
    pub host: String,
    pub pid: u32,
    #[serde(flatten)]
    pub launch: Launch,
}

impl Idle {
    pub fn party(&self) -> Party {
        Party { host: self.host.clone(), pid: Some(self.pid), rank: self.launch.rank }
    }
}

/// A process, a host or a file that could not be read.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Unread {
    pub host: Option<String>,
    pub pid: Option<u32>,
    /// A sentence that says what could not be read, and why.
    pub text: String,
}

/// How much of a job a survey is meant to cover.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Ranks on other hosts are not expected.
    Host,
    Job,
}

impl Survey {
    pub fn of(processes: Vec<Snapshot>) -> Self {
        Self { processes, ..Self::default() }
    }

    /// Makes the survey of a host or a file that could not be read.
    pub fn failed(host: Option<String>, text: String) -> Self {
        Self { unread: vec![Unread { host, pid: None, text }], ..Self::default() }
    }

    pub fn is_sound(&self) -> bool {
        self.processes.iter().all(Snapshot::is_sound)
    }

    /// Joins surveys, and puts the processes in the order of their ranks. If a process comes twice,
    /// its later snapshot is kept.
    pub fn merge(parts: impl IntoIterator<Item = Self>) -> Self {
        fn identity(it: &Snapshot) -> (&Option<String>, Option<u32>, &str, u32, u64) {
            (&it.job, it.rank, &it.host, it.own_pid, it.started_unix_us)
        }
        let mut all = Self::default();
        for Self { processes, idle, unread, .. } in parts {
            all.processes.extend(processes);
            all.idle.extend(idle);
            all.unread.extend(unread);
        }
        all.processes.sort_by_key(|it| Reverse(it.taken_unix_us));
        all.processes.sort_by(|a, b| identity(a).cmp(&identity(b)));
        all.processes.dedup_by(|a, b| identity(a) == identity(b));
        all.idle.sort();
        all.idle.dedup();
        all.unread.sort();
        all.unread.dedup();
        all
    }
}

/// A process as its peers know it.
pub fn party(process: &Snapshot) -> Party {
    Party { host: process.host.clone(), pid: Some(process.own_pid), rank: process.rank }
}
