//! The guard against NCCL's faults, and the tuner: what joins `weft-tuner` to this process.

mod communicator;
mod file;
mod neighbours;
mod plan;
mod report;
pub mod trials;

pub use self::communicator::Communicator;
pub(crate) use self::file::read as read_file;
pub(crate) use self::plan::Site;
pub use self::plan::Tuning;
