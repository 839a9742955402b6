//! From times to rules.
//!
//! A rule spans two neighbouring sizes, and must be a clear win at both. The search has three
//! stages, each with its part of the budget: algorithms and protocols at each size; channels and
//! chunks for the best of each span; and a fresh proof of each rule, under the whole file.

use anyhow::Result;
use weft_tuner::{Algorithm, Choice, Collective};

use super::findings::Findings;
use super::plan::{Plan, Progress};
use super::proof::{self, Span};
use super::station::Station;
use super::timing::{Allowance, Bench, MARGIN, Point};
use crate::size::Size;

/// The parts of the budget by which the first two stages end.
const STAGE_ENDS: [f64; 2] = [0.5, 0.7];
const CHANNELS: [usize; 6] = [1, 2, 4, 8, 16, 32];
const CHUNKS: [usize; 4] = [32 << 10, 128 << 10, 512 << 10, 2 << 20];
/// Channels and chunks are tuned only from this size. A smaller collective has one chunk, on one or
/// two channels.
const LEAST_TO_REFINE: usize = 64 << 10;

/// The stations of one collective on one group, by ascending size.
#[derive(Default)]
struct Series {
    stations: Vec<Station>,
    /// Whether the budget has ruled out the series' next size.
    is_cut_short: bool,
}

pub fn tune(bench: &mut impl Bench, plan: &Plan, progress: Progress<'_>) -> Result<Findings> {
    let mut findings = Findings { shapes: bench.shapes().to_vec(), ..Findings::default() };
    let (began, points) = (bench.elapsed(), plan.points(&findings.shapes));
    let [first_end, second_end] = STAGE_ENDS.map(|part| began + part * (plan.budget - began));
    let mut series = try_pairs(bench, &points, first_end, &mut findings.left_out, progress)?;
    let winners = refine_all(bench, &mut series, second_end, progress)?;
    proof::confirm(bench, &winners, plan.budget, &mut findings, progress)?;
    findings.candidates =
        series.iter().flat_map(|it| &it.stations).flat_map(Station::rows).collect();
    Ok(findings)
}

/// The first stage. All series advance together, so that a short budget costs each its largest sizes.
fn try_pairs(
    bench: &mut impl Bench,
    points: &[Vec<Point>],
    deadline: f64,
    left_out: &mut Vec<Point>,
    progress: Progress<'_>,
) -> Result<Vec<Series>> {
    let mut series: Vec<_> = points.iter().map(|_| Series::default()).collect();
    let mut queue: Vec<_> =
        (0..).zip(points).flat_map(|(at, of)| of.iter().map(move |&point| (at, point))).collect();
    queue.sort_by_key(|(_, point): &(usize, Point)| point.bytes.ilog2());
    let mut announced = None;
    for (done, &(at, point)) in queue.iter().enumerate() {
        let Series { stations, is_cut_short } = &mut series[at];
        let earlier = stations.last().map_or(0.0, |last| last.survey.seconds);
        let opened =
            if *is_cut_short { None } else { Station::open(bench, point, earlier, deadline)? };
        if let Some(mut station) = opened {
            if announced.replace(point.bytes.ilog2()) != Some(point.bytes.ilog2()) {
                progress(&format!(
                    "algorithms and protocols at {} ({done} of {} done)",
                    Size(point.bytes),
                    queue.len()
                ));
            }
            let pairs = station
                .survey
                .usable
                .iter()
                .filter(|&&it| stations.last().is_none_or(|last| last.keeps(it)));
            let choices: Vec<_> = pairs.copied().map(Choice::from).collect();
            if station.try_out(
                bench,
                &choices,
                Allowance { deadline, shares: queue.len() - done },
            )? {
                stations.push(station);
                continue;
            }
        }
        *is_cut_short = true;
        left_out.push(point);
    }
    Ok(series)
}

