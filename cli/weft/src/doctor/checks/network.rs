//! What the plugin itself reports, and whether it carries data.

use weft_topology::list;

use super::wording::{NO_GPUDIRECT, grouped};
use crate::doctor::case::{Case, Feature};
use crate::doctor::probe::{Network, Outcome, Prober, Target};
use crate::doctor::report::{Check, Report};
use crate::severity::Severity;
use crate::text::{counted, nic_name};

const LOOK_UP: &str = "look the message up in docs/troubleshooting.md";
const REPLACE: &str =
    "see what the efa driver says in `dmesg`, and reboot; if the NIC stays down, replace the host";

pub fn network(case: &Case<'_>, outcome: Option<&Outcome<Network>>, report: &mut Report) {
    let Some(Outcome { found, death }) = outcome else {
        return report.skip(Check::Network, "there is no Weft to start");
    };
    let has_cause = |report: &Report| {
        [Check::Libfabric, Check::Efa, Check::Gpu].into_iter().any(|it| report.has_error(it))
    };
    // If libfabric or the CUDA driver crashed in its own probe, it is the likely cause here too.
    let is_beneath = report.has_problem("libfabric-crashes") || report.has_problem("gpu-crashes");
    if let Some(death) = death.as_ref().filter(|_| !is_beneath) {
        let fix = "reinstall Weft; if it stays so, report it with this output";
        report.error((Check::Network, "plugin-crashes"), format!("the plugin {death}"), fix);
    }

    if found.works() {
        working(case, found, report);
    } else {
        report.sum_up(Check::Network, "Weft does not start");
    }
    let warnings: Vec<_> = found.warnings.iter().filter(|it| !report.is_explained(it)).collect();
    for warning in warnings {
        let is_fatal = !found.works() && Some(warning) == found.warnings.last();
        let severity = if is_fatal { Severity::Error } else { Severity::Warning };
        let (what, fix) = split(warning);
        report.add(severity, (Check::Network, "plugin-says"), what, fix);
    }
    if !found.works() && !report.has_error(Check::Network) {
        match has_cause(report) {
            true => report.skip(Check::Network, "Weft does not start, for the errors below"),
            false => {
                let why = found.warnings.last().or(found.error.as_ref());
                let what =
                    format!("Weft does not start: {}", why.map_or("it has no device", |it| it));
                report.error((Check::Network, "plugin-says"), what, LOOK_UP);
            }
        }
    }
}

/// Splits one of the plugin's messages into the problem and its remedy, which comes last if there
/// is one.
fn split(message: &str) -> (&str, &str) {
    let at = ["; ", ". "].into_iter().filter_map(|mark| message.rfind(mark)).max();
    at.map_or((message, LOOK_UP), |at| (&message[..at], &message[at + 2..]))
}

fn working(case: &Case<'_>, found: &Network, report: &mut Report) {
    let (version, summary) = found.summary().unwrap_or_default();
    let field = |name| summary.split(", ").find_map(|it| it.strip_prefix(name)).map(str::to_owned);
    (report.provider, report.fabric) = (field("provider "), field("fabric "));
    report.gpudirect = found.takes_gpu_memory;
    report.sum_up(Check::Network, format!("Weft {version}: {summary}"));

    let is_efa = report.provider.as_deref() == Some("efa");
    if case.requires(Feature::Efa) && !is_efa && !report.has_error(Check::Efa) {
        report.error((Check::Efa, "efa-unused"), "the plugin does not choose EFA", LOOK_UP);
    }
    let required = case.requires(Feature::Gpudirect);
    let severity = super::gpus::lacking_gpudirect(case).filter(|_| is_efa || required);
    if let Some(severity) =
        severity.filter(|_| !found.takes_gpu_memory && !report.is_explained(NO_GPUDIRECT))
    {
        let why = summary.split_once("GPUDirect off (").and_then(|(_, why)| why.strip_suffix(')'));
        let what = format!("GPUDirect is off: {}", why.unwrap_or("the plugin takes no GPU memory"));
        let fix = match is_efa {
            true => {
                "install NVIDIA's open kernel module and the EFA installer's libfabric, on Linux 5.12 or later; or load efa_nv_peermem"
            }
            false => "run over EFA",
        };
        report.add(severity, (Check::Network, "gpudirect-off"), what, fix);
        report.explain(NO_GPUDIRECT);
    }

    // Older guides to EFA recommend NCCL_PROTO=simple.
    let is_simple =
        case.environment.users("NCCL_PROTO").is_some_and(|it| it.eq_ignore_ascii_case("simple"));
    if is_efa && is_simple && !found.notes.iter().any(|note| note.contains("are ruled out")) {
        let what = format!(
            "{} keeps NCCL from its protocols for small messages, which are safe here",
            case.environment.describe("NCCL_PROTO")
        );
        report.warn((Check::Variables, "variable-harmful"), what, "unset it on all hosts");
    }
}

