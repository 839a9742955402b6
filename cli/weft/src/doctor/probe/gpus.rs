//! Asks the CUDA driver what its GPUs can do, and tries GDRCopy as GIN would.

use std::ffi::c_int;

use anyhow::Result;
use cuda_sys::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
};
use serde::{Deserialize, Serialize};
use weft_gpu::{Driver, Mover, MoverOptions};
use weft_settings::Settings;

use super::Probe;
use crate::{cuda, library};

#[derive(Default, Serialize, Deserialize)]
pub struct Gpus {
    /// The newest CUDA that the driver supports, if it was loaded.
    pub version: Option<(u32, u32)>,
    /// Why there are no GPUs, or not all.
    pub error: Option<String>,
    pub gpus: Vec<Gpu>,
    /// Why GIN's signals would not go through GDRCopy.
    pub no_gdrcopy: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Gpu {
    pub ordinal: u32,
    pub pci: String,
    pub gpudirect: bool,
    pub no_dmabuf: Option<String>,
    pub compute_capability: Option<c_int>,
    /// Whether a NIC can reach memory from `cuMemCreate`, where GIN's windows lie.
    pub has_vmm_rdma: bool,
    /// Whether NVLink-C2C joins the GPU to its CPU, as on Grace.
    pub has_c2c_link: bool,
}

pub(super) fn run(probe: &mut Probe<Gpus>, settings: &Settings) -> Result<()> {
    probe.found.error = survey(probe, settings).err().map(|error| format!("{error:#}"));
    Ok(())
}

fn survey(probe: &mut Probe<Gpus>, settings: &Settings) -> Result<()> {
    probe.step("it was started")?;
    let path = settings.cuda_driver.as_deref();
    let driver = Driver::load(path, false)?;
    probe.found.version = Some((driver.version().major, driver.version().minor));
    for ordinal in 0..driver.device_count()? {
        probe.step(format!("asking about GPU {ordinal}"))?;
        let attribute = |attribute| cuda::attribute(ordinal, attribute).ok();
        let gpu = driver.capabilities(ordinal)?;
        probe.found.gpus.push(Gpu {
            ordinal,
            pci: gpu.pci_bus_id,
            gpudirect: gpu.gpudirect_rdma,
            no_dmabuf: gpu.dmabuf.err().map(|why| why.to_string()),
            compute_capability: attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
            has_vmm_rdma: attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)
                == Some(1),
            has_c2c_link: driver.has_c2c_link(ordinal),
        });
    }
    probe.found.no_gdrcopy = Some("it could not be tried".into());
    probe.step("making a context on GPU 0")?;
    cuda::Gpu::open(0)?;
    probe.step("trying GDRCopy")?;
    probe.found.no_gdrcopy = gdrcopy(&driver, settings).err().map(|why| why.to_string());
    Ok(())
}

fn gdrcopy(driver: &Driver, settings: &Settings) -> Result<()> {
    anyhow::ensure!(!settings.disable_gdrcopy, "WEFT_DISABLE_GDRCOPY is set");
    let path = settings.gdrcopy.clone().unwrap_or_else(|| "libgdrapi.so.2".into());
    library::open(&path)?;
    let context = driver.current_context()?;
    let context = context.ok_or_else(|| anyhow::anyhow!("it could not be tried"))?;
    let options = MoverOptions { gdrcopy: Some(path), ..MoverOptions::default() };
    let works = Mover::start(&context, options)?.signals_by_gdrcopy();
    anyhow::ensure!(works, "its library cannot open its driver, gdrdrv");
    Ok(())
}
