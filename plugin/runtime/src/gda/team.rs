//! The ranks of a comm, as they take a step of its set-up together.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use weft_fabric::gda::GdaNic;
use weft_gpu::Context;

use super::heap::Heap;
use crate::error::{Error, ErrorKind, Result};
use crate::gin;
use crate::network::{GpuDirect, Network};

/// How many characters of a rank's error the other ranks are told.
const MOST_TOLD: usize = 500;

/// The ranks of a comm, and this rank's NICs and GPU, from which contexts and windows are made.
pub struct Team {
    /// A group of proxy GIN that carries no data. It gathers the ranks' records, and finds ranks
    /// that have died.
    pub group: gin::Comm,
    pub network: Arc<Network>,
    pub rank: usize,
    pub ranks: usize,
    /// Every rank has the same number of rails. A context talks only to the peers' rails of the
    /// same index.
    pub rails: Vec<Arc<GdaNic>>,
    pub gpu: GpuDirect,
    pub heap: Heap,
}

impl Team {
    /// Has the ranks of `group` open their NICs on `device`, for the GPU of the current context.
    pub fn form(
        group: gin::Comm,
        network: &Arc<Network>,
        device: usize,
        rank: usize,
    ) -> Result<Self> {
        let opened = open(network, device);
        let ((mut rails, gpu, context), counts) =
            agree(&group, network, opened, |(rails, ..)| Ok(rails.len()))?;
        rails.truncate(counts.iter().copied().min().unwrap_or(0).max(1));
        let (network, heap) = (Arc::clone(network), Heap::new(context));
        Ok(Self { group, network, rank, ranks: counts.len(), rails, gpu, heap })
    }

    /// Takes one step of the set-up together with the other ranks. Returns what this rank has
    /// `made`, and the record that `tell` made of each rank's result. If any rank has failed, the
    /// step fails on all ranks: otherwise NCCL would have some of them go on with another backend.
    pub fn agree<T, N: Serialize + DeserializeOwned>(
        &self,
        made: Result<T>,
        tell: impl FnOnce(&T) -> Result<N>,
    ) -> Result<(T, Vec<N>)> {
        agree(&self.group, &self.network, made, tell)
    }
}

fn open(network: &Network, device: usize) -> Result<(Vec<Arc<GdaNic>>, GpuDirect, Context)> {
    let usage = |text| Error::new(ErrorKind::Usage, text);
    let gpu = network.gpudirect().ok_or_else(|| usage("EFA-GDA needs GPUDirect"))?;
    let context =
        gpu.driver.current_context()?.ok_or_else(|| usage("EFA-GDA needs a CUDA context"))?;
    let mut nics: Vec<_> = network.devices[device].rails.iter().collect();
    // The same NIC may serve several rails of a device, but GPU-driven GIN opens each NIC once.
    let mut seen = std::collections::BTreeSet::new();
    nics.retain(|nic| seen.insert(&nic.domain));
    let rails =
        nics.into_iter().map(|nic| GdaNic::open(nic).map(Arc::new)).collect::<Result<_, _>>()?;
    Ok((rails, gpu.clone(), context))
}

fn agree<T, N: Serialize + DeserializeOwned>(
    group: &gin::Comm,
    network: &Network,
    made: Result<T>,
    tell: impl FnOnce(&T) -> Result<N>,
) -> Result<(T, Vec<N>)> {
    let told = made.as_ref().map_err(Clone::clone).and_then(tell);
    let in_words = |error: &Error| {
        format!("on {}: {error}", network.host).chars().take(MOST_TOLD).collect::<String>()
    };
    let bytes =
        postcard::to_stdvec(&told.as_ref().map_err(in_words)).expect("it can be written to memory");
    let gathered = group.all_gather(&bytes);
    let (made, _) = (made?, told?);
    let read =
        |(rank, bytes): (usize, &Vec<u8>)| match postcard::from_bytes::<Result<N, String>>(bytes) {
            Ok(Ok(news)) => Ok(news),
            Ok(Err(why)) => {
                Err(Error::new(ErrorKind::Remote, format_args!("rank {rank} has failed {why}")))
            }
            Err(_) => Err(out_of_step(rank)),
        };
    Ok((made, gathered?.iter().enumerate().map(read).collect::<Result<_>>()?))
}

/// The error for a rank whose record does not fit the step.
pub fn out_of_step(rank: usize) -> Error {
    Error::new(ErrorKind::Usage, format_args!("rank {rank} has made another call than this one"))
}