pub fn loopback(
    case: &Case<'_>,
    prober: &Prober<'_>,
    plugin: Option<&Target>,
    report: &mut Report,
) {
    let Some(plugin) = plugin else {
        return report.skip(Check::Loopback, "there is no network to try");
    };
    // The devices of one switch take its GPUs in turn.
    let gpus = report.devices.iter().enumerate().map(|(index, device)| {
        let beside = report.gpus.iter().filter(|gpu| device.gpus.contains(&gpu.pci));
        let visible: Vec<_> = beside.filter_map(|gpu| gpu.ordinal).collect();
        index.checked_rem(visible.len()).filter(|_| report.gpudirect).map(|turn| visible[turn])
    });
    let Outcome { found, death } = prober.loopback(plugin, gpus.collect());

    let gpu = if found.on_gpu > 0 {
        format!(", and GPU memory on {}", found.on_gpu)
    } else {
        String::new()
    };
    let (bytes, devices) = (found.bytes, counted(found.on_host, "device"));
    report.sum_up(
        Check::Loopback,
        format!("{bytes} bytes arrived intact: host memory on {devices}{gpu}"),
    );
    let kind = (Check::Loopback, "loopback-failed");
    if let Some(death) = death {
        report.error(
            kind,
            format!("the plugin or a library beneath it {death}"),
            "see what `dmesg` says; if nothing, report it with this output",
        );
    }
    for (why, devices) in grouped(found.failures.iter().map(|(device, why)| (why, device))) {
        if !report.is_explained(why) {
            let devices: Vec<_> = devices.into_iter().flatten().collect();
            let on = if devices.is_empty() {
                String::new()
            } else {
                format!(" on {}", list(devices.iter()))
            };
            let (why, fix) = match dead_nic(why) {
                Some(down) => (down, REPLACE.to_owned()),
                None => {
                    (why.clone(), format!("see what `dmesg` says of the device, and {LOOK_UP}"))
                }
            };
            report.error(kind, format!("the transfer failed{on}: {why}"), fix);
        } else if !report.has_error(Check::Efa) {
            report.error(kind, format!("the transfer failed: {why}"), LOOK_UP);
        }
    }
    for warning in &found.warnings {
        match dead_nic(warning) {
            // The device's other rails have taken over.
            Some(down) => {
                report.add(case.lacking(Feature::Efa), (Check::Loopback, "nic-down"), down, REPLACE)
            }
            None => report.warn((Check::Loopback, "plugin-says"), warning, LOOK_UP),
        }
    }
}

/// Names the NIC that a warning about a timeout shows to be down. The plugin cannot tell which end
/// of a timeout is at fault, but in the loopback test both ends are the same NIC.
fn dead_nic(message: &str) -> Option<String> {
    let (_, rail) = message.split_once("rail ").filter(|_| message.contains("this NIC"))?;
    let (nic, _) = rail.split_once('(')?.1.split_once(')')?;
    Some(format!("the NIC {} does not answer a transfer to itself, so it is down", nic_name(nic)))
}
