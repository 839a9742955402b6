//! What the rounds have shown, and what follows from it for each NIC and each path.
//!
//! A *trial* is one attempt to move data over one link. A bad trial says only that one of its two
//! NICs is at fault, or the path between them. So a NIC is a *suspect* until it has had a good
//! trial. It is *convicted* only when it has been tested again twice, with partners that are known
//! to be good, and was bad both times.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::order::Outcome;
use super::survey::Nic;
use crate::share::Share;

const STRIKES: usize = 2;

/// One NIC of one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct End {
    pub host: usize,
    pub nic: usize,
}

/// Why a link is tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// All NICs of both hosts are tried.
    Sweep,
    /// The named end is a suspect. A bad result does not count against the other end, unless that
    /// is a suspect too.
    Retest(End),
    /// Both ends are good, and what lies between them is in doubt.
    Path,
}

#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub ends: [End; 2],
    pub purpose: Purpose,
}

impl Link {
    pub fn other(&self, end: End) -> End {
        self.ends[usize::from(self.ends[0] == end)]
    }
}

pub struct Trial {
    pub link: Link,
    pub outcome: Outcome,
}

/// How a trial went, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Grade {
    Good,
    Slow,
    Failed,
    Corrupt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Cleared,
    Suspect,
    Convicted(Grade),
}

/// A line rate, and whether the NICs carry GPU memory. Links of one kind should be equally fast.
type Kind = (u32, bool);

pub struct Record {
    pub nic: Nic,
    /// The NIC's column in the heat map. NICs in the same column are counterparts on different
    /// hosts.
    pub column: usize,
    /// Why the NIC could not be opened.
    pub refusal: Option<String>,
    pub standing: Standing,
    /// The NIC's trials, as indices into [`Evidence::trials`], oldest first.
    trials: Vec<usize>,
}

/// The bad links between two hosts for which neither NIC is to blame.
#[derive(Default)]
pub struct Path {
    /// The links that are to be tried again.
    pub in_doubt: Vec<[End; 2]>,
    /// The links that were bad again, or that have ever corrupted data.
    pub bad: Vec<([End; 2], Grade)>,
    /// The links that failed, and then worked.
    pub recovered: Vec<[End; 2]>,
}

/// The rate that the commonest kind of NIC reaches.
#[derive(Clone, Copy, Serialize)]
pub struct Typical {
    pub mbps: f64,
    pub line_rate_mbps: u32,
}

pub struct Evidence {
    /// The NICs of each host. A host that has dropped out has none.
    pub hosts: Vec<Vec<Record>>,
    /// The names that most hosts give their NICs.
    pub columns: Vec<String>,
    pub trials: Vec<Trial>,
    pub rounds: usize,
    /// The upper quartile of the rates of each kind of link. That is still the rate of a sound NIC
    /// when many are slow.
    typical_mbps: BTreeMap<Kind, f64>,
    min_share: Share,
}

impl Evidence {
    pub fn new(hosts: Vec<Vec<Nic>>, min_share: Share) -> Self {
        let columns = usual_names(&hosts);
        let records = |nics: Vec<Nic>| {
            // Names follow the PCI bus, which need not be laid out alike on all hosts.
            let by_name = nics.iter().map(|nic| columns.iter().position(|it| *it == nic.name));
            let places = by_name.collect::<Option<Vec<_>>>();
            let places = places.unwrap_or_else(|| (0..nics.len()).collect());
            let record = |(nic, column)| {
                let (standing, trials) = (Standing::Suspect, Vec::new());
                Record { nic, column, refusal: None, standing, trials }
            };
            nics.into_iter().zip(places).map(record).collect()
        };
        let hosts = hosts.into_iter().map(records).collect();
        let (trials, typical_mbps) = Default::default();
        Self { hosts, columns, trials, rounds: 0, typical_mbps, min_share }
    }

    pub fn record(&self, end: End) -> &Record {
        &self.hosts[end.host][end.nic]
    }

    pub fn ends_of(&self, host: usize) -> impl Iterator<Item = End> + use<> {
        (0..self.hosts[host].len()).map(move |nic| End { host, nic })
    }

    pub fn trials_of(&self, end: End) -> impl DoubleEndedIterator<Item = &Trial> + Clone {
        self.record(end).trials.iter().map(|&index| &self.trials[index])
    }

    /// Forgets a host that has dropped out. Its trials go too, since its failure may have spoilt
    /// them.
    pub fn withdraw(&mut self, host: usize) {
        self.hosts[host].clear();
        self.trials.retain(|trial| trial.link.ends.iter().all(|end| end.host != host));
    }

