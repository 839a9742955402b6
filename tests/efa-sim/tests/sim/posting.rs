//! What a post may hold, and how queues fill and drain.

use std::ptr::null_mut;
use std::thread::sleep;

use crate::fabric::*;
use crate::scenario::{A_WHILE, efa, eventually, is_on_device, network, sim};

fn post_a_write() -> (Port, Work) {
    let (a, b) = DIRECT.pair();
    let write = work(a.memory(8)).at(b.memory(8));
    (a.write(write.clone()), write)
}

#[test]
fn rule_04_a_context_belongs_to_the_provider_until_its_entry_is_read() {
    efa("p5").run(|| {
        let (a, write) = post_a_write();
        // The real provider keeps the entry's flags there, and the simulator uses all that is lent.
        let used = &part(write.context.cast::<[u64; 8]>())[..if is_on_device() { 1 } else { 8 }];
        assert!(used.iter().all(|&word| word != 0));
        assert_eq!(a.done().entry.op_context, write.context);
        a.write(write).done();
    });
}

#[test]
fn rule_04_reusing_or_changing_a_context_in_flight_aborts() {
    sim("p5").aborts("rule 4", || {
        let (a, write) = post_a_write();
        sleep(A_WHILE);
        a.write(write);
    });
    sim("p5").aborts("rule 4", || {
        let (a, write) = post_a_write();
        // SAFETY: the context has 64 bytes.
        unsafe { write.context.cast::<u8>().add(63).write(0) };
        a.done();
    });
}

#[test]
fn rule_05_sends_stop_at_the_mtu_though_the_rma_limit_is_reported() {
    efa("p5").run(|| {
        let (a, b) = DIRECT.pair();
        assert_eq!(part(a.domain.info.get().ep_attr).max_msg_size, 1 << 30);
        assert_eq!(a.get::<usize>(FI_OPT_MAX_MSG_SIZE as i32), 8928);
        b.recv(work(b.memory(8928)));
        a.send(work(a.memory(8928))).done();
        if is_on_device() {
            assert_eq!(a.send(work(a.memory(8929))).status(), 6);
        }
    });
}

#[test]
fn rule_05_an_operation_that_is_too_long_aborts() {
    sim("p5").aborts("rule 5: a Send of 8929 bytes", || {
        let (a, _) = DIRECT.pair();
        a.send(work(a.memory(8929)));
    });
    sim("p5").aborts("rule 5: a Write", || {
        let (a, b) = DIRECT.pair();
        a.write(work(a.memory((1 << 30) + 1)).at(b.memory(8)));
    });
}

#[test]
fn rule_06_messages_have_two_iovs() {
    efa("p5").run(|| {
        let (a, b) = DIRECT.pair();
        assert_eq!(part(a.domain.info.get().tx_attr).iov_limit, 2);
        let (from, to) = (a.memory(100).patterned(), b.memory(100));
        b.recv(Work { local: vec![to.part(0, 70), to.part(70, 30)], ..work(to) });
        a.send(Work { local: vec![from.part(0, 10), from.part(10, 90)], ..work(from) });
        assert_eq!((b.done().entry.len, to.bytes()), (100, from.bytes()));
    });
}

#[test]
fn rule_06_three_iovs_in_a_message_or_two_in_an_rma_abort() {
    sim("p5").aborts("rule 6: 3 iovs", || {
        let (a, _) = DIRECT.pair();
        let from = a.memory(100);
        a.send(Work { local: vec![from; 3], ..work(from) });
    });
    sim("p5").aborts("rule 6: 2 iovs", || {
        let (a, b) = DIRECT.pair();
        let from = a.memory(8);
        a.write(Work { local: vec![from; 2], ..work(from).at(b.memory(16)) });
    });
}

