//! The queue pairs that a process takes from a NIC, which others need too.

use rustix::net::sockopt::socket_acceptconn;
use weft_host::MemoryKind::Host;
use weft_host::{Code, RecvComm, SendComm, log};
use weft_tests::{Footprint, Rank, assert_carries, connect_locally};

use super::own_descriptors;
use super::party::{self, Party};
use super::sites::Site;
use crate::{assert_contains, assert_fails};

const CAP: &str = "WEFT_MAX_QUEUE_PAIRS";

/// The queue pairs of each NIC of the first device.
fn held(rank: &Rank, site: Site) -> Vec<u64> {
    (0..site.nics()).map(|nic| rank.network().counts(0, nic).qps).collect()
}

#[track_caller]
fn assert_never_above(rank: &Rank, site: Site, most: u64) {
    for counts in (0..site.nics()).map(|nic| rank.network().counts(0, nic)) {
        assert!(counts.peak_qps <= most, "{counts:?}");
    }
}

/// Starts `count` communicators, each of which must take queue pairs until a NIC has `most`.
#[track_caller]
fn start_communicators(
    rank: &Rank,
    site: Site,
    count: u64,
    most: u64,
) -> Vec<(SendComm, RecvComm)> {
    let (plugin, busiest) = (rank.load(), || held(rank, site).into_iter().max().unwrap());
    let mut connections = Vec::new();
    for id in 0..count {
        let before = busiest();
        connections.push(connect_locally(&plugin.init(id).unwrap(), 0));
        let now = busiest();
        let is_right = if before < most { before < now && now <= most } else { now == most };
        assert!(is_right, "communicator {id} went from {before} to {now} queue pairs, of {most}");
    }
    assert_eq!(busiest(), most);
    connections.iter().for_each(|(sender, receiver)| assert_carries(sender, receiver));
    connections
}

/// Starts GIN comms up to `limit` queue pairs. The next is refused, until one of them has closed.
#[track_caller]
fn fill_with_gin(rank: &Rank, site: Site, limit: u64) {
    let each = if site.profile() == Some("p4d") { 1 } else { 2 };
    let mut parties = Vec::new();
    while held(rank, site).iter().all(|count| count + each <= limit) {
        let expected: Vec<_> = held(rank, site).iter().map(|count| count + each).collect();
        parties.push(Party::alone(Host).unwrap());
        assert_eq!(held(rank, site), expected, "the queue pairs with one more GIN comm");
    }
    let full = held(rank, site);
    let warning = assert_fails(Code::SystemError, party::init().unwrap().listen(0));
    ["queue pairs", "NVSHMEM"].iter().for_each(|part| assert_contains(&warning, part));
    let mut words = warning.split(|it: char| !it.is_alphanumeric());
    assert!(words.any(|word| word == limit.to_string()), "{limit} is not in: {warning}");
    assert_eq!(held(rank, site), full, "the refused comm kept some");

    parties.pop().expect("there was no room for any GIN comm");
    parties.push(Party::alone(Host).unwrap());
    parties.iter_mut().for_each(|party| party.run(1).unwrap());
    assert_never_above(rank, site, limit);
}

fn take_an_eighth(site: Site) {
    site.hosts(1).env("EFA_SIM_MAX_QPS", "96").run(|rank| {
        start_communicators(rank, site, 14, 12);
        assert_never_above(rank, site, 12);
    });
}

fn leave_half_to_gin(site: Site) {
    site.hosts(1).env(CAP, "12").run(|rank| {
        let connections = start_communicators(rank, site, 8, 6);
        fill_with_gin(rank, site, 12);
        connections.iter().for_each(|(sender, receiver)| assert_carries(sender, receiver));
    });
}

/// On the `efa` fabric sharing means a shared fate, so it waits for the whole cap.
fn share_at_the_cap(site: Site) {
    site.hosts(1).env(CAP, "5").run(|rank| {
        start_communicators(rank, site, 7, 5);
        assert_contains(&log::take_warnings().join("\n"), "share");
        assert_never_above(rank, site, 5);
    });
}

fn refuse_gin(site: Site, variable: &str) {
    site.hosts(1).env(variable, "6").run(|rank| fill_with_gin(rank, site, 6));
}

/// With checksums all of GIN goes in packets, which one rail carries.
fn count_the_rails_of_gin(site: Site) {
    site.hosts(1).env("WEFT_CHECKSUM", "1").run(|_| {
        let listening = || own_descriptors().filter(|it| socket_acceptconn(it) == Ok(true)).count();
        let _context = party::init().unwrap();
        let (before, footprint) = (listening(), Footprint::take());
        let mut party = Party::alone(Host).unwrap();
        party.run(1).unwrap();
        // A rail listens for packets and for writes, and its port for probes.
        let opened = listening() - before;
        assert!((1..=3).contains(&opened), "a GIN comm listens on {opened} sockets");
        let added = footprint.additions();
        assert!(!added.iter().any(|it| it.contains("weft-rail")), "{added:#?}");
    });
}

on_sites! {
    communicators_take_an_eighth_of_a_nic_and_then_share: take_an_eighth => simulated_p5;
    communicators_take_half_of_the_cap_and_gin_the_rest: leave_half_to_gin
        => simulated_p5, emulated_p5;
    communicators_that_would_share_their_fate_take_all_of_the_cap: share_at_the_cap
        => simulated_p4d;
    gin_is_refused_past_the_cap: |site| refuse_gin(site, CAP) => simulated_p5, simulated_p4d;
    gin_is_refused_on_an_exhausted_nic: |site| refuse_gin(site, "EFA_SIM_MAX_QPS")
        => simulated_p5, emulated_p5, emulated_p4d;
    a_gin_comm_that_pulls_nothing_opens_one_rail: count_the_rails_of_gin => tcp_with_threads;
}
