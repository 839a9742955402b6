//! What `init` decides about NCCL's faults and about the tuner, for the whole process.

use weft_settings::Settings;
use weft_topology::Platform;
use weft_tuner::faults::{FORGETS_PLUGIN, PAT_AVERAGES};
use weft_tuner::protocols::{self, Order, integer};
use weft_tuner::{
    Circumstances, Condition, Conditions, Guard, Nccl, Policy, Rule, Standing, TunerFile,
};

use super::{file, report};
use crate::environment::variables::user_value;
use crate::nccl;

const TUNER_PLUGIN: &str = "NCCL_TUNER_PLUGIN";
const BUFFER_SIZE: &str = "NCCL_BUFFSIZE";
/// NCCL's default for `NCCL_BUFFSIZE`.
const DEFAULT_BUFFER_SIZE: i64 = 4 << 20;
/// The minor version of the first NCCL that takes `NCCL_TUNER_PLUGIN=none`.
const FIRST_WITHOUT_TUNER: u8 = 28;

/// What `init` has found.
pub(crate) struct Site<'a> {
    pub nccl: Nccl,
    pub settings: &'a Settings,
    pub instance_type: Option<&'a str>,
    pub platform: Platform,
    pub provider: &'a str,
    pub is_on_efa: bool,
    pub rails: usize,
    pub order: Order,
}

/// The guard and the tuner's policy.
#[derive(Default)]
pub struct Tuning {
    pub(super) nccl: Nccl,
    pub(super) policy: Policy,
    /// The conditions of this process, which a tuner file must have been measured under.
    pub(super) conditions: Conditions,
    guard: Guard,
    /// Variables to publish. The user has set none of them.
    pub(crate) nccl_defaults: Vec<(&'static str, String)>,
    /// What peers must agree with, as lines of `name=value`.
    pub(crate) required_settings: String,
}

impl Tuning {
    pub(crate) fn new(site: &Site<'_>, file: Option<TunerFile>) -> Self {
        let &Site { nccl, settings, order, .. } = site;
        let has_tuner = nccl::comes_here_for("tuner", user_value(TUNER_PLUGIN).as_deref(), nccl);
        let conditions = conditions(site);
        let rules = file.map_or(Vec::new(), |file| admit(file, &conditions, site, has_tuner));
        let steps_aside = has_tuner && steps_aside(site, &rules);
        let guard = guard(nccl, settings, site.is_on_efa, has_tuner && !steps_aside);

        // Hosts of one NVLink domain must allow the same protocols, even if one has fallen back to
        // tcp. So there no variable is published, and the tuner strikes LL128 only in communicators
        // that use the network.
        let spares_one_node =
            site.platform.nvlink_spans_hosts && order == Order::Words && has_tuner;
        let defence = protocols::defence(order, user_value);
        defence.warning.inspect(|warning| log::warn!("{warning}"));
        let for_protocols = defence.nccl_defaults.into_iter().filter(|_| !spares_one_node);
        let mut nccl_defaults = guard.nccl_defaults.clone();
        nccl_defaults.extend(for_protocols.map(|(name, value)| (name, value.to_owned())));
        nccl_defaults.extend(steps_aside.then(|| (TUNER_PLUGIN, "none".to_owned())));

        // Tuners must answer alike on all ranks.
        let mut required_settings = format!("write order={order:?}\n");
        if let Some(digest) = file::digest(&rules) {
            required_settings += &format!("WEFT_TUNER_FILE=rules with checksum {digest:08x}\n");
        }
        if guard.standings.contains(&(&PAT_AVERAGES, Standing::Disabled)) {
            required_settings += &format!("WEFT_DISABLE_GUARD={}\n", PAT_AVERAGES.name);
        }

        let in_force = |name| value_in_force(name, &nccl_defaults);
        let policy = Policy {
            order,
            spares_one_node,
            strikes_pat: guard.strikes_pat,
            rules: rules.into(),
            algorithms: in_force("NCCL_ALGO"),
            protocols: in_force("NCCL_PROTO"),
        };
        Self { nccl, policy, conditions, guard, nccl_defaults, required_settings }
    }

    /// The tuning for a process in which NCCL has taken Weft's tuner, but another network plugin.
    /// NCCL's faults need guarding there too.
    pub fn without_network(nccl: Nccl) -> Self {
        let settings = Settings::read(std::env::vars_os()).settings;
        if let Some(path) = &settings.tuner_file {
            let path = path.display();
            report::warn(&format!(
                "WEFT_TUNER_FILE={path} is passed over: the network is not Weft"
            ));
        }
        // Only the tuner's own remedy is available, since no variable is published here.
        let is_disabled = settings.disable_guard.contains(&PAT_AVERAGES.name);
        let strikes_pat = PAT_AVERAGES.affects(nccl) && !is_disabled;
        if strikes_pat {
            report::inform(&Standing::by_tuner().describe(&PAT_AVERAGES, nccl));
        }
        Self { nccl, policy: Policy { strikes_pat, ..Policy::default() }, ..Self::default() }
    }

    /// Whether NCCL's profiler must be told of no event.
    pub fn silences_profiler(&self) -> bool {
        self.guard.silences_profiler
    }

