//! What `init` does: read the settings, choose a provider, probe it, and say what came of that.

mod devices;
mod gpudirect;
mod loopback;
mod unused;

use std::io::Write as _;

use weft_fabric::{Hazard, Libfabric, NicInfo, Rail};
use weft_settings::Settings;
use weft_topology::{Host, list};
use weft_tuner::protocols::Order;
use weft_tuner::{Nccl, TunerFile};

use self::unused::{unused_efa, unused_fabric};
use crate::environment::defaults::{self, TopologyFile};
use crate::environment::variables::{self, user_value};
use crate::error::{Error, ErrorKind, Result};
use crate::network::{GinWrites, GpuDirect, Network};
use crate::provider::{advise_on_no_provider, find_nics};
use crate::queue_pairs::explain_open_failure;
use crate::rails::rail_options;
use crate::tuning::{self, Site, Tuning};

/// Why there is no working network.
enum Setback {
    /// The host has no fabric that Weft can use. NCCL may use its own transports.
    NoFabric(String),
    /// The job must not go on.
    Stop(String),
}

/// A provider that has been seen to work.
struct Provider {
    library: Libfabric,
    offers: Vec<NicInfo>,
    trial: Trial,
    /// Whether libfabric offers GPU memory, even if GPUDirect then proves not to work.
    has_cuda: bool,
    /// GPUDirect with a description of how it works, or the reason why it does not.
    gpudirect: Result<(GpuDirect, String), String>,
}

/// What a rail on the first NIC has shown.
struct Trial {
    /// How much of a write lands in order, or the reason why LL and LL128 are ruled out.
    order: Result<Order, String>,
    writes_natively: bool,
    cq_size: usize,
}

impl Trial {
    fn of(rail: &Rail<()>, offer: &NicInfo, host: &Host) -> Self {
        let (writes_natively, cq_size) = (rail.writes_natively(), rail.cq_size());
        Self { order: order(rail, offer, host), writes_natively, cq_size }
    }
}

/// Reads the settings, finds the devices and publishes the platform's defaults.
///
/// After an error NCCL uses sockets without a word, so this fails only where there is no
/// fabric. Where the job must stop, it gives a network on which nothing can connect.
pub fn discover(nccl: Nccl) -> Result<Network> {
    let reading = Settings::read(std::env::vars_os());
    let settings = reading.settings;
    for warning in &reading.warnings {
        log::warn!("{warning}");
    }
    let host = Host::scan(&settings.sysfs_root);
    // NCCL lays out its NVLink buffers by each rank's own sizes, and may never come to use the network.
    let keep_buffer_sizes = || {
        if host.platform().nvlink_spans_hosts {
            defaults::publish(host.platform().nccl_defaults, None);
        }
    };
    let stop = |settings, cause: &str| {
        keep_buffer_sizes();
        stop(settings, cause)
    };
    if !reading.errors.is_empty() {
        let errors: Vec<_> = reading.errors.iter().map(ToString::to_string).collect();
        return Ok(stop(settings, &errors.join("; ")));
    }
    let tuner_file = match tuning::read_file(&settings) {
        Ok(file) => file,
        Err(why) => return Ok(stop(settings, &why)),
    };
    let before = defaults::before_libfabric(!host.efa_devices().is_empty(), &settings);
    // A libfabric that has CUDA calls `cudaMalloc` as it starts, or as it opens a domain.
    let tried = weft_gpu::keeping_current_context(|| {
        let provider = choose(&host, &settings)?;
        check_write_lengths(&provider, &settings).map(|()| provider)
    });
    let found = tried
        .and_then(|provider| check_expectations(&provider, &host, &settings).map(|()| provider));
    match found.inspect_err(|_| variables::publish(&before)) {
        Ok(provider) => Ok(assemble(provider, &host, settings, nccl, tuner_file)),
        Err(Setback::NoFabric(why)) if !settings.strict => {
            keep_buffer_sizes();
            let error =
                format!("{why}. NCCL will do without Weft; WEFT_STRICT=1 makes that an error");
            Err(Error::new(ErrorKind::System, error))
        }
        Err(Setback::NoFabric(why) | Setback::Stop(why)) => Ok(stop(settings, &why)),
    }
}

/// A network on which the job fails at its first connection. NCCL's log is off by default, so the
/// `cause` goes to stderr too.
fn stop(settings: Settings, cause: &str) -> Network {
    log::warn!("{cause}");
    let _ = writeln!(std::io::stderr(), "Weft: {cause}");
    Network::placeholder(settings, cause)
}

