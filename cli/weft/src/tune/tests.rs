//! The search, on a network of formulas and a clock of its own.

use anyhow::Result;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use weft_tuner::{Algorithm, Choice, Collective, Pair, Protocol, Question, Rule, Shape};

use super::data::Extent;
use super::findings::Findings;
use super::plan::Plan;
use super::timing::{Bench, Comparison, Point, Survey};
use super::{proof, search};
use crate::bench::statistics::Ratio;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const SHAPE: Shape = Shape { nodes: 3, ranks: 24 };
const RING: Pair = Pair::RING_SIMPLE;
const TREE: Pair = Pair { algorithm: Algorithm::Tree, protocol: Protocol::Simple };
const TREE_LL: Pair = Pair { algorithm: Algorithm::Tree, protocol: Protocol::Ll };

/// NCCL always takes the ring, whose time is 100 µs and 1 ns a byte.
struct Model<F> {
    /// How many times as long a choice takes at a size.
    factor: F,
    /// The most by which a time is too long, as a part of it.
    noise: f64,
    random: SmallRng,
    clock: f64,
    largest_by_ll: usize,
}

impl<F: Fn(Choice, usize) -> f64> Model<F> {
    fn new(factor: F) -> Self {
        Self {
            factor,
            noise: 0.01,
            random: SmallRng::seed_from_u64(1),
            clock: 0.0,
            largest_by_ll: 0,
        }
    }

    fn run(
        &mut self,
        Point { collective, bytes, .. }: Point,
        rules: &[Rule],
        repeats: usize,
    ) -> f64 {
        let question =
            Question { collective: Some(collective), bytes, pipelined: 1, is_registered: false };
        let choice =
            rules.iter().find(|rule| rule.answers(SHAPE, &question)).map(|rule| rule.choice);
        if choice.is_some_and(|choice| choice.pair == TREE_LL) {
            self.largest_by_ll = self.largest_by_ll.max(bytes);
        }
        let chance: f64 = self.random.random();
        let factor = choice.map_or(1.0, |choice| (self.factor)(choice, bytes));
        let seconds = (1e-4 + bytes as f64 * 1e-9) * factor * (1.0 + self.noise * chance);
        self.clock += seconds * repeats as f64;
        seconds
    }

    fn tune(&mut self, budget: f64) -> Findings {
        search::tune(self, &plan(budget), &mut |_| {}).unwrap()
    }
}

impl<F: Fn(Choice, usize) -> f64> Bench for Model<F> {
    fn shapes(&self) -> &[Shape] {
        &[SHAPE]
    }

    fn elapsed(&self) -> f64 {
        self.clock
    }

    fn survey(&mut self, point: Point) -> Result<Survey> {
        let (seconds, usable) = (self.run(point, &[], 2), vec![TREE_LL, TREE, RING]);
        Ok(Survey { usable, nccls: Some(RING), has_chunks: true, seconds })
    }

    fn check(&mut self, point: Point, entries: &[Vec<Rule>], _: Extent) -> Result<()> {
        entries.iter().for_each(|rules| _ = self.run(point, rules, 1));
        Ok(())
    }

    fn round(&mut self, point: Point, entries: &[&[Rule]], repeats: usize) -> Result<Vec<f64>> {
        Ok(entries.iter().map(|rules| self.run(point, rules, repeats)).collect())
    }
}

fn plan(budget: f64) -> Plan {
    let sizes = (12..=30).map(|power| 1 << power).collect();
    Plan { sizes, collectives: vec![Collective::AllReduce], budget }
}

fn rule(from: usize, to: usize, choice: impl Into<Choice>) -> Rule {
    Rule::new(Collective::AllReduce, SHAPE, from..=to, choice.into())
}

#[test]
fn neighbouring_wins_become_one_rule_and_a_lone_or_slight_one_none() {
    let findings = Model::new(|choice: Choice, bytes| match (choice.pair, bytes) {
        (TREE_LL, ..=0x8000) => 0.5,
        (TREE, ..=0x10_0000) => 0.8,
        (TREE, 0x80_0000) => 0.5,
        (TREE, _) => 0.97,
        _ => 1.0,
    })
    .tune(600.0);
    assert_eq!(findings.rules, [rule(4 * KIB, 32 * KIB, TREE_LL), rule(32 * KIB, MIB, TREE)]);
    assert_eq!((findings.left_out.len(), findings.unproved), (0, 0));
    // Each size once, and each middle.
    assert_eq!(findings.rows.len(), 9 + 8);
}

#[test]
fn channels_and_then_a_chunk_are_added_where_they_help_even_to_nccls_own_pair() {
    let findings = Model::new(|choice: Choice, bytes| {
        let help = |is_right: bool| if is_right { 0.8 } else { 1.0 };
        match choice.pair {
            TREE if (MIB..=4 * MIB).contains(&bytes) => {
                0.9 * help(choice.channels == Some(4)) * help(choice.chunk == Some(128 * KIB))
            }
            RING => {
                help(bytes >= 256 * MIB && choice.channels == Some(16))
                    * help(choice.chunk.is_some())
            }
            _ => 2.0,
        }
    })
    .tune(2000.0);
    let tree = Choice { pair: TREE, channels: Some(4), chunk: Some(128 * KIB) };
    let ring = Choice { pair: RING, channels: Some(16), chunk: None };
    assert_eq!(findings.rules, [rule(MIB, 4 * MIB, tree), rule(256 * MIB, 1024 * MIB, ring)]);
}

