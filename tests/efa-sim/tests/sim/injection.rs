//! Scripted faults, and the counts.

use std::process::Command;
use std::time::{Duration, Instant};

use efa_sim_fi::Counts;

use crate::child::Child;
use crate::fabric::*;
use crate::failures::idle_peer;
use crate::scenario::{efa, eventually, is_on_device, network, sim};

/// Runs the `efa-sim` program, and gives what it printed.
fn efa_sim(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_efa-sim")).args(arguments).output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

/// A pair of ports, and a closure that writes from one to the other.
fn writer() -> impl Fn() -> Port {
    let (a, b) = DIRECT.pair();
    let (from, to) = (a.memory(100_000), b.memory(100_000));
    move || a.write(work(from).at(to))
}

#[test]
fn another_process_takes_a_rail_down_and_brings_it_back() {
    efa("p5").with("TIMEOUT_MS", 20).with("FAULTS", "nic 1 down").run(|| {
        let write = writer();
        assert_eq!(write().status(), 15);
        efa_sim(&["fault", "nic 1 up; nic 2 down"]);
        assert_eq!(write().status(), 0);
        efa_sim(&["fault", "nic", "0", "down"]);
        assert_eq!(write().status(), 13);
        efa_sim(&["fault", "clear"]);
        assert_eq!(write().status(), 0);
        assert!(efa_sim(&["fault", "nic 99 down"]).contains("cannot read the fault"));
    });
}

#[test]
fn work_outlives_an_outage_that_is_shorter_than_the_timeout() {
    efa("p5").with("TIMEOUT_MS", 60_000).with("FAULTS", "nic 0 down").run(|| {
        let a = writer()();
        a.stays_quiet();
        network().inject("nic 0 up").unwrap();
        a.done();
    });
}

#[test]
fn a_rail_fails_after_a_count_of_operations() {
    efa("p5").with("TIMEOUT_MS", 20).with("FAULTS", "nic 0 down after 3").run(|| {
        let write = writer();
        assert_eq!([(); 4].map(|()| write().status()), [0, 0, 0, 13]);
    });
}

#[test]
fn a_write_that_failed_may_have_landed() {
    efa("p5").with("TIMEOUT_MS", 20).with("WIRE_US", 500_000).run(|| {
        let (a, b) = DIRECT.pair();
        a.write(work(a.memory(8)).at(b.memory(8)).data(0));
        b.done();
        network().inject("nic 1 down").unwrap();
        assert_eq!(a.status(), 15);
    });
}

#[test]
fn a_rail_can_be_slowed() {
    for fault in ["nic 1 slow 2", "nic 0 delay 50000"] {
        efa("p5").with("FAULTS", fault).run(|| {
            let (write, start) = (writer(), Instant::now());
            write().done();
            assert!(start.elapsed() >= Duration::from_millis(50));
        });
    }
}

#[test]
fn a_process_or_a_host_can_be_unreachable() {
    efa("p5").with("TIMEOUT_MS", 20).run(|| {
        let (a, child, remote) = idle_peer();
        network().inject(&format!("pid {} unreachable", child.pid)).unwrap();
        assert_eq!(a.write(work(a.memory(8)).at(remote)).status(), 15);
        assert_eq!(writer()().status(), 0);
        network().inject(&format!("pid {} reachable", child.pid)).unwrap();
        assert_eq!(a.write(work(a.memory(8)).at(remote)).status(), 0);
    });
    efa("p5").with("TIMEOUT_MS", 20).run(|| {
        let mut child = Child::on_host(2, |line| {
            let port = DIRECT.port(0);
            port.connect(line, port.memory(8));
            line.meet();
        });
        let a = DIRECT.port(0);
        let remote = a.connect(&mut child.line, a.memory(8));
        assert_eq!(a.write(work(a.memory(8)).at(remote)).status(), 0);
        assert_eq!(network().counts(2, 0).remote_writes, 1);
        network().inject("host 2 unreachable").unwrap();
        assert_eq!(a.write(work(a.memory(8)).at(remote)).status(), 13);
    });
}

#[test]
fn the_nth_call_of_a_function_fails() {
    sim("p5").with("FAULTS", "call fi_enable 2 ENOMEM").run(|| {
        let domain = DIRECT.domain(0);
        assert_eq!([(); 3].map(|()| domain.draft(0).enable()), [0, FI_ENOMEM, 0]);
        let (a, b) = DIRECT.pair();
        let write = || a.try_write(&work(a.memory(8)).at(b.memory(8)));
        network().inject("call fi_writemsg 2+; pid 1 call fi_writemsg 1").unwrap();
        assert_eq!([(); 3].map(|()| write()), [0, FI_EIO, FI_EIO]);
        network().inject("clear").unwrap();
        assert_eq!(write(), 0);
        assert_eq!(network().failed_calls(), 3);
    });
}

#[test]
fn posts_can_be_refused_at_random() {
    sim("p5").with("EAGAIN", 2).run(|| {
        let (a, b) = DIRECT.pair();
        let (from, to) = (a.memory(8), b.memory(8));
        let results = [(); 100].map(|()| a.try_write(&work(from).at(to)));
        let refused = results.iter().filter(|&&result| result == FI_EAGAIN).count();
        assert!((25..75).contains(&refused), "{results:?}");
        assert_eq!(network().counts(0, 0).queue_full, refused as u64);
        (refused..100).for_each(|_| _ = a.done());
    });
}

#[test]
fn a_nic_can_corrupt_one_bit_of_what_is_large_enough() {
    efa("p5").with("FAULTS", "nic 1 corrupt 100").run(|| {
        let (a, b) = DIRECT.pair();
        for (len, flipped) in [(99, 0), (100, 1), (600_000, 1)] {
            let to = b.memory(len).fill(0xff);
            a.write(work(a.memory(len).fill(0)).at(to)).done();
            assert_eq!(to.bytes().iter().map(|byte| byte.count_ones()).sum::<u32>(), flipped);
        }
    });
}

#[test]
fn a_nic_can_receive_a_stray_with_each_send() {
    for kind in ["junk", "truncated", "replayed"] {
        efa("p5").with("FAULTS", format!("nic 1 strays {kind}")).run(|| {
            let (a, b) = DIRECT.pair();
            let receives = [(); 2].map(|()| b.memory(300).fill(0));
            b.recv(work(receives[0])).recv(work(receives[1]));
            a.send(work(a.memory(300).fill(7))).done();
            (0..2).for_each(|_| _ = b.done());
            a.stays_quiet();
            let intact = receives.iter().filter(|receive| receive.bytes() == [7; 300]).count();
            assert_eq!(intact, if kind == "replayed" { 2 } else { 1 });
        });
    }
}

#[test]
fn a_replayed_stray_is_an_earlier_send_to_the_same_process() {
    let exchange = |byte| {
        let (a, b) = DIRECT.pair();
        let (from, to) = (a.memory(8).fill(byte), [(); 2].map(|()| b.memory(8)));
        for _ in 0..16 {
            b.recv(work(to[0].fill(0))).recv(work(to[1].fill(0)));
            a.send(work(from)).done();
            (0..2).for_each(|_| _ = b.done());
            assert_eq!(to.map(|it| it.byte(7)), [byte; 2]);
        }
    };
    efa("p5").with("FAULTS", "nic 1 strays replayed").run(|| {
        let mut child = Child::fork(|line| {
            exchange(1);
            line.meet();
            line.meet();
        });
        child.line.meet();
        exchange(2);
    });
}

#[test]
fn counts_outlive_the_processes_that_made_them() {
    // With CUDA, the real provider would register GPU memory to test it.
    efa("p5").env("FI_HMEM", "system").run(|| {
        Child::fork(|_| {
            let (a, b) = DIRECT.pair();
            let (here, there) = (a.memory(300), b.memory(300));
            b.recv(work(there));
            a.send(work(here.part(0, 100))).done();
            a.write(work(here.part(0, 200)).at(there)).done();
            a.read(work(here).at(there)).done();
        })
        .join();
        // The real provider registers a buffer of its own for each domain.
        let on_device = u64::from(is_on_device());
        let peaks = Counts {
            peak_pds: on_device,
            peak_ahs: on_device,
            address_registrations: 1 + on_device,
            writable_registrations: 1,
            peak_qps: 1,
            peak_cqs: 1,
            peak_mrs: 1 + on_device,
            ..Counts::default()
        };
        let started = Counts {
            sends: 1,
            send_bytes: 100,
            writes: 1,
            write_bytes: 200,
            reads: 1,
            read_bytes: 300,
            ..peaks
        };
        let landed = Counts {
            receives: 1,
            receive_bytes: 100,
            remote_writes: 1,
            remote_write_bytes: 200,
            ..peaks
        };
        // The device frees a process's objects a moment after it has ended.
        eventually(|| (network().counts(0, 0).pds + network().counts(0, 1).pds == 0).then_some(()));
        assert_eq!(network().all_counts(), [(0, 0, started), (0, 1, landed)]);
        assert!(efa_sim(&["counts"]).starts_with("host=0 nic=0 sends=1 send_bytes=100 "));
    });
}
