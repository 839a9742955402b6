//! Puts and gets: their sizes, their streams, and how many can wait at once.

use std::ops::Range;
use std::sync::Arc;

use weft_host::gin::{Proxy, Signal, Transfer, Version, Window};
use weft_host::{HostMemory, Memory, MemoryKind, Pattern};
use weft_tests::{KIB, MIB, Rig, Test, for_a_while};

use super::solo;
use super::team::{Member, STREAMS, Team, WORD, assert_holds, on_both_kinds, on_tables};

const WITH_GET: [Version; 3] = [Version::Gin13, Version::Rma14, Version::Rma15];
const STRIPE: usize = 128 * KIB;
/// The number of blank bytes between two transfers. It is odd, so that transfers start at every
/// alignment.
const GAP: usize = 13;

/// Sizes on both sides of a packet, a stripe and two stripes, laid out with gaps.
fn slots() -> Vec<Range<usize>> {
    let edges = [8, 8 * KIB, STRIPE, 2 * STRIPE].into_iter().flat_map(|n| [n - 1, n, n + 1]);
    let sizes = [0, 1, 8 * KIB - 64, 8 * KIB + 700, MIB + 5].into_iter().chain(edges);
    let mut end = 0;
    sizes
        .map(|size| {
            end += GAP + size;
            end - size..end
        })
        .collect()
}

fn pattern(rank: usize, index: usize) -> Pattern {
    Pattern::Seeded((rank << 32 | index) as u64)
}

/// Has `post` move each of [`slots`], from an offset that is `SHIFT` further on, and checks that
/// they came from `sender` and that nothing else was written.
fn assert_moves_every_size(
    member: &mut Member,
    sender: usize,
    post: impl Fn(&mut Member, [(&Window, usize); 2], usize),
    finish: impl Fn(&mut Member),
) {
    const SHIFT: usize = 3;
    let slots = slots();
    let size = slots.last().unwrap().end + GAP;
    let [from, to] = [(); 2].map(|()| member.window(size, Pattern::Blank));
    for (index, slot) in slots.iter().enumerate() {
        pattern(member.rank, index).fill(&**from.memory(), slot.start + SHIFT..slot.end + SHIFT);
    }
    member.sync();
    for slot in &slots {
        post(member, [(&from, slot.start + SHIFT), (&to, slot.start)], slot.len());
    }
    finish(member);
    for (index, slot) in slots.into_iter().enumerate() {
        let around = [slot.start - GAP..slot.start, slot.end..slot.end + GAP];
        pattern(sender, index).check(&**to.memory(), slot).unwrap();
        around.into_iter().for_each(|gap| Pattern::Blank.check(&**to.memory(), gap).unwrap());
    }
}

/// Puts every size to the rank that is `distance` further on.
fn assert_puts_every_size(member: &mut Member, distance: usize) {
    let (signals, ranks) = (member.signals(1), member.ranks);
    let (target, sender) =
        ((member.rank + distance) % ranks, (member.rank + ranks - distance) % ranks);
    let put = |member: &mut Member, [from, to]: [(&Window, usize); 2], size| {
        let put = Transfer::new(from.0.at(from.1), target, to.0.at(to.1), size);
        member.proxy.put(0, put).unwrap();
    };
    assert_moves_every_size(member, sender, put, |member| {
        member.proxy.signal(0, target, Signal::inc(signals.at(0))).unwrap();
        member.await_signal(&signals, 0, 1);
    });
}

/// Gets every size from the rank that is `distance` further on.
fn assert_gets_every_size(member: &mut Member, distance: usize) {
    let (signals, owner) = (member.signals(1), (member.rank + distance) % member.ranks);
    let get = |member: &mut Member, [from, to]: [(&Window, usize); 2], size| {
        let get = Transfer::new(to.0.at(to.1), owner, from.0.at(from.1), size);
        member.proxy.get(0, get).unwrap();
    };
    assert_moves_every_size(member, owner, get, |member| {
        member.drain();
        member.proxy.flush(0, Some(&signals)).unwrap();
        member.proxy.flush(0, None).unwrap();
        member.drain();
    });
}

#[test]
fn puts_of_every_size_land_exactly() {
    solo().run(|_| on_tables(&Version::ALL, 2, |member| assert_puts_every_size(member, 1)));
}

