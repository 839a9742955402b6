//! What a report says is stalled, and how much one call looks at. The seeds check a report's counts.

use std::cell::Cell;
use std::time::Duration;

use weft_status::{Awaited, Direction, Port};

use super::*;

impl Rig {
    /// What `rank` would report so many `seconds` from now.
    pub(super) fn report(&self, rank: usize, seconds: u64) -> Port {
        let then = self.nics[rank].now() + Duration::from_secs(seconds);
        self.nics[rank].collect(|nic, start| self.nodes[rank].report(nic, then, start))
    }

    fn stalls(&self, rank: usize) -> Vec<(Direction, Awaited, u64)> {
        assert_eq!(self.report(rank, 0).stalls, [], "it has only just begun to wait");
        let stalls = self.report(rank, 3).stalls;
        assert!(stalls.iter().all(|it| (it.peer, it.age_ms) == (0, 3000)), "{stalls:?}");
        stalls.iter().map(|it| (it.direction, it.awaits, it.bytes)).collect()
    }
}

#[test]
fn a_message_is_reported_at_each_stage_until_it_is_done() {
    let (mut rig, pipe) = Rig::pair(1, calm(2));
    let source = rig.lend(0, vec![1; 900], true);
    assert_eq!(rig.send(pipe, source, 0), Ok(None));
    assert_eq!(rig.stalls(0), [(Direction::Send, Awaited::Grant, 900)]);

    let (target, _) = rig.expect(pipe, 1000, true);
    rig.settle();
    assert_eq!(rig.stalls(1), [(Direction::Receive, Awaited::Data, 1000)]);
    rig.send(pipe, source, 0).unwrap().unwrap();
    assert_eq!(rig.stalls(0), [(Direction::Send, Awaited::Nic, 900)]);

    rig.settle();
    rig.on(1, |it, nic| it.flush(nic, pipe.receiver, target)).unwrap().unwrap();
    assert_eq!(rig.stalls(1), [(Direction::Receive, Awaited::Flush, 0)]);
    rig.settle();
    assert_eq!([rig.stalls(0), rig.stalls(1)], [[], []]);

    let peer = &rig.report(0, 0).peers[0];
    assert_eq!((&*peer.host, peer.pid, peer.lanes.len()), ("høst1", Some(101), 2));
}

#[test]
fn a_connect_that_has_no_answer_is_reported() {
    let mut rig = Rig::new(1, calm(2));
    let (_, handle) = rig.listen(1);
    assert_eq!(rig.dial(0, &handle), Ok(None));
    assert_eq!(rig.stalls(0), [(Direction::Send, Awaited::Connect, 0)]);
}

#[test]
fn a_tick_or_a_slice_of_a_report_covers_few_of_many_peers() {
    const PEERS: usize = 16_384;
    let mut rig = Rig::new(1, Scenario { capacity: 4 * PEERS, ..calm(2) });
    let (_, mut handle) = rig.listen(1);
    for _ in 0..PEERS {
        handle.contact.endpoint += 1;
        assert_eq!(rig.dial(0, &handle), Ok(None));
    }
    while rig.host(0).packets_sent < PEERS {
        let before = rig.host(0).packets_sent;
        rig.on(0, Node::drive);
        assert!((1..=512).contains(&(rig.host(0).packets_sent - before)));
    }
    rig.until(|rig| (!rig.nodes[0].is_watching()).then_some(()));
    rig.net().run_for(SECOND);
    let ticks = (1..).find(|_| !rig.on(0, |it, nic| (it.drive(nic), it.is_watching()).1));
    assert!(ticks >= Some(2 * PEERS / 256), "{ticks:?} ticks watched all peers and comms");

    let last = Cell::new(0);
    let report = rig.nics[0].collect(|nic, start| {
        assert!(start - last.replace(start) <= 32);
        rig.nodes[0].report(nic, nic.now(), start)
    });
    assert!(
        last.get() >= PEERS - 32 && report.peers.len() == PEERS && report.stalls.len() == PEERS
    );
}
