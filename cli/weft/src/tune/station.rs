//! A *station* is one size of one collective, with the choices that have been timed there.

use std::collections::BTreeMap;

use anyhow::Result;
use weft_tuner::{Choice, Pair, Protocol, Rule, Shape};

use super::findings::Row;
use super::timing::{Allowance, Bench, Comparison, Point, Purpose, Survey, compare};

/// LL and LL128 only fall further behind Simple as sizes grow. This far behind, they are not tried again.
const LEFT_BEHIND: f64 = 2.0;

/// What is known of one point.
pub struct Station {
    pub point: Point,
    pub shape: Shape,
    pub survey: Survey,
    tried: BTreeMap<Choice, Comparison>,
}

impl Station {
    /// Surveys a point, or gives `None` if there is no time for that. The size before it took
    /// `earlier` seconds.
    pub fn open(
        bench: &mut impl Bench,
        point: Point,
        earlier: f64,
        deadline: f64,
    ) -> Result<Option<Self>> {
        // A survey is two collectives, of up to twice that size.
        if bench.elapsed() + 4.0 * earlier > deadline {
            return Ok(None);
        }
        let shape = bench.shapes()[point.group];
        Ok(Some(Self { point, shape, survey: bench.survey(point)?, tried: BTreeMap::new() }))
    }

    pub fn is_nccls(&self, choice: Choice) -> bool {
        self.survey.nccls.map(Choice::from) == Some(choice)
    }

    /// The result of a choice, or `None` if that choice has not been timed.
    pub fn gain(&self, choice: Choice) -> Option<f64> {
        if self.is_nccls(choice) {
            Some(1.0)
        } else {
            self.tried.get(&choice).map(|it| it.gain.median)
        }
    }

    pub fn is_won_by(&self, choice: Choice) -> bool {
        self.tried.get(&choice).is_some_and(Comparison::is_win)
    }

    /// Times those of `choices` that are new. Says whether there was time.
    pub fn try_out(
        &mut self,
        bench: &mut impl Bench,
        choices: &[Choice],
        allowance: Allowance,
    ) -> Result<bool> {
        let new: Vec<_> = choices.iter().copied().filter(|&it| self.gain(it).is_none()).collect();
        if new.is_empty() {
            return Ok(true);
        }
        let Point { collective, bytes, .. } = self.point;
        let entries: Vec<_> = new
            .iter()
            .map(|&it| vec![Rule::new(collective, self.shape, bytes..=bytes, it)])
            .collect();
        let timed =
            compare(bench, self.point, self.survey.seconds, &entries, allowance, Purpose::Search)?;
        Ok(timed.map(|timed| self.tried.extend(new.into_iter().zip(timed))).is_some())
    }

    /// Times the whole of `rules`, which make that `choice` here.
    pub fn prove(
        &self,
        bench: &mut impl Bench,
        rules: &[Rule],
        choice: Choice,
        allowance: Allowance,
    ) -> Result<Option<Row>> {
        let Self { point, shape, survey: Survey { nccls, seconds, .. }, .. } = *self;
        let timed = compare(bench, point, seconds, &[rules.to_vec()], allowance, Purpose::Proof)?;
        Ok(timed.map(|timed| Row { point, shape, nccls, choice, comparison: timed[0] }))
    }

    /// Each choice that has been timed.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        let Self { point, shape, survey: Survey { nccls, .. }, .. } = *self;
        self.tried.iter().map(move |(&choice, &comparison)| Row {
            point,
            shape,
            nccls,
            choice,
            comparison,
        })
    }

    /// Whether `pair` is still worth trying at the next size.
    pub fn keeps(&self, pair: Pair) -> bool {
        let simple = Pair { protocol: Protocol::Simple, ..pair };
        match (self.gain(pair.into()), self.gain(simple.into())) {
            (Some(own), Some(simple)) => own * LEFT_BEHIND > simple,
            (None, _) => !self.survey.usable.contains(&pair),
            (_, None) => true,
        }
    }

    /// The point that lies halfway to the next size.
    pub fn middle(&self, next: &Self) -> Point {
        let bytes = Point::round_up((self.point.bytes + next.point.bytes) / 2, self.shape.ranks);
        Point { bytes: bytes.min(next.point.bytes), ..self.point }
    }
}
