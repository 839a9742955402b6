//! Rank 0 has a great deal in flight to peers that do not take it. Its healthy peer is a second
//! communicator of its own process.

use std::time::Duration;

use weft_host::{Code, Context, Handle, RecvComm, Request, SendComm, log};
use weft_tests::{Channel, KIB, Message, Rank, Slot, assert_carries, post};

use super::orders::connect_many;
use crate::faults::hosts::{Process, run_in_namespaces, stop, unplug};
use crate::faults::sites::{Site, meet, work_until};
use crate::faults::stream::End;
use crate::faults::{keep_polling, wait};

/// The most receives that NCCL has in flight on a comm.
const DEPTH: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Trouble {
    Stopped,
    /// For less than any timeout, so that no failure makes room.
    CutOff,
    /// Cut off until its comms have failed.
    Lost,
}

/// One end of a connection, which moves the same message over and over.
struct Flow {
    requests: Vec<Request>,
    slot: Slot,
    end: End,
}

impl Flow {
    fn new(end: End, size: usize) -> Self {
        let slot = match &end {
            End::Sender(comm) => Slot::outgoing(comm, Message::new(size, size)),
            End::Receiver(comm) => Slot::incoming(comm, Message::new(size, size)),
        };
        Self { requests: Vec::new(), slot, end }
    }

    /// Posts one more, unless the plugin says "not now".
    fn offer(&mut self) {
        if self.requests.len() < DEPTH {
            self.requests.extend(self.end.post(&self.slot).unwrap());
        }
    }

    fn sends(&self) -> bool {
        matches!(self.end, End::Sender(_))
    }
}

/// The connections between rank 0 and one peer: for large writes, for messages that fit a packet,
/// and, the other way, for rank 0's grants.
fn connect_flows(rank: &Rank, site: Site, channel: &Channel, context: &Context) -> Vec<Flow> {
    // On tcp the writes have to fill the sockets first. An EFA NIC has deeper queues instead.
    let (writers, size) = if site.profile().is_some() { (160, 16 * KIB) } else { (64, 64 * KIB) };
    let kinds = [(writers, size, true), (64, 8 * KIB, true), (16, size, false)];
    let connect = |(count, size, is_outgoing)| {
        let ends = connect_many(channel, context, count, is_outgoing == (rank.index == 0));
        ends.into_iter().map(move |end| Flow::new(end, size))
    };
    let mut flows: Vec<_> = kinds.into_iter().flat_map(connect).collect();
    // tcp makes its connections at the first write on each rail, for which both ends must run.
    for _ in 0..8 {
        let Flow { slot, end, .. } = &mut flows[0];
        weft_tests::finish(end, post(|| end.post(slot)));
    }
    flows
}

/// Connects two communicators of this thread.
fn connect_between(from: &Context, to: &Context) -> (SendComm, RecvComm) {
    let (listener, handle) = to.listen(0).unwrap();
    let (mut handle, mut sender, mut receiver) = (Handle::from(handle.bytes()), None, None);
    post(|| {
        if sender.is_none() {
            sender = from.connect(0, &mut handle)?;
        }
        if receiver.is_none() {
            receiver = listener.accept()?;
        }
        Ok((sender.is_some() && receiver.is_some()).then_some(()))
    });
    sender.zip(receiver).unwrap()
}

