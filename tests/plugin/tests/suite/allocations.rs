//! The steady path allocates nothing.
//!
//! The example `counting_malloc` is preloaded, and counts the allocations of the plugin's own code.
//! Those of libfabric and its providers are not counted. One thread drives both ends, so that the
//! test decides which path each message takes.

use std::ffi::c_void;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, mem};

use libloading::os::unix::Library;
use weft_host::{Comm, RecvComm, Request, SendComm, Version};
use weft_tests::{
    KIB, MIB, Message, Rank, Slot, Test, artifacts, connect_locally, flush, post, until,
};

/// Each path is taken this often to warm up, and then this often while allocations are counted.
const REPEATS: usize = 40;
const WINDOW: usize = 8;

static COUNTER: LazyLock<PathBuf> = LazyLock::new(|| match env::var_os("PLUGIN_TEST_EXAMPLES") {
    Some(folder) => PathBuf::from(folder).join("libcounting_malloc.so"),
    None => artifacts::build(
        &["--package=weft-tests", "--example=counting_malloc"],
        "examples/libcounting_malloc.so",
    ),
});

fn counted() -> Test {
    let folder = COUNTER.parent().unwrap().to_str().unwrap();
    let test = Test::solo().tables(&[Version::V11]).env("PLUGIN_TEST_EXAMPLES", folder);
    // Keep the library that the emulated device preloads.
    let others = env::var("LD_PRELOAD").unwrap_or_default();
    test.env("LD_PRELOAD", &format!("{}:{others}", COUNTER.display()))
}

/// How often the plugin allocates during `work`.
fn allocations(work: impl FnOnce()) -> usize {
    // SAFETY: the plugin is open already, and the types are those of the example's functions.
    unsafe {
        let (plugin, process) = (Library::new(artifacts::library()).unwrap(), Library::this());
        let table = plugin.get::<*const c_void>(b"ncclNetPlugin_v11").unwrap();
        let start = process.get::<extern "C" fn(*const c_void)>(b"start_counting").unwrap();
        let stop = process.get::<extern "C" fn() -> usize>(b"stop_counting").unwrap();
        start(*table);
        work();
        stop()
    }
}

/// One connection, with a message's buffers.
struct Route {
    from: Slot,
    to: Slot,
    sender: SendComm,
    receiver: RecvComm,
}

/// A request and its comm. The request becomes `None` when it is done.
type Pending<'a> = (&'a Comm, Option<Request>);

impl Route {
    fn new((sender, receiver): (SendComm, RecvComm), message: Message) -> Self {
        let (from, to) = (Slot::outgoing(&sender, message), Slot::incoming(&receiver, message));
        Self { from, to, sender, receiver }
    }

    /// Posts a send, and meanwhile polls `others`, which may hold its grant back.
    fn send<'a>(&'a self, others: &mut [Pending]) -> Pending<'a> {
        let request = post(|| {
            let request = self.sender.isend(self.from.region())?;
            if request.is_none() {
                poll(others);
            }
            Ok(request)
        });
        (&self.sender, Some(request))
    }

    fn receive(&self) -> Pending<'_> {
        (&self.receiver, Some(post(|| self.receiver.irecv(&[self.to.region()]))))
    }

    /// The send is posted before there is a receive.
    fn send_early(&self) {
        let sending = self.send(&mut []);
        finish(&mut [sending, self.receive()]);
    }

    /// All the receives are posted first.
    fn stream(&self) {
        let mut pending: Vec<_> = (0..WINDOW).map(|_| self.receive()).collect();
        for _ in 0..WINDOW {
            let sending = self.send(&mut pending);
            pending.push(sending);
        }
        finish(&mut pending);
        flush(&self.to.registration, self.to.range.clone());
    }
}

/// Tests each request once, and says whether all are done.
fn poll(pending: &mut [Pending]) -> bool {
    for (comm, request) in &mut *pending {
        request.take_if(|request| comm.test(request).unwrap().is_some());
    }
    pending.iter().all(|(_, request)| request.is_none())
}

