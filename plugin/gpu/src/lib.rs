//! Safe wrappers over the CUDA driver: contexts, kinds of memory, and DMA-BUF export.
//!
//! Everything starts from a [`Driver`]. The application's CUDA state stays as it was found: no call
//! here creates a context, changes the current one or waits for the device. The one exception is
//! that dropping an [`IoMapping`] may wait. Copies use this crate's own streams.
//!
//! A registration cache calls [`Driver::classify`] on each request, looks for an entry whose
//! [`Identity`] [contains](Identity::contains) the new one, and on a miss registers what
//! [`Driver::prepare`] returns.

mod buffer;
mod context;
mod device;
mod driver;
mod error;
mod export;
mod io;
mod memory;
mod mover;
mod version;

pub use buffer::DeviceBuffer;
pub use context::{Context, Guard, keeping_current_context};
pub use device::Capabilities;
pub use driver::Driver;
pub use error::{Error, NoDmaBuf, Result, panic_text};
pub use export::{Access, DmaBuf, Prepared};
pub use io::IoMapping;
pub use memory::{DeviceMemory, Identity, Memory};
pub use mover::{
    Direction, Fence, Job, Loopback, Mover, MoverOptions, Pinned, Stopwatch, Transfer,
};
pub use version::Version;
