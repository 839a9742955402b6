//! Builds, finds and controls the stand-ins for CUDA and GDRCopy. What goes wrong here panics.

use std::ffi::{CString, c_char, c_int};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs, io};

use cuda_sys::Library;
use tempfile::TempDir;

use crate::Cuda;

/// A folder that holds the stand-in driver as `libcuda.so.1`, for `LD_LIBRARY_PATH`.
///
/// The first call builds it. `TEST_FAKE_CUDA_DIR` names a ready folder instead.
pub fn stand_in_dir() -> &'static Path {
    static DIR: OnceLock<PathBuf> = OnceLock::new();
    DIR.get_or_init(|| env::var_os("TEST_FAKE_CUDA_DIR").map_or_else(link_driver, PathBuf::from))
}

/// The stand-in for GDRCopy, for `WEFT_GDRCOPY`. It looks for the stand-in driver as
/// `libcuda.so.1`, or else where `FAKE_GDRCOPY_DRIVER` says.
///
/// The first call builds it. `TEST_FAKE_GDRCOPY` names a ready file instead.
pub fn gdrcopy_stand_in() -> &'static Path {
    static FILE: OnceLock<PathBuf> = OnceLock::new();
    let built = || build("weft-fake-gdrcopy").join("libfake_gdrcopy.so");
    FILE.get_or_init(|| env::var_os("TEST_FAKE_GDRCOPY").map_or_else(built, PathBuf::from))
}

/// Returns the folder that the package's library is then in.
fn build(package: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("a workspace");
    let target = root.join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()));
    if env::var_os("PLUGIN_TEST_ALL_BUILT").is_some() {
        return target.join("debug");
    }
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet", "--package", package, "--target-dir"]).arg(&target);
    let built = cargo.current_dir(root).output().expect("cargo runs");
    let log = String::from_utf8_lossy(&built.stderr);
    assert!(built.status.success(), "cannot build {package}:\n{log}");
    target.join("debug")
}

fn link_driver() -> PathBuf {
    let dir = build("weft-fake-cuda").join("fake-cuda");
    fs::create_dir_all(&dir).expect("a folder for the stand-in");
    match std::os::unix::fs::symlink("../libfake_cuda.so", dir.join(Library::SONAME)) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => panic!("{dir:?}: {error}"),
        _ => dir,
    }
}

/// A private copy of a stand-in, loaded into this process, with a state and knobs of its own.
///
/// Code under test reaches the same copy through [`StandIn::path`].
pub struct StandIn {
    path: PathBuf,
    set: unsafe extern "C" fn(*const c_char, *const c_char) -> c_int,
    count: unsafe extern "C" fn(*const c_char) -> u64,
    _dir: TempDir,
}

impl StandIn {
    /// Loads a new copy of the driver and turns `knobs`, such as `("FAKE_CUDA_DMABUF", "0")`.
    pub fn new(knobs: &[(&str, &str)]) -> Self {
        Self::load(&stand_in_dir().join(Library::SONAME), "fakeCuda", knobs)
    }

    /// Loads a new copy of GDRCopy's stand-in, over this copy of the driver.
    pub fn gdrcopy(&self, knobs: &[(&str, &str)]) -> Self {
        let gdrcopy = Self::load(gdrcopy_stand_in(), "fakeGdrcopy", knobs);
        gdrcopy.set("FAKE_GDRCOPY_DRIVER", self.path.to_str().expect("a path in UTF-8"));
        gdrcopy
    }

    fn load(original: &Path, prefix: &str, knobs: &[(&str, &str)]) -> Self {
        let dir = TempDir::new().expect("a temporary folder");
        let path = dir.path().join(format!("lib{prefix}.so"));
        fs::copy(original, &path).expect("a copy of the stand-in");
        // SAFETY: the file is a stand-in, these are its signatures, and it stays loaded.
        let stand_in = unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(&path).expect("it loads")));
            let set = *library.get(format!("{prefix}Set").as_bytes()).expect("it has knobs");
            let count = *library.get(format!("{prefix}Count").as_bytes()).expect("it counts");
            Self { path, set, count, _dir: dir }
        };
        for (variable, value) in knobs {
            stand_in.set(variable, value);
        }
        stand_in
    }

    /// The file of this copy.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// This copy of the driver, as an application sees it.
    pub fn cuda(&self) -> Cuda {
        Cuda::load(Some(&self.path)).expect("the stand-in initialises")
    }

    /// Turns one knob.
    pub fn set(&self, variable: &str, value: &str) {
        // SAFETY: both are C strings that outlive the call.
        let refused = unsafe { (self.set)(c_string(variable).as_ptr(), c_string(value).as_ptr()) };
        assert_eq!(refused, 0, "the stand-in refuses {variable}={value}");
    }

    /// The calls made to an entry point, or one of the counters that the stand-in documents.
    pub fn count(&self, what: &str) -> u64 {
        // SAFETY: it is a C string that outlives the call.
        unsafe { (self.count)(c_string(what).as_ptr()) }
    }
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("no NUL in the text")
}

/// What a DMA-BUF from the stand-in stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DmaBufRecord {
    /// The device address of its byte 0.
    pub address: u64,
    /// Its length.
    pub len: u64,
    /// The buffer id at that address when it was exported.
    pub buffer_id: u64,
}

impl DmaBufRecord {
    /// Reads the record, or returns `None` if `fd` is not from the stand-in.
    pub fn read(fd: impl AsFd) -> Option<Self> {
        let mut words = [[0u8; 8]; 4];
        let len = rustix::io::pread(fd, words.as_flattened_mut(), 0).ok()?;
        let [_, address, size, buffer_id] = words.map(u64::from_ne_bytes);
        (len == 32 && words[0] == *b"FAKEDBUF").then_some(Self { address, len: size, buffer_id })
    }
}
