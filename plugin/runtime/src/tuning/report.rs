//! Lines that a process says once, however many communicators it makes.

use std::collections::BTreeSet;
use std::io::Write as _;

use parking_lot::Mutex;

fn is_new(line: &str) -> bool {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    SAID.lock().insert(line.to_owned())
}

pub(super) fn inform(line: &str) {
    if is_new(line) {
        log::info!("{line}");
    }
}

pub(super) fn warn(line: &str) {
    if is_new(line) {
        log::warn!("{line}");
    }
}

/// Warns of something that may spoil a job in silence. NCCL's log is off by default, so the line
/// goes to stderr too.
pub(super) fn alarm(line: &str) {
    if is_new(line) {
        log::warn!("{line}");
        let _ = writeln!(std::io::stderr(), "Weft: {line}");
    }
}