fn choose(host: &Host, settings: &Settings) -> Result<Provider, Setback> {
    let no_fabric = |why: String| {
        Setback::NoFabric(unused_efa(host).map_or(why.clone(), |efa| format!("{why}; and {efa}")))
    };
    let library = Libfabric::load(settings.libfabric.as_deref())
        .map_err(|error| no_fabric(format!("{error}; install it (the EFA installer, or the libfabric1 package) or name it in WEFT_LIBFABRIC")))?;
    let find = |gpu_memory| match find_nics(&library, settings, gpu_memory) {
        Ok(offers) if offers.is_empty() => Err(no_fabric(no_provider(&library))),
        Ok(offers) => Ok(offers),
        Err(error) => Err(no_fabric(error.to_string())),
    };
    let open = |offer: &NicInfo| Rail::<()>::open(offer, rail_options(offer, settings, 0));

    let mut offers = find(true)?;
    let mut no_gpudirect = match offers[0].profile.uses_platform_nics {
        true => format!(
            "libfabric's EFA provider takes no GPU memory; {}",
            library.needs_for_gpu_memory()
        ),
        false => format!("provider {} takes host memory only", offers[0].provider),
    };
    let has_cuda = offers[0].profile.gpu_memory;
    if has_cuda {
        let opened = open(&offers[0]);
        let trial = opened.as_ref().ok().map(|rail| Trial::of(rail, &offers[0], host));
        // Where the hardware has no GPUDirect, no driver would help.
        let is_hopeless = !host.platform().gpudirect
            && opened.as_ref().is_err_and(weft_fabric::Error::is_gpu_unreachable);
        let probed = match is_hopeless {
            true => Err("libfabric found that the NIC cannot reach GPU memory".to_owned()),
            false => gpudirect::probe(opened, offers[0].profile, settings),
        };
        match probed {
            Ok((gpu, no_dmabuf)) => {
                let trial = trial.expect("the probe passes only with a rail");
                let how =
                    no_dmabuf.map_or("DMA-BUF".to_owned(), |why| format!("by address: {why}"));
                return Ok(Provider {
                    library,
                    offers,
                    trial,
                    has_cuda,
                    gpudirect: Ok((gpu, how)),
                });
            }
            Err(why) => (offers, no_gpudirect) = (find(false)?, why),
        }
    }
    let rail = open(&offers[0])
        .map_err(|error| Setback::Stop(explain_open_failure(&offers[0], &error).to_string()))?;
    Ok(Provider {
        library,
        trial: Trial::of(&rail, &offers[0], host),
        has_cuda,
        offers,
        gpudirect: Err(no_gpudirect),
    })
}

fn order(rail: &Rail<()>, offer: &NicInfo, host: &Host) -> Result<Order, String> {
    match rail.writes_in_order() {
        Some(Ok(())) => Ok(Order::Lines),
        Some(Err(_)) if host.platform().writes_in_order => Ok(Order::Lines),
        Some(Err(refusal)) => Err(format!("{} promises no order: {refusal}", offer.domain)),
        None if offer.profile.writes_are_streamed => Ok(Order::Words),
        None => {
            Err(format!("no NIC does the writes of {} ({}) in order", offer.provider, offer.domain))
        }
    }
}

/// Refuses a provider that loses the lengths of writes. A receive would report 0 bytes there, and
/// NCCL would leave out its flush.
fn check_write_lengths(provider: &Provider, settings: &Settings) -> Result<(), Setback> {
    let first = &provider.offers[0];
    if !(first.profile.may_lose_write_lengths && provider.trial.writes_natively) {
        return Ok(());
    }
    let loses_them = Rail::open(first, rail_options(first, settings, 0))
        .and_then(loopback::loses_lengths)
        .map_err(|error| Setback::Stop(explain_open_failure(first, &error).to_string()))?;
    match loses_them {
        false => Ok(()),
        true => Err(Setback::Stop(format!(
            "the EFA provider of libfabric {} does not say how long an RDMA write was, so Weft cannot use it on {}; use libfabric 1.19.1 or later, or set FI_EFA_USE_DEVICE_RDMA=0, which is far slower",
            provider.library.version(),
            first.domain,
        ))),
    }
}

/// Compares the provider with what sysfs says that this machine can do. A shortfall is a warning,
/// or under `WEFT_STRICT` stops the job.
fn check_expectations(
    provider: &Provider,
    host: &Host,
    settings: &Settings,
) -> Result<(), Setback> {
    let (first, platform) = (&provider.offers[0], host.platform());
    let shortfall = match &provider.gpudirect {
        _ if !first.profile.uses_platform_nics => unused_efa(host)
            .map(|efa| format!("provider {} is far slower than EFA: {efa}", first.provider))
            .or_else(|| unused_fabric(first, &provider.library, host)),
        Err(why) if platform.gpudirect && !settings.disable_gdr_required_check => Some(format!(
            "GPUDirect is off for {} although {} has it, so data takes a slow detour through host memory: {why}",
            list(provider.offers.iter().map(|offer| offer.domain.clone())),
            host.instance_type().unwrap_or(platform.name),
        )),
        _ => None,
    };
    match shortfall {
        Some(shortfall) if settings.strict => {
            return Err(Setback::Stop(format!("{shortfall} (fatal, by WEFT_STRICT)")));
        }
        Some(shortfall) => log::warn!("{shortfall}"),
        None => {}
    }
    Ok(())
}

