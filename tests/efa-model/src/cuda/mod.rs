//! Reaches GPU memory as a NIC would, while kernels spin: by copies on a stream of its own.
//!
//! Each context gets one non-blocking stream and one pinned buffer, when its memory is first
//! registered. They are never freed, because freeing pinned memory waits for the device.

mod copier;
mod dmabuf;
mod driver;
mod sharing;
pub mod stand_in;

use std::sync::Mutex;

pub use copier::{Copier, Stale};
pub use dmabuf::DmaBufRange;
use driver::*;
pub use sharing::{Imported, Shared};

use crate::config::Config;
use crate::error::say;

/// The size of a context's pinned buffer, in bytes.
const STAGING: usize = 2 << 20;

/// Whether a CUDA driver can be loaded.
pub fn has_driver() -> bool {
    driver().is_some()
}

/// The id of the allocation at `address`, which changes when the address is reused.
pub fn buffer_id(address: u64) -> Option<u64> {
    driver()?.attribute(BUFFER_ID, address).ok()
}

/// Whether an address is of GPU memory. `None` if the driver does not know it.
pub fn is_on_device(address: u64) -> Option<bool> {
    Some(driver()?.attribute(MEMORY_TYPE, address).ok()? == DEVICE_MEMORY.into())
}

/// The means to copy in one context.
#[derive(Clone, Copy)]
struct Channel {
    driver: &'static Driver,
    context: usize,
    stream: usize,
    /// The address of [`STAGING`] pinned bytes.
    staging: usize,
}

impl Channel {
    /// The channel of the current context, which is `context`.
    fn of(driver: &'static Driver, context: usize) -> Outcome<Self> {
        static CHANNELS: Mutex<Vec<Channel>> = Mutex::new(Vec::new());
        let mut channels = CHANNELS.lock().unwrap();
        // Forget the channel of a destroyed context that had the same address. The driver no longer
        // knows that channel's pinned buffer.
        channels.retain(|it| it.context != context || is_on_device(it.staging as u64).is_some());
        if let Some(&channel) = channels.iter().find(|channel| channel.context == context) {
            return Ok(channel);
        }
        let mut channel = Self { driver, context, stream: 0, staging: 0 };
        let mut mode = RELAXED_CAPTURE;
        // SAFETY: each call writes one value through its reference.
        unsafe {
            call!(driver, cuThreadExchangeStreamCaptureMode(&mut mode))?;
            let made = call!(driver, cuMemHostAlloc(&mut channel.staging, STAGING, 0))
                .and_then(|()| call!(driver, cuStreamCreate(&mut channel.stream, NON_BLOCKING)));
            call!(driver, cuThreadExchangeStreamCaptureMode(&mut mode)).and(made)?;
        }
        channels.push(channel);
        Ok(channel)
    }
}

/// Registered GPU memory.
pub struct DeviceMemory {
    channel: Channel,
    start: u64,
    /// An address inside the allocation, and the buffer id that it must keep, if that is checked.
    anchor: u64,
    buffer_id: Option<u64>,
    whole_blocks: bool,
}

impl DeviceMemory {
    /// Pins the range. Returns `None` unless it is GPU memory that a NIC can pin.
    pub fn pin(start: u64, len: usize, config: &Config) -> Option<Self> {
        let (driver, anchor) = (driver()?, find_anchor(start, len as u64)?);
        if !is_on_device(anchor)? || driver.attribute(IS_MANAGED, anchor) == Ok(1) {
            return None;
        }
        let pinned = driver.context_of(anchor).and_then(|context| {
            driver.within(context, || {
                let channel = Channel::of(driver, context)?;
                let buffer_id = buffer_id(anchor).filter(|_| !config.tolerated.contains(&10));
                Ok(Self { channel, start, anchor, buffer_id, whole_blocks: config.whole_blocks })
            })
        });
        pinned.map_err(|(name, code)| say(format_args!("{name} gave error {code}"))).ok()
    }
}

/// An address in the range that the driver knows. Pinning goes by pages, so a range that was
/// rounded outwards may start and end outside its allocation, by less than a page.
fn find_anchor(start: u64, len: u64) -> Option<u64> {
    /// Every allocation starts at a multiple of this.
    const ALIGNMENT: usize = 256;
    let (page, end) = (rustix::param::page_size() as u64, start.checked_add(len)?);
    let known = |address: &u64| is_on_device(*address).is_some();
    if len > 2 * page {
        return Some(start + page).filter(|inner| known(inner) && known(&(end - page)));
    }
    std::iter::once(start + len / 2).chain((start..end).step_by(ALIGNMENT)).find(known)
}
