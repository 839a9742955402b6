//! Communicators share a NIC's resources, and must not share their fate.

use std::sync::Arc;
use std::{mem, thread};

use weft_host::MemoryKind::{Cuda, Host};
use weft_host::{Code, Context, Memory, Pattern, Plugin, Version, log};
use weft_tests::{KIB, MIB, Message, Rank, Rig, Test, finish, for_a_while, outcome, post, until};

use crate::faults::hosts::{Process, stop};
use crate::faults::sites::{Site, finish_all};
use crate::faults::stream::{End, Stream};
use crate::faults::{RAILS, wait};
use crate::{assert_contains, assert_fails};

/// The `commId` of the first communicator. No count or address in a message looks like it.
const FIRST_ID: u64 = 0xc0de_1d00;
/// Of a communicator that is to be aborted. A stream has fewer in flight, so it cannot finish.
const DOOMED_MESSAGES: usize = 12;

/// Which end of a communicator's connection aborts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Aborter {
    Receiver,
    Sender,
    Both,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Manner {
    /// `deregMr`, the close and `finalize`, as in `ncclCommAbort`.
    Plain,
    /// The same while the peer's process is stopped.
    PeerStopped,
    /// `finalize` alone, with the comm, its memory and a listener left as they are.
    Finalize,
}

/// One rank's communicators. Each has one connection, and those go both ways in turn.
struct Job<'a> {
    rank: &'a Rank,
    site: Site,
    plugin: Plugin,
    peer: Process,
    streams: Vec<Stream>,
    started: usize,
    messages: usize,
    /// What the aborted communicators had registered, which has been blank since.
    released: Vec<Arc<dyn Memory>>,
}

impl<'a> Job<'a> {
    fn new(rank: &'a Rank, site: Site) -> Self {
        let (plugin, peer) = (rank.load(), Process::of_the_peer(rank));
        let (streams, released) = (Vec::new(), Vec::new());
        Self { rank, site, plugin, peer, streams, started: 0, messages: 0, released }
    }

    /// Starts communicators until there are `count`.
    fn grow_to(&mut self, count: usize) {
        while self.streams.len() < count {
            let context = self.plugin.init(FIRST_ID + self.started as u64).unwrap();
            let sends = self.started % 2 == self.rank.index;
            self.streams.push(Stream::open(self.rank, &context, sends));
            self.started += 1;
        }
    }

    /// Messages that no other communicator has.
    fn messages(&mut self, sizes: &[usize]) -> Vec<Message> {
        self.messages += sizes.len();
        (self.messages - sizes.len()..).zip(sizes).map(|(id, &it)| Message::new(id, it)).collect()
    }

    /// Gives every communicator messages of these sizes, and posts what can be posted.
    fn start_traffic(&mut self, sizes: &[usize]) {
        for index in 0..self.streams.len() {
            let messages = self.messages(sizes);
            self.streams[index].add(&messages);
            self.streams[index].step().unwrap();
        }
    }

    #[track_caller]
    fn finish_traffic(&mut self) {
        finish_all(&mut self.streams).expect("a communicator that nobody aborted has failed");
        self.rank.barrier();
        self.streams.iter_mut().for_each(Stream::retire);
    }

    fn address_handles(&self) -> [u64; RAILS] {
        self.rank.counts(self.rank.index, |it| it.ahs)
    }

    /// Starts `count` communicators, and gives the address handles of the first alone and of all.
    fn fill(&mut self, count: usize) -> [[u64; RAILS]; 2] {
        // The first message has a stripe for every rail.
        [(1, 2 * MIB), (count, 20 * KIB)].map(|(count, size)| {
            self.grow_to(count);
            self.start_traffic(&[size, 8]);
            self.finish_traffic();
            let handles = self.address_handles();
            self.rank.barrier();
            handles
        })
    }

