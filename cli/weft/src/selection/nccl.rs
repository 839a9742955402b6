//! Which NCCL a job that starts from here would load. Nothing here loads it.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::search;

const LIBRARY: &str = "libnccl.so.2";

/// Lists the folders of PyTorch and of pip's `nvidia-nccl-*`, without running any of their code.
const FIND_PACKAGES: &str = "
import importlib.util
for name in 'torch', 'nvidia.nccl':
    try:
        for folder in importlib.util.find_spec(name).submodule_search_locations:
            print(name, folder)
    except Exception:
        pass
";

/// A library, and why a job would load it.
pub struct Candidate {
    pub path: PathBuf,
    pub source: &'static str,
}

/// Lists the libraries that a job might load, the likeliest first. PyTorch finds its own NCCL by an
/// `RPATH`, which only a preloaded library overrides.
pub fn candidates() -> Vec<Candidate> {
    let packages = python_packages();
    let has_torch = packages.iter().any(|(name, _)| name == "torch");
    let in_python = || packages.iter().map(|(_, folder)| folder.join("lib").join(LIBRARY));
    let in_python = |is_wanted| in_python().filter(|path| is_wanted && path.is_file()).collect();
    let sources: [(Vec<PathBuf>, _); 4] = [
        (preloaded(), "preloaded"),
        (in_python(has_torch), "PyTorch's"),
        (search::copies(LIBRARY.as_ref()).into_iter().take(1).collect(), "on the loader's path"),
        (in_python(!has_torch), "in python3's packages"),
    ];
    let of = |(paths, source): (Vec<_>, _)| {
        paths.into_iter().map(move |path| Candidate { path, source })
    };
    sources.into_iter().flat_map(of).collect()
}

fn preloaded() -> Vec<PathBuf> {
    let list = env::var_os("LD_PRELOAD").unwrap_or_default();
    let paths = list.as_bytes().split(|byte| b": ".contains(byte));
    let is_nccl =
        |path: &&Path| path.file_name().is_some_and(|it| it.as_bytes().starts_with(b"libnccl.so"));
    paths.map(|path| Path::new(OsStr::from_bytes(path))).filter(is_nccl).map(Into::into).collect()
}

fn python_packages() -> Vec<(String, PathBuf)> {
    // It runs in /, since Python would take packages from the current folder too.
    let mut python = Command::new("python3");
    let output = python.args(["-c", FIND_PACKAGES]).current_dir("/").stdin(Stdio::null()).output();
    let output = output.map(|output| output.stdout).unwrap_or_default();
    let lines = String::from_utf8_lossy(&output);
    let packages = lines.lines().filter_map(|line| line.split_once(' '));
    packages.map(|(name, folder)| (name.into(), folder.into())).collect()
}
