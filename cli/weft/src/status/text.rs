//! Puts processes, ranks and figures into words.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use indicatif::DecimalBytes;
use weft_status::{CommunicatorId, Party};

use crate::text::excerpt;

/// The most processes or hosts that one finding names, and the most ranges of ranks.
pub const NAMED: usize = 3;
const RANGES: usize = 8;

/// Names a process, as in `rank 3 (gpu-7 process 4242)`.
pub fn name(party: &Party) -> String {
    let pid = party.pid.map(|pid| format!(" process {pid}")).unwrap_or_default();
    match party.rank {
        Some(rank) => format!("rank {rank} ({}{pid})", excerpt(&party.host)),
        None => format!("{}{pid}", excerpt(&party.host)),
    }
}

/// Lists the ranks of processes, as in `ranks 0-2, 5`. If they have no ranks, a few of the
/// processes are named.
pub fn ranks_of(parties: &[&Party]) -> String {
    match parties.iter().map(|party| party.rank).collect::<Option<BTreeSet<_>>>() {
        Some(all) if all.len() == parties.len() => ranks(&ranges(all)),
        _ => few(parties.iter().map(|party| name(party))),
    }
}

/// Like [`ranks_of`], but also names their hosts.
pub fn names(parties: &[&Party]) -> String {
    if parties.len() == 1 || parties.iter().any(|party| party.rank.is_none()) {
        return few(parties.iter().map(|party| name(party)));
    }
    let hosts: BTreeSet<_> = parties.iter().map(|party| &party.host).collect();
    format!("{} (on {})", ranks_of(parties), few(hosts.iter().map(|host| excerpt(host))))
}

/// The runs of consecutive numbers among `sorted`.
pub fn ranges(sorted: impl IntoIterator<Item = u32>) -> Vec<RangeInclusive<u32>> {
    let mut ranges: Vec<RangeInclusive<u32>> = Vec::new();
    for rank in sorted {
        match ranges.last_mut() {
            Some(last) if rank - last.end() <= 1 => *last = *last.start()..=rank,
            _ => ranges.push(rank..=rank),
        }
    }
    ranges
}

pub fn ranks(ranges: &[RangeInclusive<u32>]) -> String {
    let one = |range: &RangeInclusive<u32>| match (range.start(), range.end()) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    };
    let list = Vec::from_iter(ranges.iter().take(RANGES).map(one)).join(", ");
    match ranges {
        [only] if only.start() == only.end() => format!("rank {list}"),
        _ if ranges.len() > RANGES => format!("ranks {list}, ..."),
        _ => format!("ranks {list}"),
    }
}

/// Joins the first few items, and says how many more there are.
pub fn few(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = items.len().saturating_sub(NAMED);
    let list = Vec::from_iter(items.take(NAMED)).join(", ");
    if more > 0 { format!("{list} and {more} more") } else { list }
}

/// Gives words such as ` in communicator 0x1f`, or nothing if the communicator has no id.
pub fn within(communicator: Option<CommunicatorId>) -> String {
    communicator.map(|id| format!(" in communicator {id}")).unwrap_or_default()
}

pub fn rate(bytes_per_second: u64) -> String {
    format!("{}/s", DecimalBytes(bytes_per_second))
}

pub fn seconds(milliseconds: u64) -> String {
    format!("{:.1} s", milliseconds as f64 / 1e3)
}

/// Chooses the form of a verb by the number of its subjects.
pub fn verb(subjects: usize, one: &'static str, many: &'static str) -> &'static str {
    if subjects == 1 { one } else { many }
}