    /// Aborts the communicators at `places`, with their writes and everyone's messages in flight.
    /// The others must finish, and new ones take the place of those that are gone.
    fn abort(&mut self, places: &[usize], aborter: Aborter, manner: Manner) {
        eprintln!("-- {aborter:?} aborts {} from number {}, {manner:?}", places.len(), places[0]);
        let count = self.streams.len();
        let mut doomed: Vec<_> = places.iter().rev().map(|&it| self.streams.remove(it)).collect();
        for stream in &mut doomed {
            let size = (MIB / places.len()).max(32 * KIB);
            stream.add(&self.messages(&[size; DOOMED_MESSAGES]));
        }
        let (mut ours, mut theirs): (Vec<_>, Vec<_>) = doomed.into_iter().partition(|it| {
            let role = if sends(it) { Aborter::Sender } else { Aborter::Receiver };
            [role, Aborter::Both].contains(&aborter)
        });
        self.start_traffic(&[20 * KIB, 8]);
        slow_down(self.rank, self.site, 40);

        if manner == Manner::PeerStopped && ours.is_empty() {
            theirs[0].run_to(1).unwrap();
            stop();
        }
        if !ours.is_empty() {
            let under_way = wait(|| {
                // The other rank may have aborted its end already.
                theirs.iter_mut().for_each(|it| _ = it.step());
                ours.iter_mut().try_for_each(Stream::step)?;
                Ok(match manner {
                    Manner::PeerStopped => self.peer.is_stopped(),
                    _ => ours.iter().any(|it| it.done > 0),
                })
            });
            assert!(under_way.is_ok() || aborter == Aborter::Both, "{under_way:?}");
            self.streams.iter_mut().try_for_each(Stream::step).unwrap();
            ours.into_iter().for_each(|stream| self.release(stream, manner));
            self.rank.network().inject("clear").unwrap();
            self.peer.resume();
        }
        // A stream checks each message that is done, so it shows a send that was read too late.
        for mut stream in theirs {
            let error = stream.finish().expect_err("the peer of an aborted communicator finished");
            assert_eq!(error.code(), Some(Code::RemoteError), "{error}");
            self.release(stream, Manner::Plain);
        }
        self.finish_traffic();
        log::take();
        self.grow_to(count);
        self.assert_untouched();
    }

    fn release(&mut self, stream: Stream, manner: Manner) {
        let context = stream.end.context().clone();
        let memories: Vec<_> = stream.slots.iter().map(|it| Arc::clone(&it.memory)).collect();
        if manner == Manner::Finalize {
            mem::forget((stream, context.listen(0).unwrap()));
            finalize_in_use(context);
            memories.iter().for_each(blank);
        } else {
            for slot in stream.slots {
                slot.registration.deregister().unwrap();
                blank(&slot.memory);
            }
            stream.end.close().unwrap();
            context.finalize().unwrap();
        }
        self.released.extend(memories);
    }

    #[track_caller]
    fn assert_untouched(&self) {
        for memory in &self.released {
            let untouched = Pattern::Blank.check(&**memory, 0..memory.size());
            untouched.expect("a write landed in the memory of an aborted communicator");
        }
    }
}

fn sends(stream: &Stream) -> bool {
    matches!(stream.end, End::Sender(_))
}

fn blank(memory: &Arc<dyn Memory>) {
    Pattern::Blank.fill(&**memory, 0..memory.size());
}

/// Finalizes a communicator whose comms and listeners have been forgotten.
fn finalize_in_use(context: Context) {
    // SAFETY: the context came from `init`, and nothing of it is used or dropped again.
    unsafe { context.table().finalize(context.raw()) }.unwrap();
    mem::forget(context);
}

/// Holds the first device of each host to so many MB/s, so that writes stay in flight.
fn slow_down(rank: &Rank, site: Site, rate: usize) {
    for nic in 0..site.nics() {
        let fault = format!("host {} nic {nic} slow {}", rank.index, rate / site.nics());
        rank.network().inject(&fault).unwrap();
    }
    rank.barrier();
}

