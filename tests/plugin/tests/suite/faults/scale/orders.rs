//! Any legal order of sends and receives finishes. Rank 0 receives, and posts all that it can first.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use weft_host::{
    Context, Handle, HostMemory, MAX_GROUP, Memory, Pattern, Registration, Request, log,
};
use weft_tests::{Channel, KIB, Message, Rank, Test, post, receive_all, send_all};

use crate::faults::hosts::{Process, stop};
use crate::faults::sites::{Site, meet, work_until};
use crate::faults::stream::{End, Stream};
use crate::faults::{keep_polling, wait};

/// The receives that NCCL has in flight on a connection.
const DEPTH: usize = 8;
/// More than a packet holds, so that it has to wait for its grant.
const WRITTEN: usize = 8 * KIB + 8;
const SMALL: usize = 24;
/// How long a rank may go without finishing any message.
const PATIENCE: Duration = Duration::from_secs(15);

/// One end of a connection, with the buffers for a *round*: `DEPTH` receives of `group` messages.
struct Connection {
    registration: Registration,
    end: End,
    group: usize,
    /// Tells this round of this connection from all others.
    seed: u64,
    /// In messages.
    posted: usize,
    done: usize,
    requests: VecDeque<Request>,
}

impl Connection {
    fn new(end: End, group: usize) -> Self {
        let size = place(DEPTH * group - 1).end;
        let memory: Arc<dyn Memory> = Arc::new(HostMemory::new(size).unwrap());
        let registration = end.register(&memory, 0..size).unwrap();
        Self { registration, end, group, seed: 0, posted: 0, done: 0, requests: VecDeque::new() }
    }

    fn messages(&self) -> usize {
        DEPTH * self.group
    }

    fn pattern(&self, message: usize) -> Pattern {
        Pattern::Seeded(self.seed << 8 | message as u64)
    }

    fn start_round(&mut self, seed: usize) {
        (self.seed, self.posted, self.done) = (seed as u64, 0, 0);
        if matches!(self.end, End::Sender(_)) {
            let memory = self.registration.memory();
            (0..self.messages()).for_each(|it| self.pattern(it).fill(memory, place(it)));
        }
    }

    fn is_done(&self) -> bool {
        self.done == self.messages()
    }

    /// Posts what it can, and checks what has finished. Returns whether anything has.
    fn step(&mut self) -> bool {
        let region = |it| self.registration.region(place(it)).tagged((it % self.group) as i32);
        while self.posted < self.messages() {
            let (request, count) = match &self.end {
                End::Sender(comm) => (comm.isend(region(self.posted)), 1),
                End::Receiver(comm) => {
                    let group: Vec<_> = (self.posted..).take(self.group).map(region).collect();
                    (comm.irecv(&group), self.group)
                }
            };
            let Some(request) = request.unwrap() else { break };
            self.requests.push_back(request);
            self.posted += count;
        }
        let before = self.done;
        while let Some(sizes) = self.requests.front_mut().and_then(|it| self.end.test(it).unwrap())
        {
            self.requests.pop_front();
            for size in sizes {
                assert_eq!(size, place(self.done).len());
                self.pattern(self.done)
                    .check(self.registration.memory(), place(self.done))
                    .unwrap();
                self.done += 1;
            }
        }
        self.done > before
    }
}

/// Where a message of a round lies. The first is too large to go without its grant.
fn place(message: usize) -> Range<usize> {
    match message {
        0 => 0..WRITTEN,
        _ => WRITTEN + (message - 1) * SMALL..WRITTEN + message * SMALL,
    }
}

/// Makes `count` connections at once to the rank behind `channel`.
pub fn connect_many(channel: &Channel, context: &Context, count: usize, sends: bool) -> Vec<End> {
    let mut ends: Vec<_> = (0..count).map(|_| None).collect();
    let mut establish = |attempt: &mut dyn FnMut(usize) -> Option<End>| {
        let established = wait(|| {
            let open = ends.iter_mut().enumerate().filter(|(_, end)| end.is_none());
            open.for_each(|(index, end)| *end = attempt(index));
            Ok(ends.iter().all(Option::is_some))
        });
        established.unwrap();
    };
    if sends {
        let note = channel.hear();
        let mut handles: Vec<_> = note.as_chunks().0.iter().copied().map(Handle::from).collect();
        establish(&mut |index| context.connect(0, &mut handles[index]).unwrap().map(End::Sender));
    } else {
        let listeners: Vec<_> = (0..count).map(|_| context.listen(0).unwrap()).collect();
        channel.tell(&listeners.iter().flat_map(|(_, it)| it.bytes()).collect::<Vec<_>>());
        establish(&mut |index| listeners[index].0.accept().unwrap().map(End::Receiver));
    }
    ends.into_iter().flatten().collect()
}

fn connect(
    rank: &Rank,
    context: &Context,
    peer: usize,
    count: usize,
    group: usize,
) -> Vec<Connection> {
    let ends = connect_many(&rank.channel_to(peer), context, count, rank.index > 0);
    ends.into_iter().map(|end| Connection::new(end, group)).collect()
}

/// Starts a round on each. A receiver posts its receives.
fn start_round(connections: &mut [Connection], round: usize) {
    let first = round * connections.len();
    for (seed, connection) in (first..).zip(connections) {
        connection.start_round(seed);
        if matches!(connection.end, End::Receiver(_)) {
            connection.step();
        }
    }
}

