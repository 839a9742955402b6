//! Takes snapshots, and posts them for `weft status`. Nothing here can fail the job.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use weft_status::{Board, Launch, Pace, Snapshot, unix_us};

use super::watched::Watched;
use crate::error::Error;
use crate::fork::Uninherited;

/// How many errors have gone back to NCCL.
pub(super) static ERRORS: AtomicU64 = AtomicU64::new(0);
static STARTED_UNIX_US: LazyLock<u64> = LazyLock::new(unix_us);

pub(super) struct Publisher {
    board: Uninherited<Board>,
    pace: Pace,
    /// The fields that are the same in every snapshot.
    identity: Snapshot,
    cost: Duration,
    has_complained: bool,
}

impl Publisher {
    pub fn open(Launch { job, rank, ranks }: Launch) -> Option<Self> {
        let command = std::fs::read("/proc/self/comm").unwrap_or_default();
        let identity = Snapshot {
            pid: std::process::id(),
            own_pid: std::process::id(),
            command: String::from_utf8_lossy(command.trim_ascii_end()).into_owned(),
            job,
            rank,
            ranks,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            started_unix_us: *STARTED_UNIX_US,
            ..Snapshot::default()
        };
        Some(Self {
            board: Uninherited::new(Board::open().inspect_err(|error| complain(error)).ok()?),
            pace: Pace::new(Instant::now()),
            identity,
            cost: Duration::ZERO,
            has_complained: false,
        })
    }

    pub fn is_due(&mut self) -> bool {
        self.pace.is_due(Instant::now(), self.board.take_request())
    }

    /// Takes a snapshot and posts it. The snapshot is returned even if it could not be posted.
    pub fn publish(&mut self, watched: &Watched) -> Option<Snapshot> {
        let start = processor_time();
        let mut snapshot = Snapshot {
            taken_unix_us: unix_us(),
            cost_us: self.cost.as_micros() as u64,
            rest_ms: self.pace.least_rest().as_millis() as u64,
            errors: ERRORS.load(Ordering::Relaxed),
            ..self.identity.clone()
        };
        let posted = catch_unwind(AssertUnwindSafe(|| {
            watched.fill(&mut snapshot);
            self.board.post(&snapshot)
        }));
        let cost = processor_time().saturating_sub(start);
        self.cost += cost;
        self.pace.on_taken(Instant::now(), cost);

        let failure = match &posted {
            Ok(posted) => posted.as_ref().err().map(ToString::to_string),
            Err(payload) => Some(Error::from_panic(&**payload).to_string()),
        };
        if let Some(failure) = failure.filter(|_| !self.has_complained) {
            self.has_complained = true;
            complain(failure);
        }
        posted.ok().map(|_| snapshot)
    }
}

/// Logs at INFO, because NCCL would give a warning as the cause of the job's next error.
fn complain(cause: impl Display) {
    log::info!("cannot post a snapshot for `weft status`: {cause}");
}

/// The processor time of this thread. The cost of a snapshot is measured by this, so that time in
/// which the thread had no core does not count.
fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
