//! A machine for one test, set up as `scripts/on-sim` does where there is no GPU. Under
//! `scripts/on-device`, it is on the emulated device instead.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use weft_host::MemoryKind;
use weft_profiles::Profile;

use crate::artifacts;
use crate::rig::{BUFFERS_VARIABLE, Rig, clear_settings};

/// The folder that holds the simulator and the stand-in CUDA driver.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| match env::var_os("EFA_SIM_PREBUILT") {
    Some(folder) => folder.into(),
    None => artifacts::build(&["--package=weft-efa-sim", "--package=weft-fake-cuda"], ""),
});

pub(crate) struct Machine {
    pub profile: &'static Profile,
    pub buffers: MemoryKind,
}

impl Machine {
    /// Writes the machine's files under `scratch`. Returns a function that sets a command up to run
    /// on the machine.
    pub fn set_up(&self, scratch: &Path) -> impl Fn(&mut Command) {
        let (sysfs, libraries) = (scratch.join("sys"), scratch.join("lib"));
        self.profile.write_sysfs(&sysfs).unwrap();
        fs::create_dir(&libraries).unwrap();
        let link =
            |file: &str, name: &str| symlink(BUILT.join(file), libraries.join(name)).unwrap();
        link("libfake_cuda.so", "libcuda.so.1");
        match Rig::has_real_provider() {
            true => link("libpeer_shim.so", "libcudart.so"),
            false => link("libefa_sim_fi.so", "libefa-sim-fi.so"),
        }
        let inherited = env::var_os("LD_LIBRARY_PATH");
        let folders = inherited.iter().flat_map(env::split_paths);
        let search_path = env::join_paths([libraries.clone()].into_iter().chain(folders)).unwrap();
        let gpus: Vec<_> = self.profile.gpus().iter().map(ToString::to_string).collect();

        move |command| {
            clear_settings(command);
            for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
                let is_knob = name.starts_with("EFA_SIM_") || name.starts_with("FAKE_CUDA_");
                if is_knob && name != "EFA_SIM_SEED" {
                    command.env_remove(name);
                }
            }
            command
                .env("EFA_SIM_PROFILE", self.profile.name)
                .env("EFA_SIM_DIR", scratch.join("network"))
                .env("FI_PROVIDER_PATH", &libraries)
                .env("WEFT_SYSFS_ROOT", &sysfs)
                .env("SYSFS_PATH", &sysfs)
                .env("LD_LIBRARY_PATH", &search_path)
                .env("FAKE_CUDA_PCI_BUS_IDS", gpus.join(","))
                .env(
                    BUFFERS_VARIABLE,
                    if self.buffers == MemoryKind::Cuda { "gpu" } else { "host" },
                );
        }
    }
}
