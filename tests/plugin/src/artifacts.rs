//! Builds what `cargo test` does not, in the profile of the running test, once per process.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

pub(crate) const LIBRARY_VARIABLE: &str = "PLUGIN_TEST_LIBRARY";

/// The path of the plugin's library, which is built first unless `PLUGIN_TEST_LIBRARY` names one.
pub fn library() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| match env::var_os(LIBRARY_VARIABLE) {
        Some(path) => path.into(),
        None => build(&["--package=weft-plugin"], "libnccl_net_weft.so"),
    });
    &PATH
}

/// The `weft` command.
pub fn weft() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| build(&["--package=weft-cli"], "weft"));
    &PATH
}

/// Runs `cargo build` with `arguments`, unless `PLUGIN_TEST_ALL_BUILT` is set, and returns the path
/// of `file` in the profile's folder.
pub fn build(arguments: &[&str], file: &str) -> PathBuf {
    // A test binary is TARGET/PROFILE/deps/NAME.
    let test = env::current_exe().unwrap();
    let folder = test.ancestors().nth(2).unwrap();
    if env::var_os("PLUGIN_TEST_ALL_BUILT").is_some() {
        return folder.join(file);
    }
    let profile = folder.file_name().unwrap();
    let output = Command::new(env!("CARGO"))
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(["build", "--quiet", "--profile"])
        .arg(if profile == "debug" { "dev".as_ref() } else { profile })
        .arg("--target-dir")
        .arg(folder.parent().unwrap())
        .args(arguments)
        .output()
        .expect("cannot run cargo");
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "cannot build {file}:\n{errors}");
    folder.join(file)
}
