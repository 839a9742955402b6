//! Finding out whether a NIC can reach GPU memory, and how.
//!
//! Once NCCL has been told that the NIC can, a registration that fails ends the job. So `init`
//! tries one registration, and a write to it.

use std::os::fd::AsFd;

use weft_fabric::{Arena, Error, Memory, Profile, Rail, Source};
use weft_gpu::{DeviceBuffer, Driver, NoDmaBuf};
use weft_settings::Settings;

use super::loopback::{WRITE_BYTES, write_to};
use crate::network::GpuDirect;

const PROBE_BYTES: usize = 4096;

/// Tries GPUDirect. On success it also gives the reason why DMA-BUF does not work, if memory has to
/// go by address. The error says why neither way works.
///
/// `opened` is the outcome of opening a rail that takes GPU memory.
pub(super) fn probe(
    opened: Result<Rail<()>, Error>,
    nic: Profile,
    settings: &Settings,
) -> Result<(GpuDirect, Option<String>), String> {
    let text = |error: weft_gpu::Error| error.to_string();
    let driver =
        Driver::load(settings.cuda_driver.as_deref(), settings.cuda_trace).map_err(text)?;
    let context = driver.current_context().map_err(text)?;
    let gpu = context
        .as_ref()
        .map_or_else(|| driver.capabilities(0), weft_gpu::Context::capabilities)
        .map_err(text)?;
    if !gpu.gpudirect_rdma {
        return Err(format!("GPU {} does not support GPUDirect RDMA", gpu.pci_bus_id));
    }
    let mut no_dmabuf = match gpu.dmabuf {
        _ if settings.disable_dmabuf => Some(NoDmaBuf::Disabled.to_string()),
        _ if !nic.dmabuf => Some("DMA-BUF needs libfabric 1.20 or later".to_owned()),
        supported => supported.err().map(|why| why.to_string()),
    };
    let rail = opened.map_err(|error| match error.is_gpu_unreachable() {
        true => {
            let why = no_dmabuf.as_deref().unwrap_or("libfabric could not register a DMA-BUF");
            neither_way(why, &error)
        }
        false => error.to_string(),
    })?;

    // NCCL calls `init` in a CUDA context. Without one there is no memory to try, and Weft creates
    // no context.
    if let Some(context) = context {
        let buffer = DeviceBuffer::new(&context, PROBE_BYTES).map_err(text)?;
        let arena = Arena::new(WRITE_BYTES as usize).map_err(|error| error.to_string())?;
        // The rail is declared last, so that it closes before the memory is freed.
        let mut rail = rail;
        let mut try_as = |source: Source<'_>| {
            let memory = Memory { address: buffer.address(), len: PROBE_BYTES, source };
            // SAFETY: the buffer and the arena outlive the rail.
            unsafe { write_to(&mut rail, &memory, &arena) }.map(drop)
        };
        if no_dmabuf.is_none() {
            no_dmabuf =
                match driver.prepare(buffer.address(), PROBE_BYTES, true).map_err(text)?.access {
                    weft_gpu::Access::DmaBuf(ours) => {
                        let source = Source::DmaBuf {
                            ordinal: Some(gpu.ordinal),
                            fd: ours.fd.as_fd(),
                            offset: ours.offset,
                        };
                        try_as(source)
                            .err()
                            .map(|error| format!("the NIC refuses a DMA-BUF: {error}"))
                    }
                    weft_gpu::Access::Address(why) => Some(why.to_string()),
                };
        }
        if let Some(why) = &no_dmabuf {
            try_as(Source::Gpu { ordinal: gpu.ordinal })
                .map_err(|error| neither_way(why, &error))?;
        }
    }
    Ok((GpuDirect { driver, dmabuf: no_dmabuf.is_none() }, no_dmabuf))
}

fn neither_way(no_dmabuf: &str, error: &Error) -> String {
    format!(
        "{no_dmabuf}, and without it the NIC needs a peer-memory driver such as efa_nv_peermem: {error}"
    )
}
