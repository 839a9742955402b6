//! The answers to the questions of one communicator.
//!
//! Ranks that choose differently hang. So an answer depends on the questions so far, the shape and
//! the [`Policy`], which ranks compare as they connect, and never on a clock or on the rank.

use std::sync::Arc;

use crate::costs::Costs;
use crate::names::{Algorithm, Collective, Named, Pair, Protocol};
use crate::protocols::{self, List, Order};
use crate::rule::{Choice, Question, Rule, Shape};

/// Above this many ranks NCCL multiplies a ring's costs for fp8 by 1024, since it loses precision.
const MOST_RANKS_FOR_FP8_RINGS: usize = 8;
/// A tuner is not told the data type. A ring that costs this many times the cheapest entry is
/// assumed to have been penalised for fp8, and rules do not choose it.
const FP8_PENALTY: f32 = 128.0;

/// What holds for every communicator of a process.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// How much of a write lands in order.
    pub order: Order,
    /// Whether a communicator of one node may use every protocol, since only NVLink joins its
    /// ranks.
    pub spares_one_node: bool,
    /// Whether reduce-scatter is kept off PAT.
    pub strikes_pat: bool,
    /// The rules. The first rule that matches and is usable wins.
    pub rules: Arc<[Rule]>,
    /// `NCCL_ALGO`, which NCCL 2.21 ignores once a tuner has chosen.
    pub algorithms: Option<String>,
    /// `NCCL_PROTO`, which NCCL 2.21 also ignores once a tuner has chosen.
    pub protocols: Option<String>,
}

/// What a tuner saw and did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Answer {
    /// The pairs that were left after the vetoes, as a set of [bits](Pair::bit).
    pub usable: u32,
    /// The usable pair that NCCL would take by itself.
    pub nccls: Option<Pair>,
    /// The choice that a rule made instead.
    pub choice: Option<Choice>,
    /// Whether PAT had to stay usable, since the user has ruled out every other algorithm.
    pub is_left_on_pat: bool,
}

/// The state of one communicator.
#[derive(Debug)]
pub struct Tuner {
    policy: Policy,
    shape: Shape,
    /// Whether the first launch has happened. That launch ignores the rules. NCCL connects each
    /// algorithm when it is first used, so ranks with different rules would wait for different
    /// peers, and would never get to compare their rules.
    has_launched: bool,
    /// Whether NCCL asks for chunk sizes, which it does only for a real launch. If NCCL does not
    /// ask, the first question is taken to be the first launch.
    is_asked_for_chunks: bool,
    /// The latest choice for each collective. When NCCL asks for a chunk size it gives only one
    /// channel's share of the bytes, so the rule cannot be looked up again then.
    last_choices: [Option<Choice>; Collective::ALL.len()],
}

impl Tuner {
    /// `is_asked_for_chunks` says whether NCCL will call [`Tuner::chunk`].
    pub fn new(mut policy: Policy, shape: Shape, is_asked_for_chunks: bool) -> Self {
        if policy.spares_one_node && shape.nodes == 1 {
            policy.order = Order::Lines;
        }
        let last_choices = Default::default();
        Self { policy, shape, has_launched: false, is_asked_for_chunks, last_choices }
    }

    #[allow(missing_docs)]
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// Replaces the policy's rules.
    pub fn use_rules(&mut self, rules: Arc<[Rule]>) {
        self.policy.rules = rules;
    }

