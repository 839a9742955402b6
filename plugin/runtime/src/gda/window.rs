//! Registering a window on every rail, and telling the kernels its keys.

use std::sync::Arc;

use weft_fabric::gda::{GdaNic, GdaRegion};
use weft_fabric::{Memory, Source};

use super::heap::Block;
use super::image::{self, Place};
use super::team::{Team, out_of_step};
use crate::error::Result;
use crate::memory::{DmaBuf, MemoryKind};
use crate::registration;

/// A window of GPU-driven GIN. Dropping it closes its regions, after which the NICs refuse all work
/// that names it.
pub struct Window {
    _regions: Vec<GdaRegion>,
    /// The structs that describe the window to kernels.
    pub structs: Block,
}

impl Window {
    /// Registers this rank's part of a window. It returns when all ranks have called it, and fails
    /// on all ranks if it fails on one.
    ///
    /// # Safety
    /// The memory is of the given `kind`, and stays valid until the window is dropped.
    pub unsafe fn register(
        team: &Team,
        (address, len): (u64, usize),
        kind: Result<MemoryKind>,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<Self> {
        // SAFETY: the window owns the regions, and the caller keeps the memory valid as long.
        let regions =
            kind.and_then(|kind| unsafe { on_all_rails(team, (address, len), kind, dmabuf) });
        // An empty part has no regions, and gets keys of 0, since no work can name it.
        let keys = |regions: &[GdaRegion], key: fn(&GdaRegion) -> u32| -> Vec<u32> {
            (0..team.rails.len()).map(|rail| regions.get(rail).map_or(0, key)).collect()
        };
        let (regions, places) = team.agree(regions, |regions| {
            Ok(keys(regions, |it| it.remote_key)
                .into_iter()
                .map(|key| Place { address, key })
                .collect::<Vec<_>>())
        })?;
        let local_keys = keys(&regions, |it| it.local_key);
        let structs = match places.iter().position(|by_rail| by_rail.len() != team.rails.len()) {
            Some(rank) => Err(out_of_step(rank)),
            None => team.heap.place(|base| image::window(base, &local_keys, team.rank, &places)),
        };
        Ok(Self { structs: team.agree(structs, |_| Ok(()))?.0, _regions: regions })
    }
}

/// Registers memory on each rail. An empty range gets no regions.
///
/// # Safety
/// The memory is of the given `kind`, and stays valid until the regions are dropped.
pub unsafe fn on_all_rails(
    team: &Team,
    (address, len): (u64, usize),
    kind: MemoryKind,
    dmabuf: Option<DmaBuf<'_>>,
) -> Result<Vec<GdaRegion>> {
    let register = |memory: &Memory<'_>| {
        let on_rail = |nic: &Arc<GdaNic>| {
            // SAFETY: the caller vouches for the kind of the memory and for its lifetime.
            let region = unsafe { nic.register(memory) };
            region.map_err(|error| {
                registration::failure(&nic.info().domain, len, memory.source, None, &error)
            })
        };
        team.rails.iter().map(on_rail).collect()
    };
    match (kind, dmabuf) {
        _ if len == 0 => Ok(Vec::new()),
        (MemoryKind::Host, None) => register(&Memory { address, len, source: Source::Host }),
        (MemoryKind::Host, Some(DmaBuf { fd, offset })) => {
            register(&Memory { address, len, source: Source::DmaBuf { ordinal: None, fd, offset } })
        }
        (MemoryKind::Gpu, _) => {
            let _entered = team.heap.context.enter()?;
            registration::by_any_way(&team.gpu, (address, len), dmabuf, register)
        }
    }
}