    /// Called as the last communicator goes, so that an NCCL which then forgets the plugin's name
    /// can still find the plugin.
    pub fn outlast_communicators(&self) {
        if self.guard.takes_default_name
            && let Err(error) = nccl::take_default_name()
        {
            let fix =
                "a later communicator needs NCCL_NET_PLUGIN_REF_COUNT=1, which `weft run` sets";
            let standing = Standing::Open { cause: error.to_string(), fix: fix.to_owned() };
            report::warn(&standing.describe(&FORGETS_PLUGIN, self.nccl));
        }
    }
}

fn value_in_force(name: &str, defaults: &[(&str, impl AsRef<str>)]) -> Option<String> {
    let default = || defaults.iter().find(|(ours, _)| *ours == name);
    user_value(name).or_else(|| default().map(|(_, value)| value.as_ref().to_owned()))
}

fn conditions(site: &Site<'_>) -> Conditions {
    let buffer_size = value_in_force(BUFFER_SIZE, site.platform.nccl_defaults);
    let buffer_size = buffer_size.map(|it| integer(&it)).filter(|&bytes| bytes > 0);
    let mut conditions = Conditions::default();
    for (condition, value) in [
        (Condition::Instance, site.instance_type.unwrap_or("unknown").to_owned()),
        (Condition::Provider, site.provider.to_owned()),
        (Condition::Rails, site.rails.to_string()),
        (Condition::Nccl, site.nccl.release().map_or(String::new(), |it| it.to_string())),
        (Condition::BufferSize, buffer_size.unwrap_or(DEFAULT_BUFFER_SIZE).to_string()),
    ] {
        // A condition that has no value, as with an NCCL that hides its version, is left out.
        let _ = conditions.set(condition, &value);
    }
    if site.platform.nvlink_spans_hosts {
        // A host of an NVLink domain that has lost a NIC must still choose as the other hosts do.
        conditions.remove(Condition::Provider);
        conditions.remove(Condition::Rails);
    }
    conditions
}

/// The rules of `file`, or none if they were measured under other conditions than those `here`, or if
/// NCCL does not take Weft's tuner.
fn admit(mut file: TunerFile, here: &Conditions, site: &Site<'_>, has_tuner: bool) -> Vec<Rule> {
    let displaced = || format!("NCCL does not take Weft's tuner; see {TUNER_PLUGIN}");
    let Some(why) = file.conditions.difference(here).or_else(|| (!has_tuner).then(displaced))
    else {
        if let Some(change) = file.make_safe_for(site.nccl) {
            report::inform(&format!("WEFT_TUNER_FILE: {change}"));
        }
        return file.rules;
    };
    let path = site.settings.tuner_file.clone().unwrap_or_default();
    report::warn(&format!("WEFT_TUNER_FILE={} is passed over: {why}", path.display()));
    Vec::new()
}

/// Whether to have NCCL load no tuner at all. While it has any tuner, NCCL ignores an
/// `NCCL_CTA_POLICY` that saves CTAs.
fn steps_aside(site: &Site<'_>, rules: &[Rule]) -> bool {
    let asks =
        |policy: &String| integer(policy) & 1 == 1 || policy.to_lowercase().contains("efficiency");
    // `NCCL_ALGO` and `NCCL_PROTO` turn that policy off too. Weft sets `NCCL_PROTO` where the order
    // of writes rules out a protocol.
    let is_moot = site.order != Order::Lines
        || ["NCCL_ALGO", "NCCL_PROTO"].into_iter().any(|it| user_value(it).is_some());
    let needs_the_tuner = PAT_AVERAGES.affects(site.nccl)
        && !site.settings.disable_guard.contains(&PAT_AVERAGES.name)
        && user_value("NCCL_PAT_ENABLE").is_some_and(|it| integer(&it) != 0);
    let Some(policy) = user_value("NCCL_CTA_POLICY").filter(|it| asks(it) && !is_moot) else {
        return false;
    };
    let obstacle = match site.nccl.release() {
        _ if !rules.is_empty() => "WEFT_TUNER_FILE needs one".to_owned(),
        _ if needs_the_tuner => {
            "only that keeps reduce-scatter off PAT while NCCL_PAT_ENABLE is set".to_owned()
        }
        _ if user_value(TUNER_PLUGIN).is_some() => format!("{TUNER_PLUGIN} is set"),
        Some(release) if release.minor < FIRST_WITHOUT_TUNER => {
            format!("NCCL {release} cannot be told to load none")
        }
        _ => return true,
    };
    report::warn(&format!(
        "NCCL ignores NCCL_CTA_POLICY={policy} while it has a tuner, and {obstacle}"
    ));
    false
}

fn guard(nccl: Nccl, settings: &Settings, is_on_efa: bool, has_wefts_tuner: bool) -> Guard {
    let plugin = nccl::own_path();
    let guard = Guard::new(&Circumstances {
        nccl,
        disabled: &settings.disable_guard,
        is_on_efa,
        has_wefts_tuner,
        has_other_gin: &|| !nccl::comes_here_for("gin", None, nccl),
        plugin: plugin.as_ref().and_then(|path| path.to_str()),
        user: &user_value,
    });
    for (fault, standing) in &guard.standings {
        let say = match standing {
            Standing::Guarded(_) | Standing::Disabled => report::inform,
            Standing::Open { .. } if fault.is_grave => report::alarm,
            Standing::Open { .. } => report::warn,
        };
        say(&standing.describe(fault, nccl));
    }
    guard
}
