//! Rank 1 is killed or cut off, and rank 0 must be told in time, and told why.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use weft_host::MemoryKind::Host;
use weft_host::{Code, Context, Result, log};
use weft_tests::{KIB, MIB, Message, Rank, assert_carries, connect_locally};

use super::hosts::{self, Process, name_hosts, run_in_namespaces, run_with_a_victim};
use super::party::{self, Party};
use super::stream::{Stream, assert_works};
use super::{Fabric, PEER_TIMEOUT, keep_polling, wait};
use crate::{assert_contains, assert_fails};

const KILL_DEADLINE: Duration = Duration::from_secs(10);
/// What a busy machine may add to a timeout.
const SLACK: Duration = Duration::from_secs(1);
/// On tcp the timeout runs from the first unanswered probe, and the last gets time for its answer.
const PROBING: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Loss {
    Killed,
    /// Killed, while a child that it forked lives on with copies of its descriptors.
    Outlived,
    CutOff,
}

struct Scene<'a> {
    rank: &'a Rank,
    fabric: Fabric,
    loss: Loss,
    hosts: [String; 2],
    context: Context,
}

impl Scene<'_> {
    fn play(fabric: Fabric, loss: Loss, body: impl Fn(&Scene) + Sync) {
        let body = |rank: &Rank| {
            body(&Scene { rank, fabric, loss, hosts: name_hosts(rank), context: rank.init() });
            log::take();
        };
        match (loss, fabric) {
            (Loss::CutOff, Fabric::Tcp) => run_in_namespaces(fabric.pair(), body),
            (Loss::CutOff, Fabric::Efa) => fabric.pair().run(body),
            _ => run_with_a_victim(fabric.pair(), body),
        }
    }

    /// Rank 1 goes. If it lives, it returns once rank 0 knows.
    fn vanish(&self) {
        // SAFETY: the child makes only calls that are safe after a fork.
        unsafe {
            if self.loss == Loss::Outlived && libc::fork() == 0 {
                libc::sleep((KILL_DEADLINE + SLACK).as_secs() as u32);
                libc::_exit(0);
            }
        }
        match (self.loss, self.fabric) {
            (Loss::CutOff, Fabric::Tcp) => hosts::unplug(),
            (Loss::CutOff, _) => self.rank.network().inject("host 1 unreachable").unwrap(),
            _ => {}
        }
        self.rank.tell(&now().as_secs_f64().to_ne_bytes());
        if self.loss != Loss::CutOff {
            hosts::die();
        }
        self.rank.hear();
    }

    /// Checks when rank 0 was told, and what. `again` makes more calls on the comm that failed.
    #[track_caller]
    fn assert_told(&self, result: Result<()>, calls: &[&str], again: impl FnOnce()) {
        let told = now();
        let warnings = assert_fails(Code::RemoteError, result);
        let lost = f64::from_ne_bytes(self.rank.hear().try_into().unwrap());
        let delay = told.saturating_sub(Duration::from_secs_f64(lost));
        let (deadline, cause) = match self.loss {
            Loss::CutOff if self.fabric == Fabric::Tcp => (PEER_TIMEOUT + PROBING + SLACK, "host"),
            Loss::CutOff => (PEER_TIMEOUT + SLACK, "host"),
            _ => (KILL_DEADLINE, "process"),
        };
        assert!(delay < deadline, "told after {delay:?}");

        let names_the_call = |line: &&str| calls.iter().any(|call| line.contains(call));
        let lines: Vec<_> = warnings.lines().filter(names_the_call).collect();
        assert_eq!(lines.len(), 1, "{warnings}");
        let [ours, theirs] = &self.hosts;
        assert_contains(lines[0], ours);
        assert_contains(&lines[0].replacen(ours, "", 1), theirs);
        assert_contains(
            lines[0],
            &format!("({}", self.context.properties(0).unwrap().name.unwrap()),
        );
        assert_contains(lines[0], cause);
        assert_contains(lines[0], "probably");

        again();
        let repeated = log::take_warnings();
        assert!(!repeated.iter().any(|line| names_the_call(&&line[..])), "{repeated:#?}");
        self.rank.tell(&[]);
    }
}

fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap()
}

#[track_caller]
fn assert_remote<T>(result: Result<T>) {
    assert_eq!(result.err().and_then(|error| error.code()), Some(Code::RemoteError));
}

/// Rank 1 vanishes once `done` messages are through. With none, it has posted nothing.
fn lose_a_stream(fabric: Fabric, loss: Loss, survivor_sends: bool, done: usize) {
    Scene::play(fabric, loss, |scene @ Scene { rank, context, .. }| {
        let mut stream = Stream::open(rank, context, survivor_sends == (rank.index == 0));
        stream.carry(&Message::assortment());
        stream.retire();
        stream.add(&Message::series(vec![MIB; 2 + 6 * done]));
        rank.barrier();
        if rank.index == 1 {
            stream.run_to(done).unwrap();
            return scene.vanish();
        }
        let bystanders = [context, &rank.init()].map(|context| connect_locally(context, 0));
        scene.assert_told(stream.finish(), &["isend", "irecv", "test"], || {
            let Stream { slots, requests, done, end } = &mut stream;
            for (request, slot) in requests.iter_mut().zip(&*slots).skip(*done) {
                // What had finished before the failure stays finished.
                match end.test(request) {
                    Ok(Some(sizes)) if !survivor_sends => slot.assert_received(sizes[0]),
                    Ok(Some(_)) => {}
                    unfinished => assert_remote(unfinished),
                }
            }
            assert_remote(end.post(slots.last().unwrap()));
        });
        bystanders.iter().for_each(|(sender, receiver)| assert_carries(sender, receiver));
        drop(stream);
        assert_works(&rank.init());
    });
}

