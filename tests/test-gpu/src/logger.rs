//! Catches what the code under test logs.
//!
//! A process has one logger for all its threads, so tests that listen must not run beside others that log.

use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};

use log::{LevelFilter, Log, Metadata, Record};

type Hook = Arc<dyn Fn(String) + Send + Sync>;

static HOOK: Mutex<Option<Hook>> = Mutex::new(None);

/// Runs `work`, and returns its result with the lines that any thread logged meanwhile.
pub fn with_log<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    let (sender, lines) = channel();
    let result = on_log(move |line| drop(sender.send(line)), work);
    (result, lines.try_iter().collect())
}

/// Runs `work`, and meanwhile calls `hook` with each line, on the thread that logs it.
pub fn on_log<T>(hook: impl Fn(String) + Send + Sync + 'static, work: impl FnOnce() -> T) -> T {
    /// Removes the hook even if `work` panics, so that one failure spoils no later test.
    struct Unhook;

    impl Drop for Unhook {
        fn drop(&mut self) {
            *HOOK.lock().unwrap() = None;
        }
    }

    let _ = log::set_logger(&ToHook);
    log::set_max_level(LevelFilter::Debug);
    let earlier = HOOK.lock().unwrap().replace(Arc::new(hook));
    let _unhook = Unhook;
    assert!(earlier.is_none(), "two tests listen to the log at once");
    work()
}

struct ToHook;

impl Log for ToHook {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        // The hook may panic, so it is called outside the lock.
        let hook = HOOK.lock().unwrap().clone();
        hook.inspect(|hook| hook(record.args().to_string()));
    }

    fn flush(&self) {}
}
