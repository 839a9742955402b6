//! GPU-initiated networking, through the Gin and Rma tables.
//!
//! The ranks of a collComm are threads of one process, unless one has to die. Every rig has the
//! stand-in CUDA driver here, so GPU windows are tested on tcp too, where they are staged.

mod bad_input;
mod command;
mod failures;
mod gpu;
mod operations;
mod signals;
mod tables;
pub mod team;
mod teardown;

use std::env;
use std::ffi::{CStr, OsStr, c_char, c_int};

use libloading::Library;
use weft_host::Version;
use weft_test_gpu::stand_in_dir;
use weft_tests::Test;

/// `test`, once, with the stand-in as the CUDA driver and with no GDRCopy.
pub fn for_gin(test: Test) -> Test {
    let folder = stand_in_dir().to_str().unwrap();
    let test = test.tables(&[Version::V12]).env("TEST_FAKE_CUDA_DIR", folder);
    let test = test.env("LD_LIBRARY_PATH", &library_path()).env("WEFT_DISABLE_GDRCOPY", "1");
    test.env("WEFT_DISABLE_GIN_HANG_WARNING", "1")
}

pub fn solo() -> Test {
    for_gin(Test::solo())
}

/// The loader's path, with the stand-in driver first.
fn library_path() -> String {
    let inherited = env::var_os("LD_LIBRARY_PATH");
    let inherited = inherited.iter().flat_map(env::split_paths);
    let folders = [stand_in_dir().to_owned()].into_iter().chain(inherited);
    env::join_paths(folders).unwrap().into_string().unwrap()
}

/// The knobs and counters of a stand-in that the plugin loads too.
pub struct Controls {
    library: Library,
    prefix: &'static str,
}

impl Controls {
    fn of(library: impl AsRef<OsStr>, prefix: &'static str) -> Self {
        // SAFETY: the library is one of the tests' own stand-ins.
        Self { library: unsafe { Library::new(library) }.unwrap(), prefix }
    }

    pub fn of_cuda() -> Self {
        Self::of("libcuda.so.1", "fakeCuda")
    }

    pub fn set(&self, knob: &CStr, value: &CStr) {
        type Set = unsafe extern "C" fn(*const c_char, *const c_char) -> c_int;
        // SAFETY: `Set` is the function's signature, and both arguments are C strings.
        assert_eq!(unsafe { self.function::<Set>("Set")(knob.as_ptr(), value.as_ptr()) }, 0);
    }

    pub fn count(&self, what: &CStr) -> u64 {
        type Count = unsafe extern "C" fn(*const c_char) -> u64;
        // SAFETY: `Count` is the function's signature, and the argument is a C string.
        unsafe { self.function::<Count>("Count")(what.as_ptr()) }
    }

    /// # Safety
    /// `F` is a pointer to a function of the right signature.
    unsafe fn function<F: Copy>(&self, verb: &str) -> F {
        // SAFETY: the caller vouches for the type.
        *unsafe { self.library.get(format!("{}{verb}", self.prefix).as_bytes()) }.unwrap()
    }
}
