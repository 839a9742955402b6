//! Finds the ranks on this host that have not called Weft, such as one that never came to the first
//! collective.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, iter, thread};

use weft_status::Launch;

use super::local::{self, PROCFS};
use super::survey::{Idle, Survey, Unread};

/// How long the search may take. Reading a process's variables waits for the lock on its memory
/// map, which a hung driver may hold for ever.
const PATIENCE: Duration = Duration::from_secs(3);
/// How far up a process's ancestors are followed.
const GENERATIONS: usize = 64;

/// Adds those ranks to a survey of this host.
pub fn add_to(survey: &mut Survey) {
    let unread = survey.unread.iter().filter_map(|it| it.pid);
    let known: BTreeSet<u32> = survey.processes.iter().map(|it| it.pid).chain(unread).collect();
    let (sender, found) = mpsc::channel();
    thread::spawn(move || sender.send(find(&known)));
    let host = local::host_name();
    match found.recv_timeout(PATIENCE) {
        Ok(found) => {
            let idle =
                found.into_iter().map(|(launch, pid)| Idle { host: host.clone(), pid, launch });
            survey.idle.extend(idle);
        }
        Err(_) => {
            let text = format!(
                "on {host}, the search for ranks with no communicator did not end in {PATIENCE:?}; \
                 some process may be stuck in the kernel"
            );
            survey.unread.push(Unread { host: Some(host), pid: None, text });
        }
    }
}

/// Gives the process id of each rank that is not among the processes `known` to run Weft.
fn find(known: &BTreeSet<u32>) -> BTreeMap<Launch, u32> {
    let pids = local::pids(PROCFS.as_ref()).unwrap_or_default();
    let others = pids.into_iter().filter(|pid| !known.contains(pid) && *pid != std::process::id());
    let ranks: BTreeMap<_, _> = others.filter_map(|pid| Some((pid, launch_of(pid)?))).collect();

    // A launcher such as torchrun may have a rank of its own from srun, and loads NCCL as well.
    let mut launchers: BTreeSet<u32> = known.iter().flat_map(|&pid| ancestors(pid)).collect();
    for (&pid, launch) in &ranks {
        launchers.extend(ancestors(pid).filter(|it| ranks.get(it).is_some_and(|it| it != launch)));
    }
    // A data loader has the variables and the libraries of the rank that forked it.
    let is_helper = |pid, launch| {
        ancestors(pid).any(|it| known.contains(&it) || ranks.get(&it) == Some(launch))
    };
    let found = ranks.iter().filter(|&(pid, it)| !launchers.contains(pid) && !is_helper(*pid, it));
    found.map(|(&pid, launch)| (launch.clone(), pid)).collect()
}

fn read(pid: u32, name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("{PROCFS}/{pid}/{name}")).ok()?).into_owned())
}

/// Gives the place of process `pid` in its job, if it has one and has loaded NCCL or CUDA. That
/// leaves out a shell that wraps the rank.
fn launch_of(pid: u32) -> Option<Launch> {
    let variables = read(pid, "environ")?;
    let launch = Launch::read(|name| {
        let mut values = variables.split('\0').filter_map(|it| it.strip_prefix(name));
        values.find_map(|rest| rest.strip_prefix('=')).map(str::to_owned)
    });
    let maps = launch.ranks.and_then(|_| read(pid, "maps"))?;
    (maps.contains("/libnccl") || maps.contains("/libcuda.so")).then_some(launch)
}

fn ancestors(pid: u32) -> impl Iterator<Item = u32> {
    let parent = |&pid: &u32| {
        let status = read(pid, "status")?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    iter::successors(parent(&pid), parent).take(GENERATIONS)
}
