//! `weft doctor`, `weft env` and `weft run`, installed under a prefix and run as a user runs them.
//!
//! They take nothing from the rig, and by the names of these modules `scripts/test` runs them once.

mod command;
mod efa;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;
use std::{env, fs};

use serde_json::Value;
use tempfile::TempDir;
use weft_profiles::Profile;
use weft_tests::artifacts;

use crate::assert_contains;

const PLUGIN: &str = "libnccl-net-weft.so";

/// The folder that holds the simulator and the stand-ins for CUDA, GDRCopy and NCCL.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let packages = ["weft-efa-sim", "weft-fake-cuda", "weft-fake-gdrcopy", "weft-fake-nccl"];
    artifacts::build(&packages.map(|name| ["--package", name]).concat(), "")
});

/// An installation, and an environment that has nothing of the caller's but its libfabric.
struct Site {
    _folder: TempDir,
    root: PathBuf,
    prefix: PathBuf,
    variables: BTreeMap<String, OsString>,
}

impl Site {
    /// A host with no EFA and no GPU.
    fn plain() -> Self {
        Self::under("prefix")
    }

    fn under(prefix: &str) -> Self {
        // A link, since a copy could still be open for writing in another test's child.
        let folder = tempfile::tempdir_in(artifacts::weft().parent().unwrap()).unwrap();
        let root = folder.path().canonicalize().unwrap();
        let prefix = root.join(prefix);
        let site = Self { _folder: folder, root, prefix, variables: BTreeMap::new() };
        fs::create_dir_all(site.prefix.join("bin")).and(fs::create_dir(site.lib())).unwrap();
        fs::hard_link(artifacts::weft(), site.weft()).unwrap();
        symlink(artifacts::library(), site.lib().join(PLUGIN)).unwrap();

        let (sysfs, conf) = (site.folder("sys"), site.root.join("nccl.conf"));
        fs::write(&conf, "").unwrap();
        let no_gpu = site.link("system/libcuda.so.1", &BUILT.join("libfake_cuda.so"));
        site.with("PATH", "/usr/bin:/bin")
            .with("LD_LIBRARY_PATH", no_gpu.parent().unwrap())
            .with("FAKE_CUDA_DEVICES", "0")
            .with("NCCL_CONF_FILE", conf)
            .with("WEFT_SYSFS_ROOT", sysfs)
            .with("WEFT_LIBFABRIC", env::var_os("WEFT_LIBFABRIC").unwrap_or("auto".into()))
            .with("FI_PROVIDER", "tcp")
            .with("FI_TCP_IFACE", "lo")
            .with("FI_NET_IFACE", "lo")
    }

    /// A simulated instance that has all that it needs.
    fn on(profile: &str) -> Self {
        let (site, profile) = (Self::plain(), Profile::named(profile).unwrap());
        profile.write_sysfs(&site.root.join("sys")).unwrap();
        site.link("system/libgdrapi.so.2", &BUILT.join("libfake_gdrcopy.so"));
        site.link("providers/libefa-sim-fi.so", &BUILT.join("libefa_sim_fi.so"));
        let gpus: Vec<_> = profile.gpus().iter().map(ToString::to_string).collect();
        let (providers, network) = (site.root.join("providers"), site.root.join("network"));
        site.without("FI_PROVIDER")
            .with("FI_PROVIDER_PATH", providers)
            .with("EFA_SIM_PROFILE", profile.name)
            .with("EFA_SIM_DIR", network)
            .with("FAKE_CUDA_PCI_BUS_IDS", gpus.join(","))
    }

    fn with(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.insert(name.into(), value.as_ref().into());
        self
    }

    fn without(mut self, name: &str) -> Self {
        self.variables.remove(name);
        self
    }

    /// Puts `folder` first on the loader's path.
    fn searching(self, folder: impl AsRef<Path>) -> Self {
        let folder = self.root.join(folder);
        let path = [folder.as_os_str(), &self.variables["LD_LIBRARY_PATH"]].join(":".as_ref());
        self.with("LD_LIBRARY_PATH", path)
    }

