//! How two hosts try their links. One host *drives*, and the other *serves*.
//!
//! First the driving host sends a greeting on all links at once, so that all dead links together
//! cost one timeout. Then it tries the live links one at a time, so that no two NICs compete for a
//! PCIe link. In a *turn* it writes a burst, and a notice of the burst's size. The serving host
//! checks the burst, writes one back, and sends a notice of how long that took. Bursts grow until
//! they are long enough to time.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::buffers;
use super::lane::Lane;
use crate::check::order::{Effort, Outcome};
use crate::child::Parent;

const FIRST_BURST_BYTES: usize = 64 << 10;
/// A burst that takes this long counts as timed.
const LONG_ENOUGH: Duration = Duration::from_millis(6);
/// Bursts grow until two sizes give the same rate to within this factor. With smaller bursts,
/// latency or a busy CPU weighs too much beside the NIC's speed.
const AGREEMENT: f64 = 1.1;
/// A burst that takes this long grows no further, even if its rate has not settled.
const TOO_LONG: Duration = Duration::from_millis(60);

/// The notice that is a greeting, and its answer too. Any other notice from the driving host is the
/// size of its burst, and one from the serving host is the time of its burst in µs.
const GREETING: u32 = 0;
/// The serving host's notice that a burst arrived wrong.
const CORRUPT: u32 = u32::MAX;

pub fn drive(
    lanes: &mut [Option<Lane>],
    efforts: &[Effort],
    parent: &mut Parent,
) -> Result<Vec<Option<Outcome>>> {
    greet(lanes);
    let mut outcomes = Vec::new();
    // A burst that was given up may still land, in the buffer that the next link uses.
    let mut may_be_overwritten = false;
    for (index, &effort) in (0..lanes.len()).zip(efforts) {
        parent.progress()?;
        let Some(lane) = &mut lanes[index] else {
            outcomes.push(None);
            continue;
        };
        let was_greeted = lane.failure.is_none();
        let outcome = lane.attempt(|lane| measure(lane, effort, parent));
        outcomes.push(match &outcome {
            Some(Outcome::Corrupt) if may_be_overwritten => None,
            Some(_) => outcome.clone(),
            None => lane.failure.clone().map(Outcome::Failed),
        });
        if was_greeted && outcome.is_none() {
            may_be_overwritten = true;
            // The other host may have died. Greeting the remaining links together finds that out
            // with one timeout.
            parent.progress()?;
            greet(&mut lanes[index + 1..]);
        }
    }
    Ok(outcomes)
}

fn greet(lanes: &mut [Option<Lane>]) {
    let mut waiting: Vec<_> = lanes.iter_mut().flatten().map(|lane| (lane, false)).collect();
    let since = Instant::now();
    while let Some((first, _)) = waiting.first() {
        thread::sleep(first.pause(since.elapsed()));
        waiting.retain_mut(|(lane, is_sent)| {
            let is_answered = lane.attempt(|lane| {
                let is_answered = lane.take_notice()?.is_some();
                *is_sent = *is_sent || lane.try_notify(GREETING)?;
                let patience = lane.patience;
                ensure!(is_answered || since.elapsed() < patience, "no answer for {patience:?}");
                Ok(is_answered)
            });
            is_answered == Some(false)
        });
    }
}

fn measure(lane: &mut Lane, effort: Effort, parent: &mut Parent) -> Result<Outcome> {
    let (mut size, mut bytes, mut turns) = (FIRST_BURST_BYTES, 0, 0);
    let (mut best_mbps, mut last_mbps, mut is_grown) = ([0.0_f64; 2], 0.0, false);
    loop {
        parent.progress()?;
        let there = lane.send_burst(size)?;
        lane.notify(size as u32)?;
        let back = match lane.await_notice()? {
            CORRUPT => return Ok(Outcome::Corrupt),
            micros => Duration::from_micros(micros.into()),
        };
        if !lane.check_burst(size)? {
            return Ok(Outcome::Corrupt);
        }
        bytes += 2 * size as u64;
        let rate = |time: Duration| 8.0 * size as f64 / time.as_micros().max(1) as f64;
        best_mbps = [best_mbps[0].max(rate(there)), best_mbps[1].max(rate(back))];
        let (mbps, shorter) = (best_mbps[0].min(best_mbps[1]), there.min(back));

        let is_timed = shorter >= LONG_ENOUGH;
        let agrees = (1.0 / AGREEMENT..AGREEMENT).contains(&(rate(there.max(back)) / last_mbps));
        last_mbps = rate(there.max(back));
        is_grown |= is_timed && agrees || shorter >= TOO_LONG || size == buffers::BYTES;
        turns += u32::from(is_timed || is_grown);
        if !is_grown {
            size = buffers::BYTES.min(size * if shorter < LONG_ENOUGH / 4 { 4 } else { 2 });
        }
        if is_grown && turns >= effort.turns || effort.goal_mbps.is_some_and(|goal| mbps >= goal) {
            return Ok(Outcome::Intact { mbps, bytes });
        }
    }
}

/// Answers the driving host until the next order comes.
pub fn serve(lanes: &mut [Option<Lane>], parent: &mut Parent) -> Result<()> {
    let mut since = Instant::now();
    loop {
        let mut pause = None;
        for lane in lanes.iter_mut().flatten() {
            if let Some(Some(notice)) = lane.attempt(Lane::take_notice) {
                lane.attempt(|lane| answer(lane, notice));
                since = Instant::now();
                parent.progress()?;
            }
            pause = Some(lane.pause(since.elapsed()));
        }
        if pause.map_or(Ok(true), |pause| parent.has_order(pause))? {
            return Ok(());
        }
    }
}

fn answer(lane: &mut Lane, notice: u32) -> Result<()> {
    let size = notice as usize;
    let answer = match notice {
        GREETING => GREETING,
        _ if size > buffers::BYTES => bail!("a notice came that nobody sent"),
        _ if !lane.check_burst(size)? => CORRUPT,
        _ => lane.send_burst(size)?.as_micros().min(u128::from(CORRUPT - 1)) as u32,
    };
    lane.notify(answer)
}
