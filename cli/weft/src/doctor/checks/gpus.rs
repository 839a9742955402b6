//! The CUDA driver and its GPUs, and what GIN needs of them and of NCCL's variables.

use weft_topology::list;
use weft_tuner::protocols::integer;

use super::gda::{GDA, TYPE};
use super::wording::{NO_GPUDIRECT, grouped};
use crate::doctor::case::{Case, Feature};
use crate::doctor::probe::{Gpu, Gpus, Network, Outcome};
use crate::doctor::report::{Check, Report};
use crate::severity::Severity;
use crate::text::counted;

/// The oldest CUDA driver that can run GIN. NCCL puts GIN's queues in a kind of host memory that
/// older drivers cannot allocate.
const OLDEST_FOR_GIN: (u32, u32) = (12, 2);
const QUEUES: &str = "CUDA_DEVICE_MAX_CONNECTIONS";

/// One of NCCL's variables, a test for the values that keep NCCL from running GIN on Weft, and the
/// reason.
type Obstacle = (&'static str, fn(i64) -> bool, &'static str);

const GIN_OBSTACLES: [Obstacle; 5] = [
    ("NCCL_GIN_ENABLE", |it| it == 0, "turns GIN off"),
    (
        TYPE,
        |it| !matches!(it, -1 | 2 | GDA),
        "asks for another kind of GIN than Weft's proxy, which is 2, or EFA-GDA, which is 5",
    ),
    ("NCCL_CUMEM_ENABLE", |it| it == 0, "turns off the symmetric memory that GIN needs"),
    ("NCCL_WIN_ENABLE", |it| it == 0, "turns off the windows that GIN needs"),
    ("NCCL_CROSS_NIC", |it| it == 0, "denies GIN its connection from each rank to every other"),
];

/// How bad it is to have no GPUDirect here. Gives `None` if this host is not expected to have it.
pub(super) fn lacking_gpudirect(case: &Case<'_>) -> Option<Severity> {
    let is_expected = case.host.platform().gpudirect && !case.settings.disable_gdr_required_check;
    match is_expected && case.settings.strict || case.requires(Feature::Gpudirect) {
        true => Some(Severity::Error),
        false => is_expected.then_some(Severity::Warning),
    }
}

pub fn gpus(case: &Case<'_>, Outcome { found, death }: &Outcome<Gpus>, report: &mut Report) {
    let on_bus = case.host.gpu_addresses().len();
    let severity = lacking_gpudirect(case).unwrap_or(Severity::Warning);
    if let Some(death) = death {
        let fix = "see what `nvidia-smi` and `dmesg` say; the GPU may need a reset";
        report.error((Check::Gpu, "gpu-crashes"), format!("the CUDA driver {death}"), fix);
    }
    let is_wanted = on_bus > 0 || found.version.is_some() || case.settings.cuda_driver.is_some();
    match &found.error {
        Some(error) if is_wanted => {
            let fix = match case.settings.cuda_driver {
                Some(_) => {
                    "check WEFT_CUDA_DRIVER and CUDA_VISIBLE_DEVICES, and that `nvidia-smi` works"
                }
                None => {
                    "make `nvidia-smi` work here (in a container, docker run --gpus all), and check CUDA_VISIBLE_DEVICES"
                }
            };
            report.add(severity, (Check::Gpu, "gpu-unusable"), error, fix);
            report.explain(NO_GPUDIRECT);
        }
        Some(_) => return report.skip(Check::Gpu, "there is none, and no usable CUDA driver"),
        None => {}
    }
    let Some((major, minor)) = found.version else {
        return report.sum_up(
            Check::Gpu,
            format!("no usable CUDA driver; sysfs shows {}", counted(on_bus, "GPU")),
        );
    };

    let without: Vec<_> =
        found.gpus.iter().filter(|gpu| !gpu.gpudirect).map(|gpu| &gpu.pci).collect();
    if let Some(severity) = lacking_gpudirect(case).filter(|_| !without.is_empty()) {
        let what = format!("the driver reports no GPUDirect RDMA for {}", list(without.iter()));
        report.add(
            severity,
            (Check::Gpu, "gpudirect-off"),
            what,
            "install NVIDIA's data centre driver",
        );
        report.explain(NO_GPUDIRECT);
    }
    let rdma = if without.is_empty() { "GPUDirect RDMA" } else { "no GPUDirect RDMA" };
    let dmabuf = found.gpus.iter().find_map(|gpu| gpu.no_dmabuf.as_ref());
    let dmabuf = dmabuf.map_or("DMA-BUF".to_owned(), |why| format!("no DMA-BUF ({why})"));
    let count = counted(found.gpus.len(), "GPU");
    report.sum_up(Check::Gpu, format!("CUDA {major}.{minor}, {count}, {rdma}, {dmabuf}"));
}