fn overload(rank: &Rank, site: Site, trouble: Trouble, processes: &[Process]) {
    let plugin = rank.load();
    let [context, healthy] = [1, 2].map(|id| plugin.init(id).unwrap());
    let connect = |peer| connect_flows(rank, site, &rank.channel_to(peer), &context);
    let mut peers: Vec<_> = (1..rank.ranks).map(connect).collect();
    let both_ways = || [connect_between(&context, &healthy), connect_between(&healthy, &context)];
    let known = both_ways();
    let assert_known = || known.iter().for_each(|(from, to)| assert_carries(from, to));
    // Those calls also take in the grants of the others.
    (1..rank.ranks).for_each(|peer| work_until(rank, peer, "granted", assert_known));
    assert_known();
    rank.announce("granted", &[]);
    for (peer, process) in processes.iter().enumerate().skip(1) {
        match trouble {
            Trouble::Stopped => process.await_stop(),
            _ => work_until(rank, peer, "cut-off", || {}),
        }
    }

    let (mut outgoing, incoming): (Vec<_>, Vec<_>) =
        peers.iter_mut().flatten().partition(|it| it.sends());
    // Grants leave with the next call, so that each of these makes a packet.
    for flow in incoming {
        for _ in 0..DEPTH {
            flow.offer();
            assert_eq!(flow.end.test(&mut flow.requests[0]), Ok(None));
        }
    }
    (0..DEPTH).for_each(|_| outgoing.iter_mut().for_each(|flow| flow.offer()));
    let sends: usize = outgoing.iter().map(|flow| flow.requests.len()).sum();
    eprintln!("-- {sends} sends are posted");
    assert!(sends >= DEPTH, "only {sends} sends were taken");

    if trouble == Trouble::Lost {
        let Flow { requests, end, .. } = peers[0].last_mut().unwrap();
        let error = wait(|| end.test(&mut requests[0]).map(|_| false)).unwrap_err();
        assert_eq!(error.code(), Some(Code::RemoteError));
    }
    assert_known();
    both_ways().iter().for_each(|(from, to)| assert_carries(from, to));
    if trouble != Trouble::Lost {
        assert_eq!(log::take_warnings(), [""; 0]);
    }

    processes[1..].iter().for_each(Process::resume);
    if site.profile().is_some() {
        rank.network().inject("clear").unwrap();
    }
    rank.announce("back", &[]);
    if can_return(site, trouble) {
        for flows in &mut peers {
            let Flow { requests, slot, end } = &mut flows[0];
            let mut request = requests.drain(..).next().unwrap_or_else(|| post(|| end.post(slot)));
            wait(|| end.test(&mut request).map(|sizes| sizes.is_some())).unwrap();
        }
    }
    meet(rank, "done", || {});
}

/// A tcp peer that was cut off stays so.
fn can_return(site: Site, trouble: Trouble) -> bool {
    trouble == Trouble::Stopped || site.profile().is_some()
}

fn stall(rank: &Rank, site: Site, trouble: Trouble) {
    let mut flows = connect_flows(rank, site, &rank.channel_to(0), &rank.init());
    for _ in 0..DEPTH {
        flows.iter_mut().filter(|flow| !flow.sends()).for_each(Flow::offer);
    }
    let Flow { requests, slot, end } = &mut flows[0];
    keep_polling(Duration::from_millis(200), || assert_eq!(end.test(&mut requests[0]), Ok(None)));
    meet(rank, "granted", || {});
    match (trouble, site.profile()) {
        (Trouble::Stopped, _) => stop(),
        (_, None) => unplug(),
        _ => rank.network().inject(&format!("host {} unreachable", rank.index)).unwrap(),
    }
    rank.announce("cut-off", &[]);
    work_until(rank, 0, "back", || {});
    if can_return(site, trouble) {
        wait(|| end.test(&mut requests[0]).map(|sizes| sizes.is_some())).unwrap();
        slot.assert_received(slot.message.size);
    }
    meet(rank, "done", || {});
}

fn stall_peers(site: Site, trouble: Trouble, peers: usize) {
    let mut test = site.hosts(1 + peers).env("EFA_SIM_TIMEOUT_MS", "60000");
    if trouble != Trouble::Lost {
        test = test.env("WEFT_PEER_TIMEOUT", "60");
    }
    let body = |rank: &Rank| {
        let processes = Process::of_every_rank(rank);
        match rank.index {
            0 => overload(rank, site, trouble, &processes),
            _ => stall(rank, site, trouble),
        }
        log::take();
    };
    if can_return(site, trouble) { test.run(body) } else { run_in_namespaces(test, body) }
}

on_sites! {
    a_stopped_peer_delays_no_other: |site| stall_peers(site, Trouble::Stopped, 1)
        => tcp, tcp_with_threads;
    three_stopped_peers_delay_no_other: |site| stall_peers(site, Trouble::Stopped, 3)
        => tcp, emulated_p4d, emulated_p5;
    a_peer_that_is_cut_off_delays_no_other: |site| stall_peers(site, Trouble::CutOff, 1)
        => tcp, tcp_with_threads;
    two_peers_that_are_cut_off_delay_no_other: |site| stall_peers(site, Trouble::CutOff, 2)
        => emulated_p4d, emulated_p5;
    a_peer_that_was_lost_delays_no_other: |site| stall_peers(site, Trouble::Lost, 1) => tcp;
}
