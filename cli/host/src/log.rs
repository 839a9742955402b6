//! The logger that plugins are given. It formats each line as NCCL would, and keeps it.
//!
//! NCCL's logger has no context argument, so there is one log per process.

use std::arch::naked_asm;
use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_uint, c_ulong, c_void};
use std::fmt;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

/// NCCL builds a line in a buffer of this size.
const LINE_BYTES: usize = 1024;
/// Older lines are dropped, so that a plugin that traces every call cannot exhaust memory.
const KEPT_LINES: usize = 10_000;

static LINES: Mutex<VecDeque<Line>> = Mutex::new(VecDeque::new());
static ECHO: AtomicBool = AtomicBool::new(false);
static WARNINGS_ONLY: AtomicBool = AtomicBool::new(false);

/// How much a line matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// Shown from `NCCL_DEBUG=WARN`, and returned by `ncclGetLastError`.
    Warn,
    /// Shown from `NCCL_DEBUG=INFO`.
    Info,
    /// Any other of NCCL's levels, by number.
    Other(c_uint),
}

/// One call of the logger.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    /// Its level.
    pub level: Level,
    /// The mask that `NCCL_DEBUG_SUBSYS` filters by.
    pub subsystems: c_ulong,
    /// The formatted message.
    pub text: String,
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.level {
            Level::Warn => write!(f, "WARN {}", self.text),
            Level::Info => write!(f, "INFO {}", self.text),
            Level::Other(level) => write!(f, "({level}) {}", self.text),
        }
    }
}

/// Removes and returns the lines logged so far, oldest first.
pub fn take() -> Vec<Line> {
    LINES.lock().drain(..).collect()
}

/// Like [`take`], but returns only the text of the warnings.
pub fn take_warnings() -> Vec<String> {
    let warnings = take().into_iter().filter(|line| line.level == Level::Warn);
    warnings.map(|line| line.text).collect()
}

/// From now on, also prints each line to stderr, where it survives a crash.
pub fn echo() {
    ECHO.store(true, Ordering::Relaxed);
}

/// From now on, drops all but warnings unformatted, as NCCL does in a job that is not debugged.
pub fn keep_only_warnings() {
    WARNINGS_ONLY.store(true, Ordering::Relaxed);
}

/// The type of NCCL's logger: level, subsystems, file, line, and what `printf` takes.
pub type Logger = unsafe extern "C" fn(c_uint, c_ulong, *const c_char, c_int, *const c_char, ...);

/// The function to pass to a plugin's `init`.
pub fn logger() -> Logger {
    // SAFETY: `start_arguments` is written for the calling convention of exactly this type.
    unsafe { std::mem::transmute::<unsafe extern "C" fn(), Logger>(start_arguments) }
}

/// Does what `va_start` does, then calls [`record`] with the list as a sixth argument.
///
/// Stable Rust cannot define a C-variadic function, and a C file would make the build need a C
/// compiler. The list's layout is in section 3.5.7 of the System V AMD64 ABI.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
unsafe extern "C" fn start_arguments() {
    naked_asm!(
        // The list is at 0, and the save area (6 integer, then 8 vector registers) at 32.
        "sub rsp, 216",
        "mov [rsp + 72], r9",
        "movaps [rsp + 80], xmm0",
        "movaps [rsp + 96], xmm1",
        "movaps [rsp + 112], xmm2",
        "movaps [rsp + 128], xmm3",
        "movaps [rsp + 144], xmm4",
        "movaps [rsp + 160], xmm5",
        "movaps [rsp + 176], xmm6",
        "movaps [rsp + 192], xmm7",
        "mov dword ptr [rsp], 40",     // gp_offset: five integer registers are named
        "mov dword ptr [rsp + 4], 48", // fp_offset: no vector register is
        "lea rax, [rsp + 224]",
        "mov [rsp + 8], rax",          // overflow_arg_area: just above the return address
        "lea rax, [rsp + 32]",
        "mov [rsp + 16], rax",         // reg_save_area
        "mov r9, rsp",
        "call {record}",
        "add rsp, 216",
        "ret",
        record = sym record,
    )
}