/// Rank 1 vanishes with a round of operations in flight each way, or with none.
fn lose_a_gin_rank(fabric: Fabric, loss: Loss, is_busy: bool) {
    Scene::play(fabric, loss, |scene @ Scene { rank, context, .. }| {
        let mut party = Party::join(rank, Host);
        party.run(1).unwrap();
        rank.barrier();
        if rank.index == 1 {
            is_busy.then(|| party.start_round().unwrap());
            return scene.vanish();
        }
        let (mut bystander, net) = (Party::alone(Host).unwrap(), connect_locally(context, 0));
        let result =
            if is_busy { party.run(1) } else { wait(|| party.proxy.turn().map(|()| false)) };
        scene.assert_told(result, &["rogress", "test", "iput", "iget"], || {
            assert_remote(party.proxy.progress());
            assert_remote(party.signal_round());
            assert_eq!(party.proxy.has_error(), Ok(Some(true)));
        });
        drop(party);
        bystander.run(1).unwrap();
        assert_carries(&net.0, &net.1);
    });
}

macro_rules! for_each_loss {
    ($($module:ident: $loss:expr),*) => {$(
        mod $module {
            use super::*;

            on_both_fabrics! {
                a_waiting_receiver_is_told: |fabric| lose_a_stream(fabric, $loss, false, 0);
                a_sender_without_a_grant_is_told: |fabric| lose_a_stream(fabric, $loss, true, 0);
                a_receiver_in_mid_transfer_is_told: |fabric| lose_a_stream(fabric, $loss, false, 2);
                a_sender_in_mid_transfer_is_told: |fabric| lose_a_stream(fabric, $loss, true, 2);
                an_idle_gin_rank_is_told: |fabric| lose_a_gin_rank(fabric, $loss, false);
                a_busy_gin_rank_is_told: |fabric| lose_a_gin_rank(fabric, $loss, true);
            }
        }
    )*};
}

for_each_loss!(killed: Loss::Killed, cut_off: Loss::CutOff);

/// A data loader is such a child.
#[test]
fn a_forked_child_does_not_hide_its_parents_death() {
    lose_a_stream(Fabric::Tcp, Loss::Outlived, false, 0);
}

/// The write never starts, since the rail cannot connect. So its buffer can go without an abort.
#[test]
fn a_send_that_waited_for_a_dead_peer_on_a_thread_spares_other_comms() {
    run_with_a_victim(Fabric::Tcp.pair().with_rail_threads(), |rank| {
        let (context, peer) = (rank.init(), Process::of_the_peer(rank));
        let mut stream = Stream::open(rank, &context, rank.index == 0);
        // Once the first is through, the grant of the second has come too.
        stream.add(&Message::series([9 * KIB, MIB]));
        if rank.index == 1 {
            stream.run_to(1).unwrap();
            rank.barrier();
            return hosts::die();
        }
        let large = stream.slots.pop().unwrap();
        stream.finish().unwrap();
        let (sender, receiver) = connect_locally(&context, 0);
        rank.barrier();
        peer.await_death();
        stream.slots.push(large);
        assert_fails(Code::RemoteError, stream.finish());
        drop(stream);
        assert_carries(&sender, &receiver);
    });
}

/// Many jobs exit without destroying their communicators, some ranks long before others.
fn let_a_gin_rank_exit(fabric: Fabric) {
    fabric.pair().run(|rank| {
        if rank.index == 1 && !rank.is_child() {
            return assert_eq!(rank.spawn_child(&[]).unwrap_err().code(), Some(0));
        }
        let mut party = Party::join(rank, Host);
        party.run(1).unwrap();
        rank.barrier();
        if rank.index == 1 {
            std::process::exit(0);
        }
        keep_polling(PEER_TIMEOUT + SLACK, || party.proxy.turn().unwrap());
        assert_eq!(party.proxy.has_error(), Ok(Some(false)));
    });
}

on_both_fabrics! {
    a_gin_rank_that_exits_well_has_not_died: let_a_gin_rank_exit;
}

#[test]
fn a_connect_that_is_never_answered_names_the_security_group() {
    let test = Fabric::Efa.pair().env("EFA_SIM_FAULTS", "host 1 unreachable");
    test.env("WEFT_CONNECT_TIMEOUT", "2s").run(|rank| {
        let context = rank.init();
        let (_listener, handle) = context.listen(0).unwrap();
        rank.tell(&handle.bytes());
        let mut handle = rank.hear_handle();
        let net = wait(|| context.connect(0, &mut handle).map(|comm| comm.is_some()));
        assert_contains(&assert_fails(Code::RemoteError, net), "security group");
        assert_contains(&assert_fails(Code::RemoteError, party::connect(rank)), "security group");
        rank.barrier();
    });
}