#[test]
fn gets_of_every_size_land_exactly() {
    solo().run(|_| on_tables(&WITH_GET, 2, |member| assert_gets_every_size(member, 1)));
}

#[test]
fn puts_and_gets_land_exactly_over_three_rails() {
    solo().env("WEFT_RAILS", "3").run(|_| {
        on_both_kinds(2, |member| {
            assert_puts_every_size(member, 1);
            assert_gets_every_size(member, 1);
        });
    });
}

#[test]
fn a_rank_puts_to_and_gets_from_itself() {
    solo().run(|_| {
        on_both_kinds(2, |member| {
            assert_puts_every_size(member, 0);
            assert_gets_every_size(member, 0);
        });
    });
}

#[test]
fn a_get_is_served_by_a_rank_that_is_not_polling() {
    solo().run(|_| {
        on_both_kinds(2, |member| {
            let from = member.window(20 * KIB, Pattern::Seeded(1));
            let to = member.window(20 * KIB, Pattern::Blank);
            if member.rank == 0 {
                member.proxy.get(0, Transfer::new(to.at(0), 1, from.at(0), 20 * KIB)).unwrap();
                member.drain();
                assert_holds(to.memory(), Pattern::Seeded(1));
            }
            member.meet();
        });
    });
}

#[test]
fn the_source_may_be_rewritten_once_its_put_is_done() {
    const SIZES: [usize; 4] = [8, 8 * KIB, 100 * KIB, MIB];
    solo().run(|_| {
        on_both_kinds(2, |member| {
            let (from, signals) = (member.window(MIB, Pattern::Blank), member.signals(1));
            let to = member.window(SIZES.len() * MIB, Pattern::Blank);
            for (index, size) in SIZES.into_iter().enumerate() {
                pattern(0, index).fill(&**from.memory(), 0..size);
                let put = Transfer::new(from.at(0), member.next(), to.at(index * MIB), size);
                member.proxy.put_signal(0, put, Signal::inc(signals.at(0))).unwrap();
                member.drain();
                Pattern::Blank.fill(&**from.memory(), 0..size);
            }
            member.await_signal(&signals, 0, SIZES.len() as u64);
            for (index, size) in SIZES.into_iter().enumerate() {
                pattern(0, index).check(&**to.memory(), index * MIB..index * MIB + size).unwrap();
            }
        });
    });
}

#[test]
fn streams_and_contexts_share_their_collcomms_windows() {
    const SIZE: usize = 10 * KIB;
    const ALL: usize = 2 * STREAMS as usize;
    solo().run(|_| {
        on_tables(&WITH_GET, 2, |member| {
            let from = member.window(SIZE, Pattern::Seeded(1));
            let (to, signals) = (member.window(ALL * SIZE, Pattern::Blank), member.signals(ALL));
            let mut other = Proxy::new(&member.comm, STREAMS).unwrap();
            let peer = member.next();
            for index in 0..ALL {
                let proxy = if index % 2 == 0 { &mut member.proxy } else { &mut other };
                let put = Transfer::new(from.at(0), peer, to.at(index * SIZE), SIZE);
                let signal = Signal::inc(signals.at(index * WORD));
                proxy.put_signal(index as i32 / 2, put, signal).unwrap();
            }
            member.turn_until(|_| other.turn().map(|()| other.outstanding() == 0).unwrap());
            // The first context goes on without the second.
            other.destroy().unwrap();
            for index in 0..ALL {
                member.await_signal(&signals, index * WORD, 1);
                let slot = index * SIZE..(index + 1) * SIZE;
                Pattern::Seeded(1).check(&**to.memory(), slot).unwrap();
            }
        });
    });
}

#[test]
fn a_put_that_promises_more_leaves_even_if_none_follows() {
    solo().run(|_| {
        on_both_kinds(2, |member| {
            let from = member.window(KIB, Pattern::Seeded(1));
            let (to, signals) = (member.window(KIB, Pattern::Blank), member.signals(1));
            let put = Transfer::new(from.at(0), member.next(), to.at(0), KIB);
            let put = Transfer { aggregates: true, ..put };
            member.proxy.put_signal(0, put, Signal::inc(signals.at(0))).unwrap();
            member.await_signal(&signals, 0, 1);
            assert_holds(to.memory(), Pattern::Seeded(1));
        });
    });
}

