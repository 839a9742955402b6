//! A stand-in for NCCL, to test `weft bench nccl` and `weft tune` over the stand-in CUDA driver.
//!
//! Ranks are processes, or threads that each have their own copy of this library, and they sum on
//! the host. No network is used: a plugin is opened for its name, which goes in the log, and for its
//! tuner if `NCCL_TUNER_PLUGIN` is set. Like NCCL, a copy reads `NCCL_HOSTID` once, and refuses two
//! ranks on one GPU of one host, unless `NCCL_MULTI_RANK_GPU_ENABLE` is set.
//!
//! `FAKE_NCCL_VERSION` is what `ncclGetVersion` gives. `FAKE_NCCL_FAULT` is one of:
//!
//! - `fallback`, to use sockets in the plugin's place;
//! - `hang`, `crash`, or `stale` to leave the result unwritten, at rank 1's thirtieth collective;
//! - `slow`, to make floats slow by the algorithm and protocol that its costs favour;
//! - `tree`, to make a tree give rank 1 one wrong float.

#![allow(non_snake_case)]

mod meeting;
mod tuning;

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, process, thread};

use libloading::Library;
use nccl_sys::{
    NCCL_ALGO_TREE, ncclFunc_t, ncclFuncAllGather, ncclFuncAllReduce, ncclFuncReduceScatter,
};

use self::meeting::Meeting;
use self::tuning::{FAVOURITE, Tuner};

const INVALID_USAGE: c_int = 5;
const REMOTE_ERROR: c_int = 6;
const FLOAT32: c_int = 7;
const SUM: c_int = 0;
const MAX: c_int = 2;
const FAULTY_CALL: usize = 30;
const SLOWNESS: Duration = Duration::from_millis(25);

static HOST: LazyLock<String> = LazyLock::new(|| env::var("NCCL_HOSTID").unwrap_or_default());
// SAFETY: the driver is sound to load.
static DRIVER: LazyLock<Library> =
    LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());

#[repr(C)]
struct UniqueId {
    number: u64,
    padding: [u8; 120],
}

struct Communicator {
    id: u64,
    meeting: Meeting,
    tuner: Option<Tuner>,
    calls: usize,
}

impl Communicator {
    fn join(id: u64, rank: usize, ranks: usize) -> Result<Self, c_int> {
        let meeting = Meeting::join(format!("fake-nccl/{id}").as_bytes(), rank, ranks);
        let meeting = meeting.map_err(|_| REMOTE_ERROR)?;
        let hosts = meeting.gather(&HOST.bytes().map(u32::from).collect::<Vec<_>>());
        let nodes = BTreeSet::from_iter(hosts.map_err(|_| REMOTE_ERROR)?).len();
        if nodes < ranks && env::var_os("NCCL_MULTI_RANK_GPU_ENABLE").is_none() {
            return Err(INVALID_USAGE);
        }
        if ranks == 2 {
            let network = plugin_name().unwrap_or("Socket".into());
            for (from, way) in [(rank, "send"), (1 - rank, "receive")] {
                let to = 1 - from;
                let line =
                    format!("INFO Channel 00/0 : {from} -> {to} [{way}] via NET/{network}/0\n");
                // The copies share no lock, so a line must be one write.
                eprint!("{line}");
            }
        }
        let start = |plugin: std::ffi::OsString| {
            Tuner::start(plugin.as_ref(), id, ranks, nodes).ok_or(INVALID_USAGE)
        };
        let tuner = env::var_os("NCCL_TUNER_PLUGIN").map(start).transpose()?;
        Ok(Self { id, meeting, tuner, calls: 0 })
    }

    /// # Safety
    /// `from` and `to` hold as many elements of 32 bits as NCCL's function for `func` needs.
    unsafe fn run(
        &mut self,
        func: ncclFunc_t,
        [from, to]: [u64; 2],
        count: usize,
        kind: c_int,
        operation: c_int,
    ) -> Result<(), c_int> {
        let Meeting { rank, ranks, .. } = self.meeting;
        let whole = if func == ncclFuncAllReduce { count } else { count * ranks };
        let pair = self
            .tuner
            .as_ref()
            .map(|tuner| tuner.choose(func, 4 * whole).ok_or(INVALID_USAGE))
            .transpose()?;
        let mut mine = vec![0_u32; if func == ncclFuncAllGather { count } else { whole }];
        // SAFETY: the caller vouches for `from`.
        unsafe { copy(mine.as_mut_ptr() as u64, from, mine.len()) };
        let all = self.meeting.gather(&mine).map_err(|_| REMOTE_ERROR)?;
        let combine = |a: u32, b: u32| match (kind, operation) {
            (FLOAT32, SUM) => (f32::from_bits(a) + f32::from_bits(b)).to_bits(),
            (_, MAX) => a.max(b),
            _ => a.wrapping_add(b),
        };
        let first = if func == ncclFuncReduceScatter { rank * count } else { 0 };
        let mut result = match func == ncclFuncAllGather {
            true => all.concat(),
            false => (first..first + count)
                .map(|at| all.iter().map(|it| it[at]).fold(0, combine))
                .collect(),
        };

        self.calls += 1;
        let is_due = (rank, self.calls) == (1, FAULTY_CALL);
        match &*fault() {
            "hang" if is_due => loop {
                thread::park();
            },
            "crash" if is_due => process::abort(),
            "stale" if is_due => return Ok(()),
            "slow" if kind == FLOAT32 && pair == Some(FAVOURITE) => thread::sleep(SLOWNESS),
            "tree" if rank == 1 && pair.is_some_and(|it| it.0 == NCCL_ALGO_TREE) => {
                result[count - 1] ^= 1
            }
            _ => {}
        }
        // SAFETY: the caller vouches for `to`.
        unsafe { copy(to, result.as_ptr() as u64, result.len()) };
        Ok(())
    }
}

