//! The `EFA_SIM_*` variables of one process, and the hardware that they describe.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use libfabric_sys::fi_version;
use weft_profiles::{Nic, Profile};

use crate::counts::Resource;
use crate::error::{fatal, say};
use crate::fault::{self, Fault};
use crate::nic::{MAX_HOSTS, NicId};

/// The most queue pairs that a NIC can be given, and what it has by default.
pub const MAX_QPS: usize = 256;

/// When a write's payload may land a second time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Replay {
    /// Each byte lands once.
    Never,
    /// Until the first completion of the write, on either side.
    Early,
    /// Until the sender's completion, even if the target has had its own.
    Late,
}

/// The settings of one process.
pub struct Config {
    /// The machine.
    pub profile: &'static Profile,
    /// The NICs that this process sees.
    pub nics: Vec<(NicId, Nic)>,
    /// The folder that stands for the network.
    pub dir: PathBuf,
    /// The host that this process is on.
    pub host: usize,
    /// The seed of every random choice.
    pub seed: u64,
    /// Whether nothing is delayed, shuffled, replayed or hidden.
    pub fast: bool,
    /// The usual limit of a random delay.
    pub jitter: Duration,
    /// The fixed delay of each packet.
    pub wire_delay: Duration,
    /// How long a NIC retries before it gives up on a peer.
    pub timeout: Duration,
    /// How long an unflushed write to GPU memory stays hidden.
    pub hide: Duration,
    /// Whether a write with data can land without a posted receive.
    pub unsolicited: bool,
    /// How many operations a transmit queue holds.
    pub tx_depth: usize,
    /// How many receives can be posted on one queue pair.
    pub rx_depth: usize,
    /// Whether aligned 128-byte blocks land in order.
    pub whole_blocks: bool,
    /// When a write's payload may land again.
    pub replay: Replay,
    /// The largest completion queue, in entries.
    pub max_cq_entries: usize,
    /// How many bytes of host memory the process may have registered.
    pub max_locked_bytes: u64,
    /// The libfabric release whose provider the simulator plays.
    version: u32,
    /// Whether the simulator plays a libfabric that was built with CUDA.
    pub cuda: bool,
    /// The simulator refuses one post in this many, though there is room. With 0 it refuses none.
    pub eagain: u32,
    /// The simulator's rules that may be broken.
    pub tolerated: Vec<usize>,
    pub(crate) faults: Vec<Fault>,
    max_qps: usize,
    max_pds: usize,
    max_ahs: usize,
    max_counters: usize,
}

/// The `EFA_SIM_*` variables that a process has set, keyed by their names without the prefix.
pub type Variables = BTreeMap<String, String>;

/// The variables of this process.
pub fn variables() -> Variables {
    let ours = std::env::vars_os().filter_map(|(name, value)| {
        let name = name.to_str()?.strip_prefix("EFA_SIM_")?.to_owned();
        Some((name, value.to_string_lossy().into_owned()))
    });
    ours.collect()
}

impl Config {
    /// The settings of this process. A bad value aborts the process.
    pub fn from_environment() -> Self {
        let mut unread = variables();
        let config = Self::take_from(&mut unread).unwrap_or_else(|why| fatal(why));
        // These two variables are read by the scripts.
        for name in unread.keys().filter(|name| !["PREBUILT", "REAL_GPU"].contains(&name.as_str()))
        {
            say(format_args!("EFA_SIM_{name} means nothing to the simulator"));
        }
        config
    }