/// Two hosts with GPU memory where the rig has it. Those with `efa-direct` have few queue pairs.
///
/// An eviction closes the source of a write that does not end. The simulator takes that for misuse
/// unless it is told otherwise, but libfabric's own `mr_abort` test does so on `efa-direct`.
fn crowded(site: Site) -> Test {
    let buffers = if matches!(site, Site::Simulated(_)) { Cuda } else { Host };
    let test = site.hosts_with(2, buffers).env("EFA_SIM_TOLERATE", "28");
    if site.profile() == Some("p4d") { test } else { test.env("EFA_SIM_MAX_QPS", "16") }
}

fn communicators(site: Site) -> usize {
    if site.profile() == Some("p4d") { 40 } else { 100 }
}

fn abort_among_many(site: Site) {
    let count = communicators(site);
    let (first, middle, last) = (0, count / 2, count - 1);
    let half: Vec<_> = (0..count).filter(|place| place % 4 < 2).collect();
    crowded(site).run(|rank| {
        let mut job = Job::new(rank, site);
        job.fill(count);
        job.abort(&[last], Aborter::Receiver, Manner::Plain);
        job.abort(&[first], Aborter::Sender, Manner::Plain);
        job.abort(&[middle], Aborter::Both, Manner::Plain);
        job.abort(&[first], Aborter::Receiver, Manner::PeerStopped);
        job.abort(&[last], Aborter::Sender, Manner::PeerStopped);
        job.abort(&[middle], Aborter::Receiver, Manner::Finalize);
        job.abort(&[middle], Aborter::Sender, Manner::Finalize);
        job.abort(&half, Aborter::Receiver, Manner::Plain);
        job.abort(&half, Aborter::Sender, Manner::Plain);
        job.start_traffic(&[20 * KIB, 8]);
        job.finish_traffic();
        job.assert_untouched();
    });
}

fn count_address_handles(site: Site) {
    let limits: &[&str] = if site.profile() == Some("p4d") { &["256"] } else { &["16", "256"] };
    for limit in limits {
        site.hosts(2).env("EFA_SIM_MAX_QPS", limit).run(|rank| {
            let [one, all] = Job::new(rank, site).fill(communicators(site));
            assert!(one[..site.nics()].iter().all(|&count| count > 0), "{one:?}");
            assert_eq!(all, one, "the address handles of each NIC, with {limit} queue pairs");
        });
    }
}

/// Both communicators register all of one buffer at each end, and each moves a half of it. The
/// registration that lives on must not keep the other's writes landing.
fn abort_beside_the_same_buffer(site: Site) {
    const HALF: usize = 4 * MIB;
    let [lost, kept] = [0..HALF, HALF..2 * HALF];
    crowded(site).run(|rank| {
        let plugin = rank.load();
        let open = |id| Stream::open(rank, &plugin.init(id).unwrap(), rank.index == 0).end;
        let [doomed, spared] = [FIRST_ID, FIRST_ID + 1].map(open);
        let memory = Rig::current().memory(2 * HALF);
        blank(&memory);
        if rank.index == 0 {
            Pattern::Seeded(0).fill(&*memory, lost.clone());
            Pattern::Seeded(1).fill(&*memory, kept.clone());
        }
        let [first, second] =
            [&doomed, &spared].map(|it| it.register(&memory, 0..2 * HALF).unwrap());
        let written = || rank.counts::<RAILS>(0, |it| it.write_bytes).iter().sum::<u64>();
        let before = written();
        slow_down(rank, site, 4);
        let start = |end: &End, region| match end {
            End::Sender(comm) => post(|| comm.isend(region)),
            End::Receiver(comm) => post(|| comm.irecv(&[region])),
        };
        let mut request = start(&doomed, first.region(lost.clone()));
        let other = start(&spared, second.region(kept.clone()));
        if rank.index == 0 {
            assert_fails(Code::RemoteError, outcome(&doomed, request));
        } else {
            until(|| {
                assert_eq!(doomed.test(&mut request), Ok(None), "it ended before the abort");
                (written() > before).then_some(())
            });
        }
        first.deregister().unwrap();
        Pattern::Blank.fill(&*memory, lost.clone());
        drop(doomed);
        rank.network().inject("clear").unwrap();
        assert_eq!(finish(&spared, other), [HALF]);
        rank.barrier();
        for_a_while(|| {});
        Pattern::Blank.check(&*memory, lost.clone()).unwrap();
        Pattern::Seeded(1).check(&*memory, kept.clone()).unwrap();
        log::take();
    });
}

