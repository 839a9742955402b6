//! Errors, closes and deaths.

use std::collections::BTreeSet;
use std::ptr::null_mut;
use std::time::Instant;

use crate::child::{Child, Line};
use crate::fabric::*;
use crate::scenario::{A_WHILE, efa, eventually, is_on_device, network, sim};

#[test]
fn rule_09_a_bad_key_range_or_access_gives_status_7() {
    efa("p5").run(|| {
        let (a, b) = DIRECT.pair();
        let (from, to) = (a.memory(64).fill(1), b.memory(64));
        let attr = fi_mr_attr { access: ALL_ACCESS, ..Default::default() };
        let elsewhere = DIRECT.domain(1).register(to.address, 64, attr, 0).unwrap();
        assert!(to.key <= u32::MAX.into() && elsewhere.key != to.key);
        let closed = b.memory(64);
        close(closed.mr);
        let read_only = b.memory_for(64, FI_REMOTE_READ);
        for bad in [elsewhere, closed, read_only, Memory { address: 0, ..to }, to.part(1, 64)] {
            assert_eq!(a.write(work(from).at(bad)).status(), 7);
        }
        assert_eq!(a.write(work(from.part(0, 0)).at(closed)).status(), 7);
        assert_eq!(a.read(work(from).at(b.memory_for(64, FI_REMOTE_WRITE))).status(), 7);
        assert_eq!(to.bytes(), [0; 64]);
        assert_eq!(a.write(work(from).at(to)).status(), 0);
    });
}

#[test]
fn rule_09_before_2_5_a_peer_may_read_and_write_every_region() {
    let statuses = || {
        let (a, b) = DIRECT.pair();
        let here = a.memory(8);
        let write = a.write(work(here).at(b.memory_for(8, FI_SEND))).status();
        let read = a.read(work(here).at(b.memory_for(8, FI_RECV))).status();
        (write, read, network().counts(0, 1).writable_registrations)
    };
    efa("p5").run(|| assert_eq!(statuses(), (7, 7, 0)));
    efa("p5").release("2.3").run(|| assert_eq!(statuses(), (0, 0, 2)));
}

#[test]
fn rule_09_closing_a_region_fences_the_writes_that_are_on_their_way() {
    efa("p5").with("JITTER_US", 2000).run(|| {
        let (a, b) = DIRECT.pair();
        let from = a.memory(1 << 20).fill(1);
        // The close has to catch a write that has begun to land, and may be too late for that.
        eventually(|| {
            let to = b.memory(from.len);
            a.write(work(from).at(to));
            let has_begun = || (0..to.len).step_by(1 << 16).any(|at| to.byte(at) == 1);
            eventually(|| has_begun().then_some(()));
            assert_eq!(close(to.mr), 0);
            to.fill(0);
            let status = a.status();
            assert!([0, 7].contains(&status) && to.bytes() == vec![0; to.len]);
            (status == 7).then_some(())
        });
    });
}

#[test]
fn rule_22_the_domain_of_an_rmas_target_must_know_the_initiators_nic() {
    efa("p5").run(|| {
        let (a, b) = (DIRECT.port(0), DIRECT.port(1));
        let (here, there) = (a.memory(8), b.memory(8));
        let write = || a.write(work(here).at(there)).status();
        a.insert(b.name());
        assert_eq!((write(), a.read(work(here).at(there)).status()), (14, 14));
        b.recv(work(there));
        assert_eq!(a.send(work(here)).status(), 0);
        DIRECT.port(1).insert(a.name());
        assert_eq!(write(), 14, "another domain of the NIC does not count");

        let sibling = b.domain.draft(0).enabled();
        let neighbour = sibling.insert(DIRECT.port(0).name());
        assert_eq!(write(), 0, "any endpoint of the NIC counts, in any AV of the domain");
        assert_eq!((sibling.remove(neighbour), write()), (0, 14));
        let loopback = Work { peer: a.insert(a.name()), ..work(here).at(a.memory(8)) };
        assert_eq!(a.read(loopback).status(), 0);
    });
}

/// A port on NIC 0, and a process that offers it 8 bytes and then waits for ever without polling.
pub fn idle_peer() -> (Port, Child, Memory) {
    let mut child = Child::fork(|line: &mut Line| {
        let port = DIRECT.port(1);
        port.connect(line, port.memory(8));
        line.meet();
    });
    let a = DIRECT.port(0);
    let remote = a.connect(&mut child.line, a.memory(8));
    (a, child, remote)
}

