//! Times a whole file of rules against NCCL's own choices.

use anyhow::Result;
use weft_tuner::{Choice, Question, Rule};

use super::findings::{Findings, Row};
use super::plan::{Plan, Progress};
use super::station::Station;
use super::timing::{Allowance, Bench, Point, Purpose, compare};

/// A choice for the sizes from one station to the next.
pub struct Span<'a> {
    pub low: &'a Station,
    pub high: &'a Station,
    pub choice: Choice,
}

enum Verdict {
    Proved(Vec<Row>),
    Unproved,
    OutOfTime,
}

impl Span<'_> {
    fn rule(&self) -> Rule {
        let Self { low, high, choice } = *self;
        Rule::new(low.point.collective, low.shape, low.point.bytes..=high.point.bytes, choice)
    }

    /// Whether `rule` ends where this starts. The first match wins, so that size is then the rule's.
    fn follows(&self, rule: &Rule) -> bool {
        let Station { point, shape, .. } = *self.low;
        rule.collective == point.collective && rule.fits(shape) && *rule.bytes.end() == point.bytes
    }

    fn prove(
        &self,
        bench: &mut impl Bench,
        file: &[Rule],
        has_low: bool,
        allowance: Allowance,
    ) -> Result<Verdict> {
        let Self { low, high, choice } = *self;
        let Some(middle) =
            Station::open(bench, low.middle(high), low.survey.seconds, allowance.deadline)?
        else {
            return Ok(Verdict::OutOfTime);
        };
        let mut rows = Vec::new();
        for station in has_low
            .then_some(low)
            .into_iter()
            .chain([&middle, high])
            .filter(|it| !it.is_nccls(choice))
        {
            match station.prove(bench, file, choice, allowance)? {
                Some(row) if row.comparison.is_win() => rows.push(row),
                Some(_) => return Ok(Verdict::Unproved),
                None => return Ok(Verdict::OutOfTime),
            }
        }
        Ok(if rows.is_empty() { Verdict::Unproved } else { Verdict::Proved(rows) })
    }
}

/// Adds the rules of those `winners` that win again, at their ends and at a size between them that
/// played no part in choosing them. The best of many noisy times is likely to be a lucky one.
pub fn confirm(
    bench: &mut impl Bench,
    winners: &[Span<'_>],
    deadline: f64,
    findings: &mut Findings,
    progress: Progress<'_>,
) -> Result<()> {
    for (done, span) in winners.iter().enumerate() {
        progress(&format!(
            "confirming {} for {} ({done} of {} done)",
            span.choice,
            span.low.point,
            winners.len()
        ));
        let file: Vec<_> =
            findings.rules.iter().cloned().chain(winners[done..].iter().map(Span::rule)).collect();
        let before = findings.rules.last_mut().filter(|last| span.follows(last));
        let allowance = Allowance { deadline, shares: 2 * (winners.len() - done) };
        match span.prove(bench, &file, before.is_none(), allowance)? {
            Verdict::Proved(rows) => {
                findings.rows.extend(rows);
                match before.filter(|before| before.choice == span.choice) {
                    Some(before) => before.bytes = *before.bytes.start()..=span.high.point.bytes,
                    None => findings.rules.push(span.rule()),
                }
            }
            Verdict::Unproved => findings.unproved += 1,
            Verdict::OutOfTime => findings.left_out.push(span.low.point),
        }
    }
    Ok(())
}

/// Times `rules` against NCCL's own choices, at each of the plan's sizes that they change.
pub fn verify(
    bench: &mut impl Bench,
    plan: &Plan,
    rules: &[Rule],
    progress: Progress<'_>,
) -> Result<Findings> {
    let mut findings =
        Findings { shapes: bench.shapes().to_vec(), rules: rules.to_vec(), ..Findings::default() };
    let shapes = findings.shapes.clone();
    let matching = |point: Point| {
        let question = Question {
            collective: Some(point.collective),
            bytes: point.bytes,
            pipelined: 1,
            is_registered: false,
        };
        let shape = shapes[point.group];
        rules.iter().filter(move |rule| rule.answers(shape, &question)).map(|rule| rule.choice)
    };
    let mut points = plan.points(&shapes).concat();
    points.retain(|&point| matching(point).next().is_some());
    for (done, &point) in points.iter().enumerate() {
        progress(&format!("{point} on {} ({done} of {} done)", shapes[point.group], points.len()));
        let Some(station) = Station::open(bench, point, 0.0, plan.budget)? else {
            findings.left_out.push(point);
            continue;
        };
        let choice = matching(point).find(|choice| station.survey.usable.contains(&choice.pair));
        let Some(choice) = choice.filter(|&choice| !station.is_nccls(choice)) else { continue };
        let allowance = Allowance { deadline: plan.budget, shares: points.len() - done };
        let mut row = station.prove(bench, rules, choice, allowance)?;
        if let Some(first) = row.take_if(|row| row.comparison.seems_slower()) {
            row = look_again(bench, first, rules, allowance)?;
        }
        match row {
            Some(row) => findings.rows.push(row),
            None => findings.left_out.push(point),
        }
    }
    Ok(findings)
}

/// Among many sizes, some seem slower by chance, so such a size is timed afresh and for longer. If
/// there is no time for that, the `first` timing stands only if it is a loss.
fn look_again(
    bench: &mut impl Bench,
    first: Row,
    rules: &[Rule],
    allowance: Allowance,
) -> Result<Option<Row>> {
    let seconds = f64::midpoint(first.comparison.without[0], first.comparison.with[0]);
    Ok(match compare(bench, first.point, seconds, &[rules.to_vec()], allowance, Purpose::Loss)? {
        Some(timed) => Some(Row { comparison: timed[0], ..first }),
        None => first.comparison.is_loss().then_some(first),
    })
}
