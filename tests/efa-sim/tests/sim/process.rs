//! A rig as a guest in a process: threads, descriptors, forks and large transfers.

use std::thread::sleep;

use crate::child::{Child, Line};
use crate::fabric::*;
use crate::scenario::{A_WHILE, efa, eventually, network, sim};

fn entries(folder: &str) -> Vec<std::path::PathBuf> {
    std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn threads_and_descriptors() -> (usize, usize) {
    (entries("/proc/self/task").len(), entries("/proc/self/fd").len())
}

#[test]
fn hundreds_of_endpoints_share_one_thread_and_leave_nothing_behind() {
    for (fast, threads) in [(0, 1), (1, 0)] {
        sim("p5").with("FAST", fast).with("NICS", "0-31").run(|| {
            DIRECT.find();
            let before = threads_and_descriptors();
            for _ in 0..2 {
                let ports: Vec<_> = (0..320).map(|index| DIRECT.port(index % 32)).collect();
                let (a, b) = introduce(ports[0], ports[319]);
                let (from, to) = (a.memory(8), b.memory(8));
                a.write(work(from).at(to)).done();
                assert_eq!(threads_and_descriptors(), (before.0 + threads, before.1));
                assert_eq!([close(from.mr), close(to.mr)], [0, 0]);
                ports.into_iter().for_each(Port::close_all);
                eventually(|| (threads_and_descriptors() == before).then_some(()));
            }
            // No ring is left: only the table of processes and the ledger.
            assert_eq!(entries(&std::env::var("EFA_SIM_DIR").unwrap()).len(), 2);
        });
    }
}

#[test]
fn the_thread_sleeps_when_there_is_no_work() {
    sim("p5").run(|| {
        let (a, b) = DIRECT.pair();
        a.write(work(a.memory(8)).at(b.memory(8))).done();
        let is_ours =
            |task: &std::path::PathBuf| std::fs::read(task.join("comm")).unwrap() == b"efa-sim\n";
        let task = eventually(|| entries("/proc/self/task").into_iter().find(is_ours));
        // Its state, and how often it has been switched out.
        let activity = || {
            let status = std::fs::read_to_string(task.join("status")).unwrap();
            let telling = |line: &&str| line.starts_with("State") || line.contains("ctxt_switches");
            status.lines().filter(telling).collect::<String>()
        };
        eventually(|| {
            let before = activity();
            sleep(A_WHILE);
            (before.contains("sleeping") && before == activity()).then_some(())
        });
    });
}

#[test]
fn a_forked_child_cannot_disturb_its_parents_objects() {
    sim("p5").run(|| {
        let (a, b) = DIRECT.pair();
        let (from, to) = (a.memory(1 << 20).patterned(), b.memory(1 << 20));
        for _ in 0..10 {
            a.write(work(from).at(to.fill(0)));
            Child::fork(|_| {
                assert_eq!(a.try_send(&work(from.part(0, 8))), FI_EOPBADSTATE as i32);
                close(to.mr);
                b.close_all();
            })
            .join();
            a.done();
            assert!(to.bytes() == from.bytes());
        }
        assert_eq!(network().counts(0, 1).qps, 1);
    });
}

#[test]
fn two_processes_write_256_mib_to_each_other() {
    const LEN: usize = 256 << 20;
    let exchange = |line: &mut Line| {
        let port = DIRECT.port(0);
        let (from, to) = (port.memory(LEN).patterned(), port.memory(LEN));
        let remote = port.connect(line, to);
        port.write(work(from).at(remote).data(0)).done();
        port.done();
        let chunks = (0..LEN).step_by(1 << 20);
        assert!(
            chunks
                .into_iter()
                .all(|at| from.part(at, 1 << 20).bytes() == to.part(at, 1 << 20).bytes())
        );
        line.meet();
    };
    for fast in [0, 1] {
        efa("p5en").with("FAST", fast).run(|| {
            let mut child = Child::fork(exchange);
            exchange(&mut child.line);
            child.join();
        });
    }
}

#[test]
fn in_the_fast_mode_a_write_to_a_mailbox_completes_though_its_target_never_polls() {
    efa("p5").with("FAST", 1).run(|| {
        let mut child = Child::fork(|line| {
            let port = DIRECT.port(1);
            let mailbox = port.memory(8);
            port.connect(line, mailbox);
            line.meet();
            assert_eq!(mailbox.byte(7), 1);
        });
        let port = DIRECT.port(0);
        let from = port.memory(8).fill(1);
        let mailbox = port.connect(&mut child.line, from);
        port.write(work(from).at(mailbox)).done();
        child.line.meet();
        child.join();
    });
}

#[test]
fn threads_stream_through_tiny_queues_at_once() {
    let stream = |nic: usize| {
        let (a, b) = introduce(DIRECT.port(nic), DIRECT.port(nic + 1));
        let (from, to) = (a.memory(200 * 999).patterned(), b.memory(200 * 999));
        let mut landed = 0;
        for index in 0..200 {
            let write = work(from.part(index * 999, 999)).at(to.part(index * 999, 999)).data(0);
            eventually(|| {
                (a.try_write(&write) == 0 || a.poll().is_ok() && a.try_write(&write) == 0)
                    .then_some(())
            });
            landed += usize::from(b.poll().is_ok());
        }
        (landed..200).for_each(|_| _ = b.done());
        assert!(to.bytes() == from.bytes());
    };
    for fast in [0, 1] {
        efa("p5en").with("FAST", fast).with("TX_DEPTH", 3).run(|| {
            std::thread::scope(|scope| (0..4).for_each(|nic| _ = scope.spawn(move || stream(nic))));
        });
    }
}
