//! On `efa-direct`, a region that closes under writes fails those writes and nothing else.

use weft_fabric::{Trouble, Write};
use weft_host::MemoryKind;
use weft_tests::{KIB, libfabric};

use super::alone_on_p5;
use crate::assert_contains;
use crate::fabric::{nics, two_ends};

const NICS: usize = 32;
/// The receives that a rail posts for writes to use up.
const WRITE_RECEIVES: usize = 256;
/// So many that a later write finds a receive only if those are posted again.
const REFUSED: usize = WRITE_RECEIVES + 32;
/// The writes that race with the close. Each that lands uses up a receive too, and leaves no error entry.
const RACING: usize = 8;

fn close_a_region_under_writes() {
    let nics = nics();
    assert!(nics[0].profile.keys_fence_writes);
    let (mut near, mut far) = two_ends(&nics);
    let (good, doomed) = (near.write_to(&mut far, 64 * KIB, Some(1)), far.register_again());
    let (at, itself) = (far.rail.remote(doomed), far.rail.insert_itself().unwrap());

    (0..RACING).for_each(|_| near.post(&mut far, Write { at, ..good }));
    // SAFETY: it is no operation's source, and the provider fences.
    unsafe { far.rail.deregister(doomed) };
    near.drive(&mut far, |near, _| near.finished + near.troubles.len() == RACING);

    far.bytes.fill(0);
    near.bytes.fill(1);
    let (finished, failed) = (near.finished, near.troubles.len());
    let late = Write { at, ..near.write_to(&mut far, 8, Some(1)) };
    (0..REFUSED).for_each(|_| near.post(&mut far, late));
    near.post(&mut far, Write { data: None, ..late });
    // SAFETY: the address stays inserted.
    unsafe { far.rail.touch(itself, at, ()) }.unwrap();
    near.drive(&mut far, |near, far| {
        near.troubles.len() == failed + REFUSED + 1 && !far.troubles.is_empty()
    });
    assert!(far.bytes.iter().all(|&byte| byte == 0), "a write has passed the fence");

    near.post(&mut far, good);
    near.drive(&mut far, |near, far| near.finished == finished + 1 && far.landed == finished + 1);
    near.send(&mut far, 1);
    for trouble in near.troubles.iter().chain(&far.troubles) {
        let Trouble::Failed((), error) = trouble else { panic!("{}", trouble.error()) };
        assert!(error.is_remote() && !error.is_timeout(), "{error}");
        assert_contains(error.likely_cause().unwrap(), "has probably aborted");
    }
    assert_eq!(far.troubles.len(), 1, "the target hears only of its own read");
}

#[test]
fn only_the_operations_that_name_a_closed_region_fail() {
    let test = alone_on_p5(MemoryKind::Host).needing("efa-direct", libfabric::version() >= (2, 1));
    test.run(|_| close_a_region_under_writes());
}

#[test]
fn a_target_whose_nic_reports_refused_writes_goes_on() {
    for (unsolicited, since) in [("1", (2, 1)), ("0", (2, 4))] {
        let test = alone_on_p5(MemoryKind::Host).env("EFA_SIM_UNSOLICITED", unsolicited);
        test.needing("efa-direct on this NIC", libfabric::version() >= since).run(|rank| {
            // libfabric may list the NICs in any order.
            for nic in 0..NICS {
                rank.network().inject(&format!("nic {nic} reports refusals")).unwrap();
            }
            close_a_region_under_writes();
            // The writer's NIC has error entries in any case.
            let errors = rank.counts::<NICS>(0, |it| it.errors);
            let with_many =
                errors.iter().filter(|&&count| count >= (WRITE_RECEIVES - RACING) as u64);
            assert_eq!(with_many.count(), 2, "{errors:?}");
        });
    }
}
