//! Paths between two living peers that fail one after another, or that never come up.

use std::fs::File;
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use weft_host::MemoryKind::Host;
use weft_host::{Code, log};
use weft_tests::{KIB, MIB, Message, Rank};

use super::hosts::{Process, stop};
use super::party::Party;
use super::sites::Site;
use super::stream::Stream;
use super::{PEER_TIMEOUT, keep_polling, wait};

/// How long after `WEFT_PEER_TIMEOUT` a connection that cannot be made has failed at both ends.
const GRACE: Duration = Duration::from_secs(6);

/// Takes each rail down and up again, twice round, while both ranks repeat the `batch` that `start`
/// gives them. No two rails are ever down together.
fn fail_in_turn<B: FnMut()>(site: Site, start: impl Fn(&Rank) -> B + Sync) {
    const OUTAGE: Duration = Duration::from_millis(200);
    site.hosts(2).env("EFA_SIM_TIMEOUT_MS", "50").run(|rank| {
        let mut batch = start(rank);
        batch();
        let network = rank.network();
        let outages = move || {
            for nic in (0..site.nics()).cycle().take(2 * site.nics()) {
                network.inject(&format!("nic {nic} down")).unwrap();
                thread::sleep(OUTAGE);
                network.inject(&format!("nic {nic} up")).unwrap();
                thread::sleep(OUTAGE / 10);
            }
        };
        let outages = (rank.index == 0).then(|| thread::spawn(outages));
        let mut is_over = false;
        while !is_over {
            batch();
            is_over = outages.as_ref().is_some_and(|it| it.is_finished());
            rank.tell(&[is_over.into()]);
            is_over |= rank.hear() == [1];
        }
        batch();
        rank.barrier();
        let warnings = log::take_warnings();
        assert!(warnings.iter().all(|it| it.contains("rail ")), "{warnings:#?}");
        let has_failed = warnings.iter().any(|it| it.contains("has failed"));
        assert!(rank.index == 1 || has_failed, "no outage hit the traffic");
    });
}

fn messages(rank: &Rank) -> impl FnMut() + use<> {
    let mut stream = Stream::open(rank, &rank.init(), rank.index == 0);
    move || {
        stream.carry(&Message::series([8, MIB + 1, 8 * KIB, 600 * KIB]));
        stream.retire();
    }
}

fn gin(rank: &Rank) -> impl FnMut() + use<> {
    let mut party = Party::join(rank, Host);
    move || party.run(1).unwrap()
}

/// Leaves this process no descriptor, for as long as the files live.
fn use_up_descriptors() -> Vec<File> {
    let limit = Rlimit { current: Some(256), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).unwrap();
    (0..).map_while(|_| File::open("/dev/null").ok()).collect()
}

/// A stream whose first large message is yet to go, for which tcp makes a connection.
fn before_the_first_write(rank: &Rank) -> Stream {
    let mut stream = Stream::open(rank, &rank.init(), rank.index == 0);
    stream.add(&Message::series([MIB]));
    rank.barrier();
    stream
}

fn refuse_the_data_connection(site: Site) {
    site.hosts(2).run(|rank| {
        let mut stream = before_the_first_write(rank);
        let files = (rank.index == 1).then(use_up_descriptors);
        let start = Instant::now();
        let result = wait(|| {
            assert!(start.elapsed() < PEER_TIMEOUT + GRACE, "no error after {:?}", start.elapsed());
            stream.step().map(|()| stream.done > 0)
        });
        drop(files);
        let error = result.expect_err("the message arrived");
        assert!(matches!(error.code(), Some(Code::RemoteError | Code::SystemError)), "{error}");
        assert_ne!(log::take_warnings(), [""; 0], "no warning explains this: {error}");
        // Neither closes before both have failed, which would tell the other.
        rank.barrier();
        drop(stream);
        log::take();
    });
}

/// To the sender's provider this looks the same.
fn stop_before_the_data_connection(site: Site) {
    site.hosts(2).run(|rank| {
        let (peer, mut stream) = (Process::of_the_peer(rank), before_the_first_write(rank));
        if rank.index == 1 {
            keep_polling(Duration::from_millis(100), || stream.step().unwrap());
            stop();
        } else {
            peer.await_stop();
            keep_polling(PEER_TIMEOUT + GRACE, || stream.step().unwrap());
            assert_eq!([stream.requests.len(), stream.done], [1, 0], "the write was not waiting");
            peer.resume();
        }
        stream.finish().unwrap();
        rank.barrier();
    });
}

on_sites! {
    messages_outlive_rails_that_fail_in_turn: |site| fail_in_turn(site, messages)
        => simulated_p5, simulated_p5en, emulated_p5en;
    gin_outlives_rails_that_fail_in_turn: |site| fail_in_turn(site, gin)
        => simulated_p5, simulated_p5en;
    a_data_connection_that_cannot_be_made_fails_both_ends: refuse_the_data_connection
        => tcp, tcp_with_threads;
    a_data_connection_waits_for_a_stopped_receiver: stop_before_the_data_connection
        => tcp, tcp_with_threads;
}
