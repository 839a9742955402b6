//! What a signal adds, and when it may show.

use std::sync::{Arc, Barrier};

use weft_host::gin::{Signal, Transfer, Version, Window};
use weft_host::{HostMemory, Memory, MemoryKind, Pattern};
use weft_tests::{GpuMemory, KIB, Test, for_a_while, gpu};

use super::solo;
use super::team::{KINDS, Member, STREAMS, Team, WORD, in_threads, on_both_kinds, on_tables};

/// Adding this value changes both halves of a word, so a torn value is no multiple of it.
const STEP: u64 = u32::MAX as u64;

#[test]
fn inc_adds_one_and_add_adds_its_value() {
    solo().run(|_| {
        on_tables(&Version::ALL, 2, |member| {
            let (data, signals) = (member.window(64, Pattern::Blank), member.signals(6));
            let (peer, word) = (member.next(), |index| signals.at(index * WORD));
            let put = |size| Transfer::new(data.at(0), peer, data.at(32), size);
            let proxy = &mut member.proxy;
            proxy.put_signal(0, put(8), Signal::inc(word(0))).unwrap();
            proxy.put_signal(0, put(0), Signal::add(word(1), 1 << 40 | 7)).unwrap();
            proxy.signal(0, peer, Signal::add(word(2), 0)).unwrap();
            // The sum wraps.
            proxy.signal(0, peer, Signal::add(word(3), u64::MAX)).unwrap();
            proxy.signal(0, peer, Signal::add(word(3), 3)).unwrap();
            proxy.signal(0, peer, Signal::inc(word(5))).unwrap();
            let words = || [0, 1, 2, 3, 4, 5].map(|index| signals.memory().word(index * WORD));
            let expected = [1, 1 << 40 | 7, 0, 2, 0, 1];
            member.turn_until(|_| words() == expected);
            member.sync();
            assert_eq!(words(), expected);
        });
    });
}

#[test]
fn a_word_of_any_window_can_be_a_signal_and_its_neighbours_stay() {
    const AT: usize = 64 * KIB - WORD;
    solo().run(|_| {
        on_both_kinds(2, |member| {
            let window = member.window(128 * KIB, Pattern::Blank);
            let before = window.memory().word(AT);
            member.sync();
            member.proxy.signal(0, member.next(), Signal::add(window.at(AT), 5)).unwrap();
            member.await_signal(&window, AT, before + 5);
            for range in [0..AT, AT + WORD..128 * KIB] {
                Pattern::Blank.check(&**window.memory(), range).unwrap();
            }
        });
    });
}

/// Rank 0 fills slot after slot. Whenever rank 1 sees the count go up, those slots must be whole.
fn assert_data_is_whole_when_its_signal_shows(member: &mut Member, signals_kind: MemoryKind) {
    const SIZES: [usize; 6] = [60 * KIB + 1, 8, 9 * KIB, 200, 33 * KIB, 8 * KIB];
    const SLOT: usize = 64 * KIB;
    const SLOTS: usize = 90;
    let slot = |index: usize| index * SLOT..index * SLOT + SIZES[index % SIZES.len()];
    let data_kind = member.kind;
    let [from, to] = [(); 2].map(|()| member.window(SLOTS * SLOT, Pattern::Blank));
    member.kind = signals_kind;
    let signals = member.signals(1);
    member.kind = data_kind;

    if member.rank == 0 {
        (0..SLOTS)
            .for_each(|index| Pattern::Seeded(index as u64).fill(&**from.memory(), slot(index)));
        let put = |start, end| Transfer::new(from.at(start), 1, to.at(start), end - start);
        let signal = Signal::inc(signals.at(0));
        for index in 0..SLOTS {
            let (start, end) = (slot(index).start, slot(index).end);
            // The signal has all of the data, only the last bytes, or none.
            let cut = [start, end - 4, end][index / SIZES.len() % 3];
            if cut > start {
                member.proxy.put(0, put(start, cut)).unwrap();
            }
            let rest = if cut < end { put(cut, end) } else { Transfer::nothing(1) };
            // NCCL relies on a weak signal being strong, when it has split a put.
            member
                .proxy
                .put_signal(0, rest, Signal { is_strong: index % 5 > 0, ..signal })
                .unwrap();
            if index % 7 == 0 {
                member.drain();
            }
        }
    } else {
        let mut checked = 0;
        member.turn_until(|_| {
            let shown = signals.memory().word(0) as usize;
            for index in (checked..shown).rev() {
                let result = Pattern::Seeded(index as u64).check(&**to.memory(), slot(index));
                assert_eq!(result, Ok(()), "slot {index}, at a {signals_kind:?} signal of {shown}");
            }
            checked = shown;
            checked == SLOTS
        });
    }
    member.sync();
}