/// The second stage. Gives the spans that have a winner, in the order of a file.
fn refine_all<'a>(
    bench: &mut impl Bench,
    series: &'a mut [Series],
    deadline: f64,
    progress: Progress<'_>,
) -> Result<Vec<Span<'a>>> {
    let lows =
        |(at, series): (usize, &Series)| (1..series.stations.len()).map(move |high| (high - 1, at));
    let mut queue: Vec<_> = series.iter().enumerate().flat_map(lows).collect();
    queue.sort_unstable();
    let (mut winners, mut announced) = (Vec::new(), None);
    for (done, &(low, at)) in queue.iter().enumerate() {
        let ends = &mut series[at].stations[low..=low + 1];
        let pairs = ends[0].survey.usable.iter().copied().map(Choice::from).collect::<Vec<_>>();
        let Some(pair) = best(ends, &pairs) else { continue };
        let mut candidates = pairs;
        if ends[0].point.bytes >= LEAST_TO_REFINE && bench.elapsed() < deadline {
            if announced.replace(low) != Some(low) {
                progress(&format!(
                    "channels and chunks from {} ({done} of {} done)",
                    Size(ends[0].point.bytes),
                    queue.len()
                ));
            }
            let allowance = Allowance { deadline, shares: 2 * (queue.len() - done) };
            candidates.push(refine(bench, ends, pair, allowance)?);
        }
        let holds = |&choice: &Choice| {
            ends.iter().all(|end| end.is_won_by(choice) || end.is_nccls(choice))
                && ends.iter().any(|end| end.is_won_by(choice))
        };
        candidates.retain(holds);
        winners.extend(best(ends, &candidates).map(|choice| (at, low, choice)));
    }
    winners.sort_unstable();
    let series = &*series;
    let span = |(at, low, choice): (usize, usize, Choice)| {
        let stations = &series[at].stations;
        Span { low: &stations[low], high: &stations[low + 1], choice }
    };
    Ok(winners.into_iter().map(span).collect())
}

/// The geometric mean of a choice's gains at both ends of a span.
fn mean_gain(ends: &[Station], choice: Choice) -> Option<f64> {
    ends.iter().map(|end| end.gain(choice)).product::<Option<f64>>().map(f64::sqrt)
}

fn best(ends: &[Station], choices: &[Choice]) -> Option<Choice> {
    let timed = choices.iter().filter_map(|&choice| Some((mean_gain(ends, choice)?, choice)));
    timed.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, choice)| choice)
}

/// Adds channels to `choice`, and then a chunk, each only if that is clearly better still.
fn refine(
    bench: &mut impl Bench,
    ends: &mut [Station],
    mut choice: Choice,
    allowance: Allowance,
) -> Result<Choice> {
    // NCCL does not cut CollNet's channels to those that it has, nor always those of an all-gather.
    let has_channels = ends[0].point.collective != Collective::AllGather
        && !matches!(choice.pair.algorithm, Algorithm::CollNetDirect | Algorithm::CollNetChain);
    let has_chunks = choice.pair.takes_a_chunk() && ends.iter().all(|end| end.survey.has_chunks);
    let bytes = ends[0].point.bytes;
    let mut improve = |base: Choice, variants: Vec<Choice>| -> Result<Choice> {
        for end in ends.iter_mut() {
            if !end.try_out(bench, &variants, allowance)? {
                return Ok(base);
            }
        }
        let is_better =
            |&it: &Choice| mean_gain(ends, it) >= mean_gain(ends, base).map(|gain| gain * MARGIN);
        Ok(best(ends, &variants).filter(is_better).unwrap_or(base))
    };
    let channels = CHANNELS.into_iter().filter(|_| has_channels);
    choice = improve(choice, channels.map(|it| Choice { channels: Some(it), ..choice }).collect())?;
    let chunks = CHUNKS.into_iter().filter(|&chunk| has_chunks && chunk < bytes);
    improve(choice, chunks.map(|it| Choice { chunk: Some(it), ..choice }).collect())
}
