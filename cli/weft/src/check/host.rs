//! One host's part in the check. This process loads no library, so it survives when its worker
//! crashes or hangs.

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use super::order::Order;
use super::survey::{self, Survey};
use super::worker;
use crate::ranks::Crew;
use crate::selection::{Environment, Release};

/// The answer to an order, or the reason why the host can take no further part.
pub type Answer = Result<Value, String>;

pub struct Host<'a> {
    options: &'a survey::Options,
    rank: usize,
    timeout: Duration,
    worker: Option<Crew>,
}

impl<'a> Host<'a> {
    pub fn new(options: &'a survey::Options, rank: usize, timeout: Duration) -> Self {
        Self { options, rank, timeout, worker: None }
    }

    pub fn obey(&mut self, order: &Order) -> Answer {
        self.carry_out(order).map_err(|error| format!("{error:#}"))
    }

    fn carry_out(&mut self, order: &Order) -> Result<Value> {
        match order {
            Order::Survey => Ok(serde_json::to_value(Survey::take(self.options, self.timeout)?)?),
            Order::Rest | Order::Finish { .. } => Ok(Value::Null),
            // libfabric can hang or crash as it closes a rail to a dead peer, which is not this
            // host's fault. So if the worker of the last round does not answer, a new one gets the
            // order.
            Order::Open { .. } if self.worker.is_some() => {
                self.ask(order).or_else(|_| self.ask(order))
            }
            _ => self.ask(order),
        }
    }

    /// Passes `order` to the worker, which is started if there is none, and ended if it fails.
    fn ask(&mut self, order: &Order) -> Result<Value> {
        let mut worker = self.worker.take().map_or_else(|| self.start_worker(), Ok)?;
        let answer = worker.ask(order)?;
        self.worker = Some(worker);
        Ok(answer)
    }

    fn start_worker(&self) -> Result<Crew> {
        let environment = Environment::read(Release::NEWEST);
        let job = worker::Job { patience: self.timeout / 4 };
        Crew::alone(worker::COMMAND, self.rank, &job, self.timeout, |command| {
            command.envs(environment.set_by_files());
        })
    }
}
