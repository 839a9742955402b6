//! Rank 0's part in the check: it orders the survey and the rounds, and collects their results.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::evidence::{Evidence, Purpose, Trial};
use super::host::Host;
use super::order::{Address, Order, Outcome};
use super::plan::{self, Pairing};
use super::survey::Survey;
use crate::cluster::{Cluster, Loss};
use crate::share::Share;
use crate::text::{clipped, counted};

/// No provider's address is longer.
const MAX_ADDRESS_BYTES: usize = 256;

/// A host, as rank 0 knows it.
#[derive(Default)]
pub struct Member {
    /// The name may be unknown if the host never arrived.
    pub name: Option<String>,
    pub survey: Option<Survey>,
    /// Why the host takes no further part.
    pub dropout: Option<Dropout>,
}

pub enum Dropout {
    Lost(Loss),
    /// The host's doctor or worker crashed, hung or could not start.
    Broken(String),
}

pub fn lead(
    cluster: &mut Cluster,
    host: &mut Host<'_>,
    min_share: Share,
) -> Result<(Vec<Member>, Evidence)> {
    let (start, size) = (Instant::now(), cluster.place.size);
    let member = |rank| Member { name: cluster.host(rank).map(clipped), ..Member::default() };
    let members = (0..size).map(member).collect();
    let mut leader = Leader { cluster, host, members };
    let say = |what: String| eprintln!("{:4} s  {what}", start.elapsed().as_secs());

    say("The doctor examines each host".into());
    let surveys = leader.ask::<Survey>((0..size).map(|rank| (rank, Order::Survey)))?;
    for (rank, survey) in surveys {
        leader.members[rank].survey = Some(survey.bounded());
    }
    let nics = |it: &Member| it.survey.as_ref().map(|it| it.nics.clone()).unwrap_or_default();
    let mut evidence = Evidence::new(leader.members.iter().map(nics).collect(), min_share);
    loop {
        let pairings = plan::next_round(&evidence);
        if pairings.is_empty() {
            return Ok((leader.members, evidence));
        }
        say(format!("Round {}: {}", evidence.rounds + 1, describe(&pairings)));
        let trials = leader.run_round(&pairings, &mut evidence)?;
        for (rank, member) in leader.members.iter().enumerate() {
            if member.dropout.is_some() && !evidence.hosts[rank].is_empty() {
                evidence.withdraw(rank);
            }
        }
        evidence.end_round(trials);
    }
}

fn describe(pairings: &[Pairing]) -> String {
    let links = || pairings.iter().flat_map(|pairing| &pairing.links);
    let is_sweep = links().all(|link| link.purpose == Purpose::Sweep);
    let (links, pairs) = (counted(links().count(), "link"), counted(pairings.len(), "pair"));
    format!("{links} between {pairs} of hosts{}", if is_sweep { "" } else { ", to test suspects" })
}

struct Leader<'a, 'b> {
    cluster: &'a mut Cluster,
    host: &'a mut Host<'b>,
    members: Vec<Member>,
}

impl Leader<'_, '_> {
    /// Gives ranks their orders, and returns the answers of those that have not dropped out.
    fn ask<T: DeserializeOwned>(
        &mut self,
        orders: impl IntoIterator<Item = (usize, Order)>,
    ) -> Result<BTreeMap<usize, T>> {
        let mut all = vec![Order::Rest; self.members.len()];
        for (rank, order) in orders.into_iter().filter(|it| self.members[it.0].dropout.is_none()) {
            all[rank] = order;
        }
        let is_asked: Vec<_> = all.iter().map(|order| !matches!(order, Order::Rest)).collect();
        let own = self.cluster.scatter(Some(all))?;
        let gathered = self.cluster.gather(self.host.obey(&own))?.unwrap_or_default();

        let mut answers = BTreeMap::new();
        for (rank, answer) in gathered.into_iter().enumerate() {
            let dropout = match answer {
                Ok(Ok(_)) if !is_asked[rank] => continue,
                Ok(Ok(value)) => match serde_json::from_value(value) {
                    Ok(answer) => {
                        answers.insert(rank, answer);
                        continue;
                    }
                    Err(_) => Dropout::Lost(Loss::Garbled),
                },
                Ok(Err(reason)) => Dropout::Broken(clipped(&reason)),
                Err(loss) => Dropout::Lost(loss),
            };
            self.members[rank].dropout.get_or_insert(dropout);
        }
        Ok(answers)
    }

    /// Gives both hosts of each pairing the order that `order` makes for that side, 0 or 1.
    fn ask_pairs<T: DeserializeOwned>(
        &mut self,
        pairings: &[Pairing],
        order: impl Fn(&Pairing, usize) -> Order,
    ) -> Result<BTreeMap<usize, T>> {
        let sides = pairings.iter().flat_map(|pairing| [(pairing, 0), (pairing, 1)]);
        self.ask(sides.map(|(pairing, side)| (pairing.hosts[side], order(pairing, side))))
    }

    fn run_round(&mut self, pairings: &[Pairing], evidence: &mut Evidence) -> Result<Vec<Trial>> {
        let opened: BTreeMap<_, Vec<Result<Address, String>>> =
            self.ask_pairs(pairings, |Pairing { hosts, links }, side| Order::Open {
                nics: links
                    .iter()
                    .map(|link| evidence.record(link.ends[side]).nic.clone())
                    .collect(),
                seed: ((evidence.rounds as u64) << 32 | hosts[0] as u64) << 8,
            })?;
        let opening = |host: usize, index: usize| opened.get(&host)?.get(index);
        self.ask_pairs::<IgnoredAny>(pairings, |Pairing { hosts, links }, side| {
            let address = |index| opening(hosts[1 - side], index)?.clone().ok();
            let address = |index| address(index).filter(|it| it.name.len() <= MAX_ADDRESS_BYTES);
            Order::Connect((0..links.len()).map(address).collect())
        })?;
        let mut outcomes: BTreeMap<_, Option<Vec<Option<Outcome>>>> =
            self.ask_pairs(pairings, |Pairing { links, .. }, side| match side {
                0 => Order::Drive(links.iter().map(|link| plan::effort(evidence, link)).collect()),
                _ => Order::Serve,
            })?;
        let failures: BTreeMap<_, Vec<Option<String>>> =
            self.ask_pairs(pairings, |_, _| Order::Close)?;

        let mut trials = Vec::new();
        for Pairing { hosts, links } in pairings {
            let mut outcomes = outcomes.remove(&hosts[0]).flatten().unwrap_or_default().into_iter();
            for (index, &link) in links.iter().enumerate() {
                for end in link.ends {
                    if let Some(Err(refusal)) = opening(end.host, index) {
                        evidence.hosts[end.host][end.nic].refusal = Some(clipped(refusal));
                    }
                }
                let outcome = match outcomes.next().flatten() {
                    // An error from the serving host's NIC says more than the driving host's, which
                    // has only had no answer.
                    Some(Outcome::Failed(ours)) => {
                        let theirs = failures.get(&hosts[1]).and_then(|it| it.get(index)?.as_ref());
                        Outcome::Failed(clipped(theirs.unwrap_or(&ours)))
                    }
                    Some(outcome) => outcome,
                    None => continue,
                };
                trials.push(Trial { link, outcome });
            }
        }
        Ok(trials)
    }
}