    pub fn end_round(&mut self, trials: impl IntoIterator<Item = Trial>) {
        self.rounds += 1;
        let is_present = |end: &End| !self.hosts[end.host].is_empty();
        self.trials.extend(trials.into_iter().filter(|it| it.link.ends.iter().all(is_present)));
        self.hosts.iter_mut().flatten().for_each(|record| record.trials.clear());
        let mut rates = BTreeMap::<Kind, Vec<f64>>::new();
        for (index, Trial { link, outcome }) in self.trials.iter().enumerate() {
            link.ends.iter().for_each(|end| self.hosts[end.host][end.nic].trials.push(index));
            if let (Purpose::Sweep, Outcome::Intact { mbps, .. }) = (link.purpose, outcome) {
                rates.entry(self.kind(link.ends)).or_default().push(*mbps);
            }
        }
        let upper_quartile = |(kind, mut rates): (Kind, Vec<f64>)| {
            rates.sort_by(f64::total_cmp);
            (kind, rates[rates.len() * 3 / 4])
        };
        self.typical_mbps = rates.into_iter().map(upper_quartile).collect();

        // A conviction depends on which partners are cleared, so the NICs are cleared first.
        self.judge(
            |it, end| if it.is_cleared(end) { Standing::Cleared } else { Standing::Suspect },
        );
        self.judge(|it, end| {
            it.conviction(end).map_or(it.record(end).standing, Standing::Convicted)
        });
    }

    fn judge(&mut self, judge: impl Fn(&Self, End) -> Standing) {
        let ends = (0..self.hosts.len()).flat_map(|host| self.ends_of(host));
        for (end, standing) in ends.map(|end| (end, judge(self, end))).collect::<Vec<_>>() {
            self.hosts[end.host][end.nic].standing = standing;
        }
    }

    fn kind(&self, ends: [End; 2]) -> Kind {
        let [one, other] = ends.map(|end| &self.record(end).nic);
        (one.speed_mbps.min(other.speed_mbps), one.gpu.is_some() && other.gpu.is_some())
    }

    pub fn typical_mbps(&self, ends: [End; 2]) -> Option<f64> {
        self.typical_mbps.get(&self.kind(ends)).copied()
    }

    pub fn typical(&self) -> Option<Typical> {
        let count = |kind| self.trials.iter().filter(|it| self.kind(it.link.ends) == kind).count();
        let (kind, &mbps) = self.typical_mbps.iter().max_by_key(|(kind, _)| count(**kind))?;
        Some(Typical { mbps, line_rate_mbps: kind.0 })
    }

    /// The rate below which a link is slow.
    pub fn bar_mbps(&self, ends: [End; 2]) -> f64 {
        self.typical_mbps(ends).unwrap_or(0.0) * self.min_share.0
    }

    pub fn grade(&self, trial: &Trial) -> Grade {
        match trial.outcome {
            Outcome::Intact { mbps, .. } if mbps < self.bar_mbps(trial.link.ends) => Grade::Slow,
            Outcome::Intact { .. } => Grade::Good,
            Outcome::Corrupt => Grade::Corrupt,
            Outcome::Failed(_) => Grade::Failed,
        }
    }

    /// Gives the best rate of `end`, and the typical rate of links of that kind.
    pub fn best_mbps(&self, end: End) -> Option<(f64, f64)> {
        let rates = self.trials_of(end).filter_map(|trial| match trial.outcome {
            Outcome::Intact { mbps, .. } => {
                Some((mbps, self.typical_mbps(trial.link.ends).unwrap_or(mbps)))
            }
            _ => None,
        });
        rates.max_by(|one, other| one.0.total_cmp(&other.0))
    }

    pub fn was_ever_good(&self, end: End) -> bool {
        self.trials_of(end).any(|trial| self.grade(trial) == Grade::Good)
    }

    /// Gives the trials of `end` since its last good one, newest first.
    pub fn bad_streak(&self, end: End) -> impl Iterator<Item = &Trial> {
        self.trials_of(end).rev().take_while(|trial| self.grade(trial) != Grade::Good)
    }

    /// Whether `end` counts as good. One fast trial proves that a NIC is not slow, but a later
    /// failure makes it a suspect again.
    fn is_cleared(&self, end: End) -> bool {
        let casts_doubt = |trial: &Trial| {
            let may_be_ours = match trial.link.purpose {
                Purpose::Retest(suspect) => suspect == end,
                Purpose::Sweep => self.was_ever_good(trial.link.other(end)),
                Purpose::Path => false,
            };
            self.grade(trial) > Grade::Slow && may_be_ours
        };
        self.was_ever_good(end) && !self.bad_streak(end).any(casts_doubt)
    }

    fn conviction(&self, end: End) -> Option<Grade> {
        if self.record(end).refusal.is_some() {
            return Some(Grade::Failed);
        }
        if self.corrupts_now_and_then(end) {
            return Some(Grade::Corrupt);
        }
        let is_strike = |trial: &&Trial| {
            trial.link.purpose == Purpose::Retest(end)
                && self.record(trial.link.other(end)).standing == Standing::Cleared
        };
        let strikes: Vec<_> = self.bad_streak(end).filter(is_strike).collect();
        let worst = strikes.iter().map(|trial| self.grade(trial)).max();
        worst.filter(|_| strikes.len() >= STRIKES)
    }

