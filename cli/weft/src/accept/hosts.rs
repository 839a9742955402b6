//! Reads the host list. It may be in the form of Open MPI, MPICH or Slurm, and saved by any editor.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

use super::options::Options;
use super::patterns::patterns;
use crate::cluster::nodelist;

const DEFAULT_RANKS_PER_HOST: u32 = 8;
/// The characters that are ignored: quotes, and the invisible marks that editors leave.
const NOISE: [char; 5] = ['"', '\'', '\u{feff}', '\u{200b}', '\u{1a}'];

patterns! {
    EQUALS = r"\s*=\s*";
    SLOTS = r"^(max[-_])?slots=(\d{1,9})$";
    HOST = r"^([^:=]+)(?::(\d{1,9}))?$";
    /// A name has a letter in it, and an address has four numbers. Either may follow `user@`.
    NAME = r"^(\w[\w.-]*@)?((\w[\w.-]*)?[a-z][\w.-]*|\d+(\.\d+){3})$";
    /// The title of a column, as Slurm, kubectl, the AWS CLI or a person writes it.
    HEADING = r"(?x)^(
        (host|node)(_?name)?s? | name | ip | address | slots | fqdn
        | (host|node|instance)[-_]?(list|addr|address|host|ids?)
        | (private|public|internal|external)[-_]?(ip|ipv4|dns)([-_]?(address|name))?
        | ip[-_]?address(es)?
    )$";
}

pub struct Hosts {
    pub names: Vec<String>,
    pub ranks_per_host: u32,
}

/// A host, and its slots if they are given.
type Entry = (String, Option<u32>);

impl Hosts {
    pub fn of(options: &Options) -> Result<Self> {
        let entries = entries(options.hosts.as_deref())?;
        let mut seen = BTreeSet::new();
        let names = entries.iter().map(|(name, _)| name);
        let names: Vec<_> =
            names.filter(|&name| options.one_gpu || seen.insert(name)).cloned().collect();
        let found = names.first().map_or("none", String::as_str);
        ensure!(
            names.len() > 1,
            "--hosts takes a file or a list of two hosts or more; found {found}"
        );
        if options.one_gpu {
            let is_local = names.iter().all(|name| name == "localhost" || name == "127.0.0.1");
            ensure!(
                is_local && options.ranks_per_host.is_none(),
                "--one-gpu takes localhost once for each rank, and no other host"
            );
            return Ok(Self { names, ranks_per_host: 1 });
        }

        let ranks_per_host = options.ranks_per_host.map_or_else(|| slots(&entries), Ok)?;
        ensure!(
            [1, 2, 4, 8, 16].contains(&ranks_per_host),
            "a host takes 1, 2, 4, 8 or 16 ranks, one per GPU, not {ranks_per_host}"
        );
        Ok(Self { names, ranks_per_host })
    }
}

/// The hosts that `--hosts` gives, or else those of the Slurm job.
fn entries(argument: Option<&str>) -> Result<Vec<Entry>> {
    let nodes = env::var("SLURM_JOB_NODELIST").ok().map(|list| nodelist::expand(list.trim()));
    let Some(argument) = argument else {
        let nodes = nodes.context("outside a Slurm job, give --hosts")?;
        let nodes = nodes.context("cannot read SLURM_JOB_NODELIST")?;
        return Ok(nodes.into_iter().map(|name| (name, None)).collect());
    };
    // The list is read in lower case, but srun knows a node only as Slurm spells it.
    let nodes = nodes.into_iter().flatten().flatten();
    let spellings: BTreeMap<_, _> = nodes.map(|name| (name.to_lowercase(), name)).collect();
    let respell = |(name, slots)| (spellings.get(&name).cloned().unwrap_or(name), slots);
    Ok(parse(&read(argument)?)?.into_iter().map(respell).collect())
}

/// Gives the number of slots that each host has. A host that is named again gains slots.
fn slots(entries: &[Entry]) -> Result<u32> {
    let mut slots = BTreeMap::<_, u32>::new();
    for (name, count) in entries {
        let sum = slots.entry(name).or_default();
        *sum = sum.saturating_add(count.unwrap_or(1));
    }
    let (first, usual) = (&entries[0].0, slots[&entries[0].0]);
    if let Some((other, count)) = slots.iter().find(|(_, count)| **count != usual) {
        bail!(
            "hosts differ in slots ({first} has {usual}, {other} has {count}); fix that or give --ranks-per-host"
        );
    }
    let are_stated = entries.len() > slots.len() || entries.iter().any(|entry| entry.1.is_some());
    Ok(if are_stated { usual } else { DEFAULT_RANKS_PER_HOST })
}

/// The contents of the file that `argument` names, or else `argument` itself.
fn read(argument: &str) -> Result<String> {
    if !Path::new(argument).exists() && !argument.contains('/') {
        return Ok(argument.into());
    }
    let bytes =
        fs::read(argument).with_context(|| format!("cannot read the host list {argument}"))?;
    // Bytes that are not valid text do no harm in a comment, and make a host's name invalid.
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

fn parse(text: &str) -> Result<Vec<Entry>> {
    let text = text.replace("\r\n", "\n");
    let lines = text.split(['\n', '\r']).map(|line| line.split('#').next().unwrap_or("").trim());
    let is_alone = lines.clone().filter(|line| !line.is_empty()).count() == 1;
    let mut entries = Vec::new();
    for (line, number) in lines.zip(1..) {
        let place = || format!("host list, line {number} ('{line:.60}')");
        entries.extend(parse_line(line, is_alone).with_context(place)?);
    }
    Ok(entries)
}

fn parse_line(line: &str, is_alone: bool) -> Result<Vec<Entry>> {
    let line = line.replace(NOISE, "").to_lowercase().replace(char::is_whitespace, " ");
    let line = EQUALS.replace_all(&line, "=");
    let mut entries: Vec<Entry> = Vec::new();
    // The index of the first host that the latest name gave, to which a `slots=N` applies.
    let mut latest = 0;
    for field in nodelist::split(&line, &[',', ';']) {
        let mut names = 0;
        for word in field.split_whitespace() {
            if let Some(slots) = SLOTS.captures(word).filter(|_| !entries.is_empty()) {
                if slots.get(1).is_none() {
                    let count = slots[2].parse()?;
                    entries[latest..].iter_mut().for_each(|entry| entry.1 = Some(count));
                }
            } else if let Some(host) = HOST.captures(word) {
                let count = host.get(2).map(|count| count.as_str().parse()).transpose()?;
                (latest, names) = (entries.len(), names + 1);
                entries.extend(nodelist::expand(&host[1])?.into_iter().map(|name| (name, count)));
            } else {
                bail!("'{word}' is neither a host name nor slots=N");
            }
        }
        // In a list of several lines, two words on one line are a title, or an address and its
        // name. They are not two hosts.
        ensure!(
            names <= 1 || is_alone,
            "give one host a line, or commas between them; comments start with #"
        );
    }
    for (name, _) in &entries {
        ensure!(NAME.is_match(name), "'{name}' is not a host name");
        ensure!(!HEADING.is_match(name), "'{name}' looks like a heading; start the line with #");
    }
    Ok(entries)
}