fn assert_signals_wait_for_data(test: Test) {
    test.env("WEFT_RAILS", "4").env("WEFT_MIN_STRIPE_SIZE", "4K").run(|_| {
        Team::new(Version::Rma15, MemoryKind::Cuda, 2).run(|member| {
            for kind in KINDS {
                member.kind = kind;
                for signals in KINDS {
                    assert_data_is_whole_when_its_signal_shows(member, signals);
                }
            }
        });
    });
}

#[test]
fn data_is_whole_when_its_signal_shows() {
    assert_signals_wait_for_data(solo());
}

#[test]
fn data_is_whole_when_its_signal_shows_though_one_rail_lags() {
    let test = solo()
        .on("p5", MemoryKind::Host)
        .with_gpudirect()
        .env("EFA_SIM_FAULTS", "nic 2 delay 2000");
    assert_signals_wait_for_data(test);
}

#[test]
fn data_is_whole_when_its_signal_shows_where_the_nic_replays_writes() {
    assert_signals_wait_for_data(solo().on("p5en", MemoryKind::Host).with_gpudirect());
}

#[test]
fn data_is_whole_when_its_signal_shows_where_gpu_writes_need_a_flush() {
    assert_signals_wait_for_data(solo().on("p6e-gb200", MemoryKind::Host).with_gpudirect());
}

/// Adds [`STEP`] that many `times` to `word` on rank 0, over all streams.
fn add_steps(member: &mut Member, word: &Window, times: u64) {
    for stream in (0..STREAMS).cycle().take(times as usize) {
        member.proxy.signal(stream, 0, Signal::add(word.at(0), STEP)).unwrap();
        member.proxy.turn().unwrap();
        assert_eq!(word.memory().word(0) % STEP, 0, "a torn value");
    }
}

#[test]
fn no_add_is_lost_from_eight_ranks_or_after_a_reset() {
    const TIMES: u64 = 100;
    solo().run(|_| {
        on_both_kinds(8, |member| {
            let signals = member.signals(1);
            for start in [0, 0, 1000 * STEP] {
                signals.memory().write(0, &start.to_ne_bytes());
                member.sync();
                add_steps(member, &signals, TIMES);
                if member.rank == 0 {
                    member.await_signal(&signals, 0, start + 8 * TIMES * STEP);
                }
                member.sync();
            }
        });
    });
}

#[test]
fn no_add_is_lost_from_two_collcomms_onto_one_word() {
    const TIMES: u64 = 300;
    // The wait leaves time between one collComm's read of the word and its write.
    solo().env("FAKE_CUDA_WAIT_US", "100").run(|_| {
        let words: [Arc<dyn Memory>; 2] = [
            Arc::new(HostMemory::new(WORD).unwrap()),
            Arc::new(GpuMemory(gpu().alloc(WORD).unwrap())),
        ];
        let teams = words.each_ref().map(|word| Team::new(Version::Rma15, word.kind(), 2));
        for (team, shared) in teams.iter().zip(&words) {
            shared.write(0, &[0; WORD]);
            let have_connected = Barrier::new(4);
            in_threads([team; 2], |_, team| {
                team.run(|member| {
                    let own = member.memory(WORD, Pattern::Blank);
                    own.write(0, &[0; WORD]);
                    let word = member.keep(member.register([shared, &own][member.rank]));
                    have_connected.wait();
                    add_steps(member, &word, TIMES);
                    member.turn_until(|_| shared.word(0) >= 4 * TIMES * STEP);
                    for_a_while(|| member.proxy.turn().unwrap());
                });
            });
            assert_eq!(shared.word(0), 4 * TIMES * STEP);
        }
    });
}
