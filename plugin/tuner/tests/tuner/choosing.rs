//! How rules and vetoes meet in NCCL's cost table.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use weft_tuner::protocols::Order;
use weft_tuner::{
    Algorithm, Collective, Costs, Named, Pair, Policy, Protocol, Question, Rule, Shape, Tuner,
    TunerFile,
};

const SHAPE: Shape = Shape { nodes: 16, ranks: 16 };
const TREE_LL: Pair = Pair { algorithm: Algorithm::Tree, protocol: Protocol::Ll };
const ALL_REDUCE: Question = Question {
    collective: Some(Collective::AllReduce),
    bytes: 1 << 20,
    pipelined: 1,
    is_registered: false,
};

fn policy(rules: &str) -> Policy {
    let file = TunerFile::parse(format!("weft-tuner 1\n{rules}").as_bytes()).unwrap();
    Policy { rules: file.rules.into(), ..Policy::default() }
}

/// A tuner whose first collective has been launched.
fn running(policy: Policy) -> Tuner {
    let mut tuner = Tuner::new(policy, SHAPE, true);
    tuner.chunk(None, None, 0);
    tuner
}

/// What NCCL takes, where the tree costs 10, 11 and 12 and the ring these.
fn taken(tuner: &mut Tuner, question: &Question, ring: [f32; 3]) -> (String, f32) {
    let mut entries = [[10.0, 11.0, 12.0], ring, [-1.0; 3]].concat();
    let mut costs = Costs::new(&mut entries, 3);
    tuner.choose(question, &mut costs);
    let (pair, cost) = costs.cheapest().unwrap();
    (pair.unwrap().to_string(), cost)
}

#[test]
fn a_rule_never_revives_what_nccl_or_the_guard_has_struck() {
    let (mut random, pairs) = (SmallRng::seed_from_u64(1), Pair::all().collect::<Vec<_>>());
    for _ in 0..2000 {
        let (pair, collective) =
            (*pairs.choose(&mut random).unwrap(), *Collective::ALL.choose(&mut random).unwrap());
        let order = *[Order::None, Order::Words, Order::Lines].choose(&mut random).unwrap();
        let rules = [Rule::new(collective, SHAPE, 0..=usize::MAX, pair.into())].into();
        let mut tuner = running(Policy { order, strikes_pat: true, rules, ..Policy::default() });
        // A newer NCCL's table, with a row more.
        let mut entries =
            [(); 24].map(|()| if random.random() { -1.0 } else { random.random_range(1.0..99.0) });
        entries[5] = 50.0;
        let (before, question) = (entries, Question { collective: Some(collective), ..ALL_REDUCE });
        tuner.choose(&question, &mut Costs::new(&mut entries, 3));

        let is_safe = |at: usize| {
            let is_pat =
                (collective, at / 3) == (Collective::ReduceScatter, Algorithm::Pat as usize);
            before[at] >= 0.0
                && !is_pat
                && [order != Order::None, order == Order::Lines, true][at % 3]
        };
        let cheapest = |costs: &[f32; 24], among: &dyn Fn(usize) -> bool| {
            (0..24).filter(|&at| among(at)).min_by(|&a, &b| costs[a].total_cmp(&costs[b])).unwrap()
        };
        let wanted = pair.bit().trailing_zeros() as usize;
        let expected = if is_safe(wanted) { wanted } else { cheapest(&before, &is_safe) };
        assert_eq!(cheapest(&entries, &|at| entries[at] >= 0.0), expected);
        assert!((0..24).all(|at| (before[at] == -1.0) == (entries[at] == -1.0)));
    }
}

#[test]
fn the_first_usable_match_wins_at_just_under_the_least_cost_but_not_over_the_penalty_for_fp8() {
    let mut tuner = running(policy(
        "allreduce any any 0 any tree ll128 registered=1\n\
         allreduce any any 0 any ring ll pipelined=2\n\
         allreduce 16 any 0 any nvls simple\n\
         allreduce any 16 1M 1M ring simple",
    ));
    let ring = [20.0, 30.0, 40.0];
    assert_eq!(taken(&mut tuner, &ALL_REDUCE, ring), ("ring simple".into(), 10.0 * 0.999));
    assert_eq!(
        taken(&mut tuner, &Question { is_registered: true, ..ALL_REDUCE }, ring).0,
        "tree ll128"
    );
    assert_eq!(taken(&mut tuner, &Question { pipelined: 2, ..ALL_REDUCE }, ring).0, "ring ll");
    assert_eq!(taken(&mut tuner, &Question { collective: None, ..ALL_REDUCE }, ring).0, "tree ll");
    assert_eq!(taken(&mut tuner, &ALL_REDUCE, [5.0 * 1024.0; 3]), ("tree ll".into(), 10.0));
}

/// A group asks several times before it connects, and a simulated one never connects.
#[test]
fn rules_wait_for_the_first_launch_where_that_can_be_seen() {
    let mut tuner =
        Tuner::new(policy("allreduce any any 0 any tree simple chunk=64K"), SHAPE, true);
    for _ in 0..3 {
        assert_eq!(taken(&mut tuner, &ALL_REDUCE, [20.0; 3]).0, "tree ll");
    }
    let tree = Pair { protocol: Protocol::Simple, ..TREE_LL };
    assert_eq!(
        [(); 2].map(|()| tuner.chunk(ALL_REDUCE.collective, Some(tree), 1 << 19)),
        [1 << 19; 2]
    );
    assert_eq!(taken(&mut tuner, &ALL_REDUCE, [20.0; 3]).0, "tree simple");
}

#[test]
fn a_chunk_goes_only_to_the_choice_that_was_just_made_and_never_outgrows_nvls() {
    let mut tuner = running(policy(
        "allreduce any any 1M 1M tree ll chunk=1M\nallreduce any any 2M 2M nvls_tree simple chunk=1M",
    ));
    let nvls = Pair { algorithm: Algorithm::NvlsTree, protocol: Protocol::Simple };
    let mut chunk = |bytes, pair| {
        tuner.choose(&Question { bytes, ..ALL_REDUCE }, &mut Costs::new(&mut [1.0; 21], 3));
        tuner.chunk(ALL_REDUCE.collective, Some(pair), 1 << 19)
    };
    let chunks =
        [chunk(1 << 20, TREE_LL), chunk(8, TREE_LL), chunk(1 << 20, nvls), chunk(2 << 20, nvls)];
    assert_eq!(chunks, [1 << 20, 1 << 19, 1 << 19, 1 << 19]);
}

#[test]
fn without_costs_only_what_is_sure_to_work_and_is_allowed_is_named() {
    for (choice, order, algorithms, protocols, named) in [
        ("tree ll", Order::Lines, None, None, Some("tree ll")),
        ("tree ll128", Order::Lines, None, None, None),
        ("pat simple", Order::Lines, None, None, None),
        ("nvls_tree simple", Order::Lines, Some("NVLSTree"), None, Some("nvls_tree simple")),
        ("tree ll", Order::Lines, Some("^Tree"), None, None),
        ("tree ll", Order::None, None, Some("simple"), None),
        ("tree ll", Order::None, None, Some("LL,Simple"), Some("ring simple")),
    ] {
        let [algorithms, protocols] =
            [algorithms, protocols].map(|it: Option<&str>| it.map(String::from));
        let rules = policy(&format!("allreduce any any 0 any {choice}"));
        let found =
            running(Policy { order, algorithms, protocols, ..rules }).name(&ALL_REDUCE, true);
        assert_eq!(found.map(|it| it.to_string()).as_deref(), named, "{choice}");
    }
}
