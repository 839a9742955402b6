//! Where the loader looks for a library that is named without a folder.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::locate::is_same_file;

pub const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";
const CACHE: &str = "/etc/ld.so.cache";

/// The folders of `LD_LIBRARY_PATH`, in order. An empty entry stands for the current folder.
pub fn library_path() -> Vec<PathBuf> {
    let value = env::var_os(LIBRARY_PATH).filter(|value| !value.is_empty());
    let entries =
        value.iter().flat_map(|value| value.as_bytes().split(|byte| b":;".contains(byte)));
    entries
        .map(|entry| OsStr::from_bytes(if entry.is_empty() { b"." } else { entry }).into())
        .collect()
}

/// Whether the loader would take `folder` in `LD_LIBRARY_PATH` as it is written.
pub fn can_list(folder: &Path) -> bool {
    !folder.as_os_str().as_bytes().iter().any(|byte| b":;$".contains(byte))
}

/// The distinct files that go by `name`, in the order in which the loader tries them.
pub fn copies(name: &OsStr) -> Vec<PathBuf> {
    // The cache ends in a table of C strings, among which are the paths.
    let cache = std::fs::read(CACHE).unwrap_or_default();
    let cached = cache.split(|&byte| byte == 0).map(|text| Path::new(OsStr::from_bytes(text)));
    let cached = cached.filter(|path| path.is_absolute() && path.file_name() == Some(name));
    let debian = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
    let system = match Path::new(&debian).is_dir() {
        true => vec![&*debian, "/usr/lib"],
        false => vec!["/usr/lib64"],
    };

    let listed = library_path().into_iter().map(|folder| folder.join(name));
    let system = system.into_iter().map(|folder| Path::new(folder).join(name));
    let mut found: Vec<PathBuf> = Vec::new();
    for path in listed.chain(cached.map(Into::into)).chain(system) {
        if path.is_file() && !found.iter().any(|earlier| is_same_file(earlier, &path)) {
            found.push(path);
        }
    }
    found
}
