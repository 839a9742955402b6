//! The `efa` fabric's own protocol.

use std::ptr::null_mut;
use std::thread::sleep;

use crate::fabric::*;
use crate::scenario::{A_WHILE, device, efa, eventually, is_on_device, network, sim};

/// Polls both ports until `waiter` completes something.
fn complete(waiter: Port, other: Port) -> Completion {
    eventually(|| {
        fi!(other.cq, ops => read(null_mut(), 0));
        waiter.poll().ok()
    })
}

/// Two ports that have shaken hands.
fn acquainted(a: Port, b: Port) -> (Port, Port) {
    let (a, b) = introduce(a, b);
    a.write(work(a.memory(8)).at(b.memory(8)).flags(FI_DELIVERY_COMPLETE));
    complete(a, b);
    (a, b)
}

#[test]
fn every_verb_moves_every_size_on_every_generation() {
    for profile in ["g5", "p4d", "p5en"] {
        efa(profile).run(|| {
            let (a, b) = introduce(SOFTWARE.port(0), SOFTWARE.port(0));
            for len in [0, 1, 8792, 8793, 3_000_001] {
                let from = a.memory(len + 1).patterned().part(1, len);
                let [written, received, read] =
                    [b, b, a].map(|port| port.memory(len + 1).part(0, len));
                a.write(work(from).at(written).data(9));
                let entry = complete(b, a).entry;
                assert_eq!((entry.len, entry.data), (len, 9));
                complete(a, b);
                a.send(work(from));
                assert_eq!(complete(b.recv(work(received)), a).entry.len, len);
                complete(a, b);
                complete(a.read(work(read).at(written)), b);
                assert!([written, received, read].iter().all(|it| it.bytes() == from.bytes()));
            }
        });
    }
}

#[test]
fn the_first_rma_to_a_peer_waits_for_it_to_poll() {
    efa("p5en").run(|| {
        let (a, b) = SOFTWARE.pair();
        let (from, to) = (a.memory(8), b.memory(8));
        a.write(work(from).at(to)).stays_quiet();
        complete(a, b);
        a.write(work(from).at(to)).done();
    });
}

#[test]
fn an_emulated_write_completes_before_it_lands_unless_delivery_is_asked_for() {
    efa("p4d").run(|| {
        let (a, b) = acquainted(SOFTWARE.port(0), SOFTWARE.port(1));
        let (from, to) = (a.memory(8).fill(1), b.memory(8));
        a.write(work(from).at(to)).done();
        sleep(A_WHILE);
        assert_eq!(to.byte(0), 0);
        b.stays_quiet();
        assert_eq!(to.byte(0), 1);
        a.write(work(from.fill(2)).at(to).flags(FI_DELIVERY_COMPLETE)).stays_quiet();
        complete(a, b);
        assert_eq!(to.byte(0), 2);
    });
}

#[test]
fn the_entry_of_an_emulated_write_has_the_context_of_an_earlier_operation() {
    for (profile, is_emulated) in [("p4d", true), ("p5", false)] {
        efa(profile).env("FI_EFA_USE_DEVICE_RDMA", "1").run(|| {
            let (a, b) = acquainted(SOFTWARE.port(0), SOFTWARE.port(1));
            let (from, receive) = (a.memory(8), work(b.memory(8)));
            b.recv(receive.clone());
            complete(b, a.send(work(from)));
            complete(a, b);
            let entry = complete(b, a.write(work(from).at(b.memory(8)).data(0))).entry;
            assert_eq!(entry.op_context, if is_emulated { receive.context } else { null_mut() });
        });
    }
}

#[test]
fn closing_an_endpoint_of_libfabric_2_1_waits_for_its_transmits() {
    device("p4d").release("2.1").run(|| {
        let (a, _) = acquainted(SOFTWARE.port(0), SOFTWARE.port(1));
        network().inject("nic 1 down").unwrap();
        assert_eq!(close(a.send(work(a.memory(8))).ep), 0);
        // Work that is cut short by the close counts as no error, so the NIC has given this up.
        assert_ne!(network().counts(0, 0).errors, 0);
    });
}

