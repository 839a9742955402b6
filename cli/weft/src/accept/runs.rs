//! The runs of an acceptance test: their command lines, and how one is carried out.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, geteuid, kill_process, set_parent_process_death_signal};

use super::hosts::Hosts;
use super::inherited::Inherited;
use super::options::{Options, Part};
use super::trials::{self, Trial};
use crate::child::wait_for;
use crate::selection::{NET, NET_NAME, NET_PLUGIN, REF_COUNT};

const COLLECTIVES: [&str; 4] = ["all_reduce", "all_gather", "reduce_scatter", "alltoall"];
/// How long a launcher has to end its ranks.
const TIME_TO_END: Duration = Duration::from_secs(20);
/// The arguments that keep Open MPI on loopback in a rehearsal.
const LOCAL_MPI: &str = "--oversubscribe --mca pml ob1 --mca btl self,tcp \
    --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo";

/// What all runs have in common.
pub struct Setup<'a> {
    pub options: &'a Options,
    pub hosts: Hosts,
    pub plugin: PathBuf,
    pub launcher: PathBuf,
    inherited: Inherited,
}

pub struct Run<'a> {
    pub setup: &'a Setup<'a>,
    pub work: Work,
}

pub enum Work {
    /// A program of nccl-tests. It runs over all ranks, or, if it is split, in groups that have one
    /// rank from each host.
    Sweep {
        collective: &'static str,
        program: PathBuf,
        is_split: bool,
    },
    Trial(Trial),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Plugin {
    Weft,
    Baseline,
}

/// The outcome of a launch that has ended within its time limit.
pub struct Ended {
    pub status: ExitStatus,
    pub stdout: PathBuf,
    pub stderr: PathBuf,
}

impl<'a> Setup<'a> {
    pub fn new(options: &'a Options, hosts: Hosts, plugin: PathBuf) -> Result<Self> {
        let usual = if env::var_os("SLURM_JOB_ID").is_some() { "srun" } else { "mpirun" };
        let launcher = options.launcher.clone().unwrap_or_else(|| usual.into());
        let setup = Self { options, hosts, plugin, launcher, inherited: Inherited::read() };
        ensure!(!(options.one_gpu && setup.uses_srun()), "--one-gpu needs --launcher mpirun");
        Ok(setup)
    }

    fn uses_srun(&self) -> bool {
        self.launcher.file_name().is_some_and(|name| name.as_bytes().starts_with(b"srun"))
    }

    pub fn runs(&self) -> Result<Vec<Run<'_>>> {
        let mut works = Vec::new();
        if self.options.only.contains(&Part::Collectives) {
            let folder = self.options.nccl_tests.as_ref();
            let folder =
                folder.context("give --nccl-tests, or leave the collectives out by --only")?;
            let folder =
                Some(folder.join("build")).filter(|it| it.is_dir()).unwrap_or(folder.clone());
            let splits = if self.hosts.ranks_per_host > 1 { &[false, true][..] } else { &[false] };
            for collective in COLLECTIVES {
                let program = folder.join(format!("{collective}_perf"));
                let sweep =
                    |&is_split| Work::Sweep { collective, program: program.clone(), is_split };
                works.extend(splits.iter().map(sweep));
            }
        }
        let trials = [
            (Part::Communicators, Trial::Communicators { count: self.options.communicators }),
            (Part::Abort, Trial::Abort),
            (Part::Soak, Trial::Soak { seconds: self.options.soak }),
        ];
        let chosen = trials.into_iter().filter(|(part, _)| self.options.only.contains(part));
        works.extend(chosen.map(|(_, trial)| Work::Trial(trial)));
        Ok(works.into_iter().map(|work| Run { setup: self, work }).collect())
    }
}