/// Goes round the connections, as NCCL's proxy does, until all are done.
#[track_caller]
fn finish(connections: &mut [Connection]) {
    let mut busy: Vec<_> = connections.iter_mut().collect();
    let mut last_progress = Instant::now();
    while !busy.is_empty() {
        for some in busy.chunks_mut(16) {
            if some.iter_mut().fold(false, |any, connection| connection.step() | any) {
                last_progress = Instant::now();
            }
            // The sender and the device may be waiting for this core.
            thread::yield_now();
        }
        busy.retain(|connection| !connection.is_done());
        assert!(last_progress.elapsed() < PATIENCE, "{} connections are stuck", busy.len());
    }
}

/// The sender finishes each connection, in `order`, before it touches the next.
#[track_caller]
fn serve(rank: &Rank, connections: &mut [Connection], order: &[usize]) {
    match rank.index {
        0 => finish(connections),
        _ => order.iter().for_each(|&index| finish(&mut connections[index..=index])),
    }
}

fn last_to_first(count: usize) -> Vec<usize> {
    (0..count).rev().collect()
}

/// The same on every run, so that a failure can be repeated.
fn shuffled(count: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).collect();
    order.sort_by_key(|&index| {
        let spread = (index as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        (spread ^ spread >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9)
    });
    order
}

/// Every connection takes a round trip of its own, so the rig adds no delays.
fn hosts(site: Site, ranks: usize) -> Test {
    site.hosts(ranks).env("EFA_SIM_JITTER_US", "0")
}

fn serve_out_of_order(site: Site, count: usize, group: usize, orders: &[fn(usize) -> Vec<usize>]) {
    hosts(site, 2).run(|rank| {
        let mut connections = connect(rank, &rank.init(), 1 - rank.index, count, group);
        for (round, order) in orders.iter().enumerate() {
            start_round(&mut connections, round);
            rank.barrier();
            serve(rank, &mut connections, &order(count));
        }
        rank.barrier();
    });
}

/// Rank 2 has been offered more buffers than a completion queue holds, and is stopped.
fn serve_beside_a_stopped_sender(site: Site) {
    const SERVED: usize = 16;
    let held = 512;
    hosts(site, 3).run(|rank| {
        let (context, processes) = (rank.init(), Process::of_every_rank(rank));
        let connect = |sender, count| match rank.index {
            0 => connect(rank, &context, sender, count, MAX_GROUP),
            index if index == sender => connect(rank, &context, 0, count, MAX_GROUP),
            _ => Vec::new(),
        };
        let (mut healthy, mut stalled) = (connect(1, SERVED), connect(2, held));
        start_round(&mut stalled, 1);
        if rank.index == 0 {
            keep_polling(Duration::from_millis(200), || assert!(!stalled[0].step()));
        }
        meet(rank, "offered", || {});
        if rank.index == 2 {
            stop();
        } else {
            processes[2].await_stop();
            start_round(&mut healthy, 0);
            serve(rank, &mut healthy, &last_to_first(SERVED));
            rank.announce("served", &[]);
        }
        if rank.index == 0 {
            work_until(rank, 1, "served", || {});
            processes[2].resume();
        }
        if rank.index != 1 {
            serve(rank, &mut stalled[held - SERVED..], &last_to_first(SERVED));
        }
        meet(rank, "done", || {});
        drop((healthy, stalled));
        log::take();
    });
}

/// Its place must be neither given to a later request nor waited for.
fn leave_a_request_untested(site: Site) {
    let sizes = [8, 9 * KIB, KIB, 0].into_iter().cycle().take(1000);
    let messages = Message::series([20 * KIB + 1, 9].into_iter().chain(sizes));
    let (early, later) = messages.split_at(2);
    site.hosts(2).run(|rank| {
        let mut stream = Stream::open(rank, &rank.init(), rank.index == 1);
        stream.add(early);
        let Stream { slots, end, .. } = &stream;
        let requests: Vec<_> = slots.iter().map(|slot| post(|| end.post(slot))).collect();
        match end {
            End::Sender(comm) => send_all(comm, later),
            End::Receiver(comm) => receive_all(comm, later),
        }
        for (slot, request) in slots.iter().zip(requests) {
            assert_eq!(weft_tests::finish(end, request), [slot.message.size]);
            if rank.index == 0 {
                slot.assert_received(slot.message.size);
            }
        }
        rank.barrier();
    });
}

on_sites! {
    four_thousand_connections_finish_in_any_order:
        |site| serve_out_of_order(site, 4096, 1, &[last_to_first, shuffled])
        => tcp, emulated_p5, emulated_p5en, emulated_p4d;
    connections_with_groups_finish_in_any_order:
        |site| serve_out_of_order(site, 400, MAX_GROUP, &[last_to_first, shuffled])
        => tcp, emulated_p5, emulated_p5en, emulated_p4d;
    a_stopped_sender_with_many_grants_holds_up_no_other: serve_beside_a_stopped_sender
        => tcp, emulated_p5, emulated_p4d;
    a_request_may_stay_untested_while_a_thousand_finish: leave_a_request_untested
        => tcp, simulated_p5;
}
