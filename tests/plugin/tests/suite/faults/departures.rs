//! Ranks that leave, stop or die, and what the others must still learn.

use std::os::unix::process::ExitStatusExt;
use std::process::{self, Command};
use std::time::{Duration, Instant};

use rustix::system::sethostname;
use weft_host::MemoryKind::Host;
use weft_host::gin::{CollComm, Proxy, Signal, Window};
use weft_host::{Code, log};
use weft_tests::{KIB, Message, Rank, post};

use super::hosts::{Process, die, run_with_a_victim, stop, unshare};
use super::party::{self, Party};
use super::sites::{Site, meet, work_until};
use super::stream::{End, Stream};
use super::{keep_polling, wait};
use crate::gin::team::WORD;
use crate::{assert_contains, assert_fails};

const KILL_DEADLINE: Duration = Duration::from_secs(10);

/// What becomes of a rank.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Stays,
    Closes,
    /// With status 0, and nothing closed.
    Exits,
    Stops,
    Dies,
}

/// One rank of a GIN group of all the test's ranks, with one signal.
struct Member {
    proxy: Proxy,
    signal: Window,
    _comm: CollComm,
}

impl Member {
    fn join(rank: &Rank) -> Self {
        let (listener, ours) = party::init().unwrap().listen(0).unwrap();
        let notes = rank.gather("handle", &ours);
        let handles: Vec<_> = notes.into_iter().map(|it| it.try_into().unwrap()).collect();
        let comm = listener.connect(&handles, rank.index).unwrap();
        let memory = party::memory(Host, WORD);
        memory.write(0, &[0; WORD]);
        let signal = comm.register_signals(&memory).unwrap();
        let mut member = Self { proxy: Proxy::new(&comm, 1).unwrap(), signal, _comm: comm };
        meet(rank, "joined", || member.turn());
        member
    }

    #[track_caller]
    fn turn(&mut self) {
        self.proxy.turn().unwrap();
    }

    fn leave(self, fate: Fate) {
        if fate == Fate::Exits {
            process::exit(0);
        }
    }
}

/// Runs `body` in a rank for each of `fates`. One that exits or dies is a process of its own.
fn run_with_fates(site: Site, fates: &[Fate], body: impl Fn(&Rank, Fate) + Sync) {
    site.hosts(fates.len()).run(|rank| match fates[rank.index] {
        Fate::Exits if !rank.is_child() => {
            assert_eq!(rank.spawn_child(&[]).unwrap_err().code(), Some(0));
            rank.announce("gone", &[]);
        }
        Fate::Dies if !rank.is_child() => {
            assert_eq!(rank.spawn_child(&[]).unwrap_err().signal(), Some(libc::SIGKILL));
        }
        fate => body(rank, fate),
    });
}

/// Rank 3 signals rank 0 while that is stopped, and leaves as soon as the request is done. In a
/// group of eight, the collectives have made no connection between the two.
fn signal_and_leave(site: Site, fate: Fate) {
    const SENDER: usize = 3;
    const WAKER: usize = 7;
    let mut fates = [Fate::Stays; 8];
    fates[SENDER] = fate;
    run_with_fates(site, &fates, |rank, fate| {
        let (processes, mut member) = (Process::of_every_rank(rank), Member::join(rank));
        match rank.index {
            0 => {
                stop();
                let word = || member.signal.memory().word(0);
                wait(|| member.proxy.turn().map(|()| word() > 0)).unwrap();
                assert_eq!(word(), 1);
                rank.announce("signalled", &[]);
            }
            SENDER => {
                processes[0].await_stop();
                member.proxy.signal(0, 0, Signal::inc(member.signal.at(0))).unwrap();
                rank.announce("posted", &[]);
                wait(|| member.proxy.turn().map(|()| member.proxy.outstanding() == 0)).unwrap();
                return member.leave(fate);
            }
            WAKER => {
                work_until(rank, SENDER, "posted", || member.turn());
                // Longer than a closing port waits.
                keep_polling(Duration::from_millis(1500), || member.turn());
                processes[0].resume();
            }
            _ => {}
        }
        work_until(rank, 0, "signalled", || member.turn());
    });
}

/// The ranks that leave or stop do so first, which is no error. Then one is killed.
fn kill_after_others_have_gone(site: Site, fates: &[Fate]) {
    let ranks_that = |fate| (0..fates.len()).filter(move |&rank| fates[rank] == fate);
    let victim = ranks_that(Fate::Dies).next().unwrap();
    run_with_fates(site, fates, |rank, fate| {
        let (processes, mut member) = (Process::of_every_rank(rank), Member::join(rank));
        match fate {
            Fate::Closes | Fate::Exits => {
                member.leave(fate);
                return rank.announce("gone", &[]);
            }
            Fate::Stops => stop(),
            Fate::Stays | Fate::Dies => {
                for other in ranks_that(Fate::Closes).chain(ranks_that(Fate::Exits)) {
                    work_until(rank, other, "gone", || member.turn());
                }
                ranks_that(Fate::Stops).for_each(|other| processes[other].await_stop());
                keep_polling(Duration::from_secs(1), || member.turn());
                rank.announce("calm", &[]);
            }
        }
        if fate == Fate::Dies {
            ranks_that(Fate::Stays).for_each(|it| work_until(rank, it, "calm", || member.turn()));
            rank.announce("dying", &[]);
            die();
        }
        if fate == Fate::Stays {
            let mut killed = None;
            let result = wait(|| {
                killed =
                    killed.or_else(|| rank.announcement(victim, "dying").map(|_| Instant::now()));
                let delay = killed.map_or(Duration::ZERO, |it| it.elapsed());
                assert!(delay < KILL_DEADLINE, "no error {delay:?} after the kill");
                member.proxy.turn().map(|()| false)
            });
            assert_fails(Code::RemoteError, result);
            assert!(rank.announcement(victim, "dying").is_some(), "it failed before the kill");
            rank.announce("told", &[]);
            // Nobody closes or wakes before all know, since that would tell them too.
            ranks_that(Fate::Stays).for_each(|other| work_until(rank, other, "told", || {}));
            if rank.index == 0 {
                ranks_that(Fate::Stops).for_each(|other| processes[other].resume());
            }
        }
        drop(member);
        log::take();
    });
}

