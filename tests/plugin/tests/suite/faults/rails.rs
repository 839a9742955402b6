//! One of four rails fails, recovers or is slow.

use std::env;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::net::{Shutdown, getpeername, shutdown};
use weft_host::MemoryKind::{Cuda, Host};
use weft_host::{Code, MemoryKind, Result, log};
use weft_tests::{KIB, MIB, Message, Rank, Test};

use super::party::Party;
use super::stream::Stream;
use super::{
    Fabric, KINDS, RAILS, closing_counts, keep_polling, on_p5, own_descriptors, rail_name, wait,
};
use crate::assert_fails;

const EVERY_RAIL: [usize; RAILS] = [0, 1, 2, 3];
/// How long the NICs retry here.
const RETRIES: Duration = Duration::from_millis(50);

fn machine(buffers: MemoryKind) -> Test {
    on_p5(buffers).env("EFA_SIM_TIMEOUT_MS", &RETRIES.as_millis().to_string())
}

/// Checked traffic from rank 0 to rank 1, in batches.
enum Traffic {
    Net(Stream, Vec<Message>),
    Gin(Party),
}

#[derive(Clone, Copy)]
enum Way {
    /// Messages of every size.
    Striped,
    /// Messages that fit a packet, which the sender may finish before they are received.
    Eager,
    Gin,
    /// GIN with all its data in packets, as where the NICs cannot reach the GPU.
    StagedGin,
}

impl Traffic {
    fn new(rank: &Rank, way: Way, buffers: MemoryKind) -> Self {
        let messages = match way {
            Way::Striped => {
                Message::series([8, MIB + 1, 8 * KIB, 0, 600 * KIB, 20 * KIB].repeat(3))
            }
            Way::Eager => Message::series([8, 8 * KIB, 0, KIB].repeat(16)),
            Way::Gin | Way::StagedGin => return Self::Gin(Party::join(rank, buffers)),
        };
        let is_eager_sender = matches!(way, Way::Eager) && rank.index == 0;
        let messages = messages.iter().map(|it| if is_eager_sender { it.on_host() } else { *it });
        Self::Net(Stream::open(rank, &rank.init(), rank.index == 0), messages.collect())
    }

    /// Moves a batch, and calls `midway` with some of it in flight, at a point that `seed` picks.
    #[track_caller]
    fn batch_with(&mut self, seed: usize, midway: impl FnOnce()) -> Result<()> {
        match self {
            Self::Net(stream, messages) => {
                let start = stream.done;
                stream.add(messages);
                stream.run_to(start + 1 + seed % 6)?;
                stream.step()?;
                midway();
                stream.finish()
            }
            Self::Gin(party) => {
                party.start_round()?;
                (0..seed % 6).try_for_each(|_| party.proxy.turn())?;
                midway();
                party.finish_round()
            }
        }
    }

    #[track_caller]
    fn batches(&mut self, count: usize) {
        (0..count).for_each(|_| self.batch_with(0, || {}).unwrap());
    }

    /// Checks that nothing has landed late.
    #[track_caller]
    fn retire(&mut self) {
        match self {
            Self::Net(stream, _) => stream.retire(),
            Self::Gin(party) => party.assert_blank(),
        }
    }

    /// Goes on until rank 0 has logged `what` of `rail`, at `level`.
    #[track_caller]
    fn until_logged(&mut self, rank: &Rank, level: log::Level, rail: usize, what: &str) {
        let is_it = |line: &log::Line| line.level == level && is_about(&line.text, rail, what);
        let logged = wait(|| {
            self.batches(1);
            self.retire();
            let ours = log::take().iter().any(is_it);
            rank.tell(&[ours.into()]);
            Ok([ours, rank.hear() == [1]][rank.index])
        });
        logged.unwrap();
    }

    /// The percentage of rank 0's written bytes that `rail` carries in a few batches.
    fn share(&mut self, rank: &Rank, rail: usize) -> u64 {
        let written = || rank.counts::<RAILS>(0, |it| it.write_bytes);
        rank.barrier();
        let before = written();
        self.batches(8);
        self.retire();
        let bytes: Vec<_> = written().iter().zip(before).map(|(now, then)| now - then).collect();
        // The other rank's next puts would look like late ones.
        rank.barrier();
        100 * bytes[rail] / bytes.iter().sum::<u64>()
    }
}

fn is_about(line: &str, rail: usize, what: &str) -> bool {
    line.contains(&rail_name(rail)) && line.contains(what)
}

/// Takes each of `rails` down in turn, at either end. Each case has its own seed.
fn fail_over(way: Way, rails: &[usize], buffers: MemoryKind) {
    let first: usize = env::var("EFA_SIM_SEED").map_or(1, |seed| seed.parse().unwrap());
    let cases = rails.iter().flat_map(|&rail| [0, 1].map(|host| (rail, host)));
    for (case, (rail, host)) in cases.enumerate() {
        let seed = 100 * first + case + if buffers == Cuda { 50 } else { 0 };
        let checksum = if matches!(way, Way::StagedGin) { "1" } else { "0" };
        let test = machine(buffers).env("WEFT_CHECKSUM", checksum);
        test.env("EFA_SIM_SEED", &seed.to_string()).run(|rank| {
            let inject = |state| {
                let fault = format!("host {host} nic {rail} {state}");
                (rank.index == host).then(|| rank.network().inject(&fault).unwrap());
            };
            eprintln!("-- rail {rail} of host {host} fails");
            let mut traffic = Traffic::new(rank, way, buffers);
            traffic.batches(1);
            traffic.batch_with(seed, || inject("down")).unwrap();
            traffic.batches(1);
            rank.barrier();
            // Whatever the NICs still hold may land now.
            inject("up");
            keep_polling(RETRIES, || {});
            traffic.retire();

            let warnings = log::take_warnings();
            assert!(warnings.iter().all(|it| is_about(it, rail, "has failed")), "{warnings:#?}");
            assert!(rank.index == 1 || !warnings.is_empty(), "the failure was not logged");
            rank.barrier();
        });
    }
}

