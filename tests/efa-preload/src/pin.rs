//! Pinning memory for a NIC, as the kernel does when it is registered.

use std::io;
use std::os::fd::OwnedFd;

use efa_device::protocol::{Answer, Range};
use efa_model::cuda::{DmaBufRange, Shared, stand_in};
use efa_model::error::say;
use rustix::mm::{Advice, madvise};

/// Finds out what `range` is, and how the device can reach it. Like the efa driver, this treats the
/// range as GPU memory only if it cannot be pinned as host memory.
pub fn pin(range: Range) -> io::Result<(Answer, Vec<OwnedFd>)> {
    let (address, len) = (locate(range)?, range.len);
    if populate(address, len, range.writable).is_ok() {
        return Ok((Answer::Host(address), Vec::new()));
    }
    let bad_address = || io::Error::from_raw_os_error(libc::EFAULT);
    if stand_in::is_loaded() {
        let runs = stand_in::pin(address, len).ok_or_else(bad_address)?;
        return Ok((Answer::StandIn(runs), Vec::new()));
    }
    let (shared, files) = Shared::export(address, len).ok_or_else(bad_address)?.map_err(|why| {
        say(format_args!("cannot share the GPU memory at {address:#x} with the device: {why}"));
        bad_address()
    })?;
    Ok((Answer::Gpu(shared), files))
}

/// The address of the range in this process.
fn locate(Range { address, len, dmabuf, .. }: Range) -> io::Result<u64> {
    let Some((fd, offset)) = dmabuf else { return Ok(address.unwrap_or(0)) };
    let range = match address {
        Some(address) => DmaBufRange { fd, base: address.wrapping_sub(offset), offset, len },
        None => DmaBufRange::nameless(fd, offset, len),
    };
    range.address(false).map_err(|(errno, why)| {
        say(why);
        io::Error::from_raw_os_error(errno.0)
    })
}

/// Makes host pages resident. Fails on unmapped pages, and on pages that do not allow the access.
fn populate(address: u64, len: u64, writable: bool) -> rustix::io::Result<()> {
    let skew = address % rustix::param::page_size() as u64;
    let advice = if writable { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: this advice changes no byte, and the kernel checks the range.
    unsafe { madvise((address - skew) as *mut _, (skew + len) as usize, advice) }
}