#[test]
fn noise_alone_gives_no_rule() {
    for seed in 1..=30 {
        let random = SmallRng::seed_from_u64(seed);
        let findings = Model { noise: 0.4, random, ..Model::new(|_, _| 1.0) }.tune(600.0);
        assert_eq!(findings.rules, [], "seed {seed}");
    }
}

#[test]
fn a_win_that_fails_between_the_sizes_is_dropped() {
    let findings = Model::new(|choice: Choice, bytes: usize| match choice.pair {
        TREE if bytes.is_power_of_two() => 0.5,
        _ => 1.1,
    })
    .tune(2000.0);
    assert_eq!((findings.rules, findings.unproved), (vec![], 18));
}

#[test]
fn a_short_budget_is_kept_at_the_cost_of_the_largest_sizes() {
    for budget in [0.001, 1.0, 5.0, 30.0] {
        let mut model = Model::new(|choice: Choice, _| if choice.pair == TREE { 0.7 } else { 1.2 });
        let findings = model.tune(budget);
        assert!(model.clock <= budget * 1.05, "{} s of {budget}", model.clock);
        assert!(findings.left_out.iter().any(|point| point.bytes == 1 << 30));
        let starts: Vec<_> = findings.rules.iter().map(|rule| *rule.bytes.start()).collect();
        assert_eq!(starts, if budget < 1.0 { vec![] } else { vec![4 * KIB] }, "in {budget} s");
    }
}

#[test]
fn ll_is_not_tried_again_once_it_is_far_behind_simple() {
    let mut model = Model::new(
        |choice: Choice, bytes| if choice.pair == TREE_LL && bytes >= MIB { 3.0 } else { 1.0 },
    );
    model.tune(600.0);
    assert_eq!(model.largest_by_ll, MIB);
}

#[test]
fn verifying_finds_the_sizes_at_which_a_file_is_slower() {
    let mut model = Model::new(|_, bytes| if bytes > MIB { 1.3 } else { 0.8 });
    let rules = [rule(512 * KIB, 4 * MIB, TREE), rule(0, usize::MAX, RING)];
    let findings = proof::verify(&mut model, &plan(600.0), &rules, &mut |_| {}).unwrap();
    let rows: Vec<_> =
        findings.rows.iter().map(|row| (row.point.bytes, row.comparison.is_loss())).collect();
    assert_eq!(rows, [(512 * KIB, false), (MIB, false), (2 * MIB, true), (4 * MIB, true)]);
}

/// Of 3,800 sizes at which a rule takes `factor` times as long, how many `verify` calls slower.
fn losses_in_noise(factor: f64, noise: f64) -> usize {
    let mut model = Model { noise, ..Model::new(|_, _| factor) };
    let (plan, rules) = (plan(f64::MAX), [rule(0, usize::MAX, TREE)]);
    let rows =
        (0..200).flat_map(|_| proof::verify(&mut model, &plan, &rules, &mut |_| {}).unwrap().rows);
    rows.filter(|row| row.comparison.is_loss()).count()
}

#[test]
fn verifying_tells_a_loss_from_noise() {
    let false_alarms = [0.1, 0.4, 2.0].map(|noise| losses_in_noise(1.0, noise));
    let found = [(1.1, 0.1), (1.4, 1.0), (2.0, 2.0)].map(|(by, noise)| losses_in_noise(by, noise));
    println!("{false_alarms:?} false alarms, and {found:?} losses found");
    assert!(false_alarms.iter().all(|&it| it <= 3) && found.iter().all(|&it| it >= 3400));
}

#[test]
fn a_loss_for_which_there_is_no_second_timing_does_not_pass() {
    let mut model = Model::new(|_, _| 1.3);
    let rules = [rule(1024 * MIB, 1024 * MIB, TREE)];
    let findings = proof::verify(&mut model, &plan(30.0), &rules, &mut |_| {}).unwrap();
    assert!(findings.rows[0].comparison.is_loss() && model.clock < 30.0);
}

#[test]
fn a_large_gain_is_clear_although_its_spread_is_larger_still() {
    let of = |p25, median, p75| Comparison {
        gain: Ratio { median, p25, p75 },
        without: [0.0; 3],
        with: [0.0; 3],
    };
    assert!(of(8.0, 20.0, 40.0).is_win() && of(1.0 / 40.0, 1.0 / 20.0, 1.0 / 8.0).is_loss());
    assert!(of(0.43, 0.72, 0.94).is_loss() && !of(0.43, 0.72, 1.01).is_loss());
    assert!(of(1.28, 1.3, 1.83).is_win());
    assert!(!of(1.02, 1.1, 1.2).is_win() && !of(0.99, 1.3, 1.3).is_win());
}
