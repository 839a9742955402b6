//! Sends the records of the `log` crate to NCCL's logger, so that `NCCL_DEBUG` filters them like
//! NCCL's own lines.
//!
//! This library has its own copy of `log`, so its global logger is not the application's.

use std::ffi::{CString, c_int};
use std::io::{self, Write};

use log::{Level, LevelFilter, Log, Metadata, Record};
use nccl_sys::{NCCL_ALL, NCCL_INIT, NCCL_LOG_INFO, NCCL_LOG_WARN, NCCL_NET, ncclDebugLogger_t};
use parking_lot::Mutex;
use weft_runtime::Nccl;

static LOGGER: Mutex<ncclDebugLogger_t> = Mutex::new(None);

/// Logs through NCCL's `logger` from now on. If NCCL gives none, warnings go to stderr.
pub fn use_logger(logger: ncclDebugLogger_t) {
    *LOGGER.lock() = logger;
    // This fails only if an earlier `init` has installed the same logger.
    let _ = log::set_logger(&ToNccl);
    log::set_max_level(LevelFilter::Debug);
}

/// Identifies the copy of NCCL that `logger` belongs to. `net_table` is the version of the net table
/// that this NCCL has chosen, if that is known.
pub fn owner(logger: ncclDebugLogger_t, net_table: Option<u8>) -> Nccl {
    weft_runtime::identify_nccl(logger.map_or(std::ptr::null(), |it| it as *const _), net_table)
}

struct ToNccl;

impl Log for ToNccl {
    /// NCCL does the filtering.
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let line = format!("NET/Weft {}", record.args());
        // `NCCL_DEBUG=INFO` shows INIT by default, and NET only when `NCCL_DEBUG_SUBSYS` names it.
        let (level, flags) = match record.level() {
            Level::Error | Level::Warn => (NCCL_LOG_WARN, NCCL_ALL),
            Level::Info => (NCCL_LOG_INFO, NCCL_INIT | NCCL_NET),
            Level::Debug | Level::Trace => (NCCL_LOG_INFO, NCCL_NET),
        };
        let Some(logger) = *LOGGER.lock() else {
            if level == NCCL_LOG_WARN {
                let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
            }
            return;
        };
        // The line may hold a peer's host name, which can have any bytes.
        let c_string =
            |text: &str| CString::new(text.replace(char::is_control, " ")).unwrap_or_default();
        let (file, line) = (c_string(record.file().unwrap_or("weft")), c_string(&line));
        let line_number = record.line().unwrap_or(0) as c_int;
        // SAFETY: the format takes one C string, and all three strings outlive the call.
        unsafe { logger(level, flags, file.as_ptr(), line_number, c"%s".as_ptr(), line.as_ptr()) };
    }

    fn flush(&self) {}
}
