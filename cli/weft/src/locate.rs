//! Finds the plugin that came with this program.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// The library's name once installed.
pub const INSTALLED_NAME: &str = "libnccl-net-weft.so";
/// The value of `NCCL_NET_PLUGIN` that stands for that name.
pub const SHORT_NAME: &str = "weft";
/// The library's name in Cargo's target folder.
pub const CARGO_NAME: &str = "libnccl_net_weft.so";

/// Gives the absolute path of `given`, or else of the library that was installed or built with this
/// program. If the file is a link, it is not resolved, since NCCL goes by the link's name.
pub fn plugin(given: Option<&Path>) -> Result<PathBuf> {
    if let Some(path) = given {
        return absolute(path).with_context(|| format!("no plugin at {}", path.display()));
    }
    let program = env::current_exe().context("cannot tell where this program is")?;
    let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/"));
    let installed = prefix.join("lib").join(INSTALLED_NAME);
    let built = program.with_file_name(CARGO_NAME);
    absolute(&installed).or_else(|| absolute(&built)).with_context(|| {
        let (installed, built) = (installed.display(), built.display());
        format!("no plugin at {installed} or {built}: run `make build`, or give --plugin PATH")
    })
}

/// Whether both paths lead to one file.
pub fn is_same_file(one: &Path, other: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(one).is_some_and(|one| Some(one) == identity(other))
}

fn absolute(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok().filter(|path| path.exists() && !path.is_dir())?;
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}