/// The path is down for longer than an eviction waits, and comes back before the write times out.
fn abort_with_a_write_that_is_stuck(site: Site) {
    crowded(site).env("EFA_SIM_TIMEOUT_MS", "60000").run(|rank| {
        let mut job = Job::new(rank, site);
        job.fill(2);
        let doomed = job.streams.remove(0).end;
        let memory = Rig::current().memory(MIB);
        blank(&memory);
        let registration = doomed.register(&memory, 0..MIB).unwrap();
        let cut = |state| {
            let faults: Vec<_> = (0..RAILS).map(|nic| format!("nic {nic} {state}")).collect();
            rank.network().inject(&faults.join(";")).unwrap();
        };
        match &doomed {
            End::Sender(comm) => {
                rank.barrier();
                for_a_while(|| {});
                cut("down");
                post(|| comm.isend(registration.region(0..MIB)));
                registration.deregister().unwrap();
                Pattern::Seeded(1).fill(&*memory, 0..MIB);
                cut("up");
                rank.barrier();
            }
            End::Receiver(comm) => {
                let mut request = post(|| comm.irecv(&[registration.region(0..MIB)]));
                assert_eq!(comm.test(&mut request), Ok(None));
                rank.barrier();
                rank.barrier();
                for_a_while(|| {});
                Pattern::Blank.check(&*memory, 0..MIB).expect("released memory was sent");
                assert_fails(Code::RemoteError, outcome(&doomed, request));
                drop(registration);
            }
        }
        drop(doomed);
        job.start_traffic(&[20 * KIB, 8]);
        job.finish_traffic();
        log::take();
    });
}

/// Only closing the endpoint takes the grant back, though another communicator shares it.
fn finalize_with_a_buffer_granted(site: Site) {
    site.hosts(2).env_of(1, "WEFT_MAX_QUEUE_PAIRS", "1").run(|rank| {
        let plugin = rank.load();
        let open = |id| Stream::open(rank, &plugin.init(id).unwrap(), rank.index == 0);
        let [mut doomed, other] = [FIRST_ID, FIRST_ID + 1].map(open);
        doomed.add(&Message::series([20 * KIB]));
        let memory = Arc::clone(&doomed.slots[0].memory);
        if rank.index == 1 {
            for_a_while(|| doomed.step().unwrap());
            finalize_in_use(doomed.end.context().clone());
            drop(doomed);
            blank(&memory);
            rank.barrier();
            rank.barrier();
            for_a_while(|| {});
            Pattern::Blank.check(&*memory, 0..memory.size()).unwrap();
        } else {
            rank.barrier();
            assert_fails(Code::RemoteError, doomed.finish());
            rank.barrier();
            drop(doomed);
        }
        drop(other);
        log::take();
    });
}

/// Its endpoints live on for another communicator, and must not answer for it.
fn dial_a_finalized_communicator(site: Site) {
    crowded(site).run(|rank| {
        let mut job = Job::new(rank, site);
        job.fill(2);
        let context = job.plugin.init(0).unwrap();
        if rank.index == 0 {
            let (listener, handle) = context.listen(0).unwrap();
            listener.abandon();
            context.finalize().unwrap();
            rank.tell(&handle.bytes());
        } else {
            let mut handle = rank.hear_handle();
            assert_fails(Code::RemoteError, until(|| context.connect(0, &mut handle).transpose()));
        }
        job.start_traffic(&[20 * KIB, 8]);
        job.finish_traffic();
    });
}

