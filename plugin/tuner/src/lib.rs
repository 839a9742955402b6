//! What is known of NCCL's releases, and the rules and vetoes that steer its choice of algorithm.
//!
//! - [`faults`] is the table of what is wrong in each [`Release`], and a [`Guard`] is what to do
//!   about that in one process.
//! - [`protocols`] keeps NCCL off LL and LL128 where they would corrupt data.
//! - A [`TunerFile`] holds [`Rule`]s, which `weft tune` has measured or a person has written.
//! - A [`Tuner`] applies all three to the questions of one communicator.
//!
//! Nothing here reads the environment, opens a file or logs.

#![forbid(unsafe_code)]

mod costs;
pub mod faults;
mod file;
mod guard;
mod loading;
mod names;
pub mod protocols;
mod release;
mod rule;
pub mod trials;
mod tuner;

pub use costs::Costs;
pub use file::{BadLine, Condition, Conditions, TunerFile};
pub use guard::{Circumstances, Guard, Standing};
pub use loading::MAX_NAME_BYTES;
pub use names::{Algorithm, Collective, Named, Pair, Protocol};
pub use release::{Nccl, Release};
pub use rule::{Choice, Question, Rule, Shape};
pub use tuner::{Answer, Policy, Tuner};