fn finish(pending: &mut [Pending]) {
    until(|| poll(pending).then_some(()));
}

/// Counts the allocations of each path, once the path is warm.
struct Meter<W> {
    writes: W,
    /// Whether one counted stretch may still be repeated. A thread allocates the first time that it
    /// has to wait for a lock, and the background thread may hold a lock at any moment.
    has_excuse: bool,
}

impl<W: Fn() -> Option<u64>> Meter<W> {
    /// Checks that `way` allocates nothing, and returns the RDMA writes of one call of it.
    #[track_caller]
    fn assert_steady(&mut self, name: &str, mut way: impl FnMut()) -> Option<usize> {
        let mut stretch = || (0..REPEATS).for_each(|_| way());
        stretch();
        let before = (self.writes)();
        let mut count = allocations(&mut stretch);
        let writes = before.zip((self.writes)()).map(|(from, to)| (to - from) as usize / REPEATS);
        if count > 0 && mem::take(&mut self.has_excuse) {
            count = allocations(stretch);
        }
        assert_eq!(count, 0, "allocations for {name}; the stack of the first is above");
        writes
    }
}

/// `writes` gives the RDMA writes so far, where the rig counts them.
fn every_way(rank: &Rank, writes: impl Fn() -> Option<u64>) {
    let context = rank.init();
    let route = |message| Route::new(connect_locally(&context, 0), message);
    let mut routes = Vec::new();
    let small = Message::new(0, KIB).on_host();
    let messages = [small, small, small, Message::new(1, 20 * KIB), Message::new(2, MIB)];
    let count = allocations(|| routes.extend(messages.map(route)));
    assert!(count > 0, "the counter misses even the allocations of connecting");
    let [eager, ping, pong, written, striped] = &routes[..] else { unreachable!() };

    let mut meter = Meter { writes, has_excuse: true };
    let writes = meter.assert_steady("eager messages", || eager.send_early());
    assert_eq!(writes.unwrap_or(0), 0);
    let writes = meter.assert_steady("delivered messages", || {
        // The first grant arrives, and the second waits to leave with the message.
        let mut pinged = [ping.receive()];
        poll(&mut pinged);
        poll(&mut pinged);
        let ponged = pong.receive();
        let [pinged] = pinged;
        finish(&mut [pinged, ping.send(&mut [])]);
        finish(&mut [ponged, pong.send(&mut [])]);
    });
    assert!(writes.is_none_or(|writes| writes < 2), "one of each two is delivered");
    let writes = meter.assert_steady("written messages", || written.stream());
    assert!(writes.is_none_or(|writes| writes == WINDOW));
    let writes = meter.assert_steady("striped messages", || striped.stream());
    assert!(writes.is_none_or(|writes| writes > WINDOW));

    let mut waiting = [written.receive()];
    meter.assert_steady("an idle test", || assert!(!poll(&mut waiting)));
    let sending = written.send(&mut waiting);
    let [waiting] = waiting;
    finish(&mut [waiting, sending]);
    for Route { to, .. } in &routes {
        to.assert_received(to.message.size);
    }
}

#[test]
fn no_way_of_a_message_allocates_on_tcp() {
    counted().only_on_tcp().env("WEFT_RAILS", "2").run(|rank| every_way(rank, || None));
}

mod efa {
    use weft_host::MemoryKind;

    use super::*;

    #[test]
    fn no_way_of_a_message_allocates() {
        for (profile, buffers) in [("p5", MemoryKind::Host), ("p6e-gb200", MemoryKind::Cuda)] {
            counted().on(profile, buffers).env("EFA_SIM_FAST", "1").run(|rank| {
                let network = rank.network();
                every_way(rank, || {
                    Some(network.all_counts().iter().map(|(.., nic)| nic.writes).sum())
                });
            });
        }
    }
}