#[test]
fn messages_in_host_memory_outlive_any_rail() {
    fail_over(Way::Striped, &EVERY_RAIL, Host);
}

#[test]
fn messages_in_gpu_memory_outlive_any_rail() {
    fail_over(Way::Striped, &EVERY_RAIL, Cuda);
}

#[test]
fn eager_messages_outlive_the_rail_that_carries_packets() {
    KINDS.into_iter().for_each(|buffers| fail_over(Way::Eager, &[0, 0], buffers));
}

#[test]
fn gin_in_host_memory_outlives_any_rail() {
    fail_over(Way::Gin, &EVERY_RAIL, Host);
}

#[test]
fn gin_in_gpu_memory_outlives_any_rail() {
    fail_over(Way::Gin, &EVERY_RAIL, Cuda);
}

#[test]
fn staged_gin_outlives_the_rail_that_carries_packets() {
    fail_over(Way::StagedGin, &[0], Host);
}

/// A fault takes traffic off `rail`, and its end brings the traffic back.
fn impair(way: Way, rail: usize, fault: &str, [bad, good]: [&str; 2], most: u64) {
    machine(Host).run(|rank| {
        let inject = |state| {
            let fault = format!("host 1 nic {rail} {state}");
            (rank.index == 0).then(|| rank.network().inject(&fault).unwrap());
        };
        let mut traffic = Traffic::new(rank, way, Host);
        traffic.batches(1);
        inject(fault);
        traffic.until_logged(rank, log::Level::Warn, rail, bad);
        let share = traffic.share(rank, rail);
        assert!(share <= most, "the rail carries {share}%");

        inject("up");
        traffic.until_logged(rank, log::Level::Info, rail, good);
        let share = traffic.share(rank, rail);
        assert!(share >= 15, "the rail carries {share}%");
        rank.barrier();
        drop(traffic);
        if rank.index == 0 && fault == "down" {
            let lines = log::take();
            assert_eq!(closing_counts(&lines, "rail failure"), [1]);
            assert_eq!(closing_counts(&lines, "recover"), [1]);
        }
        log::take();
    });
}

#[test]
fn a_rail_that_recovers_carries_its_share_again() {
    for (way, rail) in [(Way::Striped, 0), (Way::Striped, 2), (Way::Gin, 0), (Way::Gin, 3)] {
        impair(way, rail, "down", ["has failed", "has recovered"], 0);
    }
}

#[test]
fn a_slow_rail_gets_less_until_it_is_fast_again() {
    for way in [Way::Striped, Way::Gin] {
        impair(way, 1, "slow 3", ["is slow", "is fast again"], 8);
    }
}

#[test]
fn losing_the_last_rail_is_an_error_at_both_ends() {
    for way in [Way::Striped, Way::Gin] {
        machine(Host).run(|rank| {
            let cut = |rail| {
                let fault = format!("nic {rail} down");
                (rank.index == 0).then(|| rank.network().inject(&fault).unwrap());
            };
            let mut traffic = Traffic::new(rank, way, Host);
            for rail in [1, 0, 3] {
                traffic.batch_with(rail, || cut(rail)).unwrap();
                traffic.batches(1);
            }
            rank.barrier();
            let last = traffic.batch_with(0, || cut(2)).and_then(|()| traffic.batch_with(0, || {}));
            assert_fails(Code::RemoteError, last);
            rank.barrier();
            drop(traffic);
            log::take();
        });
    }
}

/// Breaks one of the TCP connections of this process, which `pick` chooses.
fn break_a_connection(pick: usize) {
    let has_peer = |fd: &BorrowedFd| {
        getpeername(fd).ok().flatten().is_some_and(|peer| SocketAddr::try_from(peer).is_ok())
    };
    let connections: Vec<_> = own_descriptors().filter(has_peer).collect();
    shutdown(connections[pick % connections.len()], Shutdown::Both).unwrap();
}

/// There is no failover on tcp, so what was lost with the connection fails the comm.
fn break_a_tcp_rail(way: Way) {
    Fabric::Tcp.pair().env("WEFT_RAILS", "4").run(|rank| {
        for seed in 0..RAILS {
            let mut traffic = Traffic::new(rank, way, Host);
            traffic.batches(1);
            rank.barrier();
            let cut = || _ = (rank.index == seed % 2).then(|| break_a_connection(seed));
            let outcome = traffic.batch_with(seed, cut).and_then(|()| traffic.batch_with(0, || {}));
            eprintln!("-- seed {seed}: {outcome:?}");
            // Neither closes anything before both have an outcome, which would tell the other.
            rank.tell(&[outcome.is_ok().into()]);
            match (outcome, rank.hear() == [1]) {
                (Ok(()), true) => traffic.retire(),
                (Ok(()), false) => {
                    _ = assert_fails(Code::RemoteError, traffic.batch_with(0, || {}))
                }
                (failed, _) => _ = assert_fails(Code::RemoteError, failed),
            }
            rank.barrier();
            drop(traffic);
            rank.barrier();
            log::take();
        }
    });
}

mod a_broken_tcp_rail_is_survived_or_is_an_error {
    use super::{Way, break_a_tcp_rail};

    #[test]
    fn striped() {
        break_a_tcp_rail(Way::Striped);
    }

    #[test]
    fn eager() {
        break_a_tcp_rail(Way::Eager);
    }

    #[test]
    fn gin() {
        break_a_tcp_rail(Way::Gin);
    }
}
