//! Opens a library as NCCL opens a plugin, and reads the names in its tables.

use std::ffi::{CStr, OsStr, OsString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr;

use anyhow::{Result, ensure};
use libloading::os::unix::{Library as Handle, RTLD_LOCAL, RTLD_NOW};
use serde::{Deserialize, Serialize};

use super::Probe;
use crate::selection::NET_NAME;

/// No release of NCCL has a table with a higher version.
const VERSIONS: std::ops::RangeInclusive<u8> = 1..=32;

#[derive(Default, Serialize, Deserialize)]
pub struct Library {
    /// The file that the loader chose, if it opened one.
    pub path: Option<OsString>,
    /// The loader's error, if it opened no file.
    pub error: String,
    /// The version and name of the net table that NCCL would take.
    pub net: Option<(u8, String)>,
    pub has_gin: bool,
    pub is_weft: bool,
}

/// The start of glibc's `struct link_map`.
#[repr(C)]
struct LinkMap {
    address: usize,
    name: *const c_char,
}

pub(super) fn run(probe: &mut Probe<Library>, name: &OsStr, newest_table: u8) -> Result<()> {
    probe.step("it was loaded")?;
    // SAFETY: NCCL would load this library too, and a crash ends only this probe.
    let library = match unsafe { Handle::open(Some(name), RTLD_NOW | RTLD_LOCAL) } {
        Ok(library) => library,
        Err(error) => {
            probe.found.error = error.to_string();
            return Ok(());
        }
    };
    let table_name = |kind: &str, version: u8| {
        // SAFETY: a symbol of that name is a table, which starts with a C string or null.
        unsafe {
            let symbol = format!("nccl{kind}Plugin_v{version}");
            let name = **library.get::<*const *const c_char>(symbol.as_bytes()).ok()?;
            let name = if name.is_null() { c"" } else { CStr::from_ptr(name) };
            Some(name.to_string_lossy().into_owned())
        }
    };
    let any = |kind| VERSIONS.rev().find_map(|version| table_name(kind, version));
    let net =
        (6..=newest_table).rev().find_map(|version| Some((version, table_name("Net", version)?)));
    // The name in Weft's net table changes with `NCCL_NET`, but the name in its tuner table does
    // not.
    let is_weft =
        ["Net", "Tuner"].into_iter().any(|kind| any(kind).is_some_and(|it| it == NET_NAME));
    let has_gin = any("Gin").or_else(|| any("Rma")).is_some();

    let mut map: *const LinkMap = ptr::null();
    let out = (&raw mut map).cast::<c_void>();
    // SAFETY: the handle is open and stays so, and the call writes one pointer.
    let status = unsafe { libc::dlinfo(library.into_raw(), libc::RTLD_DI_LINKMAP, out) };
    ensure!(status == 0, "the loader does not say which file it opened");
    // SAFETY: the map and its name live as long as the library.
    let path = OsStr::from_bytes(unsafe { CStr::from_ptr((*map).name) }.to_bytes());
    probe.found = Library { path: Some(path.into()), error: String::new(), net, has_gin, is_weft };
    Ok(())
}
