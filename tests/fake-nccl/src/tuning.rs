//! Asking a plugin's tuner, as NCCL 2.30 does.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use libloading::Library;
use nccl_sys::*;
use weft_host::{Context, Plugin, Version, log};

/// An algorithm and a protocol.
pub type Pair = (c_int, c_int);

/// The one that the costs favour.
pub const FAVOURITE: Pair = (NCCL_ALGO_RING, NCCL_PROTO_LL);

pub struct Tuner {
    table: ncclTuner_v6_t,
    ctx: *mut c_void,
    _network: Context,
}

impl Tuner {
    /// Starts the network too, since the tuner goes by that.
    pub fn start(plugin: &Path, id: u64, ranks: usize, nodes: usize) -> Option<Self> {
        let (mut ctx, logger) = (null_mut(), Some(log::logger()));
        // SAFETY: the test names a plugin, which is never unloaded. The pointers are to locals.
        unsafe {
            let _network = Plugin::load(plugin, Version::V12).ok()?.init(id).ok()?;
            let library = Library::new(plugin).ok()?;
            let table = **library.get::<*const ncclTuner_v6_t>(b"ncclTunerPlugin_v6").ok()?;
            let (mut domains, mut constants) = Default::default();
            let status =
                table.init?(&mut ctx, id, ranks, nodes, logger, &mut domains, &mut constants);
            (status == ncclSuccess).then_some(Self { table, ctx, _network })
        }
    }

    /// There are rings, and for all-reduce trees.
    pub fn choose(&self, func: ncclFunc_t, bytes: usize) -> Option<Pair> {
        let mut costs = [[NCCL_ALGO_PROTO_IGNORE; 3]; 7];
        costs[NCCL_ALGO_RING as usize] = [1.0, 2.0, 3.0];
        if func == ncclFuncAllReduce {
            costs[NCCL_ALGO_TREE as usize] = [4.0, 5.0, 6.0];
        }
        let (table, mut channels, mut chunk) = ((&raw mut costs).cast(), 0, 1 << 20);
        // SAFETY: the context is live, and the pointers are to locals of NCCL's types.
        let status = unsafe {
            self.table.getCollInfo?(self.ctx, func, bytes, 1, table, 7, 3, 0, &mut channels)
        };
        let usable = (0..).zip(costs.as_flattened()).filter(|(_, cost)| **cost >= 0.0);
        let (at, _) = usable.min_by(|a, b| a.1.total_cmp(b.1)).filter(|_| status == ncclSuccess)?;
        // SAFETY: as above.
        let status = unsafe {
            self.table.getChunkSize?(self.ctx, func, bytes, at / 3, at % 3, 1, &mut chunk)
        };
        (status == ncclSuccess).then_some((at / 3, at % 3))
    }
}
