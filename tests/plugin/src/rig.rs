//! What the suite runs on.

use std::path::Path;
use std::process::Command;
use std::sync::{Arc, LazyLock};
use std::{env, fs};

use weft_host::{HostMemory, Memory, MemoryKind};
use weft_profiles::Profile;
use weft_test_gpu::{Buffer, Context, Cuda};

use crate::libfabric;

pub(crate) const BUFFERS_VARIABLE: &str = "PLUGIN_TEST_BUFFERS";
const PROVIDER_VARIABLE: &str = "PLUGIN_TEST_PROVIDER";
/// Variables with these prefixes are removed, since the caller's values would change what the tests
/// mean.
const CLEARED_PREFIXES: [&str; 4] = ["WEFT_", "OFI_NCCL_", "NCCL_", "FI_"];
const INHERITED: [&str; 3] = ["WEFT_LIBFABRIC", "FI_LOG_LEVEL", "FI_EFA_USE_DATA_PATH_DIRECT"];
const THREADS_VARIABLE: &str = "PLUGIN_TEST_RAIL_THREADS";
const SET_BY_THE_SCRIPTS: [&str; 2] = ["FI_PROVIDER_PATH", "WEFT_SYSFS_ROOT"];

/// A fabric and a kind of buffer. Tests learn of both only from here, so that the whole suite can
/// be run once per rig.
pub enum Rig {
    /// libfabric's `tcp` provider on loopback, with host buffers.
    Tcp,
    /// The simulator under `scripts/on-sim`, or the emulated device under `scripts/on-device`.
    Efa {
        /// The machine that the rig emulates.
        profile: &'static Profile,
        /// The kind of memory that holds the messages.
        buffers: MemoryKind,
    },
}

impl Rig {
    /// The rig of this run.
    pub fn current() -> &'static Self {
        static RIG: LazyLock<Rig> = LazyLock::new(|| {
            let buffers = match env::var(BUFFERS_VARIABLE).as_deref() {
                Err(_) | Ok("" | "host") => MemoryKind::Host,
                Ok("gpu") => MemoryKind::Cuda,
                Ok(other) => panic!("{BUFFERS_VARIABLE} is host or gpu, not {other}"),
            };
            let rig = env::var("EFA_SIM_PROFILE").map_or(Rig::Tcp, |name| Rig::Efa {
                profile: Profile::named(&name).expect("EFA_SIM_PROFILE names no profile"),
                buffers,
            });
            let is_possible = buffers == MemoryKind::Host || rig.has_gpudirect();
            assert!(is_possible, "GPU buffers need a rig with GPUDirect");
            rig
        });
        &RIG
    }

    /// Whether EFA is libfabric's real provider over the emulated device, and not the simulator.
    pub fn has_real_provider() -> bool {
        env::var_os("EFA_DEVICE_SOCKET").is_some()
    }

    /// Whether this run's `efa` provider can take GPU memory at all.
    pub fn provider_has_cuda() -> bool {
        !Self::has_real_provider() || libfabric::has_cuda()
    }

    /// The provider that the plugin should pick.
    pub fn provider(&self) -> &'static str {
        match self {
            Self::Tcp if libfabric::version() > (1, 17) => "tcp",
            Self::Tcp if leaves_the_choice() => "net",
            Self::Tcp => "tcp;ofi_rxm",
            Self::Efa { .. } => "efa",
        }
    }

    /// Whether the plugin should take GPU memory.
    pub fn has_gpudirect(&self) -> bool {
        matches!(self, Self::Efa { profile, .. } if profile.gpudirect) && Self::provider_has_cuda()
    }

    /// Whether NCCL would flush what it has received.
    pub fn needs_flush(&self) -> bool {
        matches!(self, Self::Efa { profile, buffers: MemoryKind::Cuda } if profile.needs_flush)
    }

    /// Gives `command` the rig's environment. The processes of one test share the folder `scratch`.
    pub fn configure(&self, command: &mut Command, scratch: &Path) {
        clear_settings(command);
        match self {
            Self::Tcp => {
                // An empty sysfs hides any EFA of this machine, which would draw a warning.
                let sysfs = scratch.join("sys");
                fs::create_dir_all(&sysfs).unwrap();
                // Left to choose, the plugin would take a real NIC, and leave loopback.
                let providers = if leaves_the_choice() { "^efa,verbs" } else { "tcp" };
                command.env("FI_PROVIDER", providers).env("WEFT_SYSFS_ROOT", sysfs);
                // Left to choose, the plugin would start threads or not by the cores of this
                // machine.
                let threads = env::var(THREADS_VARIABLE).unwrap_or_else(|_| "off".into());
                command.env("WEFT_RAIL_THREADS", threads);
            }
            Self::Efa { .. } => {
                let value = |name| Some((name, env::var_os(name)?));
                command.envs(SET_BY_THE_SCRIPTS.into_iter().filter_map(value));
                // Each test has a network to itself.
                command.env("EFA_SIM_DIR", scratch.join("network"));
            }
        }
    }

    /// A buffer of the rig's kind.
    pub fn memory(&self, size: usize) -> Arc<dyn Memory> {
        match self {
            Self::Efa { buffers: MemoryKind::Cuda, .. } => {
                Arc::new(GpuMemory(gpu().alloc(size).unwrap()))
            }
            _ => Arc::new(HostMemory::new(size).unwrap()),
        }
    }
}

/// Whether the tcp rig lets the plugin choose among the providers, as when a user sets nothing.
fn leaves_the_choice() -> bool {
    match env::var(PROVIDER_VARIABLE).as_deref() {
        Err(_) | Ok("" | "tcp") => false,
        Ok("auto") => true,
        Ok(other) => panic!("{PROVIDER_VARIABLE} is tcp or auto, not {other}"),
    }
}

/// Removes the caller's settings from the environment of `command`, and confines it to loopback.
pub(crate) fn clear_settings(command: &mut Command) {
    for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        let is_setting = CLEARED_PREFIXES.iter().any(|p| name.starts_with(p));
        if is_setting && !INHERITED.contains(&name.as_str()) {
            command.env_remove(name);
        }
    }
    command.envs(["FI_TCP_IFACE", "FI_NET_IFACE", "NCCL_SOCKET_IFNAME"].map(|name| (name, "lo")));
    // Debian's libfabric brings a library that would catch a crash and leave a file about it.
    command.env("IPATH_NO_BACKTRACE", "1");
    if !Rig::provider_has_cuda() {
        // The plugin would rightly warn, in every test, that GPUDirect is off.
        command.env("WEFT_DISABLE_GDR_REQUIRED_CHECK", "1");
    }
}

/// The primary context of GPU 0.
pub fn gpu() -> &'static Context {
    static GPU: LazyLock<Context> =
        LazyLock::new(|| Cuda::load(None).and_then(|cuda| cuda.primary(0)).unwrap());
    &GPU
}

/// An allocation that is passed to the plugin as GPU memory.
pub struct GpuMemory(pub Buffer);

// SAFETY: the allocation stays in place until the buffer is dropped.
unsafe impl Memory for GpuMemory {
    fn kind(&self) -> MemoryKind {
        MemoryKind::Cuda
    }

    fn address(&self) -> *mut u8 {
        self.0.as_ptr().cast()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        self.0.write(offset, bytes).unwrap();
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self.0.read(offset, bytes.len()).unwrap());
    }
}
