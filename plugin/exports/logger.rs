//! Sends `tracing` events to NCCL's logger, so that `NCCL_DEBUG` filters them like its own.
//!
//! `tracing` is linked into this library alone, so its global subscriber is not the application's.

use std::ffi::{CString, c_int};
use std::fmt::{self, Write};
use std::sync::Once;

use nccl_sys::{NCCL_ALL, NCCL_INIT, NCCL_LOG_INFO, NCCL_LOG_WARN, NCCL_NET, ncclDebugLogger_t};
use parking_lot::Mutex;
use tracing::{Event, Level, Metadata, Subscriber, field, span};
use weft_runtime::Nccl;

static LOGGER: Mutex<ncclDebugLogger_t> = Mutex::new(None);

/// Uses `logger` from now on. With none, warnings go to stderr.
pub fn use_logger(logger: ncclDebugLogger_t) {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| _ = tracing::subscriber::set_global_default(ToNccl));
    *LOGGER.lock() = logger;
}

/// The NCCL whose `logger` it is, and which has chosen that version of the net table.
pub fn owner(logger: ncclDebugLogger_t, net_table: Option<u8>) -> Nccl {
    weft_runtime::identify_nccl(logger.map_or(std::ptr::null(), |it| it as *const _), net_table)
}

struct ToNccl;

impl Subscriber for ToNccl {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::from("NET/Weft");
        event.record(&mut |field: &field::Field, value: &dyn fmt::Debug| {
            let _ = if field.name() == "message" {
                write!(line, " {value:?}")
            } else {
                write!(line, " {field}={value:?}")
            };
        });
        let metadata = event.metadata();
        // `NCCL_DEBUG=INFO` shows INIT by default, and NET only when `NCCL_DEBUG_SUBSYS` names it.
        let (level, flags) = match *metadata.level() {
            Level::ERROR | Level::WARN => (NCCL_LOG_WARN, NCCL_ALL),
            Level::INFO => (NCCL_LOG_INFO, NCCL_INIT | NCCL_NET),
            _ => (NCCL_LOG_INFO, NCCL_NET),
        };
        let Some(logger) = *LOGGER.lock() else {
            if level == NCCL_LOG_WARN {
                let _ = std::io::Write::write_all(
                    &mut std::io::stderr(),
                    format!("{line}\n").as_bytes(),
                );
            }
            return;
        };
        // A peer's host name may be in the line.
        let c_string =
            |text: &str| CString::new(text.replace(char::is_control, " ")).unwrap_or_default();
        let (file, line_number) =
            (c_string(metadata.file().unwrap_or("weft")), metadata.line().unwrap_or(0) as c_int);
        // SAFETY: the format takes one C string, and all three strings outlive the call.
        unsafe {
            logger(
                level,
                flags,
                file.as_ptr(),
                line_number,
                c"%s".as_ptr(),
                c_string(&line).as_ptr(),
            )
        };
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
