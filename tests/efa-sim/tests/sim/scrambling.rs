//! The freedoms that EFA takes with order and time.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::fabric::*;
use crate::scenario::{A_WHILE, Scenario, efa, eventually, network, sim};

/// Pauses are long enough here for a thread on a busy machine to see what happens between them.
fn slowly(profile: &str) -> Scenario {
    efa(profile).with("JITTER_US", 2000)
}

/// The order in which 32 writes complete at their target.
fn arrival_order(a: Port, b: Port) -> Vec<u64> {
    let (from, to) = (a.memory(8), b.memory(8));
    (0..32).for_each(|index| _ = a.write(work(from).at(to).data(index)));
    (0..32).map(|_| b.done().entry.data).collect()
}

#[test]
fn rule_13_operations_overtake_and_either_side_may_complete_first() {
    slowly("p5").run(|| {
        let (a, b) = DIRECT.pair();
        assert!(!arrival_order(a, b).is_sorted());
        (0..32).for_each(|_| _ = a.done());

        let (from, to) = (a.memory(8), b.memory(8));
        let mut seen_alone = BTreeSet::new();
        eventually(|| {
            a.write(work(from).at(to).data(0));
            let first = eventually(|| [a, b].iter().position(|port| port.poll().is_ok()));
            if [b, a][first].poll().is_err() {
                seen_alone.insert(first);
                [b, a][first].done();
            }
            (seen_alone.len() == 2).then_some(())
        });
    });
}

/// Watches one write of two blocks land. Says if the last byte was seen before the first one, and
/// if the end of a block was seen before its start.
fn watch_a_write(a: Port, from: Memory, to: Memory) -> (bool, bool) {
    to.fill(0);
    a.write(work(from).at(to));
    let (mut overtaken, mut torn) = (false, false);
    let early = |late, first| to.byte(late) == 1 && to.byte(first) == 0;
    eventually(|| {
        overtaken |= early(255, 0);
        torn |= early(127, 0) || early(255, 128);
        a.poll().ok()
    });
    (overtaken, torn)
}

#[test]
fn rule_14_pieces_land_in_any_order_and_blocks_are_whole_only_where_promised() {
    for promised in [true, false] {
        slowly("p5").with("IN_ORDER", u8::from(promised)).run(|| {
            let accepted = DIRECT.domain(0).draft(0).set(WRITES_IN_ORDER, true) == 0;
            assert_eq!(accepted, promised);
            let (a, b) = DIRECT.pair();
            let (from, to) = (a.memory(256).fill(1), b.memory(256));
            let mut overtakings = 0;
            eventually(|| {
                let (overtaken, torn) = watch_a_write(a, from, to);
                assert!(!(promised && torn));
                overtakings += u32::from(overtaken);
                (if promised { overtakings == 5 } else { torn }).then_some(())
            });
        });
    }
    efa("p4d")
        .run(|| assert_eq!(SOFTWARE.domain(0).draft(0).set(WRITES_IN_ORDER, true), FI_EOPNOTSUPP));
}

/// Clears a flag in place as soon as `arrived` says so. Says if the flag came back.
fn flag_comes_back(a: Port, write: Work, flag: Memory, arrived: impl Fn() -> bool) -> bool {
    flag.fill(0);
    a.write(write);
    eventually(|| arrived().then_some(()));
    flag.fill(0);
    a.done();
    flag.byte(0) == 1
}

#[test]
fn rule_15_p5en_refuses_the_order_option_and_lands_payloads_twice() {
    slowly("p5en").run(|| {
        assert_eq!(DIRECT.domain(0).draft(0).set(WRITES_IN_ORDER, true), FI_EOPNOTSUPP);
        let (a, b) = DIRECT.pair();
        let (from, flag) = (a.memory(8).fill(1), b.memory(8));
        eventually(|| {
            flag_comes_back(a, work(from).at(flag), flag, || flag.byte(0) == 1).then_some(())
        });
        assert!(network().counts(0, 0).replays > 0);
        for _ in 0..30 {
            assert!(!flag_comes_back(a, work(from).at(flag).data(0), flag, || b.poll().is_ok()));
        }
    });
    slowly("p5en").with("REPLAY", "late").run(|| {
        let (a, b) = DIRECT.pair();
        let (from, flag) = (a.memory(8).fill(1), b.memory(8));
        eventually(|| {
            flag_comes_back(a, work(from).at(flag).data(0), flag, || b.poll().is_ok()).then_some(())
        });
    });
}

#[test]
fn rule_16_a_source_is_read_late_and_data_lands_with_nobody_polling() {
    slowly("p5").run(|| {
        let (a, b) = DIRECT.pair();
        let (from, to) = (a.memory(1), b.memory(1));
        eventually(|| {
            a.write(work(from.fill(1)).at(to.fill(0)));
            from.fill(2);
            let landed = eventually(|| Some(to.byte(0)).filter(|&byte| byte != 0));
            a.done();
            (landed == 2).then_some(())
        });
    });
}

#[test]
fn the_seed_decides_the_choices() {
    let log =
        |seed| efa("p5").with("SEED", seed).log(|| eprintln!("{}", DIRECT.port(0).memory(8).key));
    let logs = [1, 2, 1].map(log);
    assert!(logs[0] == logs[2] && logs[0] != logs[1], "{logs:?}");
}

#[test]
fn the_fast_mode_keeps_order_and_replays_nothing() {
    slowly("p5en").with("FAST", 1).run(|| {
        let (a, b) = DIRECT.pair();
        assert!(arrival_order(a, b).is_sorted());
        assert_eq!(network().counts(0, 0).replays, 0);
    });
}

#[test]
fn the_fast_mode_needs_polls_except_for_a_mailbox() {
    sim("p5en").with("FAST", 1).run(|| {
        let (a, b) = DIRECT.pair();
        let (from, mailbox, buffer) = (a.memory(64).fill(1), b.memory(64), b.memory(64));
        a.write(work(from).at(mailbox)).write(work(from).at(buffer).data(0));
        sleep(A_WHILE);
        assert_eq!((mailbox.byte(63), buffer.byte(63)), (1, 0));
        b.done();
        assert_eq!(buffer.byte(63), 1);
    });
}

#[test]
fn a_wire_delay_is_paid_each_way() {
    for fast in [0, 1] {
        efa("p5").with("FAST", fast).with("WIRE_US", 30_000).run(|| {
            let (a, b) = DIRECT.pair();
            let start = Instant::now();
            a.write(work(a.memory(8)).at(b.memory(8)).data(0));
            b.done();
            assert!(start.elapsed() >= Duration::from_millis(30));
            a.done();
            assert!(start.elapsed() >= Duration::from_millis(60));
        });
    }
}