    /// Whether `end` has had corrupt data with two partners that have had it with no other NIC.
    /// Good trials in between do not excuse that.
    fn corrupts_now_and_then(&self, end: End) -> bool {
        let partners = |end: End| {
            let corrupt = self.trials_of(end).filter(|it| self.grade(it) == Grade::Corrupt);
            corrupt.map(|trial| trial.link.other(end)).collect::<BTreeSet<_>>()
        };
        let is_witness = |it: &End| self.was_ever_good(*it) && partners(*it).len() == 1;
        partners(end).into_iter().filter(is_witness).count() >= STRIKES
    }

    /// Gives the state of the path between each pair of hosts whose cleared NICs have met.
    pub fn paths(&self) -> BTreeMap<[usize; 2], Path> {
        let mut pairs = BTreeMap::<_, BTreeMap<_, Vec<&Trial>>>::new();
        for trial in &self.trials {
            let mut ends = trial.link.ends;
            ends.sort();
            if ends.iter().all(|&end| self.record(end).standing == Standing::Cleared) {
                let links = pairs.entry(ends.map(|end| end.host)).or_default();
                links.entry(ends).or_default().push(trial);
            }
        }
        pairs.into_iter().map(|(hosts, links)| (hosts, self.path(&links))).collect()
    }

    fn path(&self, links: &BTreeMap<[End; 2], Vec<&Trial>>) -> Path {
        let (mut path, mut slow, mut swept) = (Path::default(), Vec::new(), 0);
        for (&ends, trials) in links {
            let grades: Vec<_> = trials.iter().map(|trial| self.grade(trial)).collect();
            let repeats = trials.iter().filter(|it| it.link.purpose == Purpose::Path).count();
            let was_swept = trials[0].link.purpose == Purpose::Sweep;
            swept += usize::from(was_swept);
            match grades.iter().max() {
                Some(Grade::Corrupt | Grade::Failed) if repeats == 0 => path.in_doubt.push(ends),
                Some(Grade::Corrupt) => path.bad.push((ends, Grade::Corrupt)),
                _ if grades.last() == Some(&Grade::Failed) => path.bad.push((ends, Grade::Failed)),
                Some(Grade::Failed) => path.recovered.push(ends),
                _ if was_swept && !grades.contains(&Grade::Good) => slow.push((ends, repeats)),
                _ => {}
            }
        }
        // The NICs of two hosts share the switches between them, so a few slow links are noise.
        if 2 * slow.len() > swept {
            for (ends, repeats) in slow {
                match repeats < STRIKES {
                    true => path.in_doubt.push(ends),
                    false => path.bad.push((ends, Grade::Slow)),
                }
            }
        }
        path
    }

    /// Gives the groups of hosts between which data has passed, the largest first. Each has two
    /// hosts or more.
    pub fn islands(&self) -> Vec<Vec<usize>> {
        let mut neighbours = BTreeMap::<usize, BTreeSet<usize>>::new();
        for trial in self.trials.iter().filter(|trial| self.grade(trial) != Grade::Failed) {
            let [one, other] = trial.link.ends.map(|end| end.host);
            neighbours.entry(one).or_default().insert(other);
            neighbours.entry(other).or_default().insert(one);
        }
        let mut islands = Vec::new();
        while let Some((first, reached)) = neighbours.pop_first() {
            let (mut island, mut reached) = (vec![first], Vec::from_iter(reached));
            while let Some(host) = reached.pop() {
                if let Some(further) = neighbours.remove(&host) {
                    island.push(host);
                    reached.extend(further);
                }
            }
            island.sort_unstable();
            islands.push(island);
        }
        islands.sort_by_key(|island| std::cmp::Reverse(island.len()));
        islands
    }

    /// The hosts that have been tried with each other, each pair in both orders.
    pub fn meetings(&self) -> BTreeSet<[usize; 2]> {
        let hosts = self.trials.iter().map(|trial| trial.link.ends.map(|end| end.host));
        hosts.flat_map(|[one, other]| [[one, other], [other, one]]).collect()
    }
}

/// Gives the commonest list of NIC names among the hosts that have the commonest number of NICs. If
/// two numbers are equally common, the larger counts.
fn usual_names(hosts: &[Vec<Nic>]) -> Vec<String> {
    let (mut by_count, mut by_names) = (BTreeMap::new(), BTreeMap::new());
    for nics in hosts.iter().filter(|nics| !nics.is_empty()) {
        *by_count.entry(nics.len()).or_insert(0) += 1;
        *by_names.entry(Vec::from_iter(nics.iter().map(|nic| &nic.name))).or_insert(0) += 1;
    }
    let votes = |(names, hosts): &(Vec<_>, i32)| (by_count[&names.len()], names.len(), *hosts);
    let usual = by_names.into_iter().max_by_key(votes);
    usual.map_or(Vec::new(), |(names, _)| names.into_iter().cloned().collect())
}