#[test]
fn rule_26_a_death_fails_transmits_and_tells_a_receiver_nothing() {
    efa("p5").run(|| {
        let (a, child, remote) = idle_peer();
        let local = a.memory(8);
        a.recv(work(a.memory(8))).write(work(local).at(remote)).done();
        (0..32).for_each(|_| _ = a.send(work(local)));
        a.stays_quiet();
        let death = Instant::now();
        child.signal(libc::SIGKILL);
        let first = a.status();
        let is_late = death.elapsed() >= A_WHILE;
        let statuses: BTreeSet<_> = (1..32).map(|_| a.status()).chain([first]).collect();
        // This is up to the firmware, and the rigs make different guesses.
        match is_on_device() {
            true => assert_eq!(statuses, [9].into()),
            false => assert_eq!((statuses, is_late), ([9, 13].into(), true)),
        }
        a.stays_quiet();
        assert_eq!(a.write(work(local).at(remote)).status(), 9);
    });
}

#[test]
fn a_stopped_process_is_not_dead_and_its_nic_answers() {
    efa("p5").with("TIMEOUT_MS", 10).run(|| {
        let (a, child, remote) = idle_peer();
        let (from, back) = (a.memory(8).fill(3), a.memory(8));
        child.signal(libc::SIGSTOP);
        a.write(work(from).at(remote)).done();
        a.read(work(back).at(remote));
        // The simulator's NICs stop with their process, and only the write was acknowledged for them.
        if !is_on_device() {
            a.stays_quiet();
            child.signal(libc::SIGCONT);
        }
        assert_eq!((a.status(), back.byte(0)), (0, 3));
    });
}

#[test]
fn rule_27_an_error_blocks_the_cq_until_it_is_read() {
    efa("p5").run(|| {
        let (a, b) = DIRECT.pair();
        let (from, to) = (a.memory(8), b.memory(8));
        a.write(Work { context: null_mut(), ..work(from).at(Memory { key: 0, ..to }) });
        let blocked = || a.poll().err() == Some(FI_EAVAIL as i32);
        eventually(|| blocked().then_some(()));
        a.write(work(from).at(to));
        std::thread::sleep(A_WHILE);
        assert!(blocked());
        let error = a.outcome().err().unwrap();
        assert_eq!((error.err, error.prov_errno, error.op_context), (FI_EINVAL, 7, null_mut()));
        assert_eq!(error.data, 0);
        assert!(!text(error.err_data.cast()).is_empty());
        a.done();
    });
}

#[test]
fn rule_28_closing_an_endpoint_discards_its_completions_and_nothing_can_be_cancelled() {
    efa("p5").run(|| {
        let (a, b) = DIRECT.pair();
        let (from, receive) = (a.memory(8), work(a.memory(8)));
        a.recv(receive.clone()).write(work(from).at(b.memory(8)).data(0));
        assert_eq!(-fi!(a.ep, ops => cancel(receive.context)), FI_ENOSYS);
        b.done();
        assert_eq!(-close(a.cq), FI_EBUSY);
        assert_eq!([close(a.ep), close(from.mr), close(receive.local[0].mr)], [0; 3]);
        a.stays_quiet();
        assert_eq!(b.send(work(b.memory(8))).status(), 9);
    });
}

fn close_an_mr_under_a_write() {
    let (a, b) = DIRECT.pair();
    let from = a.memory(64);
    a.write(work(from).at(b.memory(64)).flags(FI_MORE));
    close(from.mr);
    assert_eq!(a.send(work(a.memory(8))).status(), 5);
}

#[test]
fn rule_28_work_fails_when_its_mr_is_closed() {
    efa("p5").with("TOLERATE", 28).says("rule 28", close_an_mr_under_a_write);
}

#[test]
fn rule_28_closing_an_mr_under_local_work_aborts() {
    sim("p5").aborts("rule 28", close_an_mr_under_a_write);
}

#[test]
fn work_fails_when_its_address_is_removed_or_its_target_closes() {
    efa("p5").run(|| {
        let (a, b) = DIRECT.pair();
        a.send(work(a.memory(8))).stays_quiet();
        assert_eq!((a.remove(0), a.status()), (0, 4));
        b.recv(work(b.memory(8))).stays_quiet();
        b.send(work(b.memory(8))).stays_quiet();
        close(a.ep);
        assert_eq!(b.status(), 9);
    });
}

#[test]
fn an_address_handle_outlives_an_av_entry_while_its_domain_has_another() {
    efa("p5").run(|| {
        let (a, b) = DIRECT.pair();
        a.domain.draft(0).insert(b.name());
        a.send(work(a.memory(8)));
        assert_eq!(a.remove(0), 0);
        b.recv(work(b.memory(8)));
        assert_eq!(a.status(), 0);
    });
}
