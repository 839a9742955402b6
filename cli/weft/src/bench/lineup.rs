//! The plugins that are compared, each with its name and its own environment.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::common::Common;
use crate::locate;

/// The name of the contestant that is no plugin.
pub const SOCKET: &str = "socket";

/// The options of a benchmark that compares plugins.
#[derive(Clone, clap::Args)]
pub struct Lineup {
    /// Another plugin to compare with. It may be given many times. The default name comes from the
    /// file's name
    #[arg(long, value_name = "[NAME=]PATH")]
    peer: Vec<Peer>,
    /// Set a variable for the plugin of that name, or for all. It may be given many times
    #[arg(long, value_name = "[NAME:]VARIABLE=VALUE")]
    env: Vec<Setting>,
}

/// A plugin that takes part.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entrant {
    pub name: String,
    pub path: PathBuf,
    /// The variables that are set for this plugin's processes alone.
    pub env: BTreeMap<String, String>,
}

#[derive(Clone)]
struct Peer {
    name: Option<String>,
    path: PathBuf,
}

/// One `--env`.
#[derive(Clone)]
pub struct Setting {
    /// The name of the plugin that it is for, or `None` if it is for all.
    entrant: Option<String>,
    variable: String,
    value: String,
}

impl Lineup {
    pub fn without_peers(env: Vec<Setting>) -> Self {
        Self { peer: Vec::new(), env }
    }

    /// The plugin under test, then its peers.
    pub fn entrants(&self, common: &Common) -> Result<Vec<Entrant>> {
        self.entrants_with(common.plugin.as_deref(), common.rails)
    }

    /// Enters the first peer a second time, as the last one, with this `name` and one variable.
    /// Returns whether it did, which needs a peer and a `name` that is still free.
    pub fn repeat_first_peer(&mut self, name: &str, variable: &str, value: &str) -> bool {
        let named = |peer: &Peer| peer.name.clone().unwrap_or_else(|| name_of(&peer.path));
        let is_free = self.peer.iter().all(|peer| named(peer) != name);
        let Some(first) = self.peer.first().filter(|_| is_free) else { return false };
        let (name, variable, value) = (Some(name.to_owned()), variable.into(), value.into());
        self.peer.push(Peer { name: name.clone(), path: first.path.clone() });
        self.env.push(Setting { entrant: name, variable, value });
        true
    }

    /// Like [`Self::entrants`], for a command that does not take the [`Common`] options.
    pub fn entrants_with(&self, plugin: Option<&Path>, rails: Option<u8>) -> Result<Vec<Entrant>> {
        let first = (None, plugin);
        let peers = self.peer.iter().map(|peer| (peer.name.as_ref(), Some(&*peer.path)));
        let mut entrants: Vec<Entrant> = Vec::new();
        for (name, given) in [first].into_iter().chain(peers) {
            let path = locate::plugin(given)?;
            let is_free =
                |name: &String| name != SOCKET && entrants.iter().all(|e| e.name != *name);
            let name = name.cloned().unwrap_or_else(|| {
                let stem = name_of(given.unwrap_or(&path));
                let numbered = (2..).map(|number| format!("{stem}{number}"));
                [stem.clone()].into_iter().chain(numbered).find(is_free).unwrap_or(stem)
            });
            ensure!(is_free(&name), "two contestants are named {name}");
            entrants.push(Entrant { name, path, env: BTreeMap::new() });
        }
        entrants[0].env.extend(rails.map(|n| ("WEFT_RAILS".into(), n.to_string())));
        self.apply_settings(&mut entrants)?;
        Ok(entrants)
    }

    /// A setting for one plugin overrides a setting for all.
    fn apply_settings(&self, entrants: &mut [Entrant]) -> Result<()> {
        let names: Vec<_> = entrants.iter().map(|entrant| entrant.name.clone()).collect();
        let mut settings: Vec<_> = self.env.iter().collect();
        settings.sort_by_key(|setting| setting.entrant.is_some());
        for Setting { entrant: wanted, variable, value } in settings {
            if let Some(name) = wanted {
                let all = names.join(", ");
                ensure!(names.contains(name), "--env names {name}, but the plugins are: {all}");
            }
            for entrant in &mut *entrants {
                if wanted.as_ref().is_none_or(|name| *name == entrant.name) {
                    entrant.env.insert(variable.clone(), value.clone());
                }
            }
        }
        Ok(())
    }
}

/// What `NCCL_NET_PLUGIN` would call the file: `ofi` for `libnccl-net-ofi.so`.
fn name_of(path: &Path) -> String {
    let file = path.file_name().unwrap_or_default().to_string_lossy().replace('_', "-");
    let stem = file.split('.').next().unwrap_or_default();
    let name = stem.trim_start_matches("lib").trim_start_matches("nccl-net").trim_matches('-');
    if is_name(name) { name } else { "peer" }.into()
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
}

impl FromStr for Peer {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = text.split_once('=').filter(|(name, _)| is_name(name));
        let (name, path) = named.map_or((None, text), |(name, path)| (Some(name.into()), path));
        (!path.is_empty()).then(|| Self { name, path: path.into() }).ok_or("the path is empty")
    }
}

impl FromStr for Setting {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "write it like FI_PROVIDER=tcp or ofi:FI_PROVIDER=tcp";
        let (left, value) = text.split_once('=').ok_or(FORM)?;
        let (entrant, variable) =
            left.split_once(':').map_or((None, left), |(name, rest)| (Some(name.into()), rest));
        let setting = Self { entrant, variable: variable.into(), value: value.into() };
        is_name(variable).then_some(setting).ok_or(FORM)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plugin_is_named_after_its_file() {
        for (file, name) in [
            ("/opt/lib/libnccl-net-ofi.so.0", "ofi"),
            ("libnccl_net_weft.so", "weft"),
            ("libnccl-net.so", "peer"),
            ("mine.so", "mine"),
        ] {
            assert_eq!(name_of(Path::new(file)), name);
        }
    }

    #[test]
    fn paths_and_values_may_hold_the_separators() {
        let peer: Peer = "./a=b/plugin.so".parse().unwrap();
        assert_eq!((peer.name, peer.path), (None, "./a=b/plugin.so".into()));
        let setting: Setting = "LD_PRELOAD=/a:/b=c".parse().unwrap();
        assert_eq!((setting.entrant, &*setting.value), (None, "/a:/b=c"));
        assert!("ofi:FI_PROVIDER".parse::<Setting>().is_err());
    }
}
