//! What `init` found.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once, OnceLock};

use parking_lot::Mutex;
use weft_fabric::{NicInfo, Profile};
use weft_gpu::{DeviceMemory, Driver};
use weft_protocol::Striping;
use weft_settings::Settings;
use weft_status::Launch;

use crate::environment::defaults::TopologyFile;
use crate::error::{Error, ErrorKind, Result};
use crate::tuning::Tuning;

/// How many rails that have threads are open in this process.
pub(crate) static THREADED_RAILS: AtomicUsize = AtomicUsize::new(0);

/// The bytes that `listen` gives and `connect` takes.
pub type HandleBytes = [u8; weft_protocol::wire::Handle::BYTES];

/// What NCCL is told of a device.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Properties {
    /// Unique in the process.
    pub name: String,
    pub pci_path: Option<PathBuf>,
    pub guid: u64,
    pub speed_mbps: u32,
    pub latency_us: f32,
}

/// How the NICs reach GPU memory.
#[derive(Clone)]
pub struct GpuDirect {
    pub(crate) driver: Driver,
    /// Whether the NICs take DMA-BUFs as well as addresses.
    pub dmabuf: bool,
}

impl GpuDirect {
    /// A context from which the GPU memory at `address` can be read.
    pub(crate) fn context_of(&self, address: u64) -> Option<weft_gpu::Context> {
        match self.driver.classify(address, 1) {
            Ok(weft_gpu::Memory::Device(DeviceMemory { context: Some(context), .. })) => {
                Some(context)
            }
            _ => self.driver.current_context().ok()?,
        }
    }
}

/// Which of GIN's windows the NICs may write. Data for the others is staged: it goes in packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GinWrites {
    Everywhere,
    OnHost,
    Nowhere,
}

impl GinWrites {
    pub fn choose(writes_natively: bool, has_gpudirect: bool, settings: &Settings) -> Self {
        // Only packets can be checksummed, since a window may be written again at any time.
        match (writes_natively && !settings.checksum, has_gpudirect) {
            (true, true) => Self::Everywhere,
            (true, false) => Self::OnHost,
            (false, _) => Self::Nowhere,
        }
    }
}

pub(crate) struct Device {
    pub properties: Properties,
    /// A NIC for each rail. The same one may serve several.
    pub rails: Vec<Arc<NicInfo>>,
    /// Held while rails are opened on the device, so that the count of its queue pairs is exact.
    pub opening: Mutex<()>,
}

impl Device {
    pub fn new(properties: Properties, rails: Vec<Arc<NicInfo>>) -> Self {
        Self { properties, rails, opening: Mutex::default() }
    }
}

/// The devices of this process, and the settings and facts that they share.
pub struct Network {
    pub(crate) settings: Settings,
    pub(crate) devices: Vec<Device>,
    pub(crate) gpudirect: Option<GpuDirect>,
    pub(crate) gin_writes: GinWrites,
    pub(crate) tuning: Tuning,
    /// Whether the GPU sees a write as soon as its completion shows.
    pub(crate) writes_visible: bool,
    /// Whether each rail after a device's first has a thread.
    pub(crate) rail_threads: bool,
    pub(crate) host: String,
    pub(crate) launch: Launch,
    /// The settings that peers must share, as lines of `name=value`.
    pub(crate) required_settings: String,
    /// Why the job must stop, if it must. The only device is then a placeholder.
    pub(crate) obstacle: Option<String>,
    /// The CUDA driver, loaded when GIN first needs it. Unused if `gpudirect` has one.
    pub(crate) driver: OnceLock<weft_gpu::Result<Driver>>,
    /// The NCCL that has loaded the plugin.
    pub(crate) nccl: weft_tuner::Nccl,
    /// Whether the host has passed the probe of GPU-driven GIN, once that has been asked for.
    pub(crate) has_gda: OnceLock<bool>,
    pub(crate) _topology_file: Option<TopologyFile>,
}

impl Network {
    pub(crate) fn placeholder(settings: Settings, cause: &str) -> Self {
        let properties = Properties { name: "unusable".to_owned(), ..Properties::default() };
        Self {
            settings,
            devices: vec![Device::new(properties, Vec::new())],
            gpudirect: None,
            gin_writes: GinWrites::Nowhere,
            tuning: Tuning::default(),
            writes_visible: false,
            rail_threads: false,
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            launch: Launch::own(),
            required_settings: String::new(),
            obstacle: Some(cause.to_owned()),
            driver: OnceLock::new(),
            nccl: Default::default(),
            has_gda: OnceLock::new(),
            _topology_file: None,
        }
    }

    /// The number of devices, which is at least one.
    pub fn device_count(&self) -> usize {
        self.devices.len()
    }