fn give(out: &mut *mut Communicator, made: Result<Communicator, c_int>) -> c_int {
    made.map(|communicator| *out = Box::into_raw(Box::new(communicator))).err().unwrap_or(0)
}

fn fault() -> String {
    env::var("FAKE_NCCL_FAULT").unwrap_or_default()
}

fn plugin_name() -> Option<String> {
    let path = env::var_os("NCCL_NET_PLUGIN").filter(|_| fault() != "fallback")?;
    // SAFETY: the test names a plugin, whose table starts with its name.
    unsafe {
        let plugin = Library::new(path).ok()?;
        let table = plugin.get::<&*const c_char>(b"ncclNetPlugin_v11").ok()?;
        Some(CStr::from_ptr(**table).to_string_lossy().into_owned())
    }
}

/// # Safety
/// Both addresses hold `count` elements.
unsafe fn copy(to: u64, from: u64, count: usize) {
    type Copy = unsafe extern "C" fn(u64, u64, usize) -> c_int;
    // SAFETY: the function has this type, and the caller vouches for the memory.
    assert_eq!(unsafe { DRIVER.get::<Copy>(b"cuMemcpy").unwrap()(to, from, 4 * count) }, 0);
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: &mut UniqueId) -> c_int {
    *id = UniqueId { number: RandomState::new().hash_one(()), padding: [0; 120] };
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(
    out: &mut *mut Communicator,
    ranks: c_int,
    id: UniqueId,
    rank: c_int,
) -> c_int {
    give(out, Communicator::join(id.number, rank as usize, ranks as usize))
}

/// The ranks keep their order, whatever their keys.
#[unsafe(no_mangle)]
extern "C" fn ncclCommSplit(
    parent: &Communicator,
    colour: u32,
    _key: c_int,
    out: &mut *mut Communicator,
    _config: *mut c_void,
) -> c_int {
    let Ok(colours) = parent.meeting.gather(&[colour]) else { return REMOTE_ERROR };
    let among = |ranks: &[Vec<u32>]| ranks.iter().filter(|it| **it == [colour]).count();
    let id = parent.id.wrapping_add(1 + u64::from(colour));
    give(out, Communicator::join(id, among(&colours[..parent.meeting.rank]), among(&colours)))
}

/// Exports a collective, with the reduction among its arguments if it has one.
macro_rules! collective {
    ($name:ident, $func:ident $(, $operation:ident)?) => {
        /// # Safety
        /// As for [`Communicator::run`].
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            from: u64,
            to: u64,
            count: usize,
            kind: c_int,
            $($operation: c_int,)?
            communicator: &mut Communicator,
            _stream: *mut c_void,
        ) -> c_int {
            let operation = None$(.or(Some($operation)))?.unwrap_or(SUM);
            // SAFETY: by the caller's promise.
            unsafe { communicator.run($func, [from, to], count, kind, operation) }.err().unwrap_or(0)
        }
    };
}

collective!(ncclAllReduce, ncclFuncAllReduce, operation);
collective!(ncclReduceScatter, ncclFuncReduceScatter, operation);
collective!(ncclAllGather, ncclFuncAllGather);

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: &mut c_int) -> c_int {
    *version = env::var("FAKE_NCCL_VERSION").map_or(22809, |code| code.parse().unwrap());
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(status: c_int) -> *const c_char {
    if status == REMOTE_ERROR { c"remote error" } else { c"invalid usage" }.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_communicator: *mut c_void) -> *const c_char {
    c"the stand-in keeps none".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(_communicator: &Communicator, error: &mut c_int) -> c_int {
    *error = 0;
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(_communicator: Box<Communicator>) -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(_communicator: Box<Communicator>) -> c_int {
    0
}
