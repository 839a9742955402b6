//! Rails that threads of their own drive. `make test` also runs the other tests with such threads.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, process, thread};

use weft_host::{MemoryKind, RecvComm, SendComm, Version, log};
use weft_tests::{KIB, MIB, Message, Test, assert_carries, connect_locally, receive_all, send_all};

fn threaded() -> Test {
    Test::pair().with_rail_threads().env("WEFT_RAILS", "3").tables(&[Version::V11])
}

fn rail_threads() -> Vec<PathBuf> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let name = |task: &PathBuf| fs::read_to_string(task.join("comm")).unwrap_or_default();
    tasks.filter(|task| name(task) == "weft-rail\n").collect()
}

/// How many context switches the rail threads have made, and whether all of them are asleep.
fn activity() -> (u64, bool) {
    let status = |task: PathBuf| fs::read_to_string(task.join("status")).unwrap();
    let statuses: Vec<_> = rail_threads().into_iter().map(status).collect();
    let lines = statuses.iter().flat_map(|status| status.lines());
    let switches = lines.filter_map(|line| line.split_once("ctxt_switches:"));
    (
        switches.map(|(_, count)| count.trim().parse::<u64>().unwrap()).sum(),
        statuses.iter().all(|status| status.contains("State:\tS")),
    )
}

fn mixed() -> Vec<Message> {
    Message::series([8, 32 * KIB - 1, 32 * KIB, 300 * KIB + 1, 0, 4 * MIB + 3].repeat(3))
}

#[test]
fn an_end_with_threads_talks_to_any_other() {
    let messages = mixed();
    for (rank, threads, rails) in
        [(0, "on", "5"), (0, "off", "1"), (1, "off", "1"), (1, "off", "4")]
    {
        let test =
            threaded().env_of(rank, "WEFT_RAIL_THREADS", threads).env_of(rank, "WEFT_RAILS", rails);
        test.connected(|_, c| send_all(&c, &messages), |_, c| receive_all(&c, &messages));
    }
}

#[test]
fn the_threads_sleep_when_idle_and_wake_for_a_message() {
    let messages = mixed();
    let rest = || {
        assert_eq!(rail_threads().len(), 2);
        weft_tests::until(|| activity().1.then_some(()));
        let (before, _) = activity();
        thread::sleep(Duration::from_millis(300));
        let (after, _) = activity();
        assert!(after - before < 20, "{} switches while idle", after - before);
    };
    threaded().connected(
        |_, comm| (0..2).for_each(|_| (send_all(&comm, &messages), rest()).0),
        |_, comm| (0..2).for_each(|_| (receive_all(&comm, &messages), rest()).0),
    );
}

/// NCCL connects when it first needs to, so a job's own exit handler may well run after Weft's.
#[test]
fn an_exit_handler_can_still_move_large_messages() {
    thread_local!(static ENDS: Cell<Option<&'static (SendComm, RecvComm)>> = const { Cell::new(None) });
    extern "C" fn at_exit() {
        let (sender, receiver) = ENDS.get().unwrap();
        assert_carries(sender, receiver);
    }
    Test::solo().with_rail_threads().tables(&[Version::V11]).run(|rank| {
        if !rank.is_child() {
            return assert_eq!(rank.spawn_child(&[]).unwrap_err().code(), Some(0));
        }
        let context = rank.init();
        // SAFETY: the handler takes nothing, and is part of this program.
        unsafe { libc::atexit(at_exit) };
        ENDS.set(Some(Box::leak(connect_locally(&context, 0).into())));
        process::exit(0);
    });
}

#[test]
fn efa_has_no_such_threads() {
    let messages = mixed();
    let test = Test::pair().on("p5", MemoryKind::Host).env("WEFT_RAIL_THREADS", "on");
    test.tables(&[Version::V11]).connected(
        |_, comm| {
            send_all(&comm, &messages);
            assert_eq!(rail_threads().len(), 0);
        },
        |_, comm| receive_all(&comm, &messages),
    );
}

#[test]
fn communicators_past_the_most_threads_get_one_rail_until_an_earlier_one_ends() {
    let test = Test::solo().with_rail_threads().env("WEFT_RAILS", "3");
    test.env("WEFT_MAX_RAIL_THREADS", "5").tables(&[Version::V11]).run(|rank| {
        let open = || {
            let context = rank.init();
            let (sender, receiver) = connect_locally(&context, 0);
            assert_carries(&sender, &receiver);
            ((sender, receiver, context), rail_threads().len())
        };
        let [(first, one), (_second, two), (_third, three)] = [(); 3].map(|()| open());
        assert_eq!([one, two, three], [2, 4, 4]);
        let said = log::take().into_iter().filter(|it| it.text.contains("WEFT_MAX_RAIL_THREADS"));
        assert_eq!(said.count(), 1);
        drop(first);
        weft_tests::until(|| (rail_threads().len() == 2).then_some(()));
        assert_eq!(open().1, 4);
    });
}
