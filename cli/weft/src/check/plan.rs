//! Which hosts meet in the next round, and over which NICs. A host has one partner at a time.

use std::collections::{BTreeMap, BTreeSet};

use super::evidence::{End, Evidence, Grade, Link, Purpose, Standing};
use super::order::Effort;

/// This allows for the sweeps, then for suspects to find good partners, and then for doubtful paths
/// to be tried again.
pub const MAX_ROUNDS: usize = 10;
/// A suspect that has found no good partner in so many retests is left undecided.
const MAX_RETESTS: usize = 4;
/// How many hosts are considered when a partner is chosen for one host.
const CANDIDATES: usize = 32;
/// So many pairs of hosts are tried before two groups count as cut off from each other.
const BRIDGES: usize = 4;

const SWEEP_TURNS: u32 = 3;
const RETEST_TURNS: u32 = 12;

/// Two hosts, and their links. The first host drives, and has the first end of each link.
pub struct Pairing {
    pub hosts: [usize; 2],
    pub links: Vec<Link>,
}

/// Plans the next round. The plan is empty when there is nothing more to learn.
pub fn next_round(evidence: &Evidence) -> Vec<Pairing> {
    let hosts: Vec<_> =
        (0..evidence.hosts.len()).filter(|&it| !evidence.hosts[it].is_empty()).collect();
    if evidence.rounds >= MAX_ROUNDS {
        return Vec::new();
    }
    let mut round = Round { evidence, free: hosts.iter().copied().collect(), pairings: Vec::new() };
    for places in ring(hosts.len(), evidence.rounds) {
        round.link_alike(places.map(|place| hosts[place]), Purpose::Sweep);
    }
    if round.pairings.is_empty() {
        round.retest_suspects();
        round.repeat_paths();
        round.bridge_islands();
    }
    round.pairings
}

/// Gives the pairs of one of the first rounds. Together these rounds make one ring of all `count`
/// hosts, so any split of the cluster cuts it. The first round pairs neighbours, and the second
/// pairs hosts that are far apart.
fn ring(count: usize, round: usize) -> Vec<[usize; 2]> {
    let pairs = count.div_ceil(2);
    let is_coprime =
        |step: &usize| (2..=*step).all(|it| !(step.is_multiple_of(it) && pairs.is_multiple_of(it)));
    let step = (1..=pairs / 2).rev().find(is_coprime).unwrap_or(0);
    let partner = |pair: usize| 2 * ((pair + step) % pairs);
    let places: Vec<_> = match round {
        0 => (0..pairs).map(|pair| [2 * pair, 2 * pair + 1]).collect(),
        1 if count > 2 => (0..pairs).map(|pair| [2 * pair + 1, partner(pair)]).collect(),
        // With an odd count, two hosts have each sat a round out.
        2 if count > 2 && count % 2 == 1 => vec![[count - 1, partner(pairs - 1)]],
        _ => Vec::new(),
    };
    places.into_iter().filter(|pair| pair.iter().all(|&place| place < count)).collect()
}

/// How hard to try `link`.
pub fn effort(evidence: &Evidence, link: &Link) -> Effort {
    if link.purpose == Purpose::Sweep {
        return Effort { turns: SWEEP_TURNS, goal_mbps: None };
    }
    // One fast burst proves that a link is not slow, but it takes many to show that it does not
    // corrupt data.
    let mut trials = link.ends.iter().flat_map(|&end| evidence.trials_of(end));
    let was_corrupt = trials.any(|trial| evidence.grade(trial) == Grade::Corrupt);
    Effort { turns: RETEST_TURNS, goal_mbps: (!was_corrupt).then(|| evidence.bar_mbps(link.ends)) }
}

/// How poor a NIC is as the partner of a suspect. Lower is better, field by field.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Drawbacks {
    was_never_good: bool,
    /// A suspect that once worked is first tried with the partner with which it did. That tells a
    /// dead NIC from a cluster that is split.
    is_not_the_former: bool,
    is_suspect: bool,
    /// NICs in different columns may be on different subnets.
    is_unlike: bool,
    meetings: usize,
}

struct Round<'a> {
    evidence: &'a Evidence,
    free: BTreeSet<usize>,
    pairings: Vec<Pairing>,
}

