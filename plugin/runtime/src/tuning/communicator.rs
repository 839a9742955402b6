//! The tuner of one communicator.

use weft_tuner::faults::PAT_AVERAGES;
use weft_tuner::{Choice, Collective, Costs, Nccl, Pair, Question, Shape, Standing, Tuner};

use super::neighbours::Claim;
use super::plan::Tuning;
use super::{file, report, trials};
use crate::error::{Error, ErrorKind, Result};

/// The digest of a file that cannot be used, which sets its rank apart from ranks with no file.
const BAD_FILE: u32 = 0;

/// The state behind a tuner's `ctx`.
pub struct Communicator {
    nccl: Nccl,
    tuner: Tuner,
    claim: Claim,
    /// Why the job must stop, if that could not be said as the tuner started.
    bad_file: Option<Error>,
    has_warned_of_pat: bool,
}

impl Communicator {
    /// `tuning` is an error if the tuner file cannot be used. `id` is the communicator's id, where
    /// NCCL gives one, and is the same on all ranks. See [`Tuner::new`] for the other arguments.
    pub fn new(
        tuning: Result<&Tuning>,
        id: Option<u64>,
        shape: Shape,
        is_asked_for_chunks: bool,
    ) -> Result<Self> {
        let (tuning, bad_file) = match tuning {
            Ok(tuning) => (tuning, None),
            // The node's other ranks would wait for ever for a rank that failed here.
            Err(error) if id.is_some() && shape.ranks > shape.nodes => {
                (&Tuning::default(), Some(error))
            }
            Err(error) => return Err(error),
        };
        let all = &tuning.policy.rules;
        let rules = || all.iter().filter(|rule| rule.fits(shape));
        let digest = if bad_file.is_some() { Some(BAD_FILE) } else { file::digest(rules()) };
        let claim = id.map_or_else(Claim::default, |id| Claim::new(id, shape, digest));
        match rules().count() {
            _ if all.is_empty() => {}
            0 => report::inform(&format!(
                "WEFT_TUNER_FILE is passed over for {shape}: it has no rule for that shape"
            )),
            count => report::inform(&format!(
                "WEFT_TUNER_FILE has {count} of its {} rules for {shape}",
                all.len()
            )),
        }
        let tuner = Tuner::new(tuning.policy.clone(), shape, is_asked_for_chunks);
        Ok(Self { nccl: tuning.nccl, tuner, claim, bad_file, has_warned_of_pat: false })
    }

    /// Edits `costs`, and gives the choice of a rule if one was followed.
    pub fn choose(&mut self, question: &Question, costs: &mut Costs<'_>) -> Result<Option<Choice>> {
        self.check()?;
        let answer = match trials::under_way() {
            Some(mut trials) => trials.choose(&mut self.tuner, question, costs),
            None => self.tuner.choose(question, costs),
        };
        if answer.is_left_on_pat && !std::mem::replace(&mut self.has_warned_of_pat, true) {
            let cause = "NCCL_ALGO or NCCL_PROTO leaves it no other algorithm".to_owned();
            let standing = Standing::Open { cause, fix: "allow Ring too".to_owned() };
            report::alarm(&standing.describe(&PAT_AVERAGES, self.nccl));
        }
        Ok(answer.choice)
    }

    fn check(&mut self) -> Result<()> {
        if let Some(cause) = &self.bad_file {
            return Err(Error::new(cause.kind(), cause));
        }
        if self.claim.has_conflict() {
            let cause = "another rank on this host has other tuner rules, and the two would hang; \
                         give every rank the same WEFT_TUNER_FILE, or none";
            return Err(Error::new(ErrorKind::Usage, cause));
        }
        Ok(())
    }

    /// See [`Tuner::name`].
    pub fn name(&mut self, question: &Question, has_nvls: bool) -> Option<Choice> {
        self.tuner.name(question, has_nvls)
    }

    /// See [`Tuner::chunk`].
    pub fn chunk(
        &mut self,
        collective: Option<Collective>,
        pair: Option<Pair>,
        nccls: usize,
    ) -> usize {
        if let Some(mut trials) = trials::under_way() {
            trials.seen.chunk = nccls;
        }
        self.tuner.chunk(collective, pair, nccls)
    }
}
