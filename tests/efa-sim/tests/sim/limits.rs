//! What a NIC has only so much of: for all the processes of its host, and while they live.

use crate::child::{Child, Line};
use crate::fabric::*;
use crate::scenario::{device, efa, network};

/// Checks that NIC 0 of each host has `limit` of some object. `prepare` runs once in each process,
/// and gives a closure that takes one more object, if there is one.
fn assert_limit<Take: FnMut() -> bool>(limit: usize, prepare: impl Fn() -> Take) {
    let holder = |host, count| {
        let mut child = Child::on_host(host, |line: &mut Line| {
            let mut take = prepare();
            assert!((0..count).all(|_| take()));
            line.meet();
            line.meet();
        });
        child.line.meet();
        child
    };
    let (neighbour, _stranger) = (holder(0, limit - 1), holder(1, limit));
    let mut take = prepare();
    assert_eq!([take(), take()], [true, false]);
    neighbour.signal(libc::SIGKILL);
    assert!(take(), "what a dead process held is free");
}

#[test]
fn rule_25_a_nic_has_256_qps_unless_it_is_given_fewer() {
    for (scenario, limit) in [(efa("p5"), 256), (efa("p5").with("MAX_QPS", 3), 3)] {
        scenario.with("TX_DEPTH", 32).with("RX_DEPTH", 32).says("rule 25", || {
            assert_limit(limit, || {
                let domain = DIRECT.domain(0);
                move || {
                    let error = domain.draft(64).enable();
                    assert!([0, FI_ENOMEM].contains(&error), "{error}");
                    error == 0
                }
            });
            let counts = network().counts(0, 0);
            assert_eq!((counts.qps, counts.peak_qps), (2, limit as u64));
            assert_eq!(DIRECT.domain(1).draft(0).enable(), 0);
        });
    }
}

#[test]
fn rule_25_a_cq_has_32768_entries_unless_it_is_given_another_limit() {
    let errors =
        |hints: Hints, sizes: [usize; 2]| sizes.map(|it| hints.domain(0).open_cq(it).err());
    let second_is_refused = [None, Some(FI_EINVAL)];
    efa("p5").says("rule 25", || {
        assert_eq!(errors(DIRECT, [32_768, 32_769]), second_is_refused);
        assert_eq!(errors(SOFTWARE, [32_768, 32_769]), second_is_refused);
    });
    efa("p5").with("MAX_CQ_ENTRIES", 1500).says("rule 25", || {
        assert_eq!(errors(DIRECT, [1024, 1025]), second_is_refused, "sizes are rounded up");
        assert_eq!(SOFTWARE.domain(0).open_cq(1).err(), Some(FI_EINVAL));
    });
}

#[test]
fn a_nic_has_as_many_protection_domains_as_it_is_given() {
    device("p5").with("MAX_PDS", 3).run(|| {
        assert_limit(3, || || DIRECT.try_domain(0).is_ok());
        let counts = network().counts(0, 0);
        assert_eq!((counts.pds, counts.peak_pds), (2, 3));
    });
}

#[test]
fn a_nic_has_1024_address_handles_unless_it_is_given_another_limit() {
    for (scenario, limit) in [(device("p5"), 1024), (device("p5").with("MAX_AHS", 3), 3)] {
        scenario.run(|| {
            assert_limit(limit, || {
                let port = DIRECT.port(0);
                let (mut name, mut peers) = (port.name(), 0..);
                move || {
                    // The last two bytes of a GID are its host and its NIC.
                    let peer: usize = peers.next().unwrap();
                    (name[14], name[15]) = ((peer / 32) as u8, (peer % 32) as u8);
                    port.try_insert(name).is_some()
                }
            });
            let counts = network().counts(0, 0);
            assert_eq!((counts.ahs, counts.peak_ahs), (2, limit as u64));
        });
    }
}

#[test]
fn a_domain_needs_one_address_handle_for_each_peer_nic() {
    device("p5").with("MAX_AHS", 1).run(|| {
        let (port, [first, second]) = (DIRECT.port(0), [1, 1].map(|nic| DIRECT.port(nic).name()));
        let addresses = [port.insert(first), port.insert(second)];
        let elsewhere = DIRECT.port(0);
        for address in addresses {
            assert_eq!((elsewhere.try_insert(first), port.remove(address)), (None, 0));
        }
        assert_eq!(elsewhere.try_insert(first), Some(0));
    });
}

#[test]
fn each_process_may_lock_as_much_memory_as_it_is_given() {
    device("p5").with("MAX_LOCKED_KIB", 4096).run(|| {
        let mut child = Child::fork(|line| {
            DIRECT.port(0).memory(3 << 20);
            line.meet();
            line.meet();
        });
        child.line.meet();
        let (a, b) = DIRECT.pair();
        let first = a.memory(3 << 20);
        let attr = fi_mr_attr { access: ALL_ACCESS, ..Default::default() };
        let again = || b.domain.register(first.address, first.len, attr, 0).err();
        assert_eq!(again(), Some(FI_ENOMEM), "each region pays for its pages, on whichever NIC");
        assert_eq!((close(first.mr), again()), (0, None));
    });
}
