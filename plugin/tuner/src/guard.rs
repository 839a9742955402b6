//! What one process does about the faults of its NCCL.

use crate::faults::{
    self, FORGETS_GIN, FORGETS_PLUGIN, Fault, NVLS_OVER_EFA, PAT_AVERAGES, PROFILER_CRASH,
};
use crate::names::Collective;
use crate::protocols::{allows, integer};
use crate::release::Nccl;

/// Everything that the remedies depend on.
pub struct Circumstances<'a> {
    #[allow(missing_docs)]
    pub nccl: Nccl,
    /// The names of the faults that the user wants left alone.
    pub disabled: &'a [&'a str],
    /// Whether traffic goes over EFA.
    pub is_on_efa: bool,
    /// Whether NCCL takes Weft's tuner, and not another or none.
    pub has_wefts_tuner: bool,
    /// Tells whether NCCL finds a `libnccl-gin.so`, which naming Weft would displace.
    pub has_other_gin: &'a dyn Fn() -> bool,
    /// A name by which NCCL can open the plugin's library.
    pub plugin: Option<&'a str>,
    /// Gives the value of a variable if the user set it.
    pub user: &'a dyn Fn(&str) -> Option<String>,
}

/// Whether the process is protected from one fault.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    /// The fault cannot occur. The text says why.
    Guarded(String),
    /// `WEFT_DISABLE_GUARD` names the fault, so Weft leaves it alone.
    Disabled,
    /// The fault can occur.
    Open {
        /// Why Weft cannot prevent the fault.
        cause: String,
        /// What the user can do.
        fix: String,
    },
}

/// The remedies for one process.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Guard {
    /// Variables to publish. The user has set none of them.
    pub nccl_defaults: Vec<(&'static str, String)>,
    /// Whether the tuner keeps reduce-scatter off PAT.
    pub strikes_pat: bool,
    /// Whether NCCL's profiler must be told of no event.
    pub silences_profiler: bool,
    /// Whether the plugin must answer to `libnccl-net.so` once the last communicator has gone.
    pub takes_default_name: bool,
    /// Each fault that this NCCL has.
    pub standings: Vec<(&'static Fault, Standing)>,
}

impl Guard {
    #[allow(missing_docs)]
    pub fn new(circumstances: &Circumstances<'_>) -> Self {
        let mut guard = Self::default();
        let applies = |fault: &&Fault| {
            fault.affects(circumstances.nccl)
                && match fault.name {
                    name if name == NVLS_OVER_EFA.name => circumstances.is_on_efa,
                    name if name == FORGETS_GIN.name => !(circumstances.has_other_gin)(),
                    _ => true,
                }
        };
        for fault in faults::ALL.into_iter().filter(applies) {
            let standing = match circumstances.disabled.contains(&fault.name) {
                true => Standing::Disabled,
                false => guard.remedy(fault, circumstances),
            };
            guard.standings.push((fault, standing));
        }
        guard
    }

    fn remedy(&mut self, fault: &Fault, circumstances: &Circumstances<'_>) -> Standing {
        let guarded = |how: &str| Standing::Guarded(how.to_owned());
        if *fault == PROFILER_CRASH {
            self.silences_profiler = true;
            return guarded("Weft reports no events");
        }
        if *fault == FORGETS_PLUGIN {
            let mut variables = fault.variables(None).into_iter().flatten();
            let is_set = |(name, _)| (circumstances.user)(name).is_some_and(|it| integer(&it) > 0);
            self.takes_default_name = !variables.all(is_set);
            return guarded(match self.takes_default_name {
                true => "Weft then answers to libnccl-net.so",
                false => "NCCL_NET_PLUGIN_REF_COUNT keeps it loaded",
            });
        }
        if *fault == PAT_AVERAGES {
            // This is set even if the variable is published too, since NCCL may load Weft's tuner
            // when it was not expected to.
            self.strikes_pat = true;
            if circumstances.has_wefts_tuner {
                return Standing::by_tuner();
            }
            let user = circumstances.user;
            let is_off =
                user("NCCL_PAT_ENABLE").is_some_and(|it| !it.is_empty() && integer(&it) == 0);
            if let Some(lists) = user("NCCL_ALGO").filter(|it| needs_pat(it) && !is_off) {
                return Standing::Open {
                    cause: format!("NCCL_ALGO={lists} needs PAT"),
                    fix: "allow Ring for all-gather and reduce-scatter".to_owned(),
                };
            }
        }
        self.publish(fault, circumstances)
    }

    fn publish(&mut self, fault: &Fault, circumstances: &Circumstances<'_>) -> Standing {
        let Some(variables) = fault.variables(circumstances.plugin) else {
            let cause = "the plugin's path cannot be put in a variable".to_owned();
            let fix = "move the plugin to a short path that has no space, `,` or `$`".to_owned();
            return Standing::Open { cause, fix };
        };
        let mut settings = Vec::new();
        for (name, ours) in variables {
            let value = (circumstances.user)(name);
            // The user's value undoes the remedy if it is zero where ours is not, or the reverse.
            // The variable that names a library is the exception: the user's library serves as well
            // as ours.
            let undoes = |theirs: &&String| {
                Some(ours) != circumstances.plugin && (integer(theirs) == 0) != (integer(ours) == 0)
            };
            if let Some(theirs) = value.as_ref().filter(undoes) {
                return Standing::Open {
                    cause: format!("{name}={theirs} is set"),
                    fix: format!("unset {name}"),
                };
            }
            settings.push(format!("{name}={}", value.as_deref().unwrap_or(ours)));
            self.nccl_defaults.extend(value.is_none().then(|| (name, ours.to_owned())));
        }
        Standing::Guarded(format!("{} avoids that", settings.join(" with ")))
    }
}

/// Whether turning PAT off would leave a collective no algorithm under `NCCL_ALGO=lists`. Between
/// nodes, all-gather and reduce-scatter have only Ring beside it, since the others need CollNet.
fn needs_pat(lists: &str) -> bool {
    [Collective::AllGather, Collective::ReduceScatter]
        .into_iter()
        .any(|it| allows(lists, it, "PAT") && !allows(lists, it, "Ring"))
}

impl Standing {
    /// The standing of [`PAT_AVERAGES`] when NCCL uses Weft's tuner.
    pub fn by_tuner() -> Self {
        Self::Guarded("Weft's tuner keeps reduce-scatter off PAT".to_owned())
    }

    /// One line for a log.
    pub fn describe(&self, fault: &Fault, nccl: Nccl) -> String {
        let (effect, switch) = (fault.effect, format!("WEFT_DISABLE_GUARD={}", fault.name));
        match self {
            Self::Guarded(how) => format!("{nccl} {effect}; {how} ({switch} overrides)"),
            Self::Disabled => format!("{nccl} {effect}, and {switch} allows that"),
            Self::Open { cause, fix } => {
                format!("{nccl} {effect}, and Weft cannot prevent that, since {cause}; {fix}")
            }
        }
    }
}
