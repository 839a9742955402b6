//! Many connects at once, many aborts in a row, and `fork`.

use std::time::Duration;
use std::{env, thread};

use rustix::process::{Pid, WaitOptions, waitpid};
use weft_host::MemoryKind::Host;
use weft_host::{Handle, MemoryKind, log};
use weft_tests::{KIB, Message, Rank, Test, connect_locally};

use super::holdings::Holdings;
use super::party::Party;
use super::shim::Shim;
use super::stream::{End, Stream, assert_works};
use super::{Fabric, RAILS, best_kind, efa_profile, on_machine, wait};

const CONNECTS: usize = 4096;
const CYCLES_VARIABLE: &str = "PLUGIN_TEST_CYCLES";
const DEFAULT_CYCLES: usize = 300;
/// Queues keep the room that they once needed. This is less than 10,000 of malloc's smallest blocks.
const HEAP_SLACK: usize = 256 * KIB;

/// Tries each of `items` in turn, over and over, until each has given an end.
fn establish<T>(mut items: Vec<T>, attempt: impl Fn(&mut T) -> Option<End>) -> Vec<Stream> {
    let mut ends: Vec<_> = items.iter().map(|_| None).collect();
    let established = wait(|| {
        for (item, end) in items.iter_mut().zip(&mut ends).filter(|(_, end)| end.is_none()) {
            *end = attempt(item);
        }
        Ok(ends.iter().all(Option::is_some))
    });
    established.unwrap();
    ends.into_iter().flatten().map(Stream::new).collect()
}

/// One post in four is refused at random.
fn connect_at_once(fabric: Fabric) {
    let test = match fabric.is_simulated() {
        true => fabric.pair().env("EFA_SIM_EAGAIN", "4"),
        false => Shim::Libfabric.under(fabric.pair()).env("FAILING_LIBFABRIC_EAGAIN", "4"),
    };
    test.run(|rank| {
        let context = rank.init();
        let mut streams = if rank.index == 0 {
            let handles = rank.hear().as_chunks().0.iter().copied().map(Handle::from).collect();
            establish(handles, |handle| context.connect(0, handle).unwrap().map(End::Sender))
        } else {
            let listeners: Vec<_> = (0..CONNECTS).map(|_| context.listen(0).unwrap()).collect();
            rank.tell(&listeners.iter().flat_map(|(_, it)| it.bytes()).collect::<Vec<_>>());
            establish(listeners, |(listener, _)| listener.accept().unwrap().map(End::Receiver))
        };
        assert_eq!(streams.len(), CONNECTS);
        // Each message is its own, so each connection must have found its own listener.
        for (id, stream) in streams.iter_mut().enumerate() {
            stream.add(&[Message::new(id, [8, 9 * KIB][id % 2])]);
            stream.step().unwrap();
        }
        let delivered = wait(|| {
            streams.iter_mut().filter(|it| it.done == 0).try_for_each(Stream::step)?;
            Ok(streams.iter().all(|it| it.done == 1))
        });
        delivered.unwrap();
        let refusals: u64 = match fabric.is_simulated() {
            false => Shim::Libfabric.load().refusals(),
            true => rank.counts::<RAILS>(rank.index, |it| it.queue_full).iter().sum(),
        };
        assert!(refusals > CONNECTS as u64 / 8, "{refusals} posts were refused");
        rank.barrier();
    });
}

/// Makes a communicator, and drops it with a transfer under way.
fn abort_a_connection(rank: &Rank, _: MemoryKind) {
    let (sender, receiver) = connect_locally(&rank.init(), 0);
    let mut streams = [End::Receiver(receiver), End::Sender(sender)].map(Stream::new);
    for stream in &mut streams {
        stream.add(&Message::series([8, 64 * KIB, 64 * KIB]));
    }
    // The receiver's last buffer is granted and never filled.
    streams[1].slots.pop();
    wait(|| streams.iter_mut().try_for_each(Stream::step).map(|()| streams[0].done > 0)).unwrap();
}

fn abort_a_group(_: &Rank, kind: MemoryKind) {
    Party::alone(kind).unwrap().start_round().unwrap();
}

fn cycle(fabric: Fabric, abort: fn(&Rank, MemoryKind)) {
    let cycles = env::var(CYCLES_VARIABLE).map_or(DEFAULT_CYCLES, |it| it.parse().unwrap());
    let (test, kind) = match fabric {
        Fabric::Tcp => (fabric.solo(), Host),
        Fabric::Efa => {
            let kind = best_kind(efa_profile());
            (on_machine(Test::solo(), efa_profile(), kind), kind)
        }
    };
    test.allowing(Duration::from_millis(400) * cycles as u32).run(|rank| {
        // As in a job, another communicator lives on.
        let first = rank.init();
        assert_works(&first);
        let run = |count| {
            for _ in 0..count {
                abort(rank, kind);
                log::take();
            }
        };
        run(20);
        let before = Holdings::take(rank);
        run(cycles);
        before.assert_same(rank);
        assert!(before.heap_growth() < HEAP_SLACK, "the heap grew by {}", before.heap_growth());
        assert_works(&first);
    });
}

on_both_fabrics! {
    four_thousand_connects_at_once_all_finish: connect_at_once;
    cycles_of_connect_and_abort_leave_nothing: |fabric| cycle(fabric, abort_a_connection);
    cycles_of_gin_and_abort_leave_nothing: |fabric| cycle(fabric, abort_a_group);
}

/// Each child lives through some of the traffic, closes its copies of the comms, and runs every exit handler.
fn fork_during_transfers(fabric: Fabric) {
    fabric.pair().run(|rank| {
        let mut stream = Stream::open(rank, &rank.init(), rank.index == 0);
        let mut party = Party::join(rank, Host);
        for _ in 0..5 {
            stream.add(&Message::assortment());
            stream.step().unwrap();
            party.start_round().unwrap();
            // SAFETY: the child only sleeps, closes and exits, which is what is under test.
            let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
                thread::sleep(Duration::from_millis(20));
                drop((stream, party));
                std::process::exit(0)
            };
            stream.finish().unwrap();
            party.finish_round().unwrap();
            let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
            assert_eq!(status.exit_status(), Some(0), "{status:?}");
        }
        rank.barrier();
    });
}

on_both_fabrics! {
    forking_disturbs_neither_messages_nor_gin: fork_during_transfers;
}