    /// Sets by hand what selects the installed plugin.
    fn selecting(self) -> Self {
        let lib = self.lib();
        let site = self.searching(lib).with("NCCL_NET_PLUGIN", "weft").with("NCCL_NET", "Weft");
        site.with("NCCL_NET_PLUGIN_REF_COUNT", "1")
    }

    fn conf(self, text: &str) -> Self {
        fs::write(self.root.join("nccl.conf"), text).unwrap();
        self
    }

    fn weft(&self) -> PathBuf {
        self.prefix.join("bin/weft")
    }

    fn lib(&self) -> PathBuf {
        self.prefix.join("lib")
    }

    fn folder(&self, name: &str) -> PathBuf {
        fs::create_dir_all(self.root.join(name)).unwrap();
        self.root.join(name)
    }

    fn link(&self, name: &str, to: &Path) -> PathBuf {
        let path = self.root.join(name);
        fs::create_dir_all(path.parent().unwrap()).and(symlink(to, &path)).unwrap();
        path
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(&self.variables).current_dir(&self.root);
        command
    }

    fn run(&self, arguments: &[&str]) -> Output {
        self.command(self.weft()).args(arguments).output().unwrap()
    }

    fn doctor(&self, arguments: &[&str]) -> Diagnosis {
        Diagnosis::of(self.run(&[&["doctor", "--json"], arguments].concat()))
    }
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

/// The variables that `env -0` printed, and that `site` had not set so.
fn changes(site: &Site, output: &Output) -> BTreeMap<String, String> {
    assert!(output.status.success(), "{}", text(&output.stderr));
    let all = text(&output.stdout).split('\0').filter_map(|entry| entry.split_once('='));
    let is_new = |&(name, value): &(&str, &str)| {
        site.variables.get(name).is_none_or(|old| old != value)
            && !["PWD", "SHLVL", "_"].contains(&name)
    };
    all.filter(is_new).map(|(name, value)| (name.into(), value.into())).collect()
}

fn applied(site: &Site) -> BTreeMap<String, String> {
    changes(site, &site.run(&["run", "--", "env", "-0"]))
}

/// What `weft doctor --json` printed.
struct Diagnosis(Value);

impl Diagnosis {
    fn of(output: Output) -> Self {
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(output.status.code(), Some((report["ok"] != true).into()), "{report:#}");
        Self(report)
    }

    fn problems(&self) -> impl Iterator<Item = &Value> {
        self.0["problems"].as_array().unwrap().iter()
    }

    /// Checks that the errors are these and no others: each an id, and a part of its text or fix.
    #[track_caller]
    fn assert_errors(&self, expected: &[(&str, &str)]) -> &Self {
        let errors = self.problems().filter(|problem| problem["severity"] == "error");
        let ids: Vec<_> = errors.map(|problem| problem["id"].as_str().unwrap()).collect();
        assert_eq!(ids, expected.iter().map(|it| it.0).collect::<Vec<_>>(), "{:#}", self.0);
        assert_eq!(self.0["ok"], expected.is_empty());
        expected.iter().fold(self, |it, (id, part)| it.assert_names(id, part))
    }

    #[track_caller]
    fn assert_names(&self, id: &str, part: &str) -> &Self {
        let found = self.problems().filter(|problem| problem["id"] == id);
        let fields =
            found.flat_map(|it| [&it["message"], &it["fix"]].map(|it| it.as_str().unwrap()));
        let fields: Vec<_> = fields.collect();
        assert!(fields.iter().all(|field| !field.is_empty()));
        assert!(fields.join("\n").contains(part), "no {id} with {part:?} in {:#}", self.0);
        assert_contains(
            include_str!("../../../../../docs/reference/commands.md"),
            &format!("`{id}`"),
        );
        self
    }

    #[track_caller]
    fn assert_lacks(&self, id: &str) -> &Self {
        assert!(self.problems().all(|problem| problem["id"] != id), "{id} is in {:#}", self.0);
        self
    }
}
