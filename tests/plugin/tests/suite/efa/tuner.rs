//! Drives the plugin's tuner tables as NCCL does.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};

use libloading::Library;
use nccl_sys::*;
use weft_host::{Code, Result, log};
use weft_tests::artifacts;

/// NCCL's costs, by algorithm and protocol.
pub type Costs = [[f32; 3]; 7];

/// Costs that favour LL and the first algorithm, and in which NVLS is ruled out already.
pub const COSTS: Costs = {
    let mut costs = [[1.0, 2.0, 3.0]; 7];
    costs[NCCL_ALGO_NVLS as usize] = [NCCL_ALGO_PROTO_IGNORE; 3];
    costs
};
/// The chunk size that NCCL has found.
pub const CHUNK: usize = 1 << 19;

/// What a tuner answers for one collective.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Answer {
    pub costs: Costs,
    /// The algorithm and protocol, which only v2 names.
    pub named: [c_int; 2],
    pub channels: c_int,
    pub chunk: usize,
}

impl Answer {
    pub fn untouched(costs: Costs) -> Self {
        Self { costs, named: [NCCL_ALGO_UNDEF, NCCL_PROTO_UNDEF], channels: 0, chunk: CHUNK }
    }

    /// The algorithm and protocol that NCCL then takes.
    pub fn choice(&self) -> [c_int; 2] {
        let usable = (0..).zip(self.costs.as_flattened()).filter(|(_, cost)| **cost >= 0.0);
        let (at, _) = usable.min_by(|a, b| a.1.total_cmp(b.1)).unwrap();
        if self.named[0] == NCCL_ALGO_UNDEF { [at / 3, at % 3] } else { self.named }
    }
}

/// The tuner of one communicator.
pub struct Tuner {
    library: Library,
    version: u32,
    ctx: *mut c_void,
}

/// Calls a member of the tuner's table, which is of that type.
macro_rules! call {
    ($tuner:expr, $type:ty, $member:ident $arguments:tt) => {{
        let symbol = format!("ncclTunerPlugin_v{}", $tuner.version);
        // SAFETY: the symbol is that table, and the pointers are to locals of NCCL's types.
        Code::check(stringify!($member), unsafe {
            let table = **$tuner.library.get::<*const $type>(symbol.as_bytes()).unwrap();
            assert_eq!(CStr::from_ptr(table.name), c"Weft");
            table.$member.unwrap()$arguments
        })
    }};
}

/// An id that no other communicator on this machine has.
pub fn new_id() -> u64 {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    u64::from(std::process::id()) << 32 | COUNT.fetch_add(1, Ordering::Relaxed)
}

impl Tuner {
    pub fn start(version: u32, nodes: usize, ranks: usize) -> Result<Self> {
        Self::start_as(new_id(), version, nodes, ranks)
    }

    pub fn start_as(id: u64, version: u32, nodes: usize, ranks: usize) -> Result<Self> {
        // SAFETY: the library is the plugin under test.
        let library = unsafe { Library::new(artifacts::library()) }.unwrap();
        let mut tuner = Self { library, version, ctx: null_mut() };
        let (ctx, logger) = (&raw mut tuner.ctx, Some(log::logger()));
        let (mut nvlink, mut v5, mut v7) = Default::default();
        match version {
            // Up to v4, the tables differ only in `getCollInfo`.
            ..=4 => call!(tuner, ncclTuner_v4_t, init(ranks, nodes, logger, ctx)),
            5 | 6 => call!(
                tuner,
                ncclTuner_v5_t,
                init(ctx, id, ranks, nodes, logger, &mut nvlink, &mut v5)
            ),
            _ => call!(
                tuner,
                ncclTuner_v7_t,
                init(ctx, id, ranks, nodes, logger, &mut nvlink, &mut v7)
            ),
        }?;
        Ok(tuner)
    }

    #[track_caller]
    pub fn ask(&self, func: ncclFunc_t, bytes: usize, costs: Costs) -> Answer {
        self.try_ask(func, bytes, costs).unwrap()
    }

    /// Asks all that NCCL does for one collective that it launches.
    pub fn try_ask(&self, func: ncclFunc_t, bytes: usize, costs: Costs) -> Result<Answer> {
        let (mut answer, ctx) = (Answer::untouched(costs), self.ctx);
        let (costs, channels) = ((&raw mut answer.costs).cast(), &raw mut answer.channels);
        let [algorithm, protocol] = &mut answer.named;
        match self.version {
            2 => call!(
                self,
                ncclTuner_v2_t,
                getCollInfo(ctx, func, bytes, 0, 1, 1, algorithm, protocol, channels)
            ),
            3 => {
                call!(self, ncclTuner_v3_t, getCollInfo(ctx, func, bytes, 1, costs, 7, 3, channels))
            }
            4 => call!(
                self,
                ncclTuner_v4_t,
                getCollInfo(ctx, func, bytes, 1, costs, 7, 3, 0, channels)
            ),
            _ => call!(
                self,
                ncclTuner_v5_t,
                getCollInfo(ctx, func, bytes, 1, costs, 7, 3, 0, channels)
            ),
        }?;
        if self.version >= 6 {
            let ([algorithm, protocol], share) = (answer.choice(), bytes / 16);
            call!(
                self,
                ncclTuner_v6_t,
                getChunkSize(ctx, func, share, algorithm, protocol, 1, &mut answer.chunk)
            )?;
        }
        Ok(answer)
    }
}

impl Drop for Tuner {
    fn drop(&mut self) {
        // Every table has this member in the same place.
        call!(self, ncclTuner_v5_t, finalize(self.ctx)).unwrap();
    }
}
