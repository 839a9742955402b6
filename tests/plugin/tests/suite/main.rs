//! Tests of the built plugin, through each of its tables. They are one binary, to link only once.

mod allocations;
mod bad_input;
mod command;
mod connecting;
mod costs;
mod doctor;
mod efa;
mod fabric;
mod faults;
mod forking;
mod gin;
mod loading;
mod matching;
mod profiler;
mod provider;
mod registering;
mod settings;
mod sizes;
mod status;
mod targets;
mod teardown;
mod threads;
mod workers;

use weft_host::{Code, Result, Version, log};

/// One table with `finalize` and one without, for behaviour that does not depend on the table.
const NEW_AND_OLD: [Version; 2] = [Version::V11, Version::V8];
const WITH_FINALIZE: [Version; 2] = [Version::V11, Version::V12];

/// Checks that a call failed with `code`, and that a warning says why. Returns the warnings.
#[track_caller]
fn assert_fails<T>(code: Code, result: Result<T>) -> String {
    let error = result.err().expect("the call succeeded");
    assert_eq!(error.code(), Some(code), "{error}");
    let warnings = log::take_warnings();
    assert!(!warnings.is_empty(), "no warning explains this: {error}");
    warnings.join("\n")
}

/// The line that sums up `init`, of which `log` must hold exactly one.
#[track_caller]
fn init_line(log: &[log::Line]) -> &str {
    let start = concat!("NET/Weft ", env!("CARGO_PKG_VERSION"), ": provider ");
    let lines: Vec<_> = log.iter().filter(|l| l.text.starts_with(start)).collect();
    assert_eq!(lines.len(), 1, "init lines in {log:#?}");
    assert_eq!(lines[0].level, log::Level::Info);
    // By default NCCL shows only a few subsystems, of which this is the one that fits.
    assert_ne!(lines[0].subsystems & nccl_sys::NCCL_INIT, 0);
    &lines[0].text
}

/// What a successful command printed.
#[track_caller]
fn stdout(output: std::process::Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
