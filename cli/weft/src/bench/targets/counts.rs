//! The targets for figures that are counted. Each is the most that Weft's figure may be, as a
//! multiple of the least among the other contestants.

use super::line::{Line, Unit};
use crate::bench::footprint;
use crate::bench::instructions::report::{Figure, Row};
use crate::bench::instructions::{self, Errand, Pattern};
use crate::bench::plan::Place;
use crate::bench::trips::{self, Costs, Figures};
use crate::size::Size;

/// Instructions on the real provider, for one message or put at a time.
const DEVICE_SINGLE: f64 = 0.6;
/// Instructions on the real provider, in NCCL's patterns and for an idle `test`.
const DEVICE_PATTERN: f64 = 0.5;
/// Where no peer can run GIN, a put is set against Weft's own send and receive.
const PUT_OVER_MESSAGE: f64 = 1.0;
/// The size of message that is shown beside libfabric's floor.
const FLOOR_SIZE: Size = Size(128 << 10);
/// The plugin's own instructions, on the simulator.
const INSTRUCTIONS: f64 = 0.5;
const TRIPS: f64 = 1.0;
/// On p4d only the trips have a target, and only up to this size.
const P4D_BYTES: usize = 1 << 20;
const FOOTPRINT: f64 = 1.25;

pub fn device(report: &instructions::report::Report) -> Vec<Line> {
    let profile = &report.profile;
    let rows = report.cases.iter().chain(report.patterns.iter().flat_map(|it| &it.cases));
    let line = |Row { case, results }: &Row| {
        let label = match case.size {
            Some(size) => format!("{profile}, {}, {}, {size}", case.pattern, case.place.name()),
            None => format!("{profile}, idle test"),
        };
        let totals = results.iter().map(|it| (&it.name, it.count.total));
        let line = Line::against_least(label, Unit::Count, totals);
        match (case.pattern, case.size, &results[..]) {
            (_, _, [Figure { over_message: Some(ratio), count, .. }]) => line
                .against("a message", count.total / ratio)
                .at_most((case.place == Place::Gpu).then_some(PUT_OVER_MESSAGE)),
            (Pattern::Single | Pattern::Gin, Some(_), _) => line.at_most(DEVICE_SINGLE),
            _ => line.at_most(DEVICE_PATTERN),
        }
    };
    let single = report.cases.iter().find(|row| row.case.size == Some(FLOOR_SIZE));
    let floor = report.floor.as_ref().and_then(|floor| floor.get(&Errand::Message));
    let over_floor = single.zip(floor).map(|(row, &floor)| {
        let (label, ours) =
            (format!("{profile}, single, {FLOOR_SIZE}"), row.results[0].count.total);
        Line::new(label, ours, Unit::Count).against("libfabric's floor", floor)
    });
    rows.map(line).chain(over_floor).collect()
}

pub fn instructions(report: &instructions::report::Report) -> Vec<Line> {
    let line = |Row { case, results }: &Row| {
        let label = match case.size {
            Some(size) => format!("{}, {}, {size}", report.profile, case.place.name()),
            None => format!("{}, idle test", report.profile),
        };
        let counts = results.iter().map(|it| (&it.name, it.count.own));
        Line::against_least(label, Unit::Count, counts).at_most(INSTRUCTIONS)
    };
    report.cases.iter().map(line).collect()
}

pub fn trips(report: &trips::report::Report) -> Vec<Line> {
    let trips: fn(Costs) -> f64 = |costs| costs.trips;
    let ahead: fn(&Figures) -> Costs = |figures| figures.ahead;
    let (profile, mut lines) = (&report.profile, Vec::new());
    for (what, figure) in [("trips", trips), ("doorbells", |costs| costs.doorbells)] {
        for (order, costs) in [("ahead", ahead), ("together", |figures| figures.together)] {
            let line = |trips::report::Row { case, results }: &trips::report::Row| {
                let is_judged = profile != "p4d" || (what == "trips" && case.size.0 <= P4D_BYTES);
                let label = format!("{profile}, {}, {what}, {order}", case.place.name());
                let figures = results.iter().map(|it| (&it.name, figure(costs(&it.figures))));
                let line = Line::against_least(label, Unit::Count, figures);
                (case.size, line.at_most(is_judged.then_some(TRIPS)))
            };
            lines.extend(merge_sizes(&report.cases.iter().map(line).collect::<Vec<_>>()));
        }
    }
    lines
}

/// Gives neighbouring sizes one line, the worst of them, while their figures round to the same
/// whole numbers and their verdict is the same.
fn merge_sizes(lines: &[(Size, Line)]) -> Vec<Line> {
    let gist = |line: &Line| {
        let theirs = line.against.as_ref().map(|it| (it.name.clone(), it.theirs.round_ties_even()));
        (line.label.clone(), line.ours.round_ties_even(), theirs, line.is_met())
    };
    let merge = |run: &[(Size, Line)]| {
        let ((first, _), (last, _)) = (run.first()?, run.last()?);
        let (_, worst) = run.iter().max_by(|a, b| a.1.judged().total_cmp(&b.1.judged()))?;
        let sizes = if first == last { first.to_string() } else { format!("{first} to {last}") };
        Some(Line { label: format!("{}, {sizes}", worst.label), ..worst.clone() })
    };
    lines.chunk_by(|a, b| gist(&a.1) == gist(&b.1)).filter_map(merge).collect()
}

pub fn footprint(report: &footprint::report::Report) -> Vec<Line> {
    let memory: fn(footprint::report::Usage) -> u32 = |usage| usage.resident_kib;
    let measures = [
        ("resident memory", Unit::Kib, memory),
        ("descriptors", Unit::Count, |usage| usage.descriptors),
        ("threads", Unit::Count, |usage| usage.threads),
    ];
    let mut lines = Vec::new();
    for stage in &report.stages {
        let destroyed = report.groups - stage.groups;
        let when = match destroyed {
            0 => format!("{} groups", stage.groups),
            _ => format!("after destroying {destroyed}"),
        };
        for (what, unit, figure) in measures {
            let figures = stage.results.iter().map(|it| (&it.name, figure(it.usage).into()));
            let target = (destroyed == 0 || unit == Unit::Kib).then_some(FOOTPRINT);
            lines.push(
                Line::against_least(format!("{what}, {when}"), unit, figures).at_most(target),
            );
        }
    }
    lines
}
