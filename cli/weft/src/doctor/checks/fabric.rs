//! libfabric, the EFA devices, and the limit on the memory that they may pin.

use std::path::Path;

use rustix::fs::{Access, access};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use weft_runtime::provider::advise_on_no_provider;
use weft_topology::{DEVICE_FILES, EfaDevice, Layout, list};

use super::wording::{CANNOT_OPEN, NO_GPUDIRECT, grouped};
use crate::doctor::case::{Case, Feature};
use crate::doctor::probe::{Fabric, Gpus, Outcome};
use crate::doctor::report::{Check, Report};
use crate::severity::Severity;
use crate::text::{counted, nic_name};

const INSTALLERS: &str = "use the EFA installer's libfabric (WEFT_LIBFABRIC=/opt/amazon/efa/lib)";

/// Gives the devices that the plugin would make of the EFA NICs, if libfabric offers any.
pub fn fabric(
    case: &Case<'_>,
    outcome: &Outcome<Fabric>,
    gpus: &Gpus,
    report: &mut Report,
) -> Option<Layout> {
    let fabric = &outcome.found;
    libfabric(case, outcome, report);
    let has_causes = unusable_devices(case, fabric, report);
    if fabric.nics.is_empty() {
        none_offered(case, outcome, has_causes, report);
        return None;
    }

    let refusals = fabric.nics.iter().filter_map(|nic| Some((nic.refusal.as_ref()?, &nic.name)));
    let refusals = grouped(refusals);
    for ((error, is_exhaustion), names) in &refusals {
        let fix = match is_exhaustion {
            true => {
                "raise `ulimit -l` and `ulimit -n`, and end the processes that hold its queue pairs"
            }
            false => {
                "see what the efa driver says in `dmesg`; if the device stays so, replace the instance"
            }
        };
        let what = format!("cannot open {}: {error}", list(names.iter()));
        report.error((Check::Efa, "efa-cannot-open"), what, fix);
        report.explain(CANNOT_OPEN);
    }
    let open = fabric.nics.iter().filter(|nic| nic.refusal.is_none()).count();
    let all = counted(case.host.efa_devices().len().max(fabric.nics.len()), "device");
    let cuda = if fabric.takes_gpu_memory { "takes" } else { "does not take" };
    match outcome.death {
        None => {
            report.sum_up(Check::Efa, format!("{open} of {all} open; libfabric {cuda} GPU memory"))
        }
        Some(_) => report.skip(Check::Efa, format!("{all}, which could not all be tried")),
    }

    // Without a CUDA driver that has GPUDirect, even a capable libfabric would not offer GPU
    // memory.
    let could = !gpus.gpus.is_empty() && gpus.gpus.iter().all(|gpu| gpu.gpudirect);
    if let Some(severity) =
        super::gpus::lacking_gpudirect(case).filter(|_| could && !fabric.takes_gpu_memory)
    {
        report.add(
            severity,
            (Check::Libfabric, "libfabric-no-cuda"),
            "libfabric's EFA provider takes no GPU memory, so data takes a slow detour through the host",
            format!("{INSTALLERS}; {}", fabric.needs_for_gpu_memory),
        );
        report.explain(NO_GPUDIRECT);
    }
    Some(layout(case, fabric, report))
}

fn libfabric(case: &Case<'_>, Outcome { found, death }: &Outcome<Fabric>, report: &mut Report) {
    report.libfabric_version = found.version.clone();
    let at = found.path.as_ref().map_or(String::new(), |path| format!(" at {path}"));
    let providers = found.providers.iter().map(String::as_str).collect::<Vec<_>>().join(" ");
    report.sum_up(
        Check::Libfabric,
        match &found.version {
            Some(version) if providers.is_empty() => format!("{version}{at}"),
            Some(version) => format!("{version}{at}, with providers {providers}"),
            None => "not loaded".to_owned(),
        },
    );
    for (what, fix) in &found.hazards {
        report.warn((Check::Libfabric, "libfabric-hazard"), what, fix);
        report.explain(what);
    }
    if let Some(death) = death {
        let fix =
            format!("{INSTALLERS}; FI_LOG_LEVEL=info fi_info may show which provider is at fault");
        return report.error(
            (Check::Libfabric, "libfabric-crashes"),
            format!("libfabric {death}"),
            fix,
        );
    }
    if let (None, Some(error)) = (&found.version, &found.error) {
        let fix = match case.settings.libfabric {
            Some(_) => "name a libfabric.so.1, or its folder, in WEFT_LIBFABRIC, or unset that",
            None => {
                "install it (the EFA installer, or the libfabric1 package), or name it in WEFT_LIBFABRIC"
            }
        };
        report.error((Check::Libfabric, "libfabric-missing"), error, fix);
        report.explain(error);
    } else if found.provider.is_none() {
        let fix = advise_on_no_provider(|name| {
            case.environment.filled(name).map(|_| case.environment.describe(name))
        });
        let what = found
            .error
            .as_deref()
            .unwrap_or("has no provider and interface that can do RDMA writes");
        report.error((Check::Libfabric, "no-provider"), format!("libfabric {what}"), fix);
        report.explain(what);
    }
}

