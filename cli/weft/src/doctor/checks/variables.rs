//! Variables that are wrong, misspelt or harmful, and NCCL's files.

use weft_topology::list;
use weft_tuner::protocols::integer;

use crate::doctor::case::Case;
use crate::doctor::report::{Check, Report};
use crate::severity::Severity;

/// The variables of NCCL and libfabric that bear on the network. A name that is very like one of
/// them is reported as a typing error, so every real name that is that similar must be listed too.
const KNOWN: [&str; 31] = [
    "FI_EFA_FORK_SAFE",
    "FI_EFA_IFACE",
    "FI_EFA_USE_DEVICE_RDMA",
    "FI_EFA_USE_HUGE_PAGE",
    "FI_LOG_LEVEL",
    "FI_PROVIDER",
    "FI_PROVIDER_PATH",
    "FI_TCP_IFACE",
    "NCCL_ALGO",
    "NCCL_BUFFSIZE",
    "NCCL_CONF_FILE",
    "NCCL_CROSS_NIC",
    "NCCL_DEBUG",
    "NCCL_DEBUG_SUBSYS",
    "NCCL_ENV_PLUGIN",
    "NCCL_GIN_PLUGIN",
    "NCCL_GIN_PLUGIN_REF_COUNT",
    "NCCL_GIN_TYPE",
    "NCCL_LL_BUFFSIZE",
    "NCCL_NET",
    "NCCL_NET_GDR_LEVEL",
    "NCCL_NET_PLUGIN",
    "NCCL_NET_PLUGIN_REF_COUNT",
    "NCCL_P2P_NET_CHUNKSIZE",
    "NCCL_P2P_NVL_CHUNKSIZE",
    "NCCL_PROTO",
    "NCCL_RMA_PLUGIN",
    "NCCL_RMA_PLUGIN_REF_COUNT",
    "NCCL_SOCKET_IFNAME",
    "NCCL_TOPO_FILE",
    "NCCL_TUNER_PLUGIN",
];

/// libfabric's EFA provider aborts the process if it finds one of these.
const RETIRED: [&str; 3] = ["FI_EFA_MTU_SIZE", "FI_EFA_RX_IOV_LIMIT", "FI_EFA_TX_IOV_LIMIT"];

/// A variable, the values that do harm on EFA, and the harm.
type Harm = (&'static str, fn(&str) -> bool, &'static str);

const HARMFUL_ON_EFA: [Harm; 3] = [
    ("FI_EFA_USE_HUGE_PAGE", is_on, "rules out fork safety, so on an older kernel a fork aborts"),
    ("FI_EFA_FORK_SAFE", is_off, "makes a fork abort on an older kernel"),
    ("FI_LOG_LEVEL", |level| ["debug", "trace"].contains(&level), "logs on the data path"),
];

/// These do harm only on a NIC that has RDMA.
const HARMFUL_TO_RDMA: [Harm; 4] = [
    ("FI_EFA_USE_DEVICE_RDMA", is_off, "makes the CPU do the NIC's RDMA"),
    ("FI_HMEM_DISABLE_P2P", is_on, "keeps the NICs from GPU memory"),
    ("NCCL_NET_GDR_LEVEL", |level| ["0", "loc"].contains(&level), "keeps NCCL from GPUDirect"),
    ("NCCL_DMABUF_ENABLE", |it| integer(it) == 0, "keeps NCCL from passing DMA-BUFs"),
];

fn is_off(value: &str) -> bool {
    ["0", "false", "no", "off"].contains(&value)
}

fn is_on(value: &str) -> bool {
    ["1", "true", "yes", "on"].contains(&value)
}

/// Checks the variables, and gives the names of those that would stop a job.
pub fn variables(case: &Case<'_>, report: &mut Report) -> Vec<String> {
    let environment = &case.environment;
    let mut fatal = settings(case, report);
    for name in RETIRED.into_iter().filter(|name| environment.get(name).is_some()) {
        let severity = if case.has_efa() { Severity::Error } else { Severity::Warning };
        let what = format!("{} makes libfabric's EFA provider abort", environment.describe(name));
        report.add(severity, (Check::Variables, "variable-harmful"), what, format!("unset {name}"));
        fatal.push(name.into());
    }
    harmful(case, report);
    slips(case, report);

    for flaw in &environment.flaws {
        report.warn((Check::Variables, "conf-file"), &flaw.what, flaw.fix);
    }
    let older = environment.file_of_older_releases().filter(|_| case.nccl.release().is_none());
    if let Some(file) = older {
        let what = format!("NCCL before 2.30 ignores HOME, and reads {}", file.display());
        let fix = "give --nccl-version, to examine what such a release would do";
        report.warn((Check::Variables, "conf-file"), what, fix);
    }

    let summary = match list(environment.files.iter().map(|file| file.display())) {
        files if files.is_empty() => "from the environment; there is no nccl.conf".to_owned(),
        files => format!("from the environment, then {files}"),
    };
    report.sum_up(Check::Variables, summary);
    fatal
}

fn settings(case: &Case<'_>, report: &mut Report) -> Vec<String> {
    let reading = case.environment.settings();
    for error in &reading.errors {
        let what = format!(
            "{} is not valid, and stops the job",
            case.environment.describe(&error.variable)
        );
        let fix = format!("unset it, or give {}", error.allowed);
        report.error((Check::Variables, "setting-invalid"), what, fix);
    }
    for warning in &reading.warnings {
        let (what, fix) = warning.split_once("; ").unwrap_or((warning, "unset what has no effect"));
        report.warn((Check::Variables, "setting-ignored"), what, fix);
        report.explain(warning);
    }
    reading.errors.into_iter().map(|error| error.variable).collect()
}