pub fn gin(case: &Case<'_>, network: Option<&Network>, gpus: &Gpus, report: &mut Report) {
    let (environment, severity) = (&case.environment, case.lacking(Feature::Gin));
    let mut obstacles: Vec<(String, String)> = Vec::new();
    for (name, is_obstacle, why) in GIN_OBSTACLES {
        if environment.users(name).is_some_and(|value| is_obstacle(integer(&value))) {
            obstacles
                .push((format!("{} {why}", environment.describe(name)), format!("unset {name}")));
        }
    }
    if let Some((major, minor)) = gpus.version.filter(|&version| version < OLDEST_FOR_GIN) {
        let what = format!("GIN needs a driver for CUDA 12.2, and this one has {major}.{minor}");
        obstacles.push((what, "install a newer NVIDIA driver".into()));
    }
    let lack = |gpu: &Gpu| match gpu.compute_capability {
        Some(..7) => Some(("compute capability 7.0", "run on a newer GPU")),
        _ => (!gpu.has_vmm_rdma).then_some((
            "GPUDirect RDMA to memory from cuMemCreate",
            "run on a data centre GPU, with its driver",
        )),
    };
    for ((need, fix), names) in
        grouped(gpus.gpus.iter().filter_map(|gpu| Some((lack(gpu)?, &gpu.pci))))
    {
        obstacles.push((
            format!("GIN needs {need}, which is lacking on {}", list(names.iter())),
            fix.into(),
        ));
    }
    if let Some(Err(why)) = network.and_then(|network| network.gin.as_ref()) {
        obstacles.push((format!("GIN does not start: {why}"), "reinstall Weft".into()));
    }

    let unmet = match () {
        () if !case.release.has_gin() => {
            Some(("it needs NCCL 2.28.7 or later", "use a newer NCCL"))
        }
        () if gpus.gpus.is_empty() => Some(("there is no GPU", "run on a host with one")),
        () => None,
    };
    let nic_copies = case.settings.gin_loopback && network.is_some_and(|it| it.takes_gpu_memory);
    let signals = match &gpus.no_gdrcopy {
        None => "GDRCopy".to_owned(),
        Some(_) if nic_copies => "a NIC".to_owned(),
        Some(why) => format!("the CUDA driver (no GDRCopy: {why})"),
    };
    match (unmet, network) {
        (Some((why, fix)), _) => {
            report.skip(Check::Gin, why);
            if case.requires(Feature::Gin) {
                report.error(
                    (Check::Gin, "gin-unavailable"),
                    format!("GIN cannot run: {why}"),
                    fix,
                );
            }
        }
        _ if !obstacles.is_empty() => report.sum_up(Check::Gin, "NCCL would not run it"),
        (None, None) => report.skip(Check::Gin, "there is no network to run it on"),
        (None, Some(_)) => {
            report.sum_up(Check::Gin, format!("in proxy mode; signals go through {signals}"))
        }
    }
    for (what, fix) in obstacles {
        report.add(severity, (Check::Gin, "gin-unavailable"), what, fix);
    }

    // Data that is staged through host memory needs a CUDA stream, whichever way the signals go.
    let stages = network.is_some_and(|it| !it.takes_gpu_memory);
    let has_one_queue = environment.users(QUEUES).is_some_and(|count| count.trim() == "1");
    if unmet.is_none() && has_one_queue && !nic_copies && (stages || gpus.no_gdrcopy.is_some()) {
        let what = format!("with {}, ncclWaitSignal hangs", environment.describe(QUEUES));
        let fix = if stages {
            "raise it, or avoid that call"
        } else {
            "raise it, install GDRCopy, or avoid that call"
        };
        report.warn((Check::Gin, "gin-one-queue"), what, fix);
    }
    if let Some(why) = gpus
        .no_gdrcopy
        .as_ref()
        .filter(|_| case.settings.gdrcopy.is_some() && !case.settings.disable_gdrcopy)
    {
        let what = format!("{} does not work: {why}", environment.describe("WEFT_GDRCOPY"));
        report.warn(
            (Check::Gin, "gdrcopy-unusable"),
            what,
            "name GDRCopy's libgdrapi.so.2, load gdrdrv, and give a container /dev/gdrdrv",
        );
    }
}
