//! Reading sysfs attributes. One that is missing, empty or malformed is `None`.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// The text of an attribute, without the space around it.
pub(crate) fn text(dir: &Path, name: &str) -> Option<String> {
    let bytes = fs::read(dir.join(name)).ok()?;
    let (text, _, false) = encoding_rs::UTF_8.decode(&bytes) else { return None };
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\0');
    (!text.is_empty()).then(|| text.to_owned())
}

/// The number that an attribute starts with, as in `16` or `16.0 GT/s PCIe`.
pub(crate) fn number<T: FromStr>(dir: &Path, name: &str) -> Option<T> {
    text(dir, name)?.split_whitespace().next()?.parse().ok()
}

/// An attribute such as `0x1d0f`.
pub(crate) fn hex(dir: &Path, name: &str) -> Option<u32> {
    u32::from_str_radix(text(dir, name)?.trim_start_matches("0x"), 16).ok()
}

/// The entries of a folder, in order of name.
pub(crate) fn entries(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The last part of a path.
pub(crate) fn name(path: &Path) -> Option<&str> {
    path.file_name()?.to_str()
}
