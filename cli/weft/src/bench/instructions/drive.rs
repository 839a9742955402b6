//! What runs under callgrind: one thread that drives every end of a pattern.

use anyhow::{Context, Result};
use weft_host::log;

use super::callgrind::Request;
use super::floor;
use super::job::{Case, Job, Pattern, Tally};
use super::proxy::Collective;
use super::puts::Puts;
use super::single::Single;
use crate::bench::pipes::{Check, Load, STEP_BYTES};
use crate::bench::{child, simulator};

/// Whole steps that each connection carries first. Weft times the first 16 writes of each lane.
const OPENING_MESSAGES: usize = 20;

/// How much of a case is run.
#[derive(Clone, Copy)]
pub enum Length {
    /// Enough for pools to have grown, and for every rail to have been used.
    WarmUp,
    /// Enough to leave behind what the case before has left.
    LeadIn,
    Rounds(usize),
    /// So many on each connection.
    Messages(usize),
}

/// A pattern that is ready to run.
pub trait Scene {
    /// Moves messages. A size of 0 asks for idle tests instead.
    fn run(&mut self, load: Load, length: Length) -> Result<Tally>;
}

/// Is asked for each case twice: to warm up, and then to count it and reply with its [`Tally`].
pub fn run() -> Result<()> {
    let job: Job = child::request()?;
    log::echo();
    simulator::seed_random();
    let mut scene: Box<dyn Scene> = match job.pattern {
        Pattern::Single => Box::new(Single::connect(&job)?),
        Pattern::Ring => Box::new(Collective::ring(&job)?),
        Pattern::AllToAll => Box::new(Collective::all_to_all(&job)?),
        Pattern::Gin => Box::new(Puts::connect(&job)?),
        Pattern::Floor => return floor::run(),
    };
    let load = Load { place: job.setup.places[0], size: STEP_BYTES, check: Check::Edges };
    scene.run(load, Length::Messages(OPENING_MESSAGES))?;
    let mut run = |case: Case, length, check| {
        let load = Load { place: case.place, size: case.size.map_or(0, |size| size.0), check };
        scene.run(load, length).with_context(|| format!("{}, {case}", job.pattern))
    };
    child::reply(())?;
    for _ in job.cases() {
        run(child::request()?, Length::WarmUp, Check::Whole)?;
        child::reply(())?;
    }

    Request::StartInstrumenting.send();
    loop {
        let case = child::request()?;
        run(case, Length::LeadIn, Check::Edges)?;
        Request::Zero.send();
        let tally = run(case, Length::Rounds(job.rounds), Check::Edges)?;
        Request::Dump.send();
        child::reply(tally)?;
    }
}