fn assemble(
    Provider { library, offers, trial, has_cuda, gpudirect }: Provider,
    host: &Host,
    settings: Settings,
    nccl: Nccl,
    tuner_file: Option<TunerFile>,
) -> Network {
    let Trial { order, writes_natively, cq_size } = trial;
    let order = order.unwrap_or_else(|why| {
        log::info!("NCCL's LL and LL128 protocols are ruled out, since {why}");
        Order::None
    });
    if cq_size < settings.cq_size {
        log::warn!(
            "{} has no completion queue of {} entries, so Weft uses {cq_size}; lower WEFT_CQ_SIZE to that",
            offers[0].domain,
            settings.cq_size
        );
    }
    for hazard in Hazard::all(&offers[0].profile, library.version(), has_cuda) {
        match hazard.strikes_healthy_jobs {
            true => log::warn!("{}; {}", hazard.what, hazard.remedy()),
            false => log::info!("{}; {}", hazard.what, hazard.remedy()),
        }
    }
    let threaded_rails = devices::threaded_rails(&offers[0], &settings);
    let first = &offers[0];
    let provider_name = first.provider.clone();
    let (profile, provider) =
        (first.profile, format!("provider {}, fabric {}", first.provider, first.fabric));
    let (devices, xml) = devices::assemble(offers, host, &settings, threaded_rails);
    let counted =
        |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let fewest = devices.iter().map(|device| device.rails.len()).min().unwrap_or(0);
    let uneven =
        if devices.iter().any(|device| device.rails.len() != fewest) { "at least " } else { "" };
    let slowest = devices
        .iter()
        .map(|device| device.properties.speed_mbps)
        .min()
        .filter(|_| profile.uses_platform_nics);
    log::info!(
        "{}: {provider}, libfabric {}, {}, {uneven}{} each, {}GPUDirect {}",
        env!("CARGO_PKG_VERSION"),
        library.version(),
        counted(devices.len(), "device"),
        counted(fewest, "rail"),
        slowest.map(|mbps| format!("{} Gb/s, ", mbps / 1000)).unwrap_or_default(),
        gpudirect
            .as_ref()
            .map_or_else(|why| format!("off ({why})"), |(_, how)| format!("on ({how})")),
    );

    let topology_file = xml.and_then(|xml| TopologyFile::new(&xml));
    let gin_writes = GinWrites::choose(writes_natively, gpudirect.is_ok(), &settings);
    // NCCL's own collectives are kept off GIN in three cases: where staging makes GIN slower than
    // send and receive, where their signals could hang in the CUDA driver, and under EFA-GDA, which
    // lacks the strong signals that they need.
    let suits_collectives =
        gin_writes == GinWrites::Everywhere && settings.gin_loopback && !variables::selects_gda();
    let staged = [("NCCL_SYM_GIN_KERNELS_ENABLE", "0")].into_iter().filter(|_| !suits_collectives);
    // Over tcp a peer may be of any instance type, so the platform's defaults do not apply. But the
    // hosts of an NVLink domain must keep the same defaults.
    let mut platform = host.platform();
    if !profile.uses_platform_nics && !platform.nvlink_spans_hosts {
        platform.nccl_defaults = &[];
    }
    let site = Site {
        nccl,
        settings: &settings,
        instance_type: host.instance_type(),
        platform,
        provider: &provider_name,
        is_on_efa: profile.uses_platform_nics,
        rails: fewest,
        order,
    };
    let tuning = Tuning::new(&site, tuner_file);
    let platform: Vec<_> = site.platform.nccl_defaults.iter().copied().chain(staged).collect();
    let for_tuning = tuning.nccl_defaults.iter().map(|(name, value)| (*name, value.as_str()));
    let wanted: Vec<_> = platform.into_iter().chain(for_tuning).collect();
    defaults::publish(&wanted, topology_file.as_ref());
    let mut required_settings = defaults::required_settings(nccl) + &tuning.required_settings;
    if profile.ends_agree_on_receives
        && (profile.writes_use_receives || settings.disable_unsolicited_write)
    {
        // Naming the setting tells the user how to bring the other end into line.
        required_settings += "WEFT_DISABLE_UNSOLICITED_WRITE=1\n";
    }
    let gpudirect = gpudirect.ok().map(|(gpu, _)| gpu);
    Network {
        host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        launch: weft_status::Launch::own(),
        rail_threads: threaded_rails.is_some(),
        writes_visible: host.platform().writes_visible,
        settings,
        devices,
        gpudirect,
        gin_writes,
        tuning,
        required_settings,
        obstacle: None,
        driver: Default::default(),
        nccl,
        has_gda: Default::default(),
        _topology_file: topology_file,
    }
}

fn no_provider(library: &Libfabric) -> String {
    let fix = advise_on_no_provider(|name| Some(format!("{name}={}", user_value(name)?)));
    format!(
        "libfabric {} has no provider and interface that can do RDMA writes; {fix}",
        library.version()
    )
}
