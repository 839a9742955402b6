//! What the command asks of a plugin's process, and what that answers.

use serde::{Deserialize, Serialize};

use crate::bench::plan::Place;
use crate::size::Size;

/// One row of the result.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Case {
    #[serde(rename = "buffers")]
    pub place: Place,
    #[serde(rename = "bytes")]
    pub size: Size,
}

/// What a message costs, on average.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Costs {
    /// The one-way trips from the first `isend` until the receive is done.
    pub trips: f64,
    /// The number of queues whose doorbell a call rang, summed over the calls of both ends.
    pub doorbells: f64,
    /// How many of the doorbells were those of receive queues.
    pub receive_doorbells: f64,
    /// Sends, writes and reads.
    pub operations: f64,
    /// Receives that were posted to a NIC.
    pub receives: f64,
}

/// One plugin in one case.
#[derive(Serialize, Deserialize)]
pub struct Figures {
    /// With the receive posted long before the send.
    pub ahead: Costs,
    /// With both posted at the same moment.
    pub together: Costs,
}