fn write_with_a_bad_key(b: Port) {
    let (a, b) = acquainted(SOFTWARE.port(0), b.enabled());
    a.write(work(a.memory(8)).at(Memory { key: 0, ..b.memory(8) })).done();
    b.stays_quiet();
}

fn draft_with_eq() -> (Port, *mut fid_eq) {
    let (port, mut eq) = (SOFTWARE.domain(1).draft(0), null_mut());
    let fabric = port.domain.fabric;
    assert_eq!(fi!(fabric, ops => eq_open(&mut Default::default(), &mut eq, null_mut())), 0);
    assert_eq!(fi!(port.ep, fid.ops => bind(eq.cast(), 0)), 0);
    (port, eq)
}

#[test]
fn rule_09_an_emulated_write_with_a_bad_key_aborts_its_target() {
    sim("p4d").aborts("can crash its target", || write_with_a_bad_key(draft_with_eq().0));
}

#[test]
fn rule_09_only_the_targets_eq_hears_of_an_emulated_write_with_a_bad_key() {
    let words = if is_on_device() { "RMA address verification failed" } else { "no EQ is bound" };
    efa("p4d").may_crash().aborts(words, || write_with_a_bad_key(SOFTWARE.domain(1).draft(0)));
    efa("p4d").may_crash().with("TOLERATE", 9).run(|| {
        let ((b, eq), mut error) = (draft_with_eq(), Default::default());
        write_with_a_bad_key(b);
        assert_eq!(-fi!(eq, ops => read(&mut 0, null_mut(), 0, 0)), FI_EAVAIL as i32);
        assert!(fi!(eq, ops => readerr(&mut error, 0)) > 0);
        assert_eq!((error.fid, error.err, error.prov_errno), (null_mut(), -FI_EINVAL, 4111));
    });
}

/// Whether 32 sends are received in the order in which they were posted.
fn sends_keep_order(order: u64) -> bool {
    let hints = Hints { order, ..SOFTWARE };
    let (a, b) = acquainted(hints.port(0), hints.port(1));
    let (from, to) = (a.memory(8), b.memory(8));
    (0..32).for_each(|index| _ = a.send(work(from).data(index)));
    let arrivals: Vec<_> = (0..32).map(|_| complete(b.recv(work(to)), a).entry.data).collect();
    arrivals.is_sorted()
}

#[test]
fn sends_are_matched_in_order_if_that_was_asked_for() {
    efa("p4d").with("JITTER_US", 2000).run(|| assert!(sends_keep_order(FI_ORDER_SAS)));
}

/// The real provider takes this freedom only when it receives straight into the caller's buffers.
#[test]
fn sends_overtake_each_other_if_no_order_was_asked_for() {
    sim("p4d").with("JITTER_US", 2000).run(|| assert!(!sends_keep_order(0)));
}

#[test]
fn tags_select_messages_and_a_receive_can_be_cancelled_or_too_short() {
    efa("p4d").run(|| {
        let hints = SOFTWARE.and(FI_TAGGED);
        let (a, b) = acquainted(hints.port(0), hints.port(1));
        let to = b.memory(8);
        let receive = |tag, len, context| fi!(b.ep, tagged => recv(to.address as _, len, to.descriptor, 0, tag, 0xf0, context));
        for tag in [1u8, 2] {
            assert_eq!(fi!(a.ep, tagged => inject([tag; 8].as_ptr().cast(), 8, 0, tag.into())), 0);
        }
        assert_eq!((receive(0x32, 8, null_mut()), b.status(), to.byte(0)), (0, 0, 2));
        assert_eq!(receive(1, 4, null_mut()), 0);
        assert_eq!(b.outcome().err().unwrap().err, FI_ETRUNC as i32);
        let unwanted = context();
        assert_eq!((receive(3, 8, unwanted), fi!(b.ep, ops => cancel(unwanted))), (0, 0));
        assert_eq!(b.outcome().err().map(|it| (it.err, it.op_context)), Some((FI_ECANCELED, unwanted)));
    });
}