/// Where only closing an endpoint stops a write, sharing is the last resort.
fn exhaust_the_efa_fabric(site: Site, table: Version) {
    const LIMIT: usize = 6;
    let test = Test::pair().on(site.profile().unwrap(), Host).tables(&[table]);
    test.only_on_device().env("EFA_SIM_MAX_QPS", &LIMIT.to_string()).run(|rank| {
        let (plugin, mut streams, mut names) = (rank.load(), Vec::new(), Vec::new());
        for number in 0..=LIMIT {
            let (id, name) = (FIRST_ID + number as u64, format!("proxy-{number}"));
            let (context, channel, sends) =
                (plugin.init(id).unwrap(), rank.channel(&name), rank.index == 1);
            // Before v11 it is the thread that stands for a communicator.
            let open = move || {
                // SAFETY: it takes nothing.
                (Stream::open(&channel, &context, sends), unsafe { libc::gettid() })
            };
            let thread = thread::Builder::new().name(name.clone()).spawn(open).unwrap();
            let (stream, thread) = thread.join().unwrap();
            streams.push(stream);
            names = match table.has_contexts() {
                true => vec![format!("{id:#x}")],
                false => vec![name, thread.to_string()],
            };
            let held = rank.network().counts(rank.index, 0).qps as usize;
            assert_eq!(
                held,
                LIMIT.min(number + 1),
                "the queue pairs of {} communicators",
                number + 1
            );
            let warnings = log::take_warnings();
            assert_eq!(warnings.len(), usize::from(number == LIMIT), "{warnings:#?}");
            warnings.iter().for_each(|warning| assert_contains(warning, "share"));
        }

        let mut doomed = streams.pop().unwrap();
        doomed.add(&Message::series([MIB]));
        streams.iter_mut().for_each(|it| it.add(&Message::series([20 * KIB])));
        rank.barrier();
        let victim = if rank.index == 0 {
            for_a_while(|| doomed.step().unwrap());
            drop(doomed);
            log::take();
            let victim = streams.iter_mut().position(|it| it.step().is_err());
            let victim = victim.expect("the communicator that shared the endpoint goes on");
            let warning = log::take_warnings().join("\n");
            assert_contains(&warning, "abort");
            assert!(names.iter().any(|it| warning.contains(it)), "none of {names:?} in {warning}");
            rank.tell(&[victim as u8]);
            victim
        } else {
            // Its own abort would take a communicator at this end with it.
            mem::forget(doomed);
            rank.hear()[0].into()
        };
        mem::forget(streams.remove(victim));
        finish_all(&mut streams).expect("a communicator with an endpoint of its own has failed");
        rank.barrier();
        drop(streams);
        log::take();
    });
}

on_sites! {
    an_abort_harms_no_other_communicator: abort_among_many
        => emulated_p5, emulated_p4d, simulated_p5;
    communicators_use_as_many_address_handles_as_one: count_address_handles
        => emulated_p5, emulated_p4d;
    an_abort_spares_a_communicator_with_the_same_buffer: abort_beside_the_same_buffer
        => emulated_p5, simulated_p5;
    an_abort_takes_back_a_write_that_is_stuck: abort_with_a_write_that_is_stuck
        => emulated_p5, simulated_p5;
    a_finalize_takes_back_its_grants_on_a_shared_endpoint: finalize_with_a_buffer_granted
        => emulated_p4d;
    a_finalize_ends_the_listeners_that_it_finds: dial_a_finalized_communicator => emulated_p5;
    a_victim_is_told_which_communicator_aborted: |site| exhaust_the_efa_fabric(site, Version::V12)
        => emulated_p4d;
    a_victim_is_told_which_thread_aborted: |site| exhaust_the_efa_fabric(site, Version::V8)
        => emulated_p4d;
}
