//! Catches what code under test logs by `tracing`.

use std::fmt::Debug;
use std::sync::LazyLock;
use std::sync::mpsc::channel;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Event, Metadata, Subscriber};

/// Runs `work`, and returns its result with the lines that this thread logged meanwhile, or a
/// thread that took over its subscriber.
pub fn with_log<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    let (sender, lines) = channel();
    let result = on_log(move |line| drop(sender.send(line)), work);
    (result, lines.try_iter().collect())
}

/// Runs `work`, and calls `hook` with each such line, on the thread that logs it.
pub fn on_log<T>(hook: impl Fn(String) + Send + Sync + 'static, work: impl FnOnce() -> T) -> T {
    // While `tracing` knows only one subscriber, a thread without it can silence a line for all.
    static SECOND: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(Lines(drop::<String>)));
    LazyLock::force(&SECOND);
    tracing::subscriber::with_default(Lines(hook), work)
}

struct Lines<F>(F);

impl<F: Fn(String) + 'static> Subscriber for Lines<F> {
    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &Field, value: &dyn Debug| self.0(format!("{value:?}")));
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
