//! Makes the library depend on `libcuda-real.so`, through which it passes on every other symbol.
//! The linker wants to see a library of that name, and an empty one will do.

use std::path::PathBuf;
use std::process::Command;

fn main() {
    let empty = PathBuf::from(std::env::var("OUT_DIR").unwrap()).join("libcuda-real.so");
    let linker = std::env::var("RUSTC_LINKER").unwrap_or("cc".into());
    let arguments = ["-shared", "-x", "c", "/dev/null", "-Wl,-soname,libcuda-real.so", "-o"];
    assert!(Command::new(linker).args(arguments).arg(&empty).status().unwrap().success());
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,--no-as-needed,{}", empty.display());
}