    /// Strikes what is unsafe from `costs`, and makes a rule's choice the cheapest of the rest.
    pub fn choose(&mut self, question: &Question, costs: &mut Costs<'_>) -> Answer {
        protocols::veto(self.policy.order, costs);
        let is_left_on_pat = self.policy.strikes_pat
            && question.collective == Some(Collective::ReduceScatter)
            && !costs.strike(|algorithm, _| algorithm == Algorithm::Pat as usize);
        let (usable, (nccls, least)) = (costs.usable_pairs(), costs.cheapest().unwrap_or_default());

        let is_deep = self.shape.ranks > MOST_RANKS_FOR_FP8_RINGS;
        let choice = self.follow_rules(question, |pair| {
            let is_penalised =
                |cost| is_deep && pair.algorithm == Algorithm::Ring && cost > least * FP8_PENALTY;
            costs.of(pair).is_some_and(|cost| !is_penalised(cost))
        });
        choice.inspect(|choice| costs.prefer(choice.pair));
        Answer { usable, nccls, choice, is_left_on_pat }
    }

    /// Chooses for NCCL 2.21, which gives no cost table and takes whatever pair the tuner names.
    /// `None` leaves the choice to NCCL.
    ///
    /// A rule is followed only if its pair is sure to work. That leaves out LL128, which NCCL
    /// allows on some machines and not on others.
    pub fn name(&mut self, question: &Question, has_nvls: bool) -> Option<Choice> {
        let Policy { order, algorithms, protocols, .. } = &self.policy;
        let is_all_reduce = question.collective == Some(Collective::AllReduce);
        let has_nvls = has_nvls && is_all_reduce;
        let exists = |pair: &Pair| match (pair.algorithm, pair.protocol) {
            (_, Protocol::Ll128) => false,
            (Algorithm::Ring, _) => true,
            (Algorithm::Tree, _) => is_all_reduce,
            (Algorithm::Nvls, Protocol::Simple) => has_nvls && self.shape.nodes == 1,
            (Algorithm::NvlsTree, Protocol::Simple) => has_nvls && self.shape.nodes > 1,
            _ => false,
        };
        let allows =
            |list: &Option<String>, name| list.as_ref().is_none_or(|it| List::new(it).allows(name));
        let is_allowed = |pair: &Pair| {
            let algorithm = if pair.algorithm == Algorithm::NvlsTree {
                "nvlstree"
            } else {
                pair.algorithm.name()
            };
            order.is_enough_for(pair.protocol)
                && allows(algorithms, algorithm)
                && allows(protocols, pair.protocol.name())
        };
        let usable: u32 = Pair::all().filter(exists).filter(is_allowed).map(Pair::bit).sum();
        let is_at_risk = protocols::allows_unsafe(*order, protocols.as_deref().unwrap_or("^"));

        let choice = self.follow_rules(question, |pair| usable & pair.bit() != 0);
        choice.or_else(|| is_at_risk.then(|| Pair::RING_SIMPLE.into()))
    }

    fn follow_rules(
        &mut self,
        question: &Question,
        is_usable: impl Fn(Pair) -> bool,
    ) -> Option<Choice> {
        if !self.has_launched {
            self.has_launched = !self.is_asked_for_chunks;
            return None;
        }
        let mut rules = self.policy.rules.iter();
        let rule =
            rules.find(|rule| rule.answers(self.shape, question) && is_usable(rule.choice.pair));
        let choice = rule.map(|rule| rule.choice);
        self.last_choices[question.collective? as usize] = choice;
        choice
    }

    /// The chunk size for a launch by `pair`, in place of the one that NCCL has found.
    pub fn chunk(
        &mut self,
        collective: Option<Collective>,
        pair: Option<Pair>,
        nccls: usize,
    ) -> usize {
        self.has_launched = true;
        let choice = collective.and_then(|collective| self.last_choices[collective as usize]);
        match choice.filter(|choice| Some(choice.pair) == pair && choice.pair.takes_a_chunk()) {
            Some(Choice { pair, chunk: Some(chunk), .. }) => match pair.algorithm {
                Algorithm::Tree | Algorithm::Ring | Algorithm::Pat => chunk,
                // The other algorithms have smaller buffers than those by which NCCL caps a chunk,
                // so their chunk may only shrink.
                _ => chunk.min(nccls),
            },
            _ => nccls,
        }
    }
}
