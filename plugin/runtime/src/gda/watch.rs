//! Finding out that work has failed, which no kernel is ever told.
//!
//! A NIC counts failures apart from successes, so a kernel that waits for failed work would spin
//! for ever. The rank that waits for that work's signal sees nothing at all, so the group must tell
//! it.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use weft_protocol::{Fault, NicError};

use super::contexts::Contexts;
use crate::error::{Error, ErrorKind, Result};

/// Work most often fails because its target has died. The group gets this long to find that out and
/// name the dead rank, before this rank tells the others that it has failed itself.
pub const GRACE: Duration = Duration::from_secs(3);

/// The part of a comm that the background thread sees.
pub struct Watch {
    /// The sets of contexts, by number. The lock is held only briefly.
    pub contexts: Mutex<BTreeMap<u32, Contexts>>,
    place: String,
    errors: AtomicU64,
    /// The first failure of this rank's work, and when it was seen.
    first: OnceLock<(Error, Instant)>,
    /// The failure that the group has found, if any.
    verdict: OnceLock<String>,
}

impl Watch {
    /// `place` names this end in messages.
    pub fn new(place: String) -> Self {
        let (contexts, errors, first, verdict) = Default::default();
        Self { contexts, place, errors, first, verdict }
    }

    /// Fails once any work has failed. Kernels are released from failed work only here, so that
    /// none can end before its failure shows.
    pub fn check(&self) -> Result<()> {
        let mut contexts = self.contexts.lock();
        let errors: u64 = contexts.values_mut().map(Contexts::release_failed).sum();
        if errors > 0 {
            self.errors.fetch_add(errors, Relaxed);
            self.fail("a kernel's write or read has failed, and the NIC does not say to whom. Its target \
                 has probably died, closed or deregistered the window; or it was out of bounds, or a path is down");
        }
        self.first.get().map_or(Ok(()), |(error, _)| Err(error.clone()))
    }

    /// Records that work is lost. Only the first such failure is kept.
    pub fn fail(&self, what: &str) {
        let text = format_args!("EFA-GDA on {}: {what}", self.place);
        self.first.get_or_init(|| (Error::new(ErrorKind::Remote, text), Instant::now()));
    }

    /// Runs on the background thread. `verdict` is the group's failure, if it has one. Returns a
    /// failure of this rank's work once the group has had [`GRACE`] to explain it.
    pub fn look(&self, verdict: Option<String>) -> Option<NicError> {
        let checked = self.check();
        if let Some(verdict) = verdict {
            self.verdict.get_or_init(|| {
                log::warn!("EFA-GDA on {}: {verdict}", self.place);
                verdict
            });
            return None;
        }
        let is_due = self.first.get().is_some_and(|(_, since)| since.elapsed() >= GRACE);
        let error = checked.err().filter(|_| is_due)?;
        Some(NicError { text: error.to_string().into(), fault: Fault::Local })
    }

    /// Whether work has failed, and the other ranks have yet to be told of any failure.
    pub fn is_untold(&self) -> bool {
        self.check().is_err() && self.verdict.get().is_none()
    }

    /// Fills in the fields of `comm` that change: the counts and the failure.
    pub fn report(&self, comm: weft_status::GdaComm) -> weft_status::GdaComm {
        let all = self.contexts.lock();
        let total = |count: fn(&Contexts) -> usize| all.values().map(count).sum::<usize>() as u32;
        let failure = self.verdict.get().cloned().or_else(|| Some(self.first.get()?.0.to_string()));
        let (contexts, queue_pairs) = (total(|it| it.shape.contexts), total(Contexts::queue_pairs));
        weft_status::GdaComm {
            contexts,
            queue_pairs,
            errors: self.errors.load(Relaxed),
            failure,
            ..comm
        }
    }
}
