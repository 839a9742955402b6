//! The start of `weft tune`, before NCCL has a communicator. The ranks meet, and learn whether all
//! are ready and which share a host.

use std::env;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use weft_tuner::Release;

use super::data::MAX_RANKS;
use super::options::Options;
use super::plan::Plan;
use super::plugin::Trials;
use crate::cluster::{Cluster, Loss, Place};
use crate::cuda::{self, Gpu};
use crate::locate;
use crate::nccl_check::nccl::{self, Nccl, UniqueId};
use crate::selection::{Environment, NET, NET_NAME, NET_PLUGIN};
use crate::text::{excerpt, printable};

/// The oldest NCCL that can be tuned. Earlier releases do not show a tuner which algorithms they
/// can run.
const OLDEST: Release = Release::new(22, 0);

/// What a rank tells rank 0.
#[derive(Serialize, Deserialize)]
struct Ready {
    /// The name by which NCCL tells this rank's host from the others.
    host: String,
    /// What must be the same on all ranks, in words.
    terms: String,
}

/// What rank 0 answers.
#[derive(Serialize, Deserialize)]
struct Roster {
    id: Vec<u8>,
    /// For each rank, its place among those of its host.
    local_ranks: Vec<usize>,
    to_verify: Option<String>,
}

/// A rank that is ready to join the others.
pub struct Start {
    pub rank: usize,
    pub local_ranks: Vec<usize>,
    pub id: UniqueId,
    /// The text of the file that `--verify` names.
    pub to_verify: Option<String>,
    pub nccl: Nccl,
    pub version: String,
    pub gpu: Gpu,
    pub trials: Trials,
}

impl Start {
    /// Only rank 0 calls `prepare`. If any rank is not ready, all fail with its reason.
    pub fn meet(
        options: &Options,
        plan: &Plan,
        prepare: impl FnOnce() -> Result<Option<String>>,
    ) -> Result<Self> {
        let place = Place::find(&options.cluster)?;
        ensure!(
            place.size > 1,
            "one rank has nothing to tune: start `weft tune` on every GPU, by srun, mpirun or torchrun --no-python"
        );
        ensure!(place.size <= MAX_RANKS, "its sums are exact only for up to {MAX_RANKS} ranks");
        // This sets variables, so it must come before the meeting, which starts threads.
        let opened = select_plugin(options).and_then(|trials| Ok((trials, open(options, &place)?)));
        let host = env::var("NCCL_HOSTID").unwrap_or_else(|_| place.host.clone());
        let ready = match &opened {
            Ok((_, (_, version, _))) => {
                Ok(Ready { host, terms: format!("NCCL {version} and {plan}") })
            }
            Err(error) => Err(format!("{error:#}")),
        };

        let (rank, patience) = (place.rank, Duration::from_secs(options.timeout.into()));
        let mut cluster = Cluster::meet(place, &options.cluster, "tune", patience)?;
        let roster = cluster.gather(ready)?.map(|answers| {
            let local_ranks = local_ranks(&cluster, answers)?;
            let (_, (nccl, ..)) = opened.as_ref().map_err(|error| anyhow!("{error:#}"))?;
            Ok(Roster { to_verify: prepare()?, id: nccl.unique_id()?.0.to_vec(), local_ranks })
        });
        let roster = roster.map(|it: Result<_>| it.map_err(|error| format!("{error:#}")));
        let Roster { id, local_ranks, to_verify } =
            cluster.broadcast(roster)?.map_err(|why| anyhow!(why))?;
        let id = UniqueId(id.try_into().ok().context("rank 0 sent no id of NCCL's")?);
        let (trials, (nccl, version, gpu)) = opened?;
        Ok(Self { rank, local_ranks, id, to_verify, nccl, version, gpu, trials })
    }
}

/// Leads NCCL to the plugin and to its tuner, with no rules but those on trial.
fn select_plugin(options: &Options) -> Result<Trials> {
    let plugin = locate::plugin(options.plugin.as_deref())?;
    let environment = Environment::read(Release::NEWEST);
    let net = environment.filled(NET).unwrap_or(NET_NAME.as_ref());
    ensure!(
        crate::selection::names_weft(net),
        "{} leads away from Weft; unset it",
        environment.describe(NET)
    );
    for (name, value) in [
        (NET, net),
        (NET_PLUGIN, plugin.as_os_str()),
        ("NCCL_TUNER_PLUGIN", plugin.as_os_str()),
        ("WEFT_TUNER_FILE", "none".as_ref()),
    ] {
        // SAFETY: this process has one thread so far.
        unsafe { env::set_var(name, value) };
    }
    Trials::load(&plugin)
}

fn open(options: &Options, place: &Place) -> Result<(Nccl, String, Gpu)> {
    let (path, version) = options.nccl.as_deref().map_or_else(nccl::find, nccl::named)?;
    let is_new_enough = version.parse::<Release>().is_ok_and(|release| release >= OLDEST);
    ensure!(
        is_new_enough,
        "{} is NCCL {version}, and tuning needs {OLDEST} or later",
        path.display()
    );
    // A launcher may show each rank only its own GPU.
    let gpu = Gpu::open(place.local_rank % cuda::count_gpus()?)?;
    Ok((Nccl::load(&path)?, version, gpu))
}

/// Fails for the first rank that is missing, is not ready, or would run another search.
fn local_ranks(
    cluster: &Cluster,
    answers: Vec<Result<Result<Ready, String>, Loss>>,
) -> Result<Vec<usize>> {
    let (mut counts, mut first_terms) = (std::collections::BTreeMap::new(), None);
    let mut local_ranks = Vec::new();
    for (rank, answer) in answers.into_iter().enumerate() {
        let host = cluster.host(rank).map(|host| format!(" on {}", printable(host)));
        let who = format!("rank {rank}{}", host.unwrap_or_default());
        let Ready { host, terms } = match answer {
            Ok(Ok(ready)) => ready,
            Ok(Err(why)) => bail!("{who}: {}", excerpt(&why)),
            Err(loss) => bail!("{who} {loss}"),
        };
        let first = first_terms.get_or_insert_with(|| terms.clone());
        ensure!(terms == *first, "{who} has {}, and rank 0 has {first}", excerpt(&terms));
        let count = counts.entry(host).or_insert(0);
        local_ranks.push(*count);
        *count += 1;
    }
    Ok(local_ranks)
}
