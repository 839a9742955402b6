//! Starts callgrind, and controls it from inside the program that it runs.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};

/// Callgrind counts `rep movsb` once for each byte, so the C library is told to use vectors.
const TUNABLES: &str = "glibc.cpu.x86_rep_movsb_threshold=0x7fffffff:\
    glibc.cpu.x86_rep_stosb_threshold=0x7fffffff";

/// A command that runs `program` under callgrind, with counting off at first. Each
/// [`Request::Dump`] writes `out.N`, where N counts from 1.
pub fn command(program: &Path, out: &Path) -> Command {
    let mut file = OsString::from("--callgrind-out-file=");
    file.push(out);
    let mut command = Command::new("valgrind");
    command.args(["--tool=callgrind", "--quiet", "--instr-atstart=no", "--vgdb=no"]);
    command.args(["--fair-sched=try", "--compress-strings=no", "--compress-pos=no"]);
    command.arg(file).arg(program).env("GLIBC_TUNABLES", TUNABLES).env("LD_BIND_NOW", "1");
    command.stdin(Stdio::null());
    command
}

/// Callgrind's client requests, numbered as in its header. They are written out here because
/// `crabgrind`, the crate for them, needs valgrind's headers and libclang to build.
#[derive(Clone, Copy)]
pub enum Request {
    /// Writes the counts, and zeroes them.
    Dump = 0x4354_0000,
    Zero = 0x4354_0001,
    /// Stops counting in this thread, or starts again.
    Toggle = 0x4354_0002,
    StartInstrumenting = 0x4354_0004,
}

impl Request {
    /// Sends the request. Valgrind recognises a series of rotations that add up to none, so outside
    /// valgrind this does nothing.
    pub fn send(self) {
        let arguments = [self as usize, 0, 0, 0, 0, 0];
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every register but the result's ends as it began.
        unsafe {
            std::arch::asm!(
                "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
                in("rax") arguments.as_ptr(), inout("rdx") 0_usize => _,
            );
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: as above.
        unsafe {
            std::arch::asm!(
                "ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61",
                "orr x10, x10, x10",
                in("x4") arguments.as_ptr(), inout("x3") 0_usize => _,
            );
        }
    }
}