/// How bad it is that traffic would not go over EFA.
fn lacking_efa(case: &Case<'_>) -> Severity {
    if case.settings.strict { Severity::Error } else { case.lacking(Feature::Efa) }
}

/// Names the devices that no libfabric could use, and says whether there are any.
fn unusable_devices(case: &Case<'_>, fabric: &Fabric, report: &mut Report) -> bool {
    let severity =
        if fabric.nics.is_empty() { lacking_efa(case) } else { case.lacking(Feature::Efa) };
    let is_offered = |device: &EfaDevice| {
        fabric.nics.iter().any(|nic| device.ibdev.as_deref() == Some(nic_name(&nic.name)))
    };
    let blocked = if fabric.nics.is_empty() && case.has_efa() {
        case.host.blocked_rdma_devices()
    } else {
        Vec::new()
    };
    if !blocked.is_empty() {
        let what = format!(
            "libfabric offers no EFA device, since it cannot open {}",
            list(blocked.iter())
        );
        let fix = format!(
            "let this user open every file in {DEVICE_FILES}, or leave out those that it may not: give a container its own devices, and not the whole folder"
        );
        report.add(severity, (Check::Efa, "rdma-blocked"), what, fix);
        return true;
    }
    let devices = case.host.efa_devices().into_iter().filter(|device| !is_offered(device));
    let (unbound, bound): (Vec<_>, Vec<_>) = devices.partition(|device| device.ibdev.is_none());
    if !unbound.is_empty() {
        let what = format!("the efa driver does not serve {}", list(unbound.iter()));
        let fix = "load the efa kernel module, which the EFA installer provides";
        report.add(severity, (Check::Efa, "efa-no-driver"), what, fix);
    }
    let refusal = |device: &EfaDevice| {
        let file = device.uverbs.as_ref()?;
        let error =
            access(Path::new(DEVICE_FILES).join(file), Access::READ_OK | Access::WRITE_OK).err()?;
        Some((error, format!("{file} ({device})")))
    };
    let refusals = grouped(bound.iter().filter_map(refusal));
    // A container is often meant to have only its share of the devices.
    let severity = if fabric.nics.is_empty() { severity } else { Severity::Warning };
    for (error, names) in &refusals {
        report.add(
            severity,
            (Check::Efa, "efa-no-access"),
            format!("cannot use {} in {DEVICE_FILES}: {error}", list(names.iter())),
            "let this user read and write them; give a container the devices (docker run --device /dev/infiniband, or vpc.amazonaws.com/efa in Kubernetes)",
        );
    }
    !unbound.is_empty() || !refusals.is_empty()
}

