//! Finds NCCL, and wraps the calls of its collectives.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use weft_tuner::{Collective, Named};

use crate::cuda::{DeviceArray, Gpu};
use crate::library::functions;
use crate::selection;

const UINT32: c_int = 3;
const FLOAT32: c_int = 7;
const SUM: c_int = 0;
const MAX: c_int = 2;

/// What lets the ranks of one communicator find each other.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

functions!(Functions {
    ncclGetVersion(*mut c_int) -> c_int;
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetLastError(*mut c_void) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> c_int;
    ncclCommInitRank(*mut *mut c_void, c_int, UniqueId, c_int) -> c_int;
    ncclAllReduce(u64, u64, usize, c_int, c_int, *mut c_void, *mut c_void) -> c_int;
    ncclAllGather(u64, u64, usize, c_int, *mut c_void, *mut c_void) -> c_int;
    ncclReduceScatter(u64, u64, usize, c_int, c_int, *mut c_void, *mut c_void) -> c_int;
    ncclCommSplit(*mut c_void, c_int, c_int, *mut *mut c_void, *mut c_void) -> c_int;
    ncclCommGetAsyncError(*mut c_void, *mut c_int) -> c_int;
    ncclCommDestroy(*mut c_void) -> c_int;
    ncclCommAbort(*mut c_void) -> c_int;
});

/// The NCCL that a job would load, with its version.
pub fn find() -> Result<(PathBuf, String)> {
    let first = selection::nccl::candidates().into_iter().next();
    check(&first.context("no NCCL on the loader's path or in python3 (give --nccl)")?.path)
}

/// The NCCL that the user named, with its version.
pub fn named(path: &Path) -> Result<(PathBuf, String)> {
    // The loader would not look for a bare file name in the current folder.
    check(&path.canonicalize().unwrap_or_else(|_| path.to_owned()))
}

fn check(path: &Path) -> Result<(PathBuf, String)> {
    let (nccl, mut code) = (Nccl::load(path)?, 0);
    // SAFETY: the pointer is to a local.
    nccl.check("ncclGetVersion", unsafe { (nccl.0.ncclGetVersion)(&mut code) })?;
    let version = format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
    Ok((nccl.file()?, version))
}

pub struct Nccl(Functions);

impl Nccl {
    pub fn load(path: &Path) -> Result<Self> {
        Ok(Self(Functions::load(path).context("cannot load NCCL")?))
    }

    /// Loads a copy of the library so that it keeps its globals to itself.
    pub fn load_apart(path: &Path) -> Result<Self> {
        let flags = RTLD_NOW | RTLD_LOCAL | libc::RTLD_DEEPBIND;
        // SAFETY: it is NCCL, which is sound to load.
        let library = unsafe { Library::open(Some(path), flags) }.context("cannot load NCCL")?;
        library.into_raw();
        Self::load(path)
    }

    /// The file from which the loader has loaded NCCL.
    fn file(&self) -> Result<PathBuf> {
        // SAFETY: null pointers are valid in the struct.
        let mut info: libc::Dl_info = unsafe { std::mem::zeroed() };
        // SAFETY: the pointer is to a local.
        let is_found = unsafe { libc::dladdr(self.0.ncclGetVersion as _, &mut info) } != 0;
        ensure!(is_found && !info.dli_fname.is_null(), "cannot tell where NCCL's file is");
        // SAFETY: it is a C string that lives as long as the library.
        Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(info.dli_fname) }.to_bytes()).into())
    }

    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: the pointer is to a local.
        self.check("ncclGetUniqueId", unsafe { (self.0.ncclGetUniqueId)(&mut id) })?;
        Ok(id)
    }

    /// Joins a communicator that has `ranks` ranks, as its rank `rank`.
    pub fn join<'a>(
        &'a self,
        gpu: &'a Gpu,
        id: UniqueId,
        rank: usize,
        ranks: c_int,
    ) -> Result<Communicator<'a>> {
        let mut raw = null_mut();
        // SAFETY: the pointer is to a local.
        let status = unsafe { (self.0.ncclCommInitRank)(&mut raw, ranks, id, rank as c_int) };
        self.check("ncclCommInitRank", status)?;
        Ok(Communicator { nccl: self, gpu, raw })
    }

    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both give a static C string, and the second ignores its argument.
        let [kind, warning] = unsafe {
            [(self.0.ncclGetErrorString)(status), (self.0.ncclGetLastError)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        bail!("{call} failed: {kind}; last warning: {}", warning.trim())
    }
}

/// One rank's NCCL communicator. It has no `Drop`, since after a failure the only clean-up that
/// cannot hang is to end the process.
pub struct Communicator<'a> {
    nccl: &'a Nccl,
    gpu: &'a Gpu,
    raw: *mut c_void,
}

