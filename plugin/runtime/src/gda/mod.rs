//! GPU-driven GIN (EFA-GDA): NCCL's kernels write EFA's work requests and ring its doorbells.
//!
//! The plugin is not on the data path. It opens queue pairs and counters, maps them for the GPU, fills
//! the structs that the kernels read, and watches for failures. `docs/gin.md` has the whole picture.

mod comm;
mod contexts;
mod heap;
mod image;
mod layout;
mod probe;
mod shape;
mod team;
mod watch;
mod window;

pub use comm::{Comm, Made};
pub use probe::is_offered;
pub use shape::Request;