impl Run<'_> {
    pub fn name(&self) -> String {
        match &self.work {
            Work::Sweep { collective, is_split: true, .. } => format!("{collective}-split"),
            Work::Sweep { collective, .. } => (*collective).into(),
            Work::Trial(trial) => trial.name().into(),
        }
    }

    fn variables(&self, plugin: Plugin) -> BTreeMap<String, OsString> {
        let Setup { options, hosts, inherited, plugin: weft, .. } = self.setup;
        let mut variables = inherited.forwarded();
        let mut set = |name: &str, value: &dyn AsRef<OsStr>| {
            variables.insert(name.into(), value.as_ref().into());
        };
        set("NCCL_DEBUG", &"INFO");
        set("NCCL_DEBUG_SUBSYS", &"INIT,NET");
        // On stdout, log lines would land in the middle of the rows of results.
        set("NCCL_DEBUG_FILE", &"/dev/stderr");
        // Otherwise the hosts of one NVLink domain would not use the network.
        set("NCCL_MNNVL_ENABLE", &"0");
        // A companion is replaced and not unset, since one of NCCL's files may set it too.
        match (plugin, &options.baseline) {
            (Plugin::Baseline, Some(baseline)) => {
                let wefts = inherited.companions().filter(|name| inherited.names_weft(name, weft));
                wefts.chain([NET_PLUGIN]).for_each(|name| set(name, baseline));
            }
            _ => {
                inherited.companions().chain([NET_PLUGIN]).for_each(|name| set(name, weft));
                set(NET, &NET_NAME);
                set("WEFT_STRICT", &"1");
            }
        }
        match self.work {
            Work::Sweep { is_split: true, .. } => {
                set("NCCL_TESTS_SPLIT_MASK", &format!("{:#x}", hosts.ranks_per_host - 1));
            }
            Work::Sweep { .. } => {}
            Work::Trial(_) => {
                set(REF_COUNT, &"1");
                // mpirun would pass MASTER_PORT only to the ranks on this host, and the other ranks
                // would then dial another port.
                env::var_os("MASTER_PORT").iter().for_each(|port| set("MASTER_PORT", port));
                // srun orders the hosts as it likes, and tells the ranks which one is first.
                if !self.setup.uses_srun() {
                    set("MASTER_ADDR", &hosts.names[0].rsplit('@').next().unwrap_or_default());
                }
            }
        }
        if options.one_gpu {
            set("NCCL_TESTS_DEVICE", &"0");
            set("NCCL_SOCKET_IFNAME", &"lo");
            set("FI_TCP_IFACE", &"lo");
        }
        options.env.iter().for_each(|(name, value)| set(name, value));
        variables
    }

    /// The command line that each rank runs.
    fn program(&self) -> Result<Vec<OsString>> {
        let Options { min_bytes, max_bytes, iters, warmup_iters, libnccl, .. } = self.setup.options;
        let mut line: Vec<OsString> = Vec::new();
        match &self.work {
            Work::Sweep { program, .. } => {
                line.push(program.into());
                line.extend(words(&format!("-b {min_bytes} -e {max_bytes} -f 2 -g 1 -c 1")));
                line.extend(words(&format!("-n {iters} -w {warmup_iters}")));
            }
            Work::Trial(trial) => {
                line.push(env::current_exe()?.into());
                line.extend(words(&format!("{} --max-bytes {max_bytes}", trials::COMMAND)));
                line.extend(libnccl.iter().flat_map(|path| ["--libnccl".into(), path.into()]));
                line.extend(words(&trial.arguments()));
            }
        }
        Ok(line)
    }

    pub fn command(&self, plugin: Plugin) -> Result<Vec<OsString>> {
        let Setup { options, hosts: Hosts { names, ranks_per_host }, launcher, .. } = self.setup;
        let assignment =
            |(name, value): (String, OsString)| [name.into(), value].join("=".as_ref());
        let variables = self.variables(plugin).into_iter().map(assignment);
        let env: Vec<_> = words("env").chain(variables).collect();
        let (program, ranks) = (self.program()?, names.len() * *ranks_per_host as usize);

        let mut line = vec![launcher.into()];
        let mut add = |text: &str| line.extend(words(text));
        if self.setup.uses_srun() {
            add(&format!("--nodes={} --nodelist={}", names.len(), names.join(",")));
            add(&format!("--ntasks={ranks} --ntasks-per-node={ranks_per_host}"));
            add("--distribution=block --cpu-bind=none --kill-on-bad-exit=1");
            add(if env::var_os("SLURM_MPI_TYPE").is_none() { "--mpi=pmix" } else { "" });
            return Ok([line, options.launcher_arg.clone(), env, program].concat());
        }
        add(if geteuid().is_root() { "--allow-run-as-root" } else { "" });
        add("--bind-to none --map-by slot");
        line.extend(options.launcher_arg.iter().cloned());
        if !options.one_gpu {
            let slots: Vec<_> =
                names.iter().map(|name| format!("{name}:{ranks_per_host}")).collect();
            line.extend(words(&format!("--host {} -np {ranks}", slots.join(","))));
            return Ok([line, env, program].concat());
        }
        line.extend(words(LOCAL_MPI));
        for rank in 0..ranks {
            line.extend(words(if rank == 0 { "-np 1" } else { ": -np 1" }).chain(env.clone()));
            line.extend(words(&format!("NCCL_HOSTID=rank{rank}")).chain(program.clone()));
        }
        Ok(line)
    }

    /// Launches the run, and leaves its command and output in files whose names start with `stem`.
    pub fn launch(&self, plugin: Plugin, stem: &Path) -> Result<Ended> {
        let line = self.command(plugin)?;
        let [record, stdout, stderr] = ["command", "out", "err"].map(|it| stem.with_extension(it));
        fs::write(&record, shell_line(&line)?)
            .with_context(|| format!("cannot write {}", record.display()))?;
        let mut command = Command::new(&line[0]);
        command.args(&line[1..]).stdin(Stdio::null());
        command.stdout(File::create(&stdout)?).stderr(File::create(&stderr)?);
        self.setup.inherited.dropped().into_iter().for_each(|name| _ = command.env_remove(name));
        // If this process is killed, the launcher gets SIGTERM, and then ends its ranks.
        let end_with_us =
            || set_parent_process_death_signal(Some(Signal::TERM)).map_err(io::Error::from);
        // SAFETY: the closure makes one system call, takes no lock and allocates nothing.
        let mut launcher = unsafe { command.pre_exec(end_with_us) }.spawn()?;

        let soak = if let Work::Trial(Trial::Soak { seconds }) = self.work { seconds } else { 0 };
        let seconds = u64::from(self.setup.options.timeout) + u64::from(soak);
        let status = wait_for(&mut launcher, Duration::from_secs(seconds))?;
        if status.is_none() {
            kill_process(Pid::from_child(&launcher), Signal::TERM)?;
            wait_for(&mut launcher, TIME_TO_END)?;
            launcher.kill()?;
        }
        let hung = || format!("still running after {seconds} s; see {}", stderr.display());
        Ok(Ended { status: status.with_context(hung)?, stdout, stderr })
    }
}

/// Splits `text` at spaces. Use it only for fixed text, and for host names that have been checked.
fn words(text: &str) -> impl Iterator<Item = OsString> {
    text.split_whitespace().map(Into::into)
}

/// Quotes `command` as one line for a POSIX shell.
pub fn shell_line(command: &[OsString]) -> Result<Vec<u8>> {
    let quote = |word: &OsString| {
        // Words of these characters need no quotes, and are easier to read without them.
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"_@%+=:,./-".contains(byte);
        match word.as_bytes() {
            plain if !plain.is_empty() && plain.iter().all(is_plain) => Ok(plain.to_vec()),
            other => shlex::bytes::try_quote(other).map(Into::into),
        }
    };
    let words = command.iter().map(quote).collect::<Result<Vec<_>, _>>()?;
    Ok([words.join(&b' '), b"\n".into()].concat())
}