/// The version for aarch64. The list's layout is in AAPCS64's appendix on variable argument lists.
#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
unsafe extern "C" fn start_arguments() {
    naked_asm!(
        // The list is at 16, the three unnamed integer registers at 56, the vector ones at 80.
        "stp x29, x30, [sp, #-208]!",
        "mov x29, sp",
        "str x5, [sp, #56]",
        "stp x6, x7, [sp, #64]",
        "stp q0, q1, [sp, #80]",
        "stp q2, q3, [sp, #112]",
        "stp q4, q5, [sp, #144]",
        "stp q6, q7, [sp, #176]",
        "add x9, sp, #208",
        "add x10, sp, #80",
        "str x9, [sp, #16]",      // __stack
        "stp x10, x9, [sp, #24]", // __gr_top, __vr_top
        "mov w9, #-24",
        "mov w10, #-128",
        "stp w9, w10, [sp, #40]", // __gr_offs, __vr_offs
        "add x5, sp, #16",
        "bl {record}",
        "ldp x29, x30, [sp], #208",
        "ret",
        record = sym record,
    )
}

unsafe extern "C" {
    /// Both ABIs pass a `va_list` as a pointer to it.
    fn vsnprintf(out: *mut c_char, size: usize, format: *const c_char, list: *mut c_void) -> c_int;
}

/// # Safety
/// `format` is null or a `printf` format, and `arguments` is a `va_list` that matches it.
unsafe extern "C" fn record(
    level: c_uint,
    subsystems: c_ulong,
    _file: *const c_char,
    _line: c_int,
    format: *const c_char,
    arguments: *mut c_void,
) {
    if level != nccl_sys::NCCL_LOG_WARN && WARNINGS_ONLY.load(Ordering::Relaxed) {
        return;
    }
    let mut bytes = [0_u8; LINE_BYTES];
    if !format.is_null() {
        // SAFETY: the caller vouches for the format and the list; the size is the buffer's.
        unsafe { vsnprintf(bytes.as_mut_ptr().cast(), bytes.len(), format, arguments) };
    }
    let text = CStr::from_bytes_until_nul(&bytes).unwrap_or_default();
    let line = Line {
        level: match level {
            nccl_sys::NCCL_LOG_WARN => Level::Warn,
            nccl_sys::NCCL_LOG_INFO => Level::Info,
            other => Level::Other(other),
        },
        subsystems,
        text: text.to_string_lossy().into_owned(),
    };
    if ECHO.load(Ordering::Relaxed) {
        // A closed stderr must not panic inside the plugin's call.
        let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
    }
    let mut lines = LINES.lock();
    if lines.len() == KEPT_LINES {
        lines.pop_front();
    }
    lines.push_back(line);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formats_arguments_from_registers_and_stack_and_cuts_long_lines() {
        let file = c"file.c".as_ptr();
        let format = c"%s %d %ld %#x %c %zu | %g %g %g %g %g %g %g %g %g %.2f | %s".as_ptr();
        let long = std::ffi::CString::new("x".repeat(5000)).unwrap();
        // SAFETY: the arguments match the format.
        #[rustfmt::skip]
        unsafe {
            logger()(
                3, 0x11, file, 7, format,
                c"first".as_ptr(), -2, 1_i64 << 40, 255, c_int::from(b'c'), 6_usize,
                1.5, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0, 10.25,
                c"last".as_ptr(),
            );
        };
        // SAFETY: as above.
        unsafe { logger()(2, !0, file, 8, c"%s".as_ptr(), long.as_ptr()) };

        let lines = take();
        assert_eq!(
            lines[0].to_string(),
            "INFO first -2 1099511627776 0xff c 6 | 1.5 2 3 4 5 6 7 8 9 10.25 | last"
        );
        assert_eq!(lines[0].subsystems, 0x11);
        assert_eq!(lines[1].level, Level::Warn);
        assert_eq!(lines[1].text.len(), LINE_BYTES - 1);
        assert_eq!(take(), []);
    }
}
