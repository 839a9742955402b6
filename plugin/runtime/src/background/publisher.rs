//! Posts snapshots for `weft status`, from the background thread. Nothing here can fail the job.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use weft_status::{Board, Pace, Snapshot};

use crate::error::Error;
use crate::fork::Uninherited;

pub(super) struct Publisher {
    board: Uninherited<Board>,
    pace: Pace,
    host: String,
    cost: Duration,
    has_complained: bool,
}

impl Publisher {
    pub fn open() -> Option<Self> {
        Some(Self {
            board: Uninherited::new(Board::open().inspect_err(|error| complain(error)).ok()?),
            pace: Pace::new(Instant::now()),
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            cost: Duration::ZERO,
            has_complained: false,
        })
    }

    /// Posts a snapshot if one is due. All that the process has open is added to it by `fill`.
    pub fn attend(&mut self, fill: impl FnOnce(&mut Snapshot)) {
        if !self.pace.is_due(Instant::now(), self.board.take_request()) {
            return;
        }
        let start = processor_time();
        let posted = catch_unwind(AssertUnwindSafe(|| {
            let mut snapshot = Snapshot {
                version: env!("CARGO_PKG_VERSION").to_owned(),
                host: self.host.clone(),
                own_pid: std::process::id(),
                taken_unix_us: weft_status::unix_us(),
                cost_us: self.cost.as_micros() as u64,
                ..Snapshot::default()
            };
            fill(&mut snapshot);
            self.board.post(&snapshot)
        }));
        let cost = processor_time().saturating_sub(start);
        self.cost += cost;
        self.pace.on_taken(Instant::now(), cost);

        let failure = match posted {
            Ok(posted) => posted.err().map(|error| error.to_string()),
            Err(payload) => Some(Error::from_panic(&*payload).to_string()),
        };
        if let Some(failure) = failure.filter(|_| !self.has_complained) {
            self.has_complained = true;
            complain(failure);
        }
    }
}

/// Not a warning, since NCCL would give that as the cause of the job's next error.
fn complain(cause: impl Display) {
    tracing::info!("cannot post a snapshot for `weft status`: {cause}");
}

/// This thread's. Time in which it had no core has cost nobody anything.
fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