    /// Reads the settings, and leaves in `variables` those that are not settings.
    pub fn take_from(variables: &mut Variables) -> Result<Self, String> {
        let mut vars = Reader(variables);
        let names = Profile::ALL.iter().map(|profile| profile.name).collect::<Vec<_>>().join(", ");
        let profile = vars.get("PROFILE", &names, Profile::named)?;
        let profile = profile.ok_or_else(|| format!("set EFA_SIM_PROFILE: {names}"))?;
        let dir = vars.get("DIR", "a folder", |text| Some(PathBuf::from(text)))?;
        let host = vars.number("HOST", 0..=MAX_HOSTS as u64 - 1, 0)? as usize;
        let shown = vars.get("NICS", "a list such as 0-3,8, or none", parse_list)?;
        let nics = profile.nics().into_iter().enumerate();
        let nics = nics.filter(|(index, _)| shown.as_ref().is_none_or(|list| list.contains(index)));
        let fast = vars.switch("FAST", false)?;
        let scrambled = |default: u64| if fast { 0 } else { default };
        let replay = if profile.name == "p5en" { Replay::Early } else { Replay::Never };
        let hide_ms = scrambled(if profile.needs_flush { 250 } else { 0 });
        let counters = if profile.generation >= 3 { 512 } else { 0 };
        let script = vars.0.remove("FAULTS").unwrap_or_default();
        Ok(Self {
            profile,
            nics: nics.map(|(index, nic)| (NicId::new(host, index), nic)).collect(),
            dir: dir.ok_or("set EFA_SIM_DIR to a folder")?,
            host,
            seed: vars.number("SEED", 0..=u64::MAX, 1)?,
            fast,
            jitter: Duration::from_micros(scrambled(vars.number("JITTER_US", 0..=1 << 24, 40)?)),
            wire_delay: Duration::from_micros(vars.number("WIRE_US", 0..=1 << 30, 0)?),
            timeout: Duration::from_millis(vars.number("TIMEOUT_MS", 1..=1 << 30, 200)?),
            hide: Duration::from_millis(vars.number("HIDE_MS", 0..=1 << 30, hide_ms)?),
            unsolicited: vars.switch("UNSOLICITED", true)?,
            tx_depth: vars.number("TX_DEPTH", 1..=4096, 4096)? as usize,
            rx_depth: vars.number("RX_DEPTH", 1..=8192, 8192)? as usize,
            whole_blocks: vars.switch("IN_ORDER", profile.generation >= 2)?,
            replay: vars.get("REPLAY", "never, early or late", parse_replay)?.unwrap_or(replay),
            max_qps: vars.number("MAX_QPS", 1..=MAX_QPS as u64, MAX_QPS as u64)? as usize,
            max_pds: vars.number("MAX_PDS", 1..=1 << 16, 256)? as usize,
            max_ahs: vars.number("MAX_AHS", 1..=0xffff, 1024)? as usize,
            max_counters: vars.number("MAX_COUNTERS", 0..=1 << 16, counters)? as usize,
            max_cq_entries: vars.number("MAX_CQ_ENTRIES", 1..=1 << 20, 32_768)? as usize,
            max_locked_bytes: vars.number("MAX_LOCKED_KIB", 0..=1 << 40, 1 << 40)? << 10,
            version: vars.get("LIBFABRIC", "a release such as 1.22", parse_version)?.unwrap_or(!0),
            cuda: vars.switch("CUDA", true)?,
            eagain: vars.number("EAGAIN", 0..=1 << 30, 0)? as u32,
            tolerated: vars.get("TOLERATE", "a list of rules", parse_list)?.unwrap_or_default(),
            faults: fault::parse(&script).map_err(|why| format!("EFA_SIM_FAULTS: {why}"))?,
        })
    }

    /// How many objects of a kind each NIC has, for all the processes of its host.
    pub fn limit(&self, resource: Resource) -> usize {
        match resource {
            Resource::Qp => self.max_qps,
            Resource::Cq => 512,
            Resource::Mr => 262_144,
            Resource::Pd => self.max_pds,
            Resource::Ah => self.max_ahs,
            Resource::Counter => self.max_counters,
        }
    }

    /// Whether the libfabric that the simulator plays is this release or a later one.
    pub fn since(&self, major: u16, minor: u16) -> bool {
        self.version >= fi_version(major, minor)
    }

    /// Whether the NIC has RDMA read.
    pub fn nic_reads(&self) -> bool {
        self.profile.generation >= 2 || self.profile.gpudirect
    }

    /// Whether the NIC has RDMA write.
    pub fn nic_writes(&self) -> bool {
        self.profile.generation >= 2
    }

    /// Whether the NIC has counters and wide work requests, which GPU-driven GIN needs.
    pub fn nic_counts(&self) -> bool {
        self.max_counters > 0
    }

    /// Whether the NIC says that 128-byte blocks land in order and exactly once.
    pub fn promises_order(&self) -> bool {
        self.whole_blocks && self.replay == Replay::Never
    }
}

/// Takes each variable out as it is read.
struct Reader<'a>(&'a mut Variables);

impl Reader<'_> {
    fn get<T>(
        &mut self,
        name: &str,
        allowed: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let Some(text) = self.0.remove(name).filter(|text| !text.is_empty()) else {
            return Ok(None);
        };
        parse(&text)
            .map(Some)
            .ok_or_else(|| format!("EFA_SIM_{name} is '{text}'; expected {allowed}"))
    }

    fn number(&mut self, name: &str, range: RangeInclusive<u64>, or: u64) -> Result<u64, String> {
        let allowed = format!("{} to {}", range.start(), range.end());
        let parse = |text: &str| text.parse().ok().filter(|number| range.contains(number));
        Ok(self.get(name, &allowed, parse)?.unwrap_or(or))
    }

    fn switch(&mut self, name: &str, or: bool) -> Result<bool, String> {
        Ok(self.get(name, "0 or 1", parse_switch)?.unwrap_or(or))
    }
}

/// Reads a boolean as libfabric does.
pub fn parse_switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "on" | "true" | "yes" => Some(true),
        "0" | "off" | "false" | "no" => Some(false),
        _ => None,
    }
}

fn parse_list(text: &str) -> Option<Vec<usize>> {
    let mut list = Vec::new();
    for item in text.split(',').filter(|&item| item != "none") {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        list.extend((first.parse::<u8>().ok()?..=last.parse().ok()?).map(usize::from));
    }
    Some(list)
}

fn parse_version(text: &str) -> Option<u32> {
    let (major, minor) = text.split_once('.')?;
    Some(fi_version(major.parse().ok()?, minor.parse().ok()?))
}

fn parse_replay(text: &str) -> Option<Replay> {
    match text {
        "never" => Some(Replay::Never),
        "early" => Some(Replay::Early),
        "late" => Some(Replay::Late),
        _ => None,
    }
}