    #[allow(missing_docs)]
    pub fn properties(&self, device: i32) -> Result<&Properties> {
        Ok(&self.devices[self.index(device)?].properties)
    }

    /// `None` if the devices take host memory only.
    pub fn gpudirect(&self) -> Option<&GpuDirect> {
        self.gpudirect.as_ref()
    }

    /// The guard against NCCL's faults, and the tuner's policy.
    pub fn tuning(&self) -> &Tuning {
        &self.tuning
    }

    /// Like [`Self::tuning`], but fails if the job must stop and a tuner file may be the cause. A
    /// job on one node makes no connection, and so would not otherwise see that error.
    pub fn tuning_or_bad_file(&self) -> Result<&Tuning> {
        if self.settings.tuner_file.is_some() {
            self.check()?;
        }
        Ok(&self.tuning)
    }

    /// Whether the user wants the process to end at the first error.
    pub fn aborts_on_error(&self) -> bool {
        self.settings.abort_on_error
    }

    pub(crate) fn driver(&self) -> weft_gpu::Result<&Driver> {
        let load = || Driver::load(self.settings.cuda_driver.as_deref(), self.settings.cuda_trace);
        match &self.gpudirect {
            Some(gpu) => Ok(&gpu.driver),
            None => self.driver.get_or_init(load).as_ref().map_err(Clone::clone),
        }
    }

    /// Whether GIN's data is staged, not written by the NICs. A group does alike for all its windows.
    pub(crate) fn stages_gin(&self) -> bool {
        match self.gin_writes {
            GinWrites::Everywhere => false,
            // A process without a CUDA driver has only host windows.
            GinWrites::OnHost => self.driver().is_ok(),
            GinWrites::Nowhere => true,
        }
    }

    /// Whether what a NIC has written to a GPU needs a flush before a signal may show.
    pub(crate) fn flushes_gin(&self) -> bool {
        !self.writes_visible && !self.settings.gdr_flush_disable
    }

    /// How many of its rails a new port on `device` gets. A rail with a thread costs descriptors
    /// and megabytes, and more threads than cores gain nothing.
    pub(crate) fn rails_for_new_port(&self, device: &Device) -> usize {
        let rails = device.rails.len();
        if !self.rail_threads {
            return rails;
        }
        let Settings { max_rail_threads, rail_threads, rails: chosen, .. } = self.settings;
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let most =
            max_rail_threads.or_else(|| (rail_threads.is_none() && chosen.is_none()).then(cores));
        let open = THREADED_RAILS.load(Ordering::Relaxed);
        let Some(most) = most.filter(|&most| open + rails - 1 > most) else { return rails };
        static SAID: Once = Once::new();
        SAID.call_once(|| {
            log::info!(
                "further communicators get one rail, and one core copies their large messages, since this \
                 process has {open} of the {most} threads for rails that WEFT_MAX_RAIL_THREADS allows it"
            )
        });
        1
    }

    /// How a port cuts messages. A NIC is kept busy by fewer and larger writes than a core is.
    pub(crate) fn striping(
        &self,
        profile: &Profile,
        has_threads: bool,
        writes_natively: bool,
    ) -> Striping {
        let Settings { min_stripe_size, round_stripes_up, rail_thread_min_size, .. } =
            self.settings;
        let in_packets =
            !writes_natively && self.settings.write_in_packets.unwrap_or(min_stripe_size.is_none());
        let usual = if self.rail_threads { 32 << 10 } else { 128 << 10 };
        Striping {
            stripe_bytes: min_stripe_size.unwrap_or(usual) as u32,
            rounds_up: round_stripes_up
                .unwrap_or(profile.uses_platform_nics && min_stripe_size.is_none()),
            threaded_bytes: has_threads.then_some(rail_thread_min_size as u32),
            packet_bytes: if in_packets { profile.write_packet_bytes } else { 0 },
        }
    }

    /// Names this host, rank and `device`, for logs and errors.
    pub(crate) fn place(&self, device: &Device) -> String {
        let rank = self.launch.rank.map(|rank| format!("rank {rank}, ")).unwrap_or_default();
        format!("{} ({rank}{})", self.host, device.properties.name)
    }

    /// Fails if the job must stop.
    pub(crate) fn check(&self) -> Result<()> {
        self.obstacle.as_ref().map_or(Ok(()), |cause| Err(Error::new(ErrorKind::Usage, cause)))
    }

    pub(crate) fn index(&self, device: i32) -> Result<usize> {
        let count = self.devices.len();
        let index = usize::try_from(device).ok().filter(|&index| index < count);
        index.ok_or_else(|| {
            Error::argument(format_args!(
                "there is no device {device}; they are numbered 0 to {}",
                count - 1
            ))
        })
    }
}