/// Both ranks post thousands of operations before either polls.
fn assert_queues_without_loss(member: &mut Member) {
    const OPERATIONS: usize = 3000;
    const SIZE: usize = 600;
    let (all, peer) = (OPERATIONS * SIZE, member.next());
    let from = member.window(all, pattern(member.rank, 0));
    let (to, signals) = (member.window(all, Pattern::Blank), member.signals(1));
    let signal = Signal::inc(signals.at(0));
    for index in 0..OPERATIONS {
        let (from, to) = (from.at(index * SIZE), to.at(index * SIZE));
        let posted = match index % 3 {
            0 => member.proxy.get(0, Transfer::new(to, peer, from, SIZE)),
            1 => member.proxy.put(0, Transfer::new(from, peer, to, SIZE)),
            _ => member.proxy.put_signal(0, Transfer::new(from, peer, to, SIZE), signal),
        };
        posted.unwrap();
    }
    member.meet();
    member.sync();
    member.await_signal(&signals, 0, OPERATIONS as u64 / 3);
    assert_holds(to.memory(), pattern(peer, 0));
    for_a_while(|| member.await_signal(&signals, 0, OPERATIONS as u64 / 3));
}

#[test]
fn thousands_of_operations_are_queued_without_loss() {
    solo().run(|_| on_both_kinds(2, assert_queues_without_loss));
}

#[test]
fn operations_are_queued_without_loss_behind_a_tiny_nic_queue() {
    let test = solo().on("p5", MemoryKind::Host).with_gpudirect().env("EFA_SIM_TX_DEPTH", "4");
    // The plugin keeps within the queue's size, so the simulator also refuses posts that would fit.
    test.env("EFA_SIM_EAGAIN", "7").run(|rank| {
        on_both_kinds(2, assert_queues_without_loss);
        // The real provider refuses a post without telling the device.
        if !Rig::has_real_provider() {
            assert_ne!(rank.counts(0, |counts| counts.queue_full), [0; 4], "no queue was full");
        }
    });
}

/// NCCL splits such a transfer only from 2.30.
fn assert_puts_over_a_gibibyte(test: Test) {
    const SIZE: usize = (1 << 30) + MIB + 1;
    test.run(|_| {
        Team::new(Version::Gin11, MemoryKind::Host, 2).run(|member| {
            let memory: Arc<dyn Memory> = Arc::new(HostMemory::new(SIZE).unwrap());
            // SAFETY: the advice changes no byte. Huge pages save most of this test's time.
            unsafe { libc::madvise(memory.address().cast(), SIZE, libc::MADV_HUGEPAGE) };
            [Pattern::Seeded(1), Pattern::Blank][member.rank].fill(&*memory, 0..SIZE);
            let (window, signals) = (member.keep(member.register(&memory)), member.signals(1));
            if member.rank == 0 {
                let put = Transfer::new(window.at(0), 1, window.at(0), SIZE);
                member.proxy.put_signal(0, put, Signal::inc(signals.at(0))).unwrap();
            }
            // The whole put may take longer than one wait allows, so each eighth gets a wait of its
            // own.
            for end in (1..=8).map(|eighths| SIZE / 8 * eighths) {
                member.turn_until(|_| Pattern::Blank.check(&*memory, end - 1..end).is_err());
                let have_all_come = member.arrive();
                member.turn_until(|_| have_all_come());
            }
            if member.rank == 1 {
                member.await_signal(&signals, 0, 1);
                assert_holds(&memory, Pattern::Seeded(1));
            }
        });
    });
}

#[test]
fn one_put_of_over_a_gibibyte_is_written_whole() {
    assert_puts_over_a_gibibyte(
        solo().on("p5", MemoryKind::Host).with_gpudirect().env("WEFT_RAILS", "1"),
    );
}

#[test]
#[ignore = "it takes 15 s in a debug build"]
fn one_put_of_over_a_gibibyte_arrives_whole_where_the_nics_do_not_write() {
    assert_puts_over_a_gibibyte(solo());
}