impl Round<'_> {
    fn add(&mut self, hosts: [usize; 2], links: Vec<Link>) {
        if !links.is_empty() && hosts.iter().all(|host| self.free.contains(host)) {
            hosts.iter().for_each(|host| _ = self.free.remove(host));
            self.pairings.push(Pairing { hosts, links });
        }
    }

    /// Links each NIC of one host with its counterpart on the other.
    fn link_alike(&mut self, hosts: [usize; 2], purpose: Purpose) {
        let evidence = self.evidence;
        let usable = |host| {
            let is_convicted =
                |end| matches!(evidence.record(end).standing, Standing::Convicted(_));
            evidence.ends_of(host).filter(move |&end| !is_convicted(end))
        };
        let link = |one: End| {
            let column = evidence.record(one).column;
            let other = usable(hosts[1]).find(|&end| evidence.record(end).column == column)?;
            Some(Link { ends: [one, other], purpose })
        };
        self.add(hosts, usable(hosts[0]).filter_map(link).collect());
    }

    fn retests(&self, end: End) -> usize {
        self.evidence
            .bad_streak(end)
            .filter(|it| matches!(it.link.purpose, Purpose::Retest(_)))
            .count()
    }

    fn retest_suspects(&mut self) {
        let evidence = self.evidence;
        // If no link at all has worked, fewer retests are enough to show that new partners do not
        // help.
        let anything_works = evidence.trials.iter().any(|it| evidence.grade(it) == Grade::Good);
        let limit = if anything_works { MAX_RETESTS } else { MAX_RETESTS / 2 };
        let is_due = |&end: &End| {
            evidence.record(end).standing == Standing::Suspect && self.retests(end) < limit
        };
        let suspects: Vec<Vec<End>> = (0..evidence.hosts.len())
            .map(|host| evidence.ends_of(host).filter(is_due).collect())
            .collect();
        let mut waiting: Vec<_> = self.free.iter().copied().collect();
        waiting.retain(|&host| !suspects[host].is_empty());
        waiting.sort_by_cached_key(|&host| suspects[host].iter().map(|&it| self.retests(it)).min());

        // Suspects that must return to a former partner choose first, so that no other host takes
        // that partner.
        for only_former in [true, false] {
            for &host in &waiting {
                if self.free.contains(&host) {
                    self.retest(host, &suspects, only_former);
                }
            }
        }
    }

    /// Pairs `host` with the free host that suits its suspects best. The suspects of that partner
    /// are tried in the same round.
    fn retest(&mut self, host: usize, suspects: &[Vec<End>], only_former: bool) {
        let known = self.evidence.trials_of(suspects[host][0]).flat_map(|it| it.link.ends);
        let known = known.map(|end| end.host).filter(|it| *it != host && self.free.contains(it));
        let candidates = self.following(host).filter(|_| !only_former).chain(known);
        let offers = candidates.map(|other| {
            let mut links = Vec::new();
            (self.assign(&suspects[host], other, &mut links), other, links)
        });
        let best = offers.min_by(|one, other| one.0.cmp(&other.0));
        let Some(((_, drawbacks), other, mut links)) = best else { return };
        if only_former && drawbacks.iter().any(|it| it.is_not_the_former) {
            return;
        }
        self.assign(&suspects[other], host, &mut links);
        for link in links.iter_mut().filter(|link| link.ends[0].host != host) {
            link.ends.reverse();
        }
        self.add([host, other], links);
    }

    /// The next few free hosts.
    fn following(&self, host: usize) -> impl Iterator<Item = usize> {
        self.free.range(host + 1..).chain(self.free.range(..host)).copied().take(CANDIDATES)
    }

    /// Gives as many `suspects` as it can the best NIC of `host` that `links` does not use yet.
    /// Returns how many suspects got no partner, and the drawbacks of the partners that the rest
    /// got, worst first.
    fn assign(
        &self,
        suspects: &[End],
        host: usize,
        links: &mut Vec<Link>,
    ) -> (usize, Vec<Drawbacks>) {
        let mut taken: BTreeSet<End> = links.iter().flat_map(|link| link.ends).collect();
        let mut offers = Vec::new();
        for &suspect in suspects {
            let offer = |other| Some((self.drawbacks(suspect, other)?, suspect, other));
            offers.extend(self.evidence.ends_of(host).filter_map(offer));
        }
        offers.sort_unstable();
        let mut accepted = Vec::new();
        for (drawbacks, suspect, other) in offers {
            if !taken.contains(&suspect) && taken.insert(other) {
                taken.insert(suspect);
                links.push(Link { ends: [suspect, other], purpose: Purpose::Retest(suspect) });
                accepted.push(drawbacks);
            }
        }
        accepted.reverse();
        (suspects.len() - accepted.len(), accepted)
    }

    /// Rates `other` as the partner of `suspect`. Gives `None` if nothing could be learnt from that
    /// link.
    fn drawbacks(&self, suspect: End, other: End) -> Option<Drawbacks> {
        let evidence = self.evidence;
        let is_suspect = match evidence.record(other).standing {
            Standing::Convicted(_) => return None,
            standing => standing == Standing::Suspect,
        };
        let trials = evidence.trials_of(suspect);
        let meetings = trials.filter(|trial| trial.link.other(suspect).host == other.host);
        let mut same_link = meetings.clone().filter(|trial| trial.link.other(suspect) == other);
        let was_never_good = is_suspect && !evidence.was_ever_good(other);
        if was_never_good && same_link.clone().next().is_some() {
            return None;
        }
        let is_the_former = same_link.any(|trial| evidence.grade(trial) == Grade::Good)
            && self.retests(suspect) == 0;
        Some(Drawbacks {
            was_never_good,
            is_not_the_former: !is_the_former,
            is_suspect,
            is_unlike: evidence.record(suspect).column != evidence.record(other).column,
            meetings: meetings.count(),
        })
    }

    fn repeat_paths(&mut self) {
        for (hosts, path) in self.evidence.paths() {
            let mut taken = BTreeSet::new();
            let apart =
                path.in_doubt.into_iter().filter(|it| taken.insert(it[0]) & taken.insert(it[1]));
            self.add(hosts, apart.map(|ends| Link { ends, purpose: Purpose::Path }).collect());
        }
    }

    /// Tries new pairs of hosts from groups between which no data has passed. Two bad paths or two
    /// lost hosts cut the ring just as a real split does, and this tells them apart.
    fn bridge_islands(&mut self) {
        let (islands, meetings) = (self.evidence.islands(), self.evidence.meetings());
        let numbered = islands.iter().enumerate();
        let island_of: BTreeMap<_, _> =
            numbered.flat_map(|(index, it)| it.iter().map(move |&host| (host, index))).collect();
        let gap = |[one, other]: [usize; 2]| {
            let (one, other) = (*island_of.get(&one)?, *island_of.get(&other)?);
            (one != other).then_some([one.min(other), one.max(other)])
        };
        let mut crossings = BTreeMap::<_, usize>::new();
        for gap in meetings.iter().filter(|it| it[0] < it[1]).filter_map(|&hosts| gap(hosts)) {
            *crossings.entry(gap).or_default() += 1;
        }
        for &host in island_of.keys() {
            if !self.free.contains(&host) {
                continue;
            }
            let mainland = islands[0].iter().copied().filter(|it| self.free.contains(it));
            let bridge = self.following(host).chain(mainland.take(CANDIDATES)).find_map(|other| {
                let gap = gap([host, other]).filter(|_| !meetings.contains(&[host, other]))?;
                crossings.get(&gap).is_none_or(|&count| count < BRIDGES).then_some((other, gap))
            });
            if let Some((other, gap)) = bridge {
                *crossings.entry(gap).or_default() += 1;
                self.link_alike([host, other], Purpose::Path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rounds_make_one_ring_of_any_number_of_hosts() {
        for count in 3..200 {
            let rounds = [0, 1, 2].map(|round| ring(count, round));
            for pairs in &rounds {
                assert_eq!(BTreeSet::from_iter(pairs.as_flattened()).len(), 2 * pairs.len());
            }
            let (mut pairs, mut host) = (rounds.concat(), 0);
            assert_eq!(pairs.len(), count);
            while let Some(at) = pairs.iter().position(|pair| pair.contains(&host)) {
                host = pairs.swap_remove(at).iter().sum::<usize>() - host;
            }
            assert!(pairs.is_empty() && host == 0, "{count} hosts");
        }
    }
}
