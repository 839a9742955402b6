//! What runs under callgrind: one thread that drives every end of a pattern.

use anyhow::{Context, Result};
use weft_host::log;

use super::callgrind::Request;
use super::floor;
use super::job::{Case, Job, Pattern};
use super::proxy::Collective;
use super::puts::Puts;
use super::scene::{Length, Scene};
use super::single::Single;
use crate::bench::pipes::{Check, Load};
use crate::bench::plan::STEP_BYTES;
use crate::bench::simulator;
use crate::child::Parent;

/// Each connection first carries this many messages of a whole pipeline step, because Weft times
/// the first 16 writes of each lane.
const OPENING_MESSAGES: usize = 20;

/// The child's `main`. It is asked for each case twice: first to warm up, and then to run it under
/// count and answer with the tally.
pub fn run(parent: &mut Parent) -> Result<()> {
    let job: Job = parent.order()?;
    log::echo();
    simulator::seed_random();
    let mut scene: Box<dyn Scene> = match job.pattern {
        Pattern::Single => Box::new(Single::connect(&job)?),
        Pattern::Ring => Box::new(Collective::ring(&job)?),
        Pattern::AllToAll => Box::new(Collective::all_to_all(&job)?),
        Pattern::Gin => Box::new(Puts::connect(&job)?),
        Pattern::Floor => return floor::run(parent),
    };
    let load = Load { place: job.setup.places[0], size: STEP_BYTES, check: Check::Edges };
    scene.run(load, Length::Messages(OPENING_MESSAGES))?;
    let mut run = |case: Case, length, check| {
        let load = Load { place: case.place, size: case.size.map_or(0, |size| size.0), check };
        scene.run(load, length).with_context(|| format!("{}, {case}", job.pattern))
    };
    parent.answer(&())?;
    for _ in job.cases() {
        run(parent.order()?, Length::WarmUp, Check::Whole)?;
        parent.answer(&())?;
    }

    Request::StartInstrumenting.send();
    loop {
        let case = parent.order()?;
        run(case, Length::LeadIn, Check::Edges)?;
        Request::Zero.send();
        let tally = run(case, Length::Rounds(job.rounds), Check::Edges)?;
        Request::Dump.send();
        parent.answer(&tally)?;
    }
}
