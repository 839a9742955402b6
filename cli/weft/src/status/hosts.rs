//! Brings the surveys of all hosts of a launcher to its rank 0.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::survey::Survey;
use crate::cluster::{self, Cluster, Place};

/// How far above `MASTER_PORT` the hosts meet. The job that is examined still holds that port, and
/// `weft check` may hold the next.
const PORT_OFFSET: u16 = 2;

/// Each rank calls `survey` once all have met, so that the snapshots are of about one moment. Only
/// rank 0 gets the result. A host that does not answer is in it as unread.
pub fn gather(
    options: &cluster::Options,
    patience: Duration,
    survey: impl FnOnce() -> Result<Survey>,
) -> Result<Option<Survey>> {
    let place = Place::find(options)?;
    ensure!(place.is_launched, "--all-hosts must be started by srun, mpirun or torchrun");
    let mut options = options.clone();
    if options.rendezvous.is_none() && options.rendezvous_port.is_none() {
        options.rendezvous_port = Some(place.port_beside_master(PORT_OFFSET)?);
    }
    let mut cluster = Cluster::meet(place, &options, "status", patience)?;
    cluster.broadcast(cluster.is_leader().then_some(()))?;
    let host = &cluster.place.host;
    let own = survey()
        .unwrap_or_else(|error| Survey::failed(Some(host.clone()), format!("{host}: {error:#}")));
    let Some(answers) = cluster.gather(own)? else { return Ok(None) };

    let surveys = answers.into_iter().enumerate().map(|(rank, answer)| {
        let sound = |it: Survey| it.is_sound().then_some(it).ok_or(cluster::Loss::Garbled);
        answer.and_then(sound).unwrap_or_else(|loss| {
            let host = cluster.host(rank).map(str::to_owned);
            let on = host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
            Survey::failed(host, format!("task {rank} of `weft status`{on} {loss}"))
        })
    });
    Ok(Some(Survey::merge(surveys)))
}