fn harmful(case: &Case<'_>, report: &mut Report) {
    let (environment, settings) = (&case.environment, &case.settings);
    let mut warn = |setting: String, harm: &str| {
        let what = format!("{setting} {harm}");
        report.warn((Check::Variables, "variable-harmful"), what, "unset it, unless that is meant");
    };
    let to_rdma = HARMFUL_TO_RDMA.into_iter().filter(|_| case.host.efa_has_rdma());
    for (name, does_harm, harm) in
        HARMFUL_ON_EFA.into_iter().chain(to_rdma).filter(|_| case.has_efa())
    {
        if environment.users(name).is_some_and(|value| does_harm(&value.to_lowercase())) {
            warn(environment.describe(name), harm);
        }
    }
    let needs_flush = !case.host.platform().writes_visible;
    for (name, does_harm, harm) in [
        ("WEFT_CHECKSUM", settings.checksum, "is slow, and must be set on all ranks or none"),
        ("WEFT_CUDA_TRACE", settings.cuda_trace, "logs each call to the CUDA driver"),
        (
            "WEFT_EAGER_MAX_SIZE",
            settings.eager_max_size.is_none(),
            "makes even a small message wait for its receive",
        ),
        ("WEFT_MR_CACHE_DISABLE", settings.mr_cache_disable, "is slow where buffers repeat"),
        (
            "WEFT_GDR_FLUSH_DISABLE",
            settings.gdr_flush_disable && needs_flush,
            "may let a GPU read stale data",
        ),
    ] {
        if does_harm {
            let alias = name.replace("WEFT_", "OFI_NCCL_");
            warn(
                environment.describe(if environment.filled(name).is_some() {
                    name
                } else {
                    &alias
                }),
                harm,
            );
        }
    }
    let topology = environment.users("NCCL_TOPO_FILE");
    if topology.is_some_and(|file| std::fs::metadata(file).is_err()) {
        warn(
            environment.describe("NCCL_TOPO_FILE"),
            "names no file, and displaces Weft's topology",
        );
    }
}

/// Reports names that are nearly right, and values that still have the quotes or spaces that a
/// shell would have removed.
fn slips(case: &Case<'_>, report: &mut Report) {
    let environment = &case.environment;
    let has_flaws = !environment.flaws.is_empty();
    for (name, value) in environment.iter() {
        let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
        let is_told = has_flaws && environment.set_by_files().any(|(it, _)| *it == *name);
        let is_wrapped = value.trim() != value || value.starts_with(['"', '\'']);
        if KNOWN.contains(&&*name) {
            if is_wrapped && !is_told {
                let what =
                    format!("{} is taken with its quotes and spaces", environment.describe(&name));
                report.warn(
                    (Check::Variables, "variable-quoted"),
                    what,
                    "take them out of the value",
                );
            }
        } else if let Some(meant) = meant(&name) {
            let what =
                format!("{} is read by neither NCCL nor libfabric", environment.describe(&name));
            report.warn(
                (Check::Variables, "variable-misspelt"),
                what,
                format!("did you mean {meant}?"),
            );
        }
    }
}

fn meant(name: &str) -> Option<&'static str> {
    let name = Some(name.to_uppercase())
        .filter(|it| it.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))?;
    // RCCL, UCCL and others have copied NCCL's names under their own.
    if name.split('_').next().is_some_and(|library| library.ends_with("CCL") && library != "NCCL") {
        return None;
    }
    // A misplaced underscore is the commonest slip, so underscores do not count towards the
    // distance.
    let distance =
        |known: &str| strsim::damerau_levenshtein(&name.replace('_', ""), &known.replace('_', ""));
    let distances = KNOWN.map(|known| (distance(known), known));
    let is_near =
        |&(distance, known): &(usize, &str)| distance <= if known.len() < 13 { 1 } else { 2 };
    distances.into_iter().filter(is_near).min().map(|(_, known)| known)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_slips_from_other_names() {
        for (slip, name) in [
            ("NCCL_NET_PLUGINS", "NCCL_NET_PLUGIN"),
            ("NCLL_NET_PULGIN", "NCCL_NET_PLUGIN"),
            ("nccl_net", "NCCL_NET"),
            ("FI_PROVIDERS", "FI_PROVIDER"),
            ("NCCL_BUFSIZE", "NCCL_BUFFSIZE"),
            ("NCCL_BUFFERSIZE", "NCCL_BUFFSIZE"),
            ("NCCL_BUFFER_SIZE", "NCCL_BUFFSIZE"),
            ("NCCL_SOCKET_IF_NAME", "NCCL_SOCKET_IFNAME"),
        ] {
            assert_eq!(meant(slip), Some(name));
        }
        let others = ["FI_UDP_IFACE", "NCCL_IB_GDR_LEVEL", "NCCL_HOME", "NCCL_VERSION", "PATH"];
        for name in others.into_iter().chain(["UCCL_SOCKET_IFNAME", "RCCL_DEBUG", "CCL_ALGO"]) {
            assert_eq!(meant(name), None, "{name}");
        }
    }
}
