//! Runs a command with the emulated device beneath it, and ends as the command does.
//!
//! The command runs as this process's child. So the kernel lets the device access the command's
//! memory on any system where a debugger may trace its own children.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};
use std::{env, io};

use efa_device::protocol::SOCKET_VARIABLE;

fn main() -> ExitCode {
    let arguments: Vec<OsString> = env::args_os().skip(1).collect();
    let [library, program, arguments @ ..] = &arguments[..] else {
        eprintln!("usage: efa-device LIBRARY_TO_PRELOAD COMMAND...");
        return ExitCode::from(2);
    };
    run(library.clone(), Command::new(program).args(arguments)).unwrap_or_else(|why| {
        eprintln!("efa-device: cannot run {}: {why}", program.display());
        ExitCode::from(127)
    })
}

fn run(mut preload: OsString, command: &mut Command) -> io::Result<ExitCode> {
    let folder = tempfile::tempdir()?;
    let socket = folder.path().join("efa-device");
    efa_device::serve(&socket)?;
    if let Some(others) = env::var_os("LD_PRELOAD") {
        preload.extend([":".into(), others]);
    }
    let status = command.env(SOCKET_VARIABLE, socket).env("LD_PRELOAD", preload).status()?;
    efa_device::wind_down();
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(ExitCode::from(code.unwrap_or(1) as u8))
}