#[test]
fn rule_07_only_small_sends_can_be_injected() {
    efa("p5").says("rule 7", || {
        let (a, b) = DIRECT.pair();
        let (from, to) = (a.memory(33).fill(1), b.memory(33));
        let bytes = from.address as *const _;
        assert_eq!(-fi!(a.ep, msg => inject(bytes, 33, 0)), FI_EOPNOTSUPP);
        assert_eq!(-fi!(a.ep, rma => inject(bytes, 8, 0, to.address, to.key)), FI_ENOSYS);
        assert_eq!(a.try_write(&work(from.part(0, 8)).at(to).flags(FI_INJECT)), FI_ENOSYS);
        assert_eq!(fi!(a.ep, msg => inject(bytes, 32, 0)), 0);
        from.fill(2);
        assert_eq!((b.recv(work(to)).done().entry.len, to.byte(31)), (32, 1));
        a.stays_quiet();
    });
}

#[test]
fn rule_08_a_buffer_needs_a_descriptor_of_its_domain_that_covers_it() {
    efa("p5").says("rule 8", || {
        let (a, b) = DIRECT.pair();
        let (from, to) = (a.memory(64), b.memory(128));
        assert_eq!(a.try_write(&work(Memory { descriptor: null_mut(), ..from }).at(to)), FI_EINVAL);
        assert_eq!(a.write(work(to.part(0, 64)).at(to)).status(), 5);
        assert_eq!(a.write(work(from.part(1, 64)).at(to)).status(), 5);
        assert_eq!(a.write(work(from).at(to)).status(), 0);
        a.recv(work(a.memory_for(8, FI_SEND)));
        b.send(work(to.part(0, 8)));
        assert_eq!(a.status(), 5);
    });
}

#[test]
fn rule_08_an_empty_rma_needs_a_descriptor_only_before_2_5() {
    let prepare = || {
        let (a, b) = DIRECT.pair();
        let to = b.memory(8).part(0, 0);
        (a, work(Memory { descriptor: null_mut(), ..to }).at(to), work(to).at(to))
    };
    efa("p5").run(|| {
        let (a, bare, foreign) = prepare();
        assert_eq!([a.write(bare).status(), a.read(foreign).status()], [0, 0]);
    });
    efa("p5").release("2.3").says("rule 8", || {
        let (a, bare, foreign) = prepare();
        assert_eq!([a.try_write(&bare), a.read(foreign).status()], [FI_EINVAL, 5]);
    });
}

#[test]
fn rule_08_an_empty_receive_takes_an_empty_message() {
    efa("p5").run(|| {
        let (a, b) = DIRECT.pair();
        b.recv(work(b.memory(8).part(0, 0)));
        a.send(work(a.memory(8).part(0, 0)).data(3)).done();
        assert_eq!(b.done().entry.data, 3);
    });
}

#[test]
fn rule_08_a_closed_descriptor_aborts() {
    sim("p5").aborts("rule 8", || {
        let (a, b) = DIRECT.pair();
        let from = a.memory(64);
        close(from.mr);
        a.write(work(from).at(b.memory(64)));
    });
}