fn none_offered(case: &Case<'_>, outcome: &Outcome<Fabric>, has_causes: bool, report: &mut Report) {
    let (fabric, devices) = (&outcome.found, case.host.efa_devices());
    if devices.is_empty() {
        report.skip(Check::Efa, "sysfs shows no device");
        if case.requires(Feature::Efa) || case.host.platform().gpudirect {
            let fix =
                "launch the instance with EFA interfaces; in a container, mount the host's /sys";
            report.add(
                case.lacking(Feature::Efa),
                (Check::Efa, "efa-absent"),
                "this host has no EFA device",
                fix,
            );
        }
        return;
    }
    let all = counted(devices.len(), "device");
    match fabric.version.is_some() && outcome.death.is_none() {
        true => report.sum_up(Check::Efa, format!("libfabric offers none of {all}")),
        false => report.skip(Check::Efa, format!("{all}, which cannot be tried without libfabric")),
    }

    let mut fixes = Vec::new();
    let filter = case.environment.users("FI_PROVIDER").unwrap_or_default().to_lowercase();
    let names_efa = filter.trim_start_matches('^').split(',').any(|name| name == "efa");
    if !filter.is_empty() && names_efa == filter.starts_with('^') {
        let setting = case.environment.describe("FI_PROVIDER");
        fixes.push((format!("{setting} rules out EFA"), "unset FI_PROVIDER".to_owned()));
    } else if !fabric.providers.is_empty() && !fabric.providers.contains("efa") {
        // libfabric may list only the providers that found a device.
        let what = "libfabric has no efa provider, or one that finds no device".to_owned();
        fixes.extend((!has_causes).then(|| {
            (what, format!("{INSTALLERS}, and give a container the devices in {DEVICE_FILES}"))
        }));
    } else if fabric.version.is_some() && outcome.death.is_none() && !has_causes {
        let what =
            format!("libfabric offers none of this host's EFA devices ({})", list(devices.iter()));
        fixes.push((what, format!("{INSTALLERS}, check FI_EFA_IFACE, and give a container the devices in {DEVICE_FILES}")));
    }
    let instead =
        fabric.provider.as_ref().map(|provider| format!(", and provider {provider} is far slower"));
    for (what, fix) in fixes {
        let what = format!("{what}{}", instead.as_deref().unwrap_or_default());
        report.add(lacking_efa(case), (Check::Efa, "efa-unused"), what, fix);
    }
    report.explain("is far slower than EFA");
}

fn layout(case: &Case<'_>, fabric: &Fabric, report: &mut Report) -> Layout {
    let layout =
        case.host.layout(&fabric.nics.iter().map(|nic| nic.for_layout()).collect::<Vec<_>>());
    for fault in &layout.faults {
        let fix = fault
            .remedy
            .unwrap_or("none is needed; docs/platforms.md has the values that other types get");
        report.warn((Check::Efa, "topology"), &fault.what, fix);
    }
    if let Some(warning) = &layout.warning {
        report.explain(warning);
    }
    let file = case.environment.users("NCCL_TOPO_FILE").filter(|file| Path::new(file).exists());
    if file.is_some() && layout.topology_xml.is_some() {
        report.warn(
            (Check::Variables, "variable-harmful"),
            format!(
                "{} displaces the topology that Weft gives NCCL",
                case.environment.describe("NCCL_TOPO_FILE")
            ),
            "unset it, unless it gives each device the bandwidth of all its rails",
        );
    }
    layout
}

pub fn memlock(case: &Case<'_>, fabric: &Fabric, report: &mut Report) {
    let is_verbs = fabric.provider.as_ref().is_some_and(|provider| provider.starts_with("verbs"));
    let Some(bytes) = getrlimit(Resource::Memlock).current else {
        return report.sum_up(Check::Memlock, "unlimited");
    };
    let limit = format!("{} KiB", bytes >> 10);
    if !(case.has_efa() || is_verbs || !fabric.nics.is_empty()) {
        report.sum_up(Check::Memlock, format!("{limit}, and no NIC here pins memory"));
    } else if is_exempt() {
        report.sum_up(Check::Memlock, format!("{limit}, which CAP_IPC_LOCK lifts"));
    } else {
        report.sum_up(Check::Memlock, &limit);
        report.warn(
            (Check::Memlock, "memlock-low"),
            format!("a process may lock only {limit}, and every buffer that a NIC uses counts"),
            "lift the limit: `ulimit -l unlimited`, docker run --ulimit memlock=-1, or LimitMEMLOCK=infinity for slurmd or containerd",
        );
    }
}

/// Whether CAP_IPC_LOCK lifts the limit on locked memory. The kernel heeds that capability only
/// outside user namespaces.
fn is_exempt() -> bool {
    let ids = std::fs::read_to_string("/proc/self/uid_map");
    let is_outermost = ids.map_or(true, |ids| ids.split_whitespace().eq(["0", "0", "4294967295"]));
    is_outermost
        && capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
}
