//! The rules that `weft tune` tries out in its own process, and what comes of them.

use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};
use weft_tuner::trials::Seen;
use weft_tuner::{Answer, Costs, Pair, Question, Rule, Tuner, TunerFile};

use super::plan::Tuning;
use crate::error::{Error, Result};

/// Set only in the process of `weft tune`, and never in a job.
static TRIALS: OnceLock<Mutex<Trials>> = OnceLock::new();

#[derive(Default)]
pub(super) struct Trials {
    rules: Arc<[Rule]>,
    pub seen: Seen,
}

pub(super) fn under_way() -> Option<MutexGuard<'static, Trials>> {
    TRIALS.get().map(Mutex::lock)
}

impl Trials {
    pub fn choose(
        &mut self,
        tuner: &mut Tuner,
        question: &Question,
        costs: &mut Costs<'_>,
    ) -> Answer {
        tuner.use_rules(Arc::clone(&self.rules));
        let answer = tuner.choose(question, costs);
        self.seen = Seen {
            shape: tuner.shape(),
            usable: answer.usable,
            nccls: answer.nccls.map_or(0, Pair::bit),
            chosen: answer.choice.map_or(0, |choice| choice.pair.bit()),
            chunk: 0,
        };
        answer
    }
}

/// Makes the rules in `text` those of every communicator.
pub fn use_rules(text: &[u8]) -> Result<()> {
    let rules = TunerFile::parse(text).map_err(Error::argument)?.rules.into();
    *TRIALS.get_or_init(Mutex::default).lock() = Trials { rules, seen: Seen::default() };
    Ok(())
}

/// What the tuner saw of the last collective since [`use_rules`].
pub fn observe() -> Seen {
    under_way().map_or_else(Seen::default, |trials| trials.seen)
}

/// A tuner file that has the conditions of this process, and no rules.
pub fn describe(tuning: &Tuning) -> String {
    TunerFile { conditions: tuning.conditions.clone(), rules: Vec::new() }.to_string()
}
