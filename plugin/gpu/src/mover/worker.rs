//! The mover's thread: how it waits for work, and how it ends.

use std::convert::Infallible;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

use super::batch::Batch;
use super::tickets::Tickets;
use super::{Job, Stopwatch};
use crate::{Context, Error, Result, panic_text};

/// How long the thread stays awake after a job, so that the answer to a signal needs no wake-up.
const LINGER: Duration = Duration::from_micros(200);

pub(super) enum Message {
    Job(Job),
    /// Asks the thread to drop its mappings of `range`. The thread answers by dropping `waiter`, so
    /// a thread that has failed answers too.
    Forget {
        range: Range<u64>,
        waiter: Sender<Infallible>,
    },
    Stop,
}

/// What the thread tells its owner.
#[derive(Debug, Default)]
pub(super) struct Progress {
    pub tickets: Tickets,
    pub stopwatch: Stopwatch,
    pub error: OnceLock<Error>,
}

pub(super) fn spawn(
    context: Context,
    mut batch: Batch,
    limit: usize,
    messages: Receiver<Message>,
    progress: Arc<Progress>,
) -> Result<JoinHandle<()>> {
    let run = move || {
        // The current message is held outside the closure. Otherwise a failure would drop a
        // `Forget`, and so answer it, while copies were still in flight.
        let mut current = None;
        let outcome = caught(|| {
            context.adopt_thread()?;
            serve(&mut batch, limit, &messages, &mut current, &progress)
        });
        // Dropping the batch waits for copies in flight, so it must happen before the error or the
        // end of the thread becomes visible.
        let _ = caught(|| {
            drop(batch);
            Ok(())
        });
        if let Err(error) = outcome {
            progress.error.get_or_init(|| error);
        }
        drop((current, messages));
    };
    let builder = thread::Builder::new().name("weft-gin".into());
    let spawned = builder.spawn(run);
    spawned.map_err(|error| Error::Thread(format!("cannot start: {error}")))
}

fn serve(
    batch: &mut Batch,
    limit: usize,
    messages: &Receiver<Message>,
    current: &mut Option<Message>,
    progress: &Progress,
) -> Result<()> {
    loop {
        let mut jobs = 0;
        *current = Some(wait(messages));
        progress.stopwatch.time(|| {
            while let Some(Message::Job(job)) = *current {
                batch.push(job)?;
                jobs += 1;
                *current = if jobs < limit { messages.try_recv().ok() } else { None };
            }
            batch.finish()
        })?;
        progress.tickets.complete(jobs as u64);
        match current.take() {
            Some(Message::Stop) => return Ok(()),
            Some(Message::Forget { range, waiter }) => {
                batch.forget(&range);
                drop(waiter);
            }
            _ => {}
        }
    }
}

fn wait(messages: &Receiver<Message>) -> Message {
    let start = Instant::now();
    while messages.is_empty() && start.elapsed() < LINGER {
        thread::yield_now();
    }
    messages.recv().unwrap_or(Message::Stop)
}

fn caught(work: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|panic| Err(Error::Thread(format!("panicked: {}", panic_text(&*panic)))))
}