fn kill_the_rank_after(site: Site, fate: Fate) {
    kill_after_others_have_gone(site, &[Fate::Stays, fate, Fate::Dies, Fate::Stays]);
}

fn kill_one_of_the_last_two(site: Site) {
    use Fate::{Closes, Dies, Exits, Stays};
    kill_after_others_have_gone(site, &[Stays, Closes, Exits, Closes, Exits, Dies, Exits, Closes]);
}

/// Each device has a port, and each of those waits for the peer to answer its close.
fn finalize_beside_a_stopped_peer(site: Site) {
    site.hosts(2).run(|rank| {
        let (context, peer) = (rank.init(), Process::of_the_peer(rank));
        let open = |device| {
            let end = if rank.index == 0 {
                let mut handle = rank.hear_handle();
                End::Sender(post(|| context.connect(device, &mut handle)))
            } else {
                let (listener, handle) = context.listen(device).unwrap();
                rank.tell(&handle.bytes());
                End::Receiver(post(|| listener.accept()))
            };
            let mut stream = Stream::new(end);
            stream.carry(&Message::series([64 * KIB]));
            stream
        };
        let streams: Vec<_> = (0..4).map(open).collect();
        rank.barrier();
        if rank.index == 1 {
            return stop();
        }
        peer.await_stop();
        drop(streams);
        let start = Instant::now();
        context.finalize().unwrap();
        let time = start.elapsed();
        peer.resume();
        assert!(time < Duration::from_secs(1), "finalize took {time:?}");
    });
}

/// The seed picks the status that the NIC gives, some of which a failed rail gives too.
fn count_the_warnings_of_a_kill(site: Site) {
    for seed in 1..=4 {
        let test = site.hosts(2).env("EFA_SIM_SEED", &seed.to_string());
        run_with_a_victim(test, |rank| {
            let peer = Process::of_the_peer(rank);
            let mut stream = Stream::open(rank, &rank.init(), rank.index == 1);
            stream.carry(&Message::series([64 * KIB]));
            rank.barrier();
            if rank.index == 1 {
                return die();
            }
            peer.await_death();
            stream.add(&Message::series([64 * KIB]));
            let warnings = assert_fails(Code::RemoteError, stream.finish());
            assert_eq!(warnings.lines().count(), 1, "{warnings}");
        });
    }
}

fn kill_a_rank_with_a_foreign_name(site: Site) {
    let name = "nøde-東-1";
    let unshared = Command::new("unshare").args(["--uts", "true"]).output();
    let may_rename = unshared.is_ok_and(|output| output.status.success());
    run_with_a_victim(site.hosts(2).needing("the right to name a host", may_rename), |rank| {
        if rank.index == 1 {
            assert!(unshare(libc::CLONE_NEWUTS));
            sethostname(name.as_bytes()).unwrap();
        }
        let mut party = Party::join(rank, Host);
        rank.barrier();
        if rank.index == 1 {
            return die();
        }
        let result = wait(|| party.proxy.turn().map(|()| false));
        assert_contains(&assert_fails(Code::RemoteError, result), name);
    });
}

on_sites! {
    a_signal_arrives_though_its_sender_has_closed: |site| signal_and_leave(site, Fate::Closes) => tcp;
    a_signal_arrives_though_its_sender_has_exited: |site| signal_and_leave(site, Fate::Exits) => tcp;
    a_kill_is_seen_past_a_rank_that_has_closed: |site| kill_the_rank_after(site, Fate::Closes)
        => tcp, simulated_p5;
    a_kill_is_seen_past_a_rank_that_has_exited: |site| kill_the_rank_after(site, Fate::Exits)
        => tcp, simulated_p5;
    a_kill_is_seen_past_a_rank_that_is_stopped: |site| kill_the_rank_after(site, Fate::Stops)
        => tcp, simulated_p5;
    a_kill_is_seen_by_the_last_rank_of_eight: kill_one_of_the_last_two => tcp, simulated_p5;
    finalize_over_four_devices_returns_within_a_second: finalize_beside_a_stopped_peer
        => simulated_p5;
    a_killed_peer_gives_one_warning: count_the_warnings_of_a_kill => simulated_p5;
    gin_names_a_host_whose_name_is_not_ascii: kill_a_rank_with_a_foreign_name => tcp;
}