#[test]
fn rule_12_entries_carry_32_bits_a_length_and_a_source() {
    efa("p5").run(|| {
        let (a, b) = DIRECT.pair();
        let sent =
            a.write(work(a.memory(100)).at(b.memory(100)).data(0x1234_5678_9abc_def0)).done();
        assert_eq!((sent.entry.flags, sent.entry.len), (FI_RMA | FI_WRITE, 0));
        let Completion { entry, source } = b.done();
        assert_eq!(entry.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
        assert_eq!((entry.data, entry.len, source), (0x9abc_def0, 100, 0));
        assert!(entry.buf.is_null() && entry.op_context.is_null());

        let stranger = DIRECT.port(2);
        stranger.insert(b.name());
        stranger.send(work(stranger.memory(8)));
        assert_eq!(b.recv(work(b.memory(8))).done().source, FI_ADDR_NOTAVAIL);
    });
}

#[test]
fn rule_17_fi_more_holds_work_until_the_same_endpoint_posts_without_it() {
    efa("p5").run(|| {
        let (a, b) = DIRECT.pair();
        let (from, to) = (a.memory(8).fill(1), b.memory(8));
        a.write(work(from).at(to).flags(FI_MORE));
        b.write(work(b.memory(8)).at(a.memory(8))).done();
        a.stays_quiet();
        assert_eq!(to.byte(0), 0);
        a.write(work(from).at(b.memory(8))).done();
        a.done();
        assert_eq!(to.byte(0), 1);
    });
}

#[test]
fn rule_18_a_queue_slot_is_free_only_once_the_cq_is_read() {
    efa("p5").with("TX_DEPTH", 2).with("RX_DEPTH", 1).run(|| {
        assert!(Hints { tx_size: 3, ..ANY }.find().is_empty());
        let (a, b) = DIRECT.pair();
        let hidden = Work { context: null_mut(), ..work(a.memory(8)).at(b.memory(8)) };
        a.write(hidden.clone()).write(hidden.clone());
        sleep(A_WHILE);
        assert_eq!(a.try_write(&hidden), FI_EAGAIN);
        // The device never hears of a post that libfabric refuses.
        assert_eq!(network().counts(0, 0).queue_full, (!is_on_device()).into());
        eventually(|| (a.poll().is_err() && a.try_write(&hidden) == 0).then_some(()));
        // libfabric's own data path takes a receive for each descriptor, and the ring has four.
        let mut results = std::iter::repeat_with(|| b.try_recv(&work(b.memory(8)))).take(9);
        let room = results.position(|result| result == FI_EAGAIN).unwrap();
        assert!(room == 1 || is_on_device() && room == 4, "{room}");
    });
}

#[test]
fn rule_19_unsolicited_writes_can_overrun_a_cq() {
    let flood = |count| {
        let (a, b) = introduce(DIRECT.port(0), DIRECT.domain(1).draft(4).enabled());
        let (from, to) = (a.memory(8), b.memory(8));
        (0..count).for_each(|_| _ = a.write(work(from).at(to).data(0)).done());
        sleep(A_WHILE);
    };
    sim("p5").run(|| flood(4));
    sim("p5").aborts("rule 19", || flood(5));
}

#[test]
fn rule_20_without_unsolicited_receive_a_write_with_data_takes_a_receive() {
    const SOLICITED: Hints = Hints { mode: FI_CONTEXT2 | FI_RX_CQ_DATA, ..DIRECT };
    let takes_a_receive = |hints: Hints| {
        let (a, b) = hints.pair();
        a.write(work(a.memory(64)).at(b.memory(64)).data(7)).stays_quiet();
        let receive = work(b.memory(8));
        let entry = b.recv(receive.clone()).done().entry;
        assert_eq!((entry.op_context, entry.data, entry.len), (receive.context, 7, 64));
        a.done();
    };
    efa("p5").run(|| takes_a_receive(SOLICITED));
    efa("p5").with("UNSOLICITED", 0).run(|| {
        assert!(DIRECT.find().is_empty());
        takes_a_receive(SOLICITED);
    });
    efa("p5").env("FI_EFA_USE_UNSOLICITED_WRITE_RECV", "0").run(|| takes_a_receive(DIRECT));
    efa("p5").run(|| {
        let (a, b) = introduce(DIRECT.port(0), SOLICITED.port(1));
        for (from, to) in [(a, b), (b, a)] {
            assert_eq!(from.write(work(from.memory(8)).at(to.memory(8)).data(0)).status(), 18);
            assert_eq!(from.write(work(from.memory(8)).at(to.memory(8))).status(), 0);
        }
    });
}

#[test]
fn rule_20_before_2_4_direct_has_rma_only_on_a_nic_with_unsolicited_receive() {
    for release in ["2.1", "2.3"] {
        let nic = |unsolicited| efa("p5").release(release).with("UNSOLICITED", unsolicited);
        nic(0).run(|| {
            assert_eq!(Hints { mode: FI_CONTEXT2 | FI_RX_CQ_DATA, ..ANY }.fabrics(), ["efa"]);
            assert_eq!(Hints { caps: FI_MSG, ..ANY }.fabrics(), ["efa-direct", "efa"]);
        });
        let declined = nic(1).env("FI_EFA_USE_UNSOLICITED_WRITE_RECV", "0");
        declined.run(|| assert_eq!(ANY.fabrics(), ["efa-direct", "efa"]));
    }
}

#[test]
fn rule_21_a_send_waits_for_any_receive_and_fails_on_a_short_one() {
    efa("p5").with("TIMEOUT_MS", 10).run(|| {
        let (a, b) = DIRECT.pair();
        a.send(work(a.memory(64))).stays_quiet();
        let another = b.insert(DIRECT.port(2).name());
        assert_eq!(b.recv(Work { peer: another, ..work(b.memory(64)) }).done().source, 0);
        a.done();
        b.recv(work(b.memory(63)));
        assert_eq!(a.send(work(a.memory(64))).status(), 11);
    });
    efa("p5").run(|| {
        let impatient = DIRECT.domain(0).draft(0);
        assert_eq!(impatient.set(FI_OPT_EFA_RNR_RETRY, 3usize), 0);
        let (a, _) = introduce(impatient.enabled(), DIRECT.port(1));
        assert_eq!(a.send(work(a.memory(8))).status(), 10);
    });
}

#[test]
fn rule_30_calls_that_the_threading_mode_keeps_apart_may_not_overlap() {
    /// Makes both calls over and over, at the same time.
    fn race(rounds: u64, first: impl Fn() + Sync, second: impl Fn() + Sync) {
        std::thread::scope(|scope| {
            scope.spawn(|| (0..rounds).for_each(|_| first()));
            (0..rounds).for_each(|_| second());
        });
    }
    let poll_two = |threading, rounds| {
        let domain = Hints { threading, ..DIRECT }.domain(0);
        let (a, b) = (domain.draft(0).enabled(), domain.draft(0).enabled());
        race(rounds, || _ = a.poll(), || _ = b.poll());
    };
    sim("p5").run(|| poll_two(FI_THREAD_COMPLETION, 100_000));
    sim("p5").aborts("rule 30: two threads", || poll_two(FI_THREAD_DOMAIN, u64::MAX));
    sim("p5").aborts("rule 30: an AV was changed", || {
        let port = DIRECT.port(0);
        race(u64::MAX, || _ = port.poll(), || _ = port.remove(port.insert(port.name())));
    });
}

#[test]
fn the_plain_calls_do_what_the_message_calls_do() {
    efa("p5").run(|| {
        let (a, b) = DIRECT.pair();
        let (from, to, back) = (a.memory(64).patterned(), b.memory(64), a.memory(64));
        let (bytes, desc) = (from.address as *const _, from.descriptor);
        assert_eq!(fi!(b.ep, msg => recv(to.address as _, 64, to.descriptor, 0, context())), 0);
        assert_eq!(fi!(a.ep, msg => senddata(bytes, 40, desc, 5, 0, context())), 0);
        assert_eq!((a.status(), b.done().entry.data, to.byte(39), to.byte(40)), (0, 5, 40, 0));
        assert_eq!(fi!(a.ep, rma => writedata(bytes, 64, desc, 6, 0, to.address, to.key, context())), 0);
        assert_eq!((a.status(), b.done().entry.data), (0, 6));
        assert_eq!(fi!(a.ep, rma => read(back.address as _, 64, back.descriptor, 0, to.address, to.key, context())), 0);
        assert_eq!((a.done().entry.flags, back.bytes()), (FI_RMA | FI_READ, from.bytes()));
    });
}
