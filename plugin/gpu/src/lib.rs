//! Safe wrappers over the CUDA driver: contexts, kinds of memory, and DMA-BUF export.
//!
//! Everything starts from a [`Driver`]. The application's CUDA state stays as it was found: no
//! call here creates a context, leaves another one current or waits for the device. Only a
//! [`Mover`], the thread that does GIN's copies and signals, uses a stream, which is its own.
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
mod memory;
mod mover;

pub use buffer::DeviceBuffer;
pub use context::{Context, Guard, keeping_current_context};
pub use device::Capabilities;
pub use driver::{Driver, Version};
pub use error::{Error, NoDmaBuf, Result};
pub use export::{Access, DmaBuf, Prepared};
pub use memory::{DeviceMemory, Identity, Memory};
pub use mover::{Fence, Job, Mover, MoverOptions, Pinned};