impl Communicator<'_> {
    /// Starts to sum every rank's `count` elements at `from` into `to`, on the GPU's stream.
    ///
    /// # Safety
    /// `from` and `to` must be GPU memory for `count` elements, and stay allocated until the stream
    /// is idle.
    pub unsafe fn start_all_reduce(&self, from: u64, to: u64, count: usize) -> Result<()> {
        let (call, stream) = (self.nccl.0.ncclAllReduce, self.gpu.stream());
        // SAFETY: the caller vouches for the memory, and the communicator is live.
        let status = unsafe { call(from, to, count, UINT32, SUM, self.raw, stream) };
        self.nccl.check("ncclAllReduce", status)
    }

    /// Starts to sum or gather floats. `count` is as NCCL's function for `collective` takes it.
    ///
    /// # Safety
    /// `from` and `to` must be GPU memory that is large enough for the collective, and stay
    /// allocated until the stream is idle.
    pub unsafe fn start_on_floats(
        &self,
        collective: Collective,
        from: u64,
        to: u64,
        count: usize,
    ) -> Result<()> {
        let (functions, raw, stream) = (&self.nccl.0, self.raw, self.gpu.stream());
        // SAFETY: the caller vouches for the memory, and the communicator is live.
        let status = unsafe {
            match collective {
                Collective::AllReduce => {
                    (functions.ncclAllReduce)(from, to, count, FLOAT32, SUM, raw, stream)
                }
                Collective::AllGather => {
                    (functions.ncclAllGather)(from, to, count, FLOAT32, raw, stream)
                }
                Collective::ReduceScatter => {
                    (functions.ncclReduceScatter)(from, to, count, FLOAT32, SUM, raw, stream)
                }
                Collective::Broadcast | Collective::Reduce => bail!("a {collective} needs a root"),
            }
        };
        self.nccl.check(collective.name(), status)
    }

    /// Sums the first `count` elements of every rank's `array` in place, and waits for it.
    pub fn all_reduce(&self, array: &DeviceArray, count: usize) -> Result<()> {
        let data = array.first(count);
        // SAFETY: the array holds `count` elements, and is never freed.
        unsafe { self.start_all_reduce(data, data, count) }?;
        self.wait(Duration::from_millis(1))
    }

    /// Replaces each of the first `count` elements by the greatest that any rank has there.
    pub fn find_greatest(&self, array: &DeviceArray, count: usize) -> Result<()> {
        let (call, data) = (self.nccl.0.ncclAllReduce, array.first(count));
        // SAFETY: the array holds `count` elements and is never freed, and the communicator is live.
        let status = unsafe { call(data, data, count, UINT32, MAX, self.raw, self.gpu.stream()) };
        self.nccl.check("ncclAllReduce", status)?;
        self.wait(Duration::ZERO)
    }

    /// Waits for the collectives that have been started, and sleeps for `pause` between its checks.
    pub fn wait(&self, pause: Duration) -> Result<()> {
        // After a network error the kernel spins for ever, so a blocking wait on the stream would
        // never return.
        while !self.gpu.is_idle()? {
            let mut error = 0;
            // SAFETY: the communicator is live, and the pointer is to a local.
            let status = unsafe { (self.nccl.0.ncclCommGetAsyncError)(self.raw, &mut error) };
            self.nccl.check("ncclCommGetAsyncError", status)?;
            self.nccl.check("the collective", error)?;
            // NCCL's proxy thread may have to share this core.
            if pause.is_zero() { thread::yield_now() } else { thread::sleep(pause) }
        }
        Ok(())
    }

    /// Joins the communicator of the ranks that give the same `colour`, in the order of their keys.
    pub fn split(&self, colour: usize, key: usize) -> Result<Self> {
        let (call, mut raw) = (self.nccl.0.ncclCommSplit, null_mut());
        // SAFETY: the communicator is live, the pointer is to a local, and no configuration is needed.
        let status = unsafe { call(self.raw, colour as c_int, key as c_int, &mut raw, null_mut()) };
        self.nccl.check("ncclCommSplit", status)?;
        Ok(Self { raw, ..*self })
    }

    /// Gives the communicator up, together with any collective that is still running on it.
    pub fn abort(self) -> Result<()> {
        // SAFETY: the communicator is live, and `self` is its only handle.
        let status = unsafe { (self.nccl.0.ncclCommAbort)(self.raw) };
        self.nccl.check("ncclCommAbort", status)
    }

    pub fn destroy(self) -> Result<()> {
        // SAFETY: the communicator is live and idle, and `self` is its only handle.
        let status = unsafe { (self.nccl.0.ncclCommDestroy)(self.raw) };
        self.nccl.check("ncclCommDestroy", status)
    }
}
